"""Measures a loss head's operators on a few of their rows when all of them would not fit.

Any other operator needs no more to be measured than a plan needs to run it. Those around the logits
are different, since a plan may replace them with a chunked head.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from autoremat.ir import operators
from autoremat.ir.spec import Call, Layout, Operand, Outcome, Probe, Result, Spec, substitute

_BY_ROW = frozenset(
    {
        "_log_softmax",
        "_log_softmax_backward_data",
        "_to_copy",
        "clone",
        "nll_loss_backward",
        "nll_loss_forward",
    }
)
_SCALAR_BYTES = 512
_LEAST_ROWS = 8


def within(probe: Probe, room: int) -> Probe:
    """`probe`, with fewer rows for a call that would allocate more than `room` bytes."""

    def sampled(call: Call) -> Outcome:
        dims, needed = _row_dims(call)
        if needed <= room:
            return probe(call)
        rows = next(o.spec.shape[d] for o, d in zip(call.operands, dims, strict=True) if d >= 0)
        few = rows * room // (2 * needed)
        # The sample's size has to be told from every other size in the results.
        while any(few in operand.spec.shape for operand in call.operands):
            few -= 1
        if few < _LEAST_ROWS:
            return probe(call)
        outcome = probe(_with_rows(call, dims, few))
        if outcome.workspace > _SCALAR_BYTES:
            return probe(call)
        returns = substitute(outcome.returns, Result, lambda result: _grown(result, few, rows))
        return dataclasses.replace(outcome, returns=returns, seconds=outcome.seconds * rows / few)

    return sampled


def _row_dims(call: Call) -> tuple[Sequence[int], int]:
    """Each operand's dimension that counts rows, or -1, and about what measuring would allocate."""
    specs = [operand.spec for operand in call.operands]
    name = operators.name(call.op)
    if name in ("mm", "addmm") and all(len(spec.shape) == 2 for spec in specs[-2:]):
        *bias, left, right = specs
        result = left.shape[0] * right.shape[1] * left.dtype.itemsize
        if any(len(spec.shape) != 1 for spec in bias) or not (left.is_dense and right.is_dense):
            return (), 0
        # The weight's gradient has the logits' rows as its inner dimension.
        is_turned = left.nbytes > result and left.stride[0] == 1
        dims = (*(-1 for _ in bias), *((1, 0) if is_turned else (0, -1)))
        made = (o.spec.nbytes for o in call.operands if o.value is None)
        return dims, result + sum(made)
    if name == "sum" and len(specs[0].shape) == 2 and call.args[1:2] == ([0],):
        return (0,), specs[0].nbytes
    largest = max(specs, key=lambda spec: spec.nbytes, default=None)
    if name not in _BY_ROW or largest is None or len(largest.shape) < 2:
        return (), 0
    dim = max(range(len(largest.shape) - 1), key=largest.shape.__getitem__)
    axes = {argument for argument in call.args if type(argument) is int}
    if "softmax" in name and not axes <= {-1, len(largest.shape) - 1}:
        return (), 0
    has_rows = [spec.shape[: dim + 1] == largest.shape[: dim + 1] for spec in specs]
    result = 0 if name == "nll_loss_forward" else largest.numel * max(largest.dtype.itemsize, 4)
    return [dim if has else -1 for has in has_rows], result + sum(spec.nbytes for spec in specs)


def _with_rows(call: Call, dims: Sequence[int], rows: int) -> Call:
    supply = iter(dims)

    def shrunk(operand: Operand) -> Operand:
        dim, spec = next(supply), operand.spec
        if dim < 0:
            return operand
        shape = (*spec.shape[:dim], rows, *spec.shape[dim + 1 :])
        return Operand(_resized(spec, shape), operand.storage, operand.written)

    arguments: Any = substitute((call.args, call.kwargs), Operand, shrunk)
    return dataclasses.replace(call, args=arguments[0], kwargs=arguments[1])


def _grown(result: Result, few: int, rows: int) -> Result:
    spec = _resized(result.spec, tuple(rows if size == few else size for size in result.spec.shape))
    return dataclasses.replace(result, spec=spec, nbytes=spec.nbytes)


def _resized(spec: Spec, shape: tuple[int, ...]) -> Spec:
    stride = dataclasses.replace(Layout.of(spec), strides=None).strides_for(shape)
    return spec._replace(shape=shape, stride=stride, offset=0)
