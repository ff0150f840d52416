"""The search within one order of first runs, from cheap steps to dear ones.

1. The greedy.
2. The program at the worst point. For most budgets it closes the gap, as a linear program or else
   as an integer one.
3. The program over many points with reruns of limited depth, adding the points where its own
   proposal overflows. The greedy repairs each proposal.
4. The full program over the points that step 3 found dearest, for a better bound.
5. Shaking: undo a dear rerun, let the greedy find the room elsewhere, and keep what is better.
6. For a small graph, the exact model.

Every limit here counts work and not time, so the result does not depend on the machine.
"""

from __future__ import annotations

import random
from collections.abc import Collection

import numpy as np

from autoremat.planner import greedy, slots
from autoremat.planner.clock import Clock
from autoremat.planner.ilp import PointProgram, Proposal
from autoremat.planner.timeline import Tables, Timeline, summits

_NEGLIGIBLE = 0.02
"""The gap is also closed when it is this share of `gap` times the whole step's time."""
_DEPTH = 18
"""About half a transformer block. Deeper programs were slower and gave no better schedules."""
_NODES = 30
_LARGEST_INTEGRAL = 2000
_LARGEST_LINEAR = 15_000
_LARGEST_BOUNDING = 7000
"""Limits on a program's variables, each about a second of solving."""
_SHAKEN_RUNS = 120_000
"""The number of shakes times the schedule's length."""
_MOST_SHAKES = 120


class Search:
    def __init__(self, tables: Tables, budget: int, clock: Clock, gap: float) -> None:
        self.tables, self._budget, self._clock, self._gap = tables, budget, clock, gap
        self._start = greedy.start(tables)
        self.best: Timeline | None = None
        self.bound = 0.0
        self._prices: dict[int, float] = {}

    @property
    def cost(self) -> float:
        return np.inf if self.best is None else self.best.cost

    def run_greedy(self, clock: Clock) -> None:
        if self._budget >= self.tables.floors.max():
            for style in (greedy.PLAIN, greedy.FARSIGHTED):
                self.offer(self._start, style, clock=clock)

    def offer(
        self,
        timeline: Timeline,
        style: greedy.Style = greedy.WARY,
        spared: Collection[int] = (),
        clock: Clock | None = None,
    ) -> None:
        """Repair `timeline`, and keep it if it is the best so far."""
        timeline = greedy.fit(timeline, self._budget, clock or self._clock, style, spared)
        if timeline.peak <= self._budget:
            timeline = greedy.relax(timeline, self._budget)
            self.best = timeline if timeline.cost < self.cost else self.best

    def refine(self) -> None:
        worst = {int(self._start.stage[self._start.memory.argmax()])}
        self._propose(worst, integral=False)
        depth = _DEPTH
        points = self._iterate(self._likely_points(), depth, integral=False, rounds=2)
        if not self._prices:
            depth = _DEPTH * 3
            points = self._iterate(points, depth, integral=False, rounds=1)
        self._propose(worst, integral=True)
        self._tighten_bound()
        self._iterate(points, depth, integral=True, rounds=2)
        self._shake()
        self.run_exact()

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
        return self.is_near_bound() or self._clock.expired()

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
        self.bound = max(self.bound, proposal.bound)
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

    def _iterate(self, points: set[int], depth: int, *, integral: bool, rounds: int) -> set[int]:
        for _ in range(rounds):
            proposed = self._propose(points, integral=integral, depth=depth)
            if proposed is None:
                break
            memory = proposed.memory[~proposed.again]
            overflowing = {p for p in summits(memory, 2) if memory[p] > self._budget}
            if overflowing <= points:
                break
            points = points | overflowing
        return points

    def _tighten_bound(self) -> None:
        dearest = sorted(self._prices, key=lambda point: (-self._prices[point], point))
        for count in (1, 2, 4, 8):
            if self._is_done() or count >= 2 * len(dearest):
                return
            program = PointProgram(self.tables, self._budget, dearest[:count], integral=False)
            if program.size > _LARGEST_BOUNDING and count > 1:
                return
            proposal = program.solve(self._clock, 0.0, _NODES)
            self.bound = max(self.bound, proposal.bound if proposal else 0.0)

    def _shake(self) -> None:
        rng = random.Random(0)
        assert self.best is not None
        reruns = int(self.best.again.sum())
        for _ in range(min(_MOST_SHAKES, _SHAKEN_RUNS // len(self.best.runs), 2 * reruns)):
            if self._is_done():
                return
            best = self.best
            positions = np.flatnonzero(best.again)
            ops = best.runs[positions]
            weights = (self.tables.costs[ops] + 1e-12) * np.bincount(ops)[ops] ** 2
            [position] = rng.choices(positions.tolist(), weights.tolist())
            spared = self.tables.makes[best.runs[position]]
            if self.tables.dropped.isdisjoint(spared):
                shaken = Timeline(self.tables, np.delete(best.runs, position)).pruned()
                self.offer(shaken, rng.choice((greedy.WARY, greedy.FARSIGHTED)), spared)
