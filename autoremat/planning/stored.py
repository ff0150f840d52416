"""A saved plan in the place of a solve."""

from __future__ import annotations

import dataclasses
import math
from typing import NoReturn

from autoremat.passes.variants import changes
from autoremat.planner.simulator import ScheduleError
from autoremat.planner.solver import Solution
from autoremat.planning import solves
from autoremat.planning.candidates import Candidates
from autoremat.planning.constraints import Candidate
from autoremat.reports import PlanReport, names
from autoremat.values.costed import CostedGraph
from autoremat.values.text import format_bytes, printable


def restored(candidates: Candidates, stored: PlanReport) -> tuple[Candidate, Solution]:
    variant = changes.parse(stored._variant)
    if stored.host_peak and candidates.job.options.offload is None:
        raise ValueError("The stored plan offloads tensors. Pass offload= too, or leave out plan=.")
    if candidates.job.options.exact and not changes.is_exact(variant):
        raise ValueError(
            "The stored plan uses fused operators, which exact=True forbids. Leave out one of "
            "plan= and exact=."
        )
    if not candidates.is_open and not all(isinstance(change, changes.Tile) for change in variant):
        raise ValueError(
            "The stored plan changes the model's operators, which a policy or a marked region "
            "forbids. Leave out plan= to make a new one."
        )
    candidate = candidates.candidate(variant)
    if _has_other_loops(stored, candidates, candidate):
        return candidate, solves.within(candidate, candidates.room, candidates.job)
    return candidate, solution_for(stored, candidate, candidates.room.step)


def _has_other_loops(stored: PlanReport, candidates: Candidates, candidate: Candidate) -> bool:
    """Whether it is for this very step, from a release whose spans ended at other operators."""
    old, new = ([op.name for op in problem.ops] for problem in (stored._problem, candidate.problem))
    plain = candidates.traced.source.graph.unplanned
    is_same = len(stored._ledger.record.unplanned.held) == len(plain.runs)
    is_same &= math.isclose(stored.unplanned_peak, plain.peak, rel_tol=0.01)
    return is_same and old != new and "tiles" in new


def solution_for(stored: PlanReport, candidate: Candidate, budget: int | None) -> Solution:
    """The stored schedule, simulated against the graph that is about to run.

    Only operators and tensors are compared. The constraints are this step's, whatever the file has.
    """
    old, problem = stored._problem, candidate.problem
    if mismatch := _mismatch(stored, candidate.source.graph):
        _refuse(
            mismatch + (f". It was an estimate for {stored.device}" if stored.estimated else "")
        )
    try:
        solution = Solution.of(problem, stored._schedule, budget)
    except ScheduleError as error:
        rules = "the policy or the marked regions" if candidate.pins else "this step's data flow"
        _refuse(f"contradicts {rules}: {error}")
    if solution.peak > solution.budget:
        _refuse(
            f"peaks at {format_bytes(solution.peak)} here ({solution.peak} bytes), above the "
            f"budget of {format_bytes(solution.budget)}"
        )
    # The bound was proved for the stored costs and budget, and holds for no others.
    if old == problem and solution.budget <= stored.budget:
        gap = (stored.overhead - stored.lower_bound) * stored._ledger.step_seconds
        bound = solution.added_cost - gap
        return dataclasses.replace(solution, lower_bound=min(max(bound, 0.0), solution.added_cost))
    return solution


def _mismatch(stored: PlanReport, graph: CostedGraph) -> str | None:
    old, new, ledger = stored._problem, graph.problem, stored._ledger
    if [op.name for op in old.ops] != [op.name for op in new.ops]:
        ops = enumerate(zip(old.ops, new.ops, strict=False))
        differing = (
            f"{a.name} in {names.shown(ledger.module(n))}" for n, (a, b) in ops if a.name != b.name
        )
        return (
            f"is for another model or mode: it has {len(old.ops)} operators and this step has "
            f"{len(new.ops)}, and they first differ at {next(differing, 'the end')}"
        )
    for number, (was, now) in enumerate(zip(ledger.record.labels, graph.tensors, strict=False)):
        if was and now and was != now:
            op = old.producer[number]
            return (
                f"is for another model or batch: the operators agree, but {old.ops[op].name} in "
                f"{names.shown(ledger.module(op))} made {old.storages[number].size} bytes "
                f"and here makes {new.storages[number].size}"
            )
    return None


def _refuse(cause: str) -> NoReturn:
    raise ValueError(printable(f"The stored plan {cause}. Leave out plan= to make a new one."))
