"""The fastest schedule that can be found within a budget, and a bound on how fast one can be."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from autoremat.planner.constraints import Move, Reserve
from autoremat.planner.problem import Problem, Runs, Schedule, runs_of
from autoremat.planner.search import greedy, order, pools
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.offloading import Offloading
from autoremat.planner.search.orders import Orders, Race, timeline_of
from autoremat.planner.search.parking import Parked
from autoremat.planner.search.timeline import Tables
from autoremat.planner.simulator import ScheduleError, simulate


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
    """No schedule within the budget whose first runs are in the order of `schedule` adds fewer
    seconds. One in another order may."""
    greedy_cost: float
    """The seconds added by the schedule that the solver started from."""
    finished: bool
    """False if the time limit cut the search short."""

    @property
    def moves(self) -> tuple[Move, ...]:
        return tuple(entry for entry in self.schedule if isinstance(entry, Move))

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
        reorder: Whether first runs may change places, each within its own pass.
        start: A schedule to improve on. If it fits, the result is never slower.
        spares: Gives more such schedules, with first runs in order. It is called only if the
            search finds nothing, or ends short of its bound.
        tick: Called many times a second, for showing progress.

    Raises:
        InfeasibleError: No schedule within the budget was found.
        ScheduleError: The dropped storages cannot be recomputed within the windows.
    """
    clock = Clock(time_limit, tick)
    if problem.windows:
        simulate(dataclasses.replace(problem, caps=()), required(problem))
    if problem.link is not None:
        return _solve_linked(Offloading(problem, clock, gap, reorder), budget, clock, start)
    if len(problem.pools) > 1:
        return _solve_pools(problem, budget, clock, gap, runs_of(start))
    return _solve(problem, budget, clock, gap, reorder, runs_of(start), spares)


def _solve_linked(
    search: Offloading, budget: int | None, clock: Clock, start: Schedule
) -> Solution:
    known = [start] if start else []
    if budget is None or not search.begin(budget, known):
        known.append(search.lowest(budget or 0))
        least, schedule = min(((search.peak(s), s) for s in known), key=lambda pair: pair[0])
        budget = least if budget is None else budget
        if not (search.begin(budget, known) if least <= budget else search.run_exact(budget)):
            raise InfeasibleError(least, schedule, not clock.cut_short)
    greedy_cost = search.cost
    search.refine(budget)
    peak, finished = search.peak(search.best), not clock.cut_short
    return Solution(search.best, budget, peak, search.cost, search.bound, greedy_cost, finished)


def _solve_pools(
    problem: Problem, budget: int | None, clock: Clock, gap: float, start: Runs
) -> Solution:
    parts = pools.split(problem)
    starts = [pools.part_of(start, part) for part in parts]
    found: list[Solution | InfeasibleError] = []
    for left, part, own in zip(range(len(parts), 0, -1), parts, starts, strict=True):
        try:
            share = clock.share((0.6 if budget is None else 1) / left)
            found.append(_solve(part, budget, share, gap, False, own, tuple))
        except InfeasibleError as failure:
            found.append(failure)
    schedule = pools.merged(runs_of(each.schedule) for each in found)
    run = simulate(dataclasses.replace(problem, caps=()), schedule)
    solved = [each for each in found if isinstance(each, Solution)]
    if len(solved) < len(found):
        raise InfeasibleError(run.peak, schedule, not clock.cut_short)
    if budget is None:  # The pools that need less than the fullest one have room to spare.
        return _solve_pools(problem, run.peak, clock, gap, schedule)
    bound, greedy_cost = sum(s.lower_bound for s in solved), sum(s.greedy_cost for s in solved)
    finished = not clock.cut_short
    return Solution(schedule, budget, run.peak, run.added_cost, bound, greedy_cost, finished)


