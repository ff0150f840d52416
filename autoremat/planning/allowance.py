"""`allowance`: the user's budget in bytes, for a given graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import torch

from autoremat import devices
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import required
from autoremat.planning import resident
from autoremat.planning.constraints import Candidate
from autoremat.planning.job import Allowance, Job, Solved


def situation(job: Job) -> Hashable:
    """Plans made in different situations have different allowances."""
    kind, device, history = job.options.limit.kind, job.device, job.history
    libraries = device.settle()
    if kind == "auto":
        return device.identity(), *(on_device(job, each) for each in history.free or [device])
    history.libraries += libraries if kind in ("bytes", "total", "share") else 0
    held = resident.total_bytes(job.model, job.options.optimizer, device) if kind == "total" else 0
    return device.identity(), history.libraries, held


def allowance(traced: Candidate, job: Job) -> Allowance:
    room, libraries = _in_all(traced, job), job.history.libraries
    if room.step is None or job.allowance or job.earlier_budget or not libraries:
        return room
    return dataclasses.replace(room, step=room.step - libraries, libraries=libraries)


def _in_all(traced: Candidate, job: Job) -> Allowance:
    limit, history = job.options.limit, job.history
    if job.allowance is not None:
        return job.allowance
    if job.runs_as_written:
        return Allowance(simulate(traced.problem, required(traced.problem)).peak)
    if limit.kind == "min":
        return Allowance(None)
    if limit.kind == "share" and history.declared is None:
        besides = job.besides if job.kept is None else 0  # A step that has begun has its size.
        share = int(limit.amount * (traced.source.unplanned_peak + besides))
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


def without_graph(job: Job, several: Sequence[devices.Device]) -> int | None:
    """The bytes for a step on each device, if they do not depend on what the step is."""
    limit = job.options.limit
    for device in several:
        if limit.kind == "auto":
            device.stop_fragmenting()
        elif limit.kind in ("bytes", "total") and not job.history.solves:
            resident.mind_fragments(int(limit.amount), device)
        else:
            device.begin_step()
    situation(job)
    if limit.kind in ("auto", "total"):
        return min(on_device(job, device)[0] for device in several) - job.history.libraries
    if limit.kind == "bytes":
        return int(limit.amount) - job.history.libraries
    return job.history.declared if limit.kind == "share" else None


def on_device(job: Job, device: devices.Device, besides: int = 0) -> tuple[int, int]:
    """For "auto" or a total: the bytes left for the step, and those taken off the total."""
    total, optimizer = int(job.options.limit.amount), job.options.optimizer
    if not total and not device.is_estimate:
        earlier = job.history.free.setdefault(device, [])
        return resident.steady_free_bytes(optimizer, device, earlier), 0
    held = resident.total_bytes(job.model, optimizer, devices.of(device.place)) + besides
    if total:
        return total - held, held
    # As on a real device, the margin is a share of what the weights leave.
    weights = resident.total_bytes(job.model, None, devices.of(device.place))
    return resident.free_bytes(None, device, weights) - (held - weights), 0


def check_fits(solved: Solved) -> None:
    job, pools = solved.job, solved.candidate.problem.pools
    if job.is_run and job.kept is None:
        several = [devices.of(torch.device(name)) for name in pools] or [job.device]
        resident.check_fits(solved.solution.peak, max(several, key=lambda d: d.free_bytes()))


def fallback(room: Allowance, job: Job) -> Allowance | None:
    """More bytes for a share that a small batch cannot meet, as its gradients do not shrink:
    the same share of the largest batch so far. A share also gives way to the libraries."""
    is_share = job.options.limit.kind == "share"
    largest = job.history.declared or job.history.largest_share
    is_less = is_share and job.allowance is None and room.step is not None and room.step < largest
    return Allowance(largest) if is_less else None
