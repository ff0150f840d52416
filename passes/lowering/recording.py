"""What the tape notes of a real step, and the planner's problem for it.

Python owns each storage until it lets go, and operators keep their order. So the plan can only
decide what the tape holds beyond that, and what it recomputes once a backward pass has begun.
"""

from __future__ import annotations

import bisect
import collections
import copy
import dataclasses
from dataclasses import dataclass, field
from functools import cached_property

from autoremat.planner.constraints import Reserve, Window
from autoremat.planner.problem import Op, Problem, Storage
from autoremat.values.costed import CostedGraph, Label
from autoremat.values.errors import Origin

Key = tuple[int, int]
"""Names a storage in any run of one step: the tick that made it, and which result it is."""

MARGIN = 0.005
"""The share of the unplanned peak that is left free, for workspaces that are only scaled."""
UNPACK, TURN = "saved tensor", "output gradients"
_RELEASE = "release"


@dataclass(slots=True)
class Made:
    size: int
    pool: int
    label: Label | None
    key: Key | None = None
    freed: int | None = None
    """How many events there had been when Python let go of it."""


@dataclass(slots=True)
class Event:
    op: Op
    origin: Origin
    inputs: tuple[Label, ...] = ()
    tick: int | None = None
    """Ticks count what the tape sees of every step: forward operators, and each unpacking."""


@dataclass
class Recording:
    pools: tuple[str, ...] = ()
    events: list[Event] = field(default_factory=list)
    storages: list[Made] = field(default_factory=list)
    reserves: list[Reserve] = field(default_factory=list)
    """By the numbers of events."""
    ticks: list[tuple[object, int]] = field(default_factory=list)
    """What ran at each, and the bytes that it made."""
    nests: bool = False
    """Whether a backward pass made a graph of its own."""


class Recorded:
    """A recording, lowered. Storages keep their numbers."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        freed = collections.defaultdict(list)
        for number, made in enumerate(recording.storages):
            freed[made.freed].append(number)
        self.events: list[Event] = []
        self._numbers: list[int] = []
        for count, event in enumerate(recording.events, start=1):
            self._numbers.append(len(self.events))
            self.events.append(event)
            late = tuple(s for s in freed[count] if s not in (*event.op.reads, *event.op.makes))
            if late:
                self.events.append(Event(Op(_RELEASE, 0.0, late, recomputable=False), event.origin))

    @cached_property
    def problem(self) -> Problem:
        recording, numbers = self.recording, self._numbers
        made = recording.storages
        turns = [count for count, event in enumerate(recording.events) if event.op.name == TURN]
        ops, opening = [], collections.defaultdict(list)
        for number, event in enumerate(self.events):
            op = event.op
            ends = [made[storage].freed for storage in op.makes]
            turn = len(turns) if None in ends else bisect.bisect_left(turns, max(ends, default=0))  # type: ignore[type-var]
            is_local = all(made[storage].pool == op.pool for storage in (*op.reads, *op.makes))
            is_free = op.recomputable and is_local and bool(op.makes) and turn < len(turns)
            if is_free:
                opening[numbers[turns[turn]]].append(number)
            ops.append(dataclasses.replace(op, recomputable=is_free, ordered=True))
        return Problem(
            tuple(ops),
            tuple(Storage(each.size, each.freed is None, pool=each.pool) for each in made),
            numbers[turns[-1]],
            tuple(
                dataclasses.replace(r, start=numbers[r.start], stop=r.stop and numbers[r.stop])
                for r in recording.reserves
            ),
            windows=tuple(
                Window((*own,), ((turn, None),), "while Python runs")
                for turn, own in opening.items()
            ),
            pools=recording.pools,
        )

    @property
    def movable(self) -> list[int]:
        """The storages that the tape could also recompute, if a later step departs from this."""
        problem = self.problem
        return [s for s, op in enumerate(problem.producer) if problem.ops[op].recomputable]

    def with_problem(self, problem: Problem) -> Recorded:
        changed = copy.copy(self)
        vars(changed).pop("graph", None)
        changed.problem = problem
        return changed

    @cached_property
    def graph(self) -> CostedGraph:
        problem = self.problem
        held = {number for number, storage in enumerate(problem.storages) if storage.held}
        outputs = frozenset(s for s in held if problem.producer[s] < problem.boundary)
        return CostedGraph(
            problem,
            problem,
            tuple(event.origin for event in self.events),
            outputs,
            frozenset(held - outputs),
            tuple(made.label for made in self.recording.storages),
            tuple(event.inputs for event in self.events),
            {},
        )

    @property
    def data_flow(self) -> CostedGraph:
        """The graph without the reads that only stand for Python's references."""
        ops = (Op(_RELEASE, 0.0) if op.name == _RELEASE else op for op in self.problem.ops)
        return dataclasses.replace(
            self.graph, problem=dataclasses.replace(self.problem, ops=(*ops,))
        )
