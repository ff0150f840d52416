"""Puts what the ranks hold together into one model's contents."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import networkx as nx
import torch

from autoremat.distributed.checkpoints import contents
from autoremat.distributed.checkpoints.contents import Contents, Group, Key, State, Stored
from autoremat.distributed.checkpoints.errors import CheckpointError, listed
from autoremat.values.layout import PipelineLayout


@dataclass
class RankContents:
    """What one process or one per-rank file holds. Names are global, but ties are not resolved."""

    origin: str
    rank: int
    step: int | None
    generators: dict[str, torch.Tensor]
    ties: list[Sequence[str]]
    chunks: list[list[str]] = field(default_factory=list)
    buffers: set[str] = field(default_factory=set)
    """Names that are known not to be trained."""
    items: list[tuple[Key, Any]] = field(default_factory=list)
    optimizers: list[list[tuple[Group, list[str]]]] = field(default_factory=list)

    def add_weights(self, chunks: Sequence[State], masters: Iterable[tuple[str, Any]]) -> None:
        names_of = names_by_tensor(chunks)
        self.ties += [names for names in names_of.values() if len(names) > 1]
        for chunk in chunks:
            self.chunks.append(list(chunk))
            for name, value in chunk.items():
                if id(value) not in names_of or names_of[id(value)][0] == name:
                    self.items.append((Key(contents.MODEL, name), value))
        self.items += [(Key(contents.MASTER, name), master) for name, master in masters]

    def add_optimizer(self, saved: State, names: list[list[str]], scheduler: State | None) -> None:
        """`saved` is its state dict, and `names` has the parameters of each of its groups."""
        for group, members in zip(saved["param_groups"], names, strict=True):
            for number, name in zip(group["params"], members, strict=True):
                state = saved["state"].get(number, {})
                self.items += [(Key(contents.OPTIMIZER, name, k), v) for k, v in state.items()]
        groups = contents.split_groups(saved["param_groups"], scheduler)
        self.optimizers.append(list(zip(groups, names, strict=True)))


def names_by_tensor(chunks: Sequence[State]) -> dict[int, list[str]]:
    """The names that each tensor has in these state dicts, by its `id`."""
    names: dict[int, list[str]] = {}
    for chunk in chunks:
        for name, value in chunk.items():
            if isinstance(value, torch.Tensor | Stored):
                names.setdefault(id(value), []).append(name)
    return names


class ValueCopy(NamedTuple):
    """A value as one rank holds it, at `position` in its items."""

    origin: str
    position: int
    rank: int
    key: Key
    value: Any


Copies = dict[Key, list[ValueCopy]]


def merge(
    parts: Sequence[RankContents], layout: PipelineLayout, prefix: str
) -> tuple[Contents, Copies]:
    """The contents, and the values that are held more than once, for `check_copies`."""
    parts = sorted(parts, key=lambda part: part.rank)
    if odd := next((part for part in parts if part.step != parts[0].step), None):
        raise CheckpointError(
            f"{parts[0].origin} is at step {parts[0].step}, but {odd.origin} is at step "
            f"{odd.step}. All ranks must be saved at the same step."
        )
    anchors = _anchors(parts, layout, prefix)
    ties = _ties([names for part in parts for names in part.ties], list(anchors))
    copies: Copies = {}
    generators: contents.Generators = {}
    for part in parts:
        for position, (key, value) in enumerate(part.items):
            held = copies.setdefault(key._replace(name=ties.get(key.name, key.name)), [])
            held.append(ValueCopy(part.origin, position, part.rank, key, value))
        for name, state in part.generators.items():
            generators.setdefault(name, {}).setdefault(part.rank, []).append(state)
    items = {key: held[0].value for key, held in copies.items()}
    copies = {key: held for key, held in copies.items() if len(held) > 1}
    check_copies(copies, lambda copy: str(copy.value) if isinstance(copy.value, Stored) else "")
    groups, group_of, keeps_empty_groups = _groups(parts, ties, list(anchors))
    structure = contents.Structure(prefix, anchors, ties, keeps_empty_groups)
    return Contents(layout, structure, items, groups, group_of, parts[0].step, generators), copies


def check_copies(copies: Copies, describe: Callable[[ValueCopy], str | None]) -> None:
    """Raise unless a value's copies have one description. Those that have none are left out."""
    for held in copies.values():
        distinct = {describe(copy): copy for copy in reversed(held)}
        distinct.pop(None, None)
        if len(distinct) < 2:
            continue
        first, other, *_ = sorted(distinct.values(), key=held.index)
        if first.key != other.key:
            fix = "Tied copies must start equal and get the same summed gradient at every step."
        elif first.rank == other.rank and first.origin != other.origin:
            fix = "Replicas must be kept equal, and a parameter that is sharded must be a DTensor."
        else:
            fix = "Chunks that share a name share the tensor: keep the copies equal, or rename one."
        raise CheckpointError(
            f"{str(first.key)!r} in {first.origin} differs from {str(other.key)!r} in "
            f"{other.origin}. {fix}"
        )


def _anchors(
    parts: Sequence[RankContents], layout: PipelineLayout, prefix: str
) -> dict[str, tuple[int, ...]]:
    """For `Structure.anchors`. A name outside the layers stays with the chunks that hold it."""
    holders: dict[str, set[int]] = {}
    order: dict[str, int] = {}
    chunks = [
        (part.rank + position * layout.pp, names)
        for part in parts
        for position, names in enumerate(part.chunks)
    ]
    for chunk, names in sorted(chunks, key=lambda pair: pair[0]):
        is_late = chunk > 0 and not contents.layers_in(names, prefix)
        for name in names:
            layer = contents.layer_of(name, prefix)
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
    parts: Sequence[RankContents], ties: dict[str, str], names: Sequence[str]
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
