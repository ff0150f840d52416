"""What the chunks of one rank have in common: one budget, and the caps that share it out."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from autoremat.distributed.pipelines.flight import Caps, Chunk, Course, Flight, Footprint
from autoremat.passes.lowering.lower import Lowered, without_outside_loss
from autoremat.planner.problem import Problem, Schedule, Storage
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import InfeasibleError, peak_floor
from autoremat.planning import solves
from autoremat.planning.job import Allowance
from autoremat.reports import PlanReport
from autoremat.values.budgets import LEAST_BARE_BYTES, BudgetError, Limit
from autoremat.values.text import format_bytes

_WAITING = 1 / 32
"""The share of the gradients that may be ready and not yet handed to autograd."""
_TRIAL_SHARE = 1 / 8
_LEAN_NOTE = "This is one micro-batch on the least memory: the rank's budget is not shared out yet."
_versions = itertools.count()


def accumulating(lowered: Lowered, parameters: Collection[int], is_last: bool) -> Lowered:
    """The pass of a micro-batch that is not the first, as a stage runs it.

    Each gradient of an input at a position in `parameters` is added to an earlier one and let go.
    Before the last stage, the outputs' gradients arrive in buffers that exist already.
    """
    problem = lowered.problem
    ops, storages = list(problem.ops), list(problem.storages)
    last = lowered.last_uses(range(len(ops)))
    for storage, parameter in _gradients(lowered, parameters).items():
        maker, stop = (
            problem.producer[storage],
            max(last[lowered.names[storage]], last.get(parameter, 0)),
        )
        ops[maker] = dataclasses.replace(
            ops[maker], makes=(*ops[maker].makes, len(storages)), reuses=()
        )
        if stop != maker:
            ops[stop] = dataclasses.replace(ops[stop], reads=(*ops[stop].reads, len(storages)))
        storages.append(Storage(storages[storage].size))
        storages[storage] = Storage(0, held=True)
    if not is_last:
        problem = without_outside_loss(problem)
        for name in lowered.accesses[problem.boundary].makes.values():
            storage = lowered.names.index(name)
            storages[storage] = dataclasses.replace(storages[storage], size=0)
    for number, op in enumerate(ops):
        fitting = (s for s in op.reuses if storages[s].size == storages[op.makes[0]].size)
        ops[number] = dataclasses.replace(op, reuses=tuple(fitting)) if op.reuses else op
    names = (*lowered.names, *(f"gradient {n}" for n in range(len(lowered.names), len(storages))))
    problem = dataclasses.replace(problem, ops=tuple(ops), storages=tuple(storages))
    return dataclasses.replace(lowered, problem=problem, names=names)


def _gradients(lowered: Lowered, parameters: Collection[int]) -> dict[int, str]:
    """The storage of each parameter's gradient, and the parameter's name."""
    joint, numbers = lowered.joint, {name: n for n, name in enumerate(lowered.names)}
    return {
        numbers[lowered.flow.gradients[joint.values[node].root]]: joint.inputs[position].name
        for slot, node in joint.gradients.items()
        if (position := joint.slot_inputs[slot]) in parameters
    }


def chunk_of(lowered: Lowered, parameters: Collection[int], is_last: bool) -> Chunk:
    graph, sizes = lowered.graph, [storage.size for storage in lowered.problem.storages]
    own = _gradients(lowered, parameters)
    gradients = sum(sizes[storage] for storage in own)
    first = accumulating(lowered, (), is_last).problem
    outputs = (lowered.joint.values[node].spec for node in lowered.joint.tangents.values())
    return Chunk(
        problem=accumulating(lowered, parameters, is_last).problem,
        first_peak=simulate(first, range(len(first.ops))).peak,
        gradients=gradients,
        outputs=sum(sizes[storage] for storage in graph.outputs),
        input_gradients=sum(sizes[storage] for storage in graph.gradients if storage not in own),
        # One copy of the output in fp32, as cross-entropy keeps.
        loss=sum(spec.numel * max(spec.dtype.itemsize, 4) for spec in outputs) if is_last else 0,
        standing=int(gradients * _WAITING),
    )


class Pipeline:
    """One rank's part. Until all its `stages` have been traced, each runs on the least memory."""

    def __init__(self, course: Course, stages: Collection[int]) -> None:
        self.course, self._stages = course, set(stages)
        self.chunks: dict[int, Chunk] = {}
        self.plans: dict[int, Callable[[], PlanReport]] = {}
        """The latest plan of each stage."""
        self._owners: dict[int, tuple[object, Limit]] = {}
        self._reset()

    def _reset(self) -> None:
        self.version = next(_versions)
        is_complete = self._stages == self.chunks.keys()
        self.flight = Flight(self.course, dict(self.chunks)) if is_complete else None
        self.caps: Caps | None = None
        self.allowance: Allowance | None = None
        self.leanest: Mapping[int, Schedule] = {}
        """The schedules that the caps were made for, if no search found any."""
        self.plans.clear()

    def register(self, stage: int, owner: object, limit: Limit, chunk: Chunk) -> None:
        """The caps are made for the largest graph of each stage."""
        if self._owners.get(stage, (owner,))[0] is not owner:  # It has been optimized anew.
            self.chunks, self._owners = {}, {}
        if any(other != limit for _, other in self._owners.values()):
            raise ValueError(
                "The chunks of one rank share one budget, but they were given different ones. Pass "
                "the rank's whole budget to optimize for each chunk."
            )
        self._owners[stage] = owner, limit
        known = self.chunks.get(stage)
        if (
            known is None
            or chunk.plain.kept > known.plain.kept
            or chunk.plain.peak > known.plain.peak
        ):
            self.chunks[stage] = chunk
            self._reset()

    def allocate(self, time_limit: float, tick: Callable[[], None]) -> None:
        """Choose the caps, once `allowance` is set."""
        flight, allowance = self.flight, self.allowance
        assert flight is not None and allowance is not None

        def solve(problem: Problem, budget: int | None) -> Schedule | None:
            if budget is not None and peak_floor(problem) > 1.25 * budget:
                return None
            limit = time_limit if budget is None else time_limit * _TRIAL_SHARE
            settings: dict[str, Any] = {"time_limit": limit, "gap": math.inf, "reorder": False}
            try:
                return solves.cached_solve(problem, budget, tick, (), **settings).schedule
            except InfeasibleError:
                return None

        if self.has_room:
            self.caps = {stage: chunk.plain.kept for stage, chunk in self.chunks.items()}
        elif allowance.step is not None:
            self.caps = flight.search(allowance.step, solve)
        if self.caps is None:
            least, self.leanest = flight.leanest(solve)
            if allowance.step is None:
                self.allowance = Allowance(least)
            elif least > allowance.step:
                raise self.shortfall(min(least, flight.unplanned))
            pairs = self.chunks.items()
            self.caps = {s: Footprint.of(c.problem, self.leanest[s]).kept for s, c in pairs}

    def undoing(self) -> Callable[[], None]:
        """Puts back the present caps, should the next ones not suit every rank of a group."""
        return functools.partial(vars(self).update, caps=self.caps, leanest=self.leanest)

    @property
    def _budget(self) -> int | None:
        return None if self.allowance is None else self.allowance.step

    @property
    def has_room(self) -> bool:
        """Whether the rank fits with nothing recomputed."""
        budget = self._budget
        return self.flight is not None and budget is not None and self.flight.unplanned <= budget

    def room(self, stage: int) -> int:
        assert self.flight and self.caps and self.allowance and self.allowance.step is not None
        if self.has_room:
            return self.chunks[stage].plain.peak
        return self.flight.room(stage, self.caps, self.allowance.step)

    def reported(self, report: PlanReport, is_compiled: bool) -> PlanReport:
        """`report`, which is of one pass, with the figures of the rank's whole step."""
        flight, budget = self.flight, self._budget
        if flight is None or budget is None:
            return dataclasses.replace(report, notes=(*report.notes, _LEAN_NOTE))
        peak = flight.unplanned if self.has_room else budget
        if self.plans.keys() == self._stages and not (is_compiled or self.has_room):
            peak = flight.peak({stage: self._footprint(stage) for stage in self._stages})
        note = (
            f"The budget and the peaks are for this rank's whole step, with its {self.summary()}. "
            "The other figures are for one micro-batch of one stage."
        )
        return dataclasses.replace(
            report,
            budget=budget,
            predicted_peak=peak,
            unplanned_peak=flight.unplanned,
            notes=(*report.notes, note),
        )

    def _footprint(self, stage: int) -> Footprint:
        report = self.plans[stage]()
        return Footprint.of(report._problem, report._schedule)

    def summary(self) -> str:
        assert self.flight is not None
        counts = (f"{self.flight.most_in_flight(s)} of stage {s}" for s in sorted(self._stages))
        return f"micro-batches in flight (up to {' and '.join(counts)})"

    def shortfall(self, least: int) -> BudgetError:
        allowance = self.allowance or Allowance(None)
        minimum = max(least + allowance.resident, LEAST_BARE_BYTES)
        gradients = sum(chunk.gradients for chunk in self.chunks.values())
        is_last = self.course.stages - 1 in self._stages and self.course.returns_outputs
        return BudgetError(
            f"No plan fits in {format_bytes((allowance.step or 0) + allowance.resident)}. The "
            f"least that works is {format_bytes(minimum)} ({minimum} bytes), for "
            f"{format_bytes(gradients)} of gradients and the {self.summary()}. To lower it, use "
            "smaller micro-batches or a schedule with fewer in flight"
            f"{', or pass return_outputs=False to step()' if is_last else ''}.",
            minimum,
        )
