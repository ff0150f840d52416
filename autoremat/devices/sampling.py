"""Measures row-wise operators on some of their rows when all of them would not fit the budget.

Any other operator needs no more to be measured than a plan needs to run it. But a plan may write an
elementwise result over its operand, and may run an operator that has an axis in tiles.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from autoremat.compat import OpOverload
from autoremat.devices import Device, beside, stand_ins
from autoremat.devices.estimate import estimate
from autoremat.ir import axes, operators
from autoremat.ir.spec import (
    Call,
    Layout,
    Operand,
    Outcome,
    Probe,
    Result,
    Spec,
    leaves,
    named_arguments,
    substitute,
)

_ON_LOGITS = frozenset(
    {
        "_log_softmax",
        "_log_softmax_backward_data",
        "_to_copy",
        "clone",
        "nll_loss_backward",
        "nll_loss_forward",
    }
)
_ON_ROWS = frozenset(
    (
        *("_softmax", "_softmax_backward_data", "amax", "amin", "argmax", "argmin", "gather"),
        *("logsumexp", "max", "mean", "min", "scatter", "scatter_add", "sum", "topk"),
    )
)
"""Other losses' operators. They can be cut when they work along the last dimension, or on all."""
_SIZED = ("new_zeros", "select_backward", "slice_backward")
"""Their second argument is their result's shape."""
_BY_CLASSES = frozenset(
    (
        *("_log_softmax", "clone", "huber_loss", "index", "mse_loss", "nll_loss2d"),
        "smooth_l1_loss",
    )
)
"""On logits that have no plain rows, these and their backwards are measured on fewer classes."""
_WIDENING = 1.5
"""A matrix product that widens its rows more than this may start a span that runs in tiles."""
_MOST_GROWTH = 64
"""No call is expected to make more than so many times its operands' bytes."""
_SCALAR_BYTES = 512
_LEAST_ROWS = 8
_LEAST_ROOM = 1 << 16
_FILL = 0.75
"""The share of the room for a sample's tensors. The rest is for workspace and rounding."""


@dataclass(frozen=True)
class _RowAxis:
    """How a call can be cut into rows."""

    count: int
    dims: list[int | None]
    """For each operand, the dimension that counts the rows."""
    result: int
    """The bytes that measuring adds to the operands' and that shrink with the rows."""
    fixed: int = 0
    """Those that do not shrink."""
    has_labels: bool = False
    """Whether its other operands may point into the axis, so that their real values will not do."""
    sized: tuple[int, int] | None = None
    """The argument that is its result's shape, and the dimension of that which counts the rows."""
    fewest: int = _LEAST_ROWS


