"""A problem with a link, as one without, once it is settled which storages may be offloaded.

Each of those is then made by an operator that reads nothing and costs little, and whose reruns are
its fetches. The search for recomputations does the rest, and `_timed` places the moves.
"""

from __future__ import annotations

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from autoremat.planner.constraints import Move, Window
from autoremat.planner.problem import Op, Problem, Runs, Schedule, Storage
from autoremat.planner.search import order
from autoremat.planner.simulator import simulate

_PRICE = 0.02
"""The share of its seconds that a fetch is charged, since most of it hides behind operators."""


class Offloaded:
    """`problem` is `linked` with `storages` offloaded, and without its link."""

    def __init__(self, linked: Problem, storages: Collection[int]) -> None:
        self.linked, self.storages = linked, frozenset(storages)
        link, replace = linked.link, dataclasses.replace
        assert link is not None
        ops: list[Op] = []
        made, numbers, fetches = [*linked.storages], {}, []
        for number, op in enumerate(linked.ops):
            numbers[number] = len(ops)
            if not self.storages.isdisjoint(op.reuses):
                op = replace(op, reuses=tuple(s for s in op.reuses if s not in self.storages))
            own = [storage for storage in op.makes if storage in self.storages]
            if own:
                firsts = {storage: len(made) + n for n, storage in enumerate(own)}
                made += (Storage(made[storage].size) for storage in own)
                for sibling in set(op.makes) - self.storages:
                    made[sibling] = replace(made[sibling], dropped=False)
                op = replace(op, makes=(*(firsts.get(s, s) for s in op.makes),), recomputable=False)
            # A fetch's first run stands for its storage's making, so the two must stay together.
            if self.storages and number < linked.boundary:
                op = replace(op, ordered=True)
            ops.append(op)
            for storage in own:
                fetches.append(len(ops))
                cost = _PRICE * link.seconds(made[storage].size)
                ops.append(Op("fetch", cost, makes=(storage,), ordered=True))
        problem = order.renumbered(linked, ops, numbers, storages=tuple(made), link=None)
        window = Window((*fetches,), ((problem.boundary, None),), "before the backward pass")
        self.problem = problem.constrained(windows=[window]) if fetches else problem
        self._own = {new: old for old, new in numbers.items()}

    def schedule(self, runs: Runs, budget: int) -> Schedule:
        """The linked problem's schedule for one of `problem` that fits `budget`."""
        own = tuple(self._own[number] for number in runs if number in self._own)
        return _timed(self.linked, own, self.storages, budget) if self.storages else own


@dataclass
class _Gap:
    """A storage is idle after the run at `since`, and read at `until`."""

    storage: int
    size: int
    since: int
    until: int
    gone: int = 0


def _timed(problem: Problem, runs: Runs, storages: Collection[int], budget: int) -> Schedule:
    """`runs` with moves. A copy starts as early as memory allows, and a drop comes as late."""
    free = tuple(
        dataclasses.replace(s, dropped=False) if s.dropped else s for s in problem.storages
    )
    kept = simulate(problem.alike(storages=free), runs)
    room = budget - np.array([run.during for run in kept.runs])
    turn, touches = runs.index(problem.boundary), collections.defaultdict(list)
    for position, number in enumerate(runs):
        for storage in (*problem.ops[number].reads, *problem.ops[number].makes):
            if storage in storages:
                touches[storage].append(position)
    gaps = [
        _Gap(storage, problem.storages[storage].size, since, until)
        for storage, positions in touches.items()
        for since, until in itertools.pairwise(positions)
        if until > max(turn, since + 1)
    ]
    forced = [gap for gap in gaps if problem.storages[gap.storage].dropped and gap.since < turn]
    for gap in forced:
        gap.gone = gap.since + 1
        room[gap.gone : gap.until] += gap.size
    used = [*forced, *_dropped([gap for gap in gaps if not gap.gone], room)]

    moves = collections.defaultdict(list)
    for storage in sorted({gap.storage for gap in used}):
        moves[touches[storage][0] + 1].append(Move("send", storage))
    for gap in used:
        moves[gap.gone].append(Move("drop", gap.storage))
    latest = turn + 1  # Fetches share one queue, so they start in the order that they are needed.
    for gap in sorted(used, key=lambda gap: gap.until):
        latest = max(latest, gap.gone + 1)
        tight = np.flatnonzero(room[latest : gap.until] < gap.size)
        latest += int(tight[-1]) + 1 if len(tight) else 0
        room[latest : gap.until] -= gap.size
        moves[latest].append(Move("fetch", gap.storage))
    return tuple(entry for at, number in enumerate(runs) for entry in (*moves.get(at, ()), number))


def _dropped(gaps: Sequence[_Gap], room: np.typing.NDArray[np.int64]) -> list[_Gap]:
    """Wherever there is no room, drop what is needed last. Then keep what turns out to fit."""
    waiting, used = sorted(gaps, key=lambda gap: -gap.since), []
    idle: list[tuple[int, int, int, _Gap]] = []
    for position in np.flatnonzero(room < 0).tolist():
        while waiting and waiting[-1].since < position:
            gap = waiting.pop()
            heapq.heappush(idle, (-gap.until, gap.since, gap.storage, gap))
        while room[position] < 0 and idle and idle[0][3].until > position:
            gap = heapq.heappop(idle)[3]
            gap.gone = position
            room[position : gap.until] += gap.size
            used.append(gap)
    for gap in used[::-1]:
        if room[gap.gone : gap.until].min() >= gap.size:
            room[gap.gone : gap.until] -= gap.size
            gap.gone = 0
    return [gap for gap in used if gap.gone]
