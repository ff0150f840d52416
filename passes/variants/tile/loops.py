"""A loop over tiles, which makes narrow results from narrow inputs by way of wide tensors.

Rows are counted in spaces. The first space has the rows that the loop cuts into tiles, and each
other is a selection of another, as `logits[:, :-1]` is. A selection keeps the order, so a tile is
one range of rows in every space.
"""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoremat.ir.spec import Spec, leaves, substitute
from autoremat.passes.variants.tile import rows
from autoremat.passes.variants.tile.rows import Cut, Selection
from autoremat.passes.variants.tile.rules import Context, Piece, Ref, Rule
from autoremat.passes.variants.tile.steps import Positions

Space = tuple[Selection, ...]
Maker = tuple[Rule, int]
"""A call, and which of its results is meant."""
Find = Callable[[Ref], Sequence[Maker] | None]
"""The ways to make an argument's storage in the loop, or None if it exists whole."""


@dataclass(frozen=True)
class _Whole:
    input: int


@dataclass(frozen=True)
class _Given:
    """The tile's rows of an input."""

    input: int
    form: str
    shape: tuple[int, ...]
    space: Space


@dataclass(frozen=True)
class _Made:
    step: int
    result: int
    cut: Cut


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    space: Space
    embeds: Selection | None
    widths: tuple[int, ...]
    """Of its results that have rows. There are none if it adds to totals."""
    outputs: tuple[int, ...]
    is_ratio: bool


@dataclass(frozen=True)
class Body:
    """What each tile runs."""

    rows: int
    steps: tuple[_Step, ...]
    outputs: tuple[Spec, ...]

    @functools.cached_property
    def frees(self) -> list[list[int]]:
        """By step, the steps whose results are not needed after it."""
        last = {number: number for number in range(len(self.steps))}
        for number, step in enumerate(self.steps):
            last |= {made.step: number for made in leaves((step.args, step.kwargs), _Made)}
        frees: list[list[int]] = [[] for _ in self.steps]
        for step_number, number in last.items():
            frees[number].append(step_number)
        return frees


def can_read(rule: Rule, find: Find) -> bool:
    """Whether a tile of `rule` can be given whatever it takes from inside the loop."""
    if any(find(ref) is not None for ref in rule.wholes):
        return False
    return all(find(piece.ref) is None or _source(piece, find) for piece in rule.pieces)


