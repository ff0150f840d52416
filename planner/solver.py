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
from autoremat.planner.search.lowest import lowest
from autoremat.planner.search.offloading import Offloading
from autoremat.planner.search.search import Searches
from autoremat.planner.search.timeline import Tables
from autoremat.planner.search.weights import Weights
from autoremat.planner.simulator import ScheduleError, simulate

Spares = Callable[[], Iterable[Schedule]]

_LEAST_SHARE = 0.4
"""Of the time limit, which is left for a faster schedule however long it took to find the first."""
_CAP_TRIES = 4
_WORK_PER_OP = 100


class InfeasibleError(Exception):
    """The budget is below `minimum`, which works as a budget. `schedule` has that peak."""

    def __init__(self, minimum: int, schedule: Schedule, finished: bool) -> None:
        super().__init__(minimum, schedule, finished)
        self.minimum, self.schedule, self.finished = minimum, schedule, finished

    def __str__(self) -> str:
        return f"no schedule fits; the lowest peak found is {self.minimum} bytes"


@dataclass(frozen=True)
class Solution:
    """A schedule within `budget`, as `solve` returns it."""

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
    is_brief: bool = False,
    start: Schedule = (),
    spares: Spares = tuple,
    tick: Callable[[], None] | None = None,
) -> Solution:
    """Plan `problem` within `budget` bytes, or within the least it can if that is None.

    Whether the budget is met depends neither on the time limit nor on the operators' costs.

    Args:
        time_limit: Seconds. The best schedule found by then is returned. Only the search for a
            first one, which has a limit on its work instead, may go on for longer.
        gap: Stop once the added time is within this share of the bound.
        reorder: Whether first runs may change places, each within its own pass.
        is_brief: Give up on a long graph sooner, for a comparison of problems.
        start: A schedule to improve on. If it fits, the result is never slower.
        spares: Gives more such schedules, with first runs in order. It is called only if the
            search finds nothing, or ends short of its bound.
        tick: Called many times a second, for showing progress.

    Raises:
        InfeasibleError: The budget is below the least peak that the search reaches.
        ScheduleError: The dropped storages cannot be recomputed within the windows.
    """
    if problem.link and problem.link.weights:
        search = functools.partial(
            solve, time_limit=time_limit, gap=gap, reorder=reorder, is_brief=is_brief, tick=tick
        )
        return _with_weights(problem, budget, search, start)
    clock = Clock(time_limit, tick)
    if problem.windows:
        simulate(problem.alike(caps=()), required(problem))
    linked = Offloading(problem, clock, gap, reorder) if problem.link else None
    known = [start] if start else []
    if linked is None and start:
        simulate(_uncapped(problem, budget), start)
    least = min((each.peak for each in _valid(problem, known)), default=math.inf)
    if budget is None or least > budget:
        peak, schedule = (
            linked.lowest(budget or 0, is_brief)
            if linked
            else _lowest(problem, budget, clock, reorder, spares, is_brief)
        )
        if budget is not None and peak > budget:
            raise InfeasibleError(peak, schedule, finished=True)
        budget = int(min(peak, least)) if budget is None else budget
        known.append(schedule)

    clock = clock.at_least(_LEAST_SHARE)
    if linked is not None:
        linked.begin(budget, clock, known)
        greedy_cost = linked.cost
        linked.refine(budget)
        schedule, bound = linked.best, linked.bound
    else:
        schedule, bound, greedy_cost = _fastest(problem, budget, clock, gap, reorder, known, spares)
    run = simulate(problem, schedule)
    if run.peak > budget:
        raise AssertionError(f"the search took a peak of {run.peak} to be within {budget}")
    finished = not clock.cut_short
    return Solution(schedule, budget, run.peak, run.added_cost, bound, greedy_cost, finished)


def _with_weights(
    problem: Problem, budget: int | None, search: Callable[..., Solution], start: Schedule
) -> Solution:
    """The search gets less than the budget if it can do with that, to leave room for fetches."""
    weights = Weights(problem)
    if budget is not None:
        stays = (Move("stay", storage) for storage in weights.sizes)
        plain = Solution.of(problem, (*stays, *required(weights.priced)), budget)
        if plain.peak <= budget:
            return dataclasses.replace(plain, lower_bound=plain.added_cost)
    all_fetched = tuple(e for e in start if not (isinstance(e, Move) and e.kind == "stay"))
    search = functools.partial(search, weights.priced, start=all_fetched)
    buffer = 0 if budget is None else weights.buffer(budget - peak_floor(weights.priced))
    try:
        found = search(budget and budget - buffer)
    except InfeasibleError as error:
        if not budget or error.minimum > budget:
            raise
        found = search(budget, start=error.schedule)
    budget = budget or found.budget
    schedules = weights.timed(found.schedule, budget, buffer), *[start] * bool(start)
    fitting = (each for each in _valid(problem, schedules) if each.peak <= budget)
    best = min(fitting, key=lambda each: each.added_cost)
    bound = min(weights.least_stall(budget), best.added_cost)
    return dataclasses.replace(best, budget=budget, lower_bound=bound, finished=found.finished)


