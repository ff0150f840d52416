"""Turns a policy and hand-marked regions into constraints on the planner's problem.

There are two: an operator that is kept cannot rerun, and a storage that is dropped cannot be
resident when the backward pass starts. The least that satisfies both is the policy as written.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from autoremat.planner.problem import Problem
from autoremat.policies.forward import Ops, union
from autoremat.policies.layering import Layering
from autoremat.policies.policy import Policy, items, refined, region_kinds, settings, spelled
from autoremat.policies.targets import Pin, Targets
from autoremat.values.costed import CostedGraph
from autoremat.values.errors import Origin
from autoremat.values.text import printable

_METHOD = ("recompute_method", "recompute_num_layers")


@dataclass(frozen=True)
class Pins:
    """All the constraints that a policy and the marked regions put on one graph."""

    kept: Mapping[int, str]
    """For each operator that must not rerun, the setting that says so."""
    dropped: Mapping[int, str]
    """The same for each storage that must be recomputed."""

    def on(self, problem: Problem) -> Problem:
        """The problem with these constraints. Its schedules are also those of `problem`."""
        ops = tuple(
            dataclasses.replace(op, recomputable=False) if number in self.kept else op
            for number, op in enumerate(problem.ops)
        )
        storages = tuple(
            dataclasses.replace(storage, dropped=True) if number in self.dropped else storage
            for number, storage in enumerate(problem.storages)
        )
        return dataclasses.replace(problem, ops=ops, storages=storages)


def are_needed(origins: Iterable[Origin], policy: Policy | None) -> bool:
    return policy is not None or any(origin.marks for origin in origins)


def resolve(model: nn.Module, graph: CostedGraph, policy: Policy | None) -> Pins:
    """Raises `ValueError` for a setting that matches nothing or contradicts another."""
    found, idle = resolve_in(Targets(model, graph), policy or Policy())
    for cause in idle:
        warnings.warn(
            printable(
                f"{cause} has no effect: the backward pass needs nothing that it could drop. What "
                "the model returns, and what cannot be traced or repeated, is always kept."
            ),
            stacklevel=1,
        )
    return found


def resolve_in(targets: Targets, policy: Policy) -> tuple[Pins, list[str]]:
    """The pins, and the settings that make nothing run again."""
    graph, problem = targets.roles.graph, targets.roles.graph.problem
    keeps, recomputes = (
        [pin for target in items(getattr(policy, option)) for pin in targets.pins(option, target)]
        for option in ("keep", "recompute")
    )
    regions, whole_layers, refinements = _by_layer(targets, policy)
    keeps += whole_layers
    marked_keeps, marked_regions = _marked(graph, "keep"), _marked(graph, "recompute")
    # A refinement may cover all of a layer's region, and a marked call all of a marked one.
    _refuse_contradictions(graph, [*keeps, *refinements, *marked_keeps], recomputes)
    _refuse_contradictions(graph, [*keeps, *marked_keeps], regions)
    _refuse_contradictions(graph, keeps, marked_regions)
    kept = {op: pin.cause for pin in (*keeps, *refinements, *marked_keeps) for op in pin.ops}
    # If the forward pass has run, what it dropped is settled, and has to be made again.
    if gone := {problem.producer[s] for s, each in enumerate(problem.storages) if each.dropped}:
        return Pins({op: cause for op, cause in kept.items() if op not in gone}, {}), []
    dropped, idle = _dropped(graph, [*recomputes, *regions, *marked_regions], kept)
    return Pins(kept, dropped), idle


def _by_layer(targets: Targets, policy: Policy) -> tuple[list[Pin], list[Pin], list[Pin]]:
    """The regions, the layers that keep everything, and the operators kept inside regions."""
    if policy.recompute_granularity is None:
        return [], [], []
    written, layers = settings(policy), targets.layers
    if not layers:
        raise ValueError(
            f"{written['recompute_granularity']} matches nothing: the model has no attention and "
            "no repeated blocks, so it has no layers. Name modules in recompute= instead."
        )
    layering, regions, whole, refinements = Layering(policy, len(layers)), [], [], []
    option = "recompute_modules" if policy.recompute_modules else "recompute_granularity"
    for kind in region_kinds(policy):
        pins = targets.role(kind, spelled(option, kind))
        for region in layering.regions():
            if ops := union(pins[layer].ops for layer in region):
                # What carries the data from one layer of a region to the next is part of it.
                ops = targets.roles.between(ops, ops) if len(region) > 1 else ops
                regions.append(pins[0]._replace(ops=ops))
    for layer in sorted(set(range(len(layers))) - union(layering.regions())):
        options = ("no_recompute_layers",) if layer in layering.skipped else _METHOD
        whole.append(Pin(" with ".join(written[option] for option in options), layers[layer]))
    for op, count in refined(policy).items():
        pins = targets.role(op, spelled("refined_recompute", f"{op}:{count}"))
        refinements += [pins[layer] for layer in layering.refined(count)]
    return regions, whole, refinements


def _marked(graph: CostedGraph, kind: str) -> list[Pin]:
    """Marks of one kind straight inside each other count as the outer one. A region includes the
    kept calls in it, since their arguments are still its own to drop."""
    groups = collections.defaultdict(list)
    for op, origin in enumerate(graph.origins[: graph.problem.boundary]):
        marks = [next(same) for _, same in itertools.groupby(origin.marks, lambda mark: mark[0])]
        for mark in marks if kind == "recompute" else marks[-1:]:
            if mark[0] == kind:
                groups[mark].append(op)
    name = "autoremat.no_recompute()" if kind == "keep" else "autoremat.recompute()"
    sources = (graph.origins[ops[0]].source for ops in groups.values())
    return [
        Pin(f"{name} around {source}" if source else name, frozenset(ops))
        for source, ops in zip(sources, groups.values(), strict=True)
    ]


def _refuse_contradictions(graph: CostedGraph, keeps: list[Pin], recomputes: list[Pin]) -> None:
    """Keeping part of a region is an exception to it. Any other overlap has no meaning."""
    keepers = {op: pin for pin in keeps for op in pin.ops}
    for pin in recomputes:
        shared = sorted(op for op in pin.ops if op in keepers)
        if shared and (not pin.is_region or len(shared) == len(pin.ops)):
            op = shared[0]
            raise ValueError(
                printable(
                    f"{keepers[op].cause} and {pin.cause} contradict each other: both cover "
                    f"{graph.problem.ops[op].name} in {graph.origins[op]}. Narrow or remove one."
                )
            )


def _dropped(
    graph: CostedGraph, pins: list[Pin], kept: Mapping[int, str]
) -> tuple[dict[int, str], list[str]]:
    """The storages to drop, and the settings that make nothing run again."""
    problem, boundary = graph.problem, graph.problem.boundary
    readers = collections.defaultdict(list)
    for number, op in enumerate(problem.ops):
        for storage in op.reads:
            readers[storage].append(number)
    rerun = {op for pin in pins for op in pin.ops if op not in kept}

    def is_wanted_outside(storage: int, region: Ops, origins: set[Origin]) -> bool:
        others = [op for op in readers[storage] if op < boundary and op not in region]
        if not others and any(op < boundary for op in readers[storage]):
            return False
        # An operator of the backward pass has the origin of the one that it differentiates.
        theirs = {graph.origins[op] for op in others}
        later = {graph.origins[op] for op in readers[storage] if op > boundary}
        return not (rerun.isdisjoint(others) and later <= origins and later.isdisjoint(theirs))

    dropped: dict[int, str] = {}
    for pin in pins:
        ops = pin.ops
        origins = {graph.origins[op] for op in ops}
        free = (op for op in sorted(ops) if op not in kept and problem.ops[op].recomputable)
        for storage in (storage for op in free for storage in problem.ops[op].makes):
            stays = pin.is_region and is_wanted_outside(storage, ops, origins)
            if not stays and not problem.storages[storage].held:
                dropped.setdefault(storage, pin.cause)

    needed = {storage for op in problem.ops[boundary:] for storage in op.reads}
    for op in reversed(problem.ops[:boundary]):
        if any(storage in dropped and storage in needed for storage in op.makes):
            needed.update(op.reads)
    active = {
        pin.cause
        for pin in pins
        if any(s in dropped and s in needed for op in pin.ops for s in problem.ops[op].makes)
        or all(op in kept for op in pin.ops)
    }
    return dropped, [cause for cause in dict.fromkeys(p.cause for p in pins) if cause not in active]
