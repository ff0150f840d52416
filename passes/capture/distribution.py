"""Traces through DTensors, down to the local tensors and collectives that each rank runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from autoremat import compat
from autoremat.compat import OpOverload, dtensors
from autoremat.ir import operators
from autoremat.ir.spec import leaves, substitute
from autoremat.passes.capture.ghost import Ghost

if TYPE_CHECKING:
    from autoremat.passes.capture.tracer import Tracer


class Distribution:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.placements = dtensors.Placements()
        self._is_passing_on = False

    def wrapped_input(self, ghost: Ghost, real: Any) -> Any:
        """A DTensor that is laid out as `real` is and holds `ghost`, whose node it carries."""
        tracer = self._tracer
        with tracer.paused(), compat.no_torch_function():
            ghost.requires_grad_(False)
            wrapper = dtensors.wrap(ghost, dtensors.placed(real), real.requires_grad)
            compat.copy_grad_dtype(real, wrapper)
            with torch.enable_grad():
                wrapper = wrapper if real.is_leaf else _Intermediate.apply(wrapper)
            wrapper.node = ghost.node
        self.excuse([ghost])
        return wrapper

    def excuse(self, ghosts: Sequence[Ghost]) -> None:
        """These, the latest ghosts, are held for good by a wrapper, which is no leak."""
        del self._tracer.ghosts[len(self._tracer.ghosts) - len(ghosts) :]

    def dispatch(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Have DTensor run `op`, so that the tracer sees what it does to the local tensors."""
        tracer = self._tracer
        if self._is_passing_on:
            self._is_passing_on = False
            return NotImplemented
        tensors = filter(dtensors.is_distributed, leaves((args, kwargs), torch.Tensor))
        if dtensors.moves_generator(op, next(tensors)):
            tracer.refuse(f"calls {operators.name(op)} on a DTensor", "Call it on to_local().")
        # DTensor's own Python fills caches, and is none of the model's state.
        with tracer.paused(), compat.no_torch_function():
            args, kwargs = substitute((tuple(args), kwargs), torch.Tensor, self._lifted)
            with tracer:
                self._is_passing_on = True
                try:
                    return op(*args, **kwargs)
                finally:
                    self._is_passing_on = False

    def local_outputs(self, returned: Any) -> Any:
        """`returned` with the local tensor of each DTensor, which the runtime wraps again."""

        def unwrap(tensor: Any) -> torch.Tensor:
            tensor = self._tracer.lift(tensor)
            ghost = tensor.to_local()
            self.placements.outputs[ghost.node] = dtensors.placed(tensor)
            return ghost

        return dtensors.map_distributed(returned, unwrap)

    def local_gradient(self, position: int, gradient: Any) -> Ghost:
        """The ghost of a gradient for the input at `position`."""
        tracer = self._tracer
        if not dtensors.is_distributed(gradient):
            return tracer.lift(gradient)
        place = self.placements.gradients.get(position)
        if place is None:
            given = dtensors.placed([*tracer.lifted.values()][position])
            # As in plain PyTorch, it keeps the placements that it came in.
            place = dtensors.new_place(
                given.mesh, gradient.placements, given.shape, gradient.dtype, given.stride
            )
            self.placements.gradients[position] = place
        if gradient.placements != place.placements:
            gradient = gradient.redistribute(placements=place.placements)
        return tracer.lift(dtensors.local(gradient))

    def _lifted(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._tracer.lift(tensor) if dtensors.is_distributed(tensor) else tensor


class _Intermediate(torch.autograd.Function):
    """The same DTensor, but no leaf."""

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        return dtensors.wrap(dtensors.local(tensor), dtensors.placed(tensor))

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:  # type: ignore[override]
        return gradient
