"""Spells views and operator calls so that they cost the host little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from autoremat.ir.graph import JointGraph, add_node
from autoremat.ir.spec import Spec
from autoremat.kernels import ops

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_METHODS = frozenset(
    {
        *(aten.view.default, aten.permute.default, aten.t.default, aten.transpose.int),
        *(aten.unsqueeze.default, aten.expand.default, aten.clone.default),
        *(aten.mm.default, aten.bmm.default, aten.addmm.default),
        *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor),
        *(aten.add_.Tensor, aten.sub_.Tensor, aten.mul_.Tensor, aten.div_.Tensor),
        *(aten.neg.default, aten.neg_.default, aten.rsqrt.default, aten.rsqrt_.default),
        *(aten.pow.Tensor_Scalar, aten.pow_.Scalar, aten.mean.dim, aten.sum.dim_IntList),
    }
)
"""Common operators whose tensor method takes the same arguments and picks the same overload."""
_SPREAD = (aten.view.default, aten.permute.default, aten.expand.default)
"""Their methods read sizes faster as separate arguments than as a list."""
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    aten.add.out: torch.add,
    aten.mul.out: torch.mul,
    aten.cat.default: torch.cat,
    **{op: ops.DIRECT[op] for op in (ops.gated, ops.gated_backward, ops.rotary)},
    **{op: ops.DIRECT[op] for op in (ops.rms_norm, ops.rms_norm_backward)},
    **{op: ops.DIRECT[op] for op in (ops.layer_norm, ops.layer_norm_backward)},
}


def call(
    graph: fx.Graph, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str | None = None
) -> fx.Node:
    """`args` must start with a tensor or a list of them. Python's bindings parse arguments in a
    third of the time that `torch.ops` takes."""
    if op in _SPREAD and len(args) == 2 and args[1]:
        args = args[0], *args[1]
    if op in _METHODS:
        return add_node(graph, "call_method", op.__name__.partition(".")[0], args, kwargs, name)
    return add_node(graph, "call_function", _FUNCTIONS.get(op, op), args, kwargs, name)


def result_of(graph: fx.Graph, made: fx.Node, node: fx.Node, root: fx.Node) -> fx.Node:
    """The part of what `made` returns that `root` is of the traced `node`."""
    if root is node:
        return made
    parent = result_of(graph, made, node, root.all_input_nodes[0])
    return graph.call_function(root.target, (parent, root.args[1]))  # type: ignore[arg-type]


class _View(NamedTuple):
    """One view in a chain."""

    node: fx.Node
    source: fx.Node
    """The traced tensor that it is taken of."""
    order: tuple[int, ...] | None = None
    """Given if it only permutes dimensions."""


class Views:
    """Takes views of a storage anew wherever they are needed, since they hold no memory.

    Runs of reshapes, and of transposes, are merged. `as_strided` would merge any chain, but would
    read the wrong elements if a kernel ever returned another layout than it did when traced.
    """

    def __init__(
        self,
        joint: JointGraph,
        graph: fx.Graph,
        size: Callable[[fx.Node], Any],
        may_copy: bool = False,
    ) -> None:
        """`size` gives the argument to pass for a size's placeholder. `may_copy` is for a graph
        whose inner layouts are the compiler's to choose."""
        self._reshape = aten.reshape.default if may_copy else aten.view.default
        self._joint, self._graph, self._size = joint, graph, size
        self._taken: dict[object, fx.Node] = {}

    def of(self, root: fx.Node, node: fx.Node) -> fx.Node:
        """The traced `node`, given that `root` now holds its storage."""
        for step in self._steps(node):
            op, (_, *rest), kwargs = step.node.target, step.node.args, step.node.kwargs
            if step.order == (1, 0):
                op, rest = aten.t.default, []
            elif step.order is not None:
                op, rest = aten.permute.default, [step.order]
            elif op in _RESHAPES:
                op = self._reshape
            key = root, op, repr((rest, kwargs))
            if key not in self._taken:
                rest, kwargs = fx.map_arg((rest, kwargs), self._size)
                self._taken[key] = call(self._graph, op, (root, *rest), kwargs)
            root = self._taken[key]
        return root

    def _steps(self, node: fx.Node) -> list[_View]:
        values = self._joint.values
        if node in values and values[node].root is node:
            return []
        source = node.args[0]
        assert isinstance(source, fx.Node)
        steps = self._steps(source)
        last = steps[-1] if steps else None
        if node.target in _RESHAPES:
            spec = values[node].spec
            is_run = last is not None and last.node.target in _RESHAPES
            if is_run and _is_settled(values[steps[-1].source].spec, spec):
                source = steps.pop().source
            if values[source].spec == spec and not self._joint.sizes_vary:
                return steps
        elif (order := _order(node, values[node].spec) if node in values else None) is not None:
            if last is not None and last.order is not None:
                order, source = tuple(last.order[dim] for dim in order), steps.pop().source
            return steps if [*order] == sorted(order) else [*steps, _View(node, source, order)]
        return [*steps, _View(node, source)]


def _order(node: fx.Node, spec: Spec) -> tuple[int, ...] | None:
    """Where each dimension comes from, if the view only permutes them."""
    order, dims = [*range(len(spec.shape))], node.args[1:]
    if node.target is aten.t.default:
        return tuple(reversed(order))
    if node.target is aten.permute.default and dims:
        return tuple(order[dim] for dim in dims[0])  # type: ignore[union-attr, index]
    if node.target is aten.transpose.int and len(dims) == 2 and order:
        first, second = (order[dim] for dim in dims)  # type: ignore[index]
        order[first], order[second] = second, first
        return tuple(order)
    return None


def _is_settled(source: Spec, result: Spec) -> bool:
    """Whether one reshape gives the strides that two gave. Those of a dimension of size one depend
    on the way there, and kernels are picked by them."""
    is_plain = all(spec.contiguous().stride == spec.stride for spec in (source, result))
    return is_plain or min(result.shape, default=2) > 1
