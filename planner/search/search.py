"""The search within one order of first runs, from cheap steps to dear ones.

1. The greedy.
2. The program at the worst point. For most budgets it closes the gap, as a linear program or else
   as an integer one.
3. The program over many points with reruns of limited depth, adding the points where its own
   proposal overflows. The greedy repairs each proposal.
4. The full program for a better bound: over the points that step 3 found dearest, those with the
   least room, and those where its own proposals overflow, added a few at a time.
5. Local search.
6. Step 4 as an integer program, while that is small.
7. For a small graph, the exact model.

Every limit here counts work and not time, so the result does not depend on the machine.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping

import numpy as np

from autoremat.planner.search import greedy, shake, slots
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.ilp import PointProgram, Proposal
from autoremat.planner.search.timeline import Tables, Timeline, summits

_NEGLIGIBLE = 0.02
"""The gap is also closed when it is this share of `gap` times the whole step's time."""
_DEPTH = 18
"""About half a transformer block. Deeper programs were slower and gave no better schedules."""
_NODES = 30
_LARGEST_INTEGRAL = 2000
_LARGEST_REPEATED = 900
_LARGEST_LINEAR = 15_000
_LARGEST_BOUNDING = 7000
"""Limits on a program's variables, each about a second of solving."""
_GROWTHS = 4
_LARGE_GRAPH = 1500
_ROOMY = 1.5
"""A budget over the floor."""
_HOPELESS = 4
"""The later steps do not make up for a greedy that is this many times slower than a rival, or half
as many times slower than their own best."""


def bound_at(tables: Tables, budget: int, point: int, clock: Clock) -> float:
    """From the linear program at one point. Infinite if nothing fits there."""
    if tables.floors[point] > budget:
        return math.inf
    proposal = PointProgram(tables, budget, {point}, integral=False).solve(clock, 0.0, _NODES)
    return proposal.bound if proposal else 0.0


