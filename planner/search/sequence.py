"""A schedule that is edited in place, for the annealer: runs, and the copies that they pass on.

Each making of a storage is a copy with its own readers. `levels[2 * i]` is the bytes resident in
front of run i, and `levels[2 * i + 1]` the bytes while it runs. The count is never below the
simulator's. It can be above, where two copies of one storage have come to overlap.
"""

from __future__ import annotations

import bisect
import itertools
import operator

import numpy as np

from autoremat.planner.problem import Runs
from autoremat.planner.search import order
from autoremat.planner.search.timeline import Tables

AT = operator.attrgetter("at")
_OUTSIDE = -1
"""In place of a storage's number, for a reserve or what is held."""


class Run:
    __slots__ = ("after", "at", "before", "inputs", "op", "outputs", "reuse", "scratch", "stays")

    def __init__(self, op: int, at: float, scratch: int, reuse: int | None) -> None:
        self.op, self.scratch, self.reuse = op, scratch, reuse
        self.at: int = at  # type: ignore[assignment]
        """Its position. That of a run which is only proposed lies between two others."""
        self.inputs: dict[int, Copy] = {}
        self.outputs: list[Copy] = []
        self.after: list[Run] = []
        self.before: list[Run] = []
        """What it has to follow and to precede, other than for the copies."""
        self.stays = False
        """Whether it is a first run that no later one can stand in for."""

    def follow(self, earlier: Run) -> None:
        self.after.append(earlier)
        earlier.before.append(self)


class Copy:
    __slots__ = ("last", "maker", "readers", "size", "storage")

    def __init__(self, storage: int, size: int, maker: Run) -> None:
        self.storage, self.size, self.maker = storage, size, maker
        self.readers: list[Run] = []
        self.last = maker

    def end(self, last: Run) -> int:
        """The last level that it counts in, if `last` is the last run to touch it."""
        return 2 * last.at + (last.reuse != self.storage)


