"""The search for a problem whose weights are parked, and have to be fetched over its link.

A fetch is an operator that reads nothing, so whether to keep a weight or to fetch it again is a
choice like any other recomputation. The search makes it at a price. Afterwards the weights that
there is room for stay on the device for good, and the other fetches start as early as they can.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autoremat.planner.constraints import Move
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.simulator import Run, simulate

_LEAST_PRICE = 0.02
"""The share of its seconds that a fetch is charged where the link is all but idle."""
_USUAL = 0.9
"""The quantile of the operators' weights that has to fit beside the plan, twice."""
_ORDER = {"send": 0, "drop": 1, "fetch": 2}


class _Visit(NamedTuple):
    """The positions of one fetch of a weight, and of its last reader."""

    storage: int
    start: int
    stop: int


class Weights:
    """`priced` is `problem` with fetches that take their turn like other operators."""

    def __init__(self, problem: Problem) -> None:
        link = problem.link
        assert link is not None
        self._problem, self.sizes = problem, {s: problem.storages[s].size for s in link.weights}
        seconds = {problem.producer[s]: link.seconds(size) for s, size in self.sizes.items()}
        load = 2 * sum(seconds.values()) / (problem.step_cost or 1)
        # Where the link takes longer than the operators, it is their recomputation that hides.
        price = min(max(load, load**2, _LEAST_PRICE), 1 / _LEAST_PRICE)
        ops = (
            dataclasses.replace(op, cost=price * seconds[number]) if number in seconds else op
            for number, op in enumerate(problem.ops)
        )
        rest = dataclasses.replace(link, weights=()) if link.storages else None
        self.priced = problem.alike(ops=tuple(ops), link=rest)

    def buffer(self, spare: int) -> int:
        """The bytes to leave for fetches that are under way, of `spare` above the least peak."""
        read = (sum(self.sizes.get(s, 0) for s in op.reads) for op in self._problem.ops)
        usual = np.quantile([size for size in read if size] or [0], _USUAL)
        return int(min(2 * usual, max(spare, 0) / 3))

    def least_stall(self, budget: int) -> float:
        """The link has to carry at least the weights that do not fit, once."""
        assert self._problem.link is not None
        seconds = (sum(self.sizes.values()) - budget) / self._problem.link.speed
        return max(seconds - self._problem.step_cost, 0.0)

    def timed(self, schedule: Schedule, budget: int, buffer: int) -> Schedule:
        """For a schedule of `priced` that fits `budget`."""
        runs = simulate(self.priced, schedule).runs
        room, visits = budget - np.array([run.during for run in runs]), self._visits(runs)
        staying = self._staying(visits, room, budget, buffer)
        turn = next(at for at, run in enumerate(runs) if run.op == self._problem.boundary)
        moved: dict[int, list[int]] = collections.defaultdict(list)
        latest, gone, left = 1, dict[int, int](), set[int]()
        # They share one queue, so they start in the order that they are needed.
        for storage, start, stop in (visit for visit in visits if visit.storage not in staying):
            size = self.sizes[storage]
            latest = min(max(latest, gone.get(storage, 0), (turn + 1) * (start > turn)), start)
            tight = np.flatnonzero(room[latest:start] < size)
            latest += int(tight[-1]) + 1 if len(tight) else 0
            room[latest:start] -= size
            moved[latest].append(runs[start].op)
            gone[storage] = stop + 1
            left.add(start)
        entries: list[int | Move] = [Move("stay", storage) for storage in sorted(staying)]
        found = (
            entry
            for at, run in enumerate(runs)
            for entry in (*run.moves, *moved.get(at, ()), *[run.op] * (at not in left))
        )
        for is_move, group in itertools.groupby(found, lambda entry: isinstance(entry, Move)):
            entries += sorted(group, key=lambda move: _ORDER[move.kind] if is_move else 0)  # type: ignore[union-attr]
        return tuple(entries)

    def _visits(self, runs: Sequence[Run]) -> list[_Visit]:
        starts, visits = dict[int, int](), list[_Visit]()
        for at, run in enumerate(runs):
            starts |= {s: at for s in self._problem.ops[run.op].makes if s in self.sizes}
            visits += (_Visit(s, starts[s], at) for s in run.frees if s in self.sizes)
        return sorted(visits, key=lambda visit: visit.start)

    def _staying(
        self, visits: Sequence[_Visit], room: NDArray[np.int64], budget: int, buffer: int
    ) -> set[int]:
        """Takes their bytes from `room`. First come those that are there for longest anyway."""
        own = collections.defaultdict(list)
        for visit in visits:
            own[visit.storage].append(visit)
        # Between steps, an optimizer may need as much again as the gradients take.
        left = budget - 2 * sum(storage.size for storage in self._problem.storages if storage.held)
        staying = set()
        for storage in sorted(own, key=lambda s: sum(v.start - v.stop for v in own[s])):
            size = self.sizes[storage]
            more = np.full(len(room), size)
            for _, start, stop in own[storage]:
                more[start : stop + 1] = 0
            if size <= left and (room - more)[more > 0].min(initial=buffer) >= buffer:
                room -= more
                left -= size
                staying.add(storage)
        return staying