class Sampler:
    """A probe that stays within `room` bytes.

    A share or "min" is not known until the graph is. Without a `room`, it stays within what the
    calls so far have shown that any plan needs. `may_fuse` is whether a plan may use tiles.
    """

    def __init__(
        self, probe: Probe, device: Device, room: int | None, may_fuse: bool = True
    ) -> None:
        self._probe, self._device, self._room, self._may_fuse = probe, device, room, may_fuse
        self._floor = _LEAST_ROOM
        self.classes: set[int] = set()
        """The widths of the products that tiles may start from. Samplers may share the set."""
        self._known: dict[str, Outcome] = {}
        self._whole: set[str] = set()
        """The calls that have been measured whole, for which no room has to be made again."""

    def __call__(self, call: Call) -> Outcome:
        if call.signature in self._known:
            return self._known[call.signature]
        rows = self.note(call) or self._too_large(call)
        if rows is not None:
            outcome = self._known[call.signature] = self._sampled(call, rows)
            return outcome
        if call.signature not in self._whole:
            self._whole.add(call.signature)
            operands = sum(o.spec.nbytes for o in call.operands if o.resident is None)
            beside.current().free_up(stand_ins.peak(call, 2 * operands))  # Results and workspace.
        outcome = self._probe(call)
        needed = stand_ins.allocated_bytes(call) + sum(_made(outcome.returns))
        self._floor = max(self._floor, needed)
        return outcome

    def note(self, call: Call) -> _RowAxis | None:
        """Learn from a call, measured or not, what any plan needs."""
        rows, least = _rows(call), stand_ins.allocated_bytes(call)
        rows = rows if rows and _keeps_gaps(call, rows) else _by_classes(call, self.classes)
        name, specs = operators.name(call.op), [operand.spec for operand in call.operands]
        if rows is None:
            pass
        elif name in ("mm", "addmm"):
            narrow, wide = sorted((specs[-2].shape[1 - (rows.dims[-2] or 0)], specs[-1].shape[1]))
            least += rows.result + rows.fixed
            if self._may_fuse and wide > _WIDENING * narrow:
                self.classes.add(wide)
                least -= int(wide - _WIDENING * narrow) * rows.count * specs[-1].dtype.itemsize
        elif rows.count in self.classes or any(s and s[-1] in self.classes for s in _shapes(call)):
            least = 0
        elif name in (*_ON_LOGITS, *_ON_ROWS, *_SIZED):
            least += rows.result * (name not in _ON_ROWS)
        else:
            least = max(least, *(spec.nbytes for spec in specs))
        self._floor = max(self._floor, least)
        return rows

    def _too_large(self, call: Call) -> _RowAxis | None:
        """For a call that could only run in tiles, the longest axis that those could have."""
        operands = stand_ins.allocated_bytes(call)
        if not self._may_fuse or self._room is None or _MOST_GROWTH * operands < self._room:
            return None
        rows = _longest_axis(call)
        if rows is None or not _keeps_gaps(call, rows):
            return None
        with contextlib.suppress(Exception):  # It has no meta kernel.
            made = sum(_made(estimate(call, self._device.prices, self._device.place).returns))
            if operands + made > self._room:
                return dataclasses.replace(rows, result=made)
        return None

    def _sampled(self, call: Call, rows: _RowAxis) -> Outcome:
        room = (self._floor if self._room is None else self._room) - beside.current().held()

        def needed(sample: Call, count: int) -> int:
            return (
                stand_ins.allocated_bytes(sample) + rows.fixed + rows.result * count // rows.count
            )

        if needed(call, rows.count) <= room * (1 if self._room is None else _FILL):
            return self._probe(call)
        fixed = needed(_with_rows(call, rows, 0), 0)
        each = needed(_with_rows(call, rows, 1), 1) - fixed
        few = max(int((room - fixed) * _FILL / max(each, 1)), rows.fewest)
        # The sample's size has to be told from every other size in the results.
        sizes = {*leaves(call.args, int), *(n for o in call.operands for n in o.spec.shape)}
        while few in sizes:
            few += 1
        if few >= rows.count:
            return self._probe(call)
        outcome, ratio = self._probe(_with_rows(call, rows, few)), rows.count / few
        returns = substitute(outcome.returns, Result, lambda r: _grown(r, few, rows.count))
        workspace = outcome.workspace
        if workspace > _SCALAR_BYTES:  # Copies of operands, which grow no faster than the rows.
            workspace = self._device.footprint(math.ceil(workspace * ratio))
        reusable = tuple(i for i in operators.overwritable(call, returns) if i in outcome.reusable)
        seconds = outcome.seconds * ratio
        saved = seconds * outcome.saved_in_place
        if seconds:  # Or it was not timed.
            mapping = self._mapping(returns) - self._mapping(outcome.returns) * ratio
            seconds, saved = seconds + mapping, saved + mapping
        share = saved / seconds if seconds and reusable else 0.0
        return Outcome(returns, seconds, workspace, outcome.random, reusable, saved_in_place=share)

    def _mapping(self, returns: object) -> float:
        return sum(map(self._device.mapping_seconds, _made(returns)))


def _made(returns: object) -> list[int]:
    """The bytes of each new storage."""
    return [r.nbytes for r in leaves(returns, Result) if r.operand is None and r.sibling is None]


def _shapes(call: Call) -> list[Any]:
    made = [call.args[1]] if operators.name(call.op) in _SIZED else []
    return [*(operand.spec.shape for operand in call.operands), *made]


