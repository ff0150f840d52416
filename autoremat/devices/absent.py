"""A GPU that is not here, known by its data sheet."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from autoremat.devices import links, pinned, prices
from autoremat.devices.as_cuda import cuda_operators
from autoremat.devices.cuda_allocator import Rounding
from autoremat.devices.device import HOST, Device, Work
from autoremat.devices.estimate import estimate
from autoremat.devices.pool import Pool
from autoremat.ir import collectives
from autoremat.ir.spec import Call, Outcome, Probe
from autoremat.values.hardware import Hardware
from autoremat.values.offload import Offload

# Assumed, not measured: the CUDA context with cuBLAS's workspaces, and what the driver holds back.
_CONTEXT_BYTES = 768 << 20
_DRIVER_SHARE = 0.01


@dataclass(frozen=True)
class Absent(Device):
    """Its probe estimates each call, and runs none."""

    hardware: Hardware

    is_estimate = True

    @property
    def name(self) -> str:
        return self.hardware.name

    @property
    def prices(self) -> prices.Prices:
        return prices.of(self.hardware)

    def identity(self) -> str:
        return repr(self.hardware)

    def footprint(self, nbytes: int) -> int:
        return Rounding().footprint(nbytes)

    def free_bytes(self, with_gaps: bool = False) -> int:
        """All that a process can allocate: not even the weights are on it."""
        if self.hardware.memory is None:
            raise ValueError(
                'The budget "auto" needs to know the memory: pass Hardware(memory=...).'
            )
        memory = self.hardware.memory
        return int(memory - min(_CONTEXT_BYTES + _DRIVER_SHARE * memory, memory / 4))

    def pool(self, offload: Offload) -> Pool:
        """Its host is not known, so without a size there is no limit."""
        return Pool(offload.nbytes or 1 << 50, self.hardware.link, pinned.LATENCY)

    def seconds(self, call: Call | None, run: Work) -> float:
        raise RuntimeError(f"Nothing can be measured on {self.name}, which is only estimated for.")

    def probe(self, tick: Callable[[], None] = lambda: None, *, is_resized: bool = False) -> Probe:
        known: dict[str, Outcome] = {}

        def probe(call: Call) -> Outcome:
            tick()
            if collectives.is_blocking(call.op):
                return links.outcome(call, self)
            if call.signature not in known:
                known[call.signature] = estimate(call, self.prices, self.place)
            return known[call.signature]

        return probe

    def glance(self, call: Call) -> Outcome:
        return self.probe()(call)

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        if self.place != HOST:
            return contextlib.nullcontext()
        return cuda_operators(self.hardware.capability)
