"""The search for a problem that has a link.

The integer program proposes which storages to offload, and so do evenly spaced checkpoints, which
hold up better near the least peak: alone, and beside the results that are dearest to make again.
Each proposal is a problem without a link, which the greedy solves, and the simulator then prices
its stalls. The best one gets the whole search.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from autoremat.planner.problem import Problem, Runs, Schedule, runs_of
from autoremat.planner.search import checkpoints, order
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.ilp import PointProgram
from autoremat.planner.search.lowest import lowest
from autoremat.planner.search.offloaded import Offloaded
from autoremat.planner.search.search import Search, Searches
from autoremat.planner.search.timeline import Tables
from autoremat.planner.simulator import ScheduleError, simulate

_DEPTH, _LARGEST = 54, 30_000
_TINY = 12
"""Up to so many operators, the search for the least peak also offloads each storage alone."""
_SEARCH = 0.85
"""The share of the time that is not kept for the bound."""
_TOO_SMALL = 1 / 4096
"""A storage below this share of the largest one is not worth a copy."""
_SMALL, _FOR_THE_SMALL = 1 / 32, 1 / 8
"""Of the largest storage, and the share of a pool that those below it may have."""
_NOTABLE = 0.05
"""Stalls above this share of the added time are worth making room against."""
_DEAR, _FOR_THE_DEAR = 5, 0.82
"""A dear result takes so many times the usual seconds for a byte. They get this share of a pool."""
_CLOSE = 1.3
"""A plan without offload that is at most this much slower may still win once it is refined."""


@dataclass(frozen=True)
class _Attempt:
    """The search for one set of offloaded storages, and its added seconds with the stalls."""

    offloaded: Offloaded
    search: Search
    cost: float


class Offloading:
    """The best schedule so far for a problem with a link, and the bound for its order."""

    def __init__(self, problem: Problem, clock: Clock, gap: float, reorder: bool) -> None:
        assert problem.link is not None
        self._problem, self._link, self._tables = problem, problem.link, Tables(problem)
        self._whole, self._clock, self._gap, self._reorder = clock, clock, gap, reorder
        self.best: Schedule = ()
        self.cost, self.bound = math.inf, 0.0
        self._proved_order: Runs = ()
        self._attempts: list[_Attempt] = []
        self._lowest: tuple[Offloaded, Runs] | None = None
        largest = max((self._tables.size[s] for s in self._link.storages), default=0)
        self._worthwhile = {
            s for s in self._link.storages if self._size([s]) > _TOO_SMALL * largest
        }

    def lowest(self, enough: int, is_brief: bool) -> tuple[int, Schedule]:
        """As `lowest.lowest`, with `_leanest` offloaded and then with nothing."""
        best: tuple[float, Schedule] = math.inf, ()
        fitting = (s for s in self._link.storages if self._size([s]) <= self._link.capacity)
        singles = [frozenset([s]) for s in fitting] if len(self._problem.ops) <= _TINY else []
        for storages in dict.fromkeys((self._leanest(), frozenset[int](), *singles)):
            if best[0] <= enough:
                break
            offloaded = Offloaded(self._problem, storages)
            # The moves may not go with a schedule on the way. Those of the last are then tried.
            for stop in (enough, -1) if best[0] > Tables(offloaded.problem).floors.max() else ():
                peak, runs = lowest(offloaded.problem, stop, self._clock, self._reorder, is_brief)
                with contextlib.suppress(*[ScheduleError] * bool(storages)):
                    schedule = offloaded.schedule(runs, peak)
                    if (found := simulate(self._problem, schedule).peak) < best[0]:
                        best, self._lowest = (found, schedule), (offloaded, runs)
                if peak > stop or best[0] <= enough:
                    break
        return int(best[0]), best[1]

    def begin(self, budget: int, clock: Clock, known: Sequence[Schedule]) -> None:
        """The quick steps. One of the `known` schedules fits."""
        self._whole, self._clock = clock, clock.share(_SEARCH)
        for schedule in known:
            self._offer(schedule, budget)
        tried = set()
        if self.cost and self._gap < math.inf and (dearest := self._dearest()):
            offloaded = Offloaded(self._problem, self._leanest(dearest))
            # With so few checkpoints the greedy alone may find nothing.
            peak, runs = lowest(offloaded.problem, budget, self._clock, self._reorder, True)
            tried.add(offloaded.storages)
            if peak <= budget:
                self._attempt(offloaded, budget, known=[runs])
        if self._lowest is not None:
            tried.add(self._lowest[0].storages)
            self._attempt(self._lowest[0], budget, known=[self._lowest[1]])
        proposals = self._proposals(budget)
        while self.cost and not self._clock.expired():
            if (storages := next(proposals, None)) is None:
                break
            if storages not in tried:
                tried.add(storages)
                self._attempt(Offloaded(self._problem, storages), budget)

    def refine(self, budget: int) -> None:
        if self._gap == math.inf or not self.cost:
            return
        self._prove(budget)
        self._reduce_stalls(budget)
        self._prove(budget)
        ranked = sorted(self._attempts, key=lambda attempt: attempt.cost)
        plain = (a for a in ranked[1:] if not a.offloaded.storages and a.cost < _CLOSE * self.cost)
        for attempt in (*ranked[:1], *plain):
            if self.cost > self.bound * (1 + self._gap) and not self._clock.expired():
                attempt.search.refine(self._reorder)
                self._offer(attempt.offloaded.schedule(attempt.search.schedule, budget), budget)
        self._prove(budget)

    def _proposals(self, budget: int) -> Iterator[frozenset[int]]:
        tables, unplanned = self._tables, self._tables.unplanned
        worst = int(unplanned.argmax())
        if unplanned[worst] <= budget and not tables.dropped:
            yield frozenset()
        yield self._leanest()
        yield self._rounded(PointProgram(tables, budget, integral=False), {worst})
        if self._gap < math.inf:
            points = {worst, *(point for point in tables.heavy if unplanned[point] > budget)}
            program = PointProgram(tables, budget, integral=False, depth=_DEPTH)
            yield self._rounded(program, points, _LARGEST)
        yield frozenset()

    def _rounded(
        self, program: PointProgram, points: set[int], largest: float = math.inf
    ) -> frozenset[int]:
        """In the order of their making, so that the link's load stays as it was proposed."""
        proposal = program.solve(points, self._clock.share(0.25), largest=largest)
        shares = proposal.offloaded if proposal else {}
        chosen, owed, room = set(), 0.0, self._link.capacity
        for storage in sorted(shares, key=self._tables.producer.__getitem__):
            size = self._size([storage])
            owed += shares[storage] * size
            if shares[storage] > 1e-3 and owed >= 0.6 * size and size <= room:
                chosen.add(storage)
                owed, room = owed - size, room - size
        return frozenset(chosen)

    def _dearest(self) -> frozenset[int]:
        """The results that cost far more than others to make again, as long attention's do."""
        forward = self._problem.ops[: self._problem.boundary]
        usual = sum(op.cost for op in forward) / max(sum(self._size(op.makes) for op in forward), 1)
        dear = (op for op in forward if op.cost > _DEAR * usual * self._size(op.makes))
        chosen, room = set[int](), _FOR_THE_DEAR * self._link.capacity
        for op in sorted(dear, key=lambda op: self._size(op.makes) / op.cost):
            own = set(op.makes).intersection(self._link.storages)
            if self._size(own) <= room:
                chosen, room = chosen | own, room - self._size(own)
        return frozenset(chosen)

    def _leanest(self, besides: frozenset[int] = frozenset()) -> frozenset[int]:
        """All that the backward pass reads, or else as many checkpoints as the pool holds."""
        tables, turn = self._tables, self._problem.boundary
        if not tables.dropped.isdisjoint(self._link.storages):  # They have been sent already.
            return frozenset(self._link.storages)
        saved = frozenset(s for s in self._worthwhile if max(tables.readers[s], default=0) > turn)
        if self._size(saved) <= self._link.capacity:
            return saved
        fixed = {storage for storage in saved if not tables.evictable[storage]}
        # Eviction leaves these alone, since each would need a large one to be made again.
        largest = max(tables.size[storage] for storage in saved)
        made = {storage: self._size(tables.makes[tables.producer[storage]]) for storage in saved}
        small = {storage for storage in saved if made[storage] <= _SMALL * largest}
        fixed |= small if self._size(small) <= _FOR_THE_SMALL * self._link.capacity else set()

        def kept(count: int) -> list[int]:
            return sorted(self._worthwhile & (checkpoints.kept(tables, count) | fixed) | besides)

        counts = range(1, turn + 1)
        most = bisect.bisect(counts, self._link.capacity, key=lambda n: self._size(kept(n)))
        chosen = kept(max(most, 1))
        while self._size(chosen) > self._link.capacity:
            chosen.pop()
        return frozenset(chosen)

    def _attempt(
        self, offloaded: Offloaded, budget: int, less: int = 0, known: Sequence[Runs] = ()
    ) -> None:
        terms = budget - less, self._clock, self._gap, self._reorder
        search = Searches(offloaded.problem, *terms, known).best
        if search.schedule:
            cost = self._offer(offloaded.schedule(search.schedule, budget), budget)
            if cost < math.inf:
                self._attempts.append(_Attempt(offloaded, search, cost))

    def _offer(self, schedule: Schedule, budget: int) -> float:
        try:
            run = simulate(self._problem, schedule)
        except ScheduleError:
            return math.inf
        if run.peak <= budget and run.added_cost < self.cost:
            self.best, self.cost = schedule, run.added_cost
        return run.added_cost if run.peak <= budget else math.inf

    def _reduce_stalls(self, budget: int) -> None:
        """A plan that fills the budget has no room for the copies that are under way."""
        offloading = [attempt for attempt in self._attempts if attempt.offloaded.storages]
        stalls = sum(run.stall for run in simulate(self._problem, self.best).runs)
        best = min(offloading, key=lambda attempt: attempt.cost, default=None)
        if best is None or self._clock.expired():
            return
        if best.cost <= self.cost and stalls <= _NOTABLE * self.cost:
            return
        largest = max(self._tables.size[storage] for storage in best.offloaded.storages)
        self._attempt(best.offloaded, budget, largest)
        for share in (0.8, 0.5):
            link = dataclasses.replace(self._link, speed=share * self._link.speed)
            tables = Tables(self._problem.alike(link=link))
            points = {int(tables.unplanned.argmax())}
            program = PointProgram(tables, budget - largest, integral=False)
            self._attempt(Offloaded(self._problem, self._rounded(program, points)), budget)

    def _prove(self, budget: int) -> None:
        """For the best schedule's order of first runs."""
        first_runs = order.of(runs_of(self.best))
        if first_runs != self._proved_order:
            tables = Tables(self._problem, first_runs)
            points, is_small = {int(tables.unplanned.argmax())}, len(first_runs) < 200
            program = PointProgram(tables, budget, integral=is_small)
            proposal = program.solve(points, self._whole, self._gap / 4)
            self.bound, self._proved_order = proposal.bound if proposal else 0.0, first_runs

    def _size(self, storages: Collection[int]) -> int:
        return sum(self._tables.size[storage] for storage in storages)
