"""`constrain`: adds to a lowered graph the rules that come from outside it."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from functools import cached_property

import torch

from autoremat.ir import operators
from autoremat.ir.graph import JointGraph
from autoremat.passes.lowering import updates
from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.lowering.reserves import larger_outside_loss, without_outside_loss
from autoremat.passes.variants.changes import Variant
from autoremat.planner.constraints import Reserve
from autoremat.planner.problem import Problem
from autoremat.planner.solver import required
from autoremat.planning import offload
from autoremat.planning.job import Allowance, Job
from autoremat.policies import pins
from autoremat.policies.pins import Pins
from autoremat.values.update import Update

_NUMBERS = "numbers that the trace keeps"
_IN_A_HOOK = Update(copies=3, extra=0, early=True)
"""Nothing is known of that optimizer. Adam needs two copies, and one more for weight decay."""


@dataclass(frozen=True)
class Candidate:
    """One variant of a step, ready to solve. The user's pins stay apart, to take their blame."""

    source: Lowered
    pins: Pins | None = None
    variant: Variant = ()

    @cached_property
    def problem(self) -> Problem:
        return self.source.problem if self.pins is None else self.pins.on(self.source.problem)


def constrain(lowered: Lowered, job: Job, variant: Variant = ()) -> Candidate:
    """The rules that hold with or without a plan: a forward that has run, other ranks, pins."""
    lowered = lowered if job.kept is None else lowered.resuming_from(job.kept)
    if job.is_loss_seen:
        lowered = dataclasses.replace(lowered, problem=without_outside_loss(lowered.problem))
    lowered = job.setting.constrain(lowered)
    found, policy = None, job.options.policy
    # Under pins there are no variants. An unexpected backward pass may leave out all of a pin.
    with contextlib.suppress(*[ValueError] * (job.kept is not None)):
        if not variant and pins.are_needed(lowered.origins, policy):
            found = pins.resolve(job.model, lowered.graph, policy)
    return Candidate(lowered, found, variant)


def with_room(candidate: Candidate, job: Job, room: Allowance) -> Candidate:
    """The rest of what the budget has to cover: the update, other calls, and fuller devices."""
    lowered, update = candidate.source, job.options.update
    if update is not None:
        lowered = updates.with_update(lowered, update, required(candidate.problem))
    elif job.hooks_free:
        lowered = updates.with_update(lowered, _IN_A_HOOK, required(candidate.problem), job.hooked)
    less = [Reserve(n, 0, None, "a fuller device", pool) for pool, n in enumerate(room.less) if n]
    start = 0 if job.kept is None else lowered.problem.boundary
    others = [Reserve(job.besides, start, None, "the step's other calls")] if job.besides else []
    loss = larger_outside_loss(lowered.problem, *job.loss)
    lowered = lowered.constrained(reserves=[*less, *others, *loss])
    if job.options.offload or job.assumed_pool:
        pinned = lowered.unmovable.union(
            lowered.fetched, candidate.pins.dropped if candidate.pins else ()
        )
        names = enumerate(lowered.names)
        free = (
            n
            for n, name in names
            if n not in pinned and (job.kept is None or name in job.offloaded)
        )
        lowered = dataclasses.replace(lowered, problem=offload.linked(lowered.problem, job, free))
    if lowered.fetched:
        problem = offload.with_weights(lowered.problem, job, lowered.fetched)
        lowered = dataclasses.replace(lowered, problem=problem)
    return (
        candidate if lowered is candidate.source else dataclasses.replace(candidate, source=lowered)
    )


def left_by_tracing(joint: JointGraph, job: Job) -> list[Reserve]:
    """Tracing `x * 2` leaves a tensor on the host for the 2. Older plans have no room for those."""
    stored = job.options.plan
    is_older = stored is not None and all(r.cause != _NUMBERS for r in stored._problem.reserves)
    calls = (node for node in joint.forward if node in joint.computations)
    scaling = (node for node in calls if operators.name(node.target).rstrip("_") in ("div", "mul"))  # type: ignore[arg-type]
    count = sum(not all(map(joint.values.__contains__, node.args)) for node in scaling)
    is_counted = count and job.device.is_host and not is_older
    return [Reserve(torch.float64.itemsize * count, 0, None, _NUMBERS)] if is_counted else []
