"""Decides, call by call, which plan runs, and captures and solves when there is none."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from autoremat import costs, pipeline, stored
from autoremat.budgeting import Budgeter
from autoremat.options import Options
from autoremat.passes.capture import Capture, Seeds
from autoremat.passes.lower import lower
from autoremat.passes.rewrite import Program
from autoremat.pipeline import Plan
from autoremat.progress import Progress
from autoremat.region import Match, Region, device_of
from autoremat.reports import PlanReport
from autoremat.runtime import Step


class Engine:
    def __init__(self, model: nn.Module, forward: Callable[..., Any], options: Options) -> None:
        self._model, self._options = model, options
        self._region = Region(model, forward, options.outputs)
        self._progress = Progress()
        self._budgeter = Budgeter(model, options, self._progress)
        self._plans: weakref.WeakKeyDictionary[Capture, dict[object, Plan]]
        self._plans = weakref.WeakKeyDictionary()
        self._captures = 0
        self._latest: Plan | None = None

    def report(self) -> PlanReport | None:
        if self._latest is None:
            return None
        counts = {"captures": self._captures, "solves": self._budgeter.solves}
        return dataclasses.replace(self._latest.report, **counts)  # type: ignore[arg-type]

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan for an example call without running it."""
        _, plan = self._plan(args, kwargs)
        if plan is None:
            raise ValueError(
                "No output of the model needs a gradient for example_inputs, so there is no "
                "backward pass to plan. Unfreeze some parameters."
            )
        self._budgeter.declare_largest(plan.report.budget)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        match, plan = self._plan(args, kwargs)
        if plan is None:
            return self._region.forward(*args, **kwargs)
        capture = match.capture
        step = Step(plan.program, capture.seeds, functools.partial(self._replan, capture, plan))
        outputs = step.run(match.inputs, capture.differentiable_outputs, capture.device)
        return capture.result(match.inputs, outputs, match.snapshot)

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Match, Plan | None]:
        match = self._region.find(args, kwargs)
        plan = self._plans.get(match.capture, {}).get(self._key(match.capture)) if match else None
        if match is None or plan is None:
            with self._progress.shown():
                match = match or self._capture(args, kwargs)
                plan = self._new_plan(match.capture)
        self._latest = plan or self._latest
        return match, plan

    def _key(self, capture: Capture) -> object:
        return capture.seeds, self._budgeter.situation(capture.device)

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Match:
        device = device_of(self._model, args, kwargs)
        probe = costs.measuring(device, self._progress.stage("tracing and measuring"))
        match = self._region.capture(args, kwargs, probe, device)
        self._captures += 1
        return match

    def _new_plan(self, capture: Capture) -> Plan | None:
        if not any(capture.differentiable_outputs):
            return None
        lowered = lower(capture.joint(capture.seeds))
        allowance = self._budgeter.allowance(lowered.graph, capture.device)
        if self._options.plan is not None and self._latest is None:
            solution = stored.solution_for(self._options.plan, lowered.problem, allowance.step)
        else:
            solution = self._budgeter.solve(lowered.graph, allowance)
        plan = pipeline.build(lowered, solution, self._options.compile, self._progress)
        self._plans.setdefault(capture, {})[self._key(capture)] = plan
        return plan

    def _replan(self, capture: Capture, plan: Plan, seeds: Seeds, kept: frozenset[str]) -> Program:
        """A backward pass other than the one that `plan` expected, within the same budget."""
        if kept == plan.program.kept:
            capture.seeds = seeds
        plans = self._plans.setdefault(capture, {})
        key = seeds, kept, plan.report.budget
        if key not in plans:
            with self._progress.shown():
                lowered = lower(capture.joint(seeds)).resuming_from(kept)
                solution = self._budgeter.solve(
                    lowered.graph, self._budgeter.for_resuming(plan.report.budget, lowered.graph)
                )
                plans[key] = pipeline.build(lowered, solution, False, self._progress)
        self._latest = plans[key] if kept == plan.program.kept else self._latest
        return plans[key].program
