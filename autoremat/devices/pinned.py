"""A CUDA device's pool: host memory that is pinned here, and a side stream each way.

PyTorch's pinned allocator rounds each block up to a power of two. `record_stream` is not used
either, as it makes the peak depend on timing: a parcel holds its storage until the wait.
"""

from __future__ import annotations

import functools
import time
import warnings
import weakref

import torch

from autoremat import cache, compat
from autoremat.compat import memory
from autoremat.devices.pool import Extent, Pool, Wait

LATENCY = 1e-5
"""Assumed, for a copy's launch and its event."""
_SAMPLE, _REPEATS = 1 << 22, 16


class Pinned(Pool):
    """Its blocks are host tensors, which stay registered until the pool goes."""

    def __init__(self, place: torch.device, capacity: int, card: str) -> None:
        self._place, self._streams, self._can_pin = place, _streams(place), True
        self._registered: list[torch.Tensor] = []
        weakref.finalize(self, _unpin, self._registered, self._streams).atexit = False
        speed = cache.load("links", card)
        if speed is None:
            speed = self._measured_speed()
            if self._can_pin:
                cache.store("links", card, speed)
        super().__init__(capacity, speed, LATENCY)

    def copy(self, storage: torch.UntypedStorage, extents: list[Extent], is_out: bool) -> Wait:
        main, side = torch.cuda.current_stream(self._place), self._streams[is_out]
        rest = torch.empty(0, dtype=torch.uint8, device=self._place).set_(storage)
        # Going out, for the kernel that writes it. Coming in, for those that had this memory.
        side.wait_stream(main)
        with torch.cuda.stream(side):
            for block, start, size in extents:
                here, there, rest = rest[:size], block[start : start + size], rest[size:]
                (there if is_out else here).copy_(here if is_out else there, non_blocking=True)
        done = side.record_event()

        def wait() -> None:
            for stream in {main, torch.cuda.current_stream(self._place)}:
                stream.wait_event(done)

        return wait

    def _allocate(self, nbytes: int) -> torch.Tensor:
        block = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        failure = memory.pin(block, self._place) if self._can_pin else None
        if failure is not None:
            self._can_pin = False
            warnings.warn(
                f"autoremat cannot pin more host memory ({failure}), so it offloads to pageable "
                "memory. The results are the same, but those copies will not overlap with compute.",
                stacklevel=1,
            )
        elif self._can_pin:
            self._registered.append(block)
        return block

    def _measured_speed(self) -> float:
        """Of the slower direction."""
        with compat.real_tensors():
            storage, seconds = torch.UntypedStorage(_SAMPLE, device=self._place), []
            extents = [Extent(self._allocate(_SAMPLE), 0, _SAMPLE)]
            for is_out in (True, True, False):  # The first round warms up.
                start = time.perf_counter()
                for _ in range(_REPEATS):
                    self.copy(storage, extents, is_out)
                self._streams[is_out].synchronize()
                seconds.append(time.perf_counter() - start)
        _unpin(self._registered, self._streams)
        return _SAMPLE * _REPEATS / max(seconds[1:])


@functools.cache
def _streams(place: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    return torch.cuda.Stream(place), torch.cuda.Stream(place)


def _unpin(blocks: list[torch.Tensor], streams: tuple[torch.cuda.Stream, ...]) -> None:
    for stream in streams if blocks else ():
        stream.synchronize()
    while blocks:
        torch.cuda.cudart().cudaHostUnregister(blocks[-1].data_ptr())
        blocks.pop()
