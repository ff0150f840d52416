"""A few of a deep model's repeated layers as a graph of their own, to try changes on.

The sample is only ever costed, never run. What it reads from other layers becomes an input.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import fx

from autoremat.ir import operators
from autoremat.ir.graph import Derivative, JointGraph, Value, add_node
from autoremat.ir.seeds import Seeds
from autoremat.values.layers import largest_stack

_LAYERS = 4
_FEWEST_LAYERS = 16
_LEAST_SHARE = 0.8
"""Of the graph's nodes, that layers like the sampled ones have to account for."""


class Sample(NamedTuple):
    joint: JointGraph
    repeats: float
    """How many such samples the layers make up."""


def middle_layers(joint: JointGraph) -> Sample | None:
    """None unless the graph is mostly one long list of modules that are about alike."""
    nodes = [node for node in (*joint.forward, *joint.backward) if node in joint.origins]
    modules = {node: joint.origins[node].module for node in nodes}
    _, numbers = largest_stack(collections.Counter(modules.values()))
    layers = sorted(set(numbers.values()))
    if len(layers) < _FEWEST_LAYERS:
        return None
    middle = layers[len(layers) // 2 :][:_LAYERS]
    inside = {node for node in nodes if numbers.get(modules[node]) in middle}
    repeats = len(layers) / _LAYERS
    if not _LEAST_SHARE <= len(inside) * repeats / len(nodes) <= 1 / _LEAST_SHARE:
        return None
    if any(operators.is_shared(node.target) for node in inside):
        return None
    return Sample(_Cut(joint, inside).graph(), repeats)


def _is_several_views(node: fx.Node) -> bool:
    return not isinstance(node.target, str) and operators.is_view(node.target)


class _Cut:
    def __init__(self, joint: JointGraph, inside: Collection[fx.Node]) -> None:
        self._joint, self._inside, self._graph = joint, inside, fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}
        self._values: dict[fx.Node, Value] = {}
        self._inputs: list[fx.Node] = []
        self._made: list[fx.Node] = []

    def graph(self) -> JointGraph:
        joint, copies, inside = self._joint, self._copies, self._inside
        forward, backward = self._run(joint.forward), self._run(joint.backward)
        others = (node for node in (*joint.forward, *joint.backward) if node not in inside)
        leaving = {source for node in others for source in node.all_input_nodes}
        leaving = {n for n in (*leaving, *joint.gradients.values()) if n in joint.values}
        outputs = [copies[n] for n in joint.forward if n in inside and n in leaving]
        gradients = [n for n in joint.backward if n in inside and n in leaving]
        first_slot = len(self._inputs)
        for node in gradients:  # Each is the gradient of some input.
            self._input(joint.values[node], f"{node.name}_of")
        computations = {
            copies[node]: kernel.touching(*(tuple(map(copies.__getitem__, r)) for r in roots))
            for node in copies
            if node in inside and (kernel := joint.computations.get(node))
            for roots in [(kernel.results, kernel.writes)]
        }
        derivatives = {
            copies[node]: Derivative(self._known(d.received), tuple(map(self._known, d.given)))
            for node, d in joint.derivatives.items()
            if node in inside
        }
        return dataclasses.replace(
            joint,
            inputs=tuple(self._inputs),
            forward=forward,
            outputs=tuple(outputs),
            seeds=Seeds((None,) * len(outputs)),
            tangents={},
            backward=backward,
            gradients={slot: copies[node] for slot, node in enumerate(gradients)},
            slot_inputs=tuple(range(first_slot, len(self._inputs))),
            split=frozenset(),
            values=self._values,
            computations=computations,
            origins={copy: joint.origins[n] for n, copy in copies.items() if n in joint.origins},
            derivatives=derivatives,
            picks={},
            deferred=(),
            hooked=(),
            arrivals=(),
            literals=(),
            parked=(),
        )

    def _known(self, node: fx.Node | None) -> fx.Node | None:
        return None if node is None else self._copies.get(node)

    def _run(self, nodes: Iterable[fx.Node]) -> tuple[fx.Node, ...]:
        self._made = []
        for node in filter(self._inside.__contains__, nodes):
            self._copy(node)
        return tuple(self._made)

    def _copy(self, node: fx.Node) -> fx.Node:
        if node in self._copies:
            return self._copies[node]
        value = self._joint.values.get(node)
        if node not in self._inside and value is not None and value.root is node:
            copy = self._input(value, node.name)
        elif node not in self._inside and value is None and not _is_several_views(node):
            copy = self._graph.placeholder(node.name)  # A size or a generator.
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._copy)
            copy = add_node(self._graph, node.op, node.target, args, kwargs, node.name)
            if node in self._joint.origins:
                self._made.append(copy)
            if value is not None:
                root = copy if value.root is node else self._copy(value.root)
                self._values[copy] = dataclasses.replace(value, root=root)
        self._copies[node] = copy
        return copy

    def _input(self, value: Value, name: str) -> fx.Node:
        node = self._graph.placeholder(name)
        self._values[node] = dataclasses.replace(value, root=node)
        self._inputs.append(node)
        return node