def _rows(call: Call) -> _RowAxis | None:
    specs, name = [operand.spec for operand in call.operands], operators.name(call.op)
    if not specs or not all(spec.numel for spec in specs):
        return None
    if name in ("mm", "addmm") and "out" not in call.kwargs:
        *bias, left, right = specs
        if any(len(spec.shape) != 1 for spec in bias) or not (left.is_dense and right.is_dense):
            return None
        result = left.shape[0] * right.shape[1] * left.dtype.itemsize
        # The weight's gradient has the logits' rows as its inner dimension.
        if max(left.nbytes, right.nbytes) > result and left.stride[0] == 1:
            return _RowAxis(left.shape[1], [*(None for _ in bias), 1, 0], 0, result)
        return _RowAxis(left.shape[0], [*(None for _ in bias), 0, None], result)
    largest = max(specs, key=lambda spec: spec.nbytes)
    shape = largest.shape
    if name == "sum" and len(shape) == 2 and call.args[1:2] == ([0],):
        return _RowAxis(shape[0], [0], 0)
    if name in _SIZED and len(made := call.args[1]) > 1:
        nbytes = math.prod(made) * (call.kwargs.get("dtype") or largest.dtype).itemsize
        if name == "new_zeros":
            return _RowAxis(made[-1], [None], nbytes, sized=(1, len(made) - 1))
        if call.args[2] % len(made) != len(made) - 1:
            return _RowAxis(shape[-1], [len(shape) - 1], nbytes, sized=(1, len(made) - 1))
    if name in _ON_ROWS and len(shape) > 1 and _is_along_rows(call, len(shape)):
        dim = max(range(len(shape) - 1), key=shape.__getitem__)
        if all(spec.shape[:-1] == shape[:-1] for spec in specs):
            return _RowAxis(shape[dim], [dim] * len(specs), largest.nbytes * (2 - largest.is_dense))
    if name in _ON_LOGITS and len(shape) > 1:
        along = {argument % len(shape) for argument in call.args if type(argument) is int}
        if "softmax" in name and along != {len(shape) - 1}:
            return None
        dim = max(range(len(shape) - 1), key=shape.__getitem__)
        dims = [dim if spec.shape[: dim + 1] == shape[: dim + 1] else None for spec in specs]
        wider = 4 if any(a is True for a in call.args) else 0  # Softmax's `half_to_float`.
        itemsize = max((call.kwargs.get("dtype") or largest.dtype).itemsize, wider)
        copies = (name != "nll_loss_forward") + (not largest.is_dense)
        return _RowAxis(shape[dim], dims, copies * largest.numel * itemsize)
    is_elementwise = operators.has_tag(call.op, torch.Tag.pointwise) and largest.numel > 1
    return _elementwise_rows(call) if is_elementwise else None


def _longest_axis(call: Call) -> _RowAxis | None:
    """Of those that the table of axes allows, and that have one size in all the operands."""
    if not isinstance(call.op, OpOverload):
        return None
    given = axes.with_defaults(call.op, call.args, call.kwargs)
    table = axes.of(call.op, substitute(given, Operand, lambda operand: operand.spec))
    if table is None or table.shape is not None or not table.results:
        return None
    names = {id(each): name for name in given for each in leaves(given[name], Operand)}
    shapes = [(o.spec.shape, table.operands.get(names[id(o)], "")) for o in call.operands]
    found = []
    for letter in sorted({*"".join(table.operands.values())} - {axes.MIXED}):
        dims = [axes.dim_of(letter, letters, shape) for shape, letters in shapes]
        sizes = {shape[d] for (shape, _), d in zip(shapes, dims, strict=True) if d is not None}
        found += [_RowAxis(size, dims, 0, fewest=2) for size in sizes if len(sizes) == 1]
    return max(found, key=lambda rows: rows.count, default=None)


def _by_classes(call: Call, classes: set[int]) -> _RowAxis | None:
    name = operators.name(call.op).removesuffix("_forward").removesuffix("_data")
    specs = [operand.spec for operand in call.operands]
    widths = classes.intersection(size for spec in specs for size in spec.shape)
    if name.removesuffix("_backward") not in _BY_CLASSES or len(widths) != 1:
        return None
    [width] = widths
    if any(spec.shape.count(width) > 1 for spec in specs):
        return None
    dims = [spec.shape.index(width) if width in spec.shape else None for spec in specs]
    return _RowAxis(width, dims, 2 * max(spec.nbytes for spec in specs), has_labels=True)


def _is_along_rows(call: Call, rank: int) -> bool:
    given = named_arguments(call.op, call.args, call.kwargs)  # type: ignore[arg-type]
    return "other" not in given and set(leaves(given.get("dim"), int)) <= {-1, rank - 1}


