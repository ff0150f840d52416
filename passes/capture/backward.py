"""Traces a backward pass through the autograd graph that a traced forward pass left."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoremat import compat
from autoremat.compat import process_groups
from autoremat.ir import operators
from autoremat.ir.graph import Derivative
from autoremat.ir.seeds import Seeds, autocast_as
from autoremat.ir.spec import Layout, Spec
from autoremat.passes.capture.proxy import Proxy
from autoremat.passes.capture.tracer import Tracer


@dataclass(frozen=True)
class _Use:
    """One edge of the autograd graph that leads to an input."""

    node: Any
    index: int


class Backward:
    """Differentiates with respect to slots: an input, or one use of an input.

    Floating-point sums depend on their order. Where an input is also used outside the graph, each
    use inside hands over its own gradient, and autograd adds them up as it would have.
    """

    def __init__(self, tracer: Tracer, inputs: Sequence[Proxy], outputs: Sequence[Proxy]) -> None:
        self._tracer, self._outputs = tracer, outputs
        positions = {node: position for position, node in enumerate(tracer.inputs)}
        self._inputs = [proxy for proxy in inputs if proxy.requires_grad]
        uses = _uses(outputs, [proxy for proxy in self._inputs if not proxy.is_leaf])
        self._slots: list[tuple[Proxy, _Use | None]] = [
            (proxy, use) for proxy in self._inputs for use in uses.get(id(proxy), [None])
        ]
        self.slot_inputs = tuple(positions[proxy.node] for proxy, _ in self._slots)
        self.split = frozenset(n for n, (_, use) in enumerate(self._slots) if use is not None)
        self.derivatives: dict[fx.Node, Derivative] = {}
        """Of the latest trace."""
        self.arrivals: list[int] = []
        """With other ranks, the slots of the weights in the order that autograd has served them."""

    def trace(self, seeds: Seeds) -> tuple[dict[int, fx.Node], dict[int, fx.Node]]:
        """The placeholder for each output's gradient, and the gradient for each slot."""
        self.arrivals = []
        tangents = {
            index: self._tangent(index, layout)
            for index, layout in enumerate(seeds.layouts)
            if layout is not None
        }
        with torch.autograd.set_multithreading_enabled(False), autocast_as(seeds.autocast):
            found = self._differentiate(tangents) if tangents and self._inputs else {}
        roots = {self._tracer.values[proxy.node].root for proxy in tangents.values()}
        gradients = {}
        for slot, gradient in sorted(found.items()):
            local = self._tracer.distribution.local_gradient(self.slot_inputs[slot], gradient)
            node = gradients[slot] = self._owned(slot, local, roots).node
            roots.add(self._tracer.values[node].root)
        return {index: proxy.node for index, proxy in tangents.items()}, gradients

    def _tangent(self, index: int, layout: Layout) -> Proxy:
        output = self._outputs[index]
        shape = tuple(output.shape)
        spec = Spec(shape, layout.strides_for(shape), output.dtype, output.device)
        return self._tracer.placeholder(f"tangent_{index}", spec)

    def _differentiate(self, tangents: Mapping[int, Proxy]) -> dict[int, torch.Tensor]:
        found: dict[int, torch.Tensor] = {}

        def take(slot: int, index: int, gradients: Sequence[torch.Tensor], _: Any) -> None:
            found[slot] = gradients[index]

        def arrive(slot: int, _: object) -> None:
            self.arrivals.append(slot)

        with contextlib.ExitStack() as hooks:
            self._record_derivatives(hooks)
            for slot, (proxy, use) in enumerate(self._slots):
                if use is not None:
                    handle = use.node.register_hook(functools.partial(take, slot, use.index))
                    hooks.callback(handle.remove)
                elif type(proxy) is Proxy and proxy.is_leaf and process_groups.is_started():
                    hooks.callback(proxy.register_hook(functools.partial(arrive, slot)).remove)
            outputs, seeds = [self._outputs[index] for index in tangents], [*tangents.values()]
            sums = torch.autograd.grad(
                outputs, self._inputs, seeds, retain_graph=True, allow_unused=True
            )
        totals = dict(zip(map(id, self._inputs), sums, strict=True))
        found |= {n: totals[id(g)] for n, (g, use) in enumerate(self._slots) if use is None}
        return {slot: gradient for slot, gradient in found.items() if gradient is not None}

    def _record_derivatives(self, hooks: contextlib.ExitStack) -> None:
        derivatives = self.derivatives = {}

        def record(node: fx.Node, given: Sequence[Any], received: Sequence[Any]) -> None:
            first, *rest = [g.node if type(g) is Proxy else None for g in (received[0], *given)]
            derivatives[node] = Derivative(first, tuple(rest))

        for function in functions(self._outputs):
            node = self._tracer.firsts.get(compat.sequence_number(function))
            if node is not None and _differentiates(function, node):
                handle = function.register_hook(functools.partial(record, node))
                hooks.callback(handle.remove)
                # The user's own hook may change what the function gives.
                if len(handle.hooks_dict_ref()) > 1:
                    handle.remove()

    def _owned(self, slot: int, gradient: Proxy, taken: set[fx.Node]) -> Proxy:
        """Autograd keeps a leaf's gradient only if it is unshared and laid out like the leaf, and
        otherwise copies it. That copy is made here, where the planner can see it."""
        tracer = self._tracer
        proxy, _ = self._slots[slot]
        value, wanted = tracer.values[gradient.node], tracer.values[proxy.node].spec.packed()
        is_fit = value.nbytes == wanted.nbytes and wanted.same_layout(value.spec)
        is_new = value.root in (tracer.backward_nodes or ()) and value.root not in tracer.inputs
        if is_new and (not proxy.is_leaf or (is_fit and value.root not in taken)):
            return gradient
        strides = Layout.of(wanted).strides_for(tuple(gradient.shape))
        return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)  # type: ignore[return-value]


def functions(outputs: Sequence[torch.Tensor]) -> set[Any]:
    """Every node of the autograd graph."""
    with compat.no_torch_function():
        todo: list[Any] = [proxy.grad_fn for proxy in outputs if proxy.grad_fn is not None]
    seen = set(todo)
    while todo:
        following = {node for node, _ in todo.pop().next_functions if node} - seen
        seen |= following
        todo += following
    return seen


def _differentiates(function: Any, node: fx.Node) -> bool:
    """Whether `function` is PyTorch's derivative of the operator, as `MmBackward0` is of `mm`."""
    if isinstance(function, torch.autograd.function.FunctionCtx) or isinstance(node.target, str):
        return False
    name = operators.name(node.target).replace("_", "").removesuffix("forward")
    return bool(function.name().lower().partition("backward")[0] == name)


def _uses(outputs: Sequence[Proxy], inputs: Sequence[Proxy]) -> dict[int, list[_Use | None]]:
    """For each input's id, the edges that lead to it, in the order that a backward takes them."""
    with compat.no_torch_function():
        uses: dict[int, list[_Use | None]] = {id(proxy): [] for proxy in inputs}
        made_by = {proxy.grad_fn: id(proxy) for proxy in inputs if not proxy.is_leaf}
    seen = functions(outputs) if inputs else set()
    for node in sorted(seen - made_by.keys(), key=compat.sequence_number, reverse=True):
        for index, (target, _) in enumerate(node.next_functions):
            key = made_by.get(target, id(getattr(target, "variable", None)))
            if key in uses:
                uses[key].append(_Use(node, index))
    return uses
