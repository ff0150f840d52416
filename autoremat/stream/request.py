"""One call of a module, or of a function that stands for a step."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat import compat
from autoremat.ir.spec import leaves
from autoremat.passes.capture import outputs
from autoremat.stream.snapshot import Snapshot


@dataclass(eq=False)
class Request:
    model: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Collection[str | int] | None = None

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    @contextlib.contextmanager
    def cut_off(self) -> Iterator[None]:
        """Meanwhile its arguments have the same data, but no autograd history that a run could
        change: writing to a tensor in place makes that run part of its history for good."""
        given = self.args, self.kwargs
        aliases = {id(t): new_branch(t) for t in leaves(given, torch.Tensor) if t.grad_fn}
        self.args, self.kwargs = exchanged(given, aliases)
        try:
            yield
        finally:
            self.args, self.kwargs = given

    def selected(self) -> Any:
        """Run it, and leave out the outputs that are not wanted."""
        returned = self.run()
        return returned if self.outputs is None else outputs.select(returned, self.outputs)

    def snapshot(self) -> Snapshot:
        return Snapshot((self.model, self.forward, self.args, self.kwargs))


def exchanged(tree: Any, by_id: Mapping[int, Any]) -> Any:
    """`tree` with some objects exchanged. Only the containers around those are copied."""
    if id(tree) in by_id or not isinstance(tree, list | tuple | dict):
        return by_id.get(id(tree), tree)
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    changes = {key: new for key, old in items if (new := exchanged(old, by_id)) is not old}
    if not changes:
        return tree
    if isinstance(tree, tuple):
        build = getattr(tree, "_make", type(tree))
        return build([changes.get(index, old) for index, old in enumerate(tree)])
    twin = copy.copy(tree)
    for key, new in changes.items():
        twin[key] = new
    return twin


def new_branch(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that needs a gradient and may be written to, at the start of a graph of its own."""
    with torch.enable_grad():
        return _Branch.apply(torch.empty(0, requires_grad=True), [compat.unversioned(tensor)])


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, None]:
        return None, None
