"""A quick sketch of added time against peak, from a report alone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from typing import TYPE_CHECKING

from autoremat.planner.problem import Schedule
from autoremat.planner.search.clock import Clock
from autoremat.planner.simulator import ScheduleError
from autoremat.planner.solver import InfeasibleError, Solution, relaxed, solve
from autoremat.reports import blockwise
from autoremat.reports.record import Point

if TYPE_CHECKING:
    from autoremat.reports.report import PlanReport

_STOPS = (1 / 2, 3 / 4, 1 / 4, 7 / 8, 5 / 8, 3 / 8, 1 / 8, 1 / 16, 3 / 16, 15 / 16)
"""Between the least peak and the most, in an order that spans the range if time runs out."""


def own_point(report: PlanReport) -> Point:
    """Of one pass, as the rest of the frontier is. A pipeline's peak is for many."""
    peak = min(report.predicted_peak, report._ledger.simulation.peak)
    return Point(peak, report.overhead - report.saving)


def frontier(report: PlanReport, seconds: float) -> list[Point]:
    """By rising peak. Each is a real schedule, but a full solve may find a faster one."""
    accounts, clock = report._ledger, Clock(seconds)
    problem = dataclasses.replace(report._problem, caps=())
    own, unplanned = own_point(report), max(accounts.record.unplanned.held)
    changed = own.overhead * accounts.step_seconds - accounts.simulation.added_cost
    points = [own, Point(unplanned, 0.0)]
    found: dict[int, Schedule] = {accounts.simulation.peak: report._schedule}

    def note(solution: Solution) -> None:
        found[solution.peak] = solution.schedule
        points.append(Point(solution.peak, accounts.share(changed + solution.added_cost)))

    def attempt(budget: int | None, share: float) -> None:
        start = found[max(peak for peak in found if peak <= (budget or min(found)))]
        may_reorder = budget is None and not report.opaque
        quick = functools.partial(solve, time_limit=clock.left() * share, gap=math.inf)
        with contextlib.suppress(InfeasibleError):
            note(quick(problem, budget, reorder=may_reorder, start=start))

    # On a large graph the search for the least peak gets nowhere in this time. This is a start.
    blocks = blockwise.schedule(problem, [accounts.module(op) for op in range(len(problem.ops))])
    with contextlib.suppress(ScheduleError):  # A policy may forbid it.
        start = Solution.of(problem, blocks or (), None)
        if start.peak < min(found):
            note(Solution.of(problem, relaxed(problem, start.schedule, start.peak), None))
    attempt(None, 0.25)
    low, high = max(min(found), 1), max(unplanned, *found)
    for stop in _STOPS:
        if not clock.expired():
            attempt(int(low * (high / low) ** stop), 0.5)
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.peak, point.overhead)):
        if not best or point.overhead < best[-1].overhead:
            best.append(point)
    return best
