"""The CPU, whose allocator is watched through the profiler."""

from __future__ import annotations

import contextlib
import functools
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from autoremat import compat
from autoremat.devices.device import Device, Reading, Speeds, Work
from autoremat.ir.spec import Call

_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


class Cpu(Device):
    speeds = Speeds(latency=2e-4, bandwidth=1e9, copying=1e10)  # Loopback TCP.
    is_host = True
    replay_bytes = len(torch.Generator().get_state())

    def identity(self) -> str:
        return _processor()

    def footprint(self, nbytes: int) -> int:
        return nbytes

    def free_bytes(self) -> int:
        free = int(psutil.virtual_memory().available)
        for limit, used in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError):
                free = min(free, _cgroup(limit) - _cgroup(used))
        return free

    def readings(self, work: Work, worst_case: bool = True) -> list[Reading]:
        if compat.profiler_is_running():
            # A thread can have only one profiler, and this thread's belongs to the user.
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(_in_this_threads_modes(lambda: _readings(work))).result()
        return _readings(work)

    def seconds(self, call: Call | None, run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


@functools.cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {torch.backends.cpu.get_cpu_capability()}"


def _cgroup(name: str) -> int:
    return int(Path("/sys/fs/cgroup", name).read_text())


def _readings(work: Work) -> list[Reading]:
    times = [time.perf_counter()]

    def read() -> None:
        times.append(time.perf_counter())
        compat.mark_allocations()

    with compat.cpu_allocations() as changes:
        work(read)
    found: list[Reading] = []
    held = peak = 0
    for change in changes:
        if change is None:
            found.append(Reading(held, peak, times[len(found) + 1] - times[len(found)]))
        held += change or 0
        peak = held if change is None else max(peak, held)
    return found


def _in_this_threads_modes(work: Callable[[], list[Reading]]) -> Callable[[], list[Reading]]:
    grad = torch.is_grad_enabled()
    dtype, cast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def carried() -> list[Reading]:
        with torch.set_grad_enabled(grad), torch.autocast("cpu", dtype, enabled=cast):
            return work()

    return carried
