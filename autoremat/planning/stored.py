"""A saved plan in the place of a solve."""

from __future__ import annotations

import dataclasses
from typing import NoReturn

from autoremat.planner.problem import Problem
from autoremat.planner.solver import Solution
from autoremat.reports import PlanReport, names
from autoremat.values.text import format_bytes, printable


def solution_for(stored: PlanReport, problem: Problem, budget: int | None) -> Solution:
    """The stored schedule, simulated against the graph that is about to run."""
    old = stored._problem
    if old.outline != problem.outline or old.storages != problem.storages:
        _refuse(_mismatch(stored, problem))
    solution = Solution.of(problem, stored._schedule, budget)
    if solution.peak > solution.budget:
        _refuse(
            f"peaks at {format_bytes(solution.peak)} here ({solution.peak} bytes), above the "
            f"budget of {format_bytes(solution.budget)}"
        )
    # The bound was proved for the stored costs and budget, and holds for no others.
    if old == problem and solution.budget <= stored.budget:
        step = stored._ledger.step_seconds
        bound = (stored.lower_bound - stored.saving) * step + (step - old.step_cost)
        return dataclasses.replace(solution, lower_bound=min(max(bound, 0.0), solution.added_cost))
    return solution


def _mismatch(stored: PlanReport, problem: Problem) -> str:
    old = stored._problem
    if old.outline == problem.outline:
        pairs = enumerate(zip(old.storages, problem.storages, strict=True))
        number, (was, now) = next((n, pair) for n, pair in pairs if pair[0] != pair[1])
        op = old.producer[number]
        cause = (
            f"is for another model or batch: the operators agree, but {old.ops[op].name} in "
            f"{names.shown(stored._ledger.module(op))} made {was.size} bytes "
            f"and here makes {now.size}"
        )
    elif [op.name for op in old.ops] == [op.name for op in problem.ops]:
        cause = "is for another model, policy or outputs=: the same operators are tied differently"
    else:
        ops = enumerate(zip(old.ops, problem.ops, strict=False))
        first = next(
            (
                f"{a.name} in {names.shown(stored._ledger.module(n))}"
                for n, (a, b) in ops
                if a.name != b.name
            ),
            "the end",
        )
        cause = (
            f"is for another model or mode: it has {len(old.ops)} operators and this step has "
            f"{len(problem.ops)}, and they first differ at {first}"
        )
    return cause + (f". It was an estimate for {stored.device}" if stored.estimated else "")


def _refuse(cause: str) -> NoReturn:
    raise ValueError(printable(f"The stored plan {cause}. Leave out plan= to make a new one."))
