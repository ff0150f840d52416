"""Copies a joint graph, with new operators in the place of some of its own.

Nothing is deleted. An operator whose results have lost their readers is left out when the graph is
lowered, and one that still has a reader still runs.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from autoremat.compat import OpOverload
from autoremat.ir import operators
from autoremat.ir.graph import Computation, JointGraph, Value, add_node
from autoremat.ir.spec import Call, Operand, Probe, Result, Spec, substitute, view_specs
from autoremat.values.costed import Pick
from autoremat.values.errors import Origin

aten = torch.ops.aten
Rewrite = Callable[["Editor"], None]


class Editor:
    """Ask for changes with `before` and `instead`. They are made, in order, by `finish`."""

    def __init__(self, joint: JointGraph, probe: Probe) -> None:
        self._joint, self._probe = joint, probe
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}
        self._values: dict[fx.Node, Value] = {}
        self._computations: dict[fx.Node, Computation] = {}
        self._origins: dict[fx.Node, Origin] = {}
        self._picks: dict[fx.Node, Pick] = {}
        self._before: dict[fx.Node, list[Callable[[], object]]] = collections.defaultdict(list)
        self._instead: dict[fx.Node, Callable[[], fx.Node]] = {}
        self._first: dict[fx.Node, Callable[[], fx.Node]] = {}
        self._reserved: set[fx.Node] = set()
        self._made: list[fx.Node] = []
        self._retaken: set[fx.Node] = set()
        self._anchor = joint.forward[0]

    def before(self, node: fx.Node, build: Callable[[], object]) -> None:
        self._before[node].append(build)

    def instead(self, node: fx.Node, build: Callable[[], fx.Node]) -> None:
        """`build` gives a tensor equal to `node`, in a storage of its own."""
        self._instead[node] = build

    def first_argument(self, node: fx.Node, build: Callable[[], fx.Node]) -> None:
        """`build` gives a tensor with the same layout, which the call takes in that one's place."""
        self._first[node] = build

    def reserve(self, nodes: Iterable[fx.Node]) -> None:
        """Keep other changes off these nodes, which a later pass will replace."""
        self._reserved.update(nodes)

    def is_reserved(self, node: fx.Node) -> bool:
        return node in self._reserved

    def is_replaced(self, node: fx.Node) -> bool:
        return node in self._instead or node in self._reserved

    def redirect(self, root: fx.Node, twin: fx.Node) -> None:
        """While building: from here on, read `twin` for `root` and for its views."""
        self._copies[root] = twin
        for view in self._views[root]:
            if self._copies.pop(view, None) is not None:
                self._retaken.add(view)

    def forget(self, node: fx.Node) -> None:
        """While building: undo a `redirect`."""
        del self._copies[node]

    def rename(self, node: fx.Node, name: str) -> None:
        """After `finish`: the storage that stands for `node`, if any does, is another version."""
        if (
            node in self._copies
            and (root := self._values[self._copies[node]].root).op != "placeholder"
        ):
            root.name = name

    def copy_of(self, node: fx.Node) -> fx.Node:
        if node.graph is self._graph:
            return node
        if node not in self._copies:
            self._copy(node, f"{node.name}_again" if node in self._retaken else node.name)
        return self._copies[node]

    def spec(self, node: fx.Node) -> Spec:
        return self._values[self.copy_of(node)].spec

    def call(
        self, op: Callable[..., Any], *args: Any, pick: Pick | None = None, **kwargs: Any
    ) -> Any:
        """While building: add a call that draws nothing and writes to no argument."""
        args, kwargs = substitute((args, kwargs), fx.Node, self.copy_of)
        node = self._new(op, args, kwargs, f"{self._anchor.name}_as_{operators.name(op)}")
        if operators.is_view(op):
            return self._view(node)
        roots: dict[fx.Node, int] = {}

        def operand(source: fx.Node) -> Operand | int:
            if source not in self._values:
                return 2  # A coefficient, on which no size depends.
            value = self._values[source]
            storage, resident = (
                roots.setdefault(value.root, len(roots)),
                self._values[value.root].resident,
            )
            return Operand(value.spec, storage, False, resident=resident)

        call = Call(op, *substitute((args, kwargs), fx.Node, operand))
        outcome = dataclasses.replace(self._probe(call), random=False)
        is_single = isinstance(outcome.returns, Result)
        returns = [outcome.returns] if is_single else outcome.returns
        results = [node] if is_single else [self._item(node, i) for i in range(len(returns))]
        for root, result in zip(results, returns, strict=True):
            self._values[root] = Value(result.spec, root, result.nbytes)
        self._computations[node] = Computation(
            call.signature, outcome, (*results,), (), None, False
        )
        if pick is not None:
            self._picks[node] = pick
        return node if is_single else results

    def like(self, node: fx.Node, spec: Spec) -> fx.Node:
        """While building: `node` in the type and layout of `spec`, copied only if it has to be."""
        if self.spec(node).dtype != spec.dtype:
            node = self.call(aten._to_copy.default, node, dtype=spec.dtype)
        if self.spec(node).same_layout(spec):
            return node
        if spec.is_contiguous:
            return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)
        empty = self.call(aten.new_empty_strided.default, node, spec.shape, spec.stride)
        return self.call(aten.copy.default, empty, node)

    def finish(
        self, order: tuple[Iterable[fx.Node], Iterable[fx.Node]] | None = None
    ) -> JointGraph:
        """`order` has the forward's and the backward's nodes, if some are to move or to go."""
        joint = self._joint
        order = order or (joint.forward, joint.backward)
        inputs = tuple(map(self.copy_of, joint.inputs))
        forward = self._rewrite(order[0])
        outputs = tuple(map(self.copy_of, joint.outputs))
        backward = self._rewrite(order[1])
        return dataclasses.replace(
            joint,
            inputs=inputs,
            forward=forward,
            outputs=outputs,
            tangents={index: self.copy_of(node) for index, node in joint.tangents.items()},
            backward=backward,
            gradients={slot: self.copy_of(node) for slot, node in joint.gradients.items()},
            values=self._values,
            computations=self._computations,
            origins=self._origins,
            derivatives={},
            picks=self._picks,
        )

    def _rewrite(self, nodes: Iterable[fx.Node]) -> tuple[fx.Node, ...]:
        self._made = []
        for node in nodes:
            self._anchor = node
            for build in self._before.get(node, ()):
                build()
            if node in self._instead:
                self._replace(node)
            else:
                self.copy_of(node)
        return tuple(self._made)

    def _replace(self, node: fx.Node) -> None:
        owner = self._owner(node)
        if owner is not None and owner in self._copies:
            # An operator with several results goes on making the one that has been replaced.
            self._copy(node, f"{node.name}_unused")
        new = self._copies[node] = self._instead[node]()
        # Another backward pass finds what the forward left by name.
        is_new = self._values[new].root is new and new.op != "placeholder"
        if is_new and self._joint.values[node].root is node:
            new.name = node.name

    def _owner(self, node: fx.Node) -> fx.Node | None:
        """The operator that has `node` as one of several results."""
        while node.target is operator.getitem:
            node = node.all_input_nodes[0]
            if node in self._joint.computations:
                return node
        return None

    def _copy(self, node: fx.Node, name: str) -> None:
        joint = self._joint
        args = (self._first[node](), *node.args[1:]) if node in self._first else node.args
        args, kwargs = fx.map_arg(args, self.copy_of), node.kwargs
        kwargs = kwargs and fx.map_arg(kwargs, self.copy_of)
        copy = add_node(self._graph, node.op, node.target, args, kwargs, name)
        self._copies[node] = copy
        self._made.append(copy)
        if node in joint.origins:
            self._origins[copy] = joint.origins[node]
        if node in joint.picks:
            self._picks[copy] = joint.picks[node]
        if node in joint.computations:
            computation = joint.computations[node]
            writes = tuple(self._values[self.copy_of(root)].root for root in computation.writes)
            self._computations[copy] = computation.touching((), writes)
        value = joint.values.get(node)
        if value is not None and value.root is node:
            self._values[copy] = Value(value.spec, copy, value.nbytes, value.resident)
            self._add_result(node, copy)
        elif value is not None:
            self._copy_view(node, copy)

    def _add_result(self, node: fx.Node, copy: fx.Node) -> None:
        owner = node if node in self._joint.computations else self._owner(node)
        if owner is not None and node in self._joint.computations[owner].results:
            made = self._computations[self._copies[owner]]
            made = made.touching((*made.results, copy), made.writes)
            self._computations[self._copies[owner]] = made

    def _copy_view(self, node: fx.Node, copy: fx.Node) -> None:
        base = node.all_input_nodes[0]
        while base not in self._joint.values:
            base = base.all_input_nodes[0]
        now, spec = self._values[self.copy_of(base)], self._joint.values[node].spec
        before = self._joint.values[base].spec
        if now.spec is before or now.spec.same_layout(before):
            self._values[copy] = Value(spec, now.root, now.nbytes, now.resident)
        else:
            self._view(copy)

    def _view(self, node: fx.Node) -> fx.Node:
        assert isinstance(node.target, OpOverload)
        base = self._values[node.all_input_nodes[0]]
        spec = view_specs(node.target, base.spec, node.args[1:], dict(node.kwargs))
        assert isinstance(spec, Spec)
        self._values[node] = dataclasses.replace(base, spec=spec)
        return node

    @functools.cached_property
    def _views(self) -> dict[fx.Node, list[fx.Node]]:
        """By root, with the nodes that give several views at once."""
        joint, views = self._joint, collections.defaultdict(list)
        for node in (*joint.forward, *joint.backward):
            if not isinstance(node.target, str) and operators.is_view(node.target):
                views[joint.values[node.all_input_nodes[0]].root].append(node)
            elif node in joint.values and joint.values[node].root is not node:
                views[joint.values[node].root].append(node)
        return views

    def _item(self, node: fx.Node, index: int) -> fx.Node:
        return self._new(operator.getitem, (node, index), {}, f"{node.name}_part{index}")

    def _new(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> fx.Node:
        node = add_node(self._graph, "call_function", op, args, kwargs, name)
        self._origins[node] = self._joint.origins[self._anchor]
        self._made.append(node)
        return node
