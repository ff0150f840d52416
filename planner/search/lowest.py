"""Searches for the schedule with the lowest peak.

The search never looks at measured times. They differ from run to run, and a minimum that has
been reported must be reached again by the next process that asks for it.
"""

from __future__ import annotations

import functools

from autoremat.planner.problem import Problem
from autoremat.planner.search import greedy
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.timeline import Tables, Timeline

_RESOLUTION = 0.005
"""The search stops when it could gain less than this share of the peak."""


def lowest(problem: Problem, clock: Clock, enough: int = 0) -> Timeline:
    """The lowest schedule found, or the first whose peak is at most `enough`."""
    traffic = [
        1.0 + sum(problem.storages[storage].size for storage in (*op.reads, *op.makes))
        for op in problem.ops
    ]
    tables = Tables(problem, traffic)
    best = start = greedy.start(tables)
    floor = int(tables.floors.max())
    out_of_reach, target = floor - 1, floor
    blocks = functools.cache(lambda: greedy.leanest_blocks(tables))
    while best.peak > max(enough, out_of_reach + 1) and not clock.expired():
        for origin, style in ((start, greedy.FARSIGHTED), (best, greedy.WARY)):
            found = greedy.fit(origin, target, clock, style)
            if found.peak < best.peak:
                best = greedy.relax(found, found.peak)
            if best.peak <= max(target, enough):
                break
        else:
            out_of_reach = target
        if target == floor and best.peak > max(target, enough):
            best = min(best, blocks(), key=lambda timeline: timeline.peak)
        if best.peak - out_of_reach <= _RESOLUTION * best.peak:
            break
        target = (out_of_reach + best.peak) // 2
    is_cut_short = best.peak > enough and clock.expired() and greedy.is_far(start, floor)
    if is_cut_short and blocks().peak <= best.peak:
        best = greedy.fit(blocks(), max(floor, enough), clock.at_least(1), greedy.WARY)
    return best
