"""A loop over tiles, which makes whole results from whole inputs by way of tensors that are not."""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autoremat.ir.spec import Spec, substitute
from autoremat.passes.variants.tile import layout, steps
from autoremat.passes.variants.tile.body import Body, Earlier, Given, Space, Step, Whole
from autoremat.passes.variants.tile.layout import Selection
from autoremat.passes.variants.tile.rules import Blank, Context, Made, Positions

_Argument = Whole | Given | Earlier | Positions | Blank | Context
_Readers = dict[int, Callable[[range], Tensor]]


class Loop:
    """An operator that runs `body` on `size` indices at a time, and returns a list of tensors."""

    __name__ = "tiles"

    def __init__(self, body: Body, size: int, is_host: bool, runs_once: bool) -> None:
        self.body, self.size, self.is_host, self.runs_once = body, size, is_host, runs_once
        self.place = body.outputs[0].spec.device
        text = re.sub(r" at 0x\w+", "", repr((body, size)))
        self._name = f"tiles.{hashlib.sha256(text.encode()).hexdigest()}"
        self._views: dict[tuple[int, int, int], tuple[list[int], list[int], int]] = {}
        self._programs: Mapping[Hashable, Callable[[Sequence[Tensor]], None]] = {}

    def __repr__(self) -> str:
        """Equal for loops that do the same, as those of repeated layers do."""
        return self._name

    def nest(self, programs: Mapping[Hashable, Callable[..., None]], name: str) -> None:
        """Each `kind` of tile runs its program instead of the body, on `tensors_of` it."""
        self._programs, self._name = programs, self._name + name

    def kind(self, tile: Tile) -> Hashable:
        """Only the first tile adds a product's bias."""
        return tile.stop - tile.start, self.body.adds_a_bias and not tile.start

    def tiles(self) -> Iterator[Tile]:
        for start in range(0, self.body.count, self.size):
            yield Tile(start, min(start + self.size, self.body.count), self.place)

    def __call__(self, *inputs: Any) -> list[Tensor]:
        return self.run(inputs, self.tiles(), _empty)

    def run(
        self, inputs: Sequence[Any], tiles: Iterable[Tile], empty: Callable[..., Tensor]
    ) -> list[Tensor]:
        body, outputs, readers = self.body, self.new_outputs(empty), _Readers()
        for tile in tiles:
            if self._programs:
                tile.run(
                    self._programs[self.kind(tile)], self.tensors_of(tile, inputs, readers, outputs)
                )
            else:
                read = functools.partial(_read, tile, inputs, readers)
                _Pass(self, tile, read, functools.partial(_target, outputs), empty).run()
        for total, count in (step.outputs for step in body.steps if step.is_ratio):
            if total is not None and count is not None:
                outputs[total].div_(outputs[count])
        return [outputs.pop(place).to(made.spec.dtype) for place, made in enumerate(body.outputs)]

    def new_outputs(self, empty: Callable[..., Tensor]) -> dict[int, Tensor]:
        return {at: empty(made, made.run is None) for at, made in enumerate(self.body.outputs)}

    def tensors_of(
        self, tile: Tile, inputs: Sequence[Any], readers: _Readers, outputs: dict[int, Tensor]
    ) -> list[Tensor]:
        """All that a tile reads, and then where it puts each result. For a body with one space."""
        own, body = tile.indices(()), self.body
        targets = (
            _target(outputs, at, made, body.count, own) for at, made in enumerate(body.outputs)
        )
        return [*(_read(tile, inputs, readers, leaf) for leaf in body.reads), *targets]

    def run_on(self, tile: Tile, tensors: Sequence[Tensor]) -> None:
        """The body, on `tensors_of` the tile, without data."""
        given = dict(zip(self.body.reads, tensors, strict=False))
        _Pass(self, tile, given.__getitem__, lambda at, *_: tensors[len(given) + at], on_meta).run()

    def view(self, leaf: Earlier, held: int, length: int) -> tuple[list[int], list[int], int]:
        if (key := (id(leaf), held, length)) not in self._views:
            self._views[key] = layout.in_a_tile(leaf.view, leaf.axis, leaf.cut.run, held, length)
        return self._views[key]


