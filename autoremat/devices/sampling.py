"""Measures an operator on a part of one axis, where the whole of it would not fit the budget.

Any other operator needs no more to be measured than a plan needs to run it. But a plan may write an
elementwise result over its operand, and may run an operator that has an axis in tiles.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autoremat.compat import OpOverload
from autoremat.devices import Device, beside, stand_ins
from autoremat.devices.estimate import estimate, on_meta
from autoremat.devices.homes import residents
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

_WIDENING = 1.5
"""A product or a lookup that widens its rows more than this may start a span that runs in tiles."""
_SCALAR_BYTES = 512
_LEAST_ROWS = 8
"""A sample has at least so many, or one part in so many of a shorter axis. A size of one would
hide the strides."""
_LEAST_ROOM = 1 << 16
_BRIEF_BYTES = 32 << 20
_UNKNOWN = 2.5
"""Until its workspace is known, a call is taken to need so many times its tensors' bytes."""
_GRADES = 16
_FILL = 0.9
"""The share of the room that measuring aims at. The rest is for the allocator's rounding."""
_SIZED = ("new_ones", "new_zeros", "select_backward", "slice_backward")
"""Their second argument is their result's shape."""


@dataclass(frozen=True)
class _Cut:
    """How a call can be cut along one letter of the table of axes."""

    call: Call
    table: axes.Axes
    letter: str
    count: int
    dims: list[int | None]
    """For each operand, the dimension that has the letter."""
    results: list[Any]
    """Of the whole call, by its meta kernel."""

    def dim(self, position: int) -> int | None:
        """Of a result."""
        pairs = list(zip(self.results, self.table.results, strict=False))
        result, letters = pairs[position] if position < len(pairs) else (None, "")
        is_tensor = isinstance(result, Result)
        return axes.dim_of(self.letter, letters, result.spec.shape) if is_tensor else None  # type: ignore[union-attr]

    def nbytes(self, count: int) -> int:
        """Of the operands and results, for so many indices."""
        made = (
            sum(_made(result)) * (self.count if self.dim(at) is None else count) // self.count
            for at, result in enumerate(self.results)
        )
        return stand_ins.allocated_bytes(self.sample(count)) + sum(made)

    @property
    def fewest(self) -> int:
        return max(min(_LEAST_ROWS, self.count // _LEAST_ROWS), 1 + (self.count > 2))

    def fits(self, room: int) -> bool:
        return self.nbytes(self.fewest) + _copies(self.sample(self.fewest)) <= room * _FILL

    def rank(self) -> tuple[int, bool, int]:
        """A reduction's workspace need not grow in step with the length of its rows."""
        pairs = zip(self.call.operands, self.dims, strict=True)
        largest, dim = max(pairs, key=lambda pair: pair[0].spec.numel)
        cuts_rows = bool(dim and largest.spec.stride[dim] == 1)
        return _GRADES * self.nbytes(0) // max(self.nbytes(self.count), 1), cuts_rows, -self.count

    def sample(self, count: int) -> Call:
        call, table, supply = self.call, self.table, iter(self.dims)
        if count == self.count:
            return call

        def shrunk(operand: Operand) -> Operand:
            dim, spec = next(supply), operand.spec
            if dim is not None:
                spec = _shortened(spec, dim, spec.shape[dim] // self.count * count)
            elif operand.resident is not None or table.bounds is None:
                return operand
            return Operand(spec, operand.storage, operand.written)

        arguments: Any = substitute((call.args, call.kwargs), Operand, shrunk)
        given = named_arguments(call.op, *arguments)  # type: ignore[arg-type]
        if table.shape is not None and (dim := self.dim(0)) is not None:
            given[table.shape] = [*_with(tuple(given[table.shape]), dim, count)]
        if axes.QUERY_COUNT in given:
            given[axes.QUERY_COUNT] = given["query"].spec.shape[2]
        args = tuple(given.pop(name) for name in [*given][: len(call.args)])
        return dataclasses.replace(call, args=args, kwargs=given)

    def grown(self, returns: Any, count: int) -> Any:
        """What the whole call returns, in the layouts that a sample has shown."""

        def grow(at: int, result: Any) -> Any:
            if not isinstance(result, Result):  # Attention also returns its lengths.
                return self.results[at] if type(result) is int else result
            whole, dim, spec = self.results[at], self.dim(at), result.spec
            if whole is not None and result.operand is not None:
                return whole
            if whole is not None and dim is not None:
                spec = _resized(spec, _with(spec.shape, dim, whole.spec.shape[dim]))
            is_view = result.nbytes > result.spec.nbytes  # As a mean of elementwise losses is.
            nbytes = max(result.nbytes * self.count // count * is_view, spec.nbytes)
            return dataclasses.replace(result, spec=spec, nbytes=nbytes)

        if isinstance(returns, Result):
            return grow(0, returns)
        return type(returns)(grow(at, result) for at, result in enumerate(returns))


class Sampler:
    """A probe that stays within `room` bytes.

    A share or "min" is not known until the graph is. Without a `room`, it stays within what the
    calls so far have shown that any plan needs. `may_fuse` is whether a plan may use tiles, and it
    may be expected to cut a call into so many `parts`. What `recall` knows is not measured.
    One that `is_brief` takes a sample of any large elementwise call or sum on the host.
    """

    def __init__(
        self,
        probe: Probe,
        device: Device,
        room: int | None,
        may_fuse: bool = True,
        parts: int = 1,
        recall: Callable[[Call], Outcome | None] = lambda _: None,
        is_brief: bool = False,
    ) -> None:
        self._probe, self._device, self._room, self._may_fuse = probe, device, room, may_fuse
        self._parts, self._recall, self._is_brief = parts, recall, is_brief and device.is_host
        self._floor = _LEAST_ROOM
        self.classes: set[int] = set()
        """The sizes of the wide tensors that tiles may start from. Samplers may share the set."""
        self._known: dict[str, Outcome] = {}
        self._free = functools.lru_cache(1)(lambda held: device.free_bytes())
        """Asked anew only when the step holds other bytes, since it reads files on the host."""

    def __call__(self, call: Call) -> Outcome:
        if call.signature not in self._known:
            self._known[call.signature] = self._measured(call)
        return self._known[call.signature]

    def note(self, call: Call) -> bool:
        """Learn from a call, measured or not, what any plan needs. True if one may need less."""
        least, specs = stand_ins.allocated_bytes(call), [operand.spec for operand in call.operands]
        name, is_less = operators.name(call.op), True
        if name in ("mm", "addmm"):
            left, right = specs[-2:]
            rows, *widths = *left.shape, right.shape[1]
            least += rows * widths[1] * left.dtype.itemsize
            if left.stride[0] == 1:  # A weight's gradient has the rows as its inner dimension.
                rows, widths[0] = widths[0], rows
            narrow, wide = sorted(widths)
            if is_less := self._may_fuse and wide > _WIDENING * narrow:
                self.classes.add(wide)
                least -= int(wide - _WIDENING * narrow) * rows * left.dtype.itemsize
        elif self._is_routing(call, specs):
            self.classes.add(specs[1].numel)
        elif "convolution" in name:  # Its kernel is picked by size.
            return False
        elif "attention" in name:
            largest = max(specs, key=lambda spec: spec.extent)
            is_less = self._may_fuse and largest.shape[-1] != specs[0].shape[-1]  # A mask.
            least -= largest.extent * largest.dtype.itemsize * is_less
        elif any(self.classes.intersection(shape) for shape in _shapes(call)):
            least = 0
        elif is_less := operators.has_tag(call.op, torch.Tag.pointwise):
            least = max(least, *(spec.nbytes for spec in specs))
        self._floor = max(self._floor, least // self._parts)
        return is_less or self._parts > 1

    def _is_routing(self, call: Call, specs: list[Spec]) -> bool:
        """Whether it gathers each row several times."""
        is_lookup = operators.name(call.op) in ("index", "index_select") and len(specs) == 2
        is_rows = is_lookup and [len(spec.shape) for spec in specs] == [2, 1]
        return self._may_fuse and is_rows and specs[1].numel > _WIDENING * specs[0].shape[0]

    def _measured(self, call: Call) -> Outcome:
        is_less, operands = self.note(call), stand_ins.allocated_bytes(call)
        step = beside.current()
        if operators.name(call.op) in axes.UNFILLED:
            place = call.kwargs.get("device") or call.operands[0].spec.device
            if place == self._device.place and not call.kwargs.get("pin_memory"):
                return Outcome(on_meta(call, place)[2])
        if (outcome := self._recall(call)) is None:
            room = self._room_beside(step, is_less)
            if self._is_brief and _only_streams(call):
                room = min(room, _BRIEF_BYTES)
            cut = _best_cut(call, room) if is_less or self._may_fuse else None
            if cut and (outcome := self._sampled(cut, room)):
                return outcome
            step.free_up(stand_ins.peak(call, 2 * operands))  # Results and workspace.
            outcome = self._probe(call)
        elif is_less:
            return outcome
        needed = operands + sum(_made(outcome.returns))
        self._floor = max(self._floor, needed // self._parts)
        return outcome

    def _room_beside(self, step: beside.Step, is_less: bool) -> int:
        held = step.held()
        if self._room is not None:
            return self._room - held
        most = min(self._free(held), (step.budget or 1 << 62) - held)
        return min(self._floor - held, most) if is_less else most

    def _sampled(self, cut: _Cut, room: int) -> Outcome | None:
        """None if the whole call can be measured. A sample tells what a larger one will need."""
        fixed, whole = cut.nbytes(0), cut.nbytes(cut.count)
        copies = _copies(cut.call)
        if self._room is None and whole + copies <= room:  # That is only the least that it can be.
            return None
        each, count = (whole - fixed) * _UNKNOWN + copies, 0
        outcome = None
        while True:
            more = max(int((room - fixed) * _FILL * cut.count / max(each, 1)), cut.fewest)
            if more >= cut.count:
                return None
            if more < 2 * count:
                return outcome
            outcome = self._extrapolated(cut, count := more)
            tensors = stand_ins.allocated_bytes(cut.call) + sum(_made(outcome.returns)) + copies
            each, spare = (
                tensors + outcome.workspace - fixed,
                room - self._device.footprint(tensors),
            )
            spare -= len(cut.dims) * (self._device.footprint(whole) - whole) + _SCALAR_BYTES
            if spare >= outcome.workspace or (spare > 0 and spare >= self._by_slope(cut, count)):
                return None
            if outcome.workspace <= _SCALAR_BYTES:
                return outcome

    def _by_slope(self, cut: _Cut, count: int) -> float:
        """The whole call's workspace, if a part of the sample's does not grow."""
        large, small = (self._probe(cut.sample(n)).workspace for n in (count, max(count // 2, 1)))
        slope = (large - small) / (count - count // 2) if count > 1 else large
        return max(large + slope * (cut.count - count), self._by_formula(cut.call))

    def _by_formula(self, call: Call) -> int:
        """On CUDA a reduction needs workspace only above some size."""
        device = self._device
        found = 0 if device.is_host else estimate(call, device.prices, device.place).workspace
        return found and found + _SCALAR_BYTES

    def _extrapolated(self, cut: _Cut, count: int) -> Outcome:
        residents(self._device.place).trim(0)  # A sample may take all the room that there is.
        outcome, ratio = self._probe(cut.sample(count)), cut.count / count
        returns, workspace = cut.grown(outcome.returns, count), outcome.workspace
        if workspace > _SCALAR_BYTES:  # Copies of operands, which grow no faster than the axis.
            workspace = self._device.footprint(math.ceil(workspace * ratio))
        workspace = max(workspace, self._by_formula(cut.call))
        overwritable = operators.overwritable(cut.call, returns)
        reusable = tuple(index for index in overwritable if index in outcome.reusable)
        seconds = outcome.seconds and outcome.seconds * min(ratio, self._priced_ratio(cut, count))
        saved = seconds * outcome.saved_in_place
        if seconds:  # Or it was not timed.
            mapping = self._mapping(returns) - self._mapping(outcome.returns) * ratio
            seconds, saved = seconds + mapping, saved + mapping
        share = saved / seconds if seconds and reusable else 0.0
        return Outcome(returns, seconds, workspace, outcome.random, reusable, saved_in_place=share)

    def _priced_ratio(self, cut: _Cut, count: int) -> float:
        """On a card a small sample's time is mostly its launch, or the reading of a weight."""
        device, calls = self._device, (cut.call, cut.sample(count))
        if device.is_host:
            return math.inf
        whole, sample = (estimate(call, device.prices, device.place).seconds for call in calls)
        return whole / sample if sample else math.inf

    def _mapping(self, returns: object) -> float:
        return sum(map(self._device.mapping_seconds, _made(returns)))


def _only_streams(call: Call) -> bool:
    """Whether its time is that of one pass over its operands."""
    is_named = operators.name(call.op) in ("amax", "sum", "zeros_like")
    return is_named or operators.has_tag(call.op, torch.Tag.pointwise)


def _made(returns: object) -> list[int]:
    """The bytes of each new storage."""
    return [r.nbytes for r in leaves(returns, Result) if r.operand is None and r.sibling is None]


def _shapes(call: Call) -> list[Any]:
    """Without those of weights, or a tied embedding's would have the head's classes."""
    made = [call.args[1]] if operators.name(call.op) in _SIZED else []
    return [*(o.spec.shape for o in call.operands if o.resident is None), *made]


def _copies(call: Call) -> int:
    """What it takes to try an elementwise call in place: copies of real operands, and a mask."""
    if not operators.has_tag(call.op, torch.Tag.pointwise):
        return 0
    real = (o.spec.nbytes for o in call.operands if o.value is not None or o.resident is not None)
    return sum(real) + max(operand.spec.numel for operand in call.operands)


def _best_cut(call: Call, room: int) -> _Cut | None:
    """Of those that fit `room` and shrink about the most, the longest that leaves rows whole.

    None if there is none, or ample room for the whole call.
    """
    op = call.op
    if not isinstance(op, OpOverload) or not all(o.spec.numel for o in call.operands):
        return None
    given = axes.with_defaults(op, call.args, call.kwargs)
    table = axes.of(operators.out_of_place(op) or op, substitute(given, Operand, lambda o: o.spec))
    if table is None or not table.results or not call.operands:
        return None
    returns = None
    with contextlib.suppress(Exception):  # It has no meta kernel, or the real one will say why.
        returns = on_meta(call, call.operands[0].spec.device)[2]
    whole = stand_ins.allocated_bytes(call) + sum(_made(returns))
    if returns is None or _UNKNOWN * whole + _copies(call) <= room * _FILL:
        return None
    results = [*returns] if isinstance(returns, list | tuple) else [returns]
    names = {id(each): name for name in given for each in leaves(given[name], Operand)}
    shapes = [(o.spec.shape, table.operands.get(names[id(o)], "")) for o in call.operands]
    shapes += [(made.spec.shape, table.results[0]) for made in results[:1] if made]
    found = []
    for letter in sorted({*"".join(letters for _, letters in shapes)} - {axes.MIXED}):
        dims = [axes.dim_of(letter, letters, shape) for shape, letters in shapes]
        sizes = [shape[d] for (shape, _), d in zip(shapes, dims, strict=True) if d is not None]
        count, block = math.gcd(*sizes), axes.QUERY_BLOCK if letter == axes.QUERIES else 1
        cut = _Cut(
            call,
            table,
            letter,
            0 if count % block else count // block,
            dims[: len(call.operands)],
            results,
        )
        found += [cut] if cut.count > 1 and _keeps_gaps(cut) else []
    return min(found, key=lambda cut: (not cut.fits(room), cut.rank()), default=None)


def _keeps_gaps(cut: _Cut) -> bool:
    """A kernel may copy an operand that has gaps, so the sample must have them too."""
    call = cut.call
    pairs = [(o.spec, dim) for o, dim in zip(call.operands, cut.dims, strict=True)]
    only_copies = operators.name(call.op) in ("clone", "_to_copy", "index", "slice_backward")
    return (only_copies and call.kwargs.get("device") in (None, pairs[0][0].device)) or all(
        dim is None
        or Layout.of(spec).strides is None
        or _is_outermost(spec, dim)
        or _is_sliced(spec, dim)
        for spec, dim in pairs
    )


def _is_outermost(spec: Spec, dim: int) -> bool:
    return Layout.of(spec).order[-1:] == (dim,)


def _is_sliced(spec: Spec, dim: int) -> bool:
    """Whether its only gaps are those that a slice of `dim` leaves, as in `logits[:, :-1]`."""
    step = spec.stride[dim]
    outer = min((each for each in spec.stride if each > step), default=0)
    whole = spec._replace(shape=_with(spec.shape, dim, outer // max(step, 1)))
    return bool(step and outer) and whole.is_dense


def _shortened(spec: Spec, dim: int, size: int) -> Spec:
    has_gaps = Layout.of(spec).strides is not None
    if not (has_gaps and _is_outermost(spec, dim)):
        spec = _resized(spec, _with(spec.shape, dim, size + (has_gaps and _is_sliced(spec, dim))))
    return spec._replace(shape=_with(spec.shape, dim, size))


def _with(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _resized(spec: Spec, shape: tuple[int, ...]) -> Spec:
    stride = dataclasses.replace(Layout.of(spec), strides=None).strides_for(shape)
    return spec._replace(shape=shape, stride=stride, offset=0)
