"""`solve`: the planner behind the disk cache, with errors in the user's terms."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from autoremat import cache
from autoremat.planner.constraints import Move
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.simulator import ScheduleError, simulate
from autoremat.planner.solver import InfeasibleError, Solution, required, solve
from autoremat.planning import shortfall
from autoremat.planning.allowance import fallback
from autoremat.planning.constraints import Candidate
from autoremat.planning.job import Allowance, Job
from autoremat.policies import presets
from autoremat.values.budgets import BudgetError


def as_written(problem: Problem) -> Solution:
    """The plan that recomputes what the pins call for and nothing else."""
    with _within_windows():
        solution = Solution.of(problem, required(problem), None)
    return dataclasses.replace(solution, lower_bound=solution.added_cost)


def within_or_more(
    candidate: Candidate, room: Allowance, job: Job, start: Schedule = ()
) -> Solution:
    try:
        return within(candidate, room, job, start)
    except BudgetError:
        more = fallback(room, job)
        if more is None:
            raise
    return within(candidate, more, job, start)


def within(candidate: Candidate, room: Allowance, job: Job, start: Schedule = ()) -> Solution:
    """`start` is a schedule to improve on, if it is one of this problem."""
    job.history.solves += 1
    try:
        simulate(candidate.problem, start)
    except ScheduleError:
        start = ()
    if job.runs_as_written:
        return as_written(candidate.problem)
    graph, pins = candidate.source.graph, candidate.pins
    search = functools.partial(
        cached_solve,
        budget=room.step,
        tick=job.history.progress.stage("solving"),
        time_limit=job.options.time_limit,
    )
    spares = tuple if pins else functools.partial(presets.schedules, job.model, graph)
    try:
        with _within_windows():
            return search(candidate.problem, start=start, gap=job.gap, spares=spares)
    except InfeasibleError as error:
        failure = error.with_traceback(None)
    blame = ""
    if pins is not None and (pins.kept or pins.dropped):
        try:
            free = search(graph.problem, start=(), gap=math.inf).peak
        except InfeasibleError as error:
            free = error.minimum
        blame = shortfall.blame(candidate.problem, pins, failure, free <= (room.step or 0))
    raise shortfall.budget_error(graph, room, failure, blame)


@contextlib.contextmanager
def _within_windows() -> Iterator[None]:
    try:
        yield
    except ScheduleError as error:
        raise NotImplementedError(
            f"This backward pass needs a tensor that is gone, and {error}. If it is a second one "
            "with retain_graph=True, or starts from other outputs than expected, add the losses up "
            "and call backward once, or run the step again. If a policy drops it, narrow that."
        ) from None


def cached_solve(
    problem: Problem,
    budget: int | None,
    tick: Callable[[], None],
    start: Schedule = (),
    spares: Callable[[], Iterable[Schedule]] = tuple,
    **settings: Any,
) -> Solution:
    """`solve`, or its stored answer once the simulator has passed it again."""
    key = repr((problem, budget, start, settings))
    stored = cache.load("plans", key)
    if stored is not None:
        with contextlib.suppress(ScheduleError, TypeError):
            schedule = tuple(e if isinstance(e, int) else Move(*e) for e in stored["schedule"])
            solution = Solution(**stored | {"schedule": schedule})
            if simulate(problem, solution.schedule).peak <= (budget or solution.budget):
                return solution
    solution = solve(problem, budget, tick=tick, start=start, spares=spares, **settings)
    cache.store("plans", key, vars(solution))
    return solution
