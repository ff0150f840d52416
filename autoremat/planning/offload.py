"""Gives a problem its link, if the user allows offload or has parked weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

from autoremat.devices.homes import residents
from autoremat.devices.pool import Pool
from autoremat.planner.constraints import Link
from autoremat.planner.problem import Problem
from autoremat.planning.job import Job, Solved
from autoremat.values.offload import Offload
from autoremat.values.text import format_bytes

_NOTABLE = 0.05


def pool_of(job: Job) -> Pool | None:
    offload, pools = job.options.offload, job.history.pools
    if offload is None or job.runs_as_written:
        return None
    if job.device not in pools:
        pools[job.device] = job.device.pool(offload)
    return pools[job.device]


def linked(problem: Problem, job: Job, storages: Iterable[int]) -> Problem:
    """Those of `storages` that are activations may be offloaded."""
    pool = job.assumed_pool or pool_of(job)
    is_possible = job.setting.can_offload and not problem.pools
    if pool is None or (job.assumed_pool and not is_possible):
        return problem
    if not is_possible:
        raise NotImplementedError(
            "offload= does not work in a pipeline's stage, or for a model that is spread over "
            "several devices. Leave it out, or shard the model with fully_shard."
        )
    movable = (
        number
        for number in storages
        if problem.producer[number] < problem.boundary
        and problem.storages[number].size
        and not problem.storages[number].held
    )
    return dataclasses.replace(
        problem, link=Link(pool.capacity, pool.speed, (*movable,), pool.latency)
    )


def with_weights(problem: Problem, job: Job, weights: Collection[int]) -> Problem:
    """No operator writes over one of them, since that copy may be the one that stays."""
    if problem.pools or problem.caps:
        raise NotImplementedError(
            "Parked weights do not work in a pipeline's stage, or in a model that is spread over "
            "several devices. Move the model with to() instead."
        )
    device, link = job.device, problem.link
    if link is None:
        pools = [device.pool(Offload())] if device.is_estimate else residents(device.place).shelves
        slowest = min(pools, key=lambda pool: pool.speed)
        link = Link(0, slowest.speed, (), slowest.latency)
    ops = (
        dataclasses.replace(op, reuses=tuple(s for s in op.reuses if s not in weights))
        if op.reuses
        else op
        for op in problem.ops
    )
    link = dataclasses.replace(link, weights=(*weights,))
    return dataclasses.replace(problem, ops=tuple(ops), link=link)


def is_reserved(solved: Solved) -> bool:
    """Whether the host has given what the plan offloads. If not, the pool has shrunk."""
    pool, storages = pool_of(solved.job), solved.candidate.problem.storages
    sent = (move.storage for move in solved.solution.moves if move.kind == "send")
    nbytes = sum(storages[storage].size for storage in sent)
    return pool is None or not solved.job.is_run or pool.reserve(nbytes)


def without_limit(job: Job) -> Job:
    """For finding the least peak that offload would reach, which no speed changes."""
    return dataclasses.replace(job, assumed_pool=Pool(1 << 50, 1.0, 0.0))


def advice(least: float, minimum: int) -> Collection[str]:
    is_worthwhile = least < (1 - _NOTABLE) * minimum
    return [f"With offload=True it would be {format_bytes(int(least))}."] if is_worthwhile else []
