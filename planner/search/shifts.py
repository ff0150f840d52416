"""Lowers a schedule's memory at no cost, by simulated annealing over the order of its runs.

The energy is the bytes over the budget, summed over the runs. A move takes one run past its
neighbours and leaves it at the best place on the way. Each run still reads what it read before, and
none passes an operator at which a constraint starts or stops. No measured time is looked at.
"""

from __future__ import annotations

import math
import random

from autoremat.planner.problem import Runs
from autoremat.planner.search import order
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.timeline import Tables, Timeline

_REACH = 30
"""The mean number of places that a move tries."""
_MOVES = 32
"""In one round, around one run that overflows."""
_TIDINESS = 0.002
"""What a byte within the budget counts for, beside one over it."""
_HOT, _COLD = 30.0, 0.05
"""The growth in energy that is taken one time in three, in typical storages."""
_ROUNDS_PER_OP, _MOST_ROUNDS = 6, 3000


def low_order(tables: Tables, budget: int, clock: Clock) -> Runs:
    """An order of first runs that overflows `budget` little, with nothing recomputed."""
    given = Timeline(tables, range(len(tables.cost)))
    rounds = min(_ROUNDS_PER_OP * len(tables.cost), _MOST_ROUNDS)
    return shifted(given, budget, rounds, random.Random(0), clock, heat=_HOT).schedule


def shifted(
    timeline: Timeline,
    budget: int,
    rounds: int,
    rng: random.Random,
    clock: Clock,
    *,
    heat: float = _COLD,
    reorder: bool = True,
) -> Timeline:
    """The same runs in an order that overflows less. Without `reorder`, only reruns move."""
    runs, sizes = _Runs(timeline, budget, reorder), timeline.tables.sizes.astype(float)
    typical = float((sizes**2).sum() / max(sizes.sum(), 1))
    for turn in range(rounds):
        overflowing = [at for at, level in enumerate(runs.levels) if level > budget]
        if not overflowing or clock.expired():
            break
        centre = rng.choice(overflowing)
        warmth = typical * heat * (_COLD / heat) ** (turn / rounds)
        for _ in range(_MOVES):
            near = centre + int(rng.triangular(-2 * _REACH, 2 * _REACH))
            at = (near if rng.random() < 0.7 else rng.getrandbits(32)) % len(runs.levels)
            places = int(rng.uniform(-2 * _REACH, 2 * _REACH))
            runs.shift(at, places, -warmth * math.log(1 - rng.random()))
    return Timeline(timeline.tables, timeline.runs[runs.order])


class _Runs:
    """A schedule in which neighbours swap. A run is known by the position that it began at."""

    def __init__(self, timeline: Timeline, budget: int, reorder: bool) -> None:
        self._tables, self._budget, problem = timeline.tables, budget, timeline.tables.problem
        self._ops, self._again = timeline.runs.tolist(), timeline.again.tolist()
        self._firmness = [0] * len(self._ops)
        """Two runs cannot swap if theirs add up to 2."""
        walls = order.walls(problem)
        for op, run in enumerate(timeline.first.tolist()):
            self._firmness[run] = 2 if op in walls else problem.ops[op].ordered or not reorder
        self.order = list(range(len(self._ops)))
        self.levels: list[int] = timeline.memory.tolist()
        """By position, the bytes while that run is under way."""
        self._frees: list[set[int]] = [set() for _ in self._ops]
        for storage, last in zip(timeline.storage.tolist(), timeline.last.tolist(), strict=True):
            self._frees[last].add(storage)
        self._bytes = [self._bytes_of(run) for run in self.order]

    def shift(self, at: int, places: int, allowed: float) -> None:
        """Move a run by up to `places`, if the energy grows by at most `allowed`."""
        last = len(self.order) - 1
        forward, backward = range(at, min(at + places, last)), range(max(at + places, 0), at)
        done, kept, growth = [], 0, 0.0
        for position in forward or reversed(backward):
            if not self._may_swap(position):
                break
            growth += self._swap(position)
            done.append(position)
            if growth <= allowed:
                allowed, kept = growth, len(done)
        for position in reversed(done[kept:]):
            self._swap(position)

    def _may_swap(self, at: int) -> bool:
        tables, first, second = self._tables, self.order[at], self.order[at + 1]
        one, other = self._ops[first], self._ops[second]
        if one == other or one in tables.sources[other] or other in tables.sources[one]:
            return False
        return self._firmness[first] + self._firmness[second] < 2

    def _swap(self, at: int) -> float:
        """Swap the run at `at` with the next one. Returns the growth in energy."""
        runs, levels, budget = self.order, self.levels, self._budget
        first, second, one, other = runs[at], runs[at + 1], levels[at], levels[at + 1]
        resident = one - self._bytes[first][0]
        if shared := self._frees[second].intersection(self._tables.reads[self._ops[first]]):
            self._frees[second] -= shared
            self._frees[first] |= shared
            self._bytes[first], self._bytes[second] = self._bytes_of(first), self._bytes_of(second)
        during, after = self._bytes[second]
        early, late = resident + during, resident + after + self._bytes[first][0]
        runs[at], runs[at + 1], levels[at], levels[at + 1] = second, first, early, late
        growth = _TIDINESS * (early + late - one - other)
        if early > budget or late > budget or one > budget or other > budget:
            growth += max(early, budget) + max(late, budget) - max(one, budget) - max(other, budget)
        return growth

    def _bytes_of(self, run: int) -> tuple[int, int]:
        """What it adds to the resident bytes while it runs, and for good."""
        tables, op, frees = self._tables, self._ops[run], self._frees[run]
        reused = next((tables.size[s] for s in tables.reuses[op] if s in frees), 0)
        held = 0 if self._again[run] else int(tables.held_made[op])
        made = sum(tables.size[storage] for storage in tables.makes[op])
        during = made + int(tables.workspaces[op] + tables.held_made[op]) - reused
        return during, made + held - sum(tables.size[storage] for storage in frees)
