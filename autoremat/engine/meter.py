"""Counts the memory of a step that belongs to none of its plans."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from autoremat.compat import dtensors, live
from autoremat.devices import Device
from autoremat.ir.spec import leaves
from autoremat.runtime.tape import demands


class Meter(live.QuickMode, live.Transparent):
    """Knows the storages that it was told of, and those made while it is on, until they are freed.

    It has no finalizers, in which a Ctrl-C would be lost.
    """

    def __init__(self, device: Device, make_room: Callable[[int], None]) -> None:
        """`make_room` hears what each operator is about to allocate."""
        super().__init__()
        self._device, self._make_room = device, weakref.WeakMethod(make_room)
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self.at_most = 0
        """Their bytes, counting those that have been freed since `storages` was last asked."""

    def add(self, tensor: torch.Tensor) -> None:
        for part in live.parts(dtensors.local(tensor)):
            storage = part.untyped_storage()
            self._storages.append(weakref.ref(storage))
            self.at_most += self.bytes_of([storage])

    def discard(self, tensor: torch.Tensor) -> None:
        """Only for the latest one."""
        if self._storages and self._storages[-1]() is tensor.untyped_storage():
            self._storages.pop()

    def storages(self) -> set[torch.UntypedStorage]:
        alive = {storage for each in self._storages if (storage := each()) is not None}
        self._storages, self.at_most = [*map(weakref.ref, alive)], self.bytes_of(alive)
        return alive

    def bytes_of(self, storages: Iterable[torch.UntypedStorage]) -> int:
        device = self._device
        counted = (s for s in storages if s.device.type == device.place.type)
        return sum(device.footprint(storage.nbytes()) for storage in counted)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if types and any(map(live.has_own_dispatch, types)):
            return NotImplemented  # The subclass comes back with its plain tensors.
        if demands.traits(func).is_free:
            return func(*args, **kwargs)
        with live.no_function():
            given = [
                p for tensor in leaves((args, kwargs), torch.Tensor) for p in live.parts(tensor)
            ]
            need = demands.on_paper(func, (args, kwargs), self._device)[0]
            if (make_room := self._make_room()) is not None:
                make_room(need or 0)
            returned = func(*args, **kwargs)
            old = {part.untyped_storage() for part in given}
            for part in (p for t in leaves(returned, torch.Tensor) for p in live.parts(t)):
                if part.untyped_storage() not in old:
                    self.add(part)
        return returned
