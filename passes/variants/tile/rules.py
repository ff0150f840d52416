"""Restates a call for one tile, along an axis that the table in `ir.axes` allows."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from autoremat.ir import axes, operators
from autoremat.ir.spec import Spec, leaves, named_arguments, substitute
from autoremat.passes.variants.tile import layout, steps
from autoremat.passes.variants.tile.layout import Axis, Cut, Run, Selection

_BITS = 8


@dataclass(frozen=True)
class Ref:
    """A tensor argument. One that is left in a rule's arguments goes to every tile whole."""

    tensor: Hashable
    storage: Hashable
    spec: Spec | None
    """None for a number that is only known when the step runs."""


@dataclass(frozen=True)
class Part:
    """A tensor argument of which a tile gets its own indices."""

    ref: Ref
    spec: Spec
    """Broadcast to all the dimensions of `run`."""
    run: Run
    embeds: Selection | None = None
    """If it has only these of the call's indices."""
    is_packed: bool = False
    """Whether a tile of it has to be without gaps, as the whole is."""


@dataclass(frozen=True)
class Positions:
    """An argument: where in the tile the selected indices are."""

    selection: Selection | None


@dataclass(frozen=True)
class Blank:
    """An argument whose values do not matter."""

    spec: Spec


class Context(enum.Enum):
    """Arguments that the loop supplies."""

    SHAPE = enum.auto()
    """Of the first result's tile."""
    LENGTH = enum.auto()
    PLACE = enum.auto()
    IS_HOST = enum.auto()
    START = enum.auto()


class Made(NamedTuple):
    """A result of a call. Without an axis it is a sum over the tiles, or blank."""

    position: int
    """Among all that the operator returns."""
    spec: Spec
    run: Run | None = None
    is_blank: bool = False

    @property
    def axis(self) -> Axis | None:
        return self.run and layout.axis_of(self.spec, self.run)

    @property
    def is_sum(self) -> bool:
        return self.run is None and not self.is_blank


@dataclass(frozen=True, eq=False)
class Rule:
    """One call as a tile makes it."""

    count: int
    results: tuple[Made, ...]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_averaged: bool = False
    """Whether its results are scaled by the tile's share."""
    adds_up: bool = False
    """Whether `function` adds to running totals, which it takes first, in the results' place."""
    is_ratio: bool = False
    """Whether the first total is divided by the second in the end."""

    @cached_property
    def parts(self) -> list[Part]:
        return list(leaves((self.args, self.kwargs), Part))

    @cached_property
    def wholes(self) -> list[Ref]:
        return list(leaves((self.args, self.kwargs), Ref))


class _Split(NamedTuple):
    """An axis in the letters of one call."""

    letters: str
    sizes: tuple[int, ...]
    """Only if it has several letters."""
    outer: int
    count: int  # type: ignore[assignment]


class _Mixed(Exception):
    """The call does not treat each index of the axis alone."""


