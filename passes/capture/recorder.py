"""The graph that a trace builds, and the place in the model that each node comes from."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autoremat import compat
from autoremat.ir import operators
from autoremat.ir.graph import Value, add_node
from autoremat.ir.spec import Spec, substitute
from autoremat.ir.symbols import SYMBOLIC, Symbols, Varying
from autoremat.passes.capture.ghost import Ghost
from autoremat.passes.capture.python.observer import Observer
from autoremat.values.errors import Origin


class Recorder(compat.TorchDispatchMode):
    def __init__(self, observer: Observer, varying: Varying) -> None:
        super().__init__()
        self.graph, self.observer = fx.Graph(), observer
        self.values: dict[fx.Node, Value] = {}
        self.origins: dict[fx.Node, Origin] = {}
        self.generators: dict[fx.Node, torch.Generator] = {}
        self.symbols = Symbols(self.graph, varying)
        self.backward_nodes: dict[fx.Node, None] = {}
        """The nodes of the latest backward pass, in order."""
        self.firsts: dict[int | None, fx.Node] = {}
        """By an autograd node's sequence number, the first node to follow its creation."""
        self._in_backward = False

    def begin_backward(self) -> None:
        self._in_backward, self.backward_nodes = True, {}

    def _node(
        self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> fx.Node:
        def argument(leaf: Any) -> Any:
            if isinstance(leaf, torch.Generator):
                return self._generator_node(leaf)
            if isinstance(leaf, SYMBOLIC):
                return self.symbols.node(leaf)
            return leaf.node if isinstance(leaf, Ghost) else leaf

        args, kwargs = substitute((args, kwargs or {}), object, argument)
        node = add_node(self.graph, "call_function", op, args, kwargs, operators.name(op))
        if self._in_backward:
            self.backward_nodes[node] = None
            first = self.firsts.get(compat.running_sequence_number())
            origin = Origin() if first is None else self.origins[first]
        else:
            origin = self.observer.origin()
            self.firsts.setdefault(compat.last_sequence_number(), node)
        self.origins[node] = origin
        return node

    def _generator_node(self, generator: torch.Generator) -> fx.Node:
        for node, known in self.generators.items():
            if compat.generator_id(known) == compat.generator_id(generator):
                return node
        node = self.graph.placeholder(f"generator_{len(self.generators)}")
        self.generators[node] = generator
        return node

    def _item(self, node: fx.Node, index: int) -> fx.Node:
        item = self.graph.call_function(operator.getitem, (node, index))
        self.origins[item] = self.origins[node]
        if self._in_backward:
            self.backward_nodes[item] = None
        return item

    def _spec(self, node: fx.Node) -> Spec:
        return self.symbols.specs.get(node) or self.values[node].spec
