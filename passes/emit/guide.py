"""Writes a schedule out as advice for the tape: what to hold, and what to recompute when."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.lowering.taped import UNPACK, Key, TapedStep
from autoremat.planner.simulator import Simulation


@dataclass(frozen=True)
class Tick:
    """One call that the tape expects, and what it has to do around that."""

    what: object
    made: int
    """Bytes."""
    moment: int
    """Its position in the schedule."""
    reruns: Sequence[tuple[int, int]]
    """Those that come just before it: the moment of each, and the tick of its first run."""
    releases: Sequence[Key]
    """What the tape needs no longer once it is over."""
    sends: Sequence[Key] = ()
    """Its own results that are offloaded."""
    fetches: Sequence[tuple[int, Key]] = ()
    """Those that start just before it, each with its moment."""


@dataclass(frozen=True)
class Guide:
    """A step that departs from it is still right, since the tape recomputes whatever is missing."""

    ticks: Sequence[Tick]
    spans: Mapping[Key, Sequence[tuple[int, int]]]
    """The moments at which each storage is made, and at which the tape last needs that copy."""
    nests: bool
    is_strict: bool
    """Whether to drop what it drops even when there turns out to be room."""

    def wants(self, key: Key | None, moment: int) -> bool:
        for born, last in self.spans.get(key, ()):  # type: ignore[arg-type]  # noqa: SIM110
            if born <= moment < last:  # `any` takes four times as long, on a hot path.
                return True
        return False


def guide(step: TapedStep, lowered: Lowered, simulation: Simulation, is_strict: bool) -> Guide:
    keys = [step.keys.get(name) for name in lowered.names]
    tick_of = {op: number for number, (op, _, _) in enumerate(step.ticks)}
    lives: dict[int, list[list[int]]] = collections.defaultdict(list)
    moments: list[int] = []
    reruns = collections.defaultdict(list)
    sends, fetches = collections.defaultdict(list), collections.defaultdict(list)
    leaving: set[int] = set()
    for moment, run in enumerate(simulation.runs):
        op, tick = lowered.problem.ops[run.op], tick_of.get(run.op)
        for kind, storage in run.moves:
            key = keys[storage]
            assert key is not None
            if kind == "send":
                sends[key[0]].append(key)
                leaving.add(storage)
            elif kind == "fetch":
                fetches[len(moments)].append((moment, key))
                lives[storage].append([moment, moment])
            elif storage in leaving:  # The tape can let go only at a tick, so at the one before.
                lives[storage][-1][1] = max(lives[storage][-1][1], moments[-1])
                leaving.remove(storage)
        for storage in op.reads if run.again or op.name == UNPACK else ():
            lives[storage][-1][1] = moment
        for storage in op.makes:
            lives[storage].append([moment, moment])
        if tick is not None and run.again:
            reruns[len(moments)].append((moment, tick))
        elif tick is not None:
            moments.append(moment)
    spans, releases = collections.defaultdict(list), collections.defaultdict(list)
    for storage, own in lives.items():
        key = keys[storage]
        for born, last in own:
            if key is not None and born < last:
                spans[key].append((born, last))
                releases[bisect.bisect_left(moments, last)].append(key)
    ticks = [
        Tick(what, made, moment, reruns[number], releases[number], sends[number], fetches[number])
        for number, ((_, what, made), moment) in enumerate(zip(step.ticks, moments, strict=True))
    ]
    return Guide(ticks, dict(spans), step.nests, is_strict)
