"""Traces one call of a model, leaving the model as it was."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from autoremat import compat
from autoremat.compat import dtensors, memory, patches
from autoremat.ir.graph import JointGraph
from autoremat.ir.seeds import Seeds
from autoremat.ir.spec import Layout, Probe
from autoremat.ir.symbols import Sizes, Varying
from autoremat.passes.capture import audit, template
from autoremat.passes.capture.backward import Backward, functions
from autoremat.passes.capture.exits import Exits, has_users_hook
from autoremat.passes.capture.ghost import Ghost
from autoremat.passes.capture.intercept import Interceptor
from autoremat.passes.capture.python import caches
from autoremat.passes.capture.python.holders import Change, assign
from autoremat.passes.capture.python.late_state import BackwardCode, LateState
from autoremat.passes.capture.python.observer import Observer
from autoremat.passes.capture.python.state import Reads, Snapshot
from autoremat.passes.capture.request import Request
from autoremat.passes.capture.signature import Binding, Signature
from autoremat.passes.capture.template import Template
from autoremat.passes.capture.tracer import Tracer
from autoremat.values.errors import CaptureError, LeakError, Origin

_TURN = threading.RLock()
"""Threads trace in turn: each would disturb the other's measurements, and undo its changes."""
_UNCOMPILED = (
    "The model calls code under torch.compile. autoremat plans it as it is written and runs it "
    "uncompiled. Pass compile=True to optimize to have Inductor's kernels."
)


def is_tracing() -> bool:
    return any(isinstance(mode, Tracer) for mode in compat.dispatch_modes())


def _unprofiled() -> contextlib.AbstractContextManager[None]:
    """A profiler that records shapes asks each tensor for its address, which a ghost refuses."""
    is_running = memory.profiler_is_running()
    return compat.hidden_from_profiler() if is_running else contextlib.nullcontext()