def _elementwise_rows(call: Call) -> _RowAxis:
    specs = [operand.spec for operand in call.operands]
    shape = tuple(torch.broadcast_shapes(*(spec.shape for spec in specs)))
    back = len(shape) - max(range(len(shape)), key=shape.__getitem__)
    for spec in (spec for spec in specs if Layout.of(spec).strides is not None):
        shortened = (d for d in range(len(spec.shape)) if _is_shortened(spec, d))
        back = next((len(spec.shape) - d for d in shortened if spec.shape[d] > _LEAST_ROWS), back)
    count = shape[-back]
    dims = [
        len(s.shape) - back if s.shape[-back:][:1] == (count,) and len(s.shape) >= back else None
        for s in specs
    ]
    # The result, a copy of each real operand to write over, and the comparison of the two.
    copies = 1 + sum(
        o.value is not None or o.resident is not None
        for o in call.operands
        if o.spec.shape == shape
    )
    copies += len({spec.dtype for spec in specs if spec.shape}) - 1  # The CPU promotes in one.
    itemsize = max(spec.dtype.itemsize for spec in specs if spec.shape)
    return _RowAxis(count, dims, math.prod(shape) * (copies * itemsize + 1))


def _keeps_gaps(call: Call, rows: _RowAxis) -> bool:
    """A kernel may copy an operand that has gaps, so the sample must have them too."""
    pairs = [(o.spec, dim) for o, dim in zip(call.operands, rows.dims, strict=True)]
    place = pairs[0][0].device
    only_copies = operators.name(call.op) in ("clone", "_to_copy", "slice_backward")
    return (only_copies and call.kwargs.get("device") in (None, place)) or all(
        dim is None
        or Layout.of(spec).strides is None
        or _is_outermost(spec, dim)
        or _is_shortened(spec, dim)
        for spec, dim in pairs
    )


def _is_outermost(spec: Spec, dim: int) -> bool:
    return Layout.of(spec).order[-1:] == (dim,)


def _is_shortened(spec: Spec, dim: int) -> bool:
    """Whether its only gaps are those that a slice of `dim` leaves, as in `logits[:, :-1]`."""
    step = spec.stride[dim]
    outer = min((each for each in spec.stride if each > step), default=0)
    whole = (*spec.shape[:dim], outer // max(step, 1), *spec.shape[dim + 1 :])
    return bool(step and outer) and spec._replace(shape=whole).is_dense


def _with_rows(call: Call, rows: _RowAxis, count: int) -> Call:
    supply = iter(rows.dims)

    def shrunk(operand: Operand) -> Operand:
        dim, spec = next(supply), operand.spec
        if dim is None:
            return Operand(spec, operand.storage, operand.written) if rows.has_labels else operand
        shape = (*spec.shape[:dim], count, *spec.shape[dim + 1 :])
        has_gaps = Layout.of(spec).strides is not None
        if not (has_gaps and _is_outermost(spec, dim)):
            longer = count + (has_gaps and _is_shortened(spec, dim))
            spec = _resized(spec, (*shape[:dim], longer, *shape[dim + 1 :]))
        return Operand(spec._replace(shape=shape), operand.storage, operand.written)

    arguments: Any = substitute((call.args, call.kwargs), Operand, shrunk)
    args, kwargs = arguments
    if rows.sized is not None:
        at, dim = rows.sized
        args = (*args[:at], [*args[at][:dim], count, *args[at][dim + 1 :]], *args[at + 1 :])
    return dataclasses.replace(call, args=args, kwargs=kwargs)


def _grown(result: Result, few: int, rows: int) -> Result:
    spec = _resized(result.spec, tuple(rows if size == few else size for size in result.spec.shape))
    is_view = result.nbytes > result.spec.nbytes  # As a mean of elementwise losses is.
    nbytes = max(result.nbytes * rows // few * is_view, spec.nbytes)
    return dataclasses.replace(result, spec=spec, nbytes=nbytes)


def _resized(spec: Spec, shape: tuple[int, ...]) -> Spec:
    stride = dataclasses.replace(Layout.of(spec), strides=None).strides_for(shape)
    return spec._replace(shape=shape, stride=stride, offset=0)
