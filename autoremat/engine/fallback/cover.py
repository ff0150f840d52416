"""Plans and runs a model that cannot be traced whole: one survey, then one solve over all parts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autoremat import devices, reports
from autoremat.devices.placement import device_of
from autoremat.engine.fallback.context import Context
from autoremat.engine.fallback.parts import Choice, Parts, Pass
from autoremat.engine.fallback.splice import Mark, Splice, Visit
from autoremat.engine.rehearsal.rehearsal import Rehearsal
from autoremat.ir.spec import leaves
from autoremat.passes.capture import template
from autoremat.passes.capture.captures import ambient_state
from autoremat.passes.capture.request import Request
from autoremat.passes.emit.rewrite import Program, rewrite
from autoremat.passes.lowering import lower
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import Solution
from autoremat.planning import solves
from autoremat.planning.allowance import allowance, situation
from autoremat.planning.constraints import pinned
from autoremat.reports import PlanReport

_MOST_PLANS = 16
_WARM_UPS = 4
"""Steps in which a survey may still find new parts, or new gradient layouts, before it reads."""

Drive = Callable[[Callable[[Hashable], Pass]], Any]
"""Runs a forward pass, given a way to start a `Pass` under some prefix."""


@dataclass(eq=False)
class CoverPlan:
    conditions: Hashable
    shapes: Sequence[Sequence[int]]
    choices: dict[Hashable, Choice]
    report: PlanReport
    device: torch.device
    passes: list[Pass] = dataclasses.field(default_factory=list)
    """The latest ones, whose surprises make the plan stale."""

    def start(self, prefix: Hashable = ()) -> Pass:
        self.passes = [*(p for p in self.passes[:-64] if p.surprised), *self.passes[-64:]]
        self.passes.append(Pass(self.device, self.choices, prefix=prefix))
        return self.passes[-1]

    @property
    def is_stale(self) -> bool:
        return any(earlier.surprised for earlier in self.passes)


class Cover:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.parts = Parts(context)
        self._plans: list[CoverPlan] = []
        self.latest: CoverPlan | None = None

    def run(self, request: Request, plan: CoverPlan) -> Any:
        with self.parts.running(plan.start()):
            returned = request.run()
        return returned if request.outputs is None else template.select(returned, request.outputs)

    def plan(self, request: Request) -> CoverPlan:
        def drive(start: Callable[[Hashable], Pass]) -> Any:
            with self.parts.running(start(())):
                return request.run()

        return self.find(request) or self.survey(request, drive)

    def find(self, request: Request) -> CoverPlan | None:
        """A plan that was surveyed under the same conditions, on inputs at least as large."""
        conditions, shapes = self._describe(request)
        self._plans = [plan for plan in self._plans if not plan.is_stale][-_MOST_PLANS:]
        fitting = [
            plan
            for plan in self._plans
            if plan.conditions == conditions
            and all(
                a <= b
                for pair in zip(shapes, plan.shapes, strict=True)
                for a, b in zip(*pair, strict=True)
            )
        ]
        found = min(fitting, key=lambda plan: plan.report.unplanned_peak, default=None)
        self.latest = found or self.latest
        return found

    def survey(
        self, request: Request, drive: Drive, outside: int = 0, key: Request | None = None
    ) -> CoverPlan:
        """`outside` is memory that the real step has and `drive` does not. The plan is filed under
        `key`, if that is not `request`."""
        context = self._context
        device = device_of(context.model, request.args, request.kwargs)
        with context.history.progress.shown():
            with context.suspended(), _NoLayerDrop():
                rehearsal = Rehearsal(request, device)
            self.parts.note_outdated(rehearsal.pilot.outdated)
            splice = self._measure(rehearsal, drive, device, outside)
            job = context.job(device)
            candidate = pinned(splice, job)
            room = allowance(candidate, job)
            solution = solves.within_or_more(candidate, room, job)
            if not splice.is_local(solution.schedule):
                context.history.solves -= 1
                greedy = solves.within(candidate, room, dataclasses.replace(job, gap=math.inf))
                solution = dataclasses.replace(greedy, lower_bound=solution.lower_bound)
        plan = self._as_plan(key or request, splice, solution, device)
        self._plans.append(plan)
        self.latest = plan
        return plan

    def _measure(
        self, rehearsal: Rehearsal, drive: Drive, device: torch.device, outside: int
    ) -> Splice:
        passes: list[Pass] = []
        marks: list[Mark] = []
        missing: list[str] = []

        def step(read: Callable[[], None] | None) -> None:
            def mark(event: str, visit: Visit | None = None) -> None:
                if read is not None:
                    read()
                    marks.append((event, visit))

            def start(prefix: Hashable) -> Pass:
                passes.append(Pass(device, {}, mark if read else None, prefix))
                return passes[-1]

            def forward() -> Any:
                with _NoLayerDrop():
                    return drive(start)

            found = rehearsal.step(forward, lambda: mark("turn"))
            mark("end")
            missing[:] = (n.removeprefix("gradient of ") for n, g in found.items() if g is None)

        for _ in range(_WARM_UPS):
            before = self.parts.revision
            with rehearsal.undone():
                step(None)
            if self.parts.revision == before:
                break
        with rehearsal.undone():
            readings = devices.of(device).readings(step)

        # An expert that got no token in the survey will get some, and then a gradient.
        dynamic = tuple(f"{v.name}." for _, v in marks if v and v.profile and v.profile.is_dynamic)
        parameters = dict(self._context.model.named_parameters())
        unseen = (parameters[name] for name in missing if name.startswith(dynamic))
        late = sum(devices.of(device).footprint(weight.nbytes) for weight in unseen)
        seeds = [
            (devices.of(device).footprint(s.nbytes), s.dtype) for s in rehearsal.seeds if s.dim()
        ]
        lasting, passing = lower.loss_room(seeds)
        outside += lower.loop_scalars(devices.of(device))
        passing += sum(nbytes for nbytes, _ in seeds)
        return Splice(marks, readings, outside, late + lasting, passing)

    def _as_plan(
        self, key: Request, splice: Splice, solution: Solution, device: torch.device
    ) -> CoverPlan:
        choices = {
            visit.key: Choice(schedule, visit.lowered.problem if visit.lowered else None)
            for visit, schedule in splice.split(solution.schedule).items()
        }
        regions = [(v, v.lowered, choices[v.key].schedule) for v in splice.visits if v.lowered]

        def programs() -> dict[str, Program]:
            return {
                visit.name: rewrite(lowered, simulate(lowered.problem, schedule), {})
                for visit, lowered, schedule in regions
                if schedule
            }

        report = reports.describe(splice.graph, solution, str(device), programs)
        notes = ["Regions are not compiled."] if self._context.options.compile else []
        report = dataclasses.replace(report, opaque=self.parts.untraced(), notes=tuple(notes))
        return CoverPlan(*self._describe(key), choices, report, device)

    def _describe(self, request: Request) -> tuple[Hashable, list[Sequence[int]]]:
        model = self._context.model
        tensors = list(leaves((request.args, request.kwargs), torch.Tensor))
        conditions = (
            request.name,
            tuple(request.kwargs),
            tuple((t.dim(), t.dtype, t.device, t.requires_grad) for t in tensors),
            tuple(module.training for module in model.modules()),
            tuple((p.shape, p.dtype, p.grad_dtype, p.requires_grad) for p in model.parameters()),
            ambient_state(),
            situation(self._context.job(device_of(model, request.args, request.kwargs))),
        )
        return conditions, [tensor.shape for tensor in tensors]


class _NoLayerDrop(TorchFunctionMode):
    """A survey has to see every layer, so the single draws that skip layers come out high."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_coin = func is torch.rand and type(result) is torch.Tensor and result.numel() == 1
        return result.fill_(0.999) if is_coin else result
