"""The search for the fastest schedule within a budget, from cheap steps to dear ones.

1. The greedy, in a few orders of first runs. The best order gets the other steps.
2. The linear program at the worst point. For most budgets it closes the gap.
3. The program over many points with reruns of limited depth, and step 2 as an integer program.
4. The full program for a better bound: over the points that step 3 found dearest, those with the
   least room, and those where its own proposals overflow, added a few at a time.
5. Local search. If that changes the order, the bound is proved again.
6. Step 4 as an integer program, while that is small.
7. For a small graph, the exact model.

The greedy repairs each program's proposal. Every limit here counts work and not time, so the result
does not depend on the machine unless the clock runs out.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from autoremat.planner.problem import Problem, Runs
from autoremat.planner.search import checkpoints, exact, greedy, local, order, shifts
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.evict import Style
from autoremat.planner.search.ilp import PointProgram, Proposal
from autoremat.planner.search.timeline import Ints, Tables, Timeline, by_peak, summits

_NEGLIGIBLE = 0.02
"""The gap is also closed when it is this share of `gap` times the whole step's time."""
_DEPTH = 18
"""About half a transformer block. Deeper programs were slower and gave no better schedules."""
_LARGEST_INTEGRAL = 2000
_LARGEST_REPEATED = 900
_LARGEST_LINEAR = 15_000
_LARGEST_BOUNDING = 7000
"""Limits on a program's variables, each about a second of solving."""
_GROWTHS = 4
_LARGE_GRAPH = 1500
_ROOMY = 1.5
"""A budget over the floor."""
_FAR = 1.1
"""Another order is sought for a schedule that costs this many times its bound."""
_HOPELESS = 2
"""The later steps do not make up for a greedy that is this many times slower than the best."""
_ROUNDINGS = (
    (0.5, (greedy.WARY, greedy.FARSIGHTED), 1.0),
    (0.2, (greedy.WARY,), 1.1),
    (0.999, (greedy.WARY,), 1.1),
)
"""The share from which a storage is resident, the styles that repair the result, and the most that
it may cost before that, over the best."""


