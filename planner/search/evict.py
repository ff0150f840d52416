"""Lowers one peak of a schedule by evicting the storages that cost least per byte freed.

An evicted storage is made again just before its next use. Inputs that are gone by then are
either held from their last use, which gives bytes back, or recomputed as well. Evicting what was
itself recomputed nests the recomputation. The choice is myopic: it knows of other peaks only as
barriers, across which neither a longer lifetime nor a shared rerun comes free.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from autoremat.planner.search.clock import Clock
from autoremat.planner.search.timeline import Timeline

_MOST_TRIES = 3
"""Evictions of one storage at one stage. Two evictions can undo each other without end."""
_BYTE_COST = 1e-18
"""Keeps the ratios of operators that cost nothing in order of size."""


@dataclass(frozen=True)
class Style:
    """No one way to weigh evictions is best on every graph, so the search tries a few."""

    reach: float
    """From 0 to 1: how much to favour evictions that also relieve other peaks."""
    wary: bool
    """Whether to expect a peak in every layer. If so, reruns that two layers need count twice."""
    costs: Sequence[float] | None = None
    """Seconds by operator to go by, in place of the true ones."""
    spared: Collection[int] = ()
    """Storages that are not to be evicted."""
    patience: int = 60
    """Rounds of eviction without less overflow, after which the budget counts as out of reach."""
    ceiling: float = math.inf
    """Added seconds at which to give up."""


@dataclass(frozen=True)
class _Eviction:
    """One way to evict a storage, and its seconds per byte freed."""

    ratio: float
    freed: int
    before: int
    """The position that the new runs go in front of."""
    runs: dict[int, int | None]
    """Each operator to run, with the time of a later rerun that it replaces."""


class Evictor:
    """Edits one timeline at one peak.

    Events are integers that sort in time. The run at position p has time `(p + 1) * span - 1`,
    and operator o inserted in front of it has `p * span + o`, so inserted runs fall in graph
    order. An event is twice its time, plus one if it makes the storage.
    """

    def __init__(
        self,
        timeline: Timeline,
        budget: int,
        style: Style,
        stages: Collection[int],
        tries: Counter[tuple[int, int]],
        clock: Clock,
    ) -> None:
        """The first runs of `stages` are barriers. `tries` counts evictions over all rounds."""
        self._timeline, self._tables = timeline, timeline.tables
        self._style, self._costs = style, style.costs or timeline.tables.cost
        self._tries, self._clock, self._has_expired = tries, clock, False
        self._span = len(self._tables.cost) + 1
        self._peak = peak = int(timeline.memory.argmax())
        self.stage, self._excess = int(timeline.stage[peak]), timeline.peak - budget
        barriers = timeline.first[[*stages]].tolist()
        barriers += [timeline.boundary] if self._tables.dropped else []
        self._barriers = sorted({peak, *(p for p in barriers if p > peak), len(timeline.runs)})
        self._over = np.cumsum(np.maximum(timeline.memory - budget, 0))
        self._all_events = ((timeline.position + 1) * self._span - 1) * 2 + timeline.made
        self._events: dict[int, list[int]] = {}
        self._added: dict[int, int] = {}
        self._removed: list[int] = []

    def lower(self) -> Timeline | None:
        """The schedule after evicting enough, or all there is; None if there is nothing."""
        timeline, tables = self._timeline, self._tables
        crossing = (timeline.born < self._peak) & (timeline.last > self._peak)
        heap: list[tuple[float, int, int]] = []
        for storage in timeline.storage[crossing].tolist():
            self._offer(heap, storage)
        while heap and self._excess > 0:
            ratio, _, storage = heapq.heappop(heap)
            eviction = self._best_eviction(storage)
            if eviction is None:
                continue
            if eviction.ratio > ratio and heap and eviction.ratio > heap[0][0]:
                heapq.heappush(heap, (eviction.ratio, -eviction.before, storage))
                continue
            self._apply(eviction)
            self._tries[self.stage, storage] += 1
            # What is now rerun or held makes its other readers cheaper to evict.
            near = {s for op in eviction.runs for s in (*tables.reads[op], *tables.makes[op])}
            readers = {op for s in near for op in tables.readers[s][:8]}
            for other in sorted(near.union(*(tables.makes[op] for op in readers))):
                if self._excess <= 0:
                    break
                self._offer(heap, other)
        return self._edited() if self._added else None

    def _offer(self, heap: list[tuple[float, int, int]], storage: int) -> None:
        if eviction := self._best_eviction(storage):
            heapq.heappush(heap, (eviction.ratio, -eviction.before, storage))

    def _events_of(self, storage: int) -> list[int]:
        events = self._events.get(storage)
        if events is None:
            start, stop = self._timeline.touch_bounds[storage : storage + 2]
            events = self._events[storage] = self._all_events[start:stop].tolist()
        return events

    def _event_at(self, position: int) -> int:
        return ((position + 1) * self._span - 1) * 2

    def _idle(self, storage: int) -> tuple[int, int] | None:
        """The positions of the last and next use, if it is resident but unused at the peak."""
        events = self._events_of(storage)
        now = self._event_at(self._peak)
        index = bisect_left(events, now)
        if index == len(events) or events[index] & 1 or events[index] == now:
            return None
        return events[index - 1] // (2 * self._span), events[index] // (2 * self._span)

    def _best_eviction(self, storage: int) -> _Eviction | None:
        tables = self._tables
        may_go = tables.evictable[storage] and storage not in self._style.spared
        idle = self._idle(storage) if may_go else None
        if idle is None or self._has_expired or self._tries[self.stage, storage] >= _MOST_TRIES:
            return None
        since, before = idle
        if not self._may_rerun(tables.producer[storage], before):
            return None
        gain = 0
        for sibling in tables.makes[tables.producer[storage]]:
            unused = self._idle(sibling)
            if unused is not None and unused[1] >= before:
                gain += tables.size[sibling]
        if not gain:
            return None
        relief = (self._over[before - 1] - self._over[max(since - 1, 0)] + 1) / self._over[-1]
        return self._cheapest_cut(storage, before, gain, float(relief) ** self._style.reach)

    def _cheapest_cut(
        self, storage: int, before: int, gain: int, weight: float
    ) -> _Eviction | None:
        """Walk up from `storage`, largest missing input first, and stop where it pays best."""
        tables = self._tables
        index = bisect_left(self._barriers, before)
        opened = self._event_at(self._barriers[index - 1])
        closed = self._event_at(self._barriers[index])
        gap_end = self._event_at(before)
        runs: dict[int, int | None] = {}
        missing: list[tuple[int, int]] = []
        seen = {storage}
        todo: list[tuple[int, int | None]] = [(tables.producer[storage], None)]
        cost, holding = _BYTE_COST, 0
        best = (math.inf, 0, 0)
        while True:
            while todo:
                op, replaces = todo.pop()
                if op in runs:
                    continue
                runs[op] = replaces
                cost += self._costs[op] if replaces is None else 0.0
                for source in tables.reads[op]:
                    if source in seen:
                        continue
                    seen.add(source)
                    events = self._events_of(source)
                    index = bisect_left(events, opened)
                    event = events[index] if index < len(events) else None
                    if event == opened and index + 1 == bisect_right(events, gap_end):
                        event = None if self._overwritten(source, opened) else event
                    if event is not None and (event < gap_end or not event & 1):
                        continue
                    is_open = self._may_rerun(tables.producer[source], before)
                    if event is not None and event < closed and is_open:
                        todo.append((tables.producer[source], event // 2))
                        continue
                    if source in tables.dropped and self._spans_boundary(events[index - 1], before):
                        todo.append((tables.producer[source], None))
                        continue
                    holding += tables.size[source]
                    if tables.evictable[source] and is_open:
                        heapq.heappush(missing, (-tables.size[source], -source))
            if gain > holding and cost / min(gain - holding, self._excess) < best[0]:
                best = (cost / min(gain - holding, self._excess), gain - holding, len(runs))
            if not missing or cost / min(gain, self._excess) >= best[0]:
                break
            size, source = heapq.heappop(missing)
            holding += size
            todo.append((tables.producer[-source], None))
        self._has_expired = self._clock.spend(len(seen) + 4)
        ratio, freed, count = best
        if not count:
            return None
        return _Eviction(ratio / weight, freed, before, dict(list(runs.items())[:count]))

    def _may_rerun(self, op: int, before: int) -> bool:
        tables = self._tables
        if not tables.problem.windows:
            return True
        return bool(tables.is_open[tables.window[op], self._timeline.stage[before - 1]])

    def _spans_boundary(self, event: int, position: int) -> bool:
        boundary = self._timeline.boundary
        return event < self._event_at(boundary) and position > boundary

    def _overwritten(self, storage: int, event: int) -> bool:
        """Whether holding `storage` past the run at `event` would stop that run reusing it."""
        return storage in self._tables.reuses[self._timeline.runs[event // (2 * self._span)]]

    def _apply(self, eviction: _Eviction) -> None:
        self._excess -= eviction.freed
        for op, replaces in eviction.runs.items():
            time = eviction.before * self._span + op
            touches = [(s, 0) for s in self._tables.reads[op]]
            touches += [(s, 1) for s in self._tables.makes[op]]
            if replaces is not None:
                for storage, made in touches:
                    self._events_of(storage).remove(replaces * 2 + made)
                if self._added.pop(replaces, None) is None:
                    self._removed.append(replaces // self._span)
            if time not in self._added:
                self._added[time] = op
                for storage, made in touches:
                    insort(self._events_of(storage), time * 2 + made)

    def _edited(self) -> Timeline:
        times = sorted(self._added)
        runs = self._timeline.runs.copy()
        runs[self._removed] = -1
        runs = np.insert(runs, [t // self._span for t in times], [self._added[t] for t in times])
        return Timeline(self._tables, runs[runs >= 0]).pruned()
