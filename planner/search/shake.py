"""Local search: undo some reruns, let the greedy find the room elsewhere, and anneal.

Near the minimum this finds better schedules than the integer program does in the same time. It
proves nothing, and on a large graph each step mends one place only.
"""

from __future__ import annotations

import dataclasses
import math
import random
from collections.abc import Collection, Iterator

import numpy as np

from autoremat.planner.search import greedy
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.timeline import Ints, Timeline

_WORK = 250_000
"""The number of steps times the schedule's length."""
_MOST_STEPS = 400
_FRUITLESS_STEPS = 100
_PATIENCE = 4
"""Rounds of eviction without progress, after which a step is given up."""
_NOISE = 0.5
"""Half of the steps see each cost multiplied by a log-normal factor of this spread."""
_TEMPERATURE = 0.01
"""A schedule that is slower by this share is taken about one time in three."""
_WINDOWS = (3, 8, 16)


def improvements(timeline: Timeline, budget: int, clock: Clock) -> Iterator[Timeline]:
    """Ever cheaper schedules within `budget`, which `timeline` fits."""
    rng, tables = random.Random(0), timeline.tables
    best = timeline
    steps = min(_MOST_STEPS, _WORK // len(timeline.runs), 8 * int(timeline.again.sum()))
    fruitless = 0
    for _ in range(steps):
        optional = _optional(timeline)
        if not len(optional) or fruitless >= _FRUITLESS_STEPS or clock.expired():
            return
        undone, spared = _move(timeline, optional, rng)
        style = rng.choice((greedy.PLAIN, greedy.WARY, greedy.FARSIGHTED))
        noise = np.random.default_rng(rng.getrandbits(32)).normal(0, _NOISE, len(tables.cost))
        costs = (tables.costs * np.exp(noise)).tolist() if rng.random() < 0.5 else None
        style = dataclasses.replace(style, costs=costs, patience=_PATIENCE, ceiling=2 * best.cost)
        shaken = Timeline(tables, np.delete(timeline.runs, undone)).pruned()
        shaken = greedy.fit(shaken, budget, clock, style, spared)
        fruitless += 1
        if not shaken.fits(budget):
            continue
        shaken = greedy.relax(shaken, budget)
        if shaken.cost <= timeline.cost * (1 - _TEMPERATURE * math.log(1 - rng.random())):
            timeline = shaken
        if shaken.cost < best.cost * (1 - 1e-9):
            best, fruitless = shaken, 0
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


def _move(timeline: Timeline, optional: Ints, rng: random.Random) -> tuple[Ints, Collection[int]]:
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
