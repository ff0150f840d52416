"""A quick sketch of added time against peak, from a report alone."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING

from autoremat.planner.clock import Clock
from autoremat.planner.problem import Schedule
from autoremat.planner.solver import InfeasibleError, solve
from autoremat.reports.record import Point

if TYPE_CHECKING:
    from autoremat.reports.report import PlanReport

_STOPS = (1 / 2, 3 / 4, 1 / 4, 7 / 8, 5 / 8, 3 / 8, 1 / 8, 1 / 16, 3 / 16, 15 / 16)
"""Between the least peak and the most, in an order that spans the range if time runs out."""


def frontier(report: PlanReport, seconds: float) -> list[Point]:
    """By rising peak. Each is a real schedule, but a full solve may find a faster one."""
    problem, ledger, clock = report._problem, report._ledger, Clock(seconds)
    changed = problem.step_cost - ledger.step_seconds
    points = [Point(report.predicted_peak, report.overhead), Point(report.unplanned_peak, 0.0)]
    found: dict[int, Schedule] = {ledger.simulation.peak: report._schedule}

    def attempt(budget: int | None, share: float) -> None:
        fitting = [peak for peak in found if budget is None or peak <= budget]
        with contextlib.suppress(InfeasibleError):
            solution = solve(
                problem,
                budget,
                time_limit=clock.left() * share,
                gap=math.inf,
                reorder=budget is None and not report.opaque,
                start=found[max(fitting)],
            )
            found[solution.peak] = solution.schedule
            points.append(Point(solution.peak, ledger.share(changed + solution.added_cost)))

    attempt(None, 0.4)
    low, high = max(min(found), 1), max(report.unplanned_peak, *found)
    for stop in _STOPS:
        if not clock.expired():
            attempt(int(low * (high / low) ** stop), 0.5)
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.peak, point.overhead)):
        if not best or point.overhead < best[-1].overhead:
            best.append(point)
    return best
