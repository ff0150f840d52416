"""Puts the parts that the ranks hold together into one model's contents."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import networkx as nx

from autoremat.distributed.checkpoints import naming
from autoremat.distributed.checkpoints.contents import Contents, Generators, Key, Part, Structure
from autoremat.distributed.checkpoints.errors import CheckpointError, listed
from autoremat.distributed.checkpoints.groups import Group
from autoremat.distributed.checkpoints.values import Stored
from autoremat.values.layout import PipelineLayout


class Copy(NamedTuple):
    """One of the places that hold a value."""

    part: Part
    position: int
    """In the part's items."""

    @property
    def key(self) -> Key:
        return self.part.items[self.position][0]

    @property
    def value(self) -> Any:
        return self.part.items[self.position][1]

    def __str__(self) -> str:
        return f"{str(self.key)!r} in {self.part.origin}"


def merge(
    parts: Sequence[Part], layout: PipelineLayout, prefix: str
) -> tuple[Contents, dict[Key, list[Copy]]]:
    """The contents, and the values that are held more than once, for the caller to compare."""
    parts = sorted(parts, key=lambda part: part.rank)
    if len({part.step for part in parts}) > 1:
        odd = next(part for part in parts if part.step != parts[0].step)
        raise CheckpointError(
            f"{parts[0].origin} is at step {parts[0].step}, but {odd.origin} is at step "
            f"{odd.step}. All ranks must be saved at the same step."
        )
    anchors = _anchors(parts, layout, prefix)
    ties = _ties(itertools.chain.from_iterable(part.ties for part in parts), list(anchors))
    copies: dict[Key, list[Copy]] = {}
    for part in parts:
        for position, (key, _) in enumerate(part.items):
            stored = key._replace(name=ties.get(key.name, key.name))
            copies.setdefault(stored, []).append(Copy(part, position))
    for first, *others in copies.values():
        for other in others:
            if isinstance(first.value, Stored) and first.value != other.value:
                raise copies_differ(first, other)
    groups, group_of, keeps_empty_groups = _groups(parts, ties, list(anchors))
    generators: Generators = {}
    for part in parts:
        for name, state in part.generators.items():
            generators.setdefault(name, {}).setdefault(part.rank, []).append(state)
    contents = Contents(
        layout,
        Structure(prefix, anchors, ties, keeps_empty_groups),
        {key: held[0].value for key, held in copies.items()},
        groups,
        group_of,
        parts[0].step,
        generators,
    )
    return contents, {key: held for key, held in copies.items() if len(held) > 1}


def copies_differ(first: Copy, other: Copy) -> CheckpointError:
    if first.key != other.key:
        fix = "Tied copies must start equal and get the same summed gradient at every step."
    elif first.part.rank == other.part.rank and first.part is not other.part:
        fix = "Replicas must be kept equal, and a parameter that is sharded must be a DTensor."
    else:
        fix = "Chunks that share a name share the tensor: keep the copies equal, or rename one."
    return CheckpointError(f"{first} differs from {other}. {fix}")


def _anchors(
    parts: Sequence[Part], layout: PipelineLayout, prefix: str
) -> dict[str, tuple[int, ...]]:
    holders: dict[str, set[int]] = {}
    order: dict[str, int] = {}
    chunks = [
        (part.rank + position * layout.pp, names)
        for part in parts
        for position, names in enumerate(part.chunks)
    ]
    for chunk, names in sorted(chunks, key=lambda pair: pair[0]):
        is_late = chunk > 0 and not naming.layers_in(names, prefix)
        for name in names:
            layer = naming.layer_of(name, prefix)
            is_late |= layer is not None
            order.setdefault(name, (layout.layers if is_late else -1) if layer is None else layer)
            holders.setdefault(name, set()).add(chunk)
    buffers = set().union(*(part.buffers for part in parts))
    last = layout.pp * layout.vpp - 1

    def anchor(name: str) -> tuple[int, ...]:
        if last == 0 or 0 <= order[name] < layout.layers:
            return (min(max(order[name], 0), layout.layers - 1),)
        # Of two chunks, "both" may mean every chunk or the two ends. Only weights are tied.
        if len(holders[name]) > last and (last > 1 or name in buffers):
            return tuple(range(layout.layers))
        return tuple(
            layout.layers - 1 if c == last else layout.boundaries[c] for c in sorted(holders[name])
        )

    return {name: anchor(name) for name in sorted(order, key=order.__getitem__)}


def _ties(tied: Iterable[Sequence[str]], names: Sequence[str]) -> dict[str, str]:
    place = {name: index for index, name in enumerate(names)}
    graph: nx.Graph[str] = nx.Graph()
    for group in tied:
        nx.add_path(graph, group)
    if unknown := [name for name in graph if name not in place]:
        raise CheckpointError(
            f"No rank has the tied name {listed(unknown)}. Give global names, such as "
            f"{listed(dict.fromkeys([*names[:1], *names[-1:]]))}."
        )
    ties = {}
    for component in nx.connected_components(graph):
        first, *others = sorted(component, key=place.__getitem__)
        ties.update(dict.fromkeys(others, first))
    return ties


def _groups(
    parts: Sequence[Part], ties: dict[str, str], names: Sequence[str]
) -> tuple[list[Group], dict[str, int], bool]:
    """Groups with equal settings on different ranks are one group."""
    groups: dict[tuple[str, int], Group] = {}
    member: dict[str, tuple[str, int]] = {}
    sequences = set()
    for part in parts:
        for optimizer in part.optimizers:
            seen: collections.Counter[str] = collections.Counter()
            sequence = []
            for group, members in optimizer:
                label = (group.identity, seen[group.identity])
                seen[group.identity] += 1
                groups.setdefault(label, group)
                sequence.append(label)
                for name in members:
                    if member.setdefault(ties.get(name, name), label)[0] != group.identity:
                        raise CheckpointError(
                            f"{name!r} in {part.origin} has other optimizer or scheduler settings "
                            "than its copy elsewhere. Give all copies the same settings."
                        )
            sequences.add(tuple(sequence))
    earliest = {member[n]: i for i, n in reversed(list(enumerate(names))) if n in member}
    order = sorted(groups, key=lambda label: earliest.get(label, len(names)))
    graph: nx.DiGraph[tuple[str, int]] = nx.DiGraph()
    for labels in sequences:
        nx.add_path(graph, labels)
    if nx.is_directed_acyclic_graph(graph):
        order = list(nx.lexicographical_topological_sort(graph, key=order.index))
    group_of = {name: order.index(label) for name, label in member.items()}
    return [groups[label] for label in order], group_of, len(sequences) <= 1