def _uncapped(problem: Problem, budget: int | None) -> Problem:
    """Within `budget` a cap is the same as a reserve that fills the rest."""
    if not problem.caps:
        return problem
    if budget is None:
        raise ValueError("A problem that has caps needs a budget.")
    tables, reserves = Tables(problem), [*problem.reserves]
    for cap in problem.caps:
        op = problem.ops[cap.op]
        own = sum(tables.size[s] for s in op.makes) + op.workspace + int(tables.reserved[cap.op])
        reserves.append(Reserve(max(budget - cap.size - own, 0), cap.op, cap.op, "a cap"))
    return dataclasses.replace(problem, reserves=tuple(reserves), caps=())


def _valid(problem: Problem, schedules: Callable[[], Iterable[Schedule]]) -> Iterator[Runs]:
    for schedule in schedules():
        with contextlib.suppress(ScheduleError):
            simulate(problem, schedule)
            yield runs_of(schedule)


def _solve(
    given: Problem,
    budget: int | None,
    clock: Clock,
    gap: float,
    reorder: bool,
    start: Runs,
    given_spares: Callable[[], Iterable[Schedule]],
) -> Solution:
    problem = _uncapped(given, budget)
    spares = functools.partial(_valid, problem, given_spares)
    orders = Orders(problem, reorder)
    known = [start] if start else []
    if budget is None:
        known.append(orders.lowest(clock.share(0.6), enough=0)[1])
        budget = min(simulate(problem, schedule).peak for schedule in known)
    race = Race(orders, budget, clock, gap)
    if gap < math.inf:
        race.anneal(early=True)
    race.begin(known)
    if race.cost == math.inf:
        race.anneal(early=True)
    if race.cost == math.inf:
        minimum, schedule = orders.lowest(clock, enough=budget)
        if minimum > budget:
            candidates = (schedule, *spares())
            minimum, schedule = min((simulate(problem, s).peak, s) for s in candidates)
        if minimum <= budget:
            race.offer([schedule])
        elif not any(search.run_exact() for search in race.searches.values()):
            race.anneal()
        if race.cost == math.inf:
            minimum, schedule = min((simulate(problem, s).peak, s) for s in (schedule, *known))
            raise InfeasibleError(minimum, schedule, not clock.cut_short)
    greedy_cost = race.cost
    race.refine()
    for spare in () if race.leader[1].is_near_bound() else spares():
        run = simulate(problem, spare)
        if run.peak <= budget and run.added_cost < race.cost:
            race.offer([spare])
    first_runs, search = race.leader
    assert search.best is not None
    schedule = tuple(first_runs[op] for op in search.best.schedule)
    checked = simulate(given, schedule)
    if checked.peak > budget:
        raise AssertionError(f"the search took a peak of {checked.peak} to be within {budget}")
    finished = not clock.cut_short
    return Solution(
        schedule, budget, checked.peak, checked.added_cost, search.bound, greedy_cost, finished
    )


def required(problem: Problem) -> Runs:
    """The schedule that reruns only what the dropped storages call for, each just before use."""
    return greedy.start(Tables(problem)).schedule


def relaxed(problem: Problem, schedule: Schedule, budget: int) -> Schedule:
    """`schedule`, which fits `budget`, without the reruns that there is room to do without."""
    if problem.link is not None:
        return solve(problem, budget, gap=math.inf, start=schedule).schedule
    runs = runs_of(schedule)
    first_runs = tuple(dict.fromkeys(runs))

    def of(part: Problem) -> Runs:
        tables = Tables(order.reordered(_uncapped(part, budget), first_runs))
        timeline = greedy.relax(timeline_of(tables, pools.part_of(runs, part)), budget)
        return tuple(first_runs[op] for op in timeline.schedule)

    return pools.merged(map(of, pools.split(problem)))


def peak_floor(problem: Problem) -> int:
    """No schedule with first runs in the problem's order has a lower peak."""
    if problem.link is not None:
        return Parked.floor(problem)
    return max(int(Tables(part).floors.max()) for part in pools.split(problem))
