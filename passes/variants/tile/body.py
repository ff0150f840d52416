"""Puts rules together into the body of one loop.

Indices are counted in spaces. The first space has those that the loop cuts into tiles, and each
other is a selection of another, as `logits[:, :-1]` is. A selection keeps the order, so a tile is
one range of indices in every space.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from autoremat.ir.spec import Spec, leaves, substitute
from autoremat.passes.variants.tile import layout
from autoremat.passes.variants.tile.layout import Axis, Cut, Run, Selection
from autoremat.passes.variants.tile.rules import Made, Part, Ref, Rule
from autoremat.passes.variants.tile.steps import add_product

Space = tuple[Selection, ...]
Maker = tuple[Rule, int]
"""A call, and which of its results is meant."""
Find = Callable[[Ref, Part | None], Iterable[Maker] | None]
"""The ways to make an argument's storage in the loop, or None if it exists whole."""


@dataclass(frozen=True)
class Whole:
    """An argument that is one of the loop's inputs."""

    input: int


@dataclass(frozen=True)
class Given:
    """An argument that is the tile's part of an input."""

    input: int
    shape: tuple[int, ...]
    run: Run
    space: Space
    is_packed: bool


@dataclass(frozen=True)
class Earlier:
    """An argument that is a view of an earlier step's result."""

    step: int
    result: int
    view: Spec
    axis: Axis
    cut: Cut
    is_packed: bool


@dataclass(frozen=True)
class Step:
    """A `Rule` in its place in a body."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    space: Space
    count: int
    results: tuple[Made, ...]
    outputs: tuple[int | None, ...]
    """For each result, the loop's output that it goes to."""
    is_averaged: bool
    adds_up: bool
    is_ratio: bool


@dataclass(frozen=True)
class Body:
    """What each tile runs."""

    count: int
    steps: tuple[Step, ...]
    outputs: tuple[Made, ...]

    @functools.cached_property
    def spaces(self) -> set[Space]:
        given = leaves([(step.args, step.kwargs) for step in self.steps], Given)
        return {each.space for each in (*self.steps, *given)}

    @functools.cached_property
    def reads(self) -> list[Whole | Given]:
        arguments = [(step.args, step.kwargs) for step in self.steps]
        return [*dict.fromkeys(leaves(arguments, Whole | Given))]

    @functools.cached_property
    def adds_a_bias(self) -> bool:
        return any(step.function is add_product and step.args[2] for step in self.steps)

    @functools.cached_property
    def frees(self) -> list[list[tuple[int, int]]]:
        """By step, the results that are not needed after it."""
        last: dict[tuple[int, int], int] = {}
        for number, step in enumerate(self.steps):
            last |= {(number, index): number for index in range(len(step.results))}
            last |= {(a.step, a.result): number for a in leaves((step.args, step.kwargs), Earlier)}
        frees: list[list[tuple[int, int]]] = [[] for _ in self.steps]
        for result, number in last.items():
            frees[number].append(result)
        return frees


class _Source(NamedTuple):
    """The call in the loop that makes an argument."""

    rule: Rule
    result: int
    cut: Cut


def sources(rule: Rule, find: Find) -> dict[Part, _Source] | None:
    """Of the arguments that are made in the loop. None if a tile cannot be given one of them."""
    if any(find(ref, None) is not None for ref in rule.wholes):
        return None
    found = {}
    for part in rule.parts:
        if (makers := find(part.ref, part)) is not None:
            if (source := _source(part, makers)) is None:
                return None
            found[part] = source
    return found


def _source(part: Part, makers: Iterable[Maker]) -> _Source | None:
    for rule, index in makers:
        made = rule.results[index]
        is_alike = made.spec.dtype == part.spec.dtype
        cut = layout.cut(part.spec, made.axis) if made.axis and is_alike else None
        if cut is not None and cut.run == part.run:
            return _Source(rule, index, cut)
    return None


