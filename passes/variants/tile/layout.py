"""Where an axis lies in a storage, and what a view takes of it.

A view is judged by its layout alone, so no view operator needs a rule, and none can be misread.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from autoremat.ir.spec import Spec


class Axis(NamedTuple):
    """In a dense storage, element `e` has the index `e // stride % count`."""

    stride: int
    count: int  # type: ignore[assignment]


class Run(NamedTuple):
    """The dimensions of a tensor that hold an axis. Flattened, they are (outer, count, inner)."""

    dims: tuple[int, ...]
    outer: int
    count: int  # type: ignore[assignment]
    inner: int

    def shape(self, whole: Sequence[int], length: int) -> list[int]:
        """Of a tile with so many indices. The last of the dimensions has them all."""
        shape = [1 if dim in self.dims else size for dim, size in enumerate(whole)]
        shape[self.dims[-1]] = self.outer * length * self.inner
        return shape


class Selection(NamedTuple):
    """Some indices, in their order: `groups` runs of `count`, one every `period` from `start`."""

    start: int
    groups: int
    period: int
    count: int  # type: ignore[assignment]

    def before(self, index: int) -> int:
        """How many of the selected indices come before `index`."""
        group, within = divmod(max(index - self.start, 0), self.period)
        return min(group * self.count + min(within, self.count), self.groups * self.count)

    def index(self, number: int) -> int:  # type: ignore[override]
        return self.start + number // self.count * self.period + number % self.count


class Cut(NamedTuple):
    """What a view takes of an axis."""

    run: Run
    selection: Selection | None
    """None for all of it."""


def merged(shape: Sequence[int], stride: Sequence[int], dims: Sequence[int]) -> list[Axis]:
    """These dimensions, merged wherever a view could merge them."""
    found: list[Axis] = []
    for dim in (dim for dim in dims if shape[dim] > 1):
        joins = found and found[-1].stride == shape[dim] * stride[dim]
        found.append(Axis(stride[dim], shape[dim] * (found.pop().count if joins else 1)))
    return found


@functools.lru_cache(1 << 14)
def cut(view: Spec, axis: Axis) -> Cut | None:
    """None unless each index of the view lies in one of the axis, in the same order and once."""
    period, dims = axis.stride * axis.count, []
    start, reach = divmod(view.offset % period, axis.stride)
    for dim, (size, step) in enumerate(zip(view.shape, view.stride, strict=True)):
        if step % period and step * (size - 1) >= axis.stride:
            dims.append(dim)
        elif step % period:
            reach += step * (size - 1)
    if view.conj or view.neg or not view.numel or not dims:
        return None
    dims.sort(key=lambda dim: -view.stride[dim])
    runs = merged(view.shape, view.stride, dims)
    step, size = runs.pop() if runs[-1].stride <= axis.stride else (axis.stride, 1)
    inner = axis.stride // step
    if axis.stride % step or size % inner or reach >= step or len(runs) > 1:
        return None
    together = size // inner
    if not (runs or start or together % axis.count):
        return Cut(Run((*dims,), together // axis.count, axis.count, inner), None)
    gap, groups = runs[0] if runs else (together * axis.stride, 1)
    selection = Selection(start, groups, gap // axis.stride, together)
    is_inside = together <= selection.period and selection.index(groups * together - 1) < axis.count
    is_cut = is_inside and not gap % axis.stride
    return Cut(Run((*dims,), 1, groups * together, inner), selection) if is_cut else None


def axis_of(view: Spec, run: Run) -> Axis:
    """Of the view's storage, if the view has all of it."""
    return Axis(view.stride[run.dims[-1]] * run.inner, run.count)


def enclosing(view: Spec, run: Run, elements: int) -> Axis:
    """As `axis_of`, for a view that may have only a selection. Its storage has so many elements."""
    stride, first = axis_of(view, run).stride, view.stride[run.dims[0]]
    steps = zip(view.shape, view.stride, strict=True)
    period = min((step for size, step in steps if size > 1 and step > first), default=elements)
    is_even = run.outer == 1 and stride and not period % stride
    return Axis(stride, period // stride if is_even else run.count)


def in_a_tile(
    view: Spec, axis: Axis, run: Run, held: int, length: int
) -> tuple[list[int], list[int], int]:
    """The shape, strides and offset of `length` indices of the view, where `held` are stored."""
    period, shape = axis.stride * axis.count, run.shape(view.shape, length)
    stride = [step if step % period else step // axis.count * held for step in view.stride]
    for dim in run.dims:
        stride[dim] = axis.stride // run.inner * (1 if dim == run.dims[-1] else shape[run.dims[-1]])
    return shape, stride, view.offset // period * held * axis.stride + view.offset % axis.stride


def rows_of(spec: Spec) -> Axis:
    """All but the last dimension."""
    return Axis(spec.shape[-1], math.prod(spec.shape[:-1]))
