"""The planner behind the disk cache."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from autoremat import cache
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.simulator import ScheduleError, simulate
from autoremat.planner.solver import InfeasibleError, Solution, solve


def cached_solve(
    problem: Problem,
    budget: int | None,
    tick: Callable[[], None],
    start: Schedule,
    spares: Callable[[], Iterable[Schedule]] = tuple,
    **settings: Any,
) -> Solution:
    """`solve`, or its stored answer once the simulator has passed it again."""
    key = repr((problem, budget, start, settings))
    stored = cache.load("plans", key)
    if stored is not None:
        with contextlib.suppress(ScheduleError, TypeError):
            solution = Solution(**stored | {"schedule": tuple(stored["schedule"])})
            if simulate(problem, solution.schedule).peak <= (budget or solution.budget):
                return solution

    # A minimum that has been reported must work next time, even if that search gets less far.
    timeless = [dataclasses.replace(op, cost=0.0) for op in problem.ops]
    lowest_key = repr((timeless, problem.storages, settings.get("reorder")))
    lowest = tuple(cache.load("minima", lowest_key) or ())
    try:
        solution = solve(
            problem, budget, tick=tick, start=start or lowest, spares=spares, **settings
        )
    except InfeasibleError as failure:
        cache.store("minima", lowest_key, failure.schedule)
        raise
    if budget is None:
        cache.store("minima", lowest_key, solution.schedule)
    cache.store("plans", key, vars(solution))
    return solution