class Operator:
    """A call whose tensors are `Ref`s. It gives the same rule for the same axis."""

    def __init__(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Made]
    ) -> None:
        self._op, self._name, self._results = op, operators.name(op), tuple(results)
        self._passed = named_arguments(op, args, kwargs)
        self._positional = [*self._passed][: len(args)]
        self._given = axes.with_defaults(op, args, kwargs)
        self._axes = axes.of(op, substitute(self._given, Ref, lambda ref: ref.spec or ref))
        self._rules: dict[_Split | Axis, Rule | None] = {}

    def making(self, index: int, axis: Axis) -> Rule | None:
        """The rule under which that result has this axis."""
        made = self._results[index]
        found = layout.cut(made.spec, axis) if axis.count > 1 and axis.stride else None
        if found is None or found.selection is not None or not _is_plain(made.spec):
            return None
        if self._name == "unpack_mask":
            return self._remembered(axis, lambda: self._unpacking(axis, found.run))
        if self._places and self._given["dim"] % len(made.spec.shape) in found.run.dims:
            return self._remembered(axis, lambda: self._placing(axis, found.run))
        results = self._axes.results[made.position :] if self._axes else ()
        return self._along(made.spec, results[0], found.run) if results else None

    def reading(self, ref: Ref, axis: Axis, widens: bool) -> Rule | None:
        """The rule for an operand whose storage has this axis. With `widens`, a call that puts
        tensors side by side along it makes a longer axis, and not one that repeats."""
        found = ref.spec and layout.cut(ref.spec, axis)
        if not (found and ref.spec and self._axes):
            return None
        if self._places and self._name != "select_backward":
            place, whole = next(p for r, p in self._places if r == ref), self._results[0].spec
            if self._given["dim"] % len(whole.shape) in found.run.dims:
                wider = layout.enclosing(place, found.run, whole.numel)
                return self.making(0, wider if widens else layout.axis_of(place, found.run))
        name = next(name for name, value in self._passed.items() if ref in leaves(value, Ref))
        letters = self._axes.operands.get(name, "")
        return self._along(
            ref.spec, letters[max(len(letters) - len(ref.spec.shape), 0) :], found.run
        )

    def _along(self, spec: Spec, letters: str, run: Run) -> Rule | None:
        own = "".join(letters.ljust(len(spec.shape), axes.MIXED)[dim] for dim in run.dims)
        sizes = tuple(spec.shape[dim] for dim in run.dims) if len(own) > 1 else ()
        split = _Split(own, sizes, run.outer, run.count)
        return None if axes.MIXED in own else self._remembered(split, lambda: self._rule(split))

    def _remembered(self, key: _Split | Axis, make: Callable[[], Rule]) -> Rule | None:
        if key not in self._rules:
            try:
                self._rules[key] = make()
            except _Mixed:
                self._rules[key] = None
        return self._rules[key]

    def _rule(self, split: _Split) -> Rule:
        table, name = self._axes, self._name
        assert table is not None
        results = tuple(self._result(made, table, split) for made in self._results)
        args: tuple[Any, ...]
        if name in axes.FILLS:
            args = Context.SHAPE, axes.FILLS[name], results[0].spec.dtype, Context.PLACE
            return Rule(split.count, results, steps.filled, args, {})
        given = {
            argument: self._argument(argument, value, table, split, results[0].spec.device)
            for argument, value in self._passed.items()
        }
        averaged = {letter in table.averaged for letter in split.letters}
        if len(averaged) > 1 or not any(leaves(given, Part)):
            raise _Mixed
        first = results[0]
        if first.is_sum and name in ("addmm", "mm") and "out_dtype" not in given:
            *bias, left, right = (x for x in given.values() if isinstance(x, Part | Ref))
            args = left, right, next(iter(bias), None), Context.START, Context.IS_HOST
            return Rule(split.count, results, steps.add_product, args, {}, adds_up=True)
        if axes.QUERIES in split.letters and "attention" in name:
            if split.letters != axes.QUERIES or split.count != self._given["query"].spec.shape[2]:
                raise _Mixed
            given |= dict.fromkeys(given.keys() & {axes.QUERY_COUNT}, Context.LENGTH)
        if first.is_sum and name == "embedding_dense_backward":
            args = given["grad_output"], given["indices"], given["padding_idx"]
            return Rule(split.count, results, steps.add_rows, args, {}, adds_up=True)
        if table.bounds is not None:
            if split.outer > 1:
                raise _Mixed
            args = (
                *(given[n] for n in ("self", "mat2", table.bounds)),
                Context.START,
                Context.LENGTH,
            )
            return Rule(split.count, results, steps.grouped_product, args, {})
        if first.is_sum and name in axes.NLL_LOSSES:
            args = (
                self._op,
                *(given[n] for n in ("self", "target", "weight", "ignore_index")),
            )
            is_mean = given["reduction"] == axes.MEAN
            return Rule(split.count, results, steps.add_losses, args, {}, False, True, is_mean)
        if first.is_sum and name in ("mean", "sum"):
            given["dtype"] = steps.total_type(first.spec.dtype)
        args = tuple(given.pop(argument) for argument in self._positional)
        return Rule(split.count, results, self._op, args, given, averaged.pop())

    def _argument(
        self, name: str, value: Any, table: axes.Axes, split: _Split, place: torch.device
    ) -> Any:
        def restated(ref: Ref) -> Any:
            if ref.spec is None:
                return ref
            if name in table.blank:
                return Blank(ref.spec)
            if ref.spec.dtype.is_complex or (ref.spec.device != place and ref.spec.shape):
                raise _Mixed
            found = _run(ref.spec, table.operands.get(name, ""), split)
            is_packed = ref.spec.is_dense and not table.takes_gaps
            return ref if found is None else Part(ref, *found, is_packed=is_packed)

        return Context.SHAPE if name == table.shape else substitute(value, Ref, restated)

    def _result(self, made: Made, table: axes.Axes, split: _Split) -> Made:
        if made.position >= len(table.results) or not made.spec.numel:
            return made._replace(is_blank=True)
        found = _run(made.spec, table.results[made.position], split)
        if not _is_plain(made.spec):
            raise _Mixed
        if found and layout.cut(made.spec, layout.axis_of(*found)) != Cut(found[1], None):
            raise _Mixed
        return made._replace(run=found and found[1])

    @cached_property
    def _places(self) -> list[tuple[Ref, Spec]]:
        """For a call that puts its operands into its result, the view of that which each fills."""
        given, whole = self._given, self._results[0].spec
        if self._name not in ("cat", "select_backward", "slice_backward"):
            return []
        dim, start, step = (
            given["dim"],
            given.get("start", given.get("index", 0)),
            given.get("step", 1),
        )
        refs = given.get("tensors") or [given["grad_output"]]
        is_plain = (
            all(type(n) is int for n in (dim, start, step)) and self._axes and self._axes.results
        )
        if not is_plain or any(ref.spec.dtype != whole.dtype or not ref.spec.numel for ref in refs):
            return []
        dim %= len(whole.shape)
        start, stride, places = max(start + whole.shape[dim] * (start < 0), 0), [*whole.stride], []
        stride[dim : dim + 1] = [] if "index" in given else [stride[dim] * step]
        for ref in refs:
            offset = start * whole.stride[dim]
            places.append(
                (ref, whole._replace(shape=ref.spec.shape, stride=(*stride,), offset=offset))
            )
            start += 0 if "index" in given else ref.spec.shape[dim]
        return places

    def _placing(self, axis: Axis, run: Run) -> Rule:
        [made], parts = self._results, []
        for ref, place in self._places:
            if (found := layout.cut(place, axis)) is None or ref.spec is None:
                raise _Mixed
            parts.append(Part(ref, ref.spec, *found))
        results = (made._replace(run=run),)
        if self._name == "cat" and len(run.dims) == 1 and not any(part.embeds for part in parts):
            return Rule(axis.count, results, self._op, (parts, self._given["dim"]), {})
        # Each operand has to have all of every index that it has any of.
        each = made.spec.numel // axis.count
        if any(part.spec.numel != each * part.run.count for part in parts):
            raise _Mixed
        if not made.spec.is_contiguous:
            raise _Mixed
        sizes = each // axis.stride, Context.LENGTH, axis.stride
        args = [[part, Positions(part.embeds)] for part in parts], sizes, made.spec.dtype
        return Rule(axis.count, results, steps.among_zeros, (*args, Context.PLACE), {})

    def _unpacking(self, axis: Axis, run: Run) -> Rule:
        """Bits are in the mask's own order, so an axis of whole bytes is one of theirs too."""
        [made], bits = self._results, self._given["bits"]
        if axis.stride % _BITS:
            raise _Mixed
        outer = made.spec.numel // (axis.stride * axis.count)
        part = Part(bits, bits.spec, Run((0,), outer, axis.count, axis.stride // _BITS), None, True)
        args = self._op, part, made.spec.dtype, self._given["value"]
        return Rule(axis.count, (made._replace(run=run),), steps.unpacked, args, {})


def _is_plain(spec: Spec) -> bool:
    return spec.is_dense and not (spec.offset or spec.conj or spec.neg or spec.dtype.is_complex)


def _run(spec: Spec, letters: str, split: _Split) -> tuple[Spec, Run] | None:
    """Where a tensor has the axis, once it is broadcast along it. None if it has none of it."""
    missing = max(len(letters) - len(spec.shape), 0)
    shape, stride = [1] * missing + [*spec.shape], [0] * missing + [*spec.stride]
    dims = [letters.find(letter) for letter in split.letters]
    if all(dim < 0 or shape[dim] == 1 for dim in dims):
        return None
    if min(dims) < 0 or not spec.numel:
        raise _Mixed
    for dim, size in zip(dims, split.sizes, strict=False):
        if shape[dim] not in (1, size):
            raise _Mixed
        shape[dim], stride[dim] = size, stride[dim] * (shape[dim] == size)
    inner, rest = divmod(math.prod(shape[dim] for dim in dims), split.outer * split.count)
    if rest:
        raise _Mixed
    first = min(missing, *dims)
    run = Run(tuple(dim - first for dim in dims), split.outer, split.count, inner)
    return spec._replace(shape=(*shape[first:],), stride=(*stride[first:],)), run
