"""When annealing is worth its time, and how much of it.

A model whose layers form a chain gains little from another order, and the programs plan it in a
fraction of the time. On a graph of many branches the order matters more than all else.
"""

from __future__ import annotations

import math
from functools import cached_property

from autoremat.planner.problem import Problem, Runs
from autoremat.planner.search import anneal, greedy, order
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.search import Search, bound_at
from autoremat.planner.search.timeline import Tables

_WIDE = 2.5
"""Transformers and convolutional networks stay below this width."""
_SMALL = 60
_ROUNDS_PER_OP = 6
_MOST_FRESH, _MOST_POLISH, _LONG_POLISH = 1100, 600, 4000
"""Rounds, of 3 to 10 ms each."""
_PATIENT = 30.0
"""A time limit from which a schedule with many recomputations gets the long polish."""
_LOWER = 0.6
"""The share of the peak that the search for a low order aims at."""


class Reordering:
    def __init__(self, tables: Tables, budget: int, clock: Clock) -> None:
        self._tables, self._budget, self._clock = tables, budget, clock

    @cached_property
    def may_help(self) -> bool:
        tables, problem = self._tables, self._tables.problem
        if not _has_choice(problem) or not _least(tables) <= self._budget:
            return False
        start = greedy.start(tables)
        if start.peak <= self._budget:
            return False
        # No run crosses the boundary, so the bound there holds for every order.
        worst = int(start.stage[start.memory.argmax()])
        anyhow, now = (
            bound_at(tables, self._budget, point, self._clock)
            for point in (problem.boundary, worst)
        )
        return anyhow < 0.9 * now or not now

    @cached_property
    def comes_first(self) -> bool:
        problem = self._tables.problem
        return (len(problem.ops) <= _SMALL or order.width(problem) >= _WIDE) and self.may_help

    def fresh(self) -> list[Runs]:
        """Schedules that owe nothing to another search. They may overflow a little."""
        tables = self._tables
        rounds = min(_ROUNDS_PER_OP * len(tables.cost), _MOST_FRESH)
        start, clock = greedy.start(tables).schedule, self._clock.share(0.85)
        return anneal.annealed(tables, self._budget, start, anneal.FRESH, rounds, clock)


def polished(search: Search, budget: int, clock: Clock, *, reorders: bool) -> list[Runs]:
    """Variations on the best schedule of `search`, in its numbers."""
    assert search.best is not None
    tables, start = search.tables, search.best.schedule
    rounds = _ROUNDS_PER_OP * int(search.best.again.sum())
    is_long = rounds > _MOST_POLISH and clock.limit >= _PATIENT
    rounds = _LONG_POLISH if is_long else min(rounds, _MOST_POLISH)
    return anneal.annealed(tables, budget, start, anneal.POLISH, rounds, clock, reorders=reorders)


def low_order(tables: Tables, clock: Clock) -> Runs:
    """An order with a low peak, whatever the costs are. The given one if there is little choice."""
    given = tuple(range(len(tables.cost)))
    if not _has_choice(tables.problem):
        return given
    budget = math.floor(_LOWER * tables.unplanned.max())
    rounds = min(_ROUNDS_PER_OP * len(given), _MOST_FRESH) // 2
    return anneal.annealed(tables, budget, given, anneal.ORDER_ONLY, rounds, clock)[0]


def _has_choice(problem: Problem) -> bool:
    """Any freedom counts where trying is cheap, or the graph is not a forward and a backward."""
    width = order.width(problem)
    return width >= _WIDE or (width > 1 and (len(problem.ops) <= _SMALL or not problem.boundary))


def _least(tables: Tables) -> int:
    """No order has a lower peak."""
    size = tables.size.__getitem__
    own = (
        sum(map(size, (*reads, *makes))) - max(map(size, reuses), default=0)
        for reads, makes, reuses in zip(tables.reads, tables.makes, tables.reuses, strict=True)
    )
    return max(*own, int(tables.held_made.sum()))