def _lowest(
    problem: Problem,
    budget: int | None,
    clock: Clock,
    reorder: bool,
    spares: Spares,
    is_brief: bool,
) -> tuple[int, Schedule]:
    """A schedule within `budget`, or else the lowest, and its peak."""

    def within(budget: int | None) -> tuple[int, Schedule]:
        uncapped, enough = _uncapped(problem, budget), budget or 0
        parts = pools.split(uncapped)
        found = [
            lowest(part, enough, clock, reorder and len(parts) == 1, is_brief) for part in parts
        ]
        best = max(peak for peak, _ in found), pools.merged(runs for _, runs in found)
        others = _valid(uncapped, spares()) if best[0] > enough else ()
        return min([best, *((s.peak, s.schedule) for s in others)], key=lambda pair: pair[0])

    best = within(budget)
    # What a cap leaves depends on the budget, so a minimum has to be tried as one.
    for _ in range(_CAP_TRIES if problem.caps and best[0] > (budget or 0) else 0):
        if (found := within(best[0]))[0] <= best[0]:
            break
        best = found
    return best


def _fastest(
    problem: Problem,
    budget: int,
    clock: Clock,
    gap: float,
    reorder: bool,
    known: list[Schedule],
    spares: Spares,
) -> tuple[Runs, float, float]:
    """The schedule, its bound and the greedy's cost. One of the `known` schedules fits."""
    parts = pools.split(_uncapped(problem, budget))
    if len(parts) > 1:
        reorder, spares = False, tuple
    schedules, bound, greedy_cost = [], 0.0, 0.0
    for done, part in enumerate(parts):
        own = [pools.part_of(runs_of(each), part) for each in known]
        searches = Searches(part, budget, clock.share(1 / (len(parts) - done)), gap, reorder, own)
        greedy_cost += searches.best.cost
        if gap < math.inf:
            searches.refine()
        for spare in () if searches.best.is_near_bound() else _valid(part, spares()):
            if spare.peak <= budget and spare.added_cost < searches.best.cost:
                searches.offer(runs_of(spare.schedule))
        schedules.append(searches.best.schedule)
        bound += searches.best.bound
    return pools.merged(schedules), bound, greedy_cost


def _uncapped(problem: Problem, budget: int | None) -> Problem:
    """Within `budget` a cap is the same as a reserve that fills the rest."""
    if not problem.caps:
        return problem
    if budget is None:
        raise ValueError("A problem that has caps needs a budget.")
    reserves = [*problem.reserves]
    for cap in problem.caps:
        op = problem.ops[cap.op]
        made = (problem.storages[storage] for storage in op.makes)
        own = op.workspace + sum(storage.size for storage in made if storage.pool == op.pool)
        own += sum(
            r.size
            for r in problem.reserves
            if r.pool == op.pool and r.start <= cap.op and (r.stop is None or cap.op <= r.stop)
        )
        reserves.append(Reserve(max(budget - cap.size - own, 0), cap.op, cap.op, "a cap", op.pool))
    return problem.alike(reserves=tuple(reserves), caps=())


def _valid(problem: Problem, schedules: Iterable[Schedule]) -> Iterator[Solution]:
    """Those that the simulator passes."""
    for schedule in schedules:
        with contextlib.suppress(ScheduleError):
            yield Solution.of(problem, schedule, None)


def required(problem: Problem) -> Runs:
    """The schedule that reruns only what the dropped storages call for, each just before use."""
    if not any(storage.dropped for storage in problem.storages):
        return tuple(range(len(problem.ops)))
    return greedy.start(Tables(problem)).schedule


def relaxed(problem: Problem, schedule: Schedule, budget: int) -> Schedule:
    """`schedule`, which fits `budget`, without the reruns that there is room to do without."""
    if problem.link is not None:
        return solve(problem, budget, gap=math.inf, start=schedule).schedule
    return _refitted(problem, schedule, budget, work=0)


def tightened(problem: Problem, schedule: Schedule, budget: int) -> Schedule:
    """`schedule` with the further reruns that a brief greedy takes towards `budget`.

    The result may not fit. The greedy counts its work, so it is the same on any machine.
    """
    if problem.link is not None:
        return schedule
    return _refitted(problem, schedule, budget, _WORK_PER_OP * len(problem.ops))


def _refitted(problem: Problem, schedule: Schedule, budget: int, work: int) -> Schedule:
    """Evict for up to so much `work`, and then undo the reruns that are not needed."""
    runs, clock, found = runs_of(schedule), Clock(math.inf, work=work), []
    for part in pools.split(problem):
        tables = Tables(_uncapped(part, budget), order.of(runs))
        timeline = tables.timeline(pools.part_of(runs, part))
        timeline = greedy.fit(timeline, budget, clock, greedy.FARSIGHTED) if work else timeline
        found.append(greedy.relax(timeline, budget).schedule)
    return pools.merged(found)


def peak_floor(problem: Problem) -> int:
    """No schedule with first runs in the problem's order has a lower peak."""
    parts = [Tables(part) for part in pools.split(problem)]
    for storage in problem.link.storages if problem.link else ():
        parts[0].evictable[storage] = True  # Offloading frees it as recomputing would.
    return max(int(tables.floors.max()) for tables in parts)
