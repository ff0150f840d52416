"""Finds the wide outputs of a piece, and leaves them out of it to come back as recipes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoremat import compat
from autoremat.ir.graph import Head
from autoremat.passes.capture.piece import TENSOR, Ref, TorchCall
from autoremat.passes.capture.rows import LEAST_NUMBERS, is_head
from autoremat.stream.pending import OpenPiece
from autoremat.stream.recorder import Recorder

_AFTERWARDS = frozenset(
    (
        *("__getitem__", "add", "contiguous", "div", "flatten", "float", "log_softmax", "mul"),
        *("reshape", "sub", "tanh", "to", "view"),
    )
)
"""The methods that a model may apply to its head's result, with plain numbers for arguments."""

Method = tuple[Ref, Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]
"""A call's result, its function and its arguments, among which a `Slot` stands for the tensor."""


class Chain(NamedTuple):
    """The calls that lead from a head to a tensor that Python holds."""

    linear: TorchCall
    methods: tuple[TorchCall, ...]

    def head(self, output: int) -> Head:
        weight, last = self.linear.signature.operands[1], (self.linear, *self.methods)[-1]
        (width, inner), itemsize = weight.spec.shape, last.signature.results[0].spec.dtype.itemsize
        is_trained = weight.requires_grad and self.linear.signature.settings.grad
        return Head(output, inner, width, itemsize, weight.spec.nbytes * is_trained)


class Deferred(NamedTuple):
    """`linear(x, weight, bias)`, and then some methods."""

    x: Tensor
    weight: Tensor
    values: Tensor
    """The weight in the type of the product. It is a copy if an optimizer may change the weight."""
    bias: Tensor | None
    methods: tuple[Method, ...] = ()
    has_readers: bool = False
    """Whether the model has computed something from the result itself."""


def find(piece: OpenPiece, held: Mapping[Ref, Tensor]) -> dict[Ref, Chain]:
    """The held tensors that can be recipes. None shares its memory with one that cannot."""
    kinds = piece.kinds
    wide = [ref for ref in held if kinds[ref].spec.numel >= LEAST_NUMBERS and not kinds[ref].place]
    if not any(_chain(ref, piece) for ref in wide):
        return {}
    owners = piece.storages()
    storages = {owners.get(ref, ref) for ref in wide}
    found = ((ref, _chain(ref, piece)) for ref in held if owners.get(ref, ref) in storages)
    chains = {ref: chain for ref, chain in found if chain and _is_intact(piece, chain)}
    whole = {owners.get(ref, ref) for ref in held if ref not in chains}
    return {ref: chain for ref, chain in chains.items() if owners.get(ref, ref) not in whole}


def defer(recorder: Recorder, chains: Mapping[Ref, Chain]) -> dict[Ref, Deferred]:
    """Record the copies that each recipe is made from, so that nothing can change it later."""
    piece, found = recorder.piece, {}
    read = {ref for call in piece.calls for ref in call.operands}
    copies: dict[Ref, Deferred] = {}
    for ref, (linear, methods) in chains.items():
        if linear.first_result not in copies:
            copies[linear.first_result] = _copies(recorder, linear)
        calls = tuple(
            (c.first_result, c.signature.func, *c.signature.bind([TENSOR], _extras(piece, c)))
            for c in methods
        )
        found[ref] = copies[linear.first_result]._replace(methods=calls, has_readers=ref in read)
    return found


def _extras(piece: OpenPiece, call: TorchCall) -> Iterator[Any]:
    return iter(piece.extras[call.first_extra :])


def _copies(recorder: Recorder, linear: TorchCall) -> Deferred:
    x, weight, *bias = map(recorder.piece.tensor, linear.operands)
    dtype, is_trained = (
        linear.signature.results[0].spec.dtype,
        linear.signature.operands[1].requires_grad,
    )

    def cast(tensor: Tensor, **options: Any) -> Tensor:
        return recorder.record(Tensor.to, (tensor, dtype), options)  # type: ignore[no-any-return]

    with torch.set_grad_enabled(has_grad := linear.signature.settings.grad), compat.no_autocast():
        values = weight
        if is_trained or dtype != weight.dtype:
            values = cast(recorder.record(Tensor.detach, (weight,), None), copy=is_trained)
        x = cast(x, copy=True, memory_format=torch.contiguous_format)
        weight = weight if has_grad else values
        return Deferred(x, weight, values, cast(bias[0], copy=True) if bias else None)


def _chain(ref: Ref, piece: OpenPiece) -> Chain | None:
    methods: list[TorchCall] = []
    while ref >= 0 and (call := piece.maker(ref)).first_result == ref:
        signature = call.signature
        if methods and methods[0].signature.settings.grad != signature.settings.grad:
            return None
        if is_head(signature):
            return Chain(call, (*methods,))
        name = signature.func.__name__
        is_known = signature.func in (getattr(owner, name, None) for owner in (torch, Tensor))
        if name not in _AFTERWARDS or not is_known or len(call.operands) != 1:
            return None
        before, after = signature.operands[0].spec, signature.results[0].spec
        is_autocast = before.dtype != after.dtype and name not in ("float", "to")
        if is_autocast or before.device != after.device:
            return None
        ref, methods = call.operands[0], [call, *methods]
    return None


def _is_intact(piece: OpenPiece, chain: Chain) -> bool:
    """Whether nothing has changed the head's operands or its results since."""
    later = piece.calls[piece.position(chain.linear.first_result) :]
    changed = {ref for call in later for ref in call.changed}
    owners = piece.storages() if changed else {}
    used = *chain.linear.operands, *(call.first_result for call in (chain.linear, *chain.methods))
    return {owners.get(r, r) for r in changed}.isdisjoint(owners.get(r, r) for r in used)
