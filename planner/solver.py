"""The fastest schedule that can be found within a budget, and a bound on how fast one can be."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from autoremat.planner import order
from autoremat.planner.clock import Clock
from autoremat.planner.lowest import lowest
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.search import Search
from autoremat.planner.simulator import simulate
from autoremat.planner.timeline import Tables, Timeline


class InfeasibleError(Exception):
    """Nothing within the budget was found. `schedule` is the lowest found, with peak `minimum`."""

    def __init__(self, minimum: int, schedule: Schedule) -> None:
        super().__init__(minimum, schedule)
        self.minimum, self.schedule = minimum, schedule

    def __str__(self) -> str:
        return f"no schedule fits; the lowest peak found is {self.minimum} bytes"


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
    reorder: bool = True,
    start: Schedule = (),
    tick: Callable[[], None] | None = None,
) -> Solution:
    """Plan `problem` within `budget` bytes, or within the least it can if that is None.

    Args:
        time_limit: Seconds. The best schedule found by then is returned.
        gap: Stop once the added time is within this share of the bound.
        reorder: Whether the backward's first runs may change places.
        start: A schedule to improve on. If it fits, the result is never slower.
        tick: Called many times a second, for showing progress.

    Raises:
        InfeasibleError: No schedule within the budget was found.
    """
    clock = Clock(time_limit, tick)
    orders = _Orders(problem, reorder)
    known = [start] if start else []
    if budget is None:
        budget, schedule = orders.lowest(clock.share(0.6), enough=0)
        known.append(schedule)
    searches = orders.searches(budget, clock, gap, known)
    if all(search.best is None for search in searches.values()):
        minimum, schedule = orders.lowest(clock, enough=budget)
        if minimum <= budget:
            orders.offer(searches, schedule)
        elif not any(search.run_exact() for search in searches.values()):
            raise InfeasibleError(minimum, schedule)
    first_runs, search = min(searches.items(), key=lambda item: item[1].cost)
    greedy_cost = search.cost
    search.refine()
    assert search.best is not None
    schedule = tuple(first_runs[op] for op in search.best.schedule)
    checked = simulate(problem, schedule)
    if checked.peak > budget:
        raise AssertionError(f"the search took a peak of {checked.peak} to be within {budget}")
    finished = not clock.cut_short
    return Solution(
        schedule, budget, checked.peak, checked.added_cost, search.bound, greedy_cost, finished
    )


def peak_floor(problem: Problem) -> int:
    """No schedule with first runs in the problem's order has a lower peak."""
    return int(Tables(problem).floors.max())


class _Orders:
    """The orders of first runs that are worth trying, each as a problem of its own."""

    def __init__(self, problem: Problem, reorder: bool) -> None:
        self._problem, self._reorder = problem, reorder
        self._tables = {tuple(range(len(problem.ops))): Tables(problem)}

    def lowest(self, clock: Clock, enough: int) -> tuple[int, Schedule]:
        self._add_alternative()
        best: tuple[int, Schedule] | None = None
        by_floor = sorted(reversed(self._tables.items()), key=lambda item: item[1].floors.max())
        for first_runs, tables in by_floor:
            if best is None or best[0] > max(enough, tables.floors.max()):
                found = lowest(tables.problem, clock, enough)
                if best is None or found.peak < best[0]:
                    best = found.peak, tuple(first_runs[op] for op in found.schedule)
        assert best is not None
        return best

    def searches(
        self, budget: int, clock: Clock, gap: float, known: list[Schedule]
    ) -> dict[Schedule, Search]:
        """A search for each order, with the greedy done and the `known` schedules offered."""
        [(traced, tables), *_] = self._tables.items()
        searches = {traced: Search(tables, budget, clock, gap)}
        # Two thirds of the time stay for `lowest`, should the greedy fail.
        early = clock.share(1 / 3)
        searches[traced].run_greedy(early)
        if searches[traced].cost:
            self._add_alternative()
            for schedule in known:
                self._add(tuple(dict.fromkeys(schedule)))
            for first_runs in list(self._tables)[1:]:
                searches[first_runs] = Search(self._tables[first_runs], budget, clock, gap)
                searches[first_runs].run_greedy(early)
            for schedule in known:
                self.offer(searches, schedule)
        return searches

    def offer(self, searches: dict[Schedule, Search], schedule: Schedule) -> None:
        simulate(self._problem, schedule)
        first_runs = tuple(dict.fromkeys(schedule))
        numbers = {op: number for number, op in enumerate(first_runs)}
        runs = [numbers[op] for op in schedule]
        searches[first_runs].offer(Timeline(self._tables[first_runs], runs).pruned())

    def _add_alternative(self) -> None:
        if self._reorder:
            self._reorder = False
            self._add(order.freeing_first(self._problem))

    def _add(self, first_runs: Schedule) -> None:
        if first_runs not in self._tables:
            self._tables[first_runs] = Tables(order.reordered(self._problem, first_runs))
