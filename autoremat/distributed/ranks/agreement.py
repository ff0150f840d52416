"""Has all the ranks that share a graph's collectives run them in one order.

Each rank traces alone, whenever its own guards trip. Then all say which graph they have. For a
combination that is new, the rank with the least room solves and the others adopt its plan. If
their graphs differ, each solves its own and reruns no collective, which keeps the traced order.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from autoremat import devices
from autoremat.compat import process_groups
from autoremat.distributed.rank_budget import RankBudgeter, Setting
from autoremat.distributed.ranks import shards
from autoremat.distributed.ranks.channel import Peers, Ranks
from autoremat.engine.whole import Plan, WholeGraph
from autoremat.ir import collectives
from autoremat.ir.graph import JointGraph
from autoremat.ir.seeds import Seeds
from autoremat.passes.capture.captures import Match
from autoremat.passes.emit.rewrite import Program
from autoremat.passes.lowering.lower import lower
from autoremat.planner.simulator import ScheduleError, simulate
from autoremat.planning.programs import PerCapture, joint_at

_MOST_COMBINATIONS = 256


@dataclass(frozen=True)
class Talk:
    """A graph's collectives."""

    calls: Mapping[Ranks, tuple[Hashable, ...]]
    groups: frozenset[str]
    crosses_meshes: bool

    @classmethod
    def of(cls, joint: JointGraph) -> Talk:
        nodes = [n for n in (*joint.forward, *joint.backward) if collectives.is_blocking(n.target)]
        calls = collections.defaultdict(list)
        for node in nodes:
            spec = joint.values[node.all_input_nodes[0]].spec
            ranks = collectives.ranks_of(node.target, node.args)
            calls[ranks].append(collectives.describe(node.target, node.args, spec))  # type: ignore[arg-type]
        groups = frozenset(str(n.args[-1]) for n in nodes if n.target is not collectives.transfer)
        crosses = any(node.target is collectives.transfer for node in nodes)
        return cls({ranks: tuple(made) for ranks, made in calls.items()}, groups, crosses)


@dataclass(eq=False)
class Agreed:
    plan: Plan
    setting: Setting
    peers: Peers | None = None
    """Given if the plan is theirs too, so that no rank may depart from it alone."""
    sources: frozenset[int] = frozenset()
    """The inputs that must be the same on all ranks, since the plan keeps shards."""
    resumed: dict[Hashable, Program] = field(default_factory=dict)


