"""Values that Python read from tensors during capture, and the check that they still hold."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from autoremat import compat
from autoremat.ir.graph import Computation, Value
from autoremat.ir.spec import substitute

KEEP = torch.ops.aten._assert_tensor_metadata.default
"""Does nothing, but what it is given counts as needed."""
_CHANGED = (
    "A value that the model's Python read from a tensor, such as whether a mask has padding, "
    "differs from when autoremat's step was captured in this CUDA graph."
)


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


def _expect_number(tensor: torch.Tensor, expected: str, number: float) -> None:
    if not compat.in_cuda_graph(tensor):
        return _expect(tensor.item(), expected)
    warnings.warn(
        "The model reads a tensor's value, which it cannot while a CUDA graph is being captured. "
        "The latest step's value is assumed, and a replay with another fails an assertion.",
        stacklevel=1,
    )
    return compat.assert_on_device(tensor == number, _CHANGED)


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
            copy = copies[node]
            if node.target is torch.ops.aten._local_scalar_dense.default:
                copy.target, copy.args = _expect_number, (*copy.args, repr(value), value)
                continue
            with graph.inserting_after(copy):
                graph.call_function(_expect, (copy, repr(value)))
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

    def is_heavy(self, targets: Iterable[fx.Node]) -> bool:
        """Whether an operator that they need takes more memory than any other makes."""
        sliced, inside, outside = self.needed(targets), 0, 0
        for node, computation in self._computations.items():
            made = sum(self._values[root].nbytes for root in computation.results)
            if node in sliced:
                inside = max(inside, made + computation.outcome.workspace)
            else:
                outside = max(outside, made)
        return inside > outside

    def needed(self, targets: Iterable[fx.Node]) -> set[fx.Node]:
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
        return needed

    def _cut(
        self, targets: Iterable[fx.Node]
    ) -> tuple[fx.Graph, list[fx.Node], dict[fx.Node, fx.Node]]:
        needed = self.needed(targets)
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
