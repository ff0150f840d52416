"""A CUDA device's pool: host memory that is pinned here, and a side stream each way.

PyTorch's pinned allocator rounds each block up to a power of two. `record_stream` is not used
either, as it makes the peak depend on timing: a parcel holds its storage until the wait.
"""

from __future__ import annotations

import functools
import mmap
import os
import time
import warnings
import weakref

import torch

from autoremat import cache, compat
from autoremat.compat import memory
from autoremat.devices import host
from autoremat.devices.cuda_streams import on_stream
from autoremat.devices.pool import Arena, Extent, Pool, Wait, capacity
from autoremat.values.text import format_bytes

LATENCY = 1e-5
"""Assumed, for a copy's launch and its event."""
_SAMPLE, _REPEATS = 1 << 22, 16
_LEFT_FREE = 0.05
"""The share of the host's free memory that is never pinned."""

_arenas: weakref.WeakValueDictionary[torch.device, PinnedArena] = weakref.WeakValueDictionary()
_never_unmapped: list[torch.Tensor] = []


class PinnedArena(Arena):
    """The host tensors of all of a device's pools. They stay pinned until the last pool goes."""

    def __init__(self, place: torch.device) -> None:
        super().__init__()
        self._place, self.can_pin = place, True
        self._left_free = int(_LEFT_FREE * host.free_bytes())
        self._pageable = 0
        self._registered: list[torch.Tensor] = []
        release = weakref.finalize(self, _unpin, self._registered, place, os.getpid())
        release.atexit = False

    def room(self) -> int:
        """Pinning takes a block's pages at once. Those of a pageable block are taken later."""
        return (host.free_bytes() - self._pageable - self._left_free) // host.ranks()

    def allocate(self, nbytes: int) -> torch.Tensor:
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        block = torch.frombuffer(pages, dtype=torch.uint8)
        failure = memory.pin(block, self._place) if self.can_pin else None
        if failure is not None:
            self.can_pin = False
            warnings.warn(
                f"autoremat cannot pin more host memory ({failure}), so it offloads to pageable "
                "memory. The results are the same, but those copies will not overlap with compute.",
                stacklevel=1,
            )
        if self.can_pin:
            self._registered.append(block)
        else:
            self._pageable += nbytes
        return block


class Pinned(Pool):
    """Copies on the device's side streams. `card` is the key of the link's speed in the cache."""

    def __init__(self, place: torch.device, asked: int | None, card: str) -> None:
        self.place, self._pins_weights = place, True
        self._arena = arena = _arenas.get(place) or _arenas.setdefault(place, PinnedArena(place))
        speed = cache.load("links", card)
        if speed is None:
            speed = self._measured_speed()
            if arena.can_pin:
                cache.store("links", card, speed)
        most = capacity(asked, host.free_bytes(), "free host memory", arena.size)
        super().__init__(most, speed, LATENCY, arena)

    def copy(self, storage: torch.UntypedStorage, extents: list[Extent], is_out: bool) -> Wait:
        main, side = torch.cuda.current_stream(self.place), _streams(self.place)[is_out]
        rest = torch.empty(0, dtype=torch.uint8, device=self.place).set_(storage)
        # Going out, for the kernel that writes it. Coming in, for those that had this memory.
        side.wait_stream(main)
        with on_stream(side):
            for block, start, size in extents:
                here, there, rest = rest[:size], block[start : start + size], rest[size:]
                (there if is_out else here).copy_(here if is_out else there, non_blocking=True)
        done = side.record_event()

        def wait() -> None:
            for stream in {main, torch.cuda.current_stream(self.place)}:
                stream.wait_event(done)

        return wait

    def expect(self, nbytes: int) -> None:
        """Pinning reads in the pages of a mapped file, and none of them can then be dropped."""
        if nbytes > (room := host.free_bytes() // host.ranks() + host.resident_bytes()):
            self._pins_weights = False
            _warn_of_pageable_weights(
                f"they take {format_bytes(nbytes)}, and it has {format_bytes(room)}"
            )

    def keep(self, data: torch.Tensor, owner: object) -> Extent:
        data = data.cpu()
        block = _alias(data)
        if self._pins_weights and not data.is_pinned():
            if (failure := memory.pin(block, self.place)) is None:
                weakref.finalize(owner, _unpin, [block], self.place, os.getpid()).atexit = False
            else:
                _warn_of_pageable_weights(failure)
        return Extent(block, 0, len(block))

    def on_host(self, extent: Extent) -> torch.Tensor:
        return _alias(extent.block)

    def _measured_speed(self) -> float:
        """Of the slower direction."""
        with compat.real_tensors():
            storage, seconds = torch.UntypedStorage(_SAMPLE, device=self.place), []
            extents = self._arena.take(_SAMPLE)
            for is_out in (True, True, False):  # The first round warms up.
                start = time.perf_counter()
                for _ in range(_REPEATS):
                    self.copy(storage, extents, is_out)
                _streams(self.place)[is_out].synchronize()
                seconds.append(time.perf_counter() - start)
        self._arena.give_back(extents)
        return _SAMPLE * _REPEATS / max(seconds[1:])


def _alias(data: torch.Tensor) -> torch.Tensor:
    """The same bytes, as a storage of their own."""
    start = int(data.storage_offset())
    return torch.empty(0, dtype=torch.uint8).set_(data.untyped_storage()[start : start + len(data)])


def _warn_of_pageable_weights(cause: str) -> None:
    warnings.warn(
        f"The host cannot pin all the parked weights ({cause}). The results are the same, but "
        "those fetches are slower and will not overlap with compute.",
        stacklevel=1,
    )


@functools.cache
def _streams(place: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    return torch.cuda.Stream(place), torch.cuda.Stream(place)


def _unpin(blocks: list[torch.Tensor], place: torch.device, process: int) -> None:
    if os.getpid() != process:  # A forked process lacks the pages, and may use their addresses.
        _never_unmapped.extend(blocks)
        return
    for stream in _streams(place) if blocks else ():
        stream.synchronize()
    while blocks:
        memory.unpin(blocks.pop(), place)
