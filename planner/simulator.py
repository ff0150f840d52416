"""Checks a schedule and counts its bytes, one run at a time.

This is the judge of every plan, so it shares no code with the search.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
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
    """Bytes of storages resident in its pool as it starts."""
    during: int
    """The most bytes in any one pool while it runs."""
    reused: int | None
    """The input whose memory its first output takes over."""
    frees: tuple[int, ...]
    """Storages that are let go when it ends, `reused` among them."""
    reserved: int = 0
    """Bytes of the reserves in its pool."""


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
    _check_windows(problem, schedule)
    storages, caps = problem.storages, {cap.op: cap.size for cap in problem.caps}
    runs = []
    resident = [0] * (len(problem.pools) or 1)
    for number, again, frees, reserved in zip(
        schedule, repeats, _frees(problem, schedule), _reserved(problem, schedule), strict=True
    ):
        op = problem.ops[number]
        before = resident[op.pool]
        if not again and before > caps.get(number, before):
            raise ScheduleError(f"the schedule keeps more than its cap at {op.name!r}")
        for storage in op.makes:
            resident[storages[storage].pool] += storages[storage].size
        reused = next((storage for storage in op.reuses if storage in frees), None)
        levels = [held + more for held, more in zip(resident, reserved, strict=True)]
        levels[op.pool] += op.workspace - (0 if reused is None else storages[reused].size)
        runs.append(Run(number, again, before, max(levels), reused, frees, reserved[op.pool]))
        spare = [storage for storage in op.makes if again and storages[storage].held]
        for storage in (*frees, *spare):
            resident[storages[storage].pool] -= storages[storage].size
    added = math.fsum(problem.ops[run.op].cost for run in runs if run.again)
    return Simulation(tuple(runs), max(run.during for run in runs), added, _kept(problem, runs))


def _reserved(problem: Problem, schedule: Sequence[int]) -> Iterator[list[int]]:
    """For each run, the reserved bytes by pool. The list is the same one each time."""
    starting, stopping = collections.defaultdict(list), collections.defaultdict(list)
    for reserve in problem.reserves:
        starting[reserve.start].append(reserve)
        stopping[reserve.stop].append(reserve)
    levels = [0] * (len(problem.pools) or 1)
    for number in schedule:
        for reserve in starting.pop(number, ()):
            levels[reserve.pool] += reserve.size
        yield levels
        for reserve in stopping.pop(number, ()):
            if reserve.start in starting:
                raise ScheduleError(f"the reserve for {reserve.cause!r} ends before it starts")
            levels[reserve.pool] -= reserve.size


def _check_windows(problem: Problem, schedule: Sequence[int]) -> None:
    windows = collections.defaultdict(list)
    for window in problem.windows:
        for number in window.ops:
            windows[number].append(window)
    done: set[int] = set()
    for number in schedule if windows else ():
        for window in windows[number] if number in done else ():
            if not any(start in done and stop not in done for start, stop in window.spans):
                name = problem.ops[number].name
                raise ScheduleError(f"the schedule recomputes {name!r} {window.cause}")
        done.add(number)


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
