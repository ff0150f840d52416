"""Joins the graphs of a model's regions, and what was measured between them, into one problem.

A survey is one real step with the allocator read at every mark: where a region's forward or
backward starts and ends, and where an opaque module's does. Taking off what the regions held
leaves the memory of everything else, which no plan changes. That becomes the workspace of one
operator for each stretch between regions, and one storage under each region.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from autoremat.devices.device import Reading
from autoremat.engine.fallback.opaque import Profile
from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.problem import Op, Problem, Schedule, Storage
from autoremat.values.costed import CostedGraph, Label, Pick
from autoremat.values.errors import Origin


@dataclass(eq=False)
class Visit:
    """One call of a region or of an opaque module."""

    key: Hashable
    name: str
    lowered: Lowered | None = None
    kept: int = 0
    """The bytes that the region left for its backward during the survey."""
    profile: Profile | None = None
    numbers: dict[int, int] = field(default_factory=dict)
    """Its own operator number, by the number in the joined problem."""


Mark = tuple[str, Visit | None]
"""A region's "forward", "returned", "backward" or "done", or the step's "turn" or "end"."""


class Splice:
    def __init__(
        self, marks: Sequence[Mark], readings: Sequence[Reading], outside: int, late: int, turn: int
    ) -> None:
        """The survey did not see `outside` bytes all through the step, `late` bytes all through the
        backward, and `turn` bytes as the backward starts."""
        self._ops: list[Op] = []
        self._eager: list[Op] = []
        self._origins: list[Origin] = []
        self._storages: list[Storage] = []
        self._tensors: list[Label | None] = []
        self._inputs: dict[int, tuple[Label, ...]] = {}
        self._picks: dict[int, Pick] = {}
        self._first: dict[Visit, int] = {}
        self._boundary, self._extra = 0, outside
        # A region that no gradient reached stays as it was surveyed.
        finished = {visit for event, visit in marks if event == "done"}
        self._last_mark = {visit: index for index, (_, visit) in enumerate(marks)}
        self.visits = [visit for event, visit in marks if visit and event == "forward"]
        self._pending = margin = 0
        for index, ((event, visit), reading) in enumerate(zip(marks, readings, strict=True)):
            is_region = visit in finished and visit is not None and visit.lowered is not None
            if not (is_region and event in ("returned", "done")):
                self._glue(reading, margin + (turn if event == "turn" else 0))
            margin = 0
            if event == "turn":
                self._boundary, self._extra, margin = len(self._ops), outside + late, turn
            elif visit is not None and visit.profile is not None:
                self._opaque(visit, event, is_last=index == self._last_mark[visit])
                # The split between experts can be as uneven as it likes.
                margin = visit.profile.worst if visit.profile.is_dynamic else 0
            elif visit is not None and is_region and event in ("forward", "backward"):
                self._region(visit, event, reading)

    @property
    def problem(self) -> Problem:
        return self.graph.problem

    @cached_property
    def graph(self) -> CostedGraph:
        storages, none = tuple(self._storages), frozenset[int]()
        problem = Problem(tuple(self._ops), storages, self._boundary)
        eager = Problem(tuple(self._eager), storages, self._boundary)
        inputs = tuple(self._inputs.get(number, ()) for number in range(len(self._ops)))
        origins, tensors = tuple(self._origins), tuple(self._tensors)
        return CostedGraph(problem, eager, origins, none, none, tensors, inputs, self._picks)

    def split(self, schedule: Schedule) -> dict[Visit, Schedule]:
        """Each visit's own schedule."""
        owners = {number: visit for visit in self.visits for number in visit.numbers}
        runs: dict[Visit, list[int]] = {visit: [] for visit in self.visits}
        for op in schedule:
            if op in owners:
                runs[owners[op]].append(owners[op].numbers[op])
        return {visit: tuple(own) for visit, own in runs.items()}

    def is_local(self, schedule: Schedule) -> bool:
        """Whether each region's reruns fall within its own forward or backward, as they must."""
        owners = {number: v for v in self.visits if v.lowered for number in v.numbers}
        stage = -1
        for op in schedule:
            if op <= stage and op in owners and owners.get(stage) is not owners[op]:
                return False
            stage = max(stage, op)
        return True

    def _glue(self, reading: Reading, margin: int) -> None:
        workspace = max(reading.peak - self._pending, 0) + self._extra + margin
        self._add(Op("Python", reading.seconds, workspace=workspace, recomputable=False), Origin())

    def _opaque(self, visit: Visit, event: str, is_last: bool) -> None:
        profile, origin = visit.profile, Origin(visit.name)
        assert profile is not None
        if event == "forward":
            # In the survey it was rerun if it could be, and else what it saved is in the readings.
            size = profile.worst - (0 if profile.is_repeatable else profile.saved)
            self._first[visit] = self._storage(size, held=is_last)
            visit.numbers[len(self._ops)] = 0
            makes = (self._first[visit],)
            self._add(Op("opaque", profile.seconds, (), makes, 0, profile.is_repeatable), origin)
        elif is_last:
            self._add(Op("opaque backward", 0.0, (self._first[visit],), recomputable=False), origin)

    def _region(self, visit: Visit, event: str, reading: Reading) -> None:
        assert visit.lowered is not None
        graph = visit.lowered.graph
        problem, origin = graph.problem, Origin(visit.name)
        seeds = problem.ops[problem.boundary].makes
        base = self._storage(max(reading.held - self._pending, 0) + self._extra)
        self._add(Op("region", 0.0, makes=(base,), recomputable=False), origin)
        if event == "forward":
            self._first[visit] = len(self._storages)
            # The gradients that arrive are already in the reading.
            for number, storage in enumerate(problem.storages):
                self._storage(0 if number in seeds else storage.size, label=graph.tensors[number])
        first = self._first[visit]
        held = {number for number, storage in enumerate(problem.storages) if storage.held}

        def moved(op: Op, number: int) -> Op:
            return dataclasses.replace(
                op,
                reads=tuple(first + s for s in op.reads),
                makes=tuple(first + s for s in op.makes),
                reuses=tuple(first + s for s in op.reuses if s not in seeds),
                workspace=0 if number == problem.boundary else op.workspace,
                recomputable=op.recomputable and held.isdisjoint(op.makes),
            )

        span = (0, problem.boundary) if event == "forward" else (problem.boundary, len(problem.ops))
        for number in range(*span):
            visit.numbers[len(self._ops)] = number
            self._inputs[len(self._ops)] = graph.inputs[number]
            if number in graph.picks:
                self._picks[len(self._ops)] = graph.picks[number]
            eager = moved(graph.eager.ops[number], number)
            self._add(moved(problem.ops[number], number), graph.origins[number], eager)
        lasting = () if event == "forward" else tuple(first + storage for storage in sorted(held))
        self._add(Op("region end", 0.0, (base, *lasting), recomputable=False), origin)
        self._pending += visit.kept if event == "forward" else -visit.kept

    def _storage(self, size: int, held: bool = False, label: Label | None = None) -> int:
        self._tensors.append(label)
        self._storages.append(Storage(size, held))
        return len(self._storages) - 1

    def _add(self, op: Op, origin: Origin, eager: Op | None = None) -> None:
        self._ops.append(dataclasses.replace(op, ordered=True))
        self._eager.append(eager or op)
        self._origins.append(origin)
