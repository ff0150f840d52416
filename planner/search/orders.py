"""Searches side by side, one for each order of first runs."""

from __future__ import annotations

from autoremat.planner.problem import Problem, Runs
from autoremat.planner.search import order
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.lowest import lowest
from autoremat.planner.search.search import Search
from autoremat.planner.search.timeline import Tables, Timeline
from autoremat.planner.simulator import simulate


def timeline_of(tables: Tables, schedule: Runs) -> Timeline:
    """`tables` is for the problem reordered to the first runs of `schedule`."""
    numbers = {op: number for number, op in enumerate(dict.fromkeys(schedule))}
    return Timeline(tables, [numbers[op] for op in schedule]).pruned()


class Orders:
    """The orders of first runs that are worth trying, each as a problem of its own."""

    def __init__(self, problem: Problem, reorder: bool) -> None:
        self._problem, self._reorder = problem, reorder
        self._tables = {tuple(range(len(problem.ops))): Tables(problem)}

    def lowest(self, clock: Clock, enough: int) -> tuple[int, Runs]:
        self._add_alternative()
        best: tuple[int, Runs] | None = None
        newest_first = [*self._tables.items()][::-1]
        by_floor = sorted(newest_first, key=lambda item: item[1].floors.max())
        for first_runs, tables in by_floor:
            if best is None or (best[0] > max(enough, tables.floors.max()) and not clock.expired()):
                found = lowest(tables.problem, clock, enough)
                if best is None or found.peak < best[0]:
                    best = found.peak, tuple(first_runs[op] for op in found.schedule)
        assert best is not None
        return best

    def searches(
        self, budget: int, clock: Clock, gap: float, known: list[Runs]
    ) -> dict[Runs, Search]:
        """A search for each order, with the greedy done and the `known` schedules offered."""
        [(traced, tables), *_] = self._tables.items()
        searches = {traced: Search(tables, budget, clock, gap)}
        # Two thirds of the time stay for `lowest`, should the greedy fail.
        early = clock.share(1 / 3)
        searches[traced].run_greedy(early)
        if searches[traced].cost:
            if not (searches[traced].is_roomy or clock.expired()):
                self._add_alternative()
            for schedule in known:
                self._add(tuple(dict.fromkeys(schedule)))
            for first_runs in list(self._tables)[1:]:
                searches[first_runs] = Search(self._tables[first_runs], budget, clock, gap)
                searches[first_runs].run_greedy(early)
            for schedule in known:
                self.offer(searches, schedule)
        return searches

    def offer(self, searches: dict[Runs, Search], schedule: Runs) -> None:
        simulate(self._problem, schedule)
        first_runs = tuple(dict.fromkeys(schedule))
        searches[first_runs].offer(timeline_of(self._tables[first_runs], schedule))

    def _add_alternative(self) -> None:
        if self._reorder:
            self._reorder = False
            self._add(order.freeing_first(self._problem))

    def _add(self, first_runs: Runs) -> None:
        if first_runs not in self._tables:
            self._tables[first_runs] = Tables(order.reordered(self._problem, first_runs))
