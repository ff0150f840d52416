"""Schedules for a graph whose sizes change from step to step.

A schedule found at one length is valid at every length, and only its peak differs. So a few of
them, from no recomputation down to the lowest, serve all lengths: each step takes the fastest one
that the simulator says fits.
"""

from __future__ import annotations

import contextlib

from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.simulator import ScheduleError, simulate
from autoremat.planner.solver import Solution, peak_floor, relaxed, required
from autoremat.planning.budgeting import Allowance, Budgeter
from autoremat.values.budgets import BudgetError
from autoremat.values.costed import CostedGraph

_SLACK = 0.8
"""A schedule that uses less of the budget than this is worth relaxing into a new one."""


class Ladder:
    def __init__(self, problem: Problem) -> None:
        self._rungs: dict[Schedule, float] = {}
        if not any(storage.dropped for storage in problem.storages):
            self._rungs[tuple(range(len(problem.ops)))] = 0.0
        self._lowest: Schedule | None = None
        self._pinned = b""

    def add(self, problem: Problem, schedule: Schedule, is_lowest: bool = False) -> None:
        self._rungs[schedule] = simulate(problem, schedule).added_cost / (problem.step_cost or 1)
        self._pinned = self._pinned if problem.outline == self._pinned else b""
        self._lowest = schedule if is_lowest else self._lowest

    def choose(self, graph: CostedGraph, allowance: Allowance, budgeter: Budgeter) -> Solution:
        if budgeter.runs_as_written:
            return budgeter.as_written(graph)
        problem, budget = budgeter.pinned(graph), allowance.step
        if problem is not graph.problem:
            self._hold_to(problem)
        if budget is None:
            return Solution.of(problem, self._lowest or self._solve_lowest(graph, budgeter), None)
        found = self._fitting(problem, budget)
        if found is None and self._lowest is None and budget >= peak_floor(problem):
            # Longer inputs are likely to follow, so solve for much less than is allowed.
            with contextlib.suppress(BudgetError):
                if budget // 2 >= peak_floor(problem):
                    self.add(problem, budgeter.solve(graph, Allowance(budget // 2)).schedule)
            found = self._fitting(problem, budget)
            if found is None:
                self._solve_lowest(graph, budgeter)
                found = self._fitting(problem, budget)
        if found is None and budgeter.fallback(budget) is not None:
            return self.choose(graph, Allowance(budgeter.fallback(budget)), budgeter)
        if found is None:
            solution = budgeter.solve(graph, allowance)
            self.add(problem, solution.schedule)
            return solution
        if found.added_cost and found.peak < _SLACK * budget:
            schedule = relaxed(problem, found.schedule, int(budget * (1 + _SLACK) / 2))
            self.add(problem, schedule)
            return Solution.of(problem, schedule, budget)
        return found

    def _hold_to(self, pinned: Problem) -> None:
        """Leave only the schedules that the pins allow, the fastest of all among them."""
        if self._pinned == pinned.outline:
            return
        self._pinned = pinned.outline
        for schedule in list(self._rungs):
            try:
                simulate(pinned, schedule)
            except ScheduleError:
                del self._rungs[schedule]
                self._lowest = None if schedule == self._lowest else self._lowest
        self.add(pinned, required(pinned))

    def _fitting(self, problem: Problem, budget: int) -> Solution | None:
        rungs = sorted(self._rungs, key=self._rungs.__getitem__)
        solutions = (Solution.of(problem, schedule, budget) for schedule in rungs)
        return next((solution for solution in solutions if solution.peak <= budget), None)

    def _solve_lowest(self, graph: CostedGraph, budgeter: Budgeter) -> Schedule:
        schedule = budgeter.solve(graph, Allowance(None)).schedule
        self.add(graph.problem, schedule, is_lowest=True)
        return schedule
