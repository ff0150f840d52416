"""The exact model with a link: it also chooses each move, and keeps the time of every slot."""

from __future__ import annotations

import collections
from typing import Any

from autoremat.planner.constraints import Move
from autoremat.planner.problem import Schedule
from autoremat.planner.search import slots
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.timeline import Tables

MOST_OPS = 12
_TIME_STEPS = 1 << 12
_PRECEDENCE = {"send": 0, "drop": 1, "fetch": 2}


def best(tables: Tables, budget: int, clock: Clock) -> Schedule:
    """Empty if none was found."""
    model = _Model(tables, budget)
    runs = [(op, model.add(op, stage)) for op, stage in slots.slots_of(tables)]
    solver = slots.solved(model.finished(), clock)
    if solver is None:
        return ()
    chosen = [
        (solver.value(t), at, move) for move, at, flag, t in model.moves if solver.value(flag)
    ]
    moves, latest = collections.defaultdict(list), dict.fromkeys(_PRECEDENCE, 0)
    for _, at, move in sorted(chosen):
        if move.kind != "drop":  # A copy cannot overtake one that was started earlier.
            at = latest[move.kind] = max(at, latest[move.kind])
        moves[at].append(move)
    schedule: list[int | Move] = []
    for at, (op, flag) in enumerate(runs):
        schedule += sorted(moves[at], key=lambda move: _PRECEDENCE[move.kind])
        schedule += [op] * solver.value(flag)
    return tuple(schedule)


class _Model(slots.Model):
    def __init__(self, tables: Tables, budget: int) -> None:
        super().__init__(tables, budget)
        link = tables.problem.link
        assert link is not None
        seconds = {storage: link.seconds(tables.size[storage]) for storage in link.storages}
        self._tick = _TIME_STEPS / max(*tables.cost, *seconds.values(), 1e-12)
        self._copy = {storage: round(self._tick * own) for storage, own in seconds.items()}
        self._horizon = 4 * _TIME_STEPS * len(tables.cost) ** 2
        self._sent = {storage: self._flag() for storage in link.storages}
        self._model.add(sum(tables.size[s] * x for s, x in self._sent.items()) <= link.capacity)
        self._now: Any = 0
        self._count = 0
        self._away: dict[int, Any] = {}
        self._sending: dict[int, Any] = {}
        self._ends: dict[int, Any] = {}
        """When each storage's copy out is over, and its latest copy back."""
        self._copies: dict[str, list[Any]] = {"send": [], "fetch": []}
        self._flags: list[Any] = []
        self.moves: list[tuple[Move, int, Any, Any]] = []
        """Each with the slot that it comes before, whether it is made, and when."""

    def add(self, op: int, stage: int) -> Any:
        tables, model = self._tables, self._model
        waited = self._after(self._now)
        for storage in self._away:
            self._move(storage, waited, may_fetch=stage > tables.problem.boundary)
        runs, start = super().add(op, stage), self._after(waited)
        self._flags.append(runs)
        for storage in self._away.keys() & set(tables.reads[op]):
            if stage > tables.problem.boundary:
                model.add(start >= self._ends[storage]).only_enforce_if(runs)
        self._now = self._after(start + round(self._tick * tables.cost[op]) * runs)
        self._count += 1
        for storage in self._sent.keys() & set(tables.makes[op]):
            if op < stage:
                model.add_implication(runs, ~self._sent[storage])
                continue
            self._away[storage], self._ends[storage] = self._never, 0
            self._sending[storage] = self._start(
                Move("send", storage), self._sent[storage], self._now
            )
        return runs

    def finished(self) -> Any:
        for copies in self._copies.values():
            self._model.add_no_overlap(copies)
        self._model.minimize(self._now * (len(self._flags) + 1) + sum(self._flags))
        return self._model

    def _move(self, storage: int, now: Any, may_fetch: bool) -> None:
        model, here, away = self._model, self._resident[storage], self._away[storage]
        drop, fetch = self._flag(), self._flag() if may_fetch else self._never
        model.add_bool_and([here, self._sent[storage]]).only_enforce_if(drop)
        model.add(now >= self._sending[storage]).only_enforce_if(drop)
        model.add_implication(fetch, away)
        self._resident[storage], self._away[storage] = self._flag(), self._flag()
        model.add(self._resident[storage] == here - drop + fetch)
        model.add(self._away[storage] == away + drop - fetch)
        self._bytes += self._tables.size[storage] * (fetch - drop)
        self._flags.append(drop)
        self.moves.append((Move("drop", storage), self._count, drop, now))
        if may_fetch:
            end = self._start(Move("fetch", storage), fetch, now)
            self._ends[storage] = self._after(self._ends[storage])
            model.add(self._ends[storage] >= end).only_enforce_if(fetch)

    def _start(self, move: Move, flag: Any, earliest: Any) -> Any:
        """A copy that may be made, and its end."""
        start, length = self._after(earliest), self._copy[move.storage]
        interval = self._model.new_optional_fixed_size_interval_var(start, length, flag, "")
        self._copies[move.kind].append(interval)
        self._flags.append(flag)
        self.moves.append((move, self._count, flag, start))
        return start + length

    def _after(self, earliest: Any) -> Any:
        moment = self._model.new_int_var(0, self._horizon, "")
        self._model.add(moment >= earliest)
        return moment
