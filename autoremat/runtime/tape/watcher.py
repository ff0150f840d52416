"""The dispatch mode that makes room for each operator, runs it, and takes notes."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import randomness
from autoremat.ir import operators
from autoremat.ir.spec import leaves, substitute
from autoremat.passes.lowering.recording import UNPACK
from autoremat.planner.problem import Op
from autoremat.runtime.tape import demands, unwatched
from autoremat.runtime.tape.demands import Demand, Traits, traits
from autoremat.runtime.tape.notes import (
    Argument,
    Escaped,
    Node,
    Pin,
    Storage,
    Value,
    View,
    gone,
    replaced,
)
from autoremat.runtime.tape.recorder import Recorder
from autoremat.runtime.tape.store import Block, Store

_IN_KEY = int, str, torch.dtype, torch.device


class Watcher(live.QuickMode, live.Transparent):
    def __init__(self, store: Store, recorder: Recorder | None) -> None:
        super().__init__()
        self.store, self.recorder, self.lock = store, recorder, threading.RLock()
        self.settings, self._dtype = compat.kernel_settings(), torch.get_default_dtype()
        self.lends_weights = False
        """Whether FSDP frees and refills the weights, which is no change to them."""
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
                    self._before_reshape(args[0])
                return func(*args, **call[1])
            if kind.exposes and demands.only_reshapes(func, call, self.store.devices[0]):
                shape, returned = args[0].shape, func(*args, **call[1])
                if returned.shape != shape:  # Only then will its version go up.
                    self._before_reshape(returned)
                return returned
            with self.lock:
                return self._run(func, kind, *call)

    def _run(self, func: Any, kind: Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        store, recorder = self.store, self.recorder
        self.mind_sensitive()
        is_forward = live.backward_number() < 0
        if not is_forward:
            self.on_backward()
        if recorder is not None:
            recorder.look()
        tensors, views, read, key = self._operands(func, args, kwargs)
        pool, need = 0, demands.known.get(key)
        if len(store.devices) > 1:
            pool = self.pool_of(kwargs.get("device") or (tensors[0].device if tensors else None))
        if need is None:
            room = functools.partial(store.make_room, pool=pool, is_guess=True)
            need = demands.demand(func, (args, kwargs), key, tensors, store.devices[pool], room)
        self.note_use(need.made + need.workspace, pool, need.is_guess)
        targets = (
            [*leaves(operators.written(func, args, kwargs), torch.Tensor)] if kind.writes else []
        )
        is_ticked = self.inside is None and (
            torch.is_grad_enabled() or (is_forward and self.trusted > 0)
        )
        node = None
        if is_ticked and kind.is_repeatable and not self._has_other_settings(need.is_heavy):
            node = self._note(func, kind, args, kwargs, tensors, views, read, targets, need, pool)
        for tensor in tensors if kind.exposes else ():
            self.expose(tensor)
        olds = targets and [self.before_write(tensor) for tensor in targets]
        returned = func(*args, **kwargs)

        if is_ticked:
            store.begin_tick(func)
        written = targets and [t for t, old in zip(targets, olds, strict=True) if old is not None]
        rewritten = written and [
            self.rewritten(t, node, n, bumps=True) for n, t in enumerate(written)
        ]
        first = len(node.written) if node else 0
        fresh = self._results(returned, node, first, kind.is_blank)
        store.note_peak(need.workspace, pool)
        if kind.minds_modes and operators.differs_under_a_mode(func, args):
            self._sensitive = returned, unwatched.need(args[0]), pool
        if self.inside is not None:
            self.inside.note(func, args, tensors, read, targets, fresh, need)
        elif recorder is not None:
            op = Op(
                operators.name(func), need.seconds, (), (), need.workspace, bool(node), pool=pool
            )
            outside = [t for t, v in zip(tensors, read, strict=True) if v and v.number is None]
            self.record(
                op, read, [*rewritten, *fresh], is_ticked, outside, next(filter(None, olds), None)
            )
        if is_ticked:
            self.end_tick(func, sum([block.size for block, _ in fresh]))
        return returned

    def _operands(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[torch.Tensor], list[View | None], list[Value | None], tuple[object, ...]]:
        """The call's tensors, and a key of all that decides what it allocates. A hot path."""
        tensors, key = [], [func]
        views: list[View | None] = []
        read: list[Value | None] = []
        for argument in (*args, *kwargs.values()) if kwargs else args:
            for item in argument if isinstance(argument, (list, tuple)) else (argument,):
                if not isinstance(item, torch.Tensor):
                    key.append(item if isinstance(item, _IN_KEY) else item is None)
                    continue
                view = View(item) if live.is_dense(item) else None
                tensors.append(item)
                views.append(view)
                read.append(self._dense_value(item) if view else None)
                key += view.layout if view else (item.layout, *(p.shape for p in live.parts(item)))
        return tensors, views, read, tuple(key)

    def on_backward(self) -> None:
        if (listener := self.backward_listener()) is not None:
            listener()

    def note_use(self, need: int, pool: int, is_guess: bool = False) -> None:
        self.store.note_plain_peak(0 if is_guess else need, pool)
        self.store.make_room(need, pool, is_guess=is_guess)

    def pool_of(self, place: torch.device | None) -> int:
        return self.store.pools.get(place, 0)  # type: ignore[arg-type]

    def record(
        self,
        op: Op,
        read: Sequence[Value | None],
        made: Sequence[tuple[Block, torch.Tensor]],
        is_ticked: bool,
        outside: Sequence[torch.Tensor] = (),
        reuses: Value | None = None,
    ) -> None:
        recorder = self.recorder
        if recorder is None:
            return
        recorder.recording.nests |= is_ticked and op.name != UNPACK and live.backward_number() >= 0
        for block, tensor in made:
            if block.size or (block.value and block.value.node):
                recorder.made(block, tensor)
        recorder.event(op, read, self.store.tick - 1 if is_ticked else None, outside, reuses)

    def end_tick(self, what: object, made: int) -> None:
        if self.recorder is not None:
            self.recorder.recording.ticks.append((what, made))
        self.store.end_tick(made)

    def value_of(self, tensor: torch.Tensor) -> Value | None:
        """None if it is not a dense tensor."""
        return self._dense_value(tensor) if live.is_dense(tensor) else None

    def _dense_value(self, tensor: torch.Tensor) -> Value:
        storage = tensor.untyped_storage()
        block = self.store.blocks.get(id(storage)) or self._first_seen(tensor, storage)
        value, base = block.value, compat.view_base(tensor)
        base = tensor if base is None else base
        if (
            value is not None
            and value.version is not None
            and value.version != compat.version(tensor)
        ):
            if block.tensor() is base:  # And so the same counter: another thread has written to it.
                self.before_write(tensor, is_late=True)
                value = None
            else:
                value.version = compat.version(tensor)
        block.tensor = weakref.ref(base)
        if value is None:
            value = block.value = Value(storage, block.size, block.pool)
            value.number = block.number
        return value

    def _first_seen(self, tensor: torch.Tensor, storage: Storage) -> Block:
        """What the step's own code has computed between two calls is part of the step."""
        if self.inside is not None and self.inside.allocates_unseen:
            return self.inside.born(self.store.track(storage))  # type: ignore[no-any-return]
        return self.store.track(
            storage,
            self.store.tick > 0 and tensor.grad_fn is not None and not live.is_weight(tensor),
        )

    def source(self, node: Node, tensor: torch.Tensor, value: Value | None) -> int:
        """The number of the input of `node` that has the tensor's data."""
        found: Value | Pin | None = value
        if value is None:
            found = Pin(tensor, None)
        elif value.node is None:
            found = value.pin()
            if found is None:
                found = Pin(tensor, tensor.untyped_storage())
                value.pin = weakref.ref(found)
        assert found is not None
        if found not in node.inputs:
            node.inputs.append(found)
            if type(found) is Value:
                found.readers.append(weakref.ref(node))
        return node.inputs.index(found)

    def new_node(self, op: Any, cost: float, need: int, pool: int) -> Node:
        self._count = self.store.frontier = self._count + 1
        return Node(op, self._count, cost, need, pool)

    def _note(
        self,
        func: Any,
        kind: Traits,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: Sequence[torch.Tensor],
        views: Sequence[View | None],
        read: Sequence[Value | None],
        targets: Sequence[torch.Tensor],
        need: Demand,
        pool: int,
    ) -> Node | None:
        """None if the call cannot be repeated."""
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
                self.disown(value)
        op = functools.partial(_with_grad_mode, func) if kind.needs_grad_mode else func
        node = self.new_node(op, need.seconds, need.made + need.workspace, pool)

        def argument(tensor: torch.Tensor) -> Argument:
            number = numbers[id(tensor)]
            return Argument(self.source(node, tensor, read[number]), views[number])

        named = kwargs and substitute(kwargs, torch.Tensor, argument)
        node.call = replaced(args, torch.Tensor, argument), named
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
        return has_other_type or (is_heavy and compat.kernel_settings() != self.settings)

    def _results(
        self, returned: Any, node: Node | None, first: int, is_blank: bool
    ) -> list[tuple[Block, torch.Tensor]]:
        # FSDP resizes its buffers unseen, so they are allowed for as a whole.
        is_counted = not (is_blank and self.lends_weights and node is None)
        fresh = []
        results = (
            [returned] if type(returned) is torch.Tensor else [*leaves(returned, torch.Tensor)]
        )
        are_dense = all(map(live.is_dense, results))
        node = node if are_dense else None
        for index, result in enumerate(results, start=first):
            for part in (result,) if are_dense else live.parts(result):
                storage = part.untyped_storage()
                if id(storage) not in self.store.blocks:
                    block = self.store.track(storage, is_counted)
                    value = block.value = Value(storage, block.size, block.pool)
                    self.adopt(value, node, index, compat.version(part))
                    value.is_blank, block.tensor = is_blank, weakref.ref(part)
                    fresh.append((block, part))
        return fresh

    def adopt(self, value: Value, node: Node | None, index: int, version: int | None) -> None:
        """Note that `value` is result `index` of `node`."""
        if node is not None:
            store = self.store
            value.node, value.key, value.version = node, (store.tick - 1, index), version
            node.outputs.append((index, weakref.ref(value)))
            if store.guide is not None:
                store.nodes[store.tick - 1] = weakref.ref(node)
                store.settle(value, value.link())

    def before_write(self, tensor: torch.Tensor, is_late: bool = False) -> Value | None:
        """Part the old version from the storage, with a copy if that is the only way to have it."""
        storage = tensor.untyped_storage() if live.is_dense(tensor) else None
        block = self.store.blocks.get(id(storage))
        old = None if block is None else block.value
        if storage is None or block is None or old is None or old.link() is not storage:
            return None
        if old.parcel is not None:
            old.parcel.drop()
            old.parcel = None if is_late else old.parcel
        pin, is_wanted = old.pin(), old.node is not None and self.store.wants(old)
        is_lent = self.lends_weights and not block.size
        twin = None
        if (pin is not None or is_wanted) and not (is_late or is_lent):
            with live.no_dispatch():
                twin = self.store.copy(storage)
        for saver in _savers(old) if is_late else ():
            saver.move_to(None, storage)
        self.store.release(old)
        old.link, old.pin, old.version = gone if twin is None else weakref.ref(twin), gone, None
        if twin is not None and pin is not None:
            pin.tensor, pin.storage = None, twin
            if self.recorder is not None:
                size, now = self.store.blocks[id(twin)].size, len(self.recorder.recording.events)
                self.recorder.reserve(size, now, None, "copies of overwritten inputs")
        if is_wanted:
            self.store.settle(old, twin)
        if is_late:
            block.value = None
        return old

    def _before_reshape(self, tensor: torch.Tensor) -> None:
        with self.lock:
            value, version = self.value_of(tensor), compat.version(tensor)
            if value is not None and value.version == version:
                value.version = version + 1
            if value is not None and (pin := value.pin()) is not None:
                pin.excuse(tensor)

    def rewritten(
        self, tensor: torch.Tensor, node: Node | None, index: int, *, bumps: bool
    ) -> tuple[Block, torch.Tensor]:
        """The storage has a new version. `bumps` says that its counter is about to go up."""
        storage = tensor.untyped_storage()
        block = self.store.blocks[id(storage)]
        self.store.recount(block, storage)
        old, new = block.value, Value(storage, block.size, block.pool)
        assert old is not None
        is_noted = node is not None and index < len(node.written) and old.node is not None
        self.adopt(new, node if is_noted else None, index, compat.version(tensor) + bumps)
        new.is_exposed, block.value = old.is_exposed, new
        block.tensor = weakref.ref(tensor if (base := compat.view_base(tensor)) is None else base)
        if self.recorder is not None:
            self.recorder.freed(block, later=1)
        # Autograd reads a saved tensor as it is by then, unless the counter tells of the change.
        for saver in _savers(old):
            saver.move_to(new, storage)
        return block, tensor

    def let_go(self, storage: Storage, stand_in: Storage) -> None:
        """The notes and the saved tensors that hold `storage` will read `stand_in` instead."""
        block = self.store.blocks.get(id(storage))
        value = None if block is None else block.value
        if value is None or value.node is not None:
            return
        if (pin := value.pin()) is not None:
            pin.tensor, pin.storage = None, stand_in
        for saver in _savers(value):
            saver.move_to(None, stand_in)

    def disown(self, value: Value) -> None:
        """From now on it is only kept or gone, and not made again."""
        value.node, value.is_blank = None, False

    def expose(self, tensor: torch.Tensor) -> None:
        """Code that is not seen may write to the tensor's memory, now or later."""
        with self.lock, live.no_function():
            value = self.value_of(tensor)
            if value is None or value.is_exposed or live.is_weight(tensor):
                return
            if value.node is not None or value.pin() is not None:
                self.before_write(tensor)
                block, _ = self.rewritten(tensor, None, 0, bumps=False)
                self.record(
                    Op("raw access", 0.0, recomputable=False),
                    [value],
                    [(block, tensor)],
                    False,
                    (),
                    value,
                )
                value = block.value
            assert value is not None
            value.is_exposed = True

    def forget(self) -> None:
        """Python is about to run unwatched, and may change whatever it can reach."""
        self.mind_sensitive()
        for block in list(self.store.blocks.values()):
            value, storage = block.value, block()
            if value is not None and value.node is None and value.pin() and _is_small(storage):
                continue  # Such as batch norm's statistics, which a later call may move on.
            block.value = None
            if (
                value is None
                or value.node is None
                or storage is None
                or value.link() is not storage
            ):
                continue
            if live.is_shared(storage):
                if value.parcel is not None:
                    value.parcel.drop()
                counters = (block.tensor(), *(saver.counter for saver in _savers(value)))
                counter = next((tensor for tensor in counters if tensor is not None), None)
                with live.no_dispatch(), live.no_function():
                    value.link = gone if counter is None else Escaped(storage, counter)

    def mind_sensitive(self) -> None:
        """The last operator's result has its autograd node only now."""
        if self._sensitive is not None:
            (result, *room), self._sensitive = self._sensitive, None
            with live.no_function():
                base = compat.view_base(result)
                node = (result if base is None else base).grad_fn
            if node is not None:
                unwatched.mark(self, node, *room)

    def count_gradients(self, gradients: Any, name: str = "gradient") -> None:
        """Those that were made unwatched, as by code outside the model."""
        with self.lock, live.no_function():
            for part in (p for g in leaves(gradients, torch.Tensor) for p in live.parts(g)):
                if id(storage := part.untyped_storage()) not in self.store.blocks:
                    made = [(self.store.track(storage), part)]
                    self.record(Op(name, 0.0, recomputable=False), (), made, False)


def _savers(value: Value) -> list[Any]:
    return [saver for saver in (reference() for reference in value.savers) if saver is not None]


def _with_grad_mode(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.enable_grad():
        return op(*args, **kwargs)


def _is_small(storage: Storage | None) -> bool:
    return storage is not None and storage.nbytes() <= 1 << 16
