"""Schedules for compiled steps whose sizes change, made of parts that are known beforehand.

A solver recomputes something else in each layer and at each length, and so keeps needing new
segments. Here a layer is at one of a few levels, from keeping all to keeping only its input, and a
schedule has its first layers one level deeper than the rest. Each level is a corner of the convex
curve of time over kept bytes, so mixing two loses little against a solver.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from ortools.graph.python.max_flow import SimpleMaxFlow

from autoremat.passes.emit import segments
from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.solver import Solution, required

_MOST_LEVELS = 4
_LEAST_LAYERS = 4
"""With fewer, the steps between two schedules are too large."""
_LEAST_GAIN = 0.01
"""The share of the step's time that another level has to save, since it has to be compiled."""
_UNITS = 1 << 40
"""A flow's capacities are whole numbers. So many stand for the step's time."""


class _Level(NamedTuple):
    """The seconds that all layers recompute at one level, and the bytes that they keep."""

    seconds: float
    nbytes: int
    ops: frozenset[int]
    """Those that run again."""


class Levels:
    """What each layer recomputes at each level.

    It goes by the names of operators, and so serves every size and variant of one capture.
    """

    def __init__(self, lowered: Lowered) -> None:
        layers = segments.layers(lowered)[: lowered.problem.boundary]
        free = _inner_ops(lowered.problem, layers)
        order = list(dict.fromkeys(layers[op] for op in sorted(free)))
        levels = _corners(lowered.problem, free) if len(order) >= _LEAST_LAYERS else []
        names = [access.node.name if access.node else "" for access in lowered.accesses]
        self._levels = [
            [frozenset(names[op] for op in level.ops if layers[op] == layer) for layer in order]
            for level in levels
        ]
        self._layers = len(order)
        self._schedules: dict[tuple[bytes, int], Schedule] = {}

    def fitting(self, lowered: Lowered, budget: int) -> Solution | None:
        def solution(step: int) -> Solution:
            return Solution.of(lowered.problem, self._schedule(lowered, step), budget)

        steps = self._steps(1)
        step = bisect.bisect_left(steps, True, key=lambda step: solution(step).peak <= budget)
        return solution(step) if step in steps else None

    def even(self, lowered: Lowered) -> tuple[Schedule, ...]:
        """With all layers at one level. Between them they have the segments of every schedule."""
        return tuple(self._schedule(lowered, step) for step in self._steps(self._layers or 1))

    def _steps(self, stride: int) -> range:
        return range(0, (len(self._levels) - 1) * self._layers + bool(self._levels), stride)

    def _schedule(self, lowered: Lowered, step: int) -> Schedule:
        problem = lowered.problem
        if (problem.outline, step) not in self._schedules:
            level, deeper = divmod(step, self._layers)
            again = frozenset[str]().union(
                *(self._levels[level + (n < deeper)][n] for n in range(self._layers))
            )
            storages = list(problem.storages)
            for op, access in zip(problem.ops[: problem.boundary], lowered.accesses, strict=False):
                if op.recomputable and access.node and access.node.name in again:
                    for storage in (s for s in op.makes if not storages[s].held):
                        storages[storage] = dataclasses.replace(storages[storage], dropped=True)
            dropping = dataclasses.replace(problem, storages=tuple(storages))
            self._schedules[problem.outline, step] = required(dropping)
        return self._schedules[problem.outline, step]


def _inner_ops(problem: Problem, layers: list[str]) -> set[int]:
    """The operators of a layer that can run again and whose results no other layer reads."""
    free = {op for op, layer in enumerate(layers) if layer and problem.ops[op].recomputable}
    for op, layer in zip(problem.ops, layers, strict=False):
        makers = (problem.producer[storage] for storage in op.reads)
        free.difference_update(maker for maker in makers if layers[maker] != layer)
    return free


def _corners(problem: Problem, free: Collection[int]) -> list[_Level]:
    """Between two corners, the one that is cheapest at the price of their chord lies lowest."""
    total = problem.step_cost or 1.0
    levels = [_cheapest(problem, free, 0.0)]
    levels.append(_cheapest(problem, free, 100 * total / max(levels[0].nbytes, 1)))
    if levels[1].nbytes >= levels[0].nbytes:
        return []
    while len(levels) < _MOST_LEVELS:
        gains = []
        for more, less in itertools.pairwise(levels):
            price = (less.seconds - more.seconds) / (more.nbytes - less.nbytes)
            found = _cheapest(problem, free, price)
            gain = more.seconds - found.seconds + price * (more.nbytes - found.nbytes)
            gains.append((gain, found))
        gain, found = max(gains, key=lambda pair: pair[0])
        if gain < _LEAST_GAIN * total:
            break
        bisect.insort(levels, found, key=lambda level: -level.nbytes)
    return levels


def _cheapest(problem: Problem, free: Collection[int], price: float) -> _Level:
    """The least seconds of recomputation plus `price` for each byte kept, as a minimum cut.

    On the source's side are the operators that run again and the storages that the backward needs.
    """
    ops, storages, turn = problem.ops, problem.storages, problem.boundary
    flow, scale = SimpleMaxFlow(), _UNITS / (problem.step_cost or 1.0)
    first, never = len(ops), _UNITS << 10
    source, sink = first + len(storages), first + len(storages) + 1
    read = {s for op in ops[turn:] for s in op.reads if problem.producer[s] < turn}
    for storage in read:
        flow.add_arc_with_capacity(source, first + storage, never)
    for op in free:
        flow.add_arc_with_capacity(op, sink, math.ceil(ops[op].cost * scale) + 1)
        for storage in ops[op].reads:
            flow.add_arc_with_capacity(op, first + storage, never)
    sizes = {s: storages[s].size for op in ops[:turn] for s in op.makes if not storages[s].held}
    for storage, size in sizes.items():
        maker = problem.producer[storage]
        to = maker if maker in free else sink
        flow.add_arc_with_capacity(first + storage, to, min(int(size * price * scale), never))
    flow.solve(source, sink)
    side = set(flow.get_source_side_min_cut())
    again = frozenset(side.intersection(free))
    kept = (s for s in sizes if first + s in side and problem.producer[s] not in again)
    return _Level(sum(ops[op].cost for op in again), sum(sizes[s] for s in kept), again)
