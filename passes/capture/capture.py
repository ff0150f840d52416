"""Turns a piece into a joint graph, by replaying its calls on tensors without data."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import memory, patches, recurrent
from autoremat.ir.graph import Head, JointGraph
from autoremat.ir.seeds import Seeds
from autoremat.ir.spec import Layout, Probe, Spec
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture import outline
from autoremat.passes.capture.backward import Backward
from autoremat.passes.capture.exits import Exits, modified_error
from autoremat.passes.capture.functions import Backwards, Script, TracedUse
from autoremat.passes.capture.piece import Piece, Ref, TorchCall, replay
from autoremat.passes.capture.proxy import Proxy
from autoremat.passes.capture.rows import RowMover
from autoremat.passes.capture.tracer import Tracer
from autoremat.values.errors import CaptureError

_TURN = threading.RLock()
"""Threads trace in turn, as each would disturb the other's measurements."""


@dataclass(frozen=True)
class Ending:
    """What is wanted of a piece where it ends."""

    outputs: tuple[Ref, ...]
    """The tensors that Python still holds."""
    roots: frozenset[Ref] | None
    """Those that a backward pass is likely to start from. None for all that nothing reads."""
    heads: tuple[Head, ...] = ()
    defers: bool = False
    """Whether the results of `heads` are left out, to come back as recipes."""
    moves_rows: bool = False
    """Whether a head may be computed for some of its rows, which rounds differently."""


@dataclass(frozen=True)
class Variation:
    """What has differed between the recordings of one piece, and so becomes an input."""

    labels: Sequence[Hashable | None] = ()
    """For each of its numbers, None if it is fixed. Equal labels share a symbol."""
    coefficients: Collection[int] = ()
    """Positions among its extras."""
    scripts: Mapping[int, Script] = field(default_factory=dict)


@contextlib.contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    """Meanwhile operators go to `tracer` alone, and no profiler or anomaly check looks at them."""
    is_profiled = memory.profiler_is_running()
    with (
        _TURN,
        compat.hidden_from_profiler() if is_profiled else contextlib.nullcontext(),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.graph.saved_tensors_hooks(_pack, _unpack),
        compat.without_modes(),
        tracer,
    ):
        yield


