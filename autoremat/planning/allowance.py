"""`allowance`: the user's budget in bytes, for a given graph."""

from __future__ import annotations

import torch

from autoremat import devices
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import required
from autoremat.planning import resident
from autoremat.planning.constraints import Candidate, Source
from autoremat.planning.job import Allowance, Job


def situation(job: Job) -> int:
    """Plans made in different situations have different allowances."""
    counts_gradients = job.options.limit.kind in ("total", "auto")
    return resident.gradient_bytes(job.model, job.device) if counts_gradients else 0


def allowance(traced: Candidate[Source], job: Job) -> Allowance:
    limit, history = job.options.limit, job.history
    if job.allowance is not None:
        return job.allowance
    if job.runs_as_written:
        return Allowance(simulate(traced.problem, required(traced.problem)).peak)
    if limit.kind == "min":
        return Allowance(None)
    if limit.kind == "share" and history.declared is None:
        share = int(limit.amount * traced.source.graph.unplanned.peak)
        history.largest_share = max(history.largest_share, share)
        return Allowance(share)
    if job.earlier_budget is not None:
        return Allowance(job.earlier_budget)
    if limit.kind in ("share", "bytes"):
        return Allowance(history.declared if limit.kind == "share" else int(limit.amount))
    several = [devices.of(torch.device(name)) for name in traced.problem.pools]
    rooms = [on_device(job, device) for device in several or [job.device]]
    step, held = max(rooms)
    return Allowance(step, held, tuple(step - own for own, _ in rooms))


def on_device(job: Job, device: devices.Device, besides: int = 0) -> tuple[int, int]:
    """For "auto" or a total: the bytes left for the step, and those taken off the total."""
    total, optimizer = int(job.options.limit.amount), job.options.optimizer
    if not total and not device.is_estimate:
        return resident.free_bytes(optimizer, device), 0
    held = resident.total_bytes(job.model, optimizer, devices.of(device.place)) + besides
    return (total or resident.free_bytes(None, device)) - held, held if total else 0


def fallback(room: Allowance, job: Job) -> Allowance | None:
    """More bytes for a share that a small batch cannot meet, as its gradients do not shrink:
    the same share of the largest batch so far."""
    largest = job.history.largest_share
    is_less = job.allowance is None and room.step is not None and 0 <= room.step < largest
    return Allowance(largest) if is_less else None
