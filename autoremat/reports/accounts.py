"""A schedule's accounts: by tensor, by layer and at the peak. Each is made when first asked for."""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from autoremat.planner.problem import Schedule
from autoremat.planner.simulator import Simulation, resident, simulate
from autoremat.reports import names
from autoremat.reports.record import Curve, Record
from autoremat.values.costed import CostedGraph
from autoremat.values.layers import layers_of, pattern

Decision = Literal["kept", "recomputed", "offloaded", "freed", "gradient"]


@dataclass(frozen=True)
class LayerReport:
    """What a plan does in one layer."""

    name: str
    kept: int
    """Bytes that the layer leaves in memory for the backward pass."""
    dropped: int
    """Bytes that the backward pass reads, and that this plan makes again."""
    overhead: float
    reruns: tuple[tuple[str, int], ...]
    """The operators that run again and how many times, dearest first."""
    offloaded: int = 0
    """Bytes that wait outside the device."""


@dataclass(frozen=True)
class Tensor:
    """One that the forward pass makes, or a gradient that the step returns."""

    storage: int
    module: str
    name: str
    """The operator that makes it, numbered if the module has several."""
    shape: tuple[int, ...] | None
    dtype: str | None
    bytes: int
    source: str
    decision: Decision
    reruns: int
    seconds_to_switch: float | None
    """What recomputing a kept one would add or keeping a recomputed one would save, if possible."""


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that differ only in their layer."""

    module: str
    operator: str
    phase: str
    shape: tuple[int, ...] | None
    dtype: str | None
    count: int
    bytes: int


class Accounts:
    """All that a report works out from the simulation of its schedule."""

    def __init__(self, source: CostedGraph | Record, schedule: Schedule) -> None:
        self._source, self._schedule = source, schedule
        self.problem = source.problem

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles also hold what had been worked out, in other forms."""
        Accounts.__init__(self, state["_source"], state["_schedule"])

    @cached_property
    def record(self) -> Record:
        source = self._source
        return source if isinstance(source, Record) else Record.of(source, self._schedule)

    @cached_property
    def simulation(self) -> Simulation:
        return simulate(self.problem, self._schedule)

    @cached_property
    def step_seconds(self) -> float:
        """Of the unplanned step."""
        return math.fsum(self.record.unplanned.seconds)

    def share(self, seconds: float) -> float:
        return seconds / (self.step_seconds or 1.0)

    def module(self, op: int) -> str:
        return self.record.places[self.record.op_places[op]][0]

    def phase(self, op: int) -> str:
        return "forward" if op < self.problem.boundary else "backward"

    def size(self, *storages: int) -> int:
        return sum(self.problem.storages[storage].size for storage in storages)

    def pick(self, tensor: Tensor) -> str:
        """The kind of its operator, if that is fused, packed or resharded. Else ""."""
        pick = self.record.picks.get(self.problem.producer[tensor.storage])
        return pick.kind if pick else ""

    def is_tensor(self, storage: int) -> bool:
        """False for what only reserves room. An untraced module's saved tensors count as one."""
        is_saved = self.decisions.get(storage, "freed") != "freed"
        return self.size(storage) > 0 and (is_saved or self.record.labels[storage] is not None)

    @cached_property
    def layer_of(self) -> dict[str, str]:
        """By module."""
        return layers_of(module for module, _ in self.record.places)

    @cached_property
    def curve(self) -> Curve:
        runs, ops = self.simulation.runs, self.problem.ops
        seconds = tuple(ops[run.op].cost + run.stall for run in runs)
        turn = [run.op for run in runs].index(self.problem.boundary)
        return Curve(seconds, tuple(run.during for run in runs), turn)

    @cached_property
    def offloaded(self) -> frozenset[int]:
        return frozenset(copy.move.storage for copy in self.simulation.copies)

    @cached_property
    def weights(self) -> frozenset[int]:
        """The storages that are parked weights."""
        return frozenset(self.problem.link.weights if self.problem.link else ())

    @cached_property
    def stall_seconds(self) -> float:
        return sum(run.stall for run in self.simulation.runs)

    @cached_property
    def reruns(self) -> collections.Counter[int]:
        """By operator."""
        fetches = {self.problem.producer[storage] for storage in self.weights}
        again = (run.op for run in self.simulation.runs if run.again)
        return collections.Counter(op for op in again if op not in fetches)

    @cached_property
    def decisions(self) -> dict[int, Decision]:
        """For each storage that the forward pass makes."""
        problem, kept = self.problem, self.simulation.kept
        needed = {storage for op in problem.ops[problem.boundary :] for storage in op.reads}
        decisions: dict[int, Decision] = {
            storage: "kept" if storage in kept else "recomputed" if storage in needed else "freed"
            for op in problem.ops[: problem.boundary]
            for storage in op.makes
            if storage not in self.weights
        }
        return decisions | dict.fromkeys(self.offloaded, "offloaded")

    @cached_property
    def layers(self) -> tuple[LayerReport, ...]:
        problem = self.problem
        layers = [self.layer_of[self.module(op)] for op in range(len(problem.ops))]
        sizes = collections.Counter[tuple[str, str]]()
        for storage, decision in self.decisions.items():
            sizes[layers[problem.producer[storage]], decision] += self.size(storage)
        reruns: dict[str, dict[str, list[float]]] = {layer: {} for layer in layers}
        for number, count in sorted(self.reruns.items()):
            op = problem.ops[number]
            reruns[layers[number]].setdefault(op.name, []).extend([op.cost] * count)
        reports = []
        for name, by_operator in reruns.items():
            costs = sorted(by_operator.items(), key=lambda item: -sum(item[1]))
            kept, dropped, offloaded = (sizes[name, d] for d in ("kept", "recomputed", "offloaded"))
            if kept or dropped or offloaded or costs:
                overhead = self.share(sum(sum(times) for _, times in costs))
                counts = tuple((op, len(times)) for op, times in costs)
                reports.append(LayerReport(name, kept, dropped, overhead, counts, offloaded))
        return tuple(reports)

    @cached_property
    def op_names(self) -> tuple[str, ...]:
        """Each operator's name, with a number from the second of its kind in a module and pass."""
        seen = collections.Counter[tuple[str, str, str]]()
        found = []
        for number, op in enumerate(self.problem.ops):
            key = self.module(number), op.name, self.phase(number)
            seen[key] += 1
            found.append(op.name if seen[key] == 1 else f"{op.name}#{seen[key]}")
        return tuple(found)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        storages = filter(self.is_tensor, {*self.record.gradients, *self.decisions})
        order = sorted(storages, key=lambda storage: (self.problem.producer[storage], storage))
        return tuple(map(self._tensor, order))

    def picked_bytes(self, op: int) -> int:
        """What one run of an operator makes. Some collectives make nothing, and only send."""
        return self.size(*self.problem.ops[op].makes or self.problem.ops[op].reads)

    @cached_property
    def peak_run(self) -> int:
        return self.curve.held.index(self.simulation.peak)

    @cached_property
    def alive(self) -> list[int]:
        """The storages in memory at the peak, largest first."""
        run = self.simulation.runs[self.peak_run]
        alive = resident(self.problem, self.simulation.runs, self.peak_run)
        alive = alive.union(self.problem.ops[run.op].makes, self.simulation.staying) - {run.reused}
        return sorted(alive, key=lambda storage: (-self.size(storage), storage))

    def groups(self, storages: Iterable[int]) -> list[TensorGroup]:
        """Largest first."""
        problem, members = self.problem, collections.defaultdict(list)
        for storage in filter(self.is_tensor, storages):
            op, label = problem.producer[storage], self.record.labels[storage]
            name, module = problem.ops[op].name, pattern(self.module(op))
            members[module, name, self.phase(op), label].append(storage)
        found = []
        for (_, name, phase, label), alike in members.items():
            module = names.common(self.module(problem.producer[storage]) for storage in alike)
            shape, dtype = (label.shape, label.dtype) if label else (None, None)
            size = self.size(*alike)
            found.append(TensorGroup(module, name, phase, shape, dtype, len(alike), size))
        return sorted(found, key=lambda group: -group.bytes)

    def _tensor(self, storage: int) -> Tensor:
        op, label = self.problem.producer[storage], self.record.labels[storage]
        makes, decision = self.problem.ops[op].makes, self.decisions.get(storage, "gradient")
        module, source = self.record.places[self.record.op_places[op]]
        switch = {"kept": self._cost_of_dropping, "recomputed": self._saving_of_keeping}
        return Tensor(
            storage=storage,
            module=module,
            name=self.op_names[op] + (f"[{makes.index(storage)}]" if len(makes) > 1 else ""),
            shape=label.shape if label else None,
            dtype=label.dtype if label else None,
            bytes=self.size(storage),
            source=source,
            decision=decision,
            reruns=self.reruns[op],
            seconds_to_switch=switch[decision](storage) if decision in switch else None,
        )

    def _cost_of_dropping(self, storage: int) -> float | None:
        """The operators that would make it from what is kept or is made again anyway."""
        problem, kept = self.problem, self.simulation.kept | self.offloaded
        if problem.storages[storage].held:
            return None
        needed, waiting = set[int](), [problem.producer[storage]]
        while waiting:
            number = waiting.pop()
            if number in needed or number in self.reruns:
                continue
            if not problem.ops[number].recomputable:
                return None
            needed.add(number)
            waiting += (problem.producer[s] for s in problem.ops[number].reads if s not in kept)
        return math.fsum(problem.ops[number].cost for number in needed)

    def _saving_of_keeping(self, storage: int) -> float:
        """The reruns that serve only to make it, or what its operator makes along with it."""
        runs, readers, feeders, positions = self.simulation.runs, *self._rerun_links
        op = self.problem.producer[storage]
        kept = self.problem.ops[op].makes
        # A heap, latest first, since a rerun is needless only if its readers are.
        waiting = [-position for position in reversed(positions[op])]
        needless: set[int] = set()
        while waiting:
            position = -heapq.heappop(waiting)
            unread = all(s in kept or reader in needless for reader, s in readers[position])
            if unread and position not in needless:
                needless.add(position)
                for feeder in feeders[position]:
                    heapq.heappush(waiting, -feeder)
        return math.fsum(self.problem.ops[runs[position].op].cost for position in needless)

    @cached_property
    def _rerun_links(self) -> tuple[dict[int, list[Any]], ...]:
        """By a rerun's position, who reads which of its outputs and which reruns it reads from;
        and by operator, the positions of its reruns."""
        readers, feeders, positions = (collections.defaultdict[int, Any](list) for _ in range(3))
        for position, run in enumerate(self.simulation.runs):
            for storage in self.problem.ops[run.op].reads:
                for maker in positions[self.problem.producer[storage]][-1:]:
                    readers[maker].append((position, storage))
                    feeders[position].append(maker)
            if run.again:
                positions[run.op].append(position)
        return readers, feeders, positions
