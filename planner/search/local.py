"""Local search: disturb a schedule, have the greedy mend it, and keep it if it is about as cheap.

A step either undoes some reruns, so that the room is found elsewhere, or shifts runs to make room.
Near the minimum this finds better schedules than the integer program does in the same time.
"""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Iterator

import numpy as np

from autoremat.planner.search import greedy, shifts
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.evict import Style
from autoremat.planner.search.timeline import Ints, Timeline

_WORK = 300_000
"""The number of steps times the schedule's length."""
_MOST_STEPS = 600
_FRUITLESS_STEPS = 150
_PATIENCE = 4
"""Rounds of eviction without progress, after which a step is given up."""
_NOISE = 0.5
"""Half of the steps see each cost multiplied by a log-normal factor of this spread."""
_TEMPERATURE = 0.005
"""A schedule that is slower by this share is taken about one time in three."""
_WINDOWS = (3, 8, 16)
_SHIFTING = 0.2
"""The share of the steps that shift runs."""
_RUNS_PER_ROUND = 25


def improvements(
    timeline: Timeline, budget: int, clock: Clock, reorder: bool
) -> Iterator[Timeline]:
    """Ever cheaper schedules within `budget`, which `timeline` fits."""
    rng, tables = random.Random(0), timeline.tables
    best, fruitless = timeline, 0
    for _ in range(min(_MOST_STEPS, _WORK // len(best.runs), 12 * int(best.again.sum()))):
        optional = _optional(timeline)
        if not len(optional) or fruitless >= _FRUITLESS_STEPS or clock.expired():
            return
        fruitless += 1
        spared: Collection[int] = ()
        if rng.random() < _SHIFTING:
            aim, rounds = int(budget * rng.uniform(0.8, 1)), len(best.runs) // _RUNS_PER_ROUND + 1
            changed = shifts.shifted(timeline, aim, rounds, rng, clock, reorder=reorder)
        else:
            undone, spared = _to_undo(timeline, optional, rng)
            changed = Timeline(tables, np.delete(timeline.runs, undone)).pruned()
        style = rng.choice((greedy.PLAIN, greedy.WARY, greedy.FARSIGHTED))
        noise = np.random.default_rng(rng.getrandbits(32)).normal(0, _NOISE, len(tables.cost))
        costs = (tables.costs * np.exp(noise)).tolist() if rng.random() < 0.5 else None
        style = Style(style.reach, style.wary, costs, spared, _PATIENCE, ceiling=2 * best.cost)
        changed = greedy.fit(changed, budget, clock, style)
        if not changed.fits(budget):
            continue
        changed = greedy.relax(changed, budget)
        if changed.cost <= timeline.cost * (1 - _TEMPERATURE * math.log(1 - rng.random())):
            timeline = changed
        if changed.cost < best.cost * (1 - 1e-9):
            best, fruitless = changed, 0
            yield best


def _optional(timeline: Timeline) -> Ints:
    """The positions of the reruns, less those that bring back a dropped storage."""
    tables, positions = timeline.tables, np.flatnonzero(timeline.again)
    if not tables.dropped:
        return positions
    later = positions[positions > timeline.boundary]
    ops, firsts = np.unique(timeline.runs[later], return_index=True)
    is_needed = [not tables.dropped.isdisjoint(tables.makes[op]) for op in ops]
    return np.setdiff1d(positions, later[firsts[np.array(is_needed, dtype=bool)]])


def _to_undo(
    timeline: Timeline, optional: Ints, rng: random.Random
) -> tuple[Ints, Collection[int]]:
    """The positions to undo, around a dear or often repeated rerun, and what not to evict again."""
    tables, ops = timeline.tables, timeline.runs[optional]
    weights = (tables.costs[ops] + 1e-12) * np.bincount(ops)[ops] ** 2
    [position] = rng.choices(optional.tolist(), weights.tolist())
    op = timeline.runs[position]
    kind = rng.choice(("alone", "stage", "window"))
    if kind == "alone":
        return np.array([position]), tables.makes[op]
    if kind == "stage":
        undone = optional[timeline.stage[optional] == timeline.stage[position]]
    else:
        undone = optional[abs(ops - op) <= rng.choice(_WINDOWS)]
    return undone, rng.choice((tables.makes[op], ()))
