"""A CUDA device, under PyTorch's caching allocator."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable

import torch

from autoremat.devices.device import Device, Reading, Speeds, Work
from autoremat.ir.spec import Call

_BLOCK = 512
_UNSPLIT = 1 << 20
"""A request above this size may be given, and charged for, a cached block this much larger."""
_REPEATS = 4
"""Back to back, as in a step, so that one launch's latency is not the cost."""


def default_footprint(nbytes: int) -> int:
    rounded = -(-nbytes // _BLOCK) * _BLOCK
    return rounded + (_UNSPLIT if rounded > _UNSPLIT else 0)


class Cuda(Device):
    speeds = Speeds(latency=2e-5, bandwidth=2e11, copying=2e12)  # NVLink.
    runs_kernels = True

    def identity(self) -> str:
        return _card(self.place)

    def footprint(self, nbytes: int) -> int:
        return default_footprint(nbytes)

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.place)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.place))
        reserved = torch.cuda.memory_reserved(self.place)
        return min(free + reserved, allowed) - torch.cuda.memory_allocated(self.place)

    def readings(self, work: Work, worst_case: bool = True) -> list[Reading]:
        weights = {"allocated_bytes.all": 1}
        if worst_case and torch.cuda.get_allocator_backend() == "native":
            weights = {
                "requested_bytes.all": 1,
                "allocation.all": _BLOCK,
                "allocation.large_pool": _UNSPLIT,
            }

        def sample() -> tuple[int, int, float]:
            torch.cuda.synchronize(self.place)
            stats = torch.cuda.memory_stats(self.place)
            torch.cuda.reset_peak_memory_stats(self.place)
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

    def seconds(self, call: Call | None, run: Callable[[], object]) -> float:
        self.synchronize()
        start = time.perf_counter()
        for _ in range(_REPEATS):
            run()
        self.synchronize()
        return (time.perf_counter() - start) / _REPEATS

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.place).synchronize()


@functools.cache
def _card(place: torch.device) -> str:
    return f"{torch.cuda.get_device_name(place)}, cuDNN {torch.backends.cudnn.version()}"
