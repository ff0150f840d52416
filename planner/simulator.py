"""Checks a schedule and counts its bytes, one run at a time.

This is the judge of every plan, so it shares no code with the search.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autoremat.planner.problem import Problem


class ScheduleError(ValueError):
    """The schedule does not compute the graph."""


@dataclass(frozen=True)
class Run:
    """One run of one operator."""

    op: int
    again: bool
    before: int
    """Bytes resident as it starts."""
    during: int
    """The most bytes resident while it runs."""
    reused: int | None
    """The input whose memory its first output takes over."""
    frees: tuple[int, ...]
    """Storages that are let go when it ends, `reused` among them."""


@dataclass(frozen=True)
class Simulation:
    runs: tuple[Run, ...]
    peak: int
    added_cost: float
    """Seconds spent on recomputation."""
    kept: frozenset[int]
    """The storages that are resident at the boundary."""


def simulate(problem: Problem, schedule: Sequence[int]) -> Simulation:
    """Run `schedule` on paper, freeing each storage as early as it allows."""
    repeats = _repeats(problem, schedule)
    size = [storage.size for storage in problem.storages]
    runs = []
    resident = 0
    for number, again, frees in zip(schedule, repeats, _frees(problem, schedule), strict=True):
        op = problem.ops[number]
        reused = next((storage for storage in op.reuses if storage in frees), None)
        made = sum(size[storage] for storage in op.makes)
        during = resident + made + op.workspace - (0 if reused is None else size[reused])
        runs.append(Run(number, again, resident, during, reused, frees))
        spare = [storage for storage in op.makes if again and problem.storages[storage].held]
        resident += made - sum(size[storage] for storage in (*frees, *spare))
    added = math.fsum(problem.ops[run.op].cost for run in runs if run.again)
    return Simulation(tuple(runs), max(run.during for run in runs), added, _kept(problem, runs))


def _kept(problem: Problem, runs: Sequence[Run]) -> frozenset[int]:
    kept: set[int] = set()
    for run in runs:
        if run.op == problem.boundary:
            break
        kept.update(problem.ops[run.op].makes)
        kept.difference_update(run.frees)
    if any(problem.storages[storage].dropped for storage in kept):
        raise ScheduleError("the schedule keeps a storage that must be recomputed")
    return frozenset(kept)


def _repeats(problem: Problem, schedule: Sequence[int]) -> list[bool]:
    done: set[int] = set()
    repeats = []
    for number in schedule:
        if not 0 <= number < len(problem.ops):
            raise ScheduleError(f"the schedule runs operator {number}, which does not exist")
        op = problem.ops[number]
        if number in done and not op.recomputable:
            raise ScheduleError(f"operator {number} ({op.name!r}) cannot be recomputed")
        if any(problem.producer[storage] not in done for storage in op.reads):
            raise ScheduleError(f"operator {number} ({op.name!r}) runs before its inputs exist")
        repeats.append(number in done)
        done.add(number)
    if len(done) != len(problem.ops):
        raise ScheduleError(f"the schedule leaves out {len(problem.ops) - len(done)} operators")
    effects = [n for n in dict.fromkeys(schedule) if problem.ops[n].ordered]
    if effects != sorted(effects):
        raise ScheduleError("the schedule reorders operators that have effects")
    return repeats


def _frees(problem: Problem, schedule: Sequence[int]) -> list[tuple[int, ...]]:
    wanted: set[int] = set()
    frees = []
    for number in reversed(schedule):
        op = problem.ops[number]
        frees.append(
            tuple(
                storage
                for storage in (*op.reads, *op.makes)
                if storage not in wanted and not problem.storages[storage].held
            )
        )
        wanted.difference_update(op.makes)
        wanted.update(op.reads)
    return frees[::-1]
