"""From a costed graph and a budget to a program: solve, check, compile, rewrite."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autoremat import cache, reports
from autoremat.passes import inductor
from autoremat.passes.lower import Lowered
from autoremat.passes.rewrite import Program, rewrite
from autoremat.planner.problem import Problem
from autoremat.planner.simulator import ScheduleError, simulate
from autoremat.planner.solver import Solution, solve
from autoremat.progress import Progress
from autoremat.reports import PlanReport


@dataclass(frozen=True)
class Plan:
    program: Program
    report: PlanReport


def cached_solve(
    problem: Problem, budget: int | None, tick: Callable[[], None], **settings: Any
) -> Solution:
    """`solve`, or its stored answer once the simulator has passed it again."""
    key = repr((problem, budget, settings))
    stored = cache.load("plans", key)
    if stored is not None:
        with contextlib.suppress(ScheduleError, TypeError):
            solution = Solution(**stored | {"schedule": tuple(stored["schedule"])})
            if simulate(problem, solution.schedule).peak <= (budget or solution.budget):
                return solution
    solution = solve(problem, budget, tick=tick, **settings)
    cache.store("plans", key, vars(solution))
    return solution


def build(lowered: Lowered, solution: Solution, compile: bool, progress: Progress) -> Plan:
    simulation = simulate(lowered.problem, solution.schedule)
    report = reports.describe(lowered.graph, solution, str(lowered.joint.device))
    if not compile:
        return Plan(rewrite(lowered, simulation, {}), report)
    fusion = inductor.fuse(lowered, simulation, solution.budget, progress.stage("compiling"))
    note = (
        f"Inductor runs {len(fusion.fused)} of the {fusion.stretches} stretches that were compiled; "
        "the others were slower or did not fit. The times above are for uncompiled operators."
    )
    report = dataclasses.replace(report, predicted_peak=fusion.peak, notes=(note,))
    return Plan(rewrite(lowered, simulation, fusion.fused), report)