class Search:
    """The best schedule so far for `problem`, and the bound, in one order of first runs."""

    def __init__(
        self, problem: Problem, first_runs: Runs, budget: int, clock: Clock, gap: float
    ) -> None:
        self._problem, self._budget, self._clock, self._gap = problem, budget, clock, gap
        self._best: Timeline | None = None
        self._prices: dict[int, float] = {}
        self._proof: tuple[set[int], bool] = set(), False
        """The points of the program that gave the bound, and whether it was integral."""
        self._renumber(first_runs)

    def _renumber(self, first_runs: Runs) -> None:
        self.tables, self.bound = Tables(self._problem, first_runs), 0.0
        self._start = greedy.start(self.tables)
        self._worst = {int(self._start.stage[self._start.memory.argmax()])}

    @property
    def cost(self) -> float:
        return math.inf if self._best is None else self._best.cost

    @property
    def schedule(self) -> Runs:
        """In the problem's own numbers. Empty if none has been found."""
        return self._best.schedule if self._best else ()

    @property
    def is_roomy(self) -> bool:
        """Whether a large graph fits so easily that another style or order is not worth a try."""
        if self._best is None or len(self._problem.ops) < _LARGE_GRAPH:
            return False
        is_nested = np.bincount(self._best.runs).max() > 2
        return not is_nested and self._budget > _ROOMY * self.tables.floors.max()

    def is_near_bound(self) -> bool:
        slack = self._gap * max(self.bound, _NEGLIGIBLE * self._problem.step_cost)
        return self.cost <= self.bound * (1 + 1e-5) + slack

    def run_greedy(self, clock: Clock) -> None:
        if self._budget < self.tables.floors.max():
            return
        is_far = greedy.is_far(self._start, self._budget)
        for style in () if is_far and self._gap == math.inf else (greedy.PLAIN, greedy.FARSIGHTED):
            if not self.is_roomy:
                self._repair(self._start, style, clock)
        if is_far and self._best is None and not self._clock.expired():
            blocks = checkpoints.schedules(self.tables, nested=False)
            self._repair(min(blocks, key=by_peak, default=self._start), greedy.WARY, self._clock)

    def offer(self, schedule: Runs) -> None:
        """`schedule` is in the problem's own numbers. One that fits is taken without any time."""
        self._repair(self.tables.timeline(schedule), greedy.WARY, self._clock)

    def refine(self, reorder: bool, rival: float = math.inf) -> None:
        """Steps 2 to 7, until the bound shows that `rival` seconds cannot be beaten."""
        if self._budget < self.tables.floors.max():
            return
        for _ in self._steps(reorder):
            if self.is_near_bound() or self.bound >= rival or self._clock.expired():
                return

    def _steps(self, reorder: bool) -> Iterator[None]:
        """Pauses before each piece of work, so that the caller can stop it."""
        yield
        self._propose(self._worst, math.inf)
        yield
        unplanned = self._start.memory[self._start.first]
        points = self._worst | {p for p in self.tables.heavy if unplanned[p] > self._budget}
        for depth in (_DEPTH, _DEPTH, 3 * _DEPTH):
            if points and not (depth > _DEPTH and self._prices):
                proposed = self._propose(points, _LARGEST_LINEAR, depth=depth)
                more = self._overflows(proposed, 2, points)
                points = points.union(more) if more or proposed is None else set()
                yield
        self._propose(self._worst, _LARGEST_INTEGRAL, integral=True)
        yield
        yield from self._tighten_bound(unplanned)
        bounding = self._proof[0] or self._worst
        yield from self._grow(self._worst, integral=False)
        if self._best is not None:
            may_reorder = reorder and self.cost > _FAR * self.bound
            clock = self._clock.share(0.85)
            for better in local.improvements(self._best, self._budget, clock, may_reorder):
                self._best = better
                if self.is_near_bound():
                    break
            before, bounding = self.bound, self._follow_order(self._best, bounding)
            yield
            if _FAR * self.bound < before:
                yield from self._grow(self._worst, integral=False)
        yield from self._grow(bounding, integral=True)
        is_small = len(self._problem.ops) <= exact.MOST_OPS
        if is_small and (found := exact.cheapest(self.tables, self._budget, self._clock)):
            self._repair(found, greedy.WARY, self._clock)

    def _follow_order(self, best: Timeline, points: set[int]) -> set[int]:
        """Number the operators as `best` runs them, and bound that order. Renumbers `points`."""
        schedule, numbers = self.schedule, best.first.argsort().argsort().tolist()
        if order.of(schedule) != self.tables.first_runs:
            self._renumber(order.of(schedule))
            self._best = self.tables.timeline(schedule)
            proved, integral = self._proof
            self._solve(self._worst, math.inf)
            self._solve({numbers[point] for point in proved}, math.inf, integral=integral)
        return {numbers[point] for point in points}

    def _repair(self, timeline: Timeline, style: Style, clock: Clock) -> None:
        """Make `timeline` fit, and keep it if it is the best so far."""
        style = dataclasses.replace(style, ceiling=_HOPELESS * self.cost)
        timeline = greedy.fit(timeline, self._budget, clock, style)
        if timeline.fits(self._budget):
            timeline = greedy.relax(timeline, self._budget)
            self._best = timeline if timeline.cost < self.cost else self._best

    def _solve(
        self, points: set[int], largest: float, integral: bool = False, depth: int | None = None
    ) -> Proposal | None:
        """Solve one program, and take its bound."""
        program = PointProgram(self.tables, self._budget, integral=integral, depth=depth)
        proposal = program.solve(points, self._clock, self._gap / 4, largest)
        if proposal is not None and proposal.bound > self.bound:
            self.bound, self._proof = proposal.bound, (points, integral)
        return proposal

    def _propose(
        self, points: set[int], largest: float, integral: bool = False, depth: int | None = None
    ) -> Timeline | None:
        """Solve one program, and repair a few roundings of it. Returns the first, unrepaired."""
        proposal = self._solve(points, largest, integral, depth)
        if proposal is None:
            return None
        self._prices = proposal.prices if depth else self._prices
        tried: dict[bytes, Timeline] = {}
        for threshold, styles, margin in _ROUNDINGS:
            timeline = greedy.from_residents(self.tables, proposal.rounded(threshold))
            is_new = tried.setdefault(timeline.runs.tobytes(), timeline) is timeline
            for style in styles if is_new else ():
                if timeline.cost < margin * self.cost and not self.is_near_bound():
                    self._repair(timeline, style, self._clock)
            if self.is_near_bound() or self._clock.expired():
                break
        return next(iter(tried.values()))

    def _overflows(self, proposed: Timeline | None, radius: int, known: set[int]) -> list[int]:
        """The new points at which a proposal overflows, the worst first."""
        if proposed is None:
            return []
        memory = proposed.memory[proposed.first]
        points = (p for p in summits(memory, radius) if memory[p] > self._budget and p not in known)
        return sorted(points, key=lambda point: -memory[point])

    def _tighten_bound(self, unplanned: Ints) -> Iterator[None]:
        """Try a few small sets of points, as more points can weaken a linear program."""
        floors, worst = self.tables.floors, self._worst
        overflowing = (point for point in summits(floors, 2) if unplanned[point] > self._budget)
        tightest = sorted(set(overflowing) - worst, key=lambda point: (-floors[point], point))
        dearest = sorted(self._prices, key=lambda point: (-self._prices[point], point))
        for ranking, base, counts in ((dearest, set(), (1, 2, 4, 8)), (tightest, worst, (2, 4))):
            for count in (count for count in counts if count < 2 * len(ranking)):
                largest = _LARGEST_BOUNDING if count > 1 else math.inf
                if self._solve(base.union(ranking[:count]), largest) is None:
                    break
                yield

    def _grow(self, points: set[int], *, integral: bool) -> Iterator[None]:
        """Solve the full program, add the points where its proposal overflows most, and repeat."""
        for turn in range(_GROWTHS):
            # Two points are always worth it: they show when everything must rerun twice.
            linear = _LARGEST_BOUNDING if len(points) > 2 else math.inf
            proposed = self._propose(points, _LARGEST_REPEATED if integral else linear, integral)
            yield
            if not (more := self._overflows(proposed, 3, points)):
                return
            points = points.union(more[: 3 if integral else turn + 1])


