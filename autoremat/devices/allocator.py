"""Bytes as the device's allocator counts them."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from autoremat import compat

_CUDA_BLOCK = 512
_CUDA_UNSPLIT = 1 << 20
"""A request above this size may be given, and charged for, a cached block this much larger."""


def footprint(nbytes: int, device_type: str) -> int:
    """The most that the allocator can charge for `nbytes`."""
    if device_type != "cuda":
        return nbytes
    rounded = -(-nbytes // _CUDA_BLOCK) * _CUDA_BLOCK
    return rounded + (_CUDA_UNSPLIT if rounded > _CUDA_UNSPLIT else 0)


@dataclass(frozen=True)
class Reading:
    held: int
    peak: int
    """The most that was held since the previous reading."""
    seconds: float


Work = Callable[[Callable[[], None]], object]
"""Takes a function that it calls wherever it wants a reading."""


def measure_peak(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `work` holds at once. It must free nothing older than itself."""
    return readings(functools.partial(_read_after, work), device, worst_case=False)[0].peak


def worst_peak(work: Callable[[], object], device: torch.device) -> int:
    """As `measure_peak`, but true whichever cached blocks the allocator hands out next time."""
    return readings(functools.partial(_read_after, work), device)[0].peak


def _read_after(work: Callable[[], object], read: Callable[[], None]) -> None:
    work()
    read()


def readings(work: Work, device: torch.device, worst_case: bool = True) -> list[Reading]:
    """Bytes above those held when `work` began."""
    if device.type == "cuda":
        return _cuda_readings(work, device, worst_case)
    if compat.profiler_is_running():
        # A thread can have only one profiler, and this thread's belongs to the user.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_in_this_threads_modes(lambda: _cpu_readings(work))).result()
    return _cpu_readings(work)


def _cpu_readings(work: Work) -> list[Reading]:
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


def _cuda_readings(work: Work, device: torch.device, worst_case: bool) -> list[Reading]:
    weights = {"allocated_bytes.all": 1}
    if worst_case and torch.cuda.get_allocator_backend() == "native":
        weights = {
            "requested_bytes.all": 1,
            "allocation.all": _CUDA_BLOCK,
            "allocation.large_pool": _CUDA_UNSPLIT,
        }

    def sample() -> tuple[int, int, float]:
        torch.cuda.synchronize(device)
        stats = torch.cuda.memory_stats(device)
        torch.cuda.reset_peak_memory_stats(device)
        held, peak = (
            sum(stats[f"{counter}.{kind}"] * weight for counter, weight in weights.items())
            for kind in ("current", "peak")
        )
        return held, peak, time.perf_counter()

    samples = [sample()]
    work(lambda: samples.append(sample()))
    base = samples[0][0]
    return [
        Reading(held - base, peak - base, now - before)
        for (_, _, before), (held, peak, now) in itertools.pairwise(samples)
    ]


def _in_this_threads_modes(work: Callable[[], list[Reading]]) -> Callable[[], list[Reading]]:
    grad = torch.is_grad_enabled()
    dtype, cast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def carried() -> list[Reading]:
        with torch.set_grad_enabled(grad), torch.autocast("cpu", dtype, enabled=cast):
            return work()

    return carried
