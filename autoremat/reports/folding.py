"""The table of a model's layers, folded into as many rows as a screen has room for."""

from __future__ import annotations

import collections
import itertools
import math
from typing import TYPE_CHECKING

from autoremat.reports import names
from autoremat.reports.listing import Table, byte_column, percent_column
from autoremat.values.layers import numbered

if TYPE_CHECKING:
    from autoremat.reports.accounts import LayerReport
    from autoremat.reports.report import PlanReport

_NEGLIGIBLE = 0.01
"""Lone modules below this share of both the bytes and the added time get no row of their own."""
_MOST_RUNS = 400
"""More distinct runs than this are first cut down by size alone, since merging is quadratic."""
_OPERATORS_WIDTH = 26


class _Row:
    """Some layers, and their sums."""

    def __init__(self, *layers: LayerReport) -> None:
        self.layers, self.overhead = layers, math.fsum(layer.overhead for layer in layers)
        self.kept, self.dropped = sum(x.kept for x in layers), sum(x.dropped for x in layers)
        self.size = self.kept + self.dropped

    def operators(self) -> str:
        """What one layer of the row runs again, or if they differ, what all of them do."""
        is_uniform = len(set(map(_behaviour, self.layers))) == 1
        counts = collections.Counter[str]()
        dearest_first = sorted(self.layers, key=lambda layer: -layer.overhead)
        for layer in self.layers[:1] if is_uniform else dearest_first:
            counts.update(dict(layer.reruns))
        shown: list[str] = []
        for op, count in counts.items():
            text = names.operator(op) + f" x{count}" * (count > 1)
            if shown and len(", ".join([*shown, text])) > _OPERATORS_WIDTH:
                shown.append(f"{sum([*counts.values()][len(shown) :])} more")
                break
            shown.append(text)
        scope = "each: " if is_uniform else "in all: "
        return (scope if shown and len(self.layers) > 1 else "") + ", ".join(shown)


def layer_table(report: PlanReport, most: int = 8) -> Table:
    rows, rest = _fold(report.layers, most)
    labels = [names.folded(layer.name for layer in row.layers) for row in rows]
    if rest:
        labels.append(f"{len(rest):,} other modules" if rest[1:] else names.shown(rest[0].name))
        rows.append(_Row(*rest))
    shares = [row.overhead for row in rows]
    stalls = report._ledger.share(report._ledger.stall_seconds)
    changed = report.overhead - stalls - sum(shares)
    for label, share in (("(changed operators)", changed), ("(waiting for copies)", stalls)):
        if abs(share) > 1e-9:
            rows, labels, shares = [*rows, _Row()], [*labels, label], [*shares, share]
    *cells, total = zip(
        [*labels, "total"],
        byte_column([row.kept for row in rows]),
        byte_column([row.dropped for row in rows]),
        percent_column(shares, report.overhead),
        [*(row.operators() for row in rows), ""],
        strict=True,
    )
    header = "layer", "kept", "recomputed", "time", "operators run again"
    return Table("<>>><", header, cells, total)


def _fold(layers: tuple[LayerReport, ...], most: int) -> tuple[list[_Row], list[LayerReport]]:
    """Rows of neighbours, and the layers that are left over for a last one. At most `most` in all.

    Neighbours that do the same always share a row. If that leaves too many, the step that hides
    the fewest bytes is repeated: join two neighbours, or move one row to the leftovers.
    """
    rows, whole = [_Row(*run) for _, run in itertools.groupby(layers, _behaviour)], _Row(*layers)
    small = set(sorted(rows, key=lambda row: -row.size)[_MOST_RUNS:])
    for row in rows:
        is_tiny = (
            row.size < _NEGLIGIBLE * whole.size and row.overhead <= _NEGLIGIBLE * whole.overhead
        )
        if is_tiny and not numbered(row.layers[0].name):
            small.add(row)
    rest = [layer for row in rows if row in small for layer in row.layers]
    rows = [row for row in rows if row not in small]
    while len(rows) + bool(rest) > most:
        joins = (
            (_bytes_misplaced(a, b), False, i) for i, (a, b) in enumerate(itertools.pairwise(rows))
        )
        moves = ((float(row.size), True, i) for i, row in enumerate(rows))
        _, is_move, index = min(itertools.chain(joins, moves))
        if is_move:
            rest += rows.pop(index).layers
        else:
            rows[index : index + 2] = [_Row(*rows[index].layers, *rows[index + 1].layers)]
    return rows, rest


def _behaviour(layer: LayerReport) -> object:
    return names.family(layer.name), layer.kept, layer.dropped, frozenset(layer.reruns)


def _bytes_misplaced(first: _Row, second: _Row) -> float:
    """The bytes that one row for both would put in the wrong layer."""
    if names.family(first.layers[0].name) != names.family(second.layers[0].name):
        return math.inf
    m, n = len(first.layers), len(second.layers)
    apart = abs(first.kept / m - second.kept / n) + abs(first.dropped / m - second.dropped / n)
    return apart * m * n / (m + n) / 2
