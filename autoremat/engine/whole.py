"""Plans and runs a model that can be traced as one graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autoremat import devices, reports
from autoremat.ir.seeds import Seeds
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture.capture import Capture
from autoremat.passes.capture.captures import Match
from autoremat.passes.emit import inductor
from autoremat.passes.emit.rewrite import Program, rewrite
from autoremat.passes.lowering import early
from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.variants import variants
from autoremat.passes.variants.variants import Variant
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import Solution, peak_floor
from autoremat.planning import stored
from autoremat.planning.budgeting import Allowance, Budgeter
from autoremat.planning.choices import Menu
from autoremat.planning.ladder import Ladder
from autoremat.planning.options import Options
from autoremat.planning.programs import PerCapture, Programs, joint_at
from autoremat.progress import Progress
from autoremat.reports import PlanReport
from autoremat.runtime.program import run_program
from autoremat.values.budgets import BudgetError
from autoremat.values.costed import CostedGraph

_SHARED_NOTE = "This schedule was solved at other sizes and simulated at these, so it has no bound."
_UNCOMPILED_NOTE = "Only the first shape is compiled: these sizes run on PyTorch's own kernels."


@dataclass(frozen=True)
class Plan:
    program: Program
    budget: int
    report: Callable[[], PlanReport]
    """Made when asked for, since there may be a plan for each of thousands of lengths."""
    variant: Variant
    solution: Solution


class WholeGraph:
    def __init__(self, options: Options, budgeter: Budgeter, progress: Progress) -> None:
        self._options, self._budgeter, self._progress = options, budgeter, progress
        self._plans, self._programs = PerCapture(1 << 14), Programs()
        self._ladders: dict[object, Ladder] = {}
        self.latest: Plan | None = None
        self._head: Variant = ()
        """The loss head that was last picked, which serves for sizes that vary."""

    def plan(self, match: Match) -> Plan:
        capture, sizes = match.capture, match.binding.sizes
        key = capture.seeds, sizes, self._budgeter.situation(devices.of(capture.device))
        self.latest = self._plans.get(capture, key, lambda: self._new_plan(capture, sizes))
        return self.latest

    def run(self, match: Match) -> Any:
        plan = self.plan(match)
        replan = functools.partial(self._replan, match.capture, match.binding.sizes, plan)
        return run_program(match.capture, match.binding, plan.program, replan)

    def lowered(self, capture: Capture, seeds: Seeds, sizes: Sizes, variant: Variant) -> Lowered:
        return self._menu(capture, seeds, sizes).lowered(variant)

    def adopt(
        self,
        capture: Capture,
        seeds: Seeds,
        sizes: Sizes,
        variant: Variant,
        solution: Solution,
        kept: frozenset[str] | None = None,
    ) -> Plan:
        """The plan for a solution found elsewhere. `kept` is what a forward pass has left."""
        lowered = self.lowered(capture, seeds, sizes, variant)
        if kept is not None:
            return self._uncompiled(capture, sizes, lowered.resuming_from(kept), solution)
        return self._built(capture, sizes, lowered, solution)

    def _menu(self, capture: Capture, seeds: Seeds, sizes: Sizes) -> Menu:
        tick = self._progress.stage("comparing variants")
        options = self._options
        if capture.is_symbolic:
            options = dataclasses.replace(options, compile=False)
        return Menu(joint_at(capture, seeds, sizes), options, self._budgeter, tick)

    def _new_plan(self, capture: Capture, sizes: Sizes) -> Plan:
        with self._progress.shown():
            menu, saved = self._menu(capture, capture.seeds, sizes), self._options.plan
            allowance = self._budgeter.allowance(menu.traced.graph, menu.device)
            if capture.is_symbolic:
                return self._built(capture, sizes, *self._shared(menu, allowance))
            if saved is not None and self.latest is None:
                lowered, solution = self._restored(menu, saved, allowance)
            else:
                lowered, solution = menu.solve(allowance)
            self._head = tuple(change for change in lowered.variant if change.startswith("head:"))
            is_lowest = allowance.step is None
            self._ladder(lowered).add(lowered.problem, solution.schedule, is_lowest)
            return self._built(capture, sizes, lowered, solution)

    def _restored(
        self, menu: Menu, saved: PlanReport, allowance: Allowance
    ) -> tuple[Lowered, Solution]:
        if self._options.exact and not variants.is_exact(saved._variant):
            raise ValueError(
                "The stored plan uses fused operators, which exact=True forbids. Leave out one of "
                "plan= and exact=."
            )
        if saved._variant and not menu.is_open:
            raise ValueError(
                "The stored plan changes the model's operators, which a policy or a marked region "
                "forbids. Leave out plan= to make a new one."
            )
        lowered = menu.lowered(saved._variant)
        return lowered, stored.solution_for(saved, lowered.problem, allowance.step)

    def _shared(self, menu: Menu, allowance: Allowance) -> tuple[Lowered, Solution]:
        """A schedule that other sizes have used, with a smaller loss head only if it must be."""

        def climbed(lowered: Lowered) -> Solution:
            return self._ladder(lowered).choose(lowered.graph, allowance, self._budgeter)

        budget = allowance.step
        heads = [self._head, *((head,) for head in menu.heads(budget))]
        for head in heads[:-1]:
            if budget is None or peak_floor(menu.lowered(head).problem) <= budget:
                with contextlib.suppress(BudgetError):
                    return menu.settled(head, climbed)
        return menu.settled(heads[-1], climbed)

    def _replan(
        self, capture: Capture, sizes: Sizes, plan: Plan, seeds: Seeds, kept: frozenset[str]
    ) -> Program:
        """A backward pass other than the one that `plan` expected, within the same budget."""

        def resume() -> Plan:
            with self._progress.shown():
                lowered = self.lowered(capture, seeds, sizes, plan.variant).resuming_from(kept)
                allowance = self._budgeter.for_resuming(plan.budget, lowered.graph)
                if capture.is_symbolic:
                    ladder = self._ladder(lowered)
                    solution = ladder.choose(lowered.graph, allowance, self._budgeter)
                else:
                    solution = self._budgeter.solve_or_fall_back(lowered.graph, allowance)
                if early.too_early(lowered, solution.schedule):
                    raise RuntimeError(
                        "This backward pass would read a parameter that it has updated. Leave out "
                        "update_in_backward."
                    )
                return self._uncompiled(capture, sizes, lowered, solution)

        key = seeds, sizes, kept, plan.budget, plan.variant
        resumed = self._plans.get(capture, key, resume)
        if seeds != plan.program.seeds and kept == plan.program.kept:
            capture.seeds, self.latest = seeds, resumed
        return resumed.program

    def _ladder(self, lowered: Lowered) -> Ladder:
        outline = lowered.problem.outline
        if outline not in self._ladders:
            self._ladders[outline] = Ladder(lowered.problem)
        return self._ladders[outline]

    def _built(self, capture: Capture, sizes: Sizes, lowered: Lowered, solution: Solution) -> Plan:
        if self._options.compile and not capture.is_symbolic:
            return self._compiled(lowered, solution)
        return self._uncompiled(capture, sizes, lowered, solution)

    def _uncompiled(
        self, capture: Capture, sizes: Sizes, lowered: Lowered, solution: Solution
    ) -> Plan:
        program = self._programs.get(capture, lowered, solution.schedule)
        device, seeds, variant = str(capture.device), lowered.joint.seeds, lowered.variant
        if not capture.is_symbolic:
            report = self._describe(lowered.graph, solution, device, program)
            return Plan(program, solution.budget, lambda: report, variant, solution)
        notes = [_SHARED_NOTE] if solution.added_cost and not solution.lower_bound else []
        notes += [_UNCOMPILED_NOTE] if self._options.compile else []
        # A strong reference would keep its own cache entry alive.
        captured, whole = weakref.proxy(capture), weakref.proxy(self)

        def describe() -> PlanReport:
            graph = whole.lowered(captured, seeds, sizes, variant).graph
            return whole._describe(graph, solution, device, program, *notes)

        return Plan(program, solution.budget, describe, variant, solution)

    def _compiled(self, lowered: Lowered, solution: Solution) -> Plan:
        simulation = simulate(lowered.problem, solution.schedule)
        tick = self._progress.stage("compiling")
        fusion = inductor.fuse(lowered, simulation, solution.budget, tick)
        note = (
            f"Inductor runs {len(fusion.fused)} of the {fusion.stretches} stretches that it "
            "compiled; the rest were slower or did not fit. The added time is an estimate, over a "
            "compiled step that recomputes nothing."
        )
        program, device = rewrite(lowered, simulation, fusion.fused), str(lowered.joint.device)
        report = self._describe(lowered.graph, solution, device, program, note)
        report = dataclasses.replace(report, predicted_peak=fusion.peak)
        return Plan(program, solution.budget, lambda: report, lowered.variant, solution)

    def _describe(
        self, graph: CostedGraph, solution: Solution, device: str, program: Program, *notes: str
    ) -> PlanReport:
        report = reports.describe(graph, solution, device, lambda: {"": program})
        return dataclasses.replace(report, notes=(*report.notes, *notes))
