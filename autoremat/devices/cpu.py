"""The CPU, whose allocator is watched through the profiler."""

from __future__ import annotations

import functools
import itertools
import os
import platform
import shutil
import tempfile
from pathlib import Path

import torch

from autoremat import cache
from autoremat.devices import costs, heap, host, prices
from autoremat.devices.device import Device, Work
from autoremat.devices.folder import Folder
from autoremat.devices.pool import Pool, capacity
from autoremat.ir.spec import Call
from autoremat.values.offload import Offload

_OF_ONE_THREAD = range(17, 2049)
"""The bytes that a kernel's thread may take for itself: more than a scalar, and at most a row."""


class Cpu(Device):
    """All the cores of the host, with its memory."""

    latency = 2e-4
    is_host = True
    replay_bytes = len(torch.Generator().get_state())

    @property
    def prices(self) -> prices.Prices:
        return prices.HOST

    def identity(self) -> str:
        return _processor()

    def footprint(self, nbytes: int) -> int:
        return nbytes

    def free_bytes(self, with_gaps: bool = False) -> int:
        return host.free_bytes()

    def pool(self, offload: Offload) -> Pool:
        """A file takes its room only when it is written, so no larger size can be tried."""
        folder = os.fspath(offload.folder or tempfile.gettempdir())
        free, what = shutil.disk_usage(folder).free, f"room in {folder!r}"
        is_default = offload.folder is None and offload.nbytes is None
        if (is_default or host.is_in_memory(folder)) and self.free_bytes() < free:
            free, what = self.free_bytes(), "free memory"
        return Folder(folder, min(capacity(offload.nbytes, free, what), free // host.ranks()))

    def seconds(self, call: Call | None, run: Work) -> float:
        return heap.seconds(run)

    def mapping_seconds(self, nbytes: int) -> float:
        return nbytes * _fresh_byte(costs.machine(self)) if nbytes >= heap.ALWAYS_MAPPED else 0.0

    def _changes(self, *works: Work) -> list[list[int]]:
        """The profiler sees only the first of a kernel's threads. So a small block that it takes
        and frees at once, as attention's backward does, is counted for each of them."""
        found, threads = super()._changes(*works), torch.get_num_threads()
        for changes in found:
            for at, (taken, freed) in enumerate(itertools.pairwise(list(changes))):
                if taken in _OF_ONE_THREAD and freed == -taken:
                    changes[at : at + 2] = threads * taken, -threads * taken
        return found


@functools.cache
def _fresh_byte(machine: str) -> float:
    """Kept on disk as every cost is, or the next process would have another problem to solve."""
    key = f"{machine}a fresh byte"
    if (seconds := cache.load("costs", key)) is None:
        cache.store("costs", key, seconds := heap.fresh_byte_seconds())
    return float(seconds)


@functools.cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {torch.backends.cpu.get_cpu_capability()}"
