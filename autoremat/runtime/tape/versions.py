"""Follows which version each storage holds, through writes that are seen and ones that are not."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import live
from autoremat.ir.operators import Observed
from autoremat.ir.spec import leaves
from autoremat.runtime.tape import notes
from autoremat.runtime.tape.notes import Block, Escaped, Storage, TapeNode, TapeValue, base_of, gone
from autoremat.runtime.tape.store import Store

SMALL = 1 << 16
"""The bytes of a storage that is cheap to copy."""


class Versions:
    """Keeps the `TapeValue` of each of the store's blocks true to what the storage holds."""

    def __init__(self, store: Store) -> None:
        self.store, self.lock = store, threading.RLock()
        self.lends_weights = False
        """Whether FSDP frees and refills the weights, which is no change to them."""
        self.on_unseen: Callable[[Block], Block] | None = None
        """Hears of each new storage while compiled code runs, which allocates unseen."""

    def value_of(self, tensor: torch.Tensor) -> TapeValue | None:
        """None if it is not a dense tensor."""
        return self.dense_value(tensor) if live.is_dense(tensor) else None

    def dense_value(self, tensor: torch.Tensor) -> TapeValue:
        storage = tensor.untyped_storage()
        block = self.store.blocks.get(id(storage)) or self._first_seen(tensor, storage)
        value, base = block.value, base_of(tensor)
        expected = None if value is None else value.version
        if value is not None and expected is not None and expected != compat.version(tensor):
            if block.tensor() is base:  # And so the same counter: another thread has written to it.
                self.before_write(tensor, is_late=True)
                value = None
            else:
                value.version = compat.version(tensor)
        block.tensor = weakref.ref(base)
        if value is None:
            value = block.value = TapeValue(storage, block.size, block.pool)
            value.root = block.root
        return value

    def _first_seen(self, tensor: torch.Tensor, storage: Storage) -> Block:
        """What the step's own code has computed between two calls is part of the step."""
        if self.on_unseen is not None:
            return self.on_unseen(self.store.track(storage))
        is_own = self.store.tick > 0 and tensor.grad_fn is not None and not live.is_weight(tensor)
        return self.store.track(storage, is_own)

    def results(
        self, returned: Any, node: TapeNode | None, first: int, is_blank: bool
    ) -> list[tuple[Block, torch.Tensor]]:
        """Track the new storages in `returned`, which are the results of `node` from `first` on."""
        # FSDP resizes its buffers unseen, so they are allowed for as a whole.
        is_counted = not (is_blank and self.lends_weights and node is None)
        fresh = []
        is_single = type(returned) is torch.Tensor
        results = [returned] if is_single else [*leaves(returned, torch.Tensor)]
        are_dense = all(map(live.is_dense, results))
        node = node if are_dense else None
        for index, result in enumerate(results, start=first):
            for part in (result,) if are_dense else live.parts(result):
                storage = part.untyped_storage()
                if id(storage) not in self.store.blocks:
                    block = self.store.track(storage, is_counted)
                    value = block.value = TapeValue(storage, block.size, block.pool)
                    self.adopt(value, node, index, compat.version(part))
                    value.is_blank, block.tensor = is_blank, weakref.ref(part)
                    fresh.append((block, part))
        return fresh

    def adopt(
        self, value: TapeValue, node: TapeNode | None, index: int, version: int | None
    ) -> None:
        """Note that `value` is result `index` of `node`."""
        if node is not None:
            store = self.store
            value.node, value.key, value.version = node, (store.tick - 1, index), version
            node.outputs[index] = weakref.ref(value)
            if store.guide is not None:
                store.nodes[store.tick - 1] = weakref.ref(node)
                store.settle(value, value.link())

    def before_write(self, tensor: torch.Tensor, is_late: bool = False) -> TapeValue | None:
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
            if (recorder := self.store.recorder) is not None:
                size = self.store.blocks[id(twin)].size
                recorder.reserve(size, recorder.next_number(), None, "copies of overwritten inputs")
        if is_wanted:
            self.store.settle(old, twin)
        if is_late:
            block.value = None
        return old

    def before_reshape(self, tensor: torch.Tensor) -> None:
        with self.lock:
            value, version = self.value_of(tensor), compat.version(tensor)
            if value is not None and value.version == version:
                value.version = version + 1
            if value is not None and (pin := value.pin()) is not None:
                pin.excuse(tensor)

    def rewritten(
        self, tensor: torch.Tensor, node: TapeNode | None, index: int, *, bumps: bool
    ) -> tuple[Block, torch.Tensor]:
        """The storage has a new version. `bumps` says that its counter is about to go up."""
        storage = tensor.untyped_storage()
        block = self.store.blocks[id(storage)]
        self.store.recount(block, storage)
        old, new = block.value, TapeValue(storage, block.size, block.pool)
        assert old is not None
        is_noted = node is not None and index < len(node.written) and old.node is not None
        self.adopt(new, node if is_noted else None, index, compat.version(tensor) + bumps)
        new.is_exposed, block.value = old.is_exposed, new
        block.tensor = weakref.ref(base_of(tensor))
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

    def expose(self, tensor: torch.Tensor) -> None:
        """Code that is not seen may write to the tensor's memory, now or later."""
        with self.lock, compat.no_torch_function():
            value = self.value_of(tensor)
            if value is None or value.is_exposed or live.is_weight(tensor):
                return
            if value.node is not None or value.pin() is not None:
                self.before_write(tensor)
                block, _ = made = self.rewritten(tensor, None, 0, bumps=False)
                if (recorder := self.store.recorder) is not None:
                    recorder.add(Observed("raw access"), [(value, None)], [made], overwritten=value)
                value = block.value
            assert value is not None
            value.is_exposed = True

    def forget(self) -> None:
        """Python is about to run unwatched, and may change whatever it can reach."""
        for block in list(self.store.blocks.values()):
            value, storage = block.value, block()
            is_small = storage is not None and storage.nbytes() <= SMALL
            if is_small and value is not None and value.node is None and value.pin():
                continue  # Such as batch norm's statistics, which a later call may move on.
            block.value = None
            if value is None or value.node is None or storage is None:
                continue
            if value.link() is storage and live.is_shared(storage):
                if value.parcel is not None:
                    value.parcel.drop()
                counters = (block.tensor(), *(saver.counter for saver in _savers(value)))
                counter = next((tensor for tensor in counters if tensor is not None), None)
                with live.no_dispatch(), compat.no_torch_function():
                    value.link = gone if counter is None else Escaped(storage, counter)

    def count_gradients(self, gradients: Any, name: str = "gradient") -> None:
        """Those that were made unwatched, as by code outside the model."""
        with self.lock, compat.no_torch_function():
            for part in notes.dense_parts(gradients):
                if id(storage := part.untyped_storage()) not in self.store.blocks:
                    block = self.store.track(storage)
                    if self.store.recorder is not None:
                        self.store.recorder.add(Observed(name), made=[(block, part)])


def _savers(value: TapeValue) -> list[Any]:
    return [saver for saver in (reference() for reference in value.savers) if saver is not None]
