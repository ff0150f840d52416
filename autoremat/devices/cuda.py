"""A CUDA device, under PyTorch's caching allocator."""

from __future__ import annotations

import collections
import functools
import platform
import threading
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from autoremat import compat
from autoremat.compat import memory
from autoremat.devices import cuda_allocator, prices
from autoremat.devices.cuda_streams import on_stream
from autoremat.devices.device import Device, Watch, Work
from autoremat.devices.pinned import Pinned
from autoremat.devices.pool import Pool
from autoremat.ir import operators
from autoremat.ir.spec import Call
from autoremat.values import hardware
from autoremat.values.offload import Offload

T = TypeVar("T")

_REPEATS = 4
"""Back to back, as in a step, so that one launch's latency is not the cost."""

_thread = threading.local()
_unsettled: collections.Counter[torch.device] = collections.Counter()
_of_libraries: collections.Counter[torch.device] = collections.Counter()


class Cuda(Device):
    """One card. Its work is timed on the current CUDA stream."""

    @property
    def prices(self) -> prices.Prices:
        return _prices(self.place)

    @classmethod
    def in_use(cls) -> list[torch.device]:
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return [torch.device("cuda", n) for n in range(count) if torch.cuda.memory_allocated(n)]

    def identity(self) -> str:
        return f"{_card(self.place)}, {cuda_allocator.rounding()}"

    def footprint(self, nbytes: int) -> int:
        return cuda_allocator.rounding().footprint(nbytes)

    def slack(self, charged: int) -> int:
        return cuda_allocator.rounding().slack(charged)

    def allocated_bytes(self) -> int:
        return self._statistics("allocated_bytes")[0]["current"]

    def free_bytes(self, with_gaps: bool = False) -> int:
        free, total = torch.cuda.mem_get_info(self.place)
        counters = self._statistics("reserved_bytes", "allocated_bytes", "inactive_split_bytes")
        reserved, allocated, gaps = (counter["current"] for counter in counters)
        unused, their_gaps = cuda_allocator.unused_in_private_pools(self.place, counters[0])
        most = cuda_allocator.most_reserved(self.place, free + reserved, total)
        return most - allocated - unused - (0 if with_gaps else gaps - their_gaps)

    def pool(self, offload: Offload) -> Pool:
        if offload.folder is not None:
            warnings.warn(
                "A GPU offloads to host memory, so Offload's folder= is not used.", stacklevel=1
            )
        card = f"{_card(self.place)} as {self.place} of {platform.node()}"
        return Pinned(self.place, offload.nbytes, card)

    def stop_fragmenting(self) -> None:
        cuda_allocator.stop_fragmenting(self.place)

    def begin_step(self) -> None:
        if cuda_allocator.is_crowded(self.place):
            self.free_bytes()  # Which sets the allocator's limit.

    def end_step(self) -> None:
        cuda_allocator.lift_limit(self.place)

    def watch(self) -> Watch:
        [before], libraries = self._statistics("allocated_bytes"), _of_libraries[self.place]

        def peak() -> int | None:
            [now] = self._statistics("allocated_bytes")
            return now["peak"] - before["current"] if now["peak"] > before["peak"] else None

        def held() -> int:
            later = _of_libraries[self.place] - libraries
            return self.allocated_bytes() - before["current"] - later

        return Watch(peak, held)

    def prepare(self) -> int:
        """cuBLAS and cuBLASLt keep a workspace for each thread and stream."""
        seen = vars(_thread).setdefault("streams", set())
        stream = torch.cuda.current_stream(self.place)
        if stream not in seen and not torch.cuda.is_current_stream_capturing():
            before = self.allocated_bytes()
            with compat.real_tensors():
                self.on_both_threads(self._multiply)
            for counter in (_unsettled, _of_libraries):
                counter[self.place] += max(self.allocated_bytes() - before, 0)
            seen.add(stream)
        return _unsettled[self.place]

    def settle(self) -> int:
        self.prepare()
        return _unsettled.pop(self.place, 0)

    def seconds(self, call: Call | None, run: Work) -> float:
        self.synchronize()
        start = time.perf_counter()
        for _ in range(_REPEATS):
            run()
        self.synchronize()
        return (time.perf_counter() - start) / _REPEATS

    def is_tuned(self, call: Call) -> bool:
        return bool(torch.backends.cudnn.benchmark) and "convolution" in operators.name(call.op)

    def on_both_threads(self, work: Callable[[], T]) -> list[T]:
        return [work()] if memory.is_autograd_thread() else [work(), self.aside(work)]

    def on_thread_of(self, call: Call, work: Callable[[], T]) -> T:
        """cuDNN builds a plan for each shape and thread, which takes milliseconds."""
        name = operators.name(call.op)
        is_cudnn = "backward" in name and ("convolution" in name or "cudnn" in name)
        is_apart = torch.autograd.is_multithreading_enabled() and not memory.is_autograd_thread()
        return self.aside(work) if is_cudnn and is_apart else work()

    def aside(self, work: Callable[[], T]) -> T:
        """On autograd's thread if that is free: any other would need a cuBLAS workspace too."""
        stream, is_taken = torch.cuda.current_stream(self.place), memory.is_autograd_thread()
        results: list[T] = []

        def start() -> None:
            with on_stream(stream):
                if is_taken:
                    results.append(work())
                    return
                carrier = torch.empty(0, device=self.place, requires_grad=True).clone()
                carrier.register_hook(lambda _: results.append(work()))
                carrier.backward(carrier.detach())

        # From this thread, the engine would take up the nodes of a backward that is being traced.
        super().aside(start)
        return results[0]

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.place).synchronize()

    def _changes(self, *works: Work) -> list[list[int]]:
        """cudaMallocAsync tells the profiler nothing. It has only a peak, which must be reset."""
        if cuda_allocator.is_native():
            return super()._changes(*works)
        changes, results = [], []
        for work in works:
            self.synchronize()
            torch.cuda.reset_peak_memory_stats(self.place)
            before = self.allocated_bytes()
            results.append(work())
            self.synchronize()
            [now] = self._statistics("allocated_bytes")
            changes.append([now["peak"] - before, before - now["peak"], now["current"] - before])
        return changes

    def _statistics(self, *names: str) -> list[dict[str, int]]:
        torch.cuda.init()
        found = torch.cuda.memory_stats_as_nested_dict(self.place)
        return [found[name]["all"] for name in names]

    def _multiply(self) -> None:
        square = torch.zeros(16, 16, dtype=torch.float32, device=self.place)
        torch.addmm(square[0], square, square.mm(square))


@functools.cache
def _card(place: torch.device) -> str:
    return f"{torch.cuda.get_device_name(place)}, cuDNN {torch.backends.cudnn.version()}"


@functools.cache
def _prices(place: torch.device) -> prices.Prices:
    major, minor = torch.cuda.get_device_capability(place)
    return prices.of(hardware.like(torch.cuda.get_device_name(place), major + minor / 10))
