"""The CPU's pool: one file without a name, which only its owner can read and no kill leaves."""

from __future__ import annotations

import collections
import ctypes
import errno
import functools
import mmap
import os
import tempfile
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from autoremat import cache
from autoremat.devices import heap
from autoremat.devices.pool import Extent, Pool, Wait

_LATENCY = 1e-4
"""Assumed, for handing a copy to a thread and hearing back."""
_SAMPLE, _REPEATS = 1 << 22, 5
_TRIM_BYTES = 64 << 20
"""The heap is trimmed whenever so many bytes of weights have been fetched."""


class Folder(Pool):
    """Its blocks are offsets in the file, and a thread copies each way."""

    def __init__(self, folder: str, capacity: int) -> None:
        self._folder, self._kept, self._fetched = folder, 0, 0
        self._vacant: dict[int, list[Extent]] = collections.defaultdict(list)
        """By size, the places of weights that are gone."""
        self._mapping: mmap.mmap | None = None
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            key = f"{os.path.realpath(folder)} on {os.stat(folder).st_dev}"
            speed = cache.load("links", key)
            if speed is None:
                cache.store("links", key, speed := self._measured_speed())
        except OSError as error:
            raise self._failure(error) from None
        super().__init__(capacity, speed, _LATENCY)
        self._workers = functools.cache(lambda *_: ThreadPoolExecutor(1, "autoremat-copies"))
        """By direction and by process, since a fork has no threads."""

    def copy(self, storage: torch.UntypedStorage, extents: list[Extent], is_out: bool) -> Wait:
        # Emptied by whoever waits, so that the storage is freed there, and never mid-copy.
        held = [storage]
        self._fetched += storage.nbytes() if self._kept else 0
        if self._fetched >= _TRIM_BYTES:
            self._fetched = 0
            heap.trim()

        def work() -> None:
            address = held[0].data_ptr()
            for offset, start, size in extents:
                self._move(
                    memoryview((ctypes.c_char * size).from_address(address)), offset + start, is_out
                )
                address += size

        future = self._workers(is_out, os.getpid()).submit(work)

        def wait() -> None:
            error = future.exception()
            held.clear()
            if error is not None:
                raise self._failure(error) if isinstance(error, OSError) else error

        return wait

    def keep(self, data: torch.Tensor, owner: object) -> Extent:
        """A pool that keeps weights has nothing else."""
        vacant, data = self._vacant[len(data)], data.cpu()
        extent = vacant.pop() if vacant else Extent(self._kept, 0, len(data))
        try:
            self._move(data.numpy().data, extent.block, is_out=True)
        except OSError as error:
            raise self._failure(error) from None
        pages = -(-len(data) // mmap.PAGESIZE)
        self._kept = max(self._kept, extent.block + pages * mmap.PAGESIZE)
        weakref.finalize(owner, vacant.append, extent).atexit = False
        return extent

    def on_host(self, extent: Extent) -> torch.Tensor:
        """Fetches read the file instead, so that its pages are no part of the process."""
        if self._mapping is None or len(self._mapping) < extent.block + extent.size:
            self._mapping = mmap.mmap(self._file.fileno(), 0)
        return torch.frombuffer(
            self._mapping, dtype=torch.uint8, count=extent.size, offset=extent.block
        )

    def _move(self, memory: memoryview, offset: int, is_out: bool) -> None:
        while len(memory):
            done = (os.pwritev if is_out else os.preadv)(self._file.fileno(), [memory], offset)
            if not done:
                raise OSError(errno.EIO, "its file has been cut short")
            memory, offset = memory[done:], offset + done

    def _measured_speed(self) -> float:
        sample, seconds = memoryview(bytearray(_SAMPLE)), []
        for _ in range(_REPEATS):
            start = time.perf_counter()
            self._move(sample, 0, is_out=True)
            seconds.append(time.perf_counter() - start)
        self._file.truncate(0)
        return _SAMPLE / min(seconds)

    def _failure(self, error: OSError) -> OSError:
        return OSError(
            error.errno,
            f"Cannot offload to {self._folder!r}: {error.strerror}. Make room there, or give "
            "Offload a smaller host= or another folder=.",
        )
