"""Plans that come back from a file."""

from __future__ import annotations

import dataclasses
from typing import NoReturn

from autoremat.budgets import format_bytes
from autoremat.planner import files
from autoremat.planner.files import FileError, PathLike
from autoremat.planner.problem import Problem
from autoremat.planner.simulator import ScheduleError, simulate
from autoremat.planner.solver import Solution
from autoremat.reports import PlanReport


def load_plan(path: PathLike) -> PlanReport:
    """Read what `PlanReport.save` wrote. The file is JSON, and nothing in it is executed."""
    body = files.read_document(path, "plan")
    fields = {f"_{k}" if k in ("problem", "schedule") else k: value for k, value in body.items()}
    report = files.decode(PlanReport, fields, path)
    try:
        simulate(report._problem, report._schedule)
    except ScheduleError as error:
        raise FileError(path, f"is damaged: {error}. Save the plan again") from None
    return report


def solution_for(stored: PlanReport, problem: Problem, budget: int | None) -> Solution:
    """The stored schedule, simulated against the graph that is about to run."""
    old = stored._problem
    if old.outline != problem.outline:
        _refuse(
            f"is for another model: its {len(old.ops)} operators are not this one's "
            f"{len(problem.ops)}"
        )
    if old.storages != problem.storages:
        _refuse("is for another model or batch: the operators agree, but their sizes do not")
    solution = Solution.of(problem, stored._schedule, budget)
    if solution.peak > solution.budget:
        _refuse(
            f"peaks at {format_bytes(solution.peak)} here ({solution.peak} bytes), above the "
            f"budget of {format_bytes(solution.budget)}"
        )
    # The bound was proved for the stored costs and budget, and holds for no others.
    if old == problem and solution.budget <= stored.budget:
        return dataclasses.replace(solution, lower_bound=stored.lower_bound * old.step_cost)
    return solution


def _refuse(cause: str) -> NoReturn:
    raise ValueError(f"The stored plan {cause}. Leave out plan= to make a new one.")