class Builder:
    """Gathers the calls whose results one loop gives, and those that they need."""

    def __init__(self, find: Find) -> None:
        self._find = find
        self._order: dict[Rule, dict[Part, _Source]] = {}
        self._spaces: dict[Rule, Space] | None = None
        """None as long as all calls are in the first space."""

    def add(self, end: Rule) -> bool:
        """False if the loop cannot make that call too, or its indices do not line up."""
        new = self._needed_for(end)
        if new is None:
            return False
        first = next(iter(self._order), end)
        is_even = self._spaces is None and all(
            rule.count == first.count and not any(source.cut.selection for source in read.values())
            for rule, read in new.items()
        )
        if not is_even:
            if (spaces := _spaces(self._order | new)) is None:
                return False
            self._spaces = spaces
        self._order |= new
        return True

    def body(self, outputs: Mapping[Maker, int]) -> tuple[Body, list[Ref]]:
        """With the inputs that it takes. Sums that go to one of the `outputs` are added up."""
        numbers = {rule: number for number, rule in enumerate(self._order)}
        inputs: dict[Hashable, tuple[int, Ref]] = {}

        def argument(leaf: Part | Ref, rule: Rule, space: Space) -> Any:
            if isinstance(leaf, Part) and (source := self._order[rule].get(leaf)):
                maker, index, cut = source
                axis = maker.results[index].axis
                assert axis is not None
                return Earlier(numbers[maker], index, leaf.spec, axis, cut, leaf.is_packed)
            ref = leaf if isinstance(leaf, Ref) else leaf.ref
            index = inputs.setdefault(ref.tensor, (len(inputs), ref))[0]
            if isinstance(leaf, Ref):
                return Whole(index)
            space = _within(space, leaf.embeds)
            return Given(index, leaf.spec.shape, leaf.run, space, leaf.is_packed)

        def step(rule: Rule) -> Step:
            space = self._spaces[rule] if self._spaces else ()
            read = functools.partial(argument, rule=rule, space=space)
            args, kwargs = substitute((rule.args, rule.kwargs), Part | Ref, read)
            places = tuple(outputs.get((rule, index)) for index in range(len(rule.results)))
            how = rule.is_averaged, rule.adds_up, rule.is_ratio
            return Step(rule.function, args, kwargs, space, rule.count, rule.results, places, *how)

        made = {place: rule.results[index] for (rule, index), place in outputs.items()}
        count, steps = max(rule.count for rule in self._order), tuple(map(step, self._order))
        body = Body(count, steps, tuple(made[place] for place in range(len(made))))
        return body, [ref for _, ref in inputs.values()]

    def _needed_for(self, end: Rule) -> dict[Rule, dict[Part, _Source]] | None:
        """The calls that the loop lacks, each after those that it reads."""
        new: dict[Rule, dict[Part, _Source]] = {}
        todo: list[tuple[Rule, dict[Part, _Source] | None]] = [(end, None)]
        while todo:
            rule, read = todo.pop()
            if read is not None:
                new[rule] = read
            elif rule not in new and rule not in self._order:
                if (read := sources(rule, self._find)) is None:
                    return None
                todo += [(rule, read), *((source.rule, None) for source in reversed(read.values()))]
        return new


def _within(space: Space, selection: Selection | None) -> Space:
    """A range of a range is one range, so that equal spaces compare equal."""
    if selection is not None and space and space[-1].groups == selection.groups == 1:
        return (*space[:-1], selection._replace(start=space[-1].start + selection.start))
    return space if selection is None else (*space, selection)


def _around(space: Space, selection: Selection | None, count: int, most: int) -> Space:
    """The space of `count` indices in which `selection` would be `space`, if there is one."""
    if selection is None or not space:
        return space
    *outer, last = space
    there = outer[-1].groups * outer[-1].count if outer else most
    start = last.start - selection.start
    is_range = count < there and 0 <= start <= there - count
    return (*outer, Selection(start, 1, count, count)) if is_range else (*outer,)


def _spaces(order: Mapping[Rule, Mapping[Part, _Source]]) -> dict[Rule, Space] | None:
    """Each call's space, such that what one takes of another is just the indices that it needs."""
    links: dict[Rule, list[tuple[Selection | None, Rule, Selection | None]]]
    links = collections.defaultdict(list)
    for rule, read in order.items():
        for part, (maker, _, cut) in read.items():
            links[rule].append((part.embeds, maker, cut.selection))
            links[maker].append((cut.selection, rule, part.embeds))
    spaces: dict[Rule, Space] = {}
    most = max(rule.count for rule in order)
    for first in (rule for rule in order if rule.count == most and rule not in spaces):
        spaces[first], todo = (), [first]
        while todo:
            rule = todo.pop()
            for own, other, theirs in links[rule]:
                shared = _within(spaces[rule], own)
                if other not in spaces:
                    spaces[other] = _around(shared, theirs, other.count, most)
                    todo.append(other)
                if _within(spaces[other], theirs) != shared:
                    return None
    counts = {rule: s[-1].groups * s[-1].count if s else most for rule, s in spaces.items()}
    return spaces if all(counts.get(rule) == rule.count for rule in order) else None
