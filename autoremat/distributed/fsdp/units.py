"""Fully sharded modules inside a graph.

FSDP's hooks cannot be traced through, so a stream puts an operator in the place of each. When the
plan runs, that operator calls the hook. So FSDP gathers, prefetches and reduces just as it would
have, and the whole model is still one graph, traced by each rank alone.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from autoremat import compat
from autoremat.compat import OpOverload, dtensors, trees
from autoremat.compat.fsdp import BufferSizes, Weight
from autoremat.ir import operators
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
