"""Finds the split into chunks whose slowest chunk is fastest.

A dynamic programme splits the layers by a lower bound on each chunk's time. The chunks that it
picks are then planned for real, which raises their bounds and those of the chunks that contain
them, until it picks only planned ones. So few chunks are planned, and the split is optimal if
adding a layer never lowers a chunk's recomputation.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from autoremat.values import budgets
from autoremat.values.layout import PipelineLayout, check_count
from autoremat.values.text import format_bytes

if TYPE_CHECKING:
    from autoremat.distributed.pipelines.chunk_costs import ChunkCosts


def balance(
    costs: ChunkCosts, even: PipelineLayout, memory_budget: object, micro_batches: int | None
) -> tuple[int, ...]:
    """The best boundaries for as many chunks as `even` has."""
    budget = _bytes(memory_budget)
    counts = in_flight(even.pp, even.vpp, 4 * even.pp if micro_batches is None else micro_batches)
    elapsed = [0.0, *itertools.accumulate(map(costs.seconds, range(even.layers)))]
    planned: dict[tuple[str, int], float] = {}

    @functools.cache
    def least_added(kinds: str, count: int) -> float:
        if (kinds, count) in planned:
            return planned[kinds, count]
        within = (t for (inner, n), t in planned.items() if n <= count and inner in kinds)
        return max(within, default=0.0)

    def bound(index: int, chunk: range) -> float:
        plain = elapsed[chunk.stop] - elapsed[chunk.start]
        return plain + least_added(costs.kinds(chunk), counts[index])

    while edges := minimax(even.layers, len(counts), bound):
        picked = {(costs.kinds(c), n): c for c, n in zip(_chunks(edges), counts, strict=True)}
        if budget is None or picked.keys() <= planned.keys():
            return edges
        for (kinds, count), chunk in picked.items():
            if (kinds, count) not in planned:
                planned[kinds, count] = costs.added_seconds(chunk, budget // even.vpp, count)
        least_added.cache_clear()
    assert budget is not None
    pairs = zip(_chunks(even.boundaries), counts, strict=True)
    need, index = max((costs.least_budget(*pair) * even.vpp, c) for c, pair in enumerate(pairs))
    if need <= budget:
        return even.boundaries
    raise budgets.BudgetError(
        f"No split of {even.layers} layers into {len(counts)} chunks fits in "
        f"{format_bytes(budget)} a rank. The uniform split fits in "
        f"{format_bytes(need)}, set by chunk {index} with {counts[index]} micro-batches "
        "in flight. Raise the budget or pp, or use smaller micro-batches.",
        need,
    )


def minimax(layers: int, count: int, cost: Callable[[int, range], float]) -> tuple[int, ...]:
    """The boundaries with the least largest cost, or () if all splits cost infinity.

    Among equals it leans to the least sum of squares, which evens out the other chunks.
    """
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0.0, 0.0, (0,))}
    for index in range(count):
        last = layers - (count - 1 - index)
        stops = range(layers if index == count - 1 else index + 1, last + 1)
        best = {
            stop: min(
                (max(worst, time), squares + time * time, (*edges, stop))
                for start, (worst, squares, edges) in best.items()
                if start < stop
                for time in [cost(index, range(start, stop))]
            )
            for stop in stops
        }
    worst, _, edges = best[layers]
    return edges if worst < math.inf else ()


def in_flight(pp: int, vpp: int, micro_batches: int) -> list[int]:
    """The most forward passes that each chunk has alive under 1F1B, interleaved if `vpp` > 1."""
    check_count("micro_batches", micro_batches)
    turn = micro_batches // max(1, micro_batches // pp)
    passes = micro_batches * vpp
    most = [0] * (pp * vpp)
    for rank in range(pp):
        later = pp - 1 - rank
        warm_up = later if vpp == 1 else (vpp - 1) * turn + 2 * later
        alive = [0] * vpp
        for number in range(passes):
            position = number // turn % vpp
            alive[position] += 1
            most[rank + position * pp] = max(most[rank + position * pp], alive[position])
            if number >= warm_up:
                alive[vpp - 1 - (number - warm_up) // turn % vpp] -= 1
    return most


def _chunks(edges: tuple[int, ...]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _bytes(memory_budget: object) -> int | None:
    if memory_budget is None:
        return None
    limit = budgets.parse(memory_budget)
    if limit.kind != "bytes":
        raise ValueError(
            f'A balanced split takes each rank\'s budget in bytes, such as "6GiB", or None, '
            f"not {memory_budget!r}."
        )
    return int(limit.amount)