class Agreement:
    def __init__(self, budgeter: RankBudgeter, whole: WholeGraph) -> None:
        self._budgeter, self._whole = budgeter, whole
        self._cards, self._serials = PerCapture(256), itertools.count(1)
        self._own = PerCapture(1 << 14)
        self._agreed: collections.OrderedDict[Hashable, list[Agreed]] = collections.OrderedDict()

    def alone(self, match: Match) -> Agreed:
        """A plan that reruns no collective."""
        setting = self._change(reruns_collectives=False)
        self._budgeter.share_out(devices.of(match.capture.device))
        plan = self._whole.plan(match)
        return self._own.get(match.capture, id(plan), lambda: Agreed(plan, setting))

    def together(self, peers: Peers, match: Match, talk: Talk) -> Agreed:
        """Every one of `peers` calls this, or else fails in a call of `peers.each`."""
        capture, sizes = match.capture, match.binding.sizes
        key = capture.seeds, sizes, self._budgeter.situation(devices.of(capture.device))
        card = self._cards.get(capture, key, lambda: (next(self._serials), _digests(talk)))
        cards = peers.each(lambda: card)
        _compare(peers, cards, talk)
        if talk.crosses_meshes:
            return peers.together(lambda: self.alone(match))
        combination = tuple(serial for serial, _ in cards.values())
        known = self._agreed.setdefault(combination, [])
        self._agreed.move_to_end(combination)
        if len(self._agreed) > _MOST_COMBINATIONS:
            self._agreed.popitem(last=False)
        agreed = next((a for a in known if _are_same(peers, match, a.sources)), None)
        if agreed is None:
            known.append(agreed := self._negotiate(peers, match, talk))
        self._whole.latest = agreed.plan
        return agreed

    def backward(self, agreed: Agreed, match: Match, seeds: Seeds, kept: frozenset[str]) -> Program:
        """The program for a backward pass from `seeds`, which may be the one that was expected."""
        program, peers = agreed.plan.program, agreed.peers
        own = None if (seeds, kept) == (program.seeds, program.kept) else (seeds, kept)
        votes = peers.share(own and _digest((seeds, sorted(kept)))) if peers else {}
        if own is None and not votes:
            return program
        key = own, tuple(votes.items())
        if key not in agreed.resumed:
            agreed.resumed[key] = self._resume(agreed, match, seeds, kept)
        if kept == program.kept:
            match.capture.seeds = seeds
        return agreed.resumed[key]

    def _negotiate(self, peers: Peers, match: Match, talk: Talk) -> Agreed:
        capture, sizes, budgeter = match.capture, match.binding.sizes, self._budgeter
        joint = joint_at(capture, capture.seeds, sizes)

        def offer() -> tuple[bytes, float, int]:
            graph = lower(joint).graph
            step = budgeter.in_all(graph, devices.of(capture.device))
            peak = graph.unplanned.peak
            return graph.problem.outline, (step or 1) / peak, peak

        offers = peers.each(offer)
        if len({outline for outline, *_ in offers.values()}) == 1:
            setting = self._change(replicas=_replicas(peers, match, joint, talk))
            # Ranks with equal offers would find the same plan, so one of them is enough.
            leaders = {offers[rank][1:]: rank for rank in reversed(offers)}
            for _, leader in sorted(leaders.items()):
                undo = setting.stage.pipeline.undoing() if setting.stage else None
                plan = self._follow(peers, match, leader)
                if plan is not None:
                    return Agreed(plan, setting, peers, _sources(setting, plan))
                if undo is not None:
                    undo()
            self._change(replicas=None)
        return peers.together(lambda: self.alone(match))

    def _follow(self, peers: Peers, match: Match, leader: int) -> Plan | None:
        """The leader's plan, if it fits on every rank."""
        capture, sizes = match.capture, match.binding.sizes
        budgeter, whole, stage = self._budgeter, self._whole, self._budgeter.setting.stage
        plans: list[Plan] = []

        def solve() -> Any:
            if dist.get_rank() != leader:
                return None
            budgeter.share_out(devices.of(capture.device))
            plans.append(whole._new_plan(capture, sizes))
            return plans[0].variant, plans[0].solution, stage and stage.pipeline.caps

        variant, solution, caps = peers.each(solve)[leader]

        def adopt() -> bool:
            if plans:
                return True
            budgeter.share_out(devices.of(capture.device), caps)
            traced = whole.lowered(capture, capture.seeds, sizes, ())
            budget = budgeter.allowance(traced.graph, traced.device).step
            own = whole.lowered(capture, capture.seeds, sizes, variant) if variant else traced
            try:
                peak = simulate(own.problem, solution.schedule).peak
            except ScheduleError:
                return False
            if budget is not None and peak > budget:
                return False
            own_solution = dataclasses.replace(solution, budget=budget or peak, peak=peak)
            plans.append(whole.adopt(capture, capture.seeds, sizes, variant, own_solution))
            return True

        return plans[0] if all(peers.each(adopt).values()) else None

    def _resume(self, agreed: Agreed, match: Match, seeds: Seeds, kept: frozenset[str]) -> Program:
        capture, sizes, budgeter = match.capture, match.binding.sizes, self._budgeter
        variant, peers = agreed.plan.variant, agreed.peers or Peers()
        budgeter.setting = dataclasses.replace(agreed.setting, kept=kept)
        lowered = peers.together(lambda: self._whole.lowered(capture, seeds, sizes, variant))
        graph = lowered.resuming_from(kept).graph
        allowance = budgeter.for_resuming(agreed.plan.budget, graph)
        room = (allowance.step or 1) / graph.unplanned.peak
        offers = peers.share((graph.problem.outline, room))
        leader = min(offers, key=lambda rank: offers[rank][1])
        if len({outline for outline, _ in offers.values()}) > 1:
            raise RuntimeError(
                "The ranks of one group started different backward passes. Compute the loss in "
                "the same way on all of them."
            )
        is_leader = dist.get_rank() == leader
        solutions = peers.each(lambda: is_leader and budgeter.solve_or_fall_back(graph, allowance))
        solution: Any = solutions[leader]
        return self._whole.adopt(capture, seeds, sizes, variant, solution, kept).program

    def _change(self, **changes: Any) -> Setting:
        self._budgeter.setting = dataclasses.replace(self._budgeter.setting, **changes)
        return self._budgeter.setting


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:8]


def _digests(talk: Talk) -> dict[Ranks, bytes]:
    return {ranks: _digest(calls) for ranks, calls in talk.calls.items()}


def _compare(peers: Peers, cards: Mapping[int, tuple[int, dict[Ranks, bytes]]], talk: Talk) -> None:
    """Raise if two ranks would run different collectives, which would hang or mix up their data."""
    pairs = (
        (rank, other, ranks)
        for rank, (_, digests) in cards.items()
        for ranks, digest in digests.items()
        for other in ranks
        if other in cards and cards[other][1].get(ranks) != digest
    )
    for rank, other, ranks in pairs:
        calls = peers.share(talk.calls.get(ranks, ()))
        ours, theirs = next(
            p for p in itertools.zip_longest(calls[rank], calls[other]) if p[0] != p[1]
        )
        raise ValueError(
            f"The ranks disagree on a collective's shape, dtype or place in the model: rank {rank} "
            f"runs {ours} where rank {other} runs {theirs}. Give the ranks of a tensor-parallel "
            "group inputs of one shape."
        )


def _replicas(peers: Peers, match: Match, joint: JointGraph, talk: Talk) -> shards.Replicas | None:
    tensors = match.binding.tensors
    own = peers.together(lambda: shards.recipes(joint, lambda p: shards.checksum(tensors[p])))
    everyone = peers.share({name: recipe.digest for name, recipe in own.items()})
    if len(talk.groups) != 1 or [*talk.calls] != [tuple(everyone)]:
        return None
    same = {n: r for n, r in own.items() if all(d.get(n) == r.digest for d in everyone.values())}
    [name] = talk.groups
    group = process_groups.resolve(name)
    return shards.Replicas(name, group.size(), group.rank(), same)


def _sources(setting: Setting, plan: Plan) -> frozenset[int]:
    recipes = setting.replicas.recipes if setting.replicas else {}
    names = (change.removeprefix("stash:") for change in plan.variant)
    return frozenset[int]().union(*(recipes[name].sources for name in names if name in recipes))


def _are_same(peers: Peers, match: Match, sources: frozenset[int]) -> bool:
    if not sources:
        return True
    own = _digest(
        [shards.checksum(match.binding.tensors[position]) for position in sorted(sources)]
    )
    return len(set(peers.share(own).values())) == 1
