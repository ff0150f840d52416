"""Checks a schedule and counts its bytes, one run at a time.

This is the judge of every plan, so it shares no code with the search.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autoremat.planner.constraints import Link, Move
from autoremat.planner.problem import Problem, Runs, Storage, runs_of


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
    moves: tuple[Move, ...] = ()
    """Those that come just before it."""
    awaits: tuple[int, ...] = ()
    """The inputs that it is the first to read since they were fetched."""
    stall: float = 0.0
    """Seconds that it waits for the link."""


@dataclass(frozen=True)
class Copy:
    """One use of the link, in seconds from the start of the step."""

    move: Move
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    """What `simulate` finds: each run with its bytes, and the totals."""

    runs: tuple[Run, ...]
    peak: int
    added_cost: float
    """Seconds spent on recomputation and in stalls."""
    kept: frozenset[int]
    """The storages that are resident at the boundary."""
    copies: tuple[Copy, ...] = ()
    """Of activations."""
    fetches: tuple[Copy, ...] = ()
    """Of weights."""
    staying: frozenset[int] = frozenset()


def simulate(problem: Problem, schedule: Sequence[int | Move]) -> Simulation:
    """Run `schedule` without data, freeing each storage as early as it allows."""
    link, order = _Link(problem, schedule), runs_of(schedule)
    if link.staying:  # The link counts their bytes.
        storages = (Storage(0) if n in link.staying else s for n, s in enumerate(problem.storages))
        problem = problem.alike(storages=tuple(storages))
    runs = tuple(_runs(problem, order, link))
    kept = frozenset(resident(problem, runs, order.index(problem.boundary)) - link.staying)
    if any(problem.storages[storage].dropped for storage in kept):
        raise ScheduleError("the schedule keeps a storage that must be recomputed")
    added = math.fsum(problem.ops[run.op].cost for run in runs if run.again)
    added += math.fsum(run.stall for run in runs)
    peak = max(run.during for run in runs)
    return Simulation(runs, peak, added, kept, (*link.copies,), (*link.fetches,), link.staying)


def _runs(problem: Problem, order: Runs, link: _Link) -> Iterator[Run]:
    storages, caps = problem.storages, {cap.op: cap.size for cap in problem.caps}
    repeats = _repeats(problem, order)
    used = [0] * (len(problem.pools) or 1)
    for number, again, frees, reserved in zip(
        order, repeats, _frees(problem, order), _reserved(problem, order), strict=True
    ):
        op = problem.ops[number]
        waiting = link.advance(number, again, frees) if link.is_used else ()
        before = used[op.pool] + link.extra_bytes
        if not again and before > caps.get(number, before):
            raise ScheduleError(f"the schedule keeps more than its cap at {op.name!r}")
        for storage in op.makes:
            used[storages[storage].pool] += storages[storage].size
        reused = next((s for s in op.reuses if s in frees), None) if op.reuses else None
        levels = list(map(operator.add, used, reserved))
        levels[op.pool] += op.workspace - (0 if reused is None else storages[reused].size)
        during = max(levels) + link.extra_bytes
        yield Run(number, again, before, during, reused, frees, reserved[op.pool], *waiting)
        spare = [storage for storage in op.makes if storages[storage].held] if again else ()
        for storage in (*frees, *spare):
            used[storages[storage].pool] -= storages[storage].size


class _Link:
    """Follows each storage to the other pool and back, and keeps the time, if that `is_used`."""

    def __init__(self, problem: Problem, schedule: Sequence[int | Move]) -> None:
        self._problem, self._entries = problem, iter(schedule)
        self._link = link = problem.link or Link(0, 1.0, ())
        moves = [entry for entry in schedule if isinstance(entry, Move)]
        self.staying = frozenset(storage for kind, storage in moves if kind == "stay")
        if not self.staying.issubset(link.weights):
            raise ScheduleError("the schedule has a storage stay that is no parked weight")
        if moves and problem.link is None:
            raise ScheduleError("the schedule offloads, and there is nowhere to offload to")
        last = next((e for e in reversed(schedule) if getattr(e, "kind", "") != "stay"), None)
        if isinstance(last, Move):
            raise ScheduleError("the schedule ends in a move")
        self.is_used = bool(moves or link.weights)
        self.extra_bytes = sum(problem.storages[storage].size for storage in self.staying)
        """Those of the weights that stay, less those of the storages that are away."""
        self.copies, self.fetches = list[Copy](), list[Copy]()
        self._fetched = set(link.weights) - self.staying
        self._movable, self._room = set(link.storages), link.capacity
        self._now, self._busy_until = 0.0, {"send": 0.0, "fetch": 0.0}
        self._resident: set[int] = set()
        self._away: set[int] = set()
        self._sent: set[int] = set()
        self._rerun: set[int] = set()
        self._leaving: dict[int, float] = {}
        self._arriving: dict[int, float] = {}
        self._in_backward = False

    def advance(
        self, number: int, again: bool, frees: Sequence[int]
    ) -> tuple[tuple[Move, ...], tuple[int, ...], float]:
        """Make the next run and the moves before it. Returns its `moves`, `awaits` and `stall`."""
        op, start, moves = self._problem.ops[number], self._now, list[Move]()
        while isinstance(move := next(self._entries), Move):
            # Memory is counted at runs, so a fetch must not come ahead of the drop it needs.
            if move.kind == "drop" and moves and moves[-1].kind == "fetch":
                raise ScheduleError(f"the schedule fetches before it drops, at {op.name!r}")
            if move.kind != "stay":
                self._move(move)
                moves.append(move)
        if not self._away.isdisjoint(op.reads):
            raise ScheduleError(f"{op.name!r} reads a storage that has not been fetched")
        if again and not self._sent.isdisjoint(op.makes):
            raise ScheduleError(f"{op.name!r} is both offloaded and recomputed")
        if not self._leaving.keys().isdisjoint(frees):
            raise ScheduleError(f"{op.name!r} frees a storage that is still being sent")
        awaits = tuple(storage for storage in op.reads if storage in self._arriving)
        ready = max([self._now, *map(self._arriving.pop, awaits)])
        self._now = ready + op.cost
        for weight in self._fetched.intersection(op.makes):
            self._arriving[weight] = self._copy(Move("fetch", weight), self.fetches)
        self._resident.update(op.makes)
        self._resident.difference_update(frees)
        self._rerun.update(op.makes if again else ())
        self._in_backward |= number == self._problem.boundary
        return tuple(moves), awaits, ready - start

    def _copy(self, move: Move, copies: list[Copy]) -> float:
        """Returns when it ends."""
        start = max(self._now, self._busy_until[move.kind])
        seconds = self._link.seconds(self._problem.storages[move.storage].size)
        end = self._busy_until[move.kind] = start + seconds
        copies.append(Copy(move, start, end))
        return end

    def _move(self, move: Move) -> None:
        kind, storage = move
        size = self._problem.storages[storage].size if storage in self._movable else 0
        is_sent, is_here = storage in self._sent, storage in self._resident
        may_leave = storage in self._movable and storage not in self._rerun
        if kind == "send" and is_here and may_leave and not is_sent:
            self._leaving[storage] = self._copy(move, self.copies)
            self._sent.add(storage)
            self._room -= size
        elif kind == "drop" and is_here and is_sent and storage not in self._arriving:
            self._now = max(self._now, self._leaving.pop(storage, 0.0))
            self._resident.remove(storage)
            self._away.add(storage)
            self.extra_bytes -= size
        elif kind == "fetch" and storage in self._away and self._in_backward:
            self._arriving[storage] = self._copy(move, self.copies)
            self._away.remove(storage)
            self._resident.add(storage)
            self.extra_bytes += size
        else:
            raise ScheduleError(f"the schedule cannot {kind} storage {storage} where it does")
        if self._room < 0:
            raise ScheduleError("the schedule offloads more than the host's pool holds")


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


def resident(problem: Problem, runs: Sequence[Run], position: int) -> set[int]:
    """The storages that take memory as the run at `position` starts."""
    found: set[int] = set()
    for at, run in enumerate(runs[: position + 1]):
        for kind, storage in run.moves:
            (found.discard if kind == "drop" else found.add)(storage)
        if at < position:
            found.update(problem.ops[run.op].makes)
            found.difference_update(run.frees)
    return found


def _repeats(problem: Problem, schedule: Sequence[int]) -> list[bool]:
    """For each run, whether it is a recomputation. Checks that all may run where they do."""
    windows = collections.defaultdict(list)
    for window in problem.windows:
        for number in window.ops:
            windows[number].append(window)
    done, made = set[int](), set[int]()
    repeats = []
    for number in schedule:
        if not 0 <= number < len(problem.ops):
            raise ScheduleError(f"the schedule runs operator {number}, which does not exist")
        op, again = problem.ops[number], number in done
        if again and not op.recomputable:
            raise ScheduleError(f"operator {number} ({op.name!r}) cannot be recomputed")
        if not made.issuperset(op.reads):
            raise ScheduleError(f"operator {number} ({op.name!r}) runs before its inputs exist")
        for window in windows[number] if again else ():
            if not any(start in done and stop not in done for start, stop in window.spans):
                raise ScheduleError(f"the schedule recomputes {op.name!r} {window.cause}")
        repeats.append(again)
        done.add(number)
        made.update(op.makes)
    if len(done) != len(problem.ops):
        raise ScheduleError(f"the schedule leaves out {len(problem.ops) - len(done)} operators")
    effects = [n for n in dict.fromkeys(schedule) if problem.ops[n].ordered]
    if effects != sorted(effects):
        raise ScheduleError("the schedule reorders operators that have effects")
    return repeats


def _frees(problem: Problem, schedule: Sequence[int]) -> list[tuple[int, ...]]:
    """For each run, the storages that it is the last to touch before they are made again."""
    held = {number for number, storage in enumerate(problem.storages) if storage.held}
    wanted: set[int] = set()
    frees = []
    for number in reversed(schedule):
        op = problem.ops[number]
        unwanted = [s for s in (*op.reads, *op.makes) if s not in wanted and s not in held]
        frees.append(tuple(unwanted))
        wanted.difference_update(op.makes)
        wanted.update(op.reads)
    return frees[::-1]
