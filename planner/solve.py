"""The search for the fastest schedule within a budget, and for a bound on how fast one can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from autoremat.planner import greedy
from autoremat.planner.clock import Clock
from autoremat.planner.ilp import PointProgram
from autoremat.planner.lowest import lowest
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.simulate import simulate
from autoremat.planner.timeline import Tables, Timeline


class InfeasibleError(Exception):
    """No schedule within the budget was found. `schedule` is the lowest one, with peak `minimum`."""

    def __init__(self, minimum: int, schedule: Schedule) -> None:
        super().__init__(f"the lowest peak found is {minimum:,} bytes")
        self.minimum, self.schedule = minimum, schedule


@dataclass(frozen=True)
class Solution:
    schedule: Schedule
    budget: int
    peak: int
    added_cost: float
    lower_bound: float
    """No schedule within the budget, with first runs in this order, adds fewer seconds."""
    greedy_cost: float
    """The seconds added by the schedule that the solver started from."""
    finished: bool
    """False if the time limit cut the search short."""


def solve(
    problem: Problem,
    budget: int | None,
    *,
    time_limit: float = 10.0,
    gap: float = 0.01,
    tick: Callable[[], None] | None = None,
) -> Solution:
    """Plan `problem` within `budget` bytes, or within the least it can if that is None.

    Stops once the added time is within `gap` of the bound. Every other limit on the search
    counts work, not time, so a search that finishes gives the same schedule on any machine.
    """
    clock = Clock(time_limit, tick)
    tables = Tables(problem)
    starts = []
    if budget is None:
        starts.append(Timeline(tables, lowest(problem, clock.share(0.6)).runs))
        budget = starts[0].peak
    search = _Search(tables, budget, clock, gap)
    first = greedy.start(tables)
    if budget >= tables.floors.max():
        for reach in (0.0, 0.5):
            search.offer(first, reach, clock.share(0.3))
    for timeline in starts:
        search.offer(timeline)
    if search.best is None:
        low = lowest(problem, clock, budget)
        if low.peak > budget:
            raise InfeasibleError(low.peak, low.schedule)
        search.offer(Timeline(tables, low.runs))
    assert search.best is not None
    greedy_cost = search.best.cost
    search.refine({int(first.stage[first.memory.argmax()])})
    checked = simulate(problem, search.best.schedule)
    if checked.peak > budget:
        raise AssertionError(f"the search put a peak of {checked.peak} within {budget}")
    return Solution(
        search.best.schedule,
        budget,
        checked.peak,
        checked.added_cost,
        search.bound,
        greedy_cost,
        not clock.expired(),
    )


class _Search:
    def __init__(self, tables: Tables, budget: int, clock: Clock, gap: float) -> None:
        self.tables, self.budget, self.clock, self.gap = tables, budget, clock, gap
        self.best: Timeline | None = None
        self.bound = 0.0

    def offer(self, timeline: Timeline, reach: float = 0.0, clock: Clock | None = None) -> None:
        timeline = greedy.fit(timeline, self.budget, clock or self.clock, reach)
        if timeline.peak <= self.budget:
            timeline = greedy.relax(timeline, self.budget)
            if self.best is None or timeline.cost < self.best.cost:
                self.best = timeline

    def done(self) -> bool:
        assert self.best is not None
        return self.best.cost <= self.bound * (1 + self.gap + 1e-5) or self.clock.expired()

    def refine(self, points: set[int]) -> None:
        import time

        for integral in (False, True):
            for _ in range(12):
                if self.done():
                    return
                t = time.time()
                program = PointProgram(self.tables, self.budget, points, integral=integral)
                proposal = program.solve(self.clock, self.gap / 2, 50)
                if proposal is None:
                    break
                t1 = time.time()
                self.bound = max(self.bound, proposal.bound)
                timeline = greedy.from_residents(self.tables, proposal.rounded(0.999))
                self.offer(timeline)
                import os

                if os.environ.get("V"):
                    print(
                        integral,
                        len(points),
                        program.variables,
                        f"{t1 - t:.2f} {time.time() - t1:.2f}",
                        self.bound,
                        self.best.cost,
                    )
                new = self._violated(timeline, points)
                if not new:
                    break
                points.update(new)

    def _violated(self, timeline: Timeline, points: set[int]) -> Iterable[int]:
        memory = timeline.memory[~timeline.again]
        edges = [0, *sorted(points), len(memory)]
        new = set()
        for a, b in zip(edges, edges[1:]):
            if b > a + 1:
                k = a + 1 + int(np.argmax(memory[a + 1 : b]))
                if memory[k] > self.budget:
                    new.add(k)
        return new
