"""`make_guide`: the passes from a step on the tape to the tape's plan for the next ones."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from autoremat import reports
from autoremat.passes.emit.guide import Guide, guide
from autoremat.passes.lowering.lower import lower
from autoremat.passes.lowering.taped import TapedStep, held_by_python, on_the_tape
from autoremat.planner.simulator import simulate
from autoremat.planning import offload, solves
from autoremat.planning.allowance import allowance
from autoremat.planning.constraints import constrain, with_room
from autoremat.planning.job import Allowance, History, Job
from autoremat.reports import PlanReport
from autoremat.values.budgets import BudgetError

_NOTE = "On the tape, times are estimated from each operator's FLOPs and bytes."


@dataclass(frozen=True)
class Guided:
    """The tape's plan, and its report."""

    guide: Guide
    report: PlanReport
    refusal: BudgetError | None
    """Given if the budget cannot be met. The guide then has the least peak."""


def make_guide(step: TapedStep, job: Job, online_peak: int) -> Guided:
    """`online_peak` is what the step took with no plan, as every first step has to."""
    with job.history.progress.shown():
        found = constrain(on_the_tape(lower(step.joint, job.device), step), job)
        traced = dataclasses.replace(found, source=held_by_python(found.source, step))
        room, refusal = allowance(traced, job), None
        candidate = with_room(traced, job, room)
        try:
            solution = solves.within_or_more(candidate, room, job)
        except BudgetError as error:
            has_fitted, room = online_peak <= (room.step or 0), Allowance(None)
            solution = solves.within(candidate, room, job)
            minimum, text = error.minimum + max(online_peak - solution.budget, 0), [str(error)]
            if minimum > error.minimum:
                text += [f"A first step on the tape has no plan yet, and needs {minimum} bytes."]
            if job.options.offload is None:
                lean = dataclasses.replace(
                    offload.without_limit(job), gap=math.inf, history=History()
                )
                least = solves.within(with_room(traced, lean, room), room, lean).budget
                text += offload.advice(least, error.minimum)
            refusal = None if has_fitted else BudgetError(" ".join(text), minimum)
        is_strict = room.step is None or job.options.policy is not None
        simulation = simulate(candidate.problem, solution.schedule)
        emitted = guide(step, candidate.source, simulation, is_strict)
    lowered = dataclasses.replace(candidate.source, traced=traced.source)
    report = reports.describe(lowered.graph, solution, job.device.name)
    return Guided(emitted, dataclasses.replace(report, notes=(_NOTE,)), refusal)
