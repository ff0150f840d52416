"""Schedules that keep only what crosses some cuts through the forward pass, as one would by hand.

They take near-linear time, and suit the long chains on which eviction only moves the peak about.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator

import numpy as np

from autoremat.planner.search import greedy
from autoremat.planner.search.timeline import Tables, Timeline


def schedules(tables: Tables, *, nested: bool) -> Iterator[Timeline]:
    """For ..., 4, 2, 1 and no cuts. All are kept, unless they are `nested`."""
    for doublings in reversed(range(3 * nested, tables.problem.boundary.bit_length() // 2 + 3)):
        count = (1 << doublings) // 2
        residents = (
            _nested(tables, count) if nested else {tables.problem.boundary: kept(tables, count)}
        )
        residents[tables.problem.boundary] -= tables.dropped
        timeline = greedy.from_residents(tables, residents)
        if timeline.is_allowed:
            yield timeline


def kept(tables: Tables, count: int) -> set[int]:
    """The storages that cross any of `count` cuts."""
    return set().union(*_cuts(tables, count).values())


def _nested(tables: Tables, count: int) -> dict[int, set[int]]:
    """The residents each time that the backward pass has got past a cut.

    With 13 cuts still ahead of it, it holds the 13th, the 12th and the 8th: one for each bit.
    """
    turn, cuts = tables.problem.boundary, _cuts(tables, count)
    places, crossing = [*cuts], [*cuts.values()]
    makers = ([tables.producer[s] for s in reads] for reads in tables.reads[turn:])
    latest = [max((op for op in ops if op < turn), default=0) for ops in makers]
    residents: dict[int, set[int]] = {}
    live: set[int] = set()
    before = None
    for op, needed in enumerate(np.maximum.accumulate(latest[::-1])[::-1].tolist(), turn):
        if (ahead := bisect.bisect_left(places, needed)) != before:
            live = {s for s in live if max(tables.readers[s], default=0) >= op}
            held = (ahead >> bit << bit for bit in range(ahead.bit_length()))
            residents[op], before = live.union(*(crossing[n - 1] for n in held)), ahead
        live.update(tables.makes[op])
    return residents


def _cuts(tables: Tables, count: int) -> dict[int, set[int]]:
    """By the operator that each cut follows, in order, the storages that cross it.

    The cuts lie about equally many bytes apart, each where the least crosses it.
    """
    turn, touched, ops = tables.problem.boundary, tables.touches[0], tables.touch_ops
    last_use = np.full(len(tables.size), -1)
    np.maximum.at(last_use, touched[ops < turn], ops[ops < turn])
    storages = np.flatnonzero(last_use >= 0)  # Those of the forward pass.
    born, last = np.array(tables.producer, int)[storages], last_use[storages]
    sizes, is_saved = tables.sizes[storages], np.isin(storages, touched[ops >= turn])
    crossing = (np.bincount(born, sizes, turn + 1) - np.bincount(last, sizes, turn + 1)).cumsum()
    saved = np.bincount(born, sizes * is_saved, turn + 1).cumsum()
    ends = np.searchsorted(saved, saved[-1] * (np.arange(count) + 1) / (count + 1)).tolist()
    reach = turn // (2 * count + 2) + 1
    nearby = (range(max(end - reach, 0), min(end + reach, turn)) for end in ends)
    places = sorted(
        min(near, key=lambda cut: (crossing[cut], abs(cut - end)), default=0)
        for near, end in zip(nearby, ends, strict=True)
    )
    cuts: dict[int, set[int]] = {place: set() for place in places}
    firsts, stops = np.searchsorted(places, born), np.searchsorted(places, last)
    for at in np.flatnonzero(firsts < stops):
        for place in places[firsts[at] : stops[at]]:
            cuts[place].add(int(storages[at]))
    return cuts
