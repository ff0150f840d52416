"""Schedules for a graph whose sizes change from step to step.

A schedule found at one length is valid at every length, and only its peak differs. So a few of
them, from no recomputation down to the lowest, serve all lengths: each step takes the fastest one
that the simulator says fits.
"""

from __future__ import annotations

import contextlib
import math

from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.simulator import ScheduleError, simulate
from autoremat.planner.solver import Solution, peak_floor, relaxed, tightened
from autoremat.planning import solves
from autoremat.planning.allowance import fallback
from autoremat.planning.constraints import Candidate
from autoremat.planning.job import Allowance, Job
from autoremat.values.budgets import BudgetError

_SLACK = 0.8
"""A schedule that uses less of the budget than this is worth relaxing into a new one."""


def of(problem: Problem, job: Job) -> Ladder:
    ladders = job.history.ladders
    if problem.outline not in ladders:
        ladders[problem.outline] = Ladder(problem)
    return ladders[problem.outline]


class Ladder:
    """The schedules found so far for one outline, each with the share of time that it adds."""

    def __init__(self, problem: Problem) -> None:
        self._added: dict[Schedule, float] = {}
        self._lowest: Schedule | None = None
        if not problem.caps:
            self.add(problem, solves.as_written(problem).schedule)

    def add(self, problem: Problem, schedule: Schedule, is_lowest: bool = False) -> None:
        self._added[schedule] = simulate(problem, schedule).added_cost / (problem.step_cost or 1)
        self._lowest = schedule if is_lowest else self._lowest

    def choose(
        self, candidate: Candidate, room: Allowance, job: Job, has_others: bool = False
    ) -> Solution:
        """If it `has_others` to turn to, the caller is spared a search that is bound to fail."""
        problem, budget = candidate.problem, room.step
        if job.runs_as_written:
            return solves.as_written(problem)
        if budget is None:
            lowest = self._lowest and _simulated(problem, self._lowest, None)
            return lowest or Solution.of(problem, self._solve(candidate, room, job).schedule, None)
        aim = int(budget * (1 + _SLACK) / 2)
        found, nearest = self._fitting(problem, budget)
        if found is None and has_others and (floor := peak_floor(problem)) > budget:
            raise BudgetError("One of this variant's operators needs more than the budget.", floor)
        if nearest and (found is None or found.peak < _SLACK * budget):
            slowest = found.added_cost if found else math.inf
            tighter = _simulated(problem, tightened(problem, nearest, aim), budget)
            if tighter and tighter.peak <= budget and tighter.added_cost < slowest:
                self.add(problem, tighter.schedule)
                return tighter
        if found is None and self._lowest is None and budget >= peak_floor(problem):
            # Longer inputs are likely to follow, so solve for much less than is allowed.
            with contextlib.suppress(BudgetError):
                if budget // 2 >= peak_floor(problem):
                    self._solve(candidate, Allowance(budget // 2), job)
            found, _ = self._fitting(problem, budget)
            if found is None:
                self._solve(candidate, Allowance(None), job)
                found, _ = self._fitting(problem, budget)
        if found is None:
            more = fallback(room, job)
            return self.choose(candidate, more, job) if more else self._solve(candidate, room, job)
        if found.added_cost and found.peak < _SLACK * budget:
            schedule = relaxed(problem, found.schedule, aim)
            self.add(problem, schedule)
            return Solution.of(problem, schedule, budget)
        return found

    def _fitting(self, problem: Problem, budget: int) -> tuple[Solution | None, Schedule]:
        """The fastest that fits, and of the faster ones the lowest, if there are any."""
        over: list[Solution] = []
        for schedule in sorted(self._added, key=self._added.__getitem__):
            found = _simulated(problem, schedule, budget)
            if found and found.peak <= budget:
                break
            over += [found] if found else []
        else:
            found = None
        return found, min(over, key=lambda each: each.peak).schedule if over else ()

    def _solve(self, candidate: Candidate, room: Allowance, job: Job) -> Solution:
        solution = solves.within(candidate, room, job)
        self.add(candidate.problem, solution.schedule, is_lowest=room.step is None)
        return solution


def _simulated(problem: Problem, schedule: Schedule, budget: int | None) -> Solution | None:
    """None if what it offloads has outgrown the host's pool."""
    with contextlib.suppress(*[ScheduleError] * (problem.link is not None)):
        return Solution.of(problem, schedule, budget)
    return None
