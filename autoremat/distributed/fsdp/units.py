"""Fully sharded modules inside a graph.

FSDP's hooks cannot be traced through, so a stream puts an operator in the place of each. When the
plan runs, that operator calls the hook. So FSDP gathers, prefetches and reduces just as it would
have, and the whole model is still one graph, traced by each rank alone.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from autoremat import compat, devices
from autoremat.compat import OpOverload, dtensors, fsdp, process_groups, trees
from autoremat.compat.fsdp import BufferSizes, Weight
from autoremat.ir import collectives, operators
from autoremat.ir.spec import Outcome, Result, Spec
from autoremat.passes.capture.tracer import current_tracer
from autoremat.stream.stream import Stream, current
from autoremat.values.errors import CaptureError

_OWN_GRADIENT = frozenset(
    {"addmm", "bmm", "convolution", "embedding", "mm", "mul", "native_layer_norm"}
)
"""Operators that give a weight a gradient which is no other tensor's too."""

_library = torch.library.Library("autoremat_fsdp", "DEF")
_units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Unit:
    """The modules of one `fully_shard` call. Only a subclass can run: this one is for estimates."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        weights: Iterable[Weight],
        device: torch.device,
        sizes: BufferSizes = BufferSizes(),  # noqa: B008
    ) -> None:
        self.modules, self.weights, self.device = tuple(modules), tuple(weights), device
        self._sizes = sizes
        self.number = next(_numbers)
        self.gradient_places: list[Sequence[dtensors.Placed | None]] = []
        _units[self.number] = self

    def buffer_sizes(self) -> BufferSizes:
        return self._sizes

    def cast_inputs(self, inputs: Any, is_first: bool) -> Any:
        return inputs

    def cast_output(self, output: Any) -> Any:
        return output

    def run(self, event: str, *args: Any) -> Any:
        raise NotImplementedError("These modules are sharded only for an estimate, and cannot run.")


class _RealUnit(fsdp.State, Unit):
    """A unit whose events call FSDP's own hooks."""

    def __init__(self, sharding: Sharding, state: Any, inner: set[nn.Module]) -> None:
        fsdp.State.__init__(self, state, inner)
        Unit.__init__(self, self.modules, self.gathered.values(), self.device)
        self._sharding = sharding

    def buffer_sizes(self) -> BufferSizes:
        return self.sizes(devices.of(self.device).footprint, self._sharding.numbers)

    def run(self, event: str, *args: Any) -> Any:
        sharding = self._sharding
        # All of them, since an event may prefetch another unit's weights.
        threaded = sharding.units if process_groups.uses_threads(self.device) else ()
        with fsdp.blocking_collectives(threaded, collectives.reduce_in_place):
            if event not in ("accumulate", "reduce"):
                return self.run_hook(event)
            gradients, places = args
            is_given = any(gradient is not None for gradient in gradients)
            if is_given and (sharding.always_accumulates or fsdp.will_run(sharding.sink)):
                self.accumulate(gradients, self.gradient_places[places])
            return self.reduce() if event == "reduce" else None


class Sharding:
    """The units of a model that FSDP2 has sharded, outermost first."""

    def __init__(
        self, model: nn.Module, states: Sequence[Any], forward: Callable[..., Any]
    ) -> None:
        inner = fsdp.modules_inside(states)
        self.states, self.units = states, [_RealUnit(self, state, inner) for state in states]
        self.numbers = {id(s): unit.number for s, unit in zip(states, self.units, strict=True)}
        self.top = self.units[0]
        self._outer = self.top if model in self.top.modules else None
        anchor = nn.Parameter(torch.empty(0, device=self.top.device))
        self.sink = torch.autograd.graph.get_gradient_edge(anchor).node
        """A backward pass reaches this node if it is to give the weights their gradients."""
        self.always_accumulates = False
        """Whether a backward pass that asks only for the inputs' gradients gives the weights'."""
        self._hooked = ShardedForward(forward, self.units, self._outer, anchor)
        self._unhooked = ShardedForward(forward, self.units, None, anchor)

    def switches(self) -> Hashable:
        """The settings that a loop may change from step to step, and that change the memory."""
        return tuple(switch for unit in self.units for switch in unit.switches())

    @property
    def groups(self) -> list[Any]:
        """The process groups that the weights are sharded or replicated over."""
        meshes = {id(mesh): mesh for unit in self.units for mesh in unit.meshes}
        return [group for mesh in meshes.values() for group in mesh.get_all_groups()]

    def cast_inputs(self, inputs: Any) -> Any:
        """The arguments as the model's own hook hands them to its forward."""
        return self._outer.cast_inputs(inputs, True) if self._outer else inputs

    @contextlib.contextmanager
    def traceable(self, is_hooked: bool) -> Iterator[ShardedForward]:
        """The forward to trace. Meanwhile its hooks replace FSDP's, and the weights are sharded.

        `is_hooked` says that the model's own hooks run around the forward, and not in it.
        """
        forward = self._hooked if is_hooked else self._unhooked
        with contextlib.ExitStack() as stack:
            for unit in self.units:
                stack.enter_context(unit.hooks_replaced(*forward.hooks[unit]))
            yield forward


