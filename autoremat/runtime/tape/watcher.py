"""The dispatch mode that makes room for each operator, runs it, and takes notes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import randomness
from autoremat.ir import operators
from autoremat.ir.spec import leaves, substitute
from autoremat.passes.emit.rewrite import with_grad_mode
from autoremat.runtime.tape import demands
from autoremat.runtime.tape.demands import Demand, Traits, traits
from autoremat.runtime.tape.notes import Argument, Block, TapeNode, TapeValue, View, base_of, gone
from autoremat.runtime.tape.store import Store
from autoremat.runtime.tape.versions import Versions

_IN_KEY = int, str, torch.dtype, torch.device
_UNWATCHED = "autoremat.unwatched"
_COPIES, _INDEX_BYTES = 6, 29
"""What a derivative that is not watched takes for each number of its operand. The most measured
was `cumprod`'s, with zeros, in torch 2.11."""


class SeenCall:
    """A call that is about to run, with the tape's value for each of its tensors. A hot path."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: Any, versions: Versions) -> None:
        self.func, self.args, self.kwargs, key = func, args, kwargs, [func]
        self.tensors: list[torch.Tensor] = []
        self.views: list[View | None] = []
        self.read: list[TapeValue | None] = []
        for argument in (*args, *kwargs.values()) if kwargs else args:
            for item in argument if isinstance(argument, (list, tuple)) else (argument,):
                if not isinstance(item, torch.Tensor):
                    key.append(item if isinstance(item, _IN_KEY) else item is None)
                    continue
                view = View(item) if live.is_dense(item) else None
                self.tensors.append(item)
                self.views.append(view)
                self.read.append(versions.dense_value(item) if view else None)
                key += view.layout if view else (item.layout, *(p.shape for p in live.parts(item)))
        self.key = tuple(key)
        """All that decides what it allocates."""
        self.targets: list[torch.Tensor] = []
        """The tensors that it writes to."""

    @property
    def place(self) -> torch.device | None:
        return self.kwargs.get("device") or (self.tensors[0].device if self.tensors else None)


class Watcher(live.QuickMode, live.Transparent):
    """The mode of one step on the tape."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store, self.versions = store, Versions(store)
        self.lock = self.versions.lock
        self._settings, self._dtype = compat.kernel_settings(), torch.get_default_dtype()
        self.trusted = 0
        """How many of torch's own autograd functions are running. Those hide no kernel."""
        self.inside: Any = None
        """Hears of each operator while someone else's autograd function runs."""
        self.backward_listener: Callable[[], Callable[[], None] | None] = gone
        self._count = 0
        self._sensitive: tuple[torch.Tensor, int, int] | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if types and any(map(live.has_own_dispatch, types)):
            return NotImplemented  # The subclass comes back with its plain tensors.
        kind = traits(func)
        with compat.no_torch_function():
            call = args, kwargs or {}
            if kind.is_free:
                if kind.reshapes:
                    self.versions.before_reshape(args[0])
                return func(*args, **call[1])
            if kind.exposes and demands.only_reshapes(func, call, self.store.devices[0]):
                shape, returned = args[0].shape, func(*args, **call[1])
                if returned.shape != shape:  # Only then will its version go up.
                    self.versions.before_reshape(returned)
                return returned
            with self.lock:
                returned = self._run(func, kind, *call)
                self.store.streams.leave()
                return returned

    def _run(self, func: Any, kind: Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        store, versions, recorder = self.store, self.versions, self.store.recorder
        self.mark_sensitive()
        is_forward = live.backward_number() < 0
        if not is_forward:
            self.on_backward()
        if recorder is not None:
            recorder.note_released()
        call = SeenCall(func, args, kwargs, versions)
        if torch.is_grad_enabled() or any(value and value.node for value in call.read):
            store.streams.enter()
        pool = store.pool_of(call.place) if len(store.devices) > 1 else 0
        if (need := demands.known.get(call.key)) is None:
            room = functools.partial(store.make_room, pool=pool, is_guess=True)
            need = demands.demand(func, (args, kwargs), call.key, store.devices[pool], room)
        store.before_use(need.made + need.workspace, pool, need.is_guess)
        if kind.writes:
            call.targets = [*leaves(operators.written(func, args, kwargs), torch.Tensor)]
        is_ticked = self.inside is None and (
            torch.is_grad_enabled() or (is_forward and self.trusted > 0)
        )
        node = None
        if is_ticked and kind.is_repeatable and not self._has_other_settings(kind.is_heavy):
            node = self._note(call, kind, need, pool)
        for tensor in call.tensors if kind.exposes else ():
            versions.expose(tensor)
        olds = [versions.before_write(tensor) for tensor in call.targets] if kind.writes else []
        if node is not None and node.draws:
            returned = randomness.draw(*node.draws[0], func, *args, **kwargs)
        else:
            returned = func(*args, **kwargs)

        if is_ticked:
            store.begin_tick(func)
        rewritten: list[tuple[Block, torch.Tensor]] = []
        for tensor in itertools.compress(call.targets, olds):
            rewritten.append(versions.rewritten(tensor, node, len(rewritten), bumps=True))
        first = len(node.written) if node else 0
        fresh = versions.results(returned, node, first, kind.is_blank)
        store.note_peak(need.workspace, pool)
        if kind.minds_modes and operators.differs_under_a_mode(func, args):
            each = _COPIES * args[0].element_size() + _INDEX_BYTES
            self._sensitive = returned, args[0].numel() * each, pool
        if self.inside is not None:
            self.inside.note(call, [block for block, _ in fresh], need)
        elif recorder is not None:
            op, made = operators.Observed(operators.name(func), bool(node)), [*rewritten, *fresh]
            read, old = zip(call.read, call.tensors, strict=True), next(filter(None, olds), None)
            recorder.add(op, read, made, need.seconds, need.workspace, old)
        if is_ticked:
            store.end_tick(func, sum([block.size for block, _ in fresh]))
        return returned

    def on_backward(self) -> None:
        if (listener := self.backward_listener()) is not None:
            listener()

    def new_node(self, op: Any, cost: float, need: int, pool: int) -> TapeNode:
        self._count = self.store.frontier = self._count + 1
        return TapeNode(op, self._count, cost, need, pool)

    def _note(self, call: SeenCall, kind: Traits, need: Demand, pool: int) -> TapeNode | None:
        """None if the call cannot be repeated."""
        if kind.chooses:
            return None
        func, args, kwargs = call.func, call.args, call.kwargs
        read, targets = call.read, call.targets
        numbers = {id(tensor): number for number, tensor in enumerate(call.tensors)}
        if targets and operators.statistics(func, args, kwargs):
            (func, args), kwargs, targets = operators.without_statistics(func, args, kwargs), {}, []
        overwritten = [read[numbers[id(tensor)]] for tensor in targets] if targets else ()
        for value, tensor in zip(overwritten, targets, strict=True) if targets else ():
            # State that is small beside the results, as of a recurrent dropout, is worth a copy.
            if not (value and (value.node or 4 * tensor.untyped_storage().nbytes() < need.made)):
                return None
        if len(set(overwritten)) < len(targets):
            return None
        for value in read:
            if value is not None and value.is_exposed:
                return None
            if value is not None and value not in overwritten:
                value.disown_if_blank()
        op = functools.partial(with_grad_mode, func) if kind.needs_grad_mode else func
        node = self.new_node(op, need.seconds, need.made + need.workspace, pool)

        def argument(tensor: torch.Tensor) -> Argument:
            number = numbers[id(tensor)]
            return Argument(node.read(tensor, read[number]), call.views[number])

        named = kwargs and substitute(kwargs, torch.Tensor, argument)
        node.call = substitute(args, torch.Tensor, argument), named
        if targets:
            node.written = [argument(tensor).source for tensor in targets]
        if kind.draws or node.modes:
            generator = next(leaves((args, kwargs), torch.Generator), None)
            place = call.place or self.store.devices[0].place
            generator = generator or randomness.default_generator(place)
            node.draws = [(generator, randomness.save(generator))]
        return node

    def _has_other_settings(self, is_heavy: bool) -> bool:
        """A recomputation would run another kernel than this call does."""
        has_other_type = torch.get_default_dtype() is not self._dtype
        return has_other_type or (is_heavy and compat.kernel_settings() != self._settings)

    def forget(self) -> None:
        """Python is about to run unwatched."""
        self.mark_sensitive()
        self.versions.forget()

    def mark_sensitive(self) -> None:
        """Have the last operator's derivative run with the watcher off, if under any mode it would
        round differently. The operator's result has its autograd node only now."""
        if self._sensitive is None:
            return
        (result, nbytes, pool), self._sensitive = self._sensitive, None
        with compat.no_torch_function():
            node = base_of(result).grad_fn
        if node is not None:
            self._leave_unwatched(node, nbytes, pool)

    def _leave_unwatched(self, node: Any, nbytes: int, pool: int) -> None:
        """What the node allocates cannot be seen, so `nbytes` are set aside while it runs."""
        store, starts = self.store, list[int]()

        def before(given: Any) -> None:
            self.on_backward()
            with self.lock:
                self.versions.count_gradients(given)
                store.before_use(nbytes, pool, is_guess=True)
                store.live[pool] += nbytes
                if store.recorder is not None:
                    starts.append(store.recorder.next_number())
            live.leave_for_this_node(self)

        def after(made: Any, _: Any) -> None:
            with self.lock:
                store.live[pool] -= nbytes
                if (recorder := store.recorder) is not None and starts:
                    stop = recorder.next_number()
                    recorder.add(operators.Observed("derivative"))
                    recorder.reserve(nbytes, starts.pop(), stop, "a derivative that is not watched")
                self.versions.count_gradients(made)

        node.metadata[_UNWATCHED] = True
        node.register_prehook(before)
        node.register_hook(after)


def is_unwatched(node: Any) -> bool:
    return node.name().startswith(live.MODE_SENSITIVE_NODES) and _UNWATCHED in node.metadata