def call_traced(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    return recurrent.run(name, args) if recurrent.uses_cudnn(name, args) else func(*args, **kwargs)


class Capture:
    """A traced piece, from which a backward pass can be traced for any seeds."""

    @patches.confined
    def __init__(
        self, piece: Piece, ending: Ending, probe: Probe, device: torch.device, varies: Variation
    ) -> None:
        self.device, self.heads, self.defers = device, ending.heads, ending.defers
        self._tracer = tracer = Tracer(probe, device)
        self.symbols, self.placements = tracer.symbols, tracer.distribution.placements
        self._backwards = Backwards(tracer, varies.scripts)
        self._joints: dict[Seeds, JointGraph] = {}
        self._scripts: dict[Seeds, list[Script]] = {}
        labels = varies.labels or itertools.repeat(None)
        self.numbers = [*map(self.symbols.symbol, labels, piece.numbers())]
        """Those of the piece, with symbols where they vary."""
        self.coefficients: dict[int, str] = {}
        """The placeholder for each extra that is an input."""
        torch.clear_autocast_cache()
        try:
            with tracing(tracer), patches.plain_composites():
                inputs, self._outputs = self._trace(piece, ending, varies)
        finally:
            torch.clear_autocast_cache()
        self.constants = [*tracer.constants.values()]
        """The graph's inputs after the piece's own."""
        self.differentiable_outputs = [not proxy.is_leaf for proxy in self._outputs]
        self._forward = tuple(tracer.graph.nodes)
        self._refuse_writes_to_inputs()
        self.exits = Exits(self._outputs, [tracer.values[g.node].root for g in self._outputs])
        self._backward = Backward(tracer, inputs, self._outputs)
        self.seeds = self._likely_seeds(ending)
        """The seeds that the next backward pass is expected to start from."""
        self.joint(self.seeds, piece.extras)

    @property
    def is_symbolic(self) -> bool:
        return bool(self.symbols.specs or self.symbols.nodes)

    def joint(self, seeds: Seeds, extras: Sequence[Any] = ()) -> JointGraph:
        """New seeds need the `extras` of a step, whose custom functions are then rehearsed."""
        if seeds not in self._joints:
            self._backwards.extras, self._backwards.scripts = extras, []
            try:
                self._joints[seeds] = patches.confined(self._trace_backward)(seeds)
            finally:
                self._backwards.extras = ()
                self._tracer.forget_data()
            self._scripts[seeds] = self._backwards.scripts
        return self._joints[seeds]

    @property
    def named_constants(self) -> dict[str, torch.Tensor]:
        """By their placeholders, with those that only a backward pass reads."""
        return {node.name: tensor for node, tensor in self._tracer.constants.items()}

    def scripts(self, seeds: Seeds) -> Sequence[Script]:
        """Of the custom functions that this backward pass reaches, in its order."""
        return self._scripts[seeds]

    def outline(self, sizes: Sizes) -> Sequence[object]:
        """Equal for two traces that compute alike, with this one at `sizes`."""
        return outline.outline(self._joints[self.seeds], self.symbols, sizes)

    def _trace(
        self, piece: Piece, ending: Ending, varies: Variation
    ) -> tuple[list[Proxy], list[Proxy]]:
        tracer, numbers = self._tracer, iter(self.numbers)
        self.input_specs = [_with_sizes(kind.spec, numbers) for kind in piece.input_kinds]
        inputs = [*map(tracer.input, piece.input_kinds, piece.inputs, self.input_specs)]
        extras = [*piece.extras]
        for position, extra in enumerate(extras):
            if position in varies.coefficients:
                extras[position] = marker = tracer.coefficient()
                self.coefficients[position] = tracer.coefficients[marker].name
            elif type(extra) is not float:
                extras[position] = TracedUse(extra.roles, self._backwards, position)
        values = {-1 - position: proxy for position, proxy in enumerate(inputs)}
        make = functools.partial(_traced, tracer)
        make = RowMover(piece, ending.outputs, make).make if ending.moves_rows else make  # type: ignore[assignment]
        found = replay(piece.calls, values, extras, ending.outputs, numbers, make)
        with torch.enable_grad():
            return inputs, [*map(tracer.distribution.local_output, found.values())]

    def _trace_backward(self, seeds: Seeds) -> JointGraph:
        tracer = self._tracer
        tracer.backward_nodes = {}
        try:
            with patches.collector_paused(), tracing(tracer), compat.no_torch_function():
                tangents, gradients = self._backward.trace(seeds)
        finally:
            torch.clear_autocast_cache()
        return JointGraph(
            device=self.device,
            inputs=tuple(tracer.inputs),
            forward=self._forward,
            outputs=tuple(proxy.node for proxy in self._outputs),
            seeds=seeds,
            tangents=tangents,
            backward=tuple(node for node in tracer.backward_nodes if node not in tracer.inputs),
            gradients=gradients,
            slot_inputs=self._backward.slot_inputs,
            split=self._backward.split,
            values=tracer.values,
            computations=tracer.computations,
            origins=tracer.origins,
            derivatives=self._backward.derivatives,
            arrivals=tuple(self._backward.arrivals),
            sizes_vary=self.is_symbolic,
            hooked=tuple(n for n, kind in enumerate(tracer.inputs.values()) if kind.is_hooked),
            literals=tuple(n for n, kind in enumerate(tracer.inputs.values()) if kind.is_literal),
            parked=tuple(n for n, kind in enumerate(tracer.inputs.values()) if kind.is_parked),
            deferred=self.heads if self.defers else (),
        )

    def _likely_seeds(self, ending: Ending) -> Seeds:
        wanted = [n for n, is_so in enumerate(self.differentiable_outputs) if is_so]
        roots = [n for n in wanted if ending.outputs[n] in (ending.roots or ())]
        specs = [self._tracer.values[proxy.node].spec for proxy in self._outputs]
        if not roots:
            roots = [n for n in wanted if not self.exits.is_inner(n)]
            largest = max((value.nbytes for value in self._tracer.values.values()), default=0)
            # Beside the loss, which is the latest scalar, Python may hold a few small metrics.
            if all(specs[n].nbytes <= largest // 64 for n in roots):
                roots = [n for n in roots if not specs[n].shape][-1:] or roots
        return Seeds(
            tuple(Layout.of(spec.packed()) if n in roots else None for n, spec in enumerate(specs))
        )

    def _refuse_writes_to_inputs(self) -> None:
        """Autograd would have to make this piece part of that tensor's history."""
        tracer = self._tracer
        for node in self._forward:
            is_strided = node.target is torch.ops.aten.as_strided.default
            has_offset = is_strided and node.args[3:] not in ((), (None,))
            if has_offset and tracer.values[node].root in tracer.inputs:
                reason = "addresses an input's storage by offset"
                raise CaptureError(reason, "Slice the tensor instead.", tracer.origins[node])
        for node, computation in tracer.computations.items():
            for kind in filter(None, map(tracer.inputs.get, computation.writes)):
                if kind.requires_grad and not kind.is_leaf:
                    reason = "writes in place to an input that needs a gradient"
                    raise CaptureError(reason, "Write to a clone.", tracer.origins[node])


def _traced(tracer: Tracer, call: TorchCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tracer.origin = call.site.origin
    try:
        return call_traced(call.signature.func, args, kwargs)
    except CaptureError as error:
        raise CaptureError(error.reason, error.fix, error.origin or tracer.origin) from None


def _with_sizes(spec: Spec, numbers: Iterator[Any]) -> Spec:
    """`numbers` has its sizes and then its strides, which count only if it has gaps."""
    shape, stride = (tuple(itertools.islice(numbers, len(spec.shape))) for _ in range(2))
    layout = Layout.of(spec)
    if layout.strides is None and not all(type(size) is int for size in shape):
        stride = layout.strides_for(shape)
    return spec._replace(shape=shape, stride=stride)


def _pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """In place of any hooks that the user has around the step."""
    alias = tensor.detach()
    return alias, compat.version(alias)


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    tensor, version = packed
    if compat.version(tensor) != version:
        raise modified_error(tensor, version)
    return tensor
