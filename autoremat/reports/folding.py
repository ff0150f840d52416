"""Folds a model's layers into as many rows as a screen has room for."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from autoremat.reports import names
from autoremat.reports.ledger import LayerReport

_TRIFLE = 0.01
"""Lone modules below this share of both the bytes and the added time get no row of their own."""
_MOST_RUNS = 400
"""More distinct runs than this are first cut down by size alone, since merging is quadratic."""


@dataclass(frozen=True)
class Row:
    """The sums over some layers."""

    layers: tuple[LayerReport, ...]
    kept: int
    dropped: int
    overhead: float

    @classmethod
    def of(cls, *layers: LayerReport) -> Row:
        kept, dropped = sum(x.kept for x in layers), sum(x.dropped for x in layers)
        return cls(layers, kept, dropped, math.fsum(x.overhead for x in layers))

    @property
    def size(self) -> int:
        return self.kept + self.dropped

    @property
    def is_uniform(self) -> bool:
        return len({_behaviour(layer) for layer in self.layers}) == 1

    @property
    def reruns(self) -> list[tuple[str, int]]:
        """Summed over the layers, in the order of the dearest layer."""
        counts = collections.Counter[str]()
        for layer in sorted(self.layers, key=lambda layer: -layer.overhead):
            counts.update(dict(layer.reruns))
        return list(counts.items())


def fold(layers: Sequence[LayerReport], most: int) -> tuple[list[Row], Row | None]:
    """At most `most` rows in all: runs of neighbours, and a last one for what is left over.

    Neighbours that do the same always share a row. If that leaves too many, the step that hides
    the fewest bytes is repeated: join two neighbours, or move one row to the leftovers.
    """
    rows = [Row.of(*run) for _, run in itertools.groupby(layers, _behaviour)]
    small = {id(row) for row in sorted(rows, key=lambda row: -row.size)[_MOST_RUNS:]}
    whole = Row.of(*layers)
    small |= {
        id(row)
        for row in rows
        if not _family(row.layers[0])[1]
        and row.size < _TRIFLE * whole.size
        and row.overhead <= _TRIFLE * whole.overhead
    }
    rest = [layer for row in rows if id(row) in small for layer in row.layers]
    rows = [row for row in rows if id(row) not in small]
    while len(rows) + bool(rest) > most:
        joins = ((_blur(a, b), False, i) for i, (a, b) in enumerate(itertools.pairwise(rows)))
        moves = ((float(row.size), True, i) for i, row in enumerate(rows))
        _, is_move, index = min(itertools.chain(joins, moves))
        if is_move:
            rest += rows.pop(index).layers
        else:
            rows[index : index + 2] = [Row.of(*rows[index].layers, *rows[index + 1].layers)]
    return rows, Row.of(*rest) if rest else None


def _family(layer: LayerReport) -> tuple[str, bool]:
    place = names.numbered(layer.name)
    return (place[0], True) if place else (layer.name, False)


def _behaviour(layer: LayerReport) -> object:
    return _family(layer), layer.kept, layer.dropped, frozenset(layer.reruns)


def _blur(first: Row, second: Row) -> float:
    """The bytes that one row for both would put in the wrong layer."""
    if _family(first.layers[0]) != _family(second.layers[0]):
        return math.inf
    m, n = len(first.layers), len(second.layers)
    apart = abs(first.kept / m - second.kept / n) + abs(first.dropped / m - second.dropped / n)
    return apart * m * n / (m + n) / 2
