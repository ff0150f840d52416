"""`make_guide`: the passes from a recorded step to the tape's plan for the next ones."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from autoremat import reports
from autoremat.passes.emit.guide import Guide, guide
from autoremat.passes.lowering.recording import Recorded, Recording
from autoremat.planner.simulator import simulate
from autoremat.planning import offload, solves
from autoremat.planning.allowance import allowance
from autoremat.planning.constraints import Candidate
from autoremat.planning.job import Job
from autoremat.policies import pins
from autoremat.reports import PlanReport

_NOTE = "On the tape, times are estimated from each operator's FLOPs and bytes."


@dataclass(frozen=True)
class Guided:
    guide: Guide
    report: PlanReport


def make_guide(recording: Recording, job: Job) -> Guided:
    policy = job.options.policy
    with job.history.progress.shown():
        recorded = Recorded(recording)
        found = None if policy is None else pins.resolve(job.model, recorded.data_flow, policy)
        pinned = found.dropped if found else ()
        movable = (storage for storage in recorded.movable if storage not in pinned)
        recorded = recorded.with_problem(offload.linked(recorded.problem, job, movable))
        candidate = Candidate(recorded, found)
        room = allowance(candidate, job)
        solution = solves.within_or_more(candidate, room, job)
        simulation = simulate(candidate.problem, solution.schedule)
        emitted = guide(recorded, simulation, is_strict=room.step is None or policy is not None)
    report = reports.describe(recorded.graph, solution, job.device.name)
    return Guided(emitted, dataclasses.replace(report, notes=(_NOTE,)))
