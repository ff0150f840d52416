"""The search for the lowest peak, which decides whether a budget can be met.

It goes through one fixed series of schedules, and a budget only says where to stop. It looks at no
clock and no measured cost, and counts its work. So on any machine, a budget is met if and only if
it is at least the lowest peak of the series.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator

from autoremat.planner.problem import Problem, Runs
from autoremat.planner.search import checkpoints, exact, greedy, order, shifts
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.evict import Style
from autoremat.planner.search.timeline import Tables, Timeline, by_peak

_RESOLUTION = 0.005
"""The search stops when it could gain less than this share of the peak."""
_WORK_PER_OP, _LEAST_WORK, _MOST_WORK = 130, 200_000, 900_000
"""For one descent. One that reaches a transformer's floor takes 20 to 60 units an operator."""
_DESCENTS = 3
"""All descents together may take the work of so many."""
_LONG, _BRIEF_WORK = 1500, 150_000
_LOWER = 0.6
"""The share of the peak that the search for a low order aims at."""
_STEP = 0.85
"""The share of the peak that a small step aims at."""


def lowest(
    problem: Problem, enough: int, clock: Clock, reorder: bool, is_brief: bool = False
) -> tuple[int, Runs]:
    """The first schedule whose peak is at most `enough`, or else the lowest, with its peak.

    On a long graph, a search that `is_brief` ends early in the series.
    """
    search = _Lowest(problem, clock, is_brief and len(problem.ops) > _LONG)
    for timeline in search.series(reorder):
        if timeline.peak < search.peak:
            search.peak, best = timeline.peak, timeline
        if search.peak <= enough:
            break
    return best.peak, best.schedule


class _Lowest:
    """The series of schedules, with the work that it has left and the lowest peak so far."""

    def __init__(self, problem: Problem, clock: Clock, is_brief: bool) -> None:
        size = [storage.size for storage in problem.storages]
        self._cost = [1.0 + sum([size[s] for s in (*op.reads, *op.makes)]) for op in problem.ops]
        """The bytes that each operator touches stand in for its seconds."""
        self._problem, self._clock = problem, clock
        self._work = min(_LEAST_WORK + _WORK_PER_OP * len(problem.ops), _MOST_WORK)
        self._work_left = _BRIEF_WORK if is_brief else _DESCENTS * self._work
        self._is_brief = is_brief
        self.peak = math.inf

    def series(self, reorder: bool) -> Iterator[Timeline]:
        """The quick schedules are first."""
        problem = self._problem
        given = Tables(problem, cost=self._cost)
        yield greedy.start(given)
        yield from checkpoints.schedules(given, nested=False)
        yield from checkpoints.schedules(given, nested=True)

        orders = {given.first_runs: given}
        if reorder and (first_runs := order.freeing_first(problem)) not in orders:
            orders = {first_runs: Tables(problem, first_runs, self._cost)} | orders
        for tables in sorted(orders.values(), key=lambda tables: tables.floors.max()):
            yield from self._bisection(tables)
        if order.has_choice(problem) and not self._is_brief:
            aim, clock = int(_LOWER * given.unplanned.max()), self._clock.untimed()
            first_runs = shifts.low_order(given, aim, clock) if reorder else given.first_runs
            if first_runs not in orders:
                orders[first_runs] = Tables(problem, first_runs, self._cost)
                yield from self._bisection(orders[first_runs])
            if self._work_left <= 0:
                yield from self._small_steps(orders[first_runs])
        for tables in orders.values() if len(problem.ops) <= exact.MOST_OPS else ():
            if tables.floors.max() < self.peak and (
                found := exact.lowest(tables, int(self.peak) - 1, self._clock.untimed())
            ):
                yield found

    def _small_steps(self, tables: Tables) -> Iterator[Timeline]:
        """For a graph of many branches, whose floor is so far away that aiming at it is futile."""
        best, before = greedy.start(tables), None
        yield best
        self._work, self._work_left = _MOST_WORK, 2 * _MOST_WORK
        while best is not before and tables.floors.max() < self.peak:
            before, target = best, int(_STEP * best.peak)
            best = yield from self._descent(best, best, target, greedy.FARSIGHTED)

    def _bisection(self, tables: Tables) -> Iterator[Timeline]:
        """Evicts towards the floor, and then bisects between that and the lowest peak so far."""
        start, floor = greedy.start(tables), int(tables.floors.max())
        if floor >= self.peak or self._work_left <= 0:
            return
        best = blocks = min([start, *checkpoints.schedules(tables, nested=False)], key=by_peak)
        yield best
        is_far = greedy.is_far(start, floor)
        out_of_reach, target = floor - 1, floor
        while self._work_left > 0 and best.peak > target:
            before, left = self.peak, self._work_left
            if is_far and target > floor:
                best = yield from self._descent(blocks, best, target, greedy.WARY)
            else:
                best = yield from self._descent(start, best, target, greedy.FARSIGHTED)
            if self.peak == before and left - self._work_left >= self._work:
                self._work_left = 0  # The graph is too long for eviction to beat checkpoints.
            if not is_far or target > floor:
                best = yield from self._descent(best, best, target, greedy.WARY)
            out_of_reach = out_of_reach if best.peak <= target else target
            if best.peak - out_of_reach <= max(_RESOLUTION * best.peak, 1):
                return
            # A long graph has work for few tries, and they do best with a target within reach.
            target = best.peak - math.ceil((best.peak - out_of_reach) / (4 if is_far else 2))

    def _descent(
        self, origin: Timeline, best: Timeline, target: int, style: Style
    ) -> Generator[Timeline, None, Timeline]:
        """Returns the lowest of the schedules on its way and `best`."""
        work, found = self._clock.untimed(min(self._work, self._work_left)), best
        for timeline in greedy.evictions(origin, target, work, style):
            found = min(found, timeline, key=by_peak)
            yield timeline
        self._work_left -= work.spent
        if found is not best:
            found = greedy.relax(found, found.peak)
            yield found
        return found
