"""The search's view of a schedule: lifetimes and bytes as arrays, quick to rebuild."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from autoremat.planner.problem import Problem, Runs
from autoremat.planner.search import order

Ints = NDArray[np.int64]

by_peak = operator.attrgetter("peak")
_NEIGHBOURS = 12


class Tables:
    """A problem in flat form. Held storages are left out of `reads` and `makes`.

    Operators are numbered by their places in `first_runs`, which is the given order by default.
    A `cost` replaces their seconds.
    """

    def __init__(
        self, problem: Problem, first_runs: Runs = (), cost: Sequence[float] | None = None
    ) -> None:
        self.first_runs = first_runs or tuple(range(len(problem.ops)))
        self.problem = problem = order.reordered(problem, self.first_runs)
        ops, storages = problem.ops, problem.storages
        self.cost = [cost[n] for n in self.first_runs] if cost else [op.cost for op in ops]
        self.size = [storage.size for storage in storages]
        self.producer = problem.producer
        held = {number for number, storage in enumerate(storages) if storage.held}
        self.reads = [_without(op.reads, held) for op in ops]
        self.makes = [_without(op.makes, held) for op in ops]
        self.reuses = [_without(op.reuses, held) for op in ops]
        self.evictable = [ops[number].recomputable for number in self.producer]
        self.dropped = {number for number, storage in enumerate(storages) if storage.dropped}
        self.readers: list[list[int]] = [[] for _ in storages]
        for number, reads in enumerate(self.reads):
            for storage in reads:
                self.readers[storage].append(number)

        self.costs = np.array(self.cost)
        self.sizes = _ints(self.size)
        self.workspaces = _ints([op.workspace for op in ops])
        starts, stops = np.zeros((2, len(ops) + 1), dtype=np.int64)
        for reserve in problem.reserves:
            starts[reserve.start] += reserve.size
            stops[-1 if reserve.stop is None else reserve.stop] += reserve.size
        self.reserved_after: Ints = np.cumsum(starts - stops)[:-1]
        """By the latest first run, what is reserved during the recomputations that follow it."""
        self.reserved: Ints = self.reserved_after + stops[:-1]
        """What is reserved during each first run."""
        self.window, self.is_open = _openings(problem)
        """`is_open[window[op], stage]` says whether `op` may rerun after the first run `stage`."""
        self.held_made = np.zeros(len(ops), dtype=np.int64)
        for storage in held:
            self.held_made[self.producer[storage]] += self.size[storage]
        # Each touch is three numbers: a storage, whether it is made, and whether it may be reused.
        touches: list[int] = []
        for reads, makes, reuses in zip(self.reads, self.makes, self.reuses, strict=True):
            for storage in (*reads, *makes):
                touches += storage, storage in makes, storage in reuses
        self.touches = _ints(touches).reshape(-1, 3).T.copy()
        self.touch_count = _ints([*map(len, self.reads)]) + _ints([*map(len, self.makes)])
        self.touch_ops = np.repeat(np.arange(len(ops)), self.touch_count)
        self.touch_start = np.cumsum(self.touch_count) - self.touch_count

    @cached_property
    def floors(self) -> Ints:
        """For each operator, the bytes that its first run needs under any schedule."""
        change = [0] * (len(self.cost) + 1)
        for storage, readers in enumerate(self.readers):
            if readers and not self.evictable[storage]:
                change[self.producer[storage] + 1] += self.size[storage]
                change[readers[-1] + 1] -= self.size[storage]
        storages, is_made, _ = self.touches
        counted = self.sizes[storages] * (is_made | np.array(self.evictable, bool)[storages])
        floors = np.cumsum(change[:-1] + self.held_made) + self.workspaces + self.reserved
        np.add.at(floors, self.touch_ops, counted)
        for op, reuses in enumerate(self.reuses):
            if free := [s for s in reuses if self.evictable[s] or self.readers[s][-1] == op]:
                floors[op] -= max(self.size[storage] for storage in free)
        return floors

    def timeline(self, schedule: Runs) -> Timeline:
        """`schedule` is in the problem's own numbers."""
        numbers = {op: number for number, op in enumerate(self.first_runs)}
        return Timeline(self, [numbers[op] for op in schedule]).pruned()

    @cached_property
    def sources(self) -> list[set[int]]:
        """For each operator, those whose results it reads, held ones too."""
        return [{self.producer[storage] for storage in op.reads} for op in self.problem.ops]

    @cached_property
    def unplanned(self) -> Ints:
        """For each operator, the bytes that it needs if nothing is recomputed."""
        return Timeline(self, np.arange(len(self.cost))).memory

    @cached_property
    def heavy(self) -> list[int]:
        """The backward's operators that need most among their neighbours: one or two a layer."""
        return [op for op in summits(self.floors, _NEIGHBOURS) if op > self.problem.boundary]


