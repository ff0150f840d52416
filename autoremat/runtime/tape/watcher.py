"""The dispatch mode that makes room for each operator, runs it, and takes notes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import randomness
from autoremat.ir import operators
from autoremat.ir.spec import leaves, substitute
from autoremat.passes.emit.rewrite import with_grad_mode
from autoremat.runtime.tape import demands, unwatched
from autoremat.runtime.tape.demands import Demand, Traits, traits
from autoremat.runtime.tape.notes import (
    Argument,
    TapeNode,
    TapeValue,
    View,
    base_of,
    gone,
)
from autoremat.runtime.tape.store import Store
from autoremat.runtime.tape.versions import Versions

_IN_KEY = int, str, torch.dtype, torch.device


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
        with live.no_function():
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
        self.mind_sensitive()
        is_forward = live.backward_number() < 0
        if not is_forward:
            self.on_backward()
        if recorder is not None:
            recorder.look()
        tensors, views, read, key = self._operands(func, args, kwargs)
        if torch.is_grad_enabled() or any(value and value.node for value in read):
            store.streams.enter()
        pool, need = 0, demands.known.get(key)
        if len(store.devices) > 1:
            pool = store.pool_of(kwargs.get("device") or (tensors[0].device if tensors else None))
        if need is None:
            room = functools.partial(store.make_room, pool=pool, is_guess=True)
            need = demands.demand(func, (args, kwargs), key, tensors, store.devices[pool], room)
        store.before_use(need.made + need.workspace, pool, need.is_guess)
        targets = (
            [*leaves(operators.written(func, args, kwargs), torch.Tensor)] if kind.writes else []
        )
        is_ticked = self.inside is None and (
            torch.is_grad_enabled() or (is_forward and self.trusted > 0)
        )
        node = None
        if is_ticked and kind.is_repeatable and not self._has_other_settings(kind.is_heavy):
            node = self._note(func, kind, args, kwargs, tensors, views, read, targets, need, pool)
        for tensor in tensors if kind.exposes else ():
            versions.expose(tensor)
        olds = targets and [versions.before_write(tensor) for tensor in targets]
        if node is not None and node.draws:
            returned = randomness.draw(*node.draws[0], func, *args, **kwargs)
        else:
            returned = func(*args, **kwargs)

        if is_ticked:
            store.begin_tick(func)
        written = targets and [t for t, old in zip(targets, olds, strict=True) if old is not None]
        rewritten = written and [
            versions.rewritten(t, node, n, bumps=True) for n, t in enumerate(written)
        ]
        first = len(node.written) if node else 0
        fresh = versions.results(returned, node, first, kind.is_blank)
        store.note_peak(need.workspace, pool)
        if kind.minds_modes and operators.differs_under_a_mode(func, args):
            self._sensitive = returned, unwatched.need(args[0]), pool
        if self.inside is not None:
            self.inside.note(func, args, tensors, read, targets, fresh, need)
        elif recorder is not None:
            op, made = operators.Observed(operators.name(func), bool(node)), [*rewritten, *fresh]
            operands, old = zip(read, tensors, strict=True), next(filter(None, olds), None)
            recorder.add(op, operands, made, need.seconds, need.workspace, old)
        if is_ticked:
            store.end_tick(func, sum([block.size for block, _ in fresh]))
        return returned

    def _operands(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[torch.Tensor], list[View | None], list[TapeValue | None], tuple[object, ...]]:
        """The call's tensors, and a key of all that decides what it allocates. A hot path."""
        tensors, key = [], [func]
        views: list[View | None] = []
        read: list[TapeValue | None] = []
        for argument in (*args, *kwargs.values()) if kwargs else args:
            for item in argument if isinstance(argument, (list, tuple)) else (argument,):
                if not isinstance(item, torch.Tensor):
                    key.append(item if isinstance(item, _IN_KEY) else item is None)
                    continue
                view = View(item) if live.is_dense(item) else None
                tensors.append(item)
                views.append(view)
                read.append(self.versions.dense_value(item) if view else None)
                key += view.layout if view else (item.layout, *(p.shape for p in live.parts(item)))
        return tensors, views, read, tuple(key)

    def on_backward(self) -> None:
        if (listener := self.backward_listener()) is not None:
            listener()

    def new_node(self, op: Any, cost: float, need: int, pool: int) -> TapeNode:
        self._count = self.store.frontier = self._count + 1
        return TapeNode(op, self._count, cost, need, pool)

    def _note(
        self,
        func: Any,
        kind: Traits,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: Sequence[torch.Tensor],
        views: Sequence[View | None],
        read: Sequence[TapeValue | None],
        targets: Sequence[torch.Tensor],
        need: Demand,
        pool: int,
    ) -> TapeNode | None:
        """None if the call cannot be repeated."""
        if kind.chooses:
            return None
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        if targets and operators.statistics(func, args, kwargs):
            (func, args), kwargs, targets = operators.without_statistics(func, args, kwargs), {}, ()
        overwritten = [read[numbers[id(tensor)]] for tensor in targets] if targets else ()
        for value, tensor in zip(overwritten, targets, strict=True) if targets else ():
            # State that is small beside the results, as of a recurrent dropout, is worth a copy.
            if value is None or not (
                value.node or 4 * tensor.untyped_storage().nbytes() < need.made
            ):
                return None
        if len(set(overwritten)) < len(targets):
            return None
        for value in read:
            if value is not None and value.is_exposed:
                return None
            if value is not None and value.is_blank and value not in overwritten:
                self.versions.disown(value)
        op = functools.partial(with_grad_mode, func) if kind.needs_grad_mode else func
        node = self.new_node(op, need.seconds, need.made + need.workspace, pool)

        def argument(tensor: torch.Tensor) -> Argument:
            number = numbers[id(tensor)]
            return Argument(node.read(tensor, read[number]), views[number])

        named = kwargs and substitute(kwargs, torch.Tensor, argument)
        node.call = substitute(args, torch.Tensor, argument), named
        if targets:
            node.written = [argument(tensor).source for tensor in targets]
        if kind.draws or node.modes:
            generator = next(leaves((args, kwargs), torch.Generator), None)
            place = kwargs.get("device") or (
                tensors[0].device if tensors else self.store.devices[0].place
            )
            generator = generator or randomness.default_generator(place)
            node.draws = [(generator, randomness.save(generator))]
        return node

    def _has_other_settings(self, is_heavy: bool) -> bool:
        """A recomputation would run another kernel than this call does."""
        has_other_type = torch.get_default_dtype() is not self._dtype
        return has_other_type or (is_heavy and compat.kernel_settings() != self._settings)

    def forget(self) -> None:
        """Python is about to run unwatched."""
        self.mind_sensitive()
        self.versions.forget()

    def mind_sensitive(self) -> None:
        """The last operator's result has its autograd node only now."""
        if self._sensitive is not None:
            (result, *room), self._sensitive = self._sensitive, None
            with live.no_function():
                node = base_of(result).grad_fn
            if node is not None:
                unwatched.mark(self, node, *room)
