"""Bytes as the device's allocator counts them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from autoremat.passes import compat

_CUDA_BLOCK = 512
_CUDA_UNSPLIT = 1 << 20
"""A request above this size may be given, and charged for, a cached block this much larger."""


def footprint(nbytes: int, device_type: str) -> int:
    """The most that the allocator can charge for `nbytes`."""
    if device_type != "cuda":
        return nbytes
    rounded = -(-nbytes // _CUDA_BLOCK) * _CUDA_BLOCK
    return rounded + (_CUDA_UNSPLIT if rounded > _CUDA_UNSPLIT else 0)


def measure_peak(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `work` holds at once. It must free nothing older than itself."""
    if device.type == "cuda":
        return _cuda_rise(work, device)("allocated_bytes.all")
    if compat.profiler_is_running():
        # A thread can have only one profiler, and this thread's belongs to the user.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_cpu_peak, _in_this_threads_modes(work)).result()
    return _cpu_peak(work)


def worst_peak(work: Callable[[], object], device: torch.device) -> int:
    """As `measure_peak`, but true whichever cached blocks the allocator hands out next time."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return measure_peak(work, device)
    rise = _cuda_rise(work, device)
    slack = rise("allocation.all") * _CUDA_BLOCK + rise("allocation.large_pool") * _CUDA_UNSPLIT
    return rise("requested_bytes.all") + slack


def _cpu_peak(work: Callable[[], object]) -> int:
    with compat.cpu_allocations() as changes:
        work()
    return max(itertools.accumulate(changes, initial=0))


def _cuda_rise(work: Callable[[], object], device: torch.device) -> Callable[[str], int]:
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)
    work()
    torch.cuda.synchronize(device)
    after = torch.cuda.memory_stats(device)
    return lambda counter: after[f"{counter}.peak"] - before[f"{counter}.current"]


def _in_this_threads_modes(work: Callable[[], object]) -> Callable[[], object]:
    grad = torch.is_grad_enabled()
    dtype, cast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def carried() -> object:
        with torch.set_grad_enabled(grad), torch.autocast("cpu", dtype, enabled=cast):
            return work()

    return carried
