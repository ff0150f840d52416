"""Schedules without a solver: evict at the peak until it fits, then keep what there is room for."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autoremat.planner.search.clock import Clock
from autoremat.planner.search.evict import Evictor
from autoremat.planner.search.timeline import Tables, Timeline
from autoremat.planner.simulator import ScheduleError, simulate

_MAX_GROWTH = 8
"""A schedule may be this many times as long as the graph; nesting has no other limit."""
_LONG, _FAR = 2000, 8


def start(tables: Tables) -> Timeline:
    """The schedule that recomputes only the dropped storages."""
    if not tables.dropped:
        return Timeline(tables, np.arange(len(tables.cost)))
    boundary = tables.problem.boundary
    made = {storage for makes in tables.makes[:boundary] for storage in makes}
    return from_residents(tables, {boundary: made - tables.dropped})


@dataclass(frozen=True)
class Style:
    """No one way to weigh evictions is best on every graph, so the search tries a few."""

    reach: float
    """From 0 to 1: how much to favour evictions that also relieve other peaks."""
    wary: bool
    """Whether to expect a peak in every layer. If so, reruns that two layers need count twice."""
    costs: Sequence[float] | None = None
    """Seconds by operator to go by, in place of the true ones."""
    patience: int = 60
    """Rounds of eviction without less overflow, after which the budget counts as out of reach."""
    ceiling: float = math.inf
    """Added seconds at which to give up."""


PLAIN, WARY, FARSIGHTED = Style(0.0, False), Style(0.0, True), Style(0.5, True)


def fit(
    timeline: Timeline, budget: int, clock: Clock, style: Style, spared: Collection[int] = ()
) -> Timeline:
    """Evict until `budget` is met, sparing some storages, and return the lowest schedule seen."""
    longest = _MAX_GROWTH * len(timeline.tables.cost) + 64
    lowest, costs = timeline, style.costs or timeline.tables.cost
    tries: Counter[tuple[int, int]] = Counter()
    stages = set(timeline.tables.heavy if style.wary else ())
    least_overflow, stalled = None, 0
    while timeline.peak > budget and stalled < style.patience and not clock.expired():
        peak = int(timeline.memory.argmax())
        barriers = np.flatnonzero(~timeline.again)[sorted(stages)].tolist()
        evictor = Evictor(timeline, peak, barriers, budget, style.reach, costs, tries, spared)
        lowered = evictor.lower()
        if lowered is None or len(lowered.runs) > longest or lowered.cost > style.ceiling:
            break
        stages.add(int(timeline.stage[peak]))
        timeline = lowered
        lowest = timeline if timeline.fits(lowest.peak - 1) else lowest
        overflow = int(np.maximum(timeline.memory - budget, 0).sum())
        if least_overflow is None or overflow < least_overflow:
            least_overflow, stalled = overflow, 0
        else:
            stalled += 1
    return lowest


def relax(timeline: Timeline, budget: int) -> Timeline:
    """Undo the recomputations, dearest per byte first, whose results there is room to keep."""
    while True:
        undone = _undoable(timeline, budget)
        if not undone:
            return timeline
        relaxed = Timeline(timeline.tables, np.delete(timeline.runs, undone)).pruned()
        if not relaxed.fits(budget):
            return timeline
        timeline = relaxed


def _undoable(timeline: Timeline, budget: int) -> list[int]:
    tables = timeline.tables
    remade = np.flatnonzero(timeline.again[timeline.born] & (timeline.last > timeline.born))
    gaps: dict[int, list[tuple[int, int]]] = {}
    for born, since, size in zip(
        timeline.born[remade].tolist(),
        timeline.last[remade - 1].tolist(),
        tables.sizes[timeline.storage[remade]].tolist(),
        strict=True,
    ):
        gaps.setdefault(born, []).append((since, size))
    runs = timeline.runs.tolist()

    def worth(position: int) -> float:
        return tables.cost[runs[position]] / (1 + sum(size for _, size in gaps[position]))

    room = budget - timeline.memory
    undone = []
    for position in sorted(gaps, key=lambda position: (-worth(position), position)):
        since = min(start for start, _ in gaps[position])
        total = sum(size for _, size in gaps[position])
        if room[since:position].min() < total:
            continue
        dropped = not tables.dropped.isdisjoint(tables.makes[runs[position]])
        if dropped and since < timeline.boundary < position:
            continue
        room[since:position] -= total
        undone.append(position)
    return undone


def is_far(timeline: Timeline, budget: int) -> bool:
    """Eviction gets nowhere on a long chain that has to lose most of its peak, since each move
    only shifts the peak. It does well from `leanest_blocks`."""
    return len(timeline.tables.cost) > _LONG and timeline.peak > _FAR * budget


def leanest_blocks(tables: Tables) -> Timeline:
    """The lowest of the schedules that keep no checkpoint, or 1, 2, 4 and so on."""
    best, doublings = start(tables), tables.problem.boundary.bit_length() // 2 + 2
    found = (checkpointed(tables, (1 << n) // 2) for n in range(doublings + 1))
    for timeline in sorted(found, key=lambda timeline: timeline.peak):
        with contextlib.suppress(ScheduleError):
            simulate(tables.problem, timeline.schedule)
            return timeline if timeline.peak < best.peak else best
    return best


def checkpointed(tables: Tables, count: int) -> Timeline:
    """The schedule that keeps only `checkpoints`, and what it has to."""
    boundary = tables.problem.boundary
    fixed = {s for makes in tables.makes[:boundary] for s in makes if not tables.evictable[s]}
    return from_residents(tables, {boundary: (checkpoints(tables, count) - tables.dropped) | fixed})


def checkpoints(tables: Tables, count: int) -> set[int]:
    """The storages that cross `count` cuts through the forward pass.

    The cuts lie about equally many bytes apart, each where the least crosses it.
    """
    boundary = tables.problem.boundary
    made = [storage for makes in tables.makes[:boundary] for storage in makes]
    spans = {
        s: (tables.producer[s], max((r for r in tables.readers[s] if r < boundary), default=0))
        for s in made
    }
    crossing, saved = np.zeros((2, boundary + 1), dtype=np.int64)
    for storage, (born, last) in spans.items():
        crossing[born:last] += tables.size[storage]
        is_saved = any(reader >= boundary for reader in tables.readers[storage])
        saved[born:] += tables.size[storage] * is_saved
    ends = np.searchsorted(saved, saved[-1] * (np.arange(count) + 1) / (count + 1)).tolist()
    reach = boundary // (2 * count + 2) + 1
    nearby = (range(max(end - reach, 0), min(end + reach, boundary)) for end in ends)
    cuts = {
        min(near, key=lambda cut: (crossing[cut], abs(cut - end)), default=0)
        for near, end in zip(nearby, ends, strict=True)
    }
    passed = np.cumsum(np.bincount([*cuts], minlength=boundary + 1)).tolist()
    passed.insert(0, 0)
    return {s for s, (born, last) in spans.items() if born < last and passed[last] > passed[born]}


def from_residents(tables: Tables, residents: Mapping[int, Collection[int]]) -> Timeline:
    """The schedule that has only `residents[p]` in memory when operator p first runs.

    Whatever else is needed afterwards is recomputed just before its use.
    """
    present: set[int] = set()
    runs: list[int] = []

    def supply(storages: Collection[int]) -> None:
        ops: set[int] = set()
        todo = [storage for storage in storages if storage not in present]
        while todo:
            storage = todo.pop()
            op = tables.producer[storage]
            if tables.evictable[storage] and op not in ops:
                ops.add(op)
                todo.extend(source for source in tables.reads[op] if source not in present)
        for op in sorted(ops):
            runs.append(op)
            present.update(tables.makes[op])

    for op, reads in enumerate(tables.reads):
        if op in residents:
            supply([*reads, *residents[op]])
            present = {*reads, *residents[op]}
        else:
            supply(reads)
        runs.append(op)
        present.update(tables.makes[op])
    return Timeline(tables, runs).pruned()
