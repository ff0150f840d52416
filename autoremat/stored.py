"""Plans that come back from a file."""

from __future__ import annotations

import itertools
from typing import NoReturn

from autoremat.budgets import format_bytes
from autoremat.planner import files
from autoremat.planner.files import FileError, PathLike
from autoremat.planner.problem import Op, Problem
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
    for number, (theirs, ours) in enumerate(itertools.zip_longest(old.ops, problem.ops)):
        if _outline(theirs) != _outline(ours):
            _refuse(
                f"is for another model: it has {len(old.ops)} operators and this one has "
                f"{len(problem.ops)}, and they first differ at number {number}"
            )
    if old.storages != problem.storages:
        _refuse("is for another model or batch: the operators agree, but their sizes do not")
    simulation = simulate(problem, stored._schedule)
    budget = simulation.peak if budget is None else budget
    if simulation.peak > budget:
        _refuse(
            f"peaks at {format_bytes(simulation.peak)} here ({simulation.peak} bytes), above the "
            f"budget of {format_bytes(budget)}"
        )
    # The bound was proved for the stored costs and budget, and holds for no others.
    bound = (
        stored.lower_bound * old.step_cost if old == problem and budget <= stored.budget else 0.0
    )
    cost = simulation.added_cost
    return Solution(stored._schedule, budget, simulation.peak, cost, bound, cost, finished=True)


def _outline(op: Op | None) -> object:
    return op and (op.name, op.reads, op.makes, op.recomputable, op.ordered)


def _refuse(cause: str) -> NoReturn:
    raise ValueError(f"The stored plan {cause}. Leave out plan= to make a new one.")
