"""Leaves a wide output out of the graph, and returns what it takes to make it instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from autoremat import compat
from autoremat.compat import patches
from autoremat.ir.graph import Head
from autoremat.ir.spec import leaves
from autoremat.passes.capture.ghost import Ghost
from autoremat.passes.capture.tracer import Tracer

_WIDENING = 4
"""A linear layer that widens its rows this much may be a head."""
_AFTERWARDS = frozenset(
    (
        *("__getitem__", "add", "contiguous", "div", "flatten", "float", "log_softmax", "mul"),
        *("reshape", "sub", "tanh", "to", "view"),
    )
)
"""The methods that a model may apply to its head's result, with plain numbers for arguments."""

Method = tuple[str, tuple[Any, ...], dict[str, Any]]


class Deferred(NamedTuple):
    """`linear(x, weight, bias)`, and then some methods."""

    x: torch.Tensor
    weight: torch.Tensor
    values: torch.Tensor
    """The weight in the type of the product. It is a copy if an optimizer may change the weight."""
    bias: torch.Tensor | None
    methods: tuple[Method, ...]
    has_readers: bool
    """Whether the model has computed something from the result itself."""


@dataclass(frozen=True)
class _Note:
    operands: tuple[Ghost, Ghost, Ghost | None]
    results: tuple[Ghost, ...]
    methods: tuple[Method, ...]
    writes: tuple[int, ...]
    """How often each of the operands and the results had been written to."""
    maker: Any


class Heads:
    """Hears of each function that the trace calls, and remembers how wide results came about."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._notes: dict[int, _Note] = {}

    def note(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        is_linear = func is patches.unpatched(functional.linear)
        if not is_linear and not (args and id(args[0]) in self._notes):
            return
        if type(result) is not Ghost or id(result) in self._notes or not torch.is_grad_enabled():
            return
        with self._tracer.paused(), compat.no_torch_function():
            if is_linear:
                note = self._first(
                    dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
                )
            else:
                note = self._later(func, args, kwargs, result)
            if note is not None:
                results, writes = (*note.results, result), (*note.writes, self._writes(result))
                self._notes[id(result)] = replace(
                    note, results=results, writes=writes, maker=result.grad_fn
                )

    def forget(self, tensor: Any) -> None:
        """The model may be watching or changing this tensor's gradient."""
        if id(tensor) in self._notes:
            notes = self._notes.items()
            self._notes = {k: n for k, n in notes if not any(r is tensor for r in n.results)}

    def settled(self, returned: Any, defers: bool) -> tuple[Any, dict[fx.Node, Head]]:
        """What the forward returns, and its heads by the output that stands for each."""
        heads: dict[fx.Node, Head] = {}
        made: dict[int, Deferred] = {}

        def settle(output: Any) -> Any:
            note = self._notes.get(id(output))
            if note is None or output.grad_fn is not note.maker or not self._is_intact(note):
                return output
            weight = note.operands[1]
            width, inner = self._tracer.values[weight.node].spec.shape
            trained = width * inner * weight.dtype.itemsize * weight.requires_grad
            if defers and id(output) not in made:
                made[id(output)] = self._deferred(output)
            stand_in: Any = made[id(output)].x if defers else output
            heads[stand_in.node] = Head(0, inner, width, output.dtype.itemsize, trained)
            return made.get(id(output), output)

        with compat.no_torch_function():
            returned = parts_replaced(returned, settle)
        self._notes = {}
        return returned, heads

    def _deferred(self, output: Ghost) -> Deferred:
        note = self._notes[id(output)]
        (x, weight, bias), has_readers = note.operands, bool(output.node.users)
        with compat.no_autocast():
            dtype = note.results[0].dtype
            values = weight.detach().to(dtype, copy=weight.requires_grad)
            values = weight if dtype == weight.dtype and not weight.requires_grad else values
            x_copy = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
            bias_copy = None if bias is None else bias.to(dtype, copy=True)
        return Deferred(x_copy, weight, values, bias_copy, note.methods, has_readers)

    def _first(self, given: dict[str, Any]) -> _Note | None:
        x, weight, bias = given["input"], given["weight"], given.get("bias")
        if any(type(tensor) is not Ghost for tensor in leaves(given, torch.Tensor)):
            return None
        shape = self._tracer.values[weight.node].spec.shape
        is_head = len(shape) == 2 and x.dim() > 1 and shape[0] >= _WIDENING * shape[1] > 0
        if not is_head or weight.node in self._tracer.symbols.specs or not x.is_floating_point():
            return None
        if bias is not None and bias.dim() != 1:
            return None
        return _Note((x, weight, bias), (), (), tuple(map(self._writes, (x, weight, bias))), None)

    def _later(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Ghost
    ) -> _Note | None:
        name, note = getattr(func, "__name__", ""), self._notes[id(args[0])]
        is_known = func in (getattr(owner, name, None) for owner in (torch, torch.Tensor))
        if name not in _AFTERWARDS or not is_known or result.device != args[0].device:
            return None
        plain = int | float | torch.SymInt | torch.dtype | torch.device | None
        given = _flat((args[1:], list(kwargs.values())))
        if not all(item is ... or isinstance(item, plain) for item in given):
            return None
        if args[0].grad_fn is not note.maker:
            return None
        return replace(note, methods=(*note.methods, (name, tuple(args[1:]), kwargs)))

    def _writes(self, ghost: Ghost | None) -> int:
        tracer = self._tracer
        return (
            0
            if ghost is None
            else len(tracer.slicer.writers.get(tracer.values[ghost.node].root, ()))
        )

    def _is_intact(self, note: _Note) -> bool:
        return note.writes == tuple(map(self._writes, (*note.operands, *note.results)))


def _flat(tree: Any) -> list[Any]:
    """A slice whose bounds are symbols could not be copied for each step, so it is not plain."""
    if isinstance(tree, slice):
        bounds = tree.start, tree.stop, tree.step
        return [] if all(bound is None or type(bound) is int for bound in bounds) else [tree]
    return [x for item in tree for x in _flat(item)] if isinstance(tree, list | tuple) else [tree]


def parts_replaced(returned: Any, change: Callable[[Any], Any]) -> Any:
    """`returned`, with `change` applied to it or else to each of its parts."""
    if isinstance(returned, torch.Tensor | Deferred):
        return change(returned)
    if isinstance(returned, tuple):
        parts = list(map(change, returned))
        is_same = all(new is old for new, old in zip(parts, returned, strict=True))
        return returned if is_same else getattr(returned, "_make", type(returned))(parts)
    for key, part in list(returned.items()) if isinstance(returned, dict) else ():
        if (new := change(part)) is not part:
            returned[key] = new
    return returned
