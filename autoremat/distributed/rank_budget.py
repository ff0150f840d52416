"""A budget on one rank of many, which FSDP's buffers and other micro-batches share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import nn

from autoremat.devices import Device
from autoremat.distributed.fsdp import buffers
from autoremat.distributed.fsdp.buffers import Buffers
from autoremat.distributed.pipelines import flight, pipeline
from autoremat.distributed.pipelines.flight import Chunk
from autoremat.distributed.pipelines.pipeline import Pipeline
from autoremat.distributed.ranks import shards
from autoremat.ir import collectives
from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.variants.stash import StashFinder
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.solver import Solution
from autoremat.planning import resident
from autoremat.planning.budgeting import Allowance, Budgeter
from autoremat.planning.options import Options
from autoremat.progress import Progress
from autoremat.values.budgets import BudgetError
from autoremat.values.costed import CostedGraph

_FORBIDDING = 1e3
"""The cost, in steps, of a rerun that must not be chosen."""


@dataclass(frozen=True)
class Stage:
    pipeline: Pipeline
    index: int
    modules: Sequence[nn.Module]
    """All of the rank's chunks."""
    parameters: frozenset[int]
    """The positions of the graph's inputs whose gradients add up over the micro-batches."""
    has_failed: bool = False
    """Whether the budget cannot be met, and the step only has to be seen through."""

    @property
    def is_last(self) -> bool:
        return self.index == self.pipeline.course.stages - 1

    @property
    def is_lean(self) -> bool:
        return self.has_failed or self.pipeline.flight is None


@dataclass(frozen=True)
class Setting:
    """What a call is part of. The default is a process on its own."""

    is_distributed: bool = False
    sharding: Hashable = None
    """FSDP's switches."""
    stage: Stage | None = None
    reruns_collectives: bool = True
    replicas: shards.Replicas | None = None
    kept: frozenset[str] | None = None
    """What the forward pass has left, when only a backward pass is being planned."""


