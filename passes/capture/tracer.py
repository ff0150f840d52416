"""Records every ATen operator that runs, forward or backward, as a node of one FX graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from autoremat import compat
from autoremat.compat import OpOverload, dtensors, live
from autoremat.devices import randomness
from autoremat.ir import collectives, operators
from autoremat.ir.graph import Computation, Value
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
from autoremat.ir.symbols import Varying, is_symbolic
from autoremat.passes.capture import guards
from autoremat.passes.capture.audit import Probed
from autoremat.passes.capture.distribution import Distribution
from autoremat.passes.capture.ghost import Ghost
from autoremat.passes.capture.python.observer import Observer
from autoremat.passes.capture.recorder import Recorder
from autoremat.values.errors import CaptureError

aten = torch.ops.aten

_NO_DATA = torch.empty(0, device="meta")
_DATA_DEPENDENT_FIX = "Keep the value in a tensor, for instance with torch.where."


class Tracer(Recorder, live.Unwrapped, live.Transparent):
    supports_higher_order_operators = True
    """So that it gets to refuse them."""

    def __init__(
        self, probe: Probe, observer: Observer, device: torch.device, varying: Varying
    ) -> None:
        super().__init__(observer, varying)
        self.computations: dict[fx.Node, Computation] = {}
        self.inputs: dict[fx.Node, torch.Tensor] = {}
        """The real tensor behind each placeholder."""
        self.expected: dict[fx.Node, Any] = {}
        """The guards: what Python has read, by the node that reads it."""
        self.probed: list[Probed] = []
        self.lifted: dict[int, Ghost] = {}
        self.ghosts: list[weakref.ref[Ghost]] = []
        self.slicer = guards.Slicer(self.values, self.computations)
        self.distribution = Distribution(self)
        self._probe, self._device = probe, device
        self._unknown: set[fx.Node] = set()
        """Roots whose data depends on a weight or a random draw."""
        self._views: dict[object, Spec | list[Spec]] = {}
        self._constants: dict[fx.Node, bool] = {}

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self.observer.paused()

    def refuse(self, reason: str, fix: str) -> NoReturn:
        self.observer.refuse(reason, fix)

    def lift(self, tensor: torch.Tensor) -> Ghost:
        """The ghost that stands for `tensor`, which becomes an input of the graph if it is real."""
        inner = dtensors.local(tensor) if dtensors.is_distributed(tensor) else tensor
        if isinstance(inner, Ghost) and inner.tracer is self:
            return tensor  # type: ignore[return-value]
        if id(tensor) not in self.lifted:
            with self.paused(), compat.real_tensors():
                ghost, is_leaf = self._new_input(tensor), tensor.is_leaf
            if dtensors.is_distributed(tensor):
                ghost = self.distribution.wrapped_input(ghost, tensor)
            elif not is_leaf:
                # Autocast caches the casts of leaves, which changes how their gradients add up.
                with torch.enable_grad():
                    ghost = aten.alias.default(ghost)
            self.lifted[id(tensor)] = ghost
        return self.lifted[id(tensor)]

    def placeholder(self, name: str, spec: Spec) -> Ghost:
        node = self.graph.placeholder(name)
        if is_symbolic(spec):
            self.symbols.specs[node], spec = spec, self.symbols.traced.of(spec)
        self.values[node] = Value(spec, node, spec.extent * spec.dtype.itemsize)
        self._unknown.add(node)
        if self._in_backward:
            self.backward_nodes[node] = None
        return self._ghost(node)

    def forget_data(self) -> None:
        """Let go of the traced call's tensors. Later backward passes get stand-ins for them."""
        self._unknown.update(self.values)
        self.lifted.clear()
        self.inputs = dict.fromkeys(self.inputs, _NO_DATA)

    def read(self, ghost: Ghost) -> Any:
        """`ghost.tolist()`, under a guard."""
        return self._recorded(self._guard, guards.as_list, (ghost,), {})

    def keep_heavy_guards(self) -> None:
        """Guards run before the step, so they must fit in its budget. Where they take more than
        any other operator, the graph computes what they read too, and so the plan counts that."""
        for guard in self.expected if self.slicer.is_heavy(self.expected) else ():
            for source in (node for node in guard.all_input_nodes if node in self.values):
                self.record(guards.KEEP, (self._ghost(source),), Outcome(None))

    def record(self, op: OpOverload, args: tuple[Any, ...], outcome: Outcome) -> Any:
        """Add a call that is not to be measured, as it talks to other ranks."""
        return self._recorded(self._compute, op, args, {}, None, outcome)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not isinstance(func, OpOverload):
            self.refuse(f"calls {func}, which takes a function as an argument", "")
        for kind in types:
            if kind is not Ghost and dtensors.is_distributed_type(kind):
                return self.distribution.dispatch(func, args, kwargs or {})
        if dtensors.is_inferring_shapes():
            return func(*args, **(kwargs or {}))
        return self._recorded(self._lifted_call, func, args, kwargs or {})

    def _recorded(self, work: Callable[..., Any], *args: Any) -> Any:
        with self.observer.paused(), compat.no_torch_function():
            try:
                return work(*args)
            except CaptureError as error:
                self.refuse(error.reason, error.fix)

    def _lifted_call(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            # A literal is made anew at each step, and the model may write to it.
            op = aten.clone.default
        kwargs = kwargs and substitute(kwargs, torch.Tensor, self._lift_below)
        return self._dispatch(op, substitute(tuple(args), torch.Tensor, self._lift_below), kwargs)

    def _lift_below(self, tensor: torch.Tensor) -> Ghost:
        if type(tensor) is Ghost and tensor.tracer is self:
            return tensor
        if not isinstance(tensor, Ghost) and tensor.requires_grad and torch.is_grad_enabled():
            raise CaptureError(
                "passes a parameter to an operator from outside Python",
                "Use plain modules in place of TorchScript and C++ extensions.",
            )
        return self.lift(tensor)

    def _new_input(self, tensor: torch.Tensor) -> Ghost:
        inner = dtensors.local(tensor)
        if not compat.is_plain(inner):
            self.refuse(f"uses a tensor of class {type(inner).__name__}", "Use plain tensors.")
        spec = Spec.of(inner)
        if spec.device.type == "meta":
            spec = spec._replace(device=self._device)
        ghost = self.placeholder(f"input_{len(self.inputs)}", self.symbols.input_spec(tensor, spec))
        self.inputs[ghost.node] = tensor
        if isinstance(tensor, torch.nn.Parameter):
            value = dataclasses.replace(self.values[ghost.node], resident=weakref.ref(inner))
            self.values[ghost.node] = value
        is_weight = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        if not (is_weight or tensor.is_meta or inner is not tensor):
            self._unknown.remove(ghost.node)
        compat.copy_grad_dtype(tensor, ghost)
        return ghost.requires_grad_(tensor.requires_grad)  # type: ignore[return-value]

    def _dispatch(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            with compat.real_tensors():
                return op(*args, **kwargs)
        if operators.is_collective(op):
            if collectives.is_wait(op):
                return self._ghost(args[0].node)
            self.distribution.placements.has_collectives = True
            return self._compute(*collectives.blocking(op, args), {})
        if op.is_view and not isinstance(args[0], Ghost):
            raise CaptureError(f"applies {operators.name(op)} to a Python number", "Use a tensor.")
        if op in (aten.detach.default, aten.alias.default):
            return self._ghost(args[0].node)
        if operators.is_view(op):
            return self._view(op, args, kwargs)
        if operators.has_tag(op, torch.Tag.inplace_view):
            return self._reshape_in_place(op, args, kwargs)
        if op is aten.is_same_size.default:
            return args[0].shape == args[1].shape
        if operators.name(op) in operators.METADATA_QUERIES:
            if any(ghost.node in self.symbols.specs for ghost in leaves((args, kwargs), Ghost)):
                raise CaptureError(f"calls {operators.name(op)}, whose answer depends on sizes")
            self.probed.append(Probed(op, self._probe(self._call(op, args, kwargs)), None))
            return self.probed[-1].outcome.returns
        if operators.name(op) in operators.UNTRACEABLE:
            raise CaptureError(operators.UNTRACEABLE[operators.name(op)])
        if operators.differs_under_a_mode(op, args):
            raise CaptureError(
                f"needs the derivative of {operators.name(op)}, which PyTorch computes in another "
                "way when it is traced"
            )
        if operators.has_tag(op, torch.Tag.data_dependent_output):
            return self._guard(op, args, kwargs)
        if op is aten.masked_select.default and args[0].shape == args[1].shape and args[0].dim():
            op, args = aten.index.Tensor, (args[0], [args[1]])
        if operators.name(op) in ("index", "index_put", "index_put_", "_index_put_impl_"):
            return self._compute(op, self._without_masks(op, args), kwargs)
        if operators.has_tag(op, torch.Tag.dynamic_output_shape) and not kwargs.get("output_size"):
            shapes = self._guard(guards.shapes_of, (op, *args), kwargs)
            return self._compute(op, args, kwargs, shapes)
        return self._compute(op, args, kwargs)

    def _without_masks(self, op: OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Turn boolean indices into positions, as ATen does, so that their number is guarded."""
        indices = [index for index in args[1] if index is not None]
        fills = op is not aten.index.Tensor and args[2].numel() == 1 and not any(args[3:4])
        if fills and len(indices) == 1:
            return args
        expanded = []
        for index in args[1]:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                expanded.append(index)
                continue
            if index.shape != args[0].shape[len(expanded) : len(expanded) + index.dim()]:
                raise IndexError(
                    f"a mask of {index.shape} cannot index a tensor of {args[0].shape}"
                )
            positions = self._dispatch(aten.nonzero.default, (index,), {})
            expanded += self._view(aten.unbind.int, (positions, 1), {})
        return (args[0], expanded, *args[2:])

    def _guard(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ghosts = list(leaves((args, kwargs), Ghost))
        if op in (guards.as_list, aten._local_scalar_dense.default):
            node = ghosts[0].node
            if node in self._constants and node not in self.slicer.writers:
                return self._constants[node]
        if self._in_backward or not all(self._is_known(ghost) for ghost in ghosts):
            what = "makes a tensor whose shape" if op is guards.shapes_of else "reads a value that"
            raise CaptureError(f"{what} depends on weights or random draws", _DATA_DEPENDENT_FIX)
        node = self._node(op, args, kwargs)
        self.expected[node] = self._evaluate(node)
        return substitute(self.expected[node], object, lambda value: value)

    def _evaluate(self, node: fx.Node) -> Any:
        inputs = {source.name: dtensors.local(tensor) for source, tensor in self.inputs.items()}
        return self.slicer.evaluate(node, inputs | self.symbols.arguments(self.symbols.traced))

    def _is_known(self, ghost: Ghost) -> bool:
        return self.values[ghost.node].root not in self._unknown

    def _view(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        base = self.values[args[0].node]
        placed = len(args) > 3 and args[3] is not None
        if op is aten.as_strided.default and placed and base.root in self.inputs:
            raise CaptureError(
                "addresses an input's storage by offset", "Slice the tensor instead."
            )
        rest, options = self.symbols.traced.of((args[1:], kwargs))
        key = op, base.spec, f"{rest}{options}"
        if key not in self._views:
            self._views[key] = view_specs(op, base.spec, rest, options)
        specs = self._views[key]
        node = self._node(op, args, kwargs)
        symbolic = leaves(self._infer(op, args, kwargs, specs), Spec)

        def wrap(spec: Spec, view: fx.Node) -> Ghost:
            self.values[view] = Value(spec, base.root, base.nbytes)
            return self._ghost(view, next(symbolic, None))

        if isinstance(specs, Spec):
            return wrap(specs, node)
        return [wrap(spec, self._item(node, index)) for index, spec in enumerate(specs)]

    def _infer(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], real: Any
    ) -> Any:
        """`real` with symbolic sizes; None if the call depends on no symbol."""
        specs = self.symbols.specs
        ghosts = leaves((args, kwargs), Ghost)
        if not specs or not (any(g.node in specs for g in ghosts) or is_symbolic((args, kwargs))):
            return None
        if collectives.is_blocking(op):
            raise CaptureError("runs a collective")
        if op is aten._scaled_dot_product_efficient_attention_backward.default and args[10][3]:
            # ATen would pad it at every length, and its gradient then differs in layout.
            raise CaptureError("gives attention a mask that needs a gradient")
        call = self._call(op, args, kwargs, symbolic=True)
        if not operators.is_view(op):
            self.symbols.calls[next(iter(reversed(self.graph.nodes)))] = call
        return None if real is None else self.symbols.infer(call, real)

    def _reshape_in_place(
        self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Ghost:
        ghost, twin = args[0], operators.out_of_place(op)
        if (
            twin is None
            or not twin.is_view
            or any(ghost is lifted for lifted in self.lifted.values())
        ):
            raise CaptureError(f"calls {operators.name(op)}", "Make a new tensor instead.")
        ghost.node = self._view(twin, args, kwargs).node
        spec = self._spec(ghost.node)
        compat.set_geometry(ghost, spec.shape, spec.stride, spec.offset)
        return ghost

    def _compute(
        self,
        op: OpOverload,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        shapes: Any = None,
        outcome: Outcome | None = None,
    ) -> Any:
        ghosts: list[Ghost] = list(leaves((args, kwargs), Ghost))
        call = self._call(op, args, kwargs, shapes)
        is_probed = outcome is None and not operators.only_checks(op)
        outcome = self._probe(call) if is_probed else outcome or Outcome(None)
        node = self._node(op, args, kwargs)
        symbolic = self._infer(op, args, kwargs, outcome.returns) if shapes is None else None
        if is_probed:
            self.probed.append(Probed(op, outcome, symbolic))
        made: list[fx.Node] = []
        returned = self._results(outcome.returns, node, call, ghosts, made, symbolic)
        results = tuple(dict.fromkeys(n for n in made if self.values[n].root is n and n >= node))
        changed = (g for g, operand in zip(ghosts, call.operands, strict=True) if operand.written)
        writes = tuple(dict.fromkeys(self.values[ghost.node].root for ghost in changed))
        generator = randomness.generator_of(call) if outcome.random else None
        self.computations[node] = Computation(
            call.signature, outcome, results, writes, generator, call.grad_mode
        )
        for root in writes:
            self.slicer.writers.setdefault(root, []).append(node)
        if (
            outcome.random
            or operators.is_shared(op)
            or not all(self._is_known(ghost) for ghost in ghosts)
        ):
            self._unknown.update(results, writes)
        self._note_certain_comparison(node)
        return returned

    def _results(
        self,
        returns: Any,
        node: fx.Node,
        call: Call,
        ghosts: list[Ghost],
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
                items.append(self._results(item, part, call, ghosts, made, varying))
            return type(returns)(items)
        spec = returns.spec
        if returns.operand is not None:
            ghost = ghosts[returns.operand]
            operand = call.operands[returns.operand]
            if not operand.written or spec.shape != operand.spec.shape:
                raise CaptureError(
                    f"calls {call.op}, which resizes or returns its own input", "Use its result."
                )
            made.append(ghost.node)
            return ghost
        if returns.sibling is None:
            self.values[node] = Value(spec, node, returns.nbytes)
        else:
            root = made[returns.sibling]
            node = self._node(aten.as_strided.default, (root, spec.shape, spec.stride, spec.offset))
            self.values[node] = Value(spec, root, returns.nbytes)
        made.append(node)
        return self._ghost(node, symbolic)

    def _note_certain_comparison(self, node: fx.Node) -> None:
        """Layer drop tests `torch.rand([]) < p` even when p is 0, and that is always false."""
        outcomes = {aten.lt.Scalar: False, aten.ge.Scalar: True}
        if node.target in outcomes and node.args[1] == 0 and not self.values[node].spec.shape:
            draw = node.all_input_nodes[0]
            if draw.target is aten.rand.default and draw not in self.slicer.writers:
                self._constants[node] = outcomes[node.target]

    def _call(
        self,
        op: OpOverload,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        shapes: Any = None,
        symbolic: bool = False,
    ) -> Call:
        written = {id(ghost) for ghost in leaves(operators.written(op, args, kwargs), Ghost)}
        roots: dict[fx.Node, int] = {}

        def operand(ghost: Ghost) -> Operand:
            value = self.values[ghost.node]
            storage, is_written = roots.setdefault(value.root, len(roots)), id(ghost) in written
            resident = self.values[value.root].resident
            if symbolic:
                return Operand(self._spec(ghost.node), storage, is_written, None, resident)
            is_input = self.inputs.get(value.root, _NO_DATA) is not _NO_DATA
            free = is_input and value.root not in self.slicer.writers
            matters = shapes is not None or not ghost.is_floating_point()
            real = not is_written and (free or (matters and self._is_known(ghost)))
            give = functools.partial(self._evaluate, ghost.node) if real else None
            return Operand(value.spec, storage, is_written, give, resident)

        arguments = substitute((args, kwargs), Ghost, operand)
        args, kwargs = arguments if symbolic else self.symbols.traced.of(arguments)
        return Call(
            op, args, kwargs, operators.needs_grad_mode(op) and torch.is_grad_enabled(), shapes
        )

    def _ghost(self, node: fx.Node, symbolic: Spec | None = None) -> Ghost:
        if symbolic is not None:
            self.symbols.specs[node] = symbolic
        ghost = Ghost.make(self._spec(node), node, self)
        self.ghosts.append(weakref.ref(ghost))
        return ghost
