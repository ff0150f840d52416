"""Records every ATen operator that runs, forward or backward, as a node of one FX graph."""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from autoremat import compat
from autoremat.compat import OpOverload, dtensors, live
from autoremat.devices import randomness
from autoremat.ir import collectives, operators
from autoremat.ir.graph import COEFFICIENT, Computation, Value, add_node
from autoremat.ir.spec import (
    Call,
    Operand,
    Outcome,
    Probe,
    Result,
    Spec,
    leaves,
    substitute,
    view_specs,
)
from autoremat.ir.symbols import Symbols, is_symbolic
from autoremat.passes.capture.arguments import Arguments, needs_values
from autoremat.passes.capture.distribution import Distribution
from autoremat.passes.capture.piece import Kind, plain_kind
from autoremat.passes.capture.proxy import Proxy
from autoremat.values.errors import CaptureError, Origin

aten = torch.ops.aten

_FIRST_MARKER, _MARKER_STEP = 0.7310585786, 1e-9


class NeedsValues(CaptureError):
    """A call's result, or its shape, depends on its operands' data."""


def current_tracer() -> Tracer | None:
    return next((mode for mode in compat.dispatch_modes() if isinstance(mode, Tracer)), None)


class Tracer(live.Unwrapped, live.Transparent):
    """The dispatch mode that builds a graph. Its tensors are proxies, which have no data."""

    supports_higher_order_operators = True
    """So that it gets to refuse them."""

    def __init__(self, probe: Probe, device: torch.device) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.symbols, self.distribution = Symbols(self.graph), Distribution(self)
        self.values: dict[fx.Node, Value] = {}
        self.computations: dict[fx.Node, Computation] = {}
        self.origins: dict[fx.Node, Origin] = {}
        self.origin = Origin()
        """Of the call that is being traced."""
        self.inputs: dict[fx.Node, Kind] = {}
        self.constants: dict[fx.Node, torch.Tensor] = {}
        """The inputs that torch has made itself, as from a list of indices."""
        self.coefficients: dict[float, fx.Node] = {}
        """The placeholder for each number that is an input, by the marker that stands for it."""
        self.backward_nodes: dict[fx.Node, None] | None = None
        """The nodes of the latest backward pass, in order."""
        self.firsts: dict[int | None, fx.Node] = {}
        """By an autograd node's sequence number, the first node to follow its creation."""
        self._probe, self._device = probe, device
        self._data: dict[fx.Node, torch.Tensor] = {}
        self._known: dict[Hashable, Any] = {}
        """What has been found out about each distinct call, which every layer then repeats."""

    def input(self, kind: Kind, real: torch.Tensor | None, spec: Spec | None = None) -> Any:
        """A new input of the graph. Operators are measured on `real` if it is given."""
        spec = spec or kind.spec
        with compat.real_tensors():
            proxy = self.placeholder(f"input_{len(self.inputs)}", spec)
            node, self.inputs[proxy.node] = proxy.node, kind
            inner = None if real is None else dtensors.local(real)
            if inner is not None and not (inner.is_meta or kind.is_parked):
                self._data[node] = inner.detach()
            if inner is not None and kind.is_weight:
                resident: Any = type(None) if kind.is_parked else weakref.ref(inner)
                self.values[node] = dataclasses.replace(self.values[node], resident=resident)
            if kind.place is not None:
                return self.distribution.wrapped_input(proxy, kind)
            if kind.grad_dtype is not None:
                proxy.grad_dtype = kind.grad_dtype
            proxy.requires_grad_(kind.requires_grad)
        if kind.is_leaf or not kind.requires_grad:
            return proxy
        # Autocast caches the casts of leaves, which changes how their gradients add up.
        with torch.enable_grad():
            return _WithHistory.apply(proxy)

    def placeholder(self, name: str, spec: Spec) -> Proxy:
        node = self.graph.placeholder(name)
        if is_symbolic(spec):
            self.symbols.specs[node], spec = spec, self.symbols.traced.of(spec)
        self.values[node] = Value(spec, node, spec.extent * spec.dtype.itemsize)
        if self.backward_nodes is not None:
            self.backward_nodes[node] = None
        return self._proxy(node)

    def coefficient(self) -> float:
        """A marker: a number that becomes an input of the graph wherever an operator gets it."""
        count = len(self.coefficients)
        marker = _FIRST_MARKER + count * _MARKER_STEP
        self.coefficients[marker] = self.graph.placeholder(f"{COEFFICIENT}_{count}")
        return marker

    def spec(self, proxy: Any) -> Spec:
        """With symbolic sizes, where they vary."""
        return self._spec(proxy.node)

    def forget_data(self) -> None:
        """Let go of the traced step's tensors. Later backward passes get stand-ins for them."""
        self._data.clear()
        self._known.clear()

    def record(self, op: Any, args: tuple[Any, ...], outcome: Outcome) -> Any:
        """Add a call that is not to be measured, such as one that talks to other ranks."""
        with compat.no_torch_function():
            return self._compute(op, args, {}, outcome)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not isinstance(func, OpOverload):
            raise CaptureError(f"calls {func}, which takes a function as an argument")
        for kind in types:
            if kind is not Proxy and dtensors.is_distributed_type(kind):
                return self.distribution.dispatch(func, args, kwargs or {})
        if dtensors.is_inferring_shapes():
            return func(*args, **(kwargs or {}))
        # A literal is made anew at each step, and the model may write to it.
        op = aten.clone.default if func is aten.lift_fresh.default else func
        with compat.no_torch_function():
            args, kwargs = substitute((tuple(args), kwargs or {}), torch.Tensor, self._own)
            return self._dispatch(op, args, kwargs)

    def _own(self, tensor: torch.Tensor) -> Proxy:
        if type(tensor) is Proxy and tensor.tracer is self:
            return tensor
        if tensor.requires_grad or type(tensor) is not torch.Tensor:
            raise CaptureError("calls a function that finds a tensor in its own state")
        spec = Spec.of(tensor)
        spec = spec._replace(device=self._device) if tensor.is_meta else spec
        proxy: Proxy = self.input(plain_kind(spec), tensor)
        self.constants[proxy.node] = tensor
        return proxy

    def _dispatch(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            with compat.real_tensors():
                return op(*args, **kwargs)
        if operators.is_collective(op):
            if collectives.is_wait(op):
                return self._proxy(args[0].node)
            self.distribution.placements.has_collectives = True
            return self._compute(*collectives.blocking(op, args), {})
        if op.is_view and not isinstance(args[0], Proxy):
            raise CaptureError(f"applies {operators.name(op)} to a Python number", "Use a tensor.")
        if op in (aten.detach.default, aten.alias.default):
            return self._proxy(args[0].node)
        if operators.is_view(op):
            return self._view(op, args, kwargs)
        if operators.has_tag(op, torch.Tag.inplace_view):
            return self._reshape_in_place(op, args, kwargs)
        if op is aten.is_same_size.default:
            return args[0].shape == args[1].shape
        if operators.name(op) in operators.METADATA_QUERIES:
            if any(proxy.node in self.symbols.specs for proxy in leaves((args, kwargs), Proxy)):
                raise CaptureError(f"calls {operators.name(op)}, whose answer depends on sizes")
            return self._probe(self._call(op, args, kwargs)).returns
        if operators.name(op) in operators.UNTRACEABLE:
            raise CaptureError(operators.UNTRACEABLE[operators.name(op)])
        if operators.differs_under_a_mode(op, args):
            raise CaptureError(
                f"needs the derivative of {operators.name(op)}, which PyTorch computes in another "
                "way when it is traced"
            )
        if needs_values(op, args, kwargs):
            raise NeedsValues(f"needs the values that {operators.name(op)} is given")
        return self._compute(op, args, kwargs)

    def _view(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        base, given = self.values[args[0].node], self._arguments(op, args, kwargs)
        if (known := self._known.get(given.key)) is None:
            specs = view_specs(op, base.spec, *self.symbols.traced.of((args[1:], kwargs)))
            call = self._symbolic_call(op, args, kwargs)
            known = self._known[given.key] = specs, call and self.symbols.infer(call, specs)
        specs, symbolic = known[0], leaves(known[1], Spec)
        node = self._node(op, given.args, given.kwargs)

        def wrap(spec: Spec, view: fx.Node) -> Proxy:
            self.values[view] = Value(spec, base.root, base.nbytes)
            return self._proxy(view, next(symbolic, None))

        if isinstance(specs, Spec):
            return wrap(specs, node)
        return [wrap(spec, self._item(node, index)) for index, spec in enumerate(specs)]

    def _arguments(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(op, args, kwargs, self.values, self.symbols, self.coefficients)

    def _symbolic_call(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        """None if the call depends on no symbol."""
        specs = self.symbols.specs
        proxies = leaves((args, kwargs), Proxy)
        if not (any(g.node in specs for g in proxies) or is_symbolic((args, kwargs))):
            return None
        if collectives.is_blocking(op):
            raise CaptureError("runs a collective")
        if op is aten._scaled_dot_product_efficient_attention_backward.default and args[10][3]:
            # ATen would pad it at every length, and its gradient then differs in layout.
            raise CaptureError("gives attention a mask that needs a gradient")
        return self._call(op, args, kwargs, symbolic=True)

    def _reshape_in_place(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Proxy:
        proxy, twin = args[0], operators.out_of_place(op)
        if twin is None or not twin.is_view:
            raise CaptureError(f"calls {operators.name(op)}", "Make a new tensor instead.")
        proxy.node = self._view(twin, args, kwargs).node
        spec = self._spec(proxy.node)
        compat.set_geometry(proxy, spec.shape, spec.stride, spec.offset)
        return proxy

    def _compute(
        self,
        op: OpOverload,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outcome: Outcome | None = None,
    ) -> Any:
        given = self._arguments(op, args, kwargs)
        if (known := self._known.get(given.key)) is None:
            known = self._learn(op, args, kwargs, outcome)
            if outcome is None:
                self._known[given.key] = known
        call, outcome, symbolic_call, symbolic = known
        node, proxies = self._node(op, given.args, given.kwargs), given.proxies
        if symbolic_call is not None:
            self.symbols.calls[node] = symbolic_call
        made: list[fx.Node] = []
        returned = self._results(outcome.returns, node, call, proxies, made, symbolic)
        results = tuple(dict.fromkeys(n for n in made if self.values[n].root is n and n >= node))
        changed = (g for g, operand in zip(proxies, call.operands, strict=True) if operand.written)
        writes = tuple(dict.fromkeys(self.values[proxy.node].root for proxy in changed))
        generator = randomness.generator_of(call) if outcome.random else None
        self.computations[node] = Computation(
            call.signature, outcome, results, writes, generator, call.grad_mode
        )
        for root in writes:
            self._data.pop(root, None)
        return returned

    def _learn(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], outcome: Outcome | None
    ) -> tuple[Call, Outcome, Call | None, Any]:
        """The call and its outcome. Then the call and its results with symbols, if it has any."""
        call = self._call(op, args, kwargs)
        outcome = outcome or (Outcome(None) if operators.only_checks(op) else self._probe(call))
        symbolic = self._symbolic_call(op, args, kwargs)
        if symbolic is None or outcome.returns is None:
            return call, outcome, symbolic, None
        return call, outcome, symbolic, self.symbols.infer(symbolic, outcome.returns)

    def _results(
        self,
        returns: Any,
        node: fx.Node,
        call: Call,
        proxies: list[Proxy],
        made: list[fx.Node],
        symbolic: Any,
    ) -> Any:
        if not any(leaves(returns, Result)):
            return returns if symbolic is None else symbolic
        if isinstance(returns, list | tuple):
            items = []
            for index, item in enumerate(returns):
                part = self._item(node, index) if any(leaves(item, Result)) else node
                varying = None if symbolic is None else symbolic[index]
                items.append(self._results(item, part, call, proxies, made, varying))
            return type(returns)(items)
        spec = returns.spec
        if returns.operand is not None:
            proxy = proxies[returns.operand]
            operand = call.operands[returns.operand]
            if not operand.written or spec.shape != operand.spec.shape:
                raise CaptureError(
                    f"calls {call.op}, which resizes or returns its own input", "Use its result."
                )
            made.append(proxy.node)
            return proxy
        if returns.sibling is None:
            self.values[node] = Value(spec, node, returns.nbytes)
        else:
            root = made[returns.sibling]
            node = self._node(aten.as_strided.default, (root, spec.shape, spec.stride, spec.offset))
            self.values[node] = Value(spec, root, returns.nbytes)
        made.append(node)
        return self._proxy(node, symbolic)

    def _call(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], symbolic: bool = False
    ) -> Call:
        written = {id(proxy) for proxy in leaves(operators.written(op, args, kwargs), Proxy)}
        roots: dict[fx.Node, int] = {}

        def operand(proxy: Proxy) -> Operand:
            value = self.values[proxy.node]
            storage, is_written = roots.setdefault(value.root, len(roots)), id(proxy) in written
            resident, data = self.values[value.root].resident, self._data.get(value.root)
            if symbolic:
                return Operand(self._spec(proxy.node), storage, is_written, None, resident)
            is_there = data is not None and not is_written and data.dtype == value.spec.dtype
            give = functools.partial(_view_of, data, value.spec) if is_there else None
            return Operand(value.spec, storage, is_written, give, resident)

        arguments = substitute((args, kwargs), Proxy, operand)
        args, kwargs = arguments if symbolic else self.symbols.traced.of(arguments)
        return Call(op, args, kwargs, operators.needs_grad_mode(op) and torch.is_grad_enabled())

    def _node(
        self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> fx.Node:
        node = add_node(self.graph, "call_function", op, args, kwargs, operators.name(op))
        if self.backward_nodes is None:
            self.origins[node] = self.origin
            self.firsts.setdefault(compat.last_sequence_number(), node)
        else:
            self.backward_nodes[node] = None
            first = self.firsts.get(compat.running_sequence_number())
            self.origins[node] = Origin() if first is None else self.origins[first]
        return node

    def _item(self, node: fx.Node, index: int) -> fx.Node:
        item = self.graph.call_function(operator.getitem, (node, index))
        self.origins[item] = self.origins[node]
        if self.backward_nodes is not None:
            self.backward_nodes[item] = None
        return item

    def _spec(self, node: fx.Node) -> Spec:
        return self.symbols.specs.get(node) or self.values[node].spec

    def _proxy(self, node: fx.Node, symbolic: Spec | None = None) -> Proxy:
        if symbolic is not None:
            self.symbols.specs[node] = symbolic
        return Proxy.make(self._spec(node), node, self)


class _WithHistory(torch.autograd.Function):
    """The same tensor as no leaf, and as no view of one, so that calls may write to it."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0]


def _view_of(data: Any, spec: Spec) -> torch.Tensor:
    return spec._replace(offset=spec.offset + data.storage_offset()).view_of(data)
