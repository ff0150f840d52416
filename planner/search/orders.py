"""Searches side by side, one for each order of first runs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

from autoremat.planner.problem import Problem, Runs
from autoremat.planner.search import order, reordering
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.lowest import lowest
from autoremat.planner.search.search import Search
from autoremat.planner.search.timeline import Tables, Timeline
from autoremat.planner.simulator import simulate

_FAR = 1.1
"""A schedule this far from its bound is polished."""
_REFINABLE = 150
"""On more operators the greedy's repairs take long, and do not better an annealed schedule."""


def timeline_of(tables: Tables, schedule: Runs) -> Timeline:
    """`tables` is for the problem reordered to the first runs of `schedule`."""
    numbers = {op: number for number, op in enumerate(dict.fromkeys(schedule))}
    return Timeline(tables, [numbers[op] for op in schedule]).pruned()


class Orders:
    """The orders of first runs that are worth trying, each as a problem of its own."""

    def __init__(self, problem: Problem, reorder: bool) -> None:
        self.problem, self.reorder = problem, reorder
        self.given = tuple(range(len(problem.ops)))
        self._tables = {self.given: Tables(problem)}

    def tables(self, first_runs: Runs) -> Tables:
        if first_runs not in self._tables:
            self._tables[first_runs] = Tables(order.reordered(self.problem, first_runs))
        return self._tables[first_runs]

    @cached_property
    def alternative(self) -> Runs:
        return order.freeing_first(self.problem) if self.reorder else self.given

    def lowest(self, clock: Clock, enough: int) -> tuple[int, Runs]:
        orders = [self.alternative, self.given]
        if self.reorder:
            orders.append(reordering.low_order(self.tables(self.given), clock.share(0.4)))
        best: tuple[int, Runs] | None = None
        for first_runs in sorted(dict.fromkeys(orders), key=lambda o: self.tables(o).floors.max()):
            tables = self.tables(first_runs)
            if best is None or (best[0] > max(enough, tables.floors.max()) and not clock.expired()):
                found = lowest(tables.problem, clock, enough)
                if best is None or found.peak < best[0]:
                    best = found.peak, tuple(first_runs[op] for op in found.schedule)
        assert best is not None
        return best


class Race:
    """A search for each order that has come up, all within one budget."""

    def __init__(self, orders: Orders, budget: int, clock: Clock, gap: float) -> None:
        self._orders, self._budget, self._clock, self._gap = orders, budget, clock, gap
        self.searches: dict[Runs, Search] = {}
        self._given = self._search(orders.given)
        self._reordering = reordering.Reordering(self._given.tables, budget, clock)
        self._annealed: set[Runs] = set()

    @property
    def leader(self) -> tuple[Runs, Search]:
        return min(self.searches.items(), key=lambda item: item[1].cost)

    @property
    def cost(self) -> float:
        return self.leader[1].cost

    def begin(self, known: list[Runs]) -> None:
        """Run the greedy in each order, and offer the `known` schedules."""
        # Two thirds of the time stay for `lowest`, should the greedy fail.
        early = self._clock.share(1 / 3)
        self._greedy(self._orders.given, early)
        if self.cost:
            is_enough = self._given.is_roomy or self._clock.expired()
            others = [] if is_enough else [self._orders.alternative]
            for first_runs in dict.fromkeys([*others, *map(_first_runs, known)]):
                if first_runs != self._orders.given:
                    self._greedy(first_runs, early)
            self.offer(known)

    def anneal(self, *, early: bool = False) -> None:
        """Look for a new order from scratch, once, if that can help this `early` in the search."""
        if not self._orders.reorder or self._annealed or not self.cost:
            return
        if self._reordering.comes_first if early else self._reordering.may_help:
            schedules = self._reordering.fresh()
            self._annealed.update(map(_first_runs, schedules))
            self.offer(schedules)

    def offer(self, schedules: Iterable[Runs]) -> None:
        for schedule in schedules:
            simulate(self._orders.problem, schedule)
            search = self._search(_first_runs(schedule))
            search.rival = self.cost if self._annealed else math.inf
            search.offer(timeline_of(search.tables, schedule))

    def refine(self) -> None:
        """Improve on the leader, and bound whichever order then leads."""
        if self._gap == math.inf:
            return
        refined = self._refine_leader(set())
        self.anneal()
        if self._annealed and self._given not in refined and self.cost:
            self._given.rival = self.cost
            self._given.refine()
            refined.add(self._given)
        self._refine_leader(refined)
        first_runs, search = self.leader
        is_far = search.cost > _FAR * search.bound and not search.is_near_bound()
        if is_far and first_runs not in self._annealed - {self._orders.given}:
            self._polish(first_runs, search)

    def _refine_leader(self, refined: set[Search]) -> set[Search]:
        first_runs, search = self.leader
        if search not in refined:
            search.rival = math.inf
            is_tight = first_runs in self._annealed and first_runs != self._orders.given
            (search.prove if is_tight and len(first_runs) > _REFINABLE else search.refine)()
        return refined | {search}

    def _polish(self, first_runs: Runs, search: Search) -> None:
        clock, reorders = self._clock.share(0.8), self._orders.reorder
        for schedule in reordering.polished(search, self._budget, clock, reorders=reorders):
            self.offer([tuple(first_runs[op] for op in schedule)])
        new_runs, new = self.leader
        if new is not search:
            numbers = {op: number for number, op in enumerate(new_runs)}
            new.prove(search, {old: numbers[op] for old, op in enumerate(first_runs)})

    def _greedy(self, first_runs: Runs, clock: Clock) -> None:
        search = self._search(first_runs)
        search.rival = self.cost if self._annealed else math.inf
        search.run_greedy(clock)

    def _search(self, first_runs: Runs) -> Search:
        if first_runs not in self.searches:
            tables = self._orders.tables(first_runs)
            self.searches[first_runs] = Search(tables, self._budget, self._clock, self._gap)
        return self.searches[first_runs]


def _first_runs(schedule: Runs) -> Runs:
    return tuple(dict.fromkeys(schedule))
