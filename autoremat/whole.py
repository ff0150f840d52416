"""Plans and runs a model that can be traced as one graph."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autoremat import reports, runtime, stored
from autoremat.budgeting import Budgeter
from autoremat.ladder import Ladder
from autoremat.options import Options
from autoremat.passes import inductor
from autoremat.passes.capture import Capture
from autoremat.passes.lower import Lowered
from autoremat.passes.rewrite import Program, rewrite
from autoremat.passes.seeds import Seeds
from autoremat.passes.symbols import Sizes
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import Solution
from autoremat.programs import PerCapture, Programs, lowered_at
from autoremat.progress import Progress
from autoremat.region import Match
from autoremat.reports import PlanReport

_SHARED_NOTE = "This schedule was solved at other sizes and simulated at these, so it has no bound."
_UNCOMPILED_NOTE = "Only the first shape is compiled: these sizes run on PyTorch's own kernels."


@dataclass(frozen=True)
class Plan:
    program: Program
    budget: int
    report: Callable[[], PlanReport]
    """Made when asked for, since there may be a plan for each of thousands of lengths."""


class WholeGraph:
    def __init__(self, options: Options, budgeter: Budgeter, progress: Progress) -> None:
        self._options, self._budgeter, self._progress = options, budgeter, progress
        self._plans, self._programs = PerCapture(1 << 14), Programs()
        self._ladders: dict[object, Ladder] = {}
        self.latest: Plan | None = None
        self._latest_capture: Capture | None = None

    def plan(self, match: Match) -> Plan:
        capture, sizes = match.capture, match.binding.sizes
        key = capture.seeds, sizes, self._budgeter.situation(capture.device)
        self.latest = self._plans.get(capture, key, lambda: self._new_plan(capture, sizes))
        self._latest_capture = capture
        return self.latest

    def run(self, match: Match) -> Any:
        plan = self.plan(match)
        replan = functools.partial(self._replan, match.capture, match.binding.sizes, plan)
        return runtime.run(match.capture, match.binding, plan.program, replan)

    def _new_plan(self, capture: Capture, sizes: Sizes) -> Plan:
        with self._progress.shown():
            lowered = lowered_at(capture, capture.seeds, sizes)
            graph, problem = lowered.graph, lowered.problem
            allowance = self._budgeter.allowance(graph, capture.device)
            ladder = self._ladder(lowered)
            if capture.is_symbolic:
                solution = ladder.choose(graph, allowance, self._budgeter)
                return self._uncompiled(capture, sizes, lowered, solution)
            if self._options.plan is not None and self.latest is None:
                solution = stored.solution_for(self._options.plan, problem, allowance.step)
            else:
                solution = self._budgeter.solve_or_fall_back(graph, allowance)
            ladder.add(problem, solution.schedule, is_lowest=allowance.step is None)
            if self._options.compile:
                return self._compiled(lowered, solution)
            return self._uncompiled(capture, sizes, lowered, solution)

    def _replan(
        self, capture: Capture, sizes: Sizes, plan: Plan, seeds: Seeds, kept: frozenset[str]
    ) -> Program:
        """A backward pass other than the one that `plan` expected, within the same budget."""

        def resume() -> Plan:
            with self._progress.shown():
                lowered = lowered_at(capture, seeds, sizes).resuming_from(kept)
                allowance = self._budgeter.for_resuming(plan.budget, lowered.graph)
                if capture.is_symbolic:
                    solution = self._ladder(lowered).choose(
                        lowered.graph, allowance, self._budgeter
                    )
                else:
                    solution = self._budgeter.solve_or_fall_back(lowered.graph, allowance)
                return self._uncompiled(capture, sizes, lowered, solution)

        resumed = self._plans.get(capture, (seeds, sizes, kept, plan.budget), resume)
        if seeds != plan.program.seeds and kept == plan.program.kept:
            capture.seeds, self.latest = seeds, resumed
        return resumed.program

    def _ladder(self, lowered: Lowered) -> Ladder:
        outline = lowered.problem.outline
        if outline not in self._ladders:
            self._ladders[outline] = Ladder(lowered.problem)
        return self._ladders[outline]

    def _uncompiled(
        self, capture: Capture, sizes: Sizes, lowered: Lowered, solution: Solution
    ) -> Plan:
        program = self._programs.get(capture, lowered, solution.schedule)
        device, seeds = str(capture.device), lowered.joint.seeds
        if not capture.is_symbolic:
            report = reports.describe(lowered.graph, solution, device)
            return Plan(program, solution.budget, lambda: report)
        notes = [_SHARED_NOTE] if solution.added_cost and not solution.lower_bound else []
        notes += [_UNCOMPILED_NOTE] if self._options.compile else []
        captured = weakref.proxy(
            capture
        )  # A strong reference would keep its own cache entry alive.

        def describe() -> PlanReport:
            report = reports.describe(lowered_at(captured, seeds, sizes).graph, solution, device)
            return dataclasses.replace(report, notes=tuple(notes))

        return Plan(program, solution.budget, describe)

    def _compiled(self, lowered: Lowered, solution: Solution) -> Plan:
        simulation = simulate(lowered.problem, solution.schedule)
        tick = self._progress.stage("compiling")
        fusion = inductor.fuse(lowered, simulation, solution.budget, tick)
        note = (
            f"Inductor runs {len(fusion.fused)} of the {fusion.stretches} stretches that it "
            "compiled; the rest were slower or did not fit. Times are for uncompiled operators."
        )
        report = reports.describe(lowered.graph, solution, str(lowered.joint.device))
        report = dataclasses.replace(report, predicted_peak=fusion.peak, notes=(note,))
        return Plan(rewrite(lowered, simulation, fusion.fused), solution.budget, lambda: report)
