"""The search for a problem that has a link.

The integer program proposes which storages to offload, and so do evenly spaced checkpoints, which
hold up better near the least peak. Each proposal is a problem without a link, which the greedy
solves, and the simulator then prices its stalls. The best one gets the whole search.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from autoremat.planner.problem import Problem, Runs, Schedule, runs_of
from autoremat.planner.search import greedy, order, timed_slots
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.ilp import PointProgram
from autoremat.planner.search.orders import Orders, Race
from autoremat.planner.search.parking import Parked
from autoremat.planner.search.search import Search
from autoremat.planner.search.timeline import Tables
from autoremat.planner.simulator import ScheduleError, simulate

_DEPTH, _LARGEST, _NODES = 54, 30_000, 30
_PROOF = 0.5
"""The share of the time limit that a bound may take, even once the search has used it all."""
_TRIFLE = 1 / 4096
"""A storage below this share of the largest one is not worth a copy."""
_NOTABLE = 0.05
"""Stalls above this share of the added time are worth making room against."""
_CLOSE = 1.3
"""A plan without offload that is at most this much slower may still win once it is refined."""


@dataclass(frozen=True)
class _Attempt:
    parked: Parked
    first_runs: Runs
    search: Search
    cost: float


class Offloading:
    def __init__(self, problem: Problem, clock: Clock, gap: float, reorder: bool) -> None:
        assert problem.link is not None
        self._problem, self._link, self._tables = problem, problem.link, Tables(problem)
        self._clock, self._gap, self._reorder = clock, gap, reorder
        self.best: Schedule = ()
        self.cost, self.bound = math.inf, 0.0
        self._proved_order: Runs = ()
        self._attempts: list[_Attempt] = []
        self._lowest: list[tuple[Parked, Runs]] = []
        largest = max((self._tables.size[s] for s in self._link.storages), default=0)
        self._worthwhile = {s for s in self._link.storages if self._size([s]) > _TRIFLE * largest}

    def peak(self, schedule: Schedule) -> int:
        return simulate(self._problem, schedule).peak

    def begin(self, budget: int, known: Sequence[Schedule]) -> bool:
        """Whether the quick steps find a schedule."""
        for schedule in known:
            self._offer(schedule, budget)
        for parked, runs in self._lowest:
            self._attempt(parked, budget, 0, [runs])
        if budget >= Parked.floor(self._problem):
            tried = {attempt.parked.storages for attempt in self._attempts}
            for storages in self._proposals(budget):
                if storages not in tried:
                    tried.add(storages)
                    self._attempt(Parked(self._problem, storages), budget)
                if not self.cost or self._clock.expired():
                    break
        return bool(self.best)

    def lowest(self, enough: int) -> Schedule:
        """It looks at no measured time, so that a minimum which is reported works again."""
        best: tuple[int, Schedule] | None = None
        for storages in dict.fromkeys((self._leanest(), frozenset[int]())):
            if best is not None and self._clock.expired():
                break
            parked = Parked(self._problem, storages)
            if best is None or best[0] > max(enough, Tables(parked.problem).floors.max()):
                orders = Orders(parked.problem, self._reorder)
                peak, runs = orders.lowest(self._clock.share(0.4), enough)
                with contextlib.suppress(*[ScheduleError] * bool(storages)):
                    schedule = parked.schedule(runs, peak)
                    if best is None or self.peak(schedule) < best[0]:
                        best, self._lowest = (self.peak(schedule), schedule), [(parked, runs)]
        assert best is not None
        return best[1]

    def refine(self, budget: int) -> None:
        if self._gap == math.inf or not self.cost:
            return
        self._prove(budget)
        self._against_stalls(budget)
        self._prove(budget)
        ranked = sorted(self._attempts, key=lambda attempt: attempt.cost)
        plain = (a for a in ranked[1:] if not a.parked.storages and a.cost < _CLOSE * self.cost)
        for attempt in (*ranked[:1], *plain):
            if self.cost > self.bound * (1 + self._gap):
                attempt.search.refine()
                self._take(attempt.parked, attempt.first_runs, attempt.search, budget)
        if self.cost > self.bound * (1 + self._gap):
            self.run_exact(budget)
        self._prove(budget)

    def run_exact(self, budget: int) -> bool:
        if len(self._problem.ops) <= timed_slots.MOST_OPS:
            self._offer(timed_slots.best(self._tables, budget, self._clock), budget)
        return bool(self.best)

    def _proposals(self, budget: int) -> Iterator[frozenset[int]]:
        tables, unplanned = self._tables, self._tables.unplanned
        worst = int(unplanned.argmax())
        if unplanned[worst] <= budget and not tables.dropped:
            yield frozenset()
        yield self._leanest()
        yield self._rounded(PointProgram(tables, budget, {worst}, integral=False))
        if self._gap < math.inf:
            points = {worst, *(point for point in tables.heavy if unplanned[point] > budget)}
            program = PointProgram(tables, budget, points, integral=False, depth=_DEPTH)
            if program.size <= _LARGEST:
                yield self._rounded(program)
        yield frozenset()

    def _rounded(self, program: PointProgram) -> frozenset[int]:
        """In the order of their making, so that the link's load stays as it was proposed."""
        proposal = program.solve(self._clock.share(0.25), 0.0, _NODES)
        shares = proposal.offloaded if proposal else {}
        chosen, owed, room = set(), 0.0, self._link.capacity
        for storage in sorted(shares, key=self._tables.producer.__getitem__):
            size = self._size([storage])
            owed += shares[storage] * size
            if shares[storage] > 1e-3 and owed >= 0.6 * size and size <= room:
                chosen.add(storage)
                owed, room = owed - size, room - size
        return frozenset(chosen)

    def _leanest(self) -> frozenset[int]:
        """All that the backward pass reads, or else as many checkpoints as the pool holds."""
        tables, turn = self._tables, self._problem.boundary
        if not tables.dropped.isdisjoint(self._link.storages):  # They have been sent already.
            return frozenset(self._link.storages)
        saved = frozenset(s for s in self._worthwhile if max(tables.readers[s], default=0) > turn)
        if self._size(saved) <= self._link.capacity:
            return saved
        fixed = {storage for storage in saved if not tables.evictable[storage]}

        def checkpoints(count: int) -> list[int]:
            return sorted(self._worthwhile & (greedy.checkpoints(tables, count) | fixed))

        counts = range(1, turn + 1)
        most = bisect.bisect(counts, self._link.capacity, key=lambda n: self._size(checkpoints(n)))
        chosen = checkpoints(max(most, 1))
        while self._size(chosen) > self._link.capacity:
            chosen.pop()
        return frozenset(chosen)

    def _attempt(
        self, parked: Parked, budget: int, less: int = 0, known: Sequence[Runs] = ()
    ) -> None:
        race = Race(Orders(parked.problem, self._reorder), budget - less, self._clock, self._gap)
        race.begin([*known])
        first_runs, search = race.leader
        cost = self._take(parked, first_runs, search, budget)
        if cost < math.inf:
            self._attempts.append(_Attempt(parked, first_runs, search, cost))

    def _take(self, parked: Parked, first_runs: Runs, search: Search, budget: int) -> float:
        if search.best is None:
            return math.inf
        runs = tuple(first_runs[op] for op in search.best.schedule)
        return self._offer(parked.schedule(runs, budget), budget)

    def _offer(self, schedule: Schedule, budget: int) -> float:
        try:
            run = simulate(self._problem, schedule)
        except ScheduleError:
            return math.inf
        if run.peak <= budget and run.added_cost < self.cost:
            self.best, self.cost = schedule, run.added_cost
        return run.added_cost if run.peak <= budget else math.inf

    def _against_stalls(self, budget: int) -> None:
        """A plan that fills the budget has no room for the copies that are under way."""
        offloading = [attempt for attempt in self._attempts if attempt.parked.storages]
        stalls = sum(run.stall for run in simulate(self._problem, self.best).runs)
        best = min(offloading, key=lambda attempt: attempt.cost, default=None)
        if best is None or (best.cost <= self.cost and stalls <= _NOTABLE * self.cost):
            return
        largest = max(self._tables.size[storage] for storage in best.parked.storages)
        self._attempt(best.parked, budget, largest)
        for share in (0.8, 0.5):
            link = dataclasses.replace(self._link, speed=share * self._link.speed)
            tables = Tables(dataclasses.replace(self._problem, link=link))
            points = {int(tables.unplanned.argmax())}
            program = PointProgram(tables, budget - largest, points, integral=False)
            self._attempt(Parked(self._problem, self._rounded(program)), budget)

    def _prove(self, budget: int) -> None:
        """For the best schedule's order of first runs."""
        first_runs = tuple(dict.fromkeys(runs_of(self.best)))
        if first_runs != self._proved_order:
            tables = Tables(order.reordered(self._problem, first_runs))
            points, is_small = {int(tables.unplanned.argmax())}, len(first_runs) < 200
            program = PointProgram(tables, budget, points, integral=is_small)
            proposal = program.solve(self._clock.at_least(_PROOF), self._gap / 4, _NODES)
            self.bound, self._proved_order = proposal.bound if proposal else 0.0, first_runs

    def _size(self, storages: Collection[int]) -> int:
        return sum(self._tables.size[storage] for storage in storages)