def _empty(made: Made, is_zero: bool, place: torch.device | None = None) -> Tensor:
    spec, make = made.spec, torch.zeros if is_zero else torch.empty
    dtype = steps.total_type(spec.dtype) if made.is_sum else spec.dtype
    tensor = make(spec.shape, dtype=dtype, device=place or spec.device)
    return tensor if spec.is_contiguous else tensor.as_strided(spec.shape, spec.stride)


on_meta = functools.partial(_empty, place=torch.device("meta"))


class Tile:
    """One range of the first space."""

    def __init__(self, start: int, stop: int, place: torch.device) -> None:
        self.start, self.stop, self.place = start, stop, place

    def run(self, program: Any, tensors: Sequence[Tensor]) -> None:
        program(tensors)

    def indices(self, space: Space) -> range:
        start, stop = self.start, self.stop
        for selection in space:
            start, stop = selection.before(start), selection.before(stop)
        return range(start, stop)

    def positions(self, space: Space, selection: Selection | None) -> slice | Tensor:
        """Where the selected indices are among this tile's indices of `space`."""
        own = self.indices(space)
        chosen = own if selection is None else self.indices((*space, selection))
        if selection is None or len(chosen) in (0, len(own)):
            return slice(None) if chosen else slice(0, 0)
        start, last = selection.index(chosen[0]), selection.index(chosen[-1])
        if last - start + 1 == len(chosen):
            return slice(start - own.start, last + 1 - own.start)
        return self.scattered(chosen, selection, own.start)

    def scattered(self, chosen: range, selection: Selection, first: int) -> Tensor:
        numbers: Any = torch.arange(chosen.start, chosen.stop, device=self.place)
        return selection.index(numbers) - first  # type: ignore[return-value]


class _Pass:
    """Runs the steps on one tile. Each result is held in the order that the whole has in memory."""

    def __init__(
        self,
        loop: Loop,
        tile: Tile,
        read: Callable[[Whole | Given], Any],
        target: Callable[[int, Made, int, range], Tensor],
        empty: Callable[..., Tensor],
    ) -> None:
        self._loop, self._tile, self._read, self._target = loop, tile, read, target
        self._empty, self._whole = empty, tile.indices(())
        self._held: dict[tuple[int, int], Tensor] = {}

    def run(self) -> None:
        body = self._loop.body
        for number, step in enumerate(body.steps):
            if own := self._indices(step.space):
                self._step, self._own = step, own
                self._make(number, step, own)
            for done in body.frees[number]:
                self._held.pop(done, None)

    def _indices(self, space: Space) -> range:
        return self._tile.indices(space) if space else self._whole

    def _make(self, number: int, step: Step, own: range) -> None:
        # This runs for each call of each tile, so the usual argument takes the shortest way.
        args = [
            self._earlier(each) if type(each) is Earlier else self._argument(each)
            for each in step.args
        ]
        kwargs = step.kwargs and substitute(step.kwargs, _Argument, self._argument)
        if step.adds_up:
            totals = zip(step.outputs, step.results, strict=True)
            step.function(*(self._target(*total, step.count, own) for total in totals), *args)  # type: ignore[arg-type]
            return
        returned = step.function(*args, **kwargs)
        returned = [returned] if isinstance(returned, Tensor) else returned
        share = len(own) / step.count if step.is_averaged else 1
        for index, (made, place) in enumerate(zip(step.results, step.outputs, strict=True)):
            result = returned[made.position]
            if made.run is not None:
                result = _in_order(result.mul_(share) if step.is_averaged else result, made)
                self._held[number, index] = result
                if place is not None:
                    self._target(place, made, step.count, own).copy_(
                        _by_index(result, made, len(own))
                    )
            elif place is not None and not made.is_blank:
                total = self._target(place, made, step.count, own)
                total.add_(result, alpha=share) if step.is_averaged else total.add_(result)

    def _argument(self, leaf: Any) -> Any:
        if not isinstance(leaf, _Argument):
            is_nested = isinstance(leaf, (list, tuple, dict))
            return substitute(leaf, _Argument, self._argument) if is_nested else leaf
        match leaf:
            case Whole() | Given():
                return self._read(leaf)
            case Earlier():
                return self._earlier(leaf)
            case Positions():
                return self._tile.positions(self._step.space, leaf.selection)
            case Blank():
                return self._empty(Made(0, leaf.spec, is_blank=True), True)
            case Context.SHAPE:
                first = self._step.results[0]
                return first.run and first.run.shape(first.spec.shape, len(self._own))
            case Context.LENGTH:
                return len(self._own)
            case Context.START:
                return self._own.start
        return self._tile.place if leaf is Context.PLACE else self._loop.is_host

    def _earlier(self, leaf: Earlier) -> Tensor | None:
        maker, selection, start = self._loop.body.steps[leaf.step], leaf.cut.selection, 0
        held = length = len(self._indices(maker.space))
        if selection is not None:
            length = len(self._tile.indices((*maker.space, selection)))
        if not length:
            return None
        stored = self._held[leaf.step, leaf.result]
        at = None if selection is None else self._tile.positions(maker.space, selection)
        if isinstance(at, slice):
            start = (at.start or 0) * leaf.axis.stride
        elif at is not None:
            stored = _by_index(stored, maker.results[leaf.result], held).index_select(1, at)
            held = length
        shape, stride, offset = self._loop.view(leaf, held, length)
        view = stored.as_strided(shape, stride, stored.storage_offset() + start + offset)
        return view if selection is None else _packed(view, leaf.is_packed)


