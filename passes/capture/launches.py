"""The launch of a Triton kernel, as an operator of the graph."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from autoremat import devices
from autoremat.compat import triton_writes
from autoremat.ir.spec import Outcome, leaves
from autoremat.passes.capture.proxy import Proxy

_SUPPLIED = torch.Tensor, int, float


@dataclass(frozen=True, eq=False, repr=False)
class Launch:
    """A kernel and its fixed arguments. Call it with the grid and the other arguments, in order."""

    kernel: Any
    names: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]
    written_arguments: tuple[int, ...]
    """Positions in its own call."""

    @property
    def __name__(self) -> str:
        return str(self.kernel.fn.__name__)

    def __repr__(self) -> str:
        return f"triton {self.__name__}"

    def __call__(self, grid: Any, /, *values: Any) -> None:
        proxies = list(leaves(values, Proxy))
        if not proxies:
            named = dict(zip(self.names, values, strict=True))
            self.kernel.run(grid=tuple(grid), warmup=False, **named, **dict(self.constants))
            return
        # It is not run on made-up data, where it might follow a bad index. So its time is a guess.
        tracer = proxies[0].tracer
        specs = [tracer.values[proxy.node].spec for proxy in proxies]
        seconds = devices.of(specs[0].device).prices.traffic(sum(spec.nbytes for spec in specs))
        tracer.record(self, (grid, *values), Outcome(None, seconds))


def prepared(
    kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Launch, tuple[Any, ...]]:
    """For `kernel[grid](*args, **kwargs)`, the `Launch` and what to call it with."""
    defaults = {p.name: p.default for p in kernel.params if p.has_default}
    given = defaults | dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    own = {name: given[name] for name in kernel.arg_names}
    fixed = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
    supplied = {n: v for n, v in own.items() if n not in fixed and isinstance(v, _SUPPLIED)}
    kinds: Any = tuple(
        v.dtype if isinstance(v, torch.Tensor) else type(v) for v in supplied.values()
    )
    constants = tuple((name, value) for name, value in given.items() if name not in supplied)
    launch = _launch(kernel, tuple(supplied), kinds, constants)
    return launch, (list(grid(own) if callable(grid) else grid), *supplied.values())


@functools.lru_cache(maxsize=1024)
def _launch(
    kernel: Any, names: tuple[str, ...], kinds: tuple[Any, ...], constants: tuple[Any, ...]
) -> Launch:
    samples = (
        torch.empty(0, dtype=kind, device="meta") if isinstance(kind, torch.dtype) else kind(3)
        for kind in kinds
    )
    given = dict(constants) | dict(zip(names, samples, strict=True))
    written = triton_writes.written_by_kernel(
        kernel, {name: given[name] for name in kernel.arg_names}
    )
    positions = (at for at, name in enumerate(names, start=1) if name in written)
    return Launch(kernel, names, constants, tuple(positions))
