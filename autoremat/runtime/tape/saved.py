"""What autograd is given in place of each tensor that it saves."""

from __future__ import annotations

import weakref

import torch

from autoremat import compat
from autoremat.compat import live
from autoremat.ir.operators import Observed
from autoremat.passes.capture.exits import modified_error
from autoremat.passes.lowering.taped import UNPACK
from autoremat.runtime.tape.notes import Storage, TapeValue, View, gone
from autoremat.runtime.tape.watcher import Watcher

_UNPACKING = Observed(UNPACK)


class Saved:
    """Saved-tensor hooks turn autograd's own check for changes in place off, so this makes it."""

    __slots__ = (
        "__weakref__", "_leaf", "_storage", "_version", "_view", "_watcher", "counter", "value",
    )  # fmt: skip

    def __init__(self, watcher: Watcher, tensor: torch.Tensor) -> None:
        self._watcher = watcher
        self._storage: Storage | None = None
        self._view: View | None = None
        self.value: TapeValue | None = None
        self._leaf: tuple[torch.Tensor, weakref.ref[Storage]] | None = None
        """Autograd saves a leaf itself, and so reads whatever its `data` is set to later."""
        with watcher.lock, compat.no_torch_function():
            value = watcher.versions.value_of(tensor)
            self._version = compat.version(tensor)
            if value is None:
                self.counter = tensor.detach()
                return
            value.disown_if_blank()
            with live.no_dispatch():
                self._view = View(tensor)
                self.counter = self._view.counter(tensor)
            storage = tensor.untyped_storage()
            if tensor.is_leaf and (value.node is None or _is_held(tensor)):
                self._leaf = tensor, weakref.ref(storage)
            self.move_to(value, storage)

    def move_to(self, value: TapeValue | None, storage: Storage) -> None:
        """Stand for `value`, which is in `storage`."""
        store, old = self._watcher.store, self.value
        is_kept = value is None or value.node is None
        self.value, self._storage = value, storage if is_kept else None
        if value is not None:
            value.savers.append(weakref.ref(self))
            if not is_kept and len(value.savers) == 1:
                store.count_saved(value, 1)
                store.settle(value, storage)
        if old is not None:
            self._leave(old)

    def __del__(self) -> None:
        if not hasattr(self, "value"):  # Ctrl-C has come before it was made.
            return
        if self.value is not None:
            self._leave(self.value)
        if self._watcher.store.recorder is not None:
            self._watcher.store.recorder.unpacked.clear()

    def _leave(self, value: TapeValue) -> None:
        value.savers = [saver for saver in value.savers if saver() not in (None, self)]
        if not value.savers and value.key is not None:
            self._watcher.store.settle(value, value.held)
            self._watcher.store.count_saved(value, -1)

    def unpacked(self) -> torch.Tensor:
        watcher, value = self._watcher, self.value
        with watcher.lock, compat.no_torch_function():
            if compat.version(self.counter) != self._version:
                shown = self.counter if self._view is None else self._view.on_meta()
                raise modified_error(shown, self._version, compat.version(self.counter))
            if self._view is None:
                return self.counter
            if not watcher.store.in_backward and live.backward_number() >= 0:
                watcher.on_backward()
            with live.no_dispatch():
                storage, leaf = self._storage, self._leaf
                if leaf is not None and leaf[0].untyped_storage() is not leaf[1]():
                    return leaf[0].detach()
                if storage is None:
                    assert value is not None
                    watcher.store.streams.enter()
                    storage = self._bring_back(value)
                    watcher.store.streams.leave()
                elif value is not None and value.pin() and value.size and _may_overwrite():
                    storage = watcher.store.copy(storage)
                return self._view.on(storage)

    def _bring_back(self, value: TapeValue) -> Storage:
        store, recorder = self._watcher.store, self._watcher.store.recorder
        if recorder is not None:
            recorder.note_released()
        store.frontier = value.node.number if value.node else store.frontier
        store.begin_tick(UNPACK)
        storage = store.bring(value)
        if recorder is not None:
            recorder.add(_UNPACKING, [(value, None)])
            recorder.unpacked.append((compat.running_sequence_number(), value.root))
        store.end_tick(UNPACK, 0)
        value.version = None
        if not _may_overwrite():
            store.blocks[id(storage)].value = value
        elif len(value.savers) > 1:
            return store.copy(storage)
        else:
            store.release(value)
            value.link = gone
        return storage


def _is_held(leaf: torch.Tensor) -> bool:
    """By its module or by autograd, so that holding it too costs nothing."""
    return leaf.requires_grad or isinstance(leaf, torch.nn.Parameter)


def _may_overwrite() -> bool:
    """A custom function's backward may run a kernel that writes into what it has saved."""
    function = live.function_of(live.running_node())
    return function is not None and not live.is_torchs(function)
