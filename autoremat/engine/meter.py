"""Counts the memory of a step that belongs to none of its plans."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from autoremat.compat import dtensors, live
from autoremat.devices import Device
from autoremat.ir.spec import leaves, substitute
from autoremat.runtime.tape import demands

Room = Callable[[int], None]


class Meter(live.QuickMode, live.Transparent):
    """Knows the storages that it was told of, and those made while it is on, until they are freed.

    It has no finalizers, in which a Ctrl-C would be lost.
    """

    def __init__(self, device: Device, make_room: Room, free_up: Room) -> None:
        """`make_room` hears what each operator is about to take, and `free_up` a guess at that."""
        super().__init__()
        self._device, self._make_room = device, weakref.WeakMethod(make_room)
        self._free_up = weakref.WeakMethod(free_up)
        self.largest = 0
        """The most that one operator has taken."""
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
            need = self._need(func, args, kwargs, given)
            self.largest = max(self.largest, need)
            if (make_room := self._make_room()) is not None:
                make_room(need)
            returned = func(*args, **kwargs)
            old = {part.untyped_storage() for part in given}
            for part in (p for t in leaves(returned, torch.Tensor) for p in live.parts(t)):
                if part.untyped_storage() not in old:
                    self.add(part)
        return returned

    def _need(
        self, op: Any, args: Sequence[Any], kwargs: Any, given: Sequence[torch.Tensor]
    ) -> int:
        """Its results and its workspace, for which the first call of its kind is measured."""
        if any(tensor.device != self._device.place for tensor in given if tensor.dim()):
            return demands.on_paper(op, (args, kwargs), self._device)[0] or 0
        layouts = substitute((args, kwargs), torch.Tensor, _layout)
        key = op, self._device, repr(layouts)
        found = demands.known.get(key) or demands.demand(
            op, (args, kwargs), key, given, self._device, self._free_up() or (lambda _: None)
        )
        return found.made * (1 + found.is_guess) + found.workspace  # Other values may make more.


def _layout(tensor: torch.Tensor) -> object:
    return [(part.shape, part.stride(), part.dtype) for part in live.parts(tensor)]