def unit_of(node: fx.Node | None) -> Unit | None:
    """The unit whose event `node` is."""
    if node is None or getattr(node.target, "namespace", None) != "autoremat_fsdp":
        return None
    return _units[node.args[0]]  # type: ignore[index]


def _event(schema: str) -> OpOverload:
    name = _library.define(schema)
    # Implicit, so that a dispatch mode sees FSDP's collectives and not one opaque call.
    _library.impl(
        name, lambda unit, *rest: _units[unit].run(name, *rest), "CompositeImplicitAutograd"
    )
    return getattr(torch.ops.autoremat_fsdp, name).default


gather = _event("gather(int unit) -> ()")
weights = _event("weights(int unit) -> Tensor[]")
release = _event("release(int unit) -> ()")
regather = _event("regather(int unit) -> ()")
reduce = _event("reduce(int unit, Tensor?[] gradients, int places) -> ()")
# The model's own hooks run outside its forward, for real. These only mark where.
start = _event("start(int unit) -> ()")
accumulate = _event("accumulate(int unit, Tensor?[] gradients, int places) -> ()")
finish = _event("finish(int unit) -> ()")


class ShardedForward:
    """A model's forward, for a stream in which `hooks` stand in for FSDP's."""

    def __init__(
        self,
        inner: Callable[..., Any],
        units: Sequence[Unit],
        outer: Unit | None,
        anchor: torch.Tensor,
    ) -> None:
        """`outer` is the unit whose hooks run around `inner`. `anchor` is a parameter that stands
        for the weights in autograd, as they are no inputs of the graph."""
        self.inner, self.units, self.outer, self.anchor = inner, units, outer, anchor
        self.hooks = {
            u: (functools.partial(self._enter, u), functools.partial(self._leave, u)) for u in units
        }
        self._gathered: dict[Unit, Sequence[torch.Tensor]] = {}
        self._sharded: dict[Unit, Sequence[torch.Tensor]] = {}
        self._waiting: dict[Unit, set[nn.Module]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._sharded = {unit: [w.sharded for w in unit.weights] for unit in self.units}
        try:
            if self.outer is not None:
                self._gather(self.outer, [])
            returned = self.inner(*args, **kwargs)
            self._check()
            return returned
        finally:
            for unit, tensors in self._sharded.items():
                _install(unit, tensors)
            self._gathered, self._sharded, self._waiting = {}, {}, {}

    def _enter(self, unit: Unit, module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_first = unit not in self._waiting
        inputs = unit.cast_inputs((args, kwargs), is_first)
        if not is_first:
            return inputs
        self._waiting[unit] = set(unit.modules)
        return trees.map_differentiable(inputs, functools.partial(self._gather, unit))

    def _gather(self, unit: Unit, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        # A unit that runs twice has one set of weights, whose gradients add up.
        wanted = [] if unit in self._gathered else self._sharded[unit]
        trained = [weight.requires_grad for weight in wanted]
        given = unit, unit is self.outer, trained, self.anchor if any(trained) else None, *inputs
        results = _stream().call(_gathered, given)
        _install(unit, self._gathered.setdefault(unit, results[len(inputs) :]))
        return results[: len(inputs)]  # type: ignore[no-any-return]

    def _leave(self, unit: Unit, module: nn.Module, _: Any, output: Any) -> Any:
        self._waiting[unit].discard(module)
        if not self._waiting[unit]:
            del self._waiting[unit]
            stream = _stream()
            stream.call(_released, (unit, *trees.differentiable(output)))
            with stream.paused():
                sizes = unit.buffer_sizes()
            if sizes.frees_after_forward:
                _install(unit, self._sharded[unit])
        return unit.cast_output(output)

    def _check(self) -> None:
        if self._waiting:
            raise CaptureError(
                "runs only some of the modules that one fully_shard call groups",
                "Shard them separately.",
            )
        used = _stream().piece.refs
        if any(id(tensor) in used for tensors in self._sharded.values() for tensor in tensors):
            raise CaptureError(
                "uses a sharded parameter outside the forward of the module that gathers it",
                "Call the module, or leave the parameter to an outer fully_shard.",
            )


def _stream() -> Stream:
    stream = current()
    assert stream is not None
    return stream


def _gathered(unit: Unit, is_outer: bool, trained: Sequence[bool], *tensors: Any) -> Any:
    """What a stream records for the hook before a unit. It is only ever traced."""
    return _Gathered.apply((current_tracer(), unit, is_outer, trained), *tensors)


def _released(unit: Unit, *outputs: torch.Tensor) -> None:
    """The same for the hook after it."""
    tracer = current_tracer()
    assert tracer is not None
    tracer.record(release, (unit.number,), Outcome(None))

    def before_backward(_: torch.Tensor) -> None:
        tracer.record(regather, (unit.number,), Outcome(None))

    for output in outputs:
        output.register_hook(before_backward)


class _Gathered(torch.autograd.Function):
    """Passes a unit's inputs through and makes its weights, so that its backward comes last."""

    @staticmethod
    def forward(ctx: Any, call: Any, _: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # `trained` has an entry for each weight, or none if an earlier call has made them.
        tracer, unit, is_outer, trained = ctx.call = call
        ctx.count, ctx.nodes, made = len(inputs), [], []
        ctx.set_materialize_grads(False)
        tracer.record(start if is_outer else gather, (unit.number,), Outcome(None))
        if trained:
            specs = (Spec(weight.shape, (), weight.dtype, unit.device) for weight in unit.weights)
            # Of no size: FSDP owns their memory, and frees and refills it under the same tensors.
            results = [Result(spec.contiguous(), 0) for spec in specs]
            proxies = tracer.record(weights, (unit.number,), Outcome(results))
            ctx.nodes = [proxy.node for proxy in proxies]
            pairs = zip(proxies, unit.weights, strict=True)
            made = [g if w.place is None else dtensors.wrap(g, w.place) for g, w in pairs]
        ctx.mark_non_differentiable(*(w for w, t in zip(made, trained, strict=True) if not t))
        return (*inputs, *made)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        (tracer, unit, is_outer, _), own = ctx.call, gradients[ctx.count :]
        with compat.no_torch_function():
            places = [dtensors.placed(g) if dtensors.is_distributed(g) else None for g in own]
            if places not in unit.gradient_places:
                unit.gradient_places.append(places)
            owned = [g if g is None else _owned(g, n) for g, n in zip(own, ctx.nodes, strict=True)]
            arguments = unit.number, owned, unit.gradient_places.index(places)
            tracer.record(accumulate if is_outer else reduce, arguments, Outcome(None))
            if is_outer:
                tracer.record(finish, (unit.number,), Outcome(None))
        return None, None, *gradients[: ctx.count]


def _owned(gradient: torch.Tensor, weight: fx.Node) -> torch.Tensor:
    """The gradient outlives its operator as a `.grad`, so nothing else may read or overwrite it."""
    local = dtensors.local(gradient)
    is_own = all(name in _OWN_GRADIENT for name in _readers(weight))
    if is_own and local.is_contiguous():
        return local
    return local.clone(memory_format=torch.contiguous_format)


def _readers(node: fx.Node) -> Iterator[str]:
    for user in node.users:
        assert not isinstance(user.target, str)
        if operators.is_view(user.target):
            yield from _readers(user)
        elif not operators.name(user.target).endswith("_backward"):
            yield operators.name(user.target)


def _install(unit: Unit, tensors: Sequence[torch.Tensor]) -> None:
    for weight, tensor in zip(unit.weights, tensors, strict=True):
        for module, name in weight.slots:
            trees.set_parameter(module, name, tensor)