class RankBudgeter(Budgeter):
    def __init__(self, model: nn.Module, options: Options, progress: Progress) -> None:
        super().__init__(model, options, progress)
        self.setting = Setting()
        self._rules: dict[bytes, tuple[Buffers, set[int]]] = {}
        """By a problem's outline: when its weights are there, and what must not be rerun."""

    @property
    def _stage(self) -> Stage | None:
        """A policy with no budget leaves nothing to share out."""
        return None if self.runs_as_written else self.setting.stage

    def situation(self, device: Device) -> int:
        setting, stage = self.setting, self._stage
        if not setting.is_distributed:
            return super().situation(device)
        step = (
            super().situation(device) if stage is None else (stage.pipeline.version, stage.is_lean)
        )
        return hash((step, setting.sharding, setting.reruns_collectives))

    def stash_finders(self) -> Sequence[StashFinder]:
        return [self.setting.replicas.find] if self.setting.replicas else []

    def chunk(self, lowered: Lowered) -> Chunk:
        """The stage that a traced graph makes."""
        stage, held = self.setting.stage, self._buffers(lowered)
        assert stage is not None
        pinned = self._pinned(lowered, self._pins_of(lowered, held))
        chunk = pipeline.chunk_of(pinned, stage.parameters, stage.is_last)
        if not held.traffic:
            return chunk
        standing, closing = buffers.in_a_pipeline([*held.traffic.values()], self._copies(lowered))
        return dataclasses.replace(chunk, standing=chunk.standing + standing, closing=closing)

    def adapted(self, lowered: Lowered) -> Lowered:
        if not self.setting.is_distributed:
            return lowered
        held, stage = self._buffers(lowered), self._stage
        if not held.allows(tuple(range(len(lowered.problem.ops)))):
            if lowered.variant:
                raise BudgetError("This variant reads weights that are not gathered.", 0)
            raise NotImplementedError(
                "The backward pass reads a fully sharded module's weights before FSDP gathers "
                "them. Return from that module every tensor that it computes for the loss."
            )
        pins = self._pins_of(lowered, held)
        lowered = self._pinned(lowered if stage else held.counted(), pins)
        lowered = dataclasses.replace(lowered, problem=shards.priced(lowered.problem))
        if stage is not None:
            lowered = self._in_flight(lowered, stage)
        self._rules = dict(list(self._rules.items())[-64:])
        self._rules[_shape(lowered.problem)] = held, pins
        return lowered

    def allowance(self, graph: CostedGraph, device: Device) -> Allowance:
        stage = self._stage
        if stage is None:
            return super().allowance(graph, device)
        return Allowance(None if stage.is_lean else stage.pipeline.room(stage.index))

    def in_all(self, graph: CostedGraph, device: Device) -> int | None:
        """The rank's budget, before any of it is set aside for other micro-batches."""
        stage = self._stage
        if stage is None or stage.is_lean:
            return self.allowance(graph, device).step
        return (stage.pipeline.allowance or self._of_the_rank(stage, device)).step

    def solve_or_fall_back(
        self, graph: CostedGraph, allowance: Allowance, reorder: bool = True
    ) -> Solution:
        stage = self._stage
        try:
            return super().solve_or_fall_back(graph, allowance, reorder)
        except BudgetError as error:
            if stage is None or stage.pipeline.flight is None:
                raise
            # The caps were made for another graph, so only this much is known to work.
            raise stage.pipeline.shortfall(stage.pipeline.flight.unplanned) from error

    def for_resuming(self, budget: int, graph: CostedGraph) -> Allowance:
        stage = self._stage
        if stage is None:
            return super().for_resuming(budget, graph)
        return Allowance(None if stage.is_lean else budget)

    def share_out(self, device: Device, caps: flight.Caps | None = None) -> None:
        """Settle the rank's budget and its caps, which are `caps` if another rank has chosen."""
        stage = self._stage
        if stage is None or stage.is_lean:
            return
        line = stage.pipeline
        line.allowance = line.allowance or self._of_the_rank(stage, device)
        if caps is not None and line.allowance.step is not None:
            line.caps = caps
        elif line.caps is None:
            line.allocate(self._options.time_limit, self._progress.stage("sharing out"))

    def solve(
        self,
        graph: CostedGraph,
        allowance: Allowance,
        start: Schedule = (),
        *,
        gap: float = 0.01,
        reorder: bool = True,
        counted: bool = True,
    ) -> Solution:
        rules = self._rules.get(_shape(graph.problem)) if self.setting.is_distributed else None
        if rules is None:
            return super().solve(graph, allowance, start, gap=gap, reorder=reorder, counted=counted)
        (held, pins), stage = rules, self._stage
        if stage is not None and not start and self.setting.kept is None:
            known = stage.pipeline.chunks[stage.index].problem.outline == graph.problem.outline
            start = stage.pipeline.leanest.get(stage.index, ()) if known else ()
        reorder = reorder and not held.traffic
        # The exact search may place a rerun anywhere. The greedy puts it just before its use.
        for is_first, each_gap in ((True, gap), (False, math.inf)):
            solution = super().solve(
                graph, allowance, start, gap=each_gap, reorder=reorder, counted=counted and is_first
            )
            schedule = solution.schedule
            is_pinned = sum(op in pins for op in schedule) == len(pins)
            if is_pinned and held.allows(schedule) and shards.allows(graph.problem, schedule):
                return solution
        if self.setting.kept is not None:
            raise NotImplementedError(
                "This backward pass needs tensors that cannot be computed again on one rank: it is "
                "a second one with retain_graph=True, or starts from other outputs than expected. "
                "Add the losses up and call backward once, or run the step again."
            )
        raise NotImplementedError(
            "The plan would recompute a tensor while its weights are sharded. Raise the budget, or "
            "pass reshard_after_forward=False to fully_shard."
        )

    def _copies(self, lowered: Lowered) -> bool:
        return lowered.device.is_host

    def _buffers(self, lowered: Lowered) -> Buffers:
        return Buffers(lowered, self._copies(lowered))

    def _pins_of(self, lowered: Lowered, held: Buffers) -> set[int]:
        pins = held.leaving() if held.traffic else set()
        if not self.setting.reruns_collectives:
            nodes = enumerate(access.node for access in lowered.accesses)
            pins |= {n for n, node in nodes if node and collectives.is_blocking(node.target)}
        return {number for number in pins if lowered.problem.ops[number].recomputable}

    def _pinned(self, lowered: Lowered, pins: set[int]) -> Lowered:
        problem, kept = lowered.problem, self.setting.kept
        ops = list(problem.ops)
        for number in pins:
            made = (s for s in ops[number].makes if not problem.storages[s].held)
            if kept is None or kept.issuperset(lowered.names[s] for s in made):
                ops[number] = dataclasses.replace(ops[number], recomputable=False)
            else:  # Gone already, which only an operator that could rerun is able to say.
                ops[number] = dataclasses.replace(ops[number], cost=_FORBIDDING * problem.step_cost)
        return dataclasses.replace(lowered, problem=dataclasses.replace(problem, ops=tuple(ops)))

    def _in_flight(self, lowered: Lowered, stage: Stage) -> Lowered:
        line = stage.pipeline
        if lowered.variant and line.leanest and not stage.is_lean:
            raise BudgetError("The rank's budget was shared out for the traced graph.", 0)
        lowered = pipeline.accumulating(lowered, stage.parameters, stage.is_last)
        if stage.is_lean:
            problem = flight.keeping_least(lowered.problem)
        else:
            assert line.caps is not None
            problem = flight.capped(lowered.problem, line.caps[stage.index], line.room(stage.index))
        return dataclasses.replace(lowered, problem=problem)

    def _of_the_rank(self, stage: Stage, device: Device) -> Allowance:
        limit, line = self._options.limit, stage.pipeline
        assert line.flight is not None
        if limit.kind in ("min", "share", "bytes"):
            scale = line.flight.unplanned if limit.kind == "share" else 1
            return Allowance(int(limit.amount * scale) if limit.amount else None)
        if limit.kind == "auto" and not device.is_estimate:
            return Allowance(resident.free_bytes(self._options.optimizer, device))
        held = resident.total_bytes(nn.ModuleList(stage.modules), self._options.optimizer, device)
        if not line.course.allocates_receives:
            # The schedule has a buffer for every activation and gradient that it will receive.
            passes = (line.chunks[s] for s, kind in line.course.actions if kind == "F")
            held += sum(chunk.outputs + chunk.input_gradients for chunk in passes)
        total = limit.amount or resident.free_bytes(None, device)
        return Allowance(int(total) - held, held if limit.amount else 0)


def _shape(problem: Problem) -> bytes:
    """The outline, whatever a forward pass has dropped."""
    storages = tuple(dataclasses.replace(storage, dropped=False) for storage in problem.storages)
    return dataclasses.replace(problem, storages=storages).outline