class Searches:
    """A `Search` for each order of first runs that has come up. Making it runs step 1."""

    def __init__(
        self,
        problem: Problem,
        budget: int,
        clock: Clock,
        gap: float,
        reorder: bool,
        known: Sequence[Runs] = (),
    ) -> None:
        self._new = functools.partial(Search, problem, budget=budget, clock=clock, gap=gap)
        self._problem, self._budget, self._clock, self._reorder = problem, budget, clock, reorder
        self._all: dict[Runs, Search] = {}
        early = clock.share(1 / 2)
        self._given = self._search(tuple(range(len(problem.ops))), early)
        if self._given.cost:
            if reorder and not (self._given.is_roomy or clock.expired()):
                self._search(order.freeing_first(problem), early)
            for schedule in known:
                self._search(order.of(schedule), early).offer(schedule)

    @property
    def best(self) -> Search:
        return min(self._all.values(), key=lambda search: search.cost)

    def offer(self, schedule: Runs) -> None:
        self._search(order.of(schedule), None).offer(schedule)

    def refine(self) -> None:
        """Where the order matters most, a new one is sought first, to compete with the given."""
        is_wide = self._reorder and order.has_choice(self._problem) and self._may_gain_by_order()
        if is_wide:
            first_runs = shifts.low_order(self._given.tables, self._budget, self._clock.share(0.5))
            self._search(first_runs, self._clock.share(1 / 2))
        leader = self.best
        leader.refine(self._reorder)
        if is_wide and leader is not self._given and leader.cost:
            self._given.refine(self._reorder, rival=leader.cost)

    def _may_gain_by_order(self) -> bool:
        """No run crosses the boundary, so the bound there holds for every order."""
        if not self.best.cost:
            return False
        program = PointProgram(self._given.tables, self._budget, integral=False)
        proposal = program.solve({self._problem.boundary}, self._clock)
        return proposal is not None and self.best.cost > _FAR * proposal.bound

    def _search(self, first_runs: Runs, clock: Clock | None) -> Search:
        """A new one runs the greedy, if it gets a clock for that."""
        if first_runs not in self._all:
            self._all[first_runs] = self._new(first_runs)
            if clock is not None:
                self._all[first_runs].run_greedy(clock)
        return self._all[first_runs]
