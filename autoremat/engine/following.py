"""Follows a model's outputs through the code that makes a loss of them, for the ledger to count.

No mode may stay on once the model has returned. So until the backward pass each output is of a
subclass, which hears of every function that is applied to it, and passes on to the results.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from autoremat import compat
from autoremat.compat import live, patches
from autoremat.engine.ledger import Ledger
from autoremat.ir.spec import leaves
from autoremat.runtime.program import is_a_program
from autoremat.runtime.tape.notes import gone

_followed: WeakIdKeyDictionary = WeakIdKeyDictionary()


def start(ledger: Ledger, outputs: Sequence[torch.Tensor]) -> None:
    ledger.is_outside, ledger.since = True, compat.last_sequence_number()
    follow(ledger, outputs)


def follow(ledger: Ledger, tree: Any) -> None:
    for tensor in leaves(tree, torch.Tensor) if ledger.is_outside else ():
        if type(tensor) is torch.Tensor and tensor.dim():
            _followed[tensor], tensor.__class__ = weakref.ref(ledger), _Followed


def let_go(tree: Any) -> list[tuple[torch.Tensor, Ledger]]:
    """Make these plain tensors again, and say who followed each."""
    found = [*leaves(tree, _Followed)] if _followed else []
    for tensor in found:
        tensor.__class__ = torch.Tensor
    owners = ((tensor, _followed.pop(tensor, gone)()) for tensor in found)
    return [(tensor, ledger) for tensor, ledger in owners if ledger is not None]


def stop(ledger: Ledger) -> None:
    """The model is called again, or its backward pass begins."""
    if ledger.is_outside:
        ledger.is_outside = False
        let_go([tensor for tensor, owner in list(_followed.items()) if owner() is ledger])


def counted(ledger: Ledger, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make the call under `ledger`, and have its backward and its results counted too."""
    is_apart = getattr(func, "__name__", "") in ("__get__", "backward", "grad")
    in_backward = live.backward_number() >= 0
    if is_apart or not (ledger.is_outside or in_backward) or ledger in compat.dispatch_modes():
        return func(*args, **kwargs)
    if in_backward:  # A custom function has saved it, or a recipe has to be made whole.
        live.enter_for_this_node(ledger, None)
        return func(*args, **kwargs)
    with patches.plain_composites(), ledger:
        returned = func(*args, **kwargs)
    with compat.no_torch_function():
        todo = [tensor.grad_fn for tensor in leaves(returned, torch.Tensor)]
    while todo:  # Back to the outputs, since a custom function makes its node unseen.
        node = todo.pop()
        is_outside = node and node.next_functions and compat.sequence_number(node) > ledger.since
        if is_outside and __name__ not in node.metadata:
            node.metadata[__name__] = True
            node.register_prehook(functools.partial(_enter, ledger))
            todo += (following for following, _ in node.next_functions)
    follow(ledger, returned)
    return returned


def counted_hook(ledger: Ledger, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A hook on a weight may outlive the step, and then runs as it is."""
    reference = weakref.ref(ledger)

    @functools.wraps(hook)
    def run(gradient: Any) -> Any:
        alive = reference()
        if alive is None or alive.tape is not None or alive in compat.dispatch_modes():
            return hook(gradient)
        with patches.plain_composites(), alive:
            return hook(gradient)

    return run


def _enter(ledger: Ledger, gradients: Sequence[torch.Tensor | None]) -> None:
    node, given = live.running_node(), [*leaves(gradients, torch.Tensor)]
    for gradient in given:
        ledger.add(gradient)
    if node.name().startswith(live.MODE_SENSITIVE_NODES):
        # Under a mode it would take another formula.
        ledger.make_room(2 * sum(gradient.nbytes for gradient in given))
    elif not is_a_program(node):
        live.enter_for_this_node(ledger, None)


class _Followed(torch.Tensor):
    """A plain tensor whose class has been changed for a while."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        found = [] if torch.compiler.is_compiling() else let_go((args, kwargs))
        if not found:
            with compat.no_subclass_functions():
                return func(*args, **(kwargs or {}))
        try:
            return counted(found[0][1], func, args, kwargs or {})
        finally:
            for tensor, ledger in found:
                follow(ledger, tensor)
