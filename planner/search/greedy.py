"""Schedules without a solver: evict at the peak until it fits, then keep what there is room for."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from autoremat.planner.search.clock import Clock
from autoremat.planner.search.evict import Evictor, Style
from autoremat.planner.search.timeline import Tables, Timeline, by_peak

_MAX_GROWTH = 8
"""A schedule may be this many times as long as the graph; nesting has no other limit."""
_LONG, _FAR = 2000, 8

PLAIN, WARY, FARSIGHTED = Style(0.0, False), Style(0.0, True), Style(0.5, True)


def start(tables: Tables) -> Timeline:
    """The schedule that recomputes only the dropped storages."""
    if not tables.dropped:
        return Timeline(tables, np.arange(len(tables.cost)))
    boundary = tables.problem.boundary
    made = {storage for makes in tables.makes[:boundary] for storage in makes}
    return from_residents(tables, {boundary: made - tables.dropped})


def fit(timeline: Timeline, budget: int, clock: Clock, style: Style) -> Timeline:
    """Evict until `budget` is met, and return the lowest schedule seen."""
    return min(itertools.chain([timeline], evictions(timeline, budget, clock, style)), key=by_peak)


def evictions(timeline: Timeline, budget: int, clock: Clock, style: Style) -> Iterator[Timeline]:
    """The schedule after each round of evictions at its peak, if that is within its windows."""
    longest = _MAX_GROWTH * len(timeline.tables.cost) + 64
    tries: Counter[tuple[int, int]] = Counter()
    stages = set(timeline.tables.heavy if style.wary else ())
    least_overflow, stalled = None, 0
    while timeline.peak > budget and stalled < style.patience and not clock.expired():
        evictor = Evictor(timeline, budget, style, stages, tries, clock)
        lowered = evictor.lower()
        if lowered is None or len(lowered.runs) > longest or lowered.cost > style.ceiling:
            return
        clock.spend(len(lowered.runs) // 2)
        stages.add(evictor.stage)
        timeline = lowered
        if timeline.is_allowed:
            yield timeline
        overflow = int(np.maximum(timeline.memory - budget, 0).sum())
        if least_overflow is None or overflow < least_overflow:
            least_overflow, stalled = overflow, 0
        else:
            stalled += 1


def relax(timeline: Timeline, budget: int) -> Timeline:
    """Undo the recomputations, dearest per byte first, whose results there is room to keep."""
    while undone := _undoable(timeline, budget):
        relaxed = Timeline(timeline.tables, np.delete(timeline.runs, undone)).pruned()
        if not relaxed.fits(budget):
            break
        timeline = relaxed
    return timeline


def _undoable(timeline: Timeline, budget: int) -> list[int]:
    tables = timeline.tables
    remade = np.flatnonzero(timeline.again[timeline.born] & (timeline.last > timeline.born))
    since = np.full(len(timeline.runs), len(timeline.runs))
    np.minimum.at(since, timeline.born[remade], timeline.last[remade - 1])
    sizes = np.zeros(len(timeline.runs), dtype=np.int64)
    np.add.at(sizes, timeline.born[remade], tables.sizes[timeline.storage[remade]])
    reruns, room = np.unique(timeline.born[remade]), budget - timeline.memory
    if len(reruns):
        least = np.minimum.reduceat(room, np.column_stack((since[reruns], reruns)).ravel())[::2]
        reruns = reruns[least >= sizes[reruns]]
    worth = tables.costs[timeline.runs[reruns]] / (1 + sizes[reruns])
    undone = []
    for position in reruns[np.argsort(-worth, kind="stable")].tolist():
        gap = room[since[position] : position]
        is_dropped = not tables.dropped.isdisjoint(tables.makes[timeline.runs[position]])
        is_needed = is_dropped and since[position] < timeline.boundary < position
        if not is_needed and gap.min() >= sizes[position]:
            gap -= sizes[position]
            undone.append(position)
    return undone


def is_far(timeline: Timeline, budget: int) -> bool:
    """Eviction gets nowhere on a long chain that has to lose most of its peak, since each move
    only shifts the peak. It does well from one of `checkpoints.schedules`."""
    return len(timeline.tables.cost) > _LONG and timeline.peak > _FAR * budget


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
        elif not present.issuperset(reads):
            supply(reads)
        runs.append(op)
        present.update(tables.makes[op])
    return Timeline(tables, runs).pruned()