class Timeline:
    """A schedule and its bytes. A lifetime is one making of a storage.

    First runs may be out of order, as long as none has passed one of `order.walls`.
    """

    def __init__(self, tables: Tables, runs: Sequence[int] | Ints) -> None:
        self.tables = tables
        self.runs = runs = np.asarray(runs, dtype=np.int64)
        count = len(runs)
        self.stage = np.maximum.accumulate(runs)
        """For each run, the highest operator to have had its first run."""
        self.first = np.full(len(tables.cost), count)
        """For each operator, the position of its first run."""
        np.minimum.at(self.first, runs, np.arange(count))
        self.again = self.first[runs] != np.arange(count)
        self.boundary = int(self.first[tables.problem.boundary])
        """The position at which the backward pass starts."""

        counts = tables.touch_count[runs]
        offsets = tables.touch_start[runs] - (np.cumsum(counts) - counts)
        index = np.repeat(offsets, counts) + np.arange(counts.sum())
        ranks = np.argsort(tables.touches[0][index], kind="stable")
        self.touched, self.made, reusable = tables.touches[:, index[ranks]]
        self.position = np.repeat(np.arange(count), counts)[ranks]

        starts = np.flatnonzero(self.made)
        ends = np.append(starts[1:], len(ranks))[: len(starts)] - 1
        self.storage = self.touched[starts]
        self.born, self.last = self.position[starts], self.position[ends]
        sizes = tables.sizes[self.storage]
        change = np.bincount(self.born, sizes, count + 1)
        change -= np.bincount(self.last + 1, sizes, count + 1)
        held = tables.held_made[runs]
        self.memory: Ints = np.cumsum(change[:-1].astype(np.int64) + held * ~self.again)
        self.memory += tables.workspaces[runs] + held * self.again
        self.memory += np.where(
            self.again, tables.reserved_after[self.stage], tables.reserved[runs]
        )
        taken = np.flatnonzero(reusable[ends])
        saved = np.zeros(count, dtype=np.int64)
        saved[self.last[taken]] = sizes[taken]
        self.memory -= saved

        self.peak = int(self.memory.max())
        self.cost = float(tables.costs[runs[self.again]].sum())
        opened = tables.is_open[tables.window[runs[self.again]], self.stage[self.again]]
        self.is_allowed = bool(opened.all())
        """Whether every recomputation is within its windows."""

    def fits(self, budget: int) -> bool:
        return self.is_allowed and self.peak <= budget

    @property
    def schedule(self) -> Runs:
        """In the problem's own numbers."""
        return tuple(self.tables.first_runs[op] for op in self.runs.tolist())

    @cached_property
    def touch_bounds(self) -> list[int]:
        """Storage `s` owns entries `bounds[s]:bounds[s + 1]` of `position` and `made`."""
        return np.searchsorted(self.touched, np.arange(len(self.tables.size) + 1)).tolist()

    def pruned(self) -> Timeline:
        """Without the recomputations whose results nothing reads."""
        useful = ~self.again
        useful[self.born[self.last > self.born]] = True
        if useful.all():
            return self
        wanted: set[int] = set()
        runs = []
        for op, again in zip(self.runs[::-1].tolist(), self.again[::-1].tolist(), strict=True):
            if again and wanted.isdisjoint(self.tables.makes[op]):
                continue
            wanted.difference_update(self.tables.makes[op])
            wanted.update(self.tables.reads[op])
            runs.append(op)
        return Timeline(self.tables, runs[::-1])


def _openings(problem: Problem) -> tuple[Ints, NDArray[np.bool_]]:
    """Operators that have the same windows share a row."""
    rows = np.zeros((len(problem.windows), len(problem.ops)), dtype=bool)
    owned: list[tuple[int, ...]] = [()] * len(problem.ops)
    for number, window in enumerate(problem.windows):
        for start, stop in window.spans:
            rows[number, start:stop] = True
        for op in window.ops:
            owned[op] += (number,)
    kinds = {own: number for number, own in enumerate(dict.fromkeys(owned))}
    return _ints([kinds[own] for own in owned]), np.array([rows[[*own]].all(0) for own in kinds])


def summits(profile: Ints, radius: int) -> list[int]:
    """The first highest position of each neighbourhood."""
    padded = np.pad(profile, radius, constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * radius + 1)
    return np.flatnonzero(windows.argmax(axis=1) == radius).tolist()


def _without(storages: tuple[int, ...], held: set[int]) -> tuple[int, ...]:
    return storages if held.isdisjoint(storages) else tuple(s for s in storages if s not in held)


def _ints(values: Sequence[int]) -> Ints:
    return np.array(values, dtype=np.int64)
