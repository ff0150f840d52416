"""One step on the tape, from its first call to the end of its backward pass.

Nothing stays switched on between a call's return and the backward pass. Instead each autograd
node of the call gets a hook, which has the watcher see that one node.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autoremat import compat
from autoremat.compat import live
from autoremat.compat.gathering import WeightGatherer
from autoremat.compat.patches import patched, plain_composites
from autoremat.devices import attention
from autoremat.ir.spec import leaves
from autoremat.passes.capture import outputs as model_outputs
from autoremat.passes.lowering.reserves import loop_scalars, loss_room
from autoremat.runtime.recipes.heads import room_for, sources_of
from autoremat.runtime.tape import functions
from autoremat.runtime.tape.notes import Storage, gone
from autoremat.runtime.tape.recorder import Recorder
from autoremat.runtime.tape.saved import Saved
from autoremat.runtime.tape.store import Store
from autoremat.runtime.tape.watcher import Watcher, is_unwatched

_ATTENTION = nn.functional, "scaled_dot_product_attention"
_OUTSIDE, _UNSEEN = "code outside the model", "what the tape cannot see"


def is_taping() -> bool:
    return any(isinstance(mode, Watcher) for mode in compat.dispatch_modes())


class Tape:
    """Switches the watcher on around a step's calls, and for its autograd nodes."""

    def __init__(self, store: Store, names: Mapping[nn.Module, str] | None, besides: int) -> None:
        """With the modules' `names`, the step is recorded for the planner. `besides` is
        memory that it holds throughout, and that the tape cannot see."""
        self.store = store
        store.recorder = None if names is None else Recorder(store.devices, names)
        self.watcher = Watcher(store)
        self._hooks = functools.partial(Saved, self.watcher), Saved.unpacked
        self.on_backward_end: Callable[[], Callable[[bool], None] | None] = gone
        """Refers to what hears whether that backward pass has made a graph for another. Only the
        step's autograd nodes keep that alive, so that an abandoned step goes with them."""
        self.watcher.backward_listener = weakref.WeakMethod(self._on_backward)
        self.unseen_bytes: Callable[[], Callable[[int], int] | None] = gone
        """Refers to the ledger's method."""
        self._backward, self._has_spare_state = -1, False
        self._room = (0, 0)
        """What the code after the latest call is taken to leave, and to need for a while."""
        self._handles: list[Any] = []
        self.began_late = False
        """Whether a stream has handed it recorded calls, which later steps may not repeat."""
        self._hooked: set[int] = set()
        self._mark = object()
        """In the metadata of the nodes that have their hook."""
        self._results: list[torch.Tensor] = []
        """Stand for what a pass with create_graph hands out, which a loss may be made of."""
        self._adopted: list[torch.Tensor] = []
        self.gatherer = WeightGatherer()
        store.set_aside(besides + loop_scalars(store.devices[0]), 0, _UNSEEN)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        watcher = self.watcher
        with contextlib.ExitStack() as stack:
            stack.callback(watcher.forget)
            apply = functools.partial(functions.apply, watcher, self._hooks)
            stack.enter_context(patched(*compat.FUNCTION_APPLY, apply))
            for name in live.RAW_ACCESS:
                stack.enter_context(patched(torch.Tensor, name, self._raw_access))
            stack.enter_context(patched(torch, "get_rng_state", self._generator_state))
            stack.enter_context(patched(*_ATTENTION, attention.directly))
            if self.store.recorder is not None:
                stack.enter_context(patched(*compat.MODULE_CALL, self.store.recorder.call_module))
            stack.enter_context(self.gatherer.unwatched())
            if self.gatherer.units:
                watcher.versions.lends_weights = True
                stack.enter_context(patched(*compat.MODULE_CALL, self._call_unit))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self._hooks))
            stack.enter_context(plain_composites())
            stack.enter_context(watcher)
            yield

    @contextlib.contextmanager
    def calling(self, since: int) -> Iterator[list[Any]]:
        """Around one call of a step whose backward comes later. Put the call's result in the list,
        which then gets an object that lives as long as the call's graph. Autograd's nodes after
        number `since` are the tape's."""
        self.store.working, before, given = 0, self.store.in_use, list[Any]()
        with self.watching():
            yield given
            outputs = [*leaves(model_outputs.fields(given[0]) or given[0], torch.Tensor)]
            with compat.no_torch_function():
                for output in outputs:
                    self.watcher.versions.value_of(output)
        with compat.no_torch_function():
            self._leave_room(model_outputs.likely_roots(given[0]), self.store.working - before)
            given[0] = hook = self._hook()
            roots = *outputs, *sources_of(outputs), *self._adopted
            self._hook_nodes((root.grad_fn for root in roots), hook, since)
            self._adopted.clear()

    def adopt(self, results: Sequence[torch.Tensor]) -> None:
        """The open call has made these too, and its outputs' history does not lead to them."""
        self._adopted += results

    def expect(self, lasting: int, passing: int) -> None:
        """Code outside the model is about to take this much."""
        self._room = max(self._room[0], lasting), max(self._room[1], passing)
        self.store.make_room(sum(self._room), 0, is_guess=True)

    def close(self) -> None:
        """What is still saved stays good for another backward pass."""
        self.watcher.forget()
        for handle in self._handles:
            handle.remove()
        self.stop_recording()
        self.store.release_unsaved()
        self.on_backward_end = gone

    def stop_recording(self) -> None:
        """The rest of the step goes by the online rule."""
        self.store.recorder = self.store.guide = None

    def _call_unit(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """No recomputation may reach into a unit from outside, or out of one."""
        if module not in self.gatherer.units:
            return call(module, *args, **kwargs)
        self.watcher.forget()
        try:
            returned = call(module, *args, **kwargs)
            self._give_back_weights(module, returned)
            return returned
        finally:
            self.watcher.forget()

    def _give_back_weights(self, unit: nn.Module, returned: Any) -> None:
        """Hold none of the weights that a library has freed after the unit's forward, until the
        backward pass reaches what was `returned`.

        Each rank then gathers them all, since the ranks need not recompute the same operators.
        """
        freed, refills = self.gatherer.taken_back(unit), list[Callable[[], None]]()

        def refill_all(_: torch.Tensor) -> None:
            while refills:
                refills.pop()()

        found = leaves(model_outputs.fields(returned) or returned, torch.Tensor) if freed else ()
        with self.watcher.lock, compat.no_torch_function(), live.no_dispatch():
            outputs = [output for output in found if output.grad_fn is not None]
            for storage, refill in freed if outputs else ():
                self.watcher.versions.let_go(storage, empty := Storage(device=storage.device))
                refills.append(functools.partial(refill, empty))
            for output in outputs:
                output.register_hook(refill_all)

    def _raw_access(
        self, method: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        inside = self.watcher.inside
        if self.watcher in compat.dispatch_modes() and live.is_dense(tensor):
            with compat.no_torch_function():
                is_foreign = inside is None or not (inside.owns(tensor) or live.is_weight(tensor))
                if is_foreign and inside is not None:
                    inside.refuse()
                if is_foreign:
                    self.watcher.versions.expose(tensor)
        return method(tensor, *args, **kwargs)

    def _generator_state(self, get: Callable[[], torch.Tensor]) -> torch.Tensor:
        """No operator makes it. A checkpoint keeps one, and takes another while it replays."""
        state, store = get(), self.store
        if state.device == store.devices[0].place and self.watcher.inside is None:
            spare, self._has_spare_state = state.nbytes * (not self._has_spare_state), True
            store.set_aside(spare, 0, _UNSEEN)
            self.watcher.versions.count_gradients(state, "generator state")
        return state

    def _leave_room(self, roots: Sequence[torch.Tensor], working: int) -> None:
        """For a loss outside the model, or for a reference model's pass of `working` bytes."""
        device = self.store.devices[0]
        parts = [part for root in roots if root.dim() for part in live.parts(root)]
        seeds = [(device.footprint(part.nbytes), part.dtype) for part in parts]
        lasting, passing = loss_room(seeds)
        passing += sum(nbytes for nbytes, _ in seeds)
        for_recipes = room_for(roots)
        lasting, passing = lasting + for_recipes[0], passing + for_recipes[1]
        self._room = lasting, max(passing, working) if passing else 0
        self.store.make_room(sum(self._room), 0, is_guess=True)

    def _hook(self) -> Callable[..., None]:
        hook = functools.partial(self._enter_node)
        vars(hook)["listener"] = self.on_backward_end()
        return hook

    def _hook_nodes(self, roots: Iterable[Any], hook: Callable[..., None], since: int) -> None:
        store, todo = self.store, [*set(roots) - {None}]
        # A step with units can hold more than its guide says, so its backward stays watched.
        is_planned = store.is_exact and store.recorder is None and not self.gatherer.units
        is_planned = is_planned and store.guide is not None and not store.guide.nests
        is_planned &= not store.streams.has_several
        seen: set[Any] = set(todo)
        while todo:
            node = todo.pop()
            leaf = getattr(node, "variable", None) if not node.next_functions else None
            if leaf is not None:
                if compat.tensor_hooks(leaf) and id(leaf) not in self._hooked:
                    self._hooked.add(id(leaf))
                    self._handles.append(live.hook_first(leaf, _weakly(self._enter_node)))
                continue
            if compat.sequence_number(node) <= since or self._mark in node.metadata:
                continue
            node.metadata[self._mark] = True
            if is_planned:  # The guide has been simulated at these sizes, so unpacking is enough.
                node.register_prehook(functools.partial(self._enter_planned, hook, since))
                continue
            if not is_unwatched(node):
                node.register_prehook(hook)
            following = {other for other, _ in node.next_functions if other is not None} - seen
            seen |= following
            todo += following

    def _enter_planned(self, hook: Callable[..., None], since: int, gradients: Any) -> None:
        self._on_backward()
        if not self.store.is_exact:
            node = live.running_node()
            self._hook_nodes((following for following, _ in node.next_functions), hook, since)
            if not is_unwatched(node):
                hook(gradients)

    def _enter_node(self, gradients: Any) -> None:
        self._on_backward()
        self.watcher.versions.count_gradients(gradients)
        live.enter_for_this_node(self.watcher, self._hooks)
        if torch.is_grad_enabled() and (node := live.running_node()) is not None:
            self._handles.append(node.register_hook(_weakly(self._hook_new_nodes)))

    def _hook_new_nodes(self, gradients: Sequence[torch.Tensor | None], _: Any) -> None:
        """Of a backward pass that makes a graph. Its thread numbers the nodes in its own way."""
        with compat.no_torch_function(), live.no_dispatch():
            following: list[Any] = [node for node, _ in live.running_node().next_functions]
            for node, gradient in zip(following, gradients, strict=True):
                if gradient is not None and self._mark not in node.metadata:
                    self._results.append(torch.empty_like(gradient, device="meta"))
            self._hook_nodes((g.grad_fn for g in leaves(gradients, torch.Tensor)), self._hook(), -1)

    def _on_backward(self) -> None:
        if live.backward_number() == self._backward or self.store.in_backward:
            return
        self._backward = live.backward_number()
        self.store.begin_backward()
        (lasting, passing), self._room = self._room, (0, 0)
        recorder, unseen = self.store.recorder, self.unseen_bytes()
        lasting = max(lasting, unseen(passing)) if unseen else lasting
        turn = 0 if recorder is None else recorder.turn()
        self.store.set_aside(lasting, turn, _OUTSIDE)
        if recorder is not None:
            recorder.reserve(passing, turn, turn, _OUTSIDE)
        nests, listener = torch.is_grad_enabled(), self.on_backward_end()
        live.at_end_of_backward(functools.partial(self._end_backward, nests, listener))

    def _end_backward(self, has_made_a_graph: bool, listener: Callable[..., None] | None) -> None:
        self.store.in_backward = False
        self.watcher.mark_sensitive()
        if self._results:
            self._leave_room(self._results, 0)
            self._results = []
        if listener is not None:
            listener(has_made_a_graph)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """For a hook on a weight, which must not keep an abandoned step alive."""
    reference = weakref.WeakMethod(method)
    return lambda *given: None if (alive := reference()) is None else alive(*given)
