"""Traces one call of a model, leaving the model as it was."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from autoremat.passes import compat, state, template
from autoremat.passes.errors import CaptureError, Origin
from autoremat.passes.ghost import Ghost
from autoremat.passes.graph import JointGraph
from autoremat.passes.intercept import Interceptor
from autoremat.passes.observer import Observer
from autoremat.passes.spec import Probe, Spec
from autoremat.passes.state import Change, Reads, Snapshot
from autoremat.passes.template import Template
from autoremat.passes.tracer import Tracer

_LOCK = threading.RLock()
"""Tracing replaces attributes of torch's classes, so only one thread traces at a time."""

Autocast = tuple[tuple[str, torch.dtype], ...]


def is_tracing() -> bool:
    return any(isinstance(mode, Tracer) for mode in compat.dispatch_modes())


def autocast_state() -> Autocast:
    enabled = (device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


@dataclass(frozen=True)
class Seeds:
    """How a backward pass starts. Each of these can change its kernels, and so its bits."""

    specs: tuple[Spec | None, ...]
    """The gradient given for each output, if any."""
    autocast: Autocast = ()

    def matches(self, other: Seeds) -> bool:
        return self.autocast == other.autocast and all(
            mine == theirs
            or (
                mine
                and theirs
                and mine._replace(stride=theirs.stride) == theirs
                and mine.same_layout(theirs)
            )
            for mine, theirs in zip(self.specs, other.specs, strict=True)
        )


@dataclass(frozen=True)
class Request:
    """A call to trace."""

    model: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Collection[str | int] | None = None

    def model_snapshot(self, reads: Reads) -> Snapshot:
        snapshot = Snapshot(reads.names).add(self.model, self.forward, compat.GLOBAL_MODULE_HOOKS)
        for (_, name), namespace in reads.variables.items():
            snapshot.add_variable(namespace, name)
        return snapshot

    def snapshot(self, reads: Reads, model: Snapshot | None = None) -> Snapshot:
        model = model or self.model_snapshot(reads)
        return Snapshot(reads.names, model).add(self.args, *self.kwargs, *self.kwargs.values())


class Capture:
    """A traced forward pass, from which a backward pass can be traced for any seeds."""

    def __init__(self, request: Request, reads: Reads, probe: Probe, device: torch.device) -> None:
        self.device = device
        observer = Observer(reads, request.model_snapshot(reads).add(request.args, request.kwargs))
        self._tracer = tracer = Tracer(probe, observer, device)
        names = {module: name for name, module in request.model.named_modules()}
        interceptor = Interceptor(tracer, names)
        with self._tracing() as changes, interceptor.installed():
            returned = observer.run(lambda: request.forward(*request.args, **request.kwargs))
        if request.outputs is not None:
            returned = template.select(returned, request.outputs)
        self._forward = tuple(tracer.graph.nodes)
        # The backward's Python, in hooks and custom functions, has names to add to `reads`.
        self._outputs = Template(returned, changes, observer.snapshot).ghosts
        self._outputs = [ghost for ghost in self._outputs if not self._is_input(ghost)]
        self._differentiable = [g for g in tracer.lifted.values() if g.requires_grad]
        self._joints: dict[Seeds, JointGraph] = {}
        self.seeds = self._likely_seeds(returned)
        """The seeds that the next backward pass is expected to start from."""
        self._refuse_unrepeatable_writes()
        self._joints[self.seeds] = self._trace_backward(self.seeds, changes)

        before = request.snapshot(reads)
        self._template = Template(returned, changes, before)
        del returned, changes
        self._refuse_leaks(interceptor.holders)
        self._bind_inputs(before)
        observer.snapshot = Snapshot(())

    @property
    def differentiable_outputs(self) -> list[bool]:
        return [ghost.requires_grad for ghost in self._outputs]

    def inputs(self, now: Snapshot) -> list[torch.Tensor] | None:
        """The graph's inputs, found in a snapshot with the captured key; None if a guard trips."""
        tensors = [now[s] if isinstance(s, int) else s for s in self._sources]
        if list(map(_traits, tensors)) != self._traits:
            return None
        return tensors if self._guards_hold(tensors) else None

    def result(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], now: Snapshot
    ) -> Any:
        """Make the forward's changes to Python state, and return what it returns."""
        tensors = [*inputs, *outputs]
        return self._template.build([tensors[slot] for slot in self._slots], now)

    def joint(self, seeds: Seeds) -> JointGraph:
        if seeds not in self._joints:
            self._joints[seeds] = self._trace_backward(seeds)
        return self._joints[seeds]

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[list[Change]]:
        """Fill the list, on exit, with the changes to Python state, and undo them."""
        snapshot = self._tracer.observer.snapshot
        changes: list[Change] = []
        try:
            with snapshot.undone():
                with _LOCK, compat.without_modes(), self._tracer:
                    yield changes
                changes += snapshot.changes()
                if snapshot.drifted():
                    raise CaptureError(
                        "draws from a Python or NumPy generator, or changes an array or iterator",
                        "Use torch's random functions and tensors.",
                        Origin(),
                    )
        finally:
            torch.clear_autocast_cache()

    def _trace_backward(self, seeds: Seeds, forward: Sequence[Change] = ()) -> JointGraph:
        tracer = self._tracer
        count, known_inputs = len(tracer.graph.nodes), len(tracer.inputs)
        tracer.in_backward = True
        with self._tracing(), _backward_context(seeds.autocast):
            for change in forward:
                state.assign(change.owner, change.new, change.removed)
            after_forward = tracer.observer.snapshot.checkpoint()
            tangents = {
                index: tracer.placeholder(f"tangent_{index}", spec)
                for index, spec in enumerate(seeds.specs)
                if spec is not None
            }
            gradients = self._differentiate(tangents) if tangents else {}
            unchanged = after_forward()
        if not unchanged or (self._joints and len(tracer.inputs) != known_inputs):
            raise CaptureError(
                "has a hook or custom function whose backward changes Python state",
                "Register the hook on a parameter or an output.",
                Origin(),
            )
        return JointGraph(
            device=self.device,
            inputs=tuple(tracer.inputs),
            forward=self._forward,
            outputs=tuple(ghost.node for ghost in self._outputs),
            tangents={index: ghost.node for index, ghost in tangents.items()},
            backward=tuple(tracer.graph.nodes)[count:],
            gradients=gradients,
            values=tracer.values,
            computations=tracer.computations,
            origins=tracer.origins,
            generators={node.name: generator for node, generator in tracer.generators.items()},
        )

    def _differentiate(self, tangents: dict[int, Ghost]) -> dict[int, fx.Node]:
        tracer = self._tracer
        outputs = [self._outputs[index] for index in tangents]
        found = tracer.observer.run(
            lambda: torch.autograd.grad(
                outputs,
                self._differentiable,
                list(tangents.values()),
                retain_graph=True,
                allow_unused=True,
            )
        )
        positions = {node: position for position, node in enumerate(tracer.inputs)}
        roots = {tracer.values[ghost.node].root for ghost in tangents.values()}
        taken = {*self._forward, *tracer.inputs}
        gradients = {}
        for ghost, gradient in zip(self._differentiable, found, strict=True):
            if gradient is None:
                continue
            value = tracer.values[tracer.lift(gradient).node]
            wanted = Spec.of(ghost).packed()
            # Autograd keeps a leaf's gradient as it is only if it has the leaf's layout, and
            # otherwise copies it. The copy is made here, where the planner can see it.
            own = value.root not in roots and value.nbytes == wanted.nbytes
            if value.root in taken or (
                ghost.is_leaf and not (own and wanted.same_layout(value.spec))
            ):
                gradient = gradient.new_empty_strided(wanted.shape, wanted.stride).copy_(gradient)
            gradients[positions[ghost.node]] = node = tracer.lift(gradient).node
            roots.add(tracer.values[node].root)
        return gradients

    def _likely_seeds(self, returned: Any) -> Seeds:
        chosen = template.likely_roots(returned) or self._outputs
        return Seeds(
            tuple(
                Spec.of(ghost).packed()
                if ghost.requires_grad and any(ghost is other for other in chosen)
                else None
                for ghost in self._outputs
            )
        )

    def _is_input(self, ghost: Ghost) -> bool:
        return any(ghost is lifted for lifted in self._tracer.lifted.values())

    def _refuse_unrepeatable_writes(self) -> None:
        tracer = self._tracer
        for ghost in self._differentiable:
            for writer in tracer.slicer.writers.get(ghost.node, ()):
                if not ghost.is_leaf:
                    raise CaptureError(
                        "writes in place to an input that needs a gradient",
                        "Write to a clone.",
                        tracer.origins[writer],
                    )

    def _refuse_leaks(self, holders: list[Any]) -> None:
        """A ghost that is still alive was stored somewhere that the snapshot cannot see."""
        tracer = self._tracer
        held = Snapshot(None, tracer.observer.snapshot).add(holders).objects
        owned = [*held, *self._template.ghosts, *tracer.lifted.values()]
        owned = [thing for thing in owned if isinstance(thing, Ghost)]
        excused = {id(ghost) for ghost in (*owned, *map(compat.view_base, owned))}

        def leaked() -> list[Ghost]:
            alive = (reference() for reference in tracer.ghosts)
            return [ghost for ghost in alive if ghost is not None and id(ghost) not in excused]

        if leaked():
            gc.collect()
        for ghost in leaked():
            raise CaptureError(
                "stores a tensor where a graph cannot put it, such as a cache or a queue",
                "Store it in an attribute or a list.",
                tracer.origins.get(ghost.node, Origin()),
            )

    def _bind_inputs(self, before: Snapshot) -> None:
        tracer = self._tracer
        nodes, tensors = list(tracer.inputs), list(tracer.inputs.values())
        numbers = map(before.number, tensors)
        self._sources = [t if n is None else n for t, n in zip(tensors, numbers, strict=True)]
        self._traits = list(map(_traits, tensors))
        self._guards_hold = tracer.slicer.checker(tracer.expected, nodes)
        ghosts = [*tracer.lifted.values(), *self._outputs]
        slots = {id(ghost): slot for slot, ghost in enumerate(ghosts)}
        self._slots = [slots[id(ghost)] for ghost in self._template.ghosts]
        known = [thing for thing in before.all_objects() if isinstance(thing, torch.Generator)]
        ids = set(map(compat.generator_id, (*known, torch.default_generator)))
        for node, generator in tracer.generators.items():
            if compat.generator_id(generator) not in ids:
                raise CaptureError(
                    "draws from a generator that it makes itself",
                    "Make the generator outside the forward.",
                    tracer.origins[next(iter(node.users))],
                )
        tracer.forget_data()


def _traits(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (
        tensor.shape,
        tensor.stride() if tensor.layout == torch.strided else tensor.layout,
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.is_leaf,
        tensor.is_conj(),
        tensor.is_neg(),
    )


@contextlib.contextmanager
def _backward_context(autocast: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(compat.no_autocast())
        for device, dtype in autocast:
            stack.enter_context(torch.autocast(device, dtype))
        yield
