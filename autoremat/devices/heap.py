"""The host's heap: times code on memory that has been used before, and gives free pages back.

glibc hands the top of its heap back to the system whenever much of it is free. So an operator that
runs alone may fault all its pages in again at every run, which can take longer than its work.
"""

from __future__ import annotations

import ctypes
import mmap
import platform
import sys
import time
from collections.abc import Callable

import numpy as np
import torch

from autoremat import compat
from autoremat.ir.spec import leaves

_BLOCK = 120 << 10
"""Below the least size that glibc maps apart from its heap."""
ALWAYS_MAPPED = 32 << 20
"""From this size on it does so in a step too, so that the faults are part of the cost."""
_FAULT_SECONDS = 1e-6
_NEGLIGIBLE = 0.01
_TRIAL_BYTES = 4 << 20


def seconds(run: Callable[[], object]) -> float:
    taken, faults, largest = _timed(run)
    if faults * _FAULT_SECONDS < _NEGLIGIBLE * taken or largest >= ALWAYS_MAPPED:
        return taken
    # While a block lies above the free memory, that stays in the heap.
    blocks = (np.empty(_BLOCK, np.uint8) for _ in range(3 * faults * mmap.PAGESIZE // _BLOCK + 1))
    top = max(list(blocks), key=lambda block: block.ctypes.data)
    run()
    taken = min(taken, _timed(run)[0])
    del top
    return taken


def fresh_byte_seconds() -> float:
    """What a byte that is new from the system adds to the first kernel that writes it."""

    def once() -> float:
        start = time.perf_counter()
        with mmap.mmap(-1, _TRIAL_BYTES, access=mmap.ACCESS_COPY) as pages:
            torch.frombuffer(pages, dtype=torch.int32).fill_(1)
        return time.perf_counter() - start

    with compat.real_tensors():
        return min(once() for _ in range(5)) / _TRIAL_BYTES


def trim() -> None:
    """Returns the heap's free pages to the system, also those between blocks that are in use.

    glibc cannot reuse a freed aligned block for another of the same size once its edges have been
    taken. So a long run of such blocks, with small ones between them, grows the process for good.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _timed(run: Callable[[], object]) -> tuple[float, int, int]:
    """The seconds, the page faults and the bytes of the largest result."""
    faults, start = _faults(), time.perf_counter()
    returned = run()
    taken = time.perf_counter() - start
    sizes = [t.numel() * t.element_size() for t in leaves(returned, torch.Tensor)]
    start = time.perf_counter()
    del returned
    return taken + time.perf_counter() - start, _faults() - faults, max(sizes, default=0)


def _faults() -> int:
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
