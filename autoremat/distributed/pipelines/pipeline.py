"""What the chunks of one rank have in common: one budget, and the caps that share it out."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autoremat.distributed.pipelines import step_memory
from autoremat.distributed.pipelines.step_memory import Caps, Footprint, StepMemory, TracedChunk
from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.lowering.reserves import without_outside_loss
from autoremat.planner.problem import Problem, Schedule, Storage
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import InfeasibleError, peak_floor
from autoremat.planning import solves
from autoremat.planning.allowance import on_device
from autoremat.planning.job import Allowance, Job, Solved
from autoremat.reports import PlanReport
from autoremat.values.budgets import LEAST_BARE_BYTES, BudgetError, Limit
from autoremat.values.text import format_bytes

_WAITING = 1 / 32
"""The share of the gradients that may be ready and not yet handed to autograd."""
_TRIAL_SHARE = 1 / 8
_LEAST_NOTE = (
    "This is one micro-batch on the least memory: the rank's budget is not shared out yet."
)
_versions = itertools.count()


def parameter_positions(inputs: Sequence[torch.Tensor]) -> frozenset[int]:
    """Which of a graph's inputs have gradients that add up over the micro-batches."""
    return frozenset(n for n, tensor in enumerate(inputs) if isinstance(tensor, nn.Parameter))


def accumulating(lowered: Lowered, parameters: Collection[int], is_last: bool) -> Lowered:
    """The pass of a micro-batch that is not the first, as a stage runs it.

    Each gradient of an input at a position in `parameters` is added to an earlier one and let go.
    Before the last stage, the outputs' gradients arrive in buffers that exist already.
    """
    problem = lowered.problem
    ops, storages = list(problem.ops), list(problem.storages)
    last = lowered.last_uses(range(len(ops)))
    for storage, parameter in _gradients(lowered, parameters).items():
        maker, new = problem.producer[storage], len(storages)
        stop = max(last[lowered.names[storage]], last.get(parameter, 0))
        ops[maker] = dataclasses.replace(ops[maker], makes=(*ops[maker].makes, new), reuses=())
        if stop != maker:
            ops[stop] = dataclasses.replace(ops[stop], reads=(*ops[stop].reads, new))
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


def chunk_of(lowered: Lowered, parameters: Collection[int], is_last: bool) -> TracedChunk:
    graph, sizes = lowered.graph, [storage.size for storage in lowered.problem.storages]
    own = _gradients(lowered, parameters)
    gradients = sum(sizes[storage] for storage in own)
    first = accumulating(lowered, (), is_last).problem
    outputs = (lowered.joint.values[node].spec for node in lowered.joint.tangents.values())
    return TracedChunk(
        problem=accumulating(lowered, parameters, is_last).problem,
        first_peak=simulate(first, range(len(first.ops))).peak,
        gradients=gradients,
        outputs=sum(sizes[storage] for storage in graph.outputs),
        input_gradients=sum(sizes[storage] for storage in graph.gradients if storage not in own),
        # One copy of the output in fp32, as cross-entropy keeps.
        loss=sum(spec.numel * max(spec.dtype.itemsize, 4) for spec in outputs) if is_last else 0,
        standing=int(gradients * _WAITING),
    )


def try_solve(
    problem: Problem, budget: int | None, tick: Callable[[], None], **settings: Any
) -> Schedule | None:
    """None if no schedule is found to fit."""
    if budget is not None and peak_floor(problem) > 1.25 * budget:
        return None
    try:
        return solves.cached_solve(problem, budget, tick, (), **settings).schedule
    except InfeasibleError:
        return None