class Sequence:
    def __init__(self, tables: Tables, schedule: Runs, budget: int, reorders: bool) -> None:
        self.tables, self.budget, self.reorders = tables, budget, reorders
        problem = tables.problem
        self.runs: list[Run] = []
        self.runs_of: list[list[Run]] = [[] for _ in problem.ops]
        self.copies: list[list[Copy]] = [[] for _ in problem.storages]
        self.finish = Run(-1, len(schedule), 0, None)
        """Reads what stays to the end."""
        self.scratch = (tables.workspaces + tables.held_made).tolist()
        self._held_sources = [
            [problem.producer[s] for s in op.reads if problem.storages[s].held]
            for op in problem.ops
        ]
        for op in schedule:
            self._append(op)
        self.turn = self.runs_of[problem.boundary][0]
        self._walls = [self.runs_of[op][0] for op in sorted(order.walls(problem))]
        self._tie()
        self.cost = sum(tables.cost[op] * (len(own) - 1) for op, own in enumerate(self.runs_of))
        self.set_levels(self._levels())

    @property
    def schedule(self) -> Runs:
        return tuple([run.op for run in self.runs])

    def set_levels(self, levels: np.ndarray) -> None:
        self.levels, self._level = levels, memoryview(levels)  # type: ignore[arg-type]

    def zone(self, at: float) -> int:
        """The number of walls up to `at`. No run leaves its zone."""
        return bisect.bisect_right(self._walls, at, key=AT)

    def may_rerun(self, op: int, position: int) -> bool:
        """Whether the windows of `op` are open in front of `position`."""
        tables, zone = self.tables, self.zone(position - 1)
        return bool(tables.is_open[tables.window[op], self._walls[zone - 1].op if zone else 0])

    def link(self, run: Run) -> None:
        """Have `run` follow what it needs other than copies."""
        first = self.runs_of[run.op][0]
        for source in self._held_sources[run.op]:
            run.follow(self.runs_of[source][0])
        if first.stays and first is not run:
            run.follow(first)

    def shift_later(self, run: Run, reach: int, allowed: float, tidiness: float) -> bool:
        """Move `run` to its best place within `reach`, if the overflow grows by at most `allowed`.

        The overflow is summed over the runs. Any other byte counts as `tidiness` of one.
        """
        start, level, budget = run.at, self._level, self.budget
        stop, own, change = min(start + reach + 1, len(self.runs)), run.scratch, 0
        for copy in run.outputs:
            own += copy.size
            change -= copy.size if copy.readers else 0
            for reader in copy.readers:
                stop = min(stop, reader.at)
        for other in run.before:
            stop = min(stop, other.at)
        if (zone := self.zone(start - 1)) < len(self._walls):
            stop = min(stop, self._walls[zone].at)
        if stop <= start + 1:
            return False
        ends = [(c.end(c.last), c.size, c.storage) for c in run.inputs.values() if c.last.at < stop]
        ends.sort(reverse=True)
        left, first_change = ends[:], change
        due = left[-1][0] if left else 2 * stop
        total, best, best_level = -max(level[2 * start + 1] - budget, 0.0), 0, 0.0
        for index in range(2 * start + 3, 2 * stop, 2):
            while due < index:
                _, size, storage = left.pop()
                change += size
                own -= size if storage == run.reuse else 0
                due = left[-1][0] if left else 2 * stop
            over = level[index] - budget
            total += tidiness * change - (over if over > 0 else 0)
            total += over + change if over + change > 0 else 0
            while due == index:
                _, size, storage = left.pop()
                change += size
                own -= size if storage == run.reuse else 0
                due = left[-1][0] if left else 2 * stop
            mine = level[index + 1] + change + own
            value = total + mine - budget if mine > budget else total
            if value <= allowed:
                allowed, best, best_level = value, index, mine
        if not best:
            return False
        moved = self.levels[2 * start + 2 : best + 2] + first_change
        for end, size, _ in ends:
            moved[max(end - 2 * start - 1, 0) :] += size
        self.levels[2 * start : best], level[best] = moved, best_level  # type: ignore[call-overload]
        self._move(run, best // 2)
        for copy in run.inputs.values():
            copy.last = run if copy.last.at < run.at else copy.last
        return True

    def shift_earlier(self, run: Run, reach: int, allowed: float, tidiness: float) -> bool:
        """As `shift_later`."""
        start, level, budget = run.at, self._level, self.budget
        stop, own, change = max(start - reach - 1, -1), run.scratch, 0
        for copy in run.inputs.values():
            stop = max(stop, copy.maker.at)
        for other in run.after:
            stop = max(stop, other.at)
        if zone := self.zone(start):
            stop = max(stop, self._walls[zone - 1].at)
        if stop >= start - 1:
            return False
        for copy in run.outputs:
            own += copy.size
            change += copy.size if copy.readers else 0
        ends, freed = [], [copy for copy in run.inputs.values() if copy.last is run]
        for copy in freed:
            other = max([r for r in copy.readers if r is not run], key=AT, default=copy.maker)
            ends.append((copy.end(other), copy.size, copy.storage == run.reuse))
        ends.sort()
        left, first_change = ends[:], change
        change -= sum([size for _, size, _ in ends])
        saved = sum([size for _, size, is_reused in ends if is_reused])
        due = left[-1][0] if left else -1
        total, best, best_level = -max(level[2 * start + 1] - budget, 0.0), 0, 0.0
        for index in range(2 * start - 1, 2 * stop + 1, -2):
            while due >= index:
                _, size, is_reused = left.pop()
                change, saved = change + size, saved * (not is_reused)
                due = left[-1][0] if left else -1
            over = level[index] - budget
            total += tidiness * change - (over if over > 0 else 0)
            total += over + change if over + change > 0 else 0
            while due == index - 1:
                _, size, is_reused = left.pop()
                change, saved = change + size, saved * (not is_reused)
                due = left[-1][0] if left else -1
            mine = level[index - 1] + own - saved
            value = total + mine - budget if mine > budget else total
            if value <= allowed:
                allowed, best, best_level = value, index, mine
        if not best:
            return False
        moved = self.levels[best - 1 : 2 * start] + first_change
        for end, size, _ in ends:
            moved[max(end + 2 - best, 0) :] -= size
        self.levels[best + 1 : 2 * start + 2], level[best] = moved, best_level  # type: ignore[call-overload]
        self._move(run, best // 2)
        for copy in freed:
            copy.last = max(copy.readers, key=AT)
        return True

    def _move(self, run: Run, to: int) -> None:
        runs, low, high = self.runs, min(run.at, to), max(run.at, to)
        runs.insert(to, runs.pop(run.at))
        for at in range(low, high + 1):
            runs[at].at = at

    def _append(self, op: int) -> None:
        tables = self.tables
        run = Run(op, len(self.runs), self.scratch[op], None)
        for storage in tables.reads[op]:
            copy = run.inputs[storage] = self.copies[storage][-1]
            copy.readers.append(run)
            copy.last = run
        for storage in tables.makes[op]:
            run.outputs.append(Copy(storage, tables.size[storage], run))
            self.copies[storage].append(run.outputs[-1])
        self.runs.append(run)
        self.runs_of[op].append(run)

    def _tie(self) -> None:
        """Add all that is not data flow between copies."""
        problem, firsts = self.tables.problem, [own[0] for own in self.runs_of]
        for run in self.runs:
            reuses = self.tables.reuses[run.op]
            dying = (storage for storage in reuses if run.inputs[storage].last is run)
            run.reuse = next(dying, reuses[0] if reuses else None)
        in_order = [r for r in firsts if problem.ops[r.op].ordered or not self.reorders]
        for earlier, later in itertools.pairwise(sorted(in_order, key=AT)):
            later.follow(earlier)
        holding = [firsts[source] for sources in self._held_sources for source in sources]
        for run in (*in_order, *holding, *self._walls):
            run.stays = True
        for run, held in zip(firsts, self.tables.held_made.tolist(), strict=True):
            if held:
                run.scratch -= held
                self._hold(held, run, self.finish)
        for reserve in problem.reserves:
            stop = self.finish if reserve.stop is None else firsts[reserve.stop]
            self._hold(reserve.size, firsts[reserve.start], stop)
        for run in self.runs:
            self.link(run)

    def _hold(self, size: int, start: Run, stop: Run) -> None:
        start.stays = stop.stays = True
        if start is stop:
            start.scratch += size
            return
        copy = Copy(_OUTSIDE - len(stop.inputs), size, start)
        copy.readers, copy.last, stop.inputs[copy.storage] = [stop], stop, copy
        start.outputs.append(copy)

    def _levels(self) -> np.ndarray:
        change = [0] * (2 * len(self.runs) + 3)
        for run in self.runs:
            change[2 * run.at + 1] += run.scratch
            change[2 * run.at + 2] -= run.scratch
            for copy in run.outputs:
                change[2 * run.at + 1] += copy.size
                change[copy.end(copy.last) + 1] -= copy.size
        return np.cumsum(change[:-2], dtype=np.float64)
