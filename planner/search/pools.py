"""A step on several devices, as one problem for each.

An operator that can be recomputed touches one pool only, and first runs keep their order. So no
pool's choices change another's memory: the best schedules merge, and the bounds add up.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable

from autoremat.planner.problem import Problem, Runs, Storage


def split(problem: Problem) -> list[Problem]:
    """For each pool, the problem in which the others take no memory and recompute nothing."""
    if len(problem.pools) < 2:
        return [problem]
    return [_only(problem, pool) for pool in range(len(problem.pools))]


def _only(problem: Problem, pool: int) -> Problem:
    ops = tuple(
        dataclasses.replace(op, pool=0)
        if op.pool == pool
        else dataclasses.replace(op, workspace=0, recomputable=False, reuses=(), pool=0)
        for op in problem.ops
    )
    storages = tuple(
        dataclasses.replace(storage, pool=0) if storage.pool == pool else Storage(0, storage.held)
        for storage in problem.storages
    )
    return Problem(
        ops,
        storages,
        problem.boundary,
        tuple(dataclasses.replace(r, pool=0) for r in problem.reserves if r.pool == pool),
        tuple(cap for cap in problem.caps if problem.ops[cap.op].pool == pool),
        problem.windows,
    )


def part_of(schedule: Runs, part: Problem) -> Runs:
    """`schedule` with only the recomputations that `part` decides."""
    firsts = {op: position for position, op in reversed([*enumerate(schedule)])}
    return tuple(
        op for at, op in enumerate(schedule) if firsts[op] == at or part.ops[op].recomputable
    )


def merged(schedules: Iterable[Runs]) -> Runs:
    """One schedule from those of the parts, whose first runs are in one order."""
    after: dict[int, list[int]] = collections.defaultdict(list)
    for schedule in schedules:
        done: dict[int, None] = {}
        for op in schedule:
            if op in done:
                after[next(reversed(done))].append(op)
            done.setdefault(op)
    return tuple(op for first in done for op in (first, *after[first]))