def _read(tile: Tile, inputs: Sequence[Any], readers: _Readers, leaf: Whole | Given) -> Any:
    if isinstance(leaf, Whole):
        return inputs[leaf.input]
    if id(leaf) not in readers:
        readers[id(leaf)] = _reader(inputs[leaf.input], leaf)
    wanted = tile.indices(leaf.space)
    return _packed(readers[id(leaf)](wanted), leaf.is_packed) if wanted else None


def _target(outputs: dict[int, Tensor], at: int, made: Made, count: int, own: range) -> Tensor:
    """A total, or the tile's part of a result."""
    if made.run is None:
        return outputs[at]
    return _by_index(outputs[at], made, count)[:, own.start : own.stop]


def _in_order(result: Tensor, made: Made) -> Tensor:
    """A kernel may lay a tile out in another way than the whole. A flat one is in order."""
    if result.dim() > 1 and (order := _order(made.spec)) is not None:
        result = result.permute(order)
    return result.contiguous()


@functools.lru_cache(1 << 10)
def _order(spec: Spec) -> list[int] | None:
    """Its dimensions from the outermost, unless they are in order."""
    dims = sorted(range(len(spec.shape)), key=lambda dim: -spec.stride[dim])
    return None if spec.is_contiguous else dims


def _by_index(stored: Tensor, made: Made, length: int) -> Tensor:
    """With the axis second of three dimensions."""
    assert made.axis is not None
    step, count = made.axis
    shape = made.spec.numel // (step * count), length, step
    return stored.as_strided(shape, (length * step, step, 1))


def _packed(tile: Tensor, must_be: bool) -> Tensor:
    if not must_be or tile.is_contiguous():
        return tile
    reach = sum((size - 1) * step for size, step in zip(tile.shape, tile.stride(), strict=True))
    return tile if reach < tile.numel() else tile.clone()


def _reader(tensor: Tensor, given: Given) -> Callable[[range], Tensor]:
    """Gives ranges of the tensor's indices, and copies no more of it than a tile."""
    tensor, run = tensor.expand(given.shape), given.run
    runs, last = layout.merged(given.shape, tensor.stride(), run.dims), run.dims[-1]
    if len(runs) == 1 and run.outer == 1:
        stride, step = [*tensor.stride()], runs[0].stride
        stride[last], first = step, int(tensor.storage_offset())
        return lambda wanted: tensor.as_strided(
            run.shape(given.shape, len(wanted)), stride, first + wanted.start * run.inner * step
        )
    if len(run.dims) == 1:
        split = tensor.unflatten(last, (run.outer, run.count, run.inner))
        return lambda wanted: split.narrow(last + 1, wanted.start, len(wanted)).flatten(
            last, last + 2
        )
    sizes, front = [given.shape[dim] for dim in run.dims], tuple(range(len(run.dims)))
    moved = tensor.movedim(run.dims, front)

    def gathered(wanted: range) -> Tensor:
        at = torch.arange(wanted.start * run.inner, wanted.stop * run.inner, device=tensor.device)
        if run.outer > 1:
            starts = torch.arange(run.outer, device=tensor.device) * (run.count * run.inner)
            at = (starts[:, None] + at).flatten()
        tile = moved[tuple(at // math.prod(sizes[d + 1 :]) % sizes[d] for d in front)]
        return tile[(None,) * (len(front) - 1)].movedim(front, run.dims)

    return gathered
