"""Traces through DTensors, down to the local tensors and collectives that each rank runs."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from autoremat import compat
from autoremat.compat import OpOverload, dtensors
from autoremat.ir import operators
from autoremat.ir.spec import leaves
from autoremat.passes.capture.piece import Kind
from autoremat.passes.capture.proxy import Proxy
from autoremat.values.errors import CaptureError

if TYPE_CHECKING:
    from autoremat.passes.capture.tracer import Tracer


class Distribution:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer: Any = weakref.ref(tracer)  # A cycle would keep the step of its probe alive.
        self.placements = dtensors.Placements()
        self._is_passing_on = False

    def wrapped_input(self, proxy: Proxy, kind: Kind) -> Any:
        """A DTensor of this kind that holds `proxy`, whose node it carries."""
        wrapper = dtensors.wrap(proxy, kind.place, kind.requires_grad)
        if kind.grad_dtype is not None:
            wrapper.grad_dtype = kind.grad_dtype
        with torch.enable_grad():
            wrapper = wrapper if kind.is_leaf else _Intermediate.apply(wrapper)
        wrapper.node = proxy.node
        return wrapper

    def dispatch(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Have DTensor run `op`, so that the tracer sees what it does to the local tensors."""
        tracer = self._tracer()
        if self._is_passing_on:
            self._is_passing_on = False
            return NotImplemented
        tensors = filter(dtensors.is_distributed, leaves((args, kwargs), torch.Tensor))
        if dtensors.moves_generator(op, next(tensors)):
            raise CaptureError(f"calls {operators.name(op)} on a DTensor", "Call it on to_local().")
        with compat.no_torch_function(), tracer:
            self._is_passing_on = True
            try:
                return op(*args, **kwargs)
            finally:
                self._is_passing_on = False

    def local_output(self, tensor: Any) -> Proxy:
        """The proxy of an output. If that is a DTensor, the runtime wraps it again."""
        proxy: Any = dtensors.local(tensor)
        if dtensors.is_distributed(tensor):
            proxy = tensor.to_local()
            self.placements.outputs[proxy.node] = dtensors.placed(tensor)
        return proxy  # type: ignore[no-any-return]

    def local_gradient(self, position: int, gradient: Any) -> Proxy:
        """The proxy of a gradient for the input at `position`."""
        tracer = self._tracer()
        if not dtensors.is_distributed(gradient):
            return dtensors.local(gradient)  # type: ignore[return-value]
        place = self.placements.gradients.get(position)
        if place is None:
            given: Any = [*tracer.inputs.values()][position].place
            # As in plain PyTorch, it keeps the placements that it came in.
            place = dtensors.new_place(
                given.mesh, gradient.placements, given.shape, gradient.dtype, given.stride
            )
            self.placements.gradients[position] = place
        if gradient.placements != place.placements:
            gradient = gradient.redistribute(placements=place.placements)
        return dtensors.local(gradient)  # type: ignore[return-value]


class _Intermediate(torch.autograd.Function):
    """The same DTensor, but no leaf."""

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        return dtensors.wrap(dtensors.local(tensor), dtensors.placed(tensor))

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:  # type: ignore[override]
        return gradient
