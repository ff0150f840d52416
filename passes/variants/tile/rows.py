"""Tensors as matrices of rows, and what a view takes of such a matrix.

A view is judged by its layout alone, so no view operator needs a rule, and none can be misread.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from autoremat.ir.spec import Spec


class Selection(NamedTuple):
    """Some rows, in their order: `groups` runs of `count` rows, one every `period` from `start`."""

    start: int
    groups: int
    period: int
    count: int  # type: ignore[assignment]

    def before(self, row: int) -> int:
        """How many of the selected rows come before `row`."""
        group, within = divmod(max(row - self.start, 0), self.period)
        return min(group * self.count + min(within, self.count), self.groups * self.count)

    def row(self, index: int) -> int:
        return self.start + index // self.count * self.period + index % self.count


class Cut(NamedTuple):
    """What a view takes of a matrix."""

    selection: Selection | None
    """None for all the rows."""
    column: int
    columns: int
    width: int
    """More than `columns` where one column is broadcast."""


def count(shape: Sequence[int]) -> int:
    return math.prod(shape[:-1])


def contiguous(spec: Spec, shape: Sequence[int] | None = None) -> Spec:
    shape = spec.shape if shape is None else tuple(shape)
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return Spec(shape, stride, spec.dtype, spec.device)


def is_plain(spec: Spec) -> bool:
    """Whether it is not empty, and is in row-major order from the start of its storage."""
    is_lazy = spec.conj or spec.neg
    return bool(spec.numel) and not (spec.offset or is_lazy) and spec.same_layout(contiguous(spec))


def runs(shape: Sequence[int], stride: Sequence[int]) -> list[tuple[int, int]]:
    """The sizes and strides of the leading dimensions, merged wherever a view could merge them."""
    merged: list[tuple[int, int]] = []
    for size, step in zip(shape[:-1], stride[:-1], strict=True):
        if size == 1:
            continue
        outer = merged.pop()[0] if merged and merged[-1][1] == size * step else 1
        merged.append((outer * size, step))
    return merged


@functools.lru_cache(4096)
def cut(view: Spec, base: Spec, rows: int) -> Cut | None:
    """`view` is of the plain tensor `base`, which is read as so many `rows`. None if any row of
    the view is not part of one row of the base, or if the rows repeat or change their order."""
    width = base.numel // rows
    if view.dtype != base.dtype or view.conj or view.neg or not view.numel:
        return None
    start, column = divmod(view.offset, width)
    columns = view.shape[-1] if view.stride[-1] else 1
    if (columns > 1 and view.stride[-1] != 1) or column + columns > width:
        return None
    leading = runs(view.shape, view.stride)
    if any(not step or step % width for _, step in leading):
        return None
    together = leading.pop()[0] if leading and leading[-1][1] == width else 1
    groups, period = (leading[0][0], leading[0][1] // width) if leading else (1, together)
    selection = Selection(start, groups, period, together)
    if len(leading) > 1 or together > period or selection.row(groups * together - 1) >= rows:
        return None
    return Cut(selection if groups * together < rows else None, column, columns, view.shape[-1])
