"""The calls that a recipe waits for, and the real tensors that they start from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from autoremat import compat, devices
from autoremat.ir.graph import Head
from autoremat.ir.seeds import Autocast, autocast_as, autocast_state
from autoremat.ir.spec import Spec, leaves, substitute
from autoremat.passes.capture.piece import Signature
from autoremat.passes.lowering.reserves import recipe_room


class Leaf:
    """A real tensor, which must still be as it was when the calls run."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor, compat.version(tensor)
        with torch.enable_grad():
            self._alias = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
        """Keeps its data and its history, which Python may replace with no new version."""
        self._identity = _identity(tensor)

    def checked(self) -> Tensor:
        if compat.version(self.tensor) != self._version:
            raise RuntimeError(
                "This wide output is computed when it is read, and a frozen weight or a large "
                "tensor that it comes from has been changed in place since. Read it before that "
                "change, or pass exact=True, under which outputs are made at once."
            )
        return self.tensor if _identity(self.tensor) == self._identity else self._alias


def _identity(tensor: Tensor) -> tuple[object, ...]:
    return tensor.requires_grad, tensor.grad_fn, tensor.untyped_storage(), Spec.of(tensor)


@dataclass(frozen=True, eq=False)
class Formula:
    """A call that has not run. Its arguments may be formulas and leaves."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    autocast: Autocast = field(default_factory=autocast_state)
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    head: Head | None = None
    """Given for the linear layer that it all starts from."""

    def parts(self) -> Iterator[Formula | Leaf]:
        return leaves((self.args, self.kwargs), Formula | Leaf)

    def order(self) -> list[Formula | Leaf]:
        """All that it is made of, each once and after its own parts."""
        found: dict[Formula | Leaf, None] = {}
        _visit(self, found)
        return list(found)

    def tensors(self) -> list[Tensor]:
        return [part.checked() for part in self.order() if isinstance(part, Leaf)]

    def run(self, tensors: Sequence[Tensor]) -> Any:
        """Make the calls, on these in the place of its own `tensors`."""
        order, has_grad = self.order(), torch.is_grad_enabled()
        calls = [part for part in order if isinstance(part, Formula)]
        known = dict(zip((part for part in order if part not in calls), tensors, strict=True))
        last = {part: call for call in calls for part in call.parts()}
        for call in calls:
            args, kwargs = substitute((call.args, call.kwargs), Formula | Leaf, known.__getitem__)
            with autocast_as(call.autocast), torch.set_grad_enabled(has_grad and call.has_grad):
                known[call] = call.function(*args, **kwargs)
            known = {part: x for part, x in known.items() if last.get(part) is not call}
        return known[self]

    def heads(self) -> list[tuple[Head, Tensor]]:
        """Each with its input."""
        calls = (part for part in self.order() if isinstance(part, Formula))
        return [(call.head, call.args[0].tensor) for call in calls if call.head is not None]

    def room(self, is_seeded: bool) -> tuple[int, int, int]:
        """The lasting and the passing bytes of its heads in tiles, and their inputs' in fp32."""
        lasting = passing = narrow = 0
        for head, x in self.heads():
            device, has_grad = devices.of(x.device), is_seeded and x.requires_grad
            is_trained = has_grad or (is_seeded and head.trained_bytes > 0)
            own = recipe_room(head, x.numel() // head.inner, is_trained, device)
            lasting, passing = lasting + own[0], passing + own[1]
            narrow += device.footprint(4 * x.numel()) * has_grad
        return lasting, passing, narrow


def _visit(part: Formula | Leaf, found: dict[Formula | Leaf, None]) -> None:
    if part not in found:
        for inner in part.parts() if isinstance(part, Formula) else ():
            _visit(inner, found)
        found[part] = None


class Runner(Protocol):
    """Records and plans the calls on recipes, as the stream does those of a model."""

    def describe(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Signature | None:
        """None if the call cannot wait."""

    def run(self, formula: Formula, tensors: Sequence[Tensor]) -> Any:
        """As `Formula.run`, under a plan that has tiles."""

    def counted(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call that may need a recipe whole, and have the step count what it takes."""
