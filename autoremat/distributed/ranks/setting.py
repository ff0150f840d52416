"""What other ranks add to a plan: FSDP's buffers, other micro-batches, shards and agreement."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autoremat.distributed.fsdp import buffers
from autoremat.distributed.fsdp.buffers import Buffers
from autoremat.distributed.pipelines.pipeline import Stage, chunk_of
from autoremat.distributed.pipelines.step_memory import Caps, TracedChunk
from autoremat.distributed.ranks import shards
from autoremat.ir import collectives
from autoremat.ir.graph import JointGraph
from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.variants.stash import StashFinder
from autoremat.planner.constraints import Window
from autoremat.planning.job import Allowance, Job, Setting, Solved
from autoremat.values.budgets import BudgetError


@dataclass(frozen=True)
class RankSetting(Setting):
    """The setting of a rank that solves its own plan without talking to the others."""

    stage: Stage | None = None
    reruns_collectives: bool = False
    replicas: shards.Replicas | None = None

    @property
    def can_offload(self) -> bool:
        return self.stage is None

    def stash_finders(self) -> Sequence[StashFinder]:
        return [self.replicas.find] if self.replicas else []

    def agree(self, solve: Callable[[Job], Solved], graph: JointGraph, job: Job) -> Solved:
        return self.solve_here(solve, job)

    def solve_here(
        self, solve: Callable[[Job], Solved], job: Job, caps: Caps | None = None
    ) -> Solved:
        job, stage = dataclasses.replace(job, setting=self), self.stage
        if stage is None:
            return solve(job)
        if stage.uses_least:
            return solve(dataclasses.replace(job, allowance=Allowance(None)))
        return stage.pipeline.solve(stage.index, solve, job, caps)

    def constrain(self, lowered: Lowered) -> Lowered:
        held = Buffers(lowered)
        lowered = self._with_rerun_rules(lowered, held)
        lowered = dataclasses.replace(
            lowered, problem=shards.with_free_first_gathers(lowered.problem)
        )
        if self.stage is not None:
            return self.stage.constrain(lowered)
        return lowered.constrained(reserves=[r for r in held.reserves() if r.size])

    def chunk(self, lowered: Lowered, stage: Stage) -> TracedChunk:
        """What a graph needs as a pipeline's stage."""
        held = Buffers(lowered)
        chunk = chunk_of(self._with_rerun_rules(lowered, held), stage.parameters, stage.is_last)
        if not held.sizes:
            return chunk
        standing, at_end = buffers.held_in_a_pipeline(
            [*held.sizes.values()], lowered.device.is_host
        )
        return dataclasses.replace(chunk, standing=chunk.standing + standing, at_end=at_end)

    def _with_rerun_rules(self, lowered: Lowered, held: Buffers) -> Lowered:
        """With the rules for what may be recomputed, and when."""
        problem, windows = lowered.problem, held.windows()
        if windows is None:
            if lowered.variant:
                raise BudgetError("This variant reads weights that are not gathered.", 0)
            raise NotImplementedError(
                "The backward pass reads a fully sharded module's weights before FSDP gathers "
                "them. Return from that module every tensor that it computes for the loss."
            )
        once = held.unit_outputs() if held.sizes else set()
        if not self.reruns_collectives:
            nodes = enumerate(access.node for access in lowered.accesses)
            once |= {n for n, node in nodes if node and collectives.is_blocking(node.target)}
        dropped = {
            n for n in once if any(problem.storages[s].dropped for s in problem.ops[n].makes)
        }
        ops = tuple(
            dataclasses.replace(
                op,
                recomputable=op.recomputable and (number not in once or number in dropped),
                # FSDP's events go by the traced order.
                ordered=op.ordered or bool(held.sizes),
            )
            for number, op in enumerate(problem.ops)
        )
        windows += [Window((*sorted(dropped),), (), "on one rank alone")] if dropped else []
        windows += shards.windows(problem)
        problem = dataclasses.replace(problem, ops=ops).constrained(windows=windows)
        return dataclasses.replace(lowered, problem=problem)