class Capture:
    """A traced forward pass, from which a backward pass can be traced for any seeds."""

    @patches.confined
    def __init__(
        self,
        request: Request,
        reads: Reads,
        probe: Probe,
        device: torch.device,
        varying: Varying | None = None,
        *,
        is_repeat: bool = False,
    ) -> None:
        """`is_repeat` is for a call that was traced before, whose code need not be followed."""
        self.device, self._origin = device, Origin()
        observer = Observer(reads, request.full_snapshot(reads))
        observer.has_symbols = bool(varying)
        observer.follows_code = not is_repeat or (bool(varying) and reads.asks_types)
        self._tracer = tracer = Tracer(probe, observer, device, varying or {})
        self.symbols, self.placements = tracer.symbols, tracer.distribution.placements
        try:
            with _unprofiled():
                self._trace(request, reads, is_repeat)
        except BaseException:
            caches.clear_those_holding(Ghost, observer.snapshot.objects, bool(tracer.ghosts))
            raise
        tracer.forget_data()
        observer.snapshot, observer.follows_code = Snapshot(()), True
        if observer.calls_compiled:
            warnings.warn(_UNCOMPILED, stacklevel=1)

    def _trace(self, request: Request, reads: Reads, is_repeat: bool) -> None:
        tracer, observer = self._tracer, self._tracer.observer
        names = {module: name for name, module in request.model.named_modules()}
        interceptor = Interceptor(tracer, names)
        with self._tracing() as changes, interceptor.installed(), patches.plain_composites():
            returned = observer.run(lambda: tracer.distribution.local_outputs(request.run()))
            returned, heads = interceptor.heads.settled(returned, request.defers)
            tracer.keep_heavy_guards()
        if request.outputs is not None:
            returned = template.select(returned, request.outputs)
        self._refuse_writes_to_inputs()
        self._forward = tuple(tracer.graph.nodes)
        self._hooked = tuple(n for n, x in enumerate(tracer.inputs.values()) if has_users_hook(x))
        inputs = set(map(id, tracer.lifted.values()))
        ghosts = Template(returned, changes, observer.snapshot).ghosts
        self._outputs = [ghost for ghost in ghosts if id(ghost) not in inputs]
        at = {ghost.node: position for position, ghost in enumerate(self._outputs)}
        self.heads = tuple(
            dataclasses.replace(h, output=at[n]) for n, h in heads.items() if n in at
        )
        """The linear layers whose wide results are returned, or with `defers` left to recipes."""
        self.defers = request.defers
        self._refuse_new_leaves()
        interceptor.holders += self._function_contexts()
        self._exits = Exits(self._outputs, [tracer.values[g.node].root for g in self._outputs])
        self._backward = Backward(tracer, self._outputs)
        self._joints: dict[Seeds, JointGraph] = {}
        self.seeds = self._likely_seeds(returned)
        """The seeds that the next backward pass is expected to start from."""
        # Hooks and custom functions have Python in the backward too, with names to add to `reads`.
        observer.backward, observer.follows_code = (
            BackwardCode(),
            not is_repeat or reads.in_backward,
        )
        self._joints[self.seeds] = self._trace_backward(self.seeds, changes)

        before = request.snapshot(reads)
        self._late = LateState(observer.backward, before) if observer.backward.given else None
        reads.in_backward |= self._late is not None
        observer.backward = None
        self._template = Template(returned, changes, before)
        self.has_effects = bool(changes)
        del returned, changes
        self._refuse_leaks(interceptor.holders)
        self.signature = Signature(tracer, before)
        slots = {id(ghost): n for n, ghost in enumerate((*tracer.lifted.values(), *self._outputs))}
        self._slots = [slots[id(ghost)] for ghost in self._template.ghosts]

    @property
    def differentiable_outputs(self) -> list[bool]:
        return [ghost.requires_grad for ghost in self._outputs]

    @property
    def is_symbolic(self) -> bool:
        return bool(self.symbols.specs)

    def result(self, binding: Binding, outputs: Sequence[torch.Tensor]) -> Any:
        """Make the forward's changes to Python state, and return what it returns."""
        self._exits.watch(outputs)
        tensors = [*binding.tensors, *outputs]
        found = [tensors[slot] for slot in self._slots]
        return self._template.build(found, binding.sizes, binding.objects)

    def late_guard(self, binding: Binding) -> Callable[[], None] | None:
        """A check for the start of the backward, if Python of the model's own runs in that."""
        return None if self._late is None else self._late.guard(binding.objects)

    def joint(self, seeds: Seeds) -> JointGraph:
        if seeds not in self._joints:
            with _unprofiled():
                self._joints[seeds] = patches.confined(self._trace_backward)(seeds)
            self.signature.forget_checks()
        return self._joints[seeds]

    @property
    def numbers_read(self) -> list[str]:
        """What Python read from tensors, other than the answers to yes-or-no questions."""
        return [repr(value) for value in self._tracer.expected.values() if type(value) is not bool]

    def outline(self, sizes: Sizes) -> list[object]:
        """Equal for two traces that compute alike, with this one at `sizes`."""
        joint = next(iter(self._joints.values()))
        return [*audit.outline(joint, self.symbols, sizes), self._template.plain_values(sizes)]

    def replayed_probe(self, sizes: Sizes) -> Probe:
        return audit.replayed(self._tracer.probed, sizes)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[list[Change]]:
        """Fill the list, on exit, with the changes to Python state, and undo them."""
        snapshot = self._tracer.observer.snapshot
        changes: list[Change] = []
        try:
            # Anomaly detection reads every gradient. It still checks those that the graph returns.
            with (
                _TURN,
                patches.collector_paused(),
                snapshot.undone(),
                torch.autograd.set_detect_anomaly(False),
            ):
                with compat.without_modes(), self._tracer:
                    yield changes
                changes += snapshot.changes()
                if snapshot.drifted():
                    raise CaptureError(
                        "draws from a Python or NumPy generator, or changes an array or iterator",
                        "Use torch's random functions and tensors.",
                        self._origin,
                    )
        finally:
            torch.clear_autocast_cache()

    def _trace_backward(self, seeds: Seeds, forward: Sequence[Change] = ()) -> JointGraph:
        tracer = self._tracer
        known_inputs = len(tracer.inputs)
        tracer.begin_backward()
        with self._tracing():
            for change in forward:
                assign(change.owner, change.new, change.removed)
            is_unchanged = tracer.observer.snapshot.checkpoint()
            tangents, gradients = self._backward.trace(seeds)
            if not is_unchanged() or (self._joints and len(tracer.inputs) != known_inputs):
                raise CaptureError(
                    "has a hook or custom function whose backward changes Python state",
                    "Register the hook on a parameter or an output.",
                    self._origin,
                )
        return JointGraph(
            device=self.device,
            inputs=tuple(tracer.inputs),
            forward=self._forward,
            outputs=tuple(ghost.node for ghost in self._outputs),
            seeds=seeds,
            tangents=tangents,
            backward=tuple(tracer.backward_nodes),
            gradients=gradients,
            slot_inputs=self._backward.slot_inputs,
            split=self._backward.split,
            values=tracer.values,
            computations=tracer.computations,
            origins=tracer.origins,
            generators={node.name: generator for node, generator in tracer.generators.items()},
            derivatives=self._backward.derivatives,
            sizes_vary=bool(tracer.symbols.specs),
            hooked=self._hooked,
            deferred=self.heads if self.defers else (),
        )

    def _likely_seeds(self, returned: Any) -> Seeds:
        chosen = set(map(id, template.likely_roots(returned) or self._outputs))
        return Seeds(
            tuple(
                Layout.of(self._tracer.values[ghost.node].spec.packed())
                if ghost.requires_grad and id(ghost) in chosen
                else None
                for ghost in self._outputs
            )
        )

    def _refuse_writes_to_inputs(self) -> None:
        tracer = self._tracer
        for node, tensor in tracer.inputs.items():
            if not tensor.is_leaf and node in tracer.slicer.writers:
                raise CaptureError(
                    "writes in place to an input that needs a gradient",
                    "Write to a clone.",
                    dataclasses.replace(
                        tracer.origins[tracer.slicer.writers[node][0]], module=self._origin.module
                    ),
                )

    def _function_contexts(self) -> list[dict[str, Any]]:
        """What custom functions have stored. An `apply` that was bound before the trace may have
        bypassed it, and so have tied the graph to a real tensor, whose gradient would be lost."""
        nodes = functions(self._outputs)
        leaves = (n.variable for n in nodes if type(n).__name__ == "AccumulateGrad")
        if not all(isinstance(dtensors.local(leaf), Ghost) for leaf in leaves):
            raise CaptureError(
                "passes a weight or an input to a custom function's apply that it bound earlier",
                "Call it as Function.apply(...).",
                self._origin,
            )
        return [vars(node) for node in nodes if hasattr(node, "__dict__")]

    def _refuse_new_leaves(self) -> None:
        """The caller may read such a tensor's `grad`, and a graph's outputs get none."""
        for ghost in self._outputs:
            if ghost.requires_grad and ghost.is_leaf:
                raise CaptureError(
                    "returns or stores a tensor that it has called requires_grad_() on",
                    origin=self._tracer.origins.get(ghost.node, self._origin),
                )

    def _bases(self, node: fx.Node) -> Iterator[fx.Node]:
        """The views that lie between `node` and the owner of its storage."""
        root = self._tracer.values[node].root
        while node is not root and (node := node.all_input_nodes[0]) is not root:
            yield node

    def _refuse_leaks(self, holders: list[Any]) -> None:
        """A ghost that is still alive was stored somewhere that the snapshot cannot see."""
        tracer = self._tracer
        held = Snapshot(None, tracer.observer.snapshot).add(holders).objects
        owned = [*held, *self._template.ghosts, *tracer.lifted.values()]
        owned = [thing for thing in owned if isinstance(thing, Ghost)]
        excused = {id(ghost) for ghost in (*owned, *map(compat.view_base, owned))}
        # A view of a view keeps the one in between alive.
        between = {base for ghost in owned for base in self._bases(ghost.node)}

        def leaked() -> list[Ghost]:
            alive = (ghost for reference in tracer.ghosts if (ghost := reference()) is not None)
            return [g for g in alive if id(g) not in excused and g.node not in between]

        if leaked():
            gc.collect()
        for ghost in leaked():
            raise LeakError(
                "stores a tensor where a graph cannot put it, such as a cache or a queue",
                "Store it in an attribute or a list.",
                tracer.origins.get(ghost.node, self._origin),
            )
