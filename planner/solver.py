"""The fastest schedule that can be found within a budget, and a bound on how fast one can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.search import greedy, order
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.lowest import lowest
from autoremat.planner.search.search import Search
from autoremat.planner.search.timeline import Tables, Timeline
from autoremat.planner.simulator import simulate


class InfeasibleError(Exception):
    """Nothing within the budget was found. `schedule` is the lowest found, with peak `minimum`."""

    def __init__(self, minimum: int, schedule: Schedule, finished: bool) -> None:
        super().__init__(minimum, schedule, finished)
        self.minimum, self.schedule, self.finished = minimum, schedule, finished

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

    @classmethod
    def of(cls, problem: Problem, schedule: Schedule, budget: int | None) -> Solution:
        """A schedule from elsewhere, simulated. Its peak may be above `budget`."""
        run = simulate(problem, schedule)
        cost = run.added_cost
        return cls(
            schedule, run.peak if budget is None else budget, run.peak, cost, 0.0, cost, True
        )


def solve(
    problem: Problem,
    budget: int | None,
    *,
    time_limit: float = 10.0,
    gap: float = 0.01,
    reorder: bool = True,
    start: Schedule = (),
    spares: Callable[[], Iterable[Schedule]] = tuple,
    tick: Callable[[], None] | None = None,
) -> Solution:
    """Plan `problem` within `budget` bytes, or within the least it can if that is None.

    Args:
        time_limit: Seconds. The best schedule found by then is returned.
        gap: Stop once the added time is within this share of the bound.
        reorder: Whether the backward's first runs may change places.
        start: A schedule to improve on. If it fits, the result is never slower.
        spares: Gives more such schedules, with first runs in order. It is called only if the
            search finds nothing, or ends short of its bound.
        tick: Called many times a second, for showing progress.

    Raises:
        InfeasibleError: No schedule within the budget was found.
    """
    clock = Clock(time_limit, tick)
    orders = _Orders(problem, reorder)
    known = [start] if start else []
    if budget is None:
        known.append(orders.lowest(clock.share(0.6), enough=0)[1])
        budget = min(simulate(problem, schedule).peak for schedule in known)
    searches = orders.searches(budget, clock, gap, known)
    if all(search.best is None for search in searches.values()):
        minimum, schedule = orders.lowest(clock, enough=budget)
        if minimum > budget:
            candidates = (schedule, *spares())
            minimum, schedule = min((simulate(problem, s).peak, s) for s in candidates)
        if minimum <= budget:
            orders.offer(searches, schedule)
        elif not any(search.run_exact() for search in searches.values()):
            minimum, schedule = min((simulate(problem, s).peak, s) for s in (schedule, *known))
            raise InfeasibleError(minimum, schedule, not clock.cut_short)
    first_runs, search = min(searches.items(), key=lambda item: item[1].cost)
    greedy_cost = search.cost
    search.refine()
    for spare in () if search.is_near_bound() else spares():
        run = simulate(problem, spare)
        if run.peak <= budget and run.added_cost < search.cost:
            orders.offer(searches, spare)
            first_runs, search = min(searches.items(), key=lambda item: item[1].cost)
    assert search.best is not None
    schedule = tuple(first_runs[op] for op in search.best.schedule)
    checked = simulate(problem, schedule)
    if checked.peak > budget:
        raise AssertionError(f"the search took a peak of {checked.peak} to be within {budget}")
    finished = not clock.cut_short
    return Solution(
        schedule, budget, checked.peak, checked.added_cost, search.bound, greedy_cost, finished
    )


def required(problem: Problem) -> Schedule:
    """The schedule that reruns only what the dropped storages call for, each just before use."""
    return greedy.start(Tables(problem)).schedule


def relaxed(problem: Problem, schedule: Schedule, budget: int) -> Schedule:
    """`schedule`, which fits `budget`, without the reruns that there is room to do without."""
    first_runs = tuple(dict.fromkeys(schedule))
    tables = Tables(order.reordered(problem, first_runs))
    timeline = greedy.relax(_timeline(tables, schedule), budget)
    return tuple(first_runs[op] for op in timeline.schedule)


def _timeline(tables: Tables, schedule: Schedule) -> Timeline:
    """`tables` is for the problem reordered to the first runs of `schedule`."""
    numbers = {op: number for number, op in enumerate(dict.fromkeys(schedule))}
    return Timeline(tables, [numbers[op] for op in schedule]).pruned()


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
        newest_first = [*self._tables.items()][::-1]
        by_floor = sorted(newest_first, key=lambda item: item[1].floors.max())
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
        searches[first_runs].offer(_timeline(self._tables[first_runs], schedule))

    def _add_alternative(self) -> None:
        if self._reorder:
            self._reorder = False
            self._add(order.freeing_first(self._problem))

    def _add(self, first_runs: Schedule) -> None:
        if first_runs not in self._tables:
            self._tables[first_runs] = Tables(order.reordered(self._problem, first_runs))