def build(ends: Sequence[Rule], find: Find) -> tuple[Body, list[Ref]] | None:
    """The loop that gives the results of `ends`, in their order, and the inputs that it takes.

    None if they cannot share one, or do not line up by rows.
    """
    order: dict[Rule, None] = {}
    if not all(_visit(rule, find, order) for rule in ends):
        return None
    spaces = _spaces(list(order), find)
    if spaces is None:
        return None
    numbers = {rule: number for number, rule in enumerate(order)}
    inputs: dict[Hashable, tuple[int, Ref]] = {}
    outputs: list[Spec] = []
    places: dict[Rule, tuple[int, ...]] = {}
    for rule in ends:
        places[rule] = tuple(range(len(outputs), len(outputs) + len(rule.results)))
        outputs += rule.results

    def argument(leaf: Piece | Ref, space: Space) -> Any:
        if isinstance(leaf, Piece) and (source := _source(leaf, find)):
            return _Made(numbers[source[0]], source[1], source[2])
        ref = leaf if isinstance(leaf, Ref) else leaf.ref
        index = inputs.setdefault(ref.tensor, (len(inputs), ref))[0]
        is_whole = isinstance(leaf, Ref)
        return _Whole(index) if is_whole else _Given(index, leaf.form, leaf.spec.shape, space)  # type: ignore[union-attr]

    def step(rule: Rule) -> _Step:
        read = functools.partial(argument, space=_within(spaces[rule], rule.embeds))
        args, kwargs = substitute((rule.args, rule.kwargs), Piece | Ref, read)
        widths = tuple(r.numel // rule.rows for r in rule.results if _has_rows(rule, r))
        ends_at = places.get(rule, ())
        return _Step(
            rule.function, args, kwargs, spaces[rule], rule.embeds, widths, ends_at, rule.is_ratio
        )

    body = Body(max(rule.rows for rule in order), tuple(map(step, order)), tuple(outputs))
    return body, [ref for _, ref in inputs.values()]


def _has_rows(rule: Rule, result: Spec) -> bool:
    """`nll_loss` without a reduction also returns a total, which is always zero."""
    return not rule.adds_up and bool(result.shape)


def _source(piece: Piece, find: Find) -> tuple[Rule, int, Cut] | None:
    for rule, index in find(piece.ref) or ():
        if _has_rows(rule, rule.results[index]):
            cut = rows.cut(piece.spec, rule.results[index], rule.rows)
            if cut is not None:
                return rule, index, cut
    return None


def _visit(rule: Rule, find: Find, order: dict[Rule, None]) -> bool:
    if rule in order:
        return True
    if not can_read(rule, find):
        return False
    sources = filter(None, (_source(piece, find) for piece in rule.pieces))
    if not all(_visit(source[0], find, order) for source in sources):
        return False
    order[rule] = None
    return True


def _within(space: Space, selection: Selection | None) -> Space:
    return space if selection is None else (*space, selection)


def _spaces(order: Sequence[Rule], find: Find) -> dict[Rule, Space] | None:
    """Each call's space, such that what one takes of another is just the rows that it needs."""
    links: dict[Rule, list[tuple[Selection | None, Rule, Selection | None]]] = {
        r: [] for r in order
    }
    for rule in order:
        for maker, _, cut in filter(None, (_source(piece, find) for piece in rule.pieces)):
            links[rule].append((rule.embeds, maker, cut.selection))
            links[maker].append((cut.selection, rule, rule.embeds))
    spaces: dict[Rule, Space] = {}
    most = max(rule.rows for rule in order)
    for first in (rule for rule in order if rule.rows == most):
        spaces.setdefault(first, ())
        todo = [first]
        while todo:
            rule = todo.pop()
            for own, other, theirs in links[rule]:
                shared = _within(spaces[rule], own)
                if other not in spaces:
                    spaces[other] = shared if theirs is None else shared[:-1]
                    todo.append(other)
                if _within(spaces[other], theirs) != shared:
                    return None
    return spaces if len(spaces) == len(order) else None


class Loop:
    """An operator that runs `body` on `size` rows at a time, and returns a list of tensors."""

    __name__ = "tiles"

    def __init__(self, body: Body, size: int, is_host: bool) -> None:
        self.body, self.size, self.is_host = body, size, is_host
        text = re.sub(r" at 0x\w+", "", repr((body, size)))
        self._digest = hashlib.sha256(text.encode()).hexdigest()

    def __repr__(self) -> str:
        """Equal for loops that do the same, as those of repeated layers do."""
        return f"tiles.{self._digest}"

    def __call__(self, *inputs: Any) -> list[Tensor]:
        count, place = self.body.rows, self.body.outputs[0].device
        starts = range(0, count, self.size)
        return self.run(
            inputs, (Tile(at, min(at + self.size, count), place) for at in starts), place
        )

    def run(
        self, inputs: Sequence[Any], tiles: Iterable[Tile], place: torch.device
    ) -> list[Tensor]:
        body, outputs, readers = self.body, {}, {}
        for step in body.steps:
            for position, index in enumerate(step.outputs):
                spec, has_rows = body.outputs[index], position < len(step.widths)
                is_short = spec.dtype.is_floating_point and spec.dtype.itemsize < 4
                dtype = torch.float32 if is_short and not has_rows else spec.dtype
                make = torch.empty if has_rows else torch.zeros
                outputs[index] = make(spec.shape, dtype=dtype, device=place)
            for given in leaves((step.args, step.kwargs), _Given):
                readers[given] = _reader(inputs[given.input], given)
        for tile in tiles:
            self._run_tile(tile, inputs, readers, outputs)
        for step in body.steps:
            if step.is_ratio:
                outputs[step.outputs[0]].div_(outputs[step.outputs[1]])
        return [outputs.pop(index).to(spec.dtype) for index, spec in enumerate(body.outputs)]

    def _run_tile(
        self,
        tile: Tile,
        inputs: Sequence[Any],
        readers: dict[_Given, Callable[[range], Tensor]],
        outputs: dict[int, Tensor],
    ) -> None:
        body, made = self.body, dict[int, list[Tensor]]()

        def argument(leaf: _Whole | _Given | _Made | Context) -> Any:
            match leaf:
                case _Made():
                    space = body.steps[leaf.step].space
                    return tile.take(made[leaf.step][leaf.result], space, leaf.cut)
                case _Given():
                    return readers[leaf](tile.rows(leaf.space))
                case _Whole():
                    return inputs[leaf.input]
                case Context.ROWS:
                    return len(own)
                case Context.POSITIONS:
                    return tile.positions(step.space, step.embeds)
            return tile.place if leaf is Context.PLACE else self.is_host

        def run() -> list[Tensor]:
            args, kwargs = substitute((step.args, step.kwargs), _Argument, argument)
            if not step.widths:
                step.function(*(outputs[index] for index in step.outputs), *args)
                return []
            returned = leaves(step.function(*args, **kwargs), Tensor)
            results = [x.reshape(len(own), w) for x, w in zip(returned, step.widths, strict=True)]
            for index, result in zip(step.outputs, results, strict=False):
                outputs[index].view(-1, result.shape[1])[own.start : own.stop].copy_(result)
            return results

        for number, step in enumerate(body.steps):
            own = tile.rows(step.space)
            made[number] = run()
            for done in body.frees[number]:
                del made[done]


_Argument = _Whole | _Given | _Made | Context


class Tile:
    def __init__(self, start: int, stop: int, place: torch.device) -> None:
        self._start, self._stop, self.place = start, stop, place

    def rows(self, space: Space) -> range:
        start, stop = self._start, self._stop
        for selection in space:
            start, stop = selection.before(start), selection.before(stop)
        return range(start, stop)

    def positions(self, space: Space, selection: Selection | None) -> Positions:
        """Where the selected rows are among this tile's rows of `space`."""
        if selection is None:
            return slice(None)
        first, chosen = self.rows(space).start, self.rows((*space, selection))
        if not chosen:
            return slice(0, 0)
        start, last = selection.row(chosen[0]), selection.row(chosen[-1])
        if last - start + 1 == len(chosen):
            return slice(start - first, last + 1 - first)
        return self.scattered(chosen, selection, first)

    def scattered(self, chosen: range, selection: Selection, first: int) -> Tensor:
        index: Any = torch.arange(chosen.start, chosen.stop, device=self.place)
        return selection.row(index) - first  # type: ignore[return-value]

    def take(self, matrix: Tensor, space: Space, cut: Cut) -> Tensor:
        if cut.columns < matrix.shape[1]:
            matrix = matrix[:, cut.column : cut.column + cut.columns]
        if cut.selection is not None:
            at = self.positions(space, cut.selection)
            matrix = matrix[at] if isinstance(at, slice) else matrix.index_select(0, at)
        return matrix if cut.width == cut.columns else matrix.expand(-1, cut.width)


def _reader(tensor: Tensor, given: _Given) -> Callable[[range], Tensor]:
    """Gives ranges of the tensor's rows, and copies no more of it than a tile or a column."""
    if given.form != "plain":
        tensor = tensor.t() if given.form == "turned" else tensor.unsqueeze(-1)
    shape, width = given.shape, given.shape[-1]
    tensor = tensor.expand(shape)
    if width == 1 or not tensor.stride(-1):
        tensor = tensor[..., :1].reshape(-1, 1).expand(-1, width)
    if len(rows.runs(tensor.shape, tensor.stride())) <= 1:
        matrix = tensor.view(-1, width)
        return lambda wanted: matrix[wanted.start : wanted.stop]

    def gathered(wanted: range) -> Tensor:
        index = torch.arange(wanted.start, wanted.stop, device=tensor.device)
        dims = range(len(shape) - 1)
        return tensor[tuple(index // math.prod(shape[d + 1 : -1]) % shape[d] for d in dims)]

    return gathered