class Pipeline:
    """One rank's part. Until all its `stages` have been traced, each runs on the least memory."""

    def __init__(self, schedule: step_memory.RankSchedule, stages: Mapping[int, nn.Module]) -> None:
        self.schedule, self._stages = schedule, stages
        self._chunks: dict[int, TracedChunk] = {}
        self._owners: dict[int, tuple[object, Limit]] = {}
        self._reset()

    def _reset(self) -> None:
        self.version = next(_versions)
        is_complete = self._stages.keys() == self._chunks.keys()
        self.memory = StepMemory(self.schedule, dict(self._chunks)) if is_complete else None
        self.caps: Caps | None = None
        self.plans: dict[int, Callable[[], PlanReport]] = {}
        """The latest plan of each stage."""
        self._allowance: Allowance | None = None
        self._leanest: Mapping[int, Schedule] = {}
        """The schedules that the caps were made for, if no search found any."""

    def register(self, stage: int, owner: object, limit: Limit, chunk: TracedChunk) -> None:
        """The caps are made for the largest graph of each stage."""
        if self._owners.get(stage, (owner,))[0] is not owner:  # It has been optimized anew.
            self._chunks, self._owners = {}, {}
        if any(other != limit for _, other in self._owners.values()):
            raise ValueError(
                "The chunks of one rank share one budget, but they were given different ones. Pass "
                "the rank's whole budget to optimize for each chunk."
            )
        self._owners[stage] = owner, limit
        new, known = chunk.plain, self._chunks.get(stage)
        if known is None or new.kept > known.plain.kept or new.peak > known.plain.peak:
            self._chunks[stage] = chunk
            self._reset()

    def allowance(self, job: Job) -> Allowance:
        """The rank's budget, before any of it is set aside for other micro-batches."""
        limit = job.options.limit
        if self._allowance is not None:
            return self._allowance
        assert self.memory is not None
        if limit.kind in ("min", "share", "bytes"):
            scale = self.memory.unplanned if limit.kind == "share" else 1
            return Allowance(int(limit.amount * scale) if limit.amount else None)
        # The schedule may have a buffer for every activation and gradient that it will receive.
        passes = [self._chunks[stage] for stage, kind in self.schedule.actions if kind == "F"]
        received = sum(chunk.outputs + chunk.input_gradients for chunk in passes)
        received *= not self.schedule.allocates_receives
        rank = dataclasses.replace(job, model=nn.ModuleList(self._stages.values()))
        return Allowance(*on_device(rank, job.device, received))

    def solve(
        self, stage: int, solve: Callable[[Job], Solved], job: Job, caps: Caps | None
    ) -> Solved:
        """Share the rank's budget out, by `caps` if another rank has chosen, and solve."""
        memory, self._allowance = self.memory, self.allowance(job)
        assert memory is not None
        if caps is not None and self._allowance.step is not None:
            self.caps = caps
        elif self.caps is None:
            self.caps = self._choose_caps(memory, self._allowance.step, job)
        budget = self._allowance.step
        assert budget is not None
        room = memory.room(stage, self.caps, budget)
        if memory.unplanned <= budget:
            room = self._chunks[stage].plain.peak
        job = dataclasses.replace(job, allowance=Allowance(room))
        if self._leanest and job.given is None and job.kept is None:
            job = dataclasses.replace(job, variant=(), start=((), self._leanest[stage]))
        try:
            return solve(job)
        except BudgetError as error:
            # The caps were made for another graph, so only this much is known to work.
            raise self._shortfall(memory, memory.unplanned) from error

    def _choose_caps(self, memory: StepMemory, budget: int | None, job: Job) -> Caps:
        tick = job.history.progress.stage("sharing out")

        def solve(problem: Problem, room: int | None) -> Schedule | None:
            limit = job.options.time_limit * (1 if room is None else _TRIAL_SHARE)
            return try_solve(problem, room, tick, time_limit=limit, gap=math.inf, reorder=False)

        if budget is not None and memory.unplanned <= budget:
            return {stage: chunk.plain.kept for stage, chunk in self._chunks.items()}
        if budget is not None and (found := memory.search(budget, solve)):
            return found[1]
        least, self._leanest = memory.leanest(solve)
        if budget is None:
            self._allowance = Allowance(least)
        elif least > budget:
            raise self._shortfall(memory, min(least, memory.unplanned))
        return {s: Footprint.of(c.problem, self._leanest[s]).kept for s, c in self._chunks.items()}

    def caps_restorer(self) -> Callable[[], None]:
        """A function that puts back the present caps, for when the next do not suit every rank."""
        return functools.partial(vars(self).update, caps=self.caps, _leanest=self._leanest)

    def reported(self, report: PlanReport, is_compiled: bool) -> PlanReport:
        """`report`, which is of one pass, with the figures of the rank's whole step."""
        memory, budget = self.memory, self._allowance.step if self._allowance else None
        if memory is None or budget is None:
            return dataclasses.replace(report, notes=(*report.notes, _LEAST_NOTE))
        peak = min(memory.unplanned, budget)
        if peak < memory.unplanned and self.plans.keys() == self._stages.keys() and not is_compiled:
            plans = {stage: plan() for stage, plan in self.plans.items()}
            peak = memory.peak({s: Footprint.of(p._problem, p._schedule) for s, p in plans.items()})
        note = (
            f"The budget and the peaks are for this rank's whole step, with its {memory.summary()}"
            ". The other figures are for one micro-batch of one stage."
        )
        return dataclasses.replace(
            report,
            budget=budget,
            predicted_peak=peak,
            unplanned_peak=memory.unplanned,
            notes=(*report.notes, note),
        )

    def _shortfall(self, memory: StepMemory, least: int) -> BudgetError:
        allowance = self._allowance or Allowance(None)
        minimum = max(least + allowance.resident, LEAST_BARE_BYTES)
        gradients = sum(chunk.gradients for chunk in self._chunks.values())
        is_last = self.schedule.stages - 1 in self._stages and self.schedule.returns_outputs
        return BudgetError(
            f"No plan fits in {format_bytes((allowance.step or 0) + allowance.resident)}. The "
            f"least that works is {format_bytes(minimum)} ({minimum} bytes), for "
            f"{format_bytes(gradients)} of gradients and the {memory.summary()}. To lower it, use "
            "smaller micro-batches or a schedule with fewer in flight"
            f"{', or pass return_outputs=False to step()' if is_last else ''}.",
            minimum,
        )


@dataclasses.dataclass(frozen=True)
class Stage:
    """A graph's place in its rank's pipeline."""

    pipeline: Pipeline
    index: int
    parameters: frozenset[int]
    """As `parameter_positions` gives them."""
    has_failed: bool = False
    """Whether the budget cannot be met, so that the step runs only to release the other ranks."""

    @property
    def is_last(self) -> bool:
        return self.index == self.pipeline.schedule.stages - 1

    @property
    def uses_least(self) -> bool:
        """Whether it runs on the least memory, and not within a share of the budget."""
        return self.has_failed or self.pipeline.memory is None

    def constrain(self, lowered: Lowered) -> Lowered:
        lowered, caps = accumulating(lowered, self.parameters, self.is_last), self.pipeline.caps
        if self.uses_least:
            return dataclasses.replace(lowered, problem=step_memory.keeping_least(lowered.problem))
        assert caps is not None
        problem = step_memory.capped(lowered.problem, caps[self.index])
        return dataclasses.replace(lowered, problem=problem)
