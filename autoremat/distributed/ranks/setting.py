"""What other ranks add to a plan: FSDP's buffers, other micro-batches, shards and agreement."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import nn

from autoremat.distributed.fsdp import buffers
from autoremat.distributed.fsdp.buffers import Buffers
from autoremat.distributed.pipelines import flight, pipeline
from autoremat.distributed.pipelines.flight import Caps, Chunk
from autoremat.distributed.pipelines.pipeline import Pipeline
from autoremat.distributed.ranks import shards
from autoremat.ir import collectives
from autoremat.ir.graph import JointGraph
from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.variants.stash import StashFinder
from autoremat.planner.constraints import Window
from autoremat.planning.allowance import on_device
from autoremat.planning.job import Allowance, Job, Setting, Solved
from autoremat.values.budgets import BudgetError


@dataclass(frozen=True)
class Stage:
    pipeline: Pipeline
    index: int
    modules: Sequence[nn.Module] = field(compare=False)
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

    def in_all(self, job: Job) -> Allowance:
        """The rank's budget, before any of it is set aside for other micro-batches."""
        limit, line = job.options.limit, self.pipeline
        if self.is_lean or line.allowance is not None:
            return Allowance(None) if self.is_lean else line.allowance  # type: ignore[return-value]
        assert line.flight is not None
        if limit.kind in ("min", "share", "bytes"):
            scale = line.flight.unplanned if limit.kind == "share" else 1
            return Allowance(int(limit.amount * scale) if limit.amount else None)
        # The schedule may have a buffer for every activation and gradient that it will receive.
        passes = [line.chunks[s] for s, kind in line.course.actions if kind == "F"]
        received = sum(chunk.outputs + chunk.input_gradients for chunk in passes)
        rank = dataclasses.replace(job, model=nn.ModuleList(self.modules))
        return Allowance(
            *on_device(rank, job.device, received * (not line.course.allocates_receives))
        )

    def solve(self, solve: Callable[[Job], Solved], job: Job, caps: Caps | None) -> Solved:
        """Share the rank's budget out, by `caps` if another rank has chosen, and solve."""
        line = self.pipeline
        if self.is_lean:
            return solve(dataclasses.replace(job, allowance=Allowance(None)))
        line.allowance = self.in_all(job)
        if caps is not None and line.allowance.step is not None:
            line.caps = caps
        elif line.caps is None:
            line.allocate(job.options.time_limit, job.history.progress.stage("sharing out"))
        job = dataclasses.replace(job, allowance=Allowance(line.room(self.index)))
        if line.leanest and job.given is None and job.kept is None:
            job = dataclasses.replace(job, variant=(), start=((), line.leanest[self.index]))
        try:
            return solve(job)
        except BudgetError as error:
            # The caps were made for another graph, so only this much is known to work.
            assert line.flight is not None
            raise line.shortfall(line.flight.unplanned) from error


@dataclass(frozen=True)
class RankSetting(Setting):
    """A rank that plans alone."""

    stage: Stage | None = None
    reruns_collectives: bool = False
    replicas: shards.Replicas | None = None

    @property
    def can_offload(self) -> bool:
        return self.stage is None

    def stash_finders(self) -> Sequence[StashFinder]:
        return [self.replicas.find] if self.replicas else []

    def agree(self, solve: Callable[[Job], Solved], graph: JointGraph, job: Job) -> Solved:
        return self.alone(solve, job)

    def alone(self, solve: Callable[[Job], Solved], job: Job, caps: Caps | None = None) -> Solved:
        job = dataclasses.replace(job, setting=self)
        return solve(job) if self.stage is None else self.stage.solve(solve, job, caps)

    def constrain(self, lowered: Lowered) -> Lowered:
        held, stage = Buffers(lowered, lowered.device.is_host), self.stage
        lowered = self._windowed(lowered, held)
        lowered = dataclasses.replace(lowered, problem=shards.priced(lowered.problem))
        if stage is None:
            return lowered.constrained(reserves=[r for r in held.reserves() if r.size])
        lowered = pipeline.accumulating(lowered, stage.parameters, stage.is_last)
        if stage.is_lean:
            return dataclasses.replace(lowered, problem=flight.keeping_least(lowered.problem))
        assert stage.pipeline.caps is not None
        problem = flight.capped(lowered.problem, stage.pipeline.caps[stage.index])
        return dataclasses.replace(lowered, problem=problem)

    def chunk(self, lowered: Lowered, stage: Stage) -> Chunk:
        """The stage that a traced graph makes."""
        held = Buffers(lowered, lowered.device.is_host)
        chunk = pipeline.chunk_of(self._windowed(lowered, held), stage.parameters, stage.is_last)
        if not held.traffic:
            return chunk
        standing, closing = buffers.in_a_pipeline([*held.traffic.values()], lowered.device.is_host)
        return dataclasses.replace(chunk, standing=chunk.standing + standing, closing=closing)

    def _windowed(self, lowered: Lowered, held: Buffers) -> Lowered:
        """With the rules for what may be recomputed, and when."""
        problem, windows = lowered.problem, held.windows()
        if windows is None:
            if lowered.variant:
                raise BudgetError("This variant reads weights that are not gathered.", 0)
            raise NotImplementedError(
                "The backward pass reads a fully sharded module's weights before FSDP gathers "
                "them. Return from that module every tensor that it computes for the loss."
            )
        once = held.leaving() if held.traffic else set()
        if not self.reruns_collectives:
            nodes = enumerate(access.node for access in lowered.accesses)
            once |= {n for n, node in nodes if node and collectives.is_blocking(node.target)}
        gone = {n for n in once if any(problem.storages[s].dropped for s in problem.ops[n].makes)}
        ops = tuple(
            dataclasses.replace(
                op,
                recomputable=op.recomputable and (number not in once or number in gone),
                # FSDP's events go by the traced order.
                ordered=op.ordered or bool(held.traffic),
            )
            for number, op in enumerate(problem.ops)
        )
        windows += [Window((*sorted(gone),), (), "on one rank alone")] if gone else []
        windows += shards.windows(problem)
        problem = dataclasses.replace(problem, ops=ops).constrained(windows=windows)
        return dataclasses.replace(lowered, problem=problem)