class Search:
    def __init__(self, tables: Tables, budget: int, clock: Clock, gap: float) -> None:
        self.tables, self._budget, self._clock, self._gap = tables, budget, clock, gap
        self._start = greedy.start(tables)
        self.best: Timeline | None = None
        self.bound = 0.0
        self.rival = math.inf
        """The added seconds of a schedule in another order, which this search has to beat."""
        self._prices: dict[int, float] = {}
        self._proofs: list[tuple[set[int], bool]] = []
        """The points of each program that raised the bound, and whether it was integral."""

    @property
    def cost(self) -> float:
        return np.inf if self.best is None else self.best.cost

    def run_greedy(self, clock: Clock) -> None:
        if self._budget < self.tables.floors.max():
            return
        is_far = greedy.is_far(self._start, self._budget)
        for style in () if is_far and self._gap == np.inf else (greedy.PLAIN, greedy.FARSIGHTED):
            if not self.is_roomy:
                self.offer(self._start, style, clock=clock)
        if is_far and self.best is None:
            self.offer(greedy.leanest_blocks(self.tables), clock=self._clock.at_least(0.25))

    @property
    def is_roomy(self) -> bool:
        """Whether a large graph fits so easily that another style or order is not worth a try."""
        if self.best is None or len(self.tables.cost) < _LARGE_GRAPH:
            return False
        is_nested = np.bincount(self.best.runs).max() > 2
        return not is_nested and self._budget > _ROOMY * self.tables.floors.max()

    def offer(
        self,
        timeline: Timeline,
        style: greedy.Style = greedy.WARY,
        spared: Collection[int] = (),
        clock: Clock | None = None,
    ) -> None:
        """Repair `timeline`, and keep it if it is the best so far."""
        style = dataclasses.replace(style, ceiling=_HOPELESS * min(self.rival, self.cost / 2))
        timeline = greedy.fit(timeline, self._budget, clock or self._clock, style, spared)
        if timeline.fits(self._budget):
            timeline = greedy.relax(timeline, self._budget)
            self.best = timeline if timeline.cost < self.cost else self.best

    def refine(self) -> None:
        if self._budget < self.tables.floors.max():
            return
        worst = self._worst()
        self._propose(worst, integral=False)
        points = self._iterate(self._likely_points(), _DEPTH, rounds=2)
        if not self._prices:
            self._iterate(points, _DEPTH * 3, rounds=1)
        self._propose(worst, integral=True)
        telling = self._tighten_bound(worst)
        self._grow(worst, integral=False)
        self._shake()
        self._grow(telling, integral=True)
        self.run_exact()

    def prove(self, like: Search | None = None, numbers: Mapping[int, int] | None = None) -> None:
        """Only find a bound: as `like` did, whose operators have `numbers` here."""
        proofs = [(self._worst(), False), (self._worst(), True)]
        if like is not None and numbers is not None:
            proofs[1:] = [({numbers[p] for p in at}, whole) for at, whole in like._proofs[-1:]]
        for points, integral in proofs:
            if not self._is_done():
                program = PointProgram(self.tables, self._budget, points, integral=integral)
                self._raise(program.solve(self._clock, self._gap / 4, _NODES), points, integral)
        if like is None:
            self._tighten_bound(self._worst())

    def run_exact(self) -> bool:
        """Whether the exact model was affordable and found a schedule."""
        small = len(self.tables.cost) <= slots.MOST_OPS
        if not small or self._budget < self.tables.floors.max() or self._is_done():
            return False
        exact = slots.best_in_slots(self.tables, self._budget, self._clock)
        if exact is not None:
            self.offer(exact)
        return exact is not None

    def is_near_bound(self) -> bool:
        slack = self._gap * max(self.bound, _NEGLIGIBLE * self.tables.problem.step_cost)
        return self.cost <= self.bound * (1 + 1e-5) + slack

    def _is_done(self) -> bool:
        return self.is_near_bound() or self.bound >= self.rival or self._clock.expired()

    def _worst(self) -> set[int]:
        return {int(self._start.stage[self._start.memory.argmax()])}

    def _raise(self, proposal: Proposal | None, points: set[int], integral: bool) -> bool:
        if proposal is None or proposal.bound <= self.bound:
            return False
        self.bound = proposal.bound
        self._proofs.append((points, integral))
        return True

    def _propose(
        self, points: set[int], *, integral: bool, depth: int | None = None
    ) -> Timeline | None:
        """Solve one program, and return its proposal as it was before any repair."""
        if self._is_done():
            return None
        program = PointProgram(self.tables, self._budget, points, integral=integral, depth=depth)
        if program.size > (_LARGEST_INTEGRAL if integral else _LARGEST_LINEAR) and (
            depth or integral
        ):
            return None
        proposal = program.solve(self._clock, self._gap / 4, _NODES)
        if proposal is None:
            return None
        self._raise(proposal, points, integral)
        self._prices = proposal.prices if depth and not integral else self._prices
        timeline = greedy.from_residents(self.tables, proposal.rounded(0.5))
        self._repair(timeline, proposal)
        return timeline

    def _repair(self, timeline: Timeline, proposal: Proposal) -> None:
        others = (proposal.rounded(threshold) for threshold in (0.2, 0.999))
        tried = {timeline.schedule}
        for style in (greedy.WARY, greedy.FARSIGHTED):
            if timeline.cost < self.cost and not self._is_done():
                self.offer(timeline, style)
        for residents in others:
            timeline = greedy.from_residents(self.tables, residents)
            promising = timeline.cost < 1.1 * self.cost and timeline.schedule not in tried
            if promising and not self._is_done():
                tried.add(timeline.schedule)
                self.offer(timeline)

    def _likely_points(self) -> set[int]:
        unplanned = self._start.memory[~self._start.again]
        heavy = (point for point in self.tables.heavy if unplanned[point] > self._budget)
        return {int(unplanned.argmax()), *heavy}

    def _iterate(self, points: set[int], depth: int, *, rounds: int) -> set[int]:
        for _ in range(rounds):
            proposed = self._propose(points, integral=False, depth=depth)
            if proposed is None:
                break
            memory = proposed.memory[~proposed.again]
            overflowing = {p for p in summits(memory, 2) if memory[p] > self._budget}
            if overflowing <= points:
                break
            points = points | overflowing
        return points

    def _tighten_bound(self, worst: set[int]) -> set[int]:
        """Try a few small sets of points, as more points can weaken a linear program. Returns the
        set that gave the best bound."""
        floors, unplanned = self.tables.floors, self._start.memory[~self._start.again]
        overflowing = (point for point in summits(floors, 2) if unplanned[point] > self._budget)
        tightest = sorted(set(overflowing) - worst, key=lambda point: (-floors[point], point))
        dearest = sorted(self._prices, key=lambda point: (-self._prices[point], point))
        best = worst
        for ranking, base, counts in ((dearest, set(), (1, 2, 4, 8)), (tightest, worst, (2, 4))):
            for count in counts:
                if self._is_done() or count >= 2 * len(ranking):
                    break
                points = base.union(ranking[:count])
                program = PointProgram(self.tables, self._budget, points, integral=False)
                if program.size > _LARGEST_BOUNDING and count > 1:
                    break
                if self._raise(program.solve(self._clock, 0.0, _NODES), points, integral=False):
                    best = points
        return best

    def _grow(self, points: set[int], *, integral: bool) -> None:
        """Solve the full program, add the points where its proposal overflows most, and repeat."""
        largest = _LARGEST_REPEATED if integral else _LARGEST_BOUNDING
        for turn in range(_GROWTHS):
            if self._is_done():
                return
            program = PointProgram(self.tables, self._budget, points, integral=integral)
            # Two points are always worth it: they show when everything must rerun twice.
            if program.size > largest and (integral or len(points) > 2):
                return
            proposal = program.solve(self._clock, self._gap / 4, _NODES)
            if proposal is None:
                return
            self._raise(proposal, points, integral)
            timeline = greedy.from_residents(self.tables, proposal.rounded(0.5))
            if len(points) > 1:
                self._repair(timeline, proposal)
            memory = timeline.memory[~timeline.again]
            overflowing = (p for p in summits(memory, 3) if memory[p] > self._budget)
            worst = sorted(set(overflowing) - points, key=lambda point: (-memory[point], point))
            if not worst:
                return
            points = points.union(worst[: 3 if integral else turn + 1])

    def _shake(self) -> None:
        if self.best is None:
            return
        better = shake.improvements(self.best, self._budget, self._clock)
        while not self._is_done() and (timeline := next(better, None)):
            self.best = timeline
