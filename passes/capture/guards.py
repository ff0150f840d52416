"""Values that Python read from tensors during capture, and the check that they still hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from autoremat import compat
from autoremat.ir.graph import Computation, Value
from autoremat.ir.spec import substitute


class _Tripped(Exception):
    pass


def as_list(tensor: torch.Tensor) -> Any:
    return tensor.tolist()


def shapes_of(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return substitute(op(*args, **kwargs), torch.Tensor, lambda tensor: list(tensor.shape))


def _expect(value: Any, expected: str) -> None:
    # Compared as text, so that NaN equals itself and 0.0 differs from -0.0.
    if repr(value) != expected:
        raise _Tripped


class Slicer:
    """Cuts from a graph the part that computes given nodes, to run it on real inputs."""

    def __init__(
        self, values: Mapping[fx.Node, Value], computations: Mapping[fx.Node, Computation]
    ) -> None:
        self._values, self._computations = values, computations
        self.writers: dict[fx.Node, list[fx.Node]] = {}
        """For each root, the nodes that change it in place."""

    def evaluate(self, node: fx.Node, arguments: Mapping[str, Any]) -> Any:
        """The value that `node` has at the present end of the graph."""
        graph, sources, copies = self._cut([node])
        graph.output(copies[node])
        with compat.real_tensors(), torch.no_grad():
            interpreter = fx.Interpreter(torch.nn.Module(), graph=graph)
            interpreter.extra_traceback = False
            given = [arguments[source.name] for source in sources]
            return interpreter.run(*substitute(given, torch.Tensor, torch.Tensor.detach))

    def checker(self, expected: Mapping[fx.Node, Any]) -> Callable[[Mapping[str, Any]], bool]:
        """A test of whether given inputs make each node take its expected value."""
        if not expected:
            return lambda _: True
        graph, sources, copies = self._cut(expected)
        for node, value in expected.items():
            # Checked at once, since what follows may be valid only if this holds.
            with graph.inserting_after(copies[node]):
                graph.call_function(_expect, (copies[node], repr(value)))
        graph.output(None)
        module = fx.GraphModule(torch.nn.Module(), graph)

        def holds(arguments: Mapping[str, Any]) -> bool:
            try:
                with torch.no_grad(), compat.no_autocast():
                    module.forward(*(arguments[source.name] for source in sources))
            except _Tripped:
                return False
            return True

        return holds

    def _cut(
        self, targets: Iterable[fx.Node]
    ) -> tuple[fx.Graph, list[fx.Node], dict[fx.Node, fx.Node]]:
        needed: set[fx.Node] = set()
        todo: list[tuple[fx.Node, fx.Node | None]] = [(target, None) for target in targets]
        while todo:
            node, reader = todo.pop()
            if node in self._values:
                writers = self.writers.get(self._values[node].root, ())
                todo += [
                    (w, None) for w in writers if w not in needed and (not reader or w < reader)
                ]
            if node not in needed:
                needed.add(node)
                todo += [(source, node) for source in node.all_input_nodes]
        ordered = sorted(needed)
        sources = [node for node in ordered if node.op == "placeholder"]
        graph = fx.Graph()
        copies = {source: graph.placeholder(source.name) for source in sources}
        for source in sources:
            if not needed.isdisjoint(self.writers.get(source, ())):
                copies[source] = graph.call_method("clone", (copies[source],))
        for node in ordered:
            if node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        return graph, sources, copies
