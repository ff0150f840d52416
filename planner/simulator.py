"""Checks a schedule and counts its bytes, one run at a time.

This is the judge of every plan, so it shares no code with the search.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autoremat.planner.constraints import Move
from autoremat.planner.problem import Problem, Storage, runs_of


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
    staying = frozenset(e.storage for e in schedule if isinstance(e, Move) and e.kind == "stay")
    if not staying.issubset(weights := problem.link.weights if problem.link else ()):
        raise ScheduleError("the schedule has a storage stay that is no parked weight")
    stays = sum(problem.storages[storage].size for storage in staying)
    if staying:
        storages = (Storage(0) if n in staying else s for n, s in enumerate(problem.storages))
        problem = dataclasses.replace(problem, storages=tuple(storages))
    runs = _runs(problem, runs_of(schedule))
    added = math.fsum(problem.ops[run.op].cost for run in runs if run.again)
    copies: Sequence[Sequence[Copy]] = (), ()
    if weights or len(runs) < len(schedule):
        link = _Link(problem, staying, stays)
        runs = [link.run(run, moves) for run, moves in zip(runs, _moves(schedule), strict=True)]
        added, copies = added + math.fsum(run.stall for run in runs), (link.copies, link.fetches)
    peak, kept = max(run.during for run in runs), _kept(problem, runs) - staying
    return Simulation(tuple(runs), peak, added, kept, (*copies[0],), (*copies[1],), staying)


def _runs(problem: Problem, schedule: Sequence[int]) -> list[Run]:
    repeats = _repeats(problem, schedule)
    _check_windows(problem, schedule)
    storages, caps = problem.storages, {cap.op: cap.size for cap in problem.caps}
    runs = []
    used = [0] * (len(problem.pools) or 1)
    for number, again, frees, reserved in zip(
        schedule, repeats, _frees(problem, schedule), _reserved(problem, schedule), strict=True
    ):
        op = problem.ops[number]
        before = used[op.pool]
        if not again and before > caps.get(number, before):
            raise ScheduleError(f"the schedule keeps more than its cap at {op.name!r}")
        for storage in op.makes:
            used[storages[storage].pool] += storages[storage].size
        reused = next((storage for storage in op.reuses if storage in frees), None)
        levels = [held + more for held, more in zip(used, reserved, strict=True)]
        levels[op.pool] += op.workspace - (0 if reused is None else storages[reused].size)
        runs.append(Run(number, again, before, max(levels), reused, frees, reserved[op.pool]))
        spare = [storage for storage in op.makes if again and storages[storage].held]
        for storage in (*frees, *spare):
            used[storages[storage].pool] -= storages[storage].size
    return runs


def _moves(schedule: Sequence[int | Move]) -> list[list[Move]]:
    """For each run, those before it."""
    moves: list[list[Move]] = [[]]
    for entry in schedule:
        if not isinstance(entry, Move):
            moves.append([])
        elif entry.kind != "stay":
            moves[-1].append(entry)
    if moves.pop():
        raise ScheduleError("the schedule ends in a move")
    return moves


class _Link:
    """Follows each storage to the other pool and back, and keeps the time."""

    def __init__(self, problem: Problem, staying: frozenset[int], stays: int) -> None:
        """The weights that are `staying` take `stays` bytes."""
        if problem.link is None:
            raise ScheduleError("the schedule offloads, and there is nowhere to offload to")
        self._problem, self._link = problem, problem.link
        self.copies, self.fetches = list[Copy](), list[Copy]()
        self._fetched = set(problem.link.weights) - staying
        self._movable, self._room = set(problem.link.storages), problem.link.capacity
        self._now, self._busy_until = 0.0, {"send": 0.0, "fetch": 0.0}
        self._resident: set[int] = set()
        self._away: set[int] = set()
        self._sent: set[int] = set()
        self._rerun: set[int] = set()
        self._leaving: dict[int, float] = {}
        self._arriving: dict[int, float] = {}
        self._away_bytes, self._in_backward = -stays, False

    def run(self, run: Run, moves: Sequence[Move]) -> Run:
        op, start = self._problem.ops[run.op], self._now
        for earlier, move in zip((None, *moves), moves, strict=False):
            # Memory is counted at runs, so a fetch must not come ahead of the drop it needs.
            if earlier is not None and (earlier.kind, move.kind) == ("fetch", "drop"):
                raise ScheduleError(f"the schedule fetches before it drops, at {op.name!r}")
            self._move(move)
        if not self._away.isdisjoint(op.reads):
            raise ScheduleError(f"{op.name!r} reads a storage that has not been fetched")
        if run.again and not self._sent.isdisjoint(op.makes):
            raise ScheduleError(f"{op.name!r} is both offloaded and recomputed")
        if any(storage in self._leaving for storage in run.frees):
            raise ScheduleError(f"{op.name!r} frees a storage that is still being sent")
        awaits = tuple(storage for storage in op.reads if storage in self._arriving)
        self._now = max([self._now, *map(self._arriving.pop, awaits)])
        stall, away = self._now - start, self._away_bytes
        self._now += op.cost
        for weight in self._fetched.intersection(op.makes):
            self._arriving[weight] = self._copy(Move("fetch", weight), self.fetches)
        self._resident.update(op.makes)
        self._resident.difference_update(run.frees)
        self._rerun.update(op.makes if run.again else ())
        self._in_backward |= run.op == self._problem.boundary
        memory = {"before": run.before - away, "during": run.during - away}
        return dataclasses.replace(run, **memory, moves=(*moves,), awaits=awaits, stall=stall)  # type: ignore[arg-type]

    def _copy(self, move: Move, copies: list[Copy]) -> float:
        """Returns when it ends."""
        start, size = (
            max(self._now, self._busy_until[move.kind]),
            self._problem.storages[move.storage].size,
        )
        end = self._busy_until[move.kind] = start + self._link.seconds(size)
        copies.append(Copy(move, start, end))
        return end

    def _move(self, move: Move) -> None:
        kind, storage = move
        is_sent, is_here = storage in self._sent, storage in self._resident
        is_allowed = {
            "send": is_here and storage in self._movable and storage not in self._rerun,
            "drop": is_here and is_sent and storage not in self._arriving,
            "fetch": storage in self._away and self._in_backward,
        }
        if not is_allowed[kind] or (kind == "send" and is_sent):
            raise ScheduleError(f"the schedule cannot {kind} storage {storage} where it does")
        size = self._problem.storages[storage].size
        if kind == "drop":
            self._now = max(self._now, self._leaving.pop(storage, 0.0))
            self._resident.remove(storage)
            self._away.add(storage)
            self._away_bytes += size
            return
        end = self._copy(move, self.copies)
        if kind == "fetch":
            self._arriving[storage] = end
            self._away.remove(storage)
            self._resident.add(storage)
            self._away_bytes -= size
            return
        self._leaving[storage] = end
        self._sent.add(storage)
        self._room -= size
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


def _kept(problem: Problem, runs: Sequence[Run]) -> frozenset[int]:
    turn = next(at for at, run in enumerate(runs) if run.op == problem.boundary)
    kept = resident(problem, runs, turn)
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
