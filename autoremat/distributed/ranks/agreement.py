"""Has all the ranks that share a graph's collectives run them in one order.

Each rank traces alone, whenever its calls change. Then all say which graph they have. For a
combination that is new, the rank with the least room solves and the others adopt its plan. If
their graphs differ, each solves its own and reruns no collective, which keeps the traced order.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from autoremat.compat import process_groups
from autoremat.distributed.channel import Peers, Ranks
from autoremat.distributed.ranks import shards
from autoremat.distributed.ranks.setting import RankSetting
from autoremat.ir import collectives
from autoremat.ir.graph import JointGraph
from autoremat.passes.lowering.lower import lower
from autoremat.passes.variants.changes import Stashing
from autoremat.planner.simulator import ScheduleError
from autoremat.planning.allowance import allowance
from autoremat.planning.constraints import constrain
from autoremat.planning.job import Allowance, Job, Setting, Solved
from autoremat.planning.plan import Plan


@dataclass(frozen=True)
class Collectives:
    """A graph's collectives, in order for each set of ranks, and their groups' names."""

    calls: Mapping[Ranks, tuple[Hashable, ...]]
    groups: frozenset[str]
    crosses_meshes: bool

    @classmethod
    def of(cls, joint: JointGraph) -> Collectives:
        nodes = [n for n in (*joint.forward, *joint.backward) if collectives.is_blocking(n.target)]
        calls = collections.defaultdict(list)
        for node in nodes:
            spec = joint.values[node.all_input_nodes[0]].spec
            ranks = collectives.ranks_of(node.target, node.args)
            calls[ranks].append(collectives.describe(node.target, node.args, spec))  # type: ignore[arg-type]
        groups = frozenset(str(n.args[-1]) for n in nodes if n.target is not collectives.transfer)
        crosses = any(node.target is collectives.transfer for node in nodes)
        return cls({ranks: tuple(made) for ranks, made in calls.items()}, groups, crosses)

    def digests(self) -> dict[Ranks, bytes]:
        return {ranks: _digest(calls) for ranks, calls in self.calls.items()}


@dataclass(frozen=True)
class SharedSetting(RankSetting):
    """The setting of a rank that runs the same plan as its peers, and may not change it alone."""

    reruns_collectives: bool = True
    peers: Peers = field(default_factory=Peers)
    in_graph: Collectives | None = None
    tensors: Sequence[torch.Tensor] = ()
    """The graph's inputs, until the ranks have agreed."""

    def agree(self, solve: Callable[[Job], Solved], graph: JointGraph, job: Job) -> Solved:
        """Every one of the peers calls this."""
        offers = self.peers.each(lambda: self._offer(graph, job))
        if len({outline for outline, *_ in offers.values()}) == 1:
            own = dataclasses.replace(self, tensors=())
            if self.in_graph is not None and job.kept is None:
                replicas = _replicas(self.peers, self.tensors, graph, self.in_graph)
                own = dataclasses.replace(own, replicas=replicas)
            # Ranks with equal offers would find the same plan, so one of them is enough.
            leaders = {offers[rank][1:]: rank for rank in reversed(offers)}
            for _, leader in sorted(leaders.items()):
                undo = self.stage.pipeline.caps_restorer() if self.stage else lambda: None
                if solved := own._follow(solve, job, leader):
                    return solved
                undo()
        if job.kept is not None:
            raise RuntimeError(
                "The ranks of one group started different backward passes. Compute the loss in "
                "the same way on all of them."
            )
        return self.peers.together(lambda: RankSetting(self.stage).solve_here(solve, job))

    def votes(self, own: Hashable) -> Hashable:
        return tuple(self.peers.share(own and _digest(own)).items()) or None

    def common(self, own: frozenset[int]) -> frozenset[int]:
        return own.intersection(*self.peers.share(own).values())

    def _offer(self, graph: JointGraph, job: Job) -> tuple[bytes, float, int]:
        """The graph's outline, this rank's room as a share of the unplanned peak, and that peak."""
        traced = constrain(lower(graph, job.device), dataclasses.replace(job, setting=Setting()))
        if self.stage is None:
            room = allowance(traced, job)
        else:
            room = Allowance(None) if self.stage.uses_least else self.stage.pipeline.allowance(job)
        peak = traced.source.unplanned_peak
        return traced.problem.outline, (room.step or 1) / peak, peak

    def _follow(self, solve: Callable[[Job], Solved], job: Job, leader: int) -> Solved | None:
        """The leader's plan, if it fits on every rank."""
        found: list[Solved] = []

        def lead() -> Any:
            if dist.get_rank() != leader:
                return None
            found.append(self.solve_here(solve, job))
            caps = self.stage and self.stage.pipeline.caps
            return found[0].candidate.variant, found[0].solution, caps

        variant, solution, caps = self.peers.each(lead)[leader]

        def adopt() -> bool:
            given = dataclasses.replace(job, variant=variant, given=solution)
            with contextlib.suppress(ScheduleError):
                found[:] = found or [self.solve_here(solve, given, caps)]
            return bool(found)

        return found[0] if all(self.peers.each(adopt).values()) else None


def shards_are_valid(plan: Plan, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the inputs that the plan's shards come from are the same on all ranks."""
    setting = plan.job.setting
    if not isinstance(setting, SharedSetting) or setting.replicas is None:
        return True
    derivations = setting.replicas.derivations
    names = (change.storage for change in plan.variant if isinstance(change, Stashing))
    sharded = (derivations[name] for name in names if name in derivations)
    sources = sorted({position for each in sharded for position in each.sources})
    own = _digest([shards.checksum(tensors[position]) for position in sources])
    return not sources or len(set(setting.peers.share(own).values())) == 1


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:8]


def check_same(
    peers: Peers, digests: Mapping[int, dict[Ranks, bytes]], in_graph: Collectives
) -> None:
    """Raise if two ranks would run different collectives, which would hang or mix up their data."""
    pairs = (
        (rank, other, ranks)
        for rank, own in digests.items()
        for ranks, digest in own.items()
        for other in ranks
        if other in digests and digests[other].get(ranks) != digest
    )
    for rank, other, ranks in pairs:
        calls = peers.share(in_graph.calls.get(ranks, ()))
        ours, theirs = next(
            p for p in itertools.zip_longest(calls[rank], calls[other]) if p[0] != p[1]
        )
        raise ValueError(
            f"The ranks disagree on a collective's shape, dtype or place in the model: rank {rank} "
            f"runs {ours} where rank {other} runs {theirs}. Give the ranks of a tensor-parallel "
            "group inputs of one shape."
        )


def _replicas(
    peers: Peers, tensors: Sequence[torch.Tensor], joint: JointGraph, in_graph: Collectives
) -> shards.Replicas | None:
    own = peers.together(lambda: shards.derivations(joint, lambda p: shards.checksum(tensors[p])))
    everyone = peers.share({name: derivation.digest for name, derivation in own.items()})
    if len(in_graph.groups) != 1 or [*in_graph.calls] != [tuple(everyone)]:
        return None
    same = {n: r for n, r in own.items() if all(d.get(n) == r.digest for d in everyone.values())}
    [name] = in_graph.groups
    group = process_groups.resolve(name)
    return shards.Replicas(name, group.size(), group.rank(), same)
