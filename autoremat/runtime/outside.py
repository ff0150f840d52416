"""Follows a model's outputs through the code that makes a loss of them, to see what that takes.

No mode may stay on once the model has returned. So until the backward pass each output is of a
subclass, which hears of every function that is applied to it, and passes on to the results.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import Device
from autoremat.ir import operators
from autoremat.ir.spec import leaves
from autoremat.runtime.tape import demands

_SELECTIONS = frozenset({"index", "masked_select", "nonzero", "_unique2"})
"""Their sizes depend on data, but are at most about their operands'."""
_UNSEEN = 12
_followed: WeakIdKeyDictionary = WeakIdKeyDictionary()


class Need(NamedTuple):
    lasting: int = 0
    """The gradients of weights outside the model."""
    passing: int = 0
    is_open_ended: bool = False
    """Whether the operator that is about to run cannot tell what it will allocate."""


class Outside(live.QuickMode):
    def __init__(self, device: Device, make_room: Callable[[Need], None]) -> None:
        super().__init__()
        self._device, self._make_room = device, weakref.WeakMethod(make_room)
        self.need, self.is_over = Need(), False
        self._alive: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._alive, self._largest = weakref.WeakKeyDictionary(), 0
        self._weights: dict[int, int] = {}
        self._unseen = 0

    def follow(self, tree: Any) -> None:
        is_inside = not torch.is_grad_enabled()  # A custom function's forward, or a metric.
        for tensor in () if self.is_over else leaves(tree, torch.Tensor):
            if type(tensor) is torch.Tensor and (tensor.grad_fn or is_inside) and tensor.dim():
                _followed[tensor], tensor.__class__ = self, _Followed

    def end(self) -> None:
        self.is_over = True
        self.let_go()

    def let_go(self) -> None:
        let_go([tensor for tensor, owner in list(_followed.items()) if owner is self])

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_over or demands.traits(func).is_free or any(map(live.has_own_dispatch, types)):
            return func(*args, **kwargs)
        tensors = [*leaves((args, kwargs), torch.Tensor)]
        need = demands.on_paper(func, (args, kwargs), self._device)[0]
        if need is None and operators.name(func) not in _SELECTIONS:
            self._tell(0, is_open_ended=True)
        for weight in filter(live.is_weight, tensors):
            if weight.requires_grad:
                self._weights[id(weight.untyped_storage())] = weight.nbytes
        self._tell(need or 0)
        returned = func(*args, **kwargs)
        old = {part.untyped_storage() for tensor in tensors for part in live.parts(tensor)}
        for part in (p for tensor in leaves(returned, torch.Tensor) for p in live.parts(tensor)):
            if (storage := part.untyped_storage()) not in old and part.device == self._device.place:
                self._alive[storage] = self._device.footprint(storage.nbytes())
                self._largest = max(self._largest, self._alive[storage])
        self._tell(2 * self._largest)  # For the backward: a result's gradient, and as much again.
        return returned

    def _tell(self, more: int, is_open_ended: bool = False) -> None:
        seen = sum(self._alive.values()) + more
        if not torch.is_grad_enabled():
            # A custom function also makes tensors from labels and from nothing, which go unseen.
            self._unseen = max(self._unseen, seen // _UNSEEN)
        passing = max(self.need.passing, seen + self._unseen)
        self.need = Need(sum(self._weights.values()) + self._unseen, passing)
        if (make_room := self._make_room()) is not None:
            make_room(self.need._replace(is_open_ended=is_open_ended))


def let_go(tree: Any) -> list[tuple[torch.Tensor, Outside | None]]:
    """Make these plain tensors again, and say who followed each."""
    found = [*leaves(tree, _Followed)] if _followed else []
    for tensor in found:
        tensor.__class__ = torch.Tensor
    return [(tensor, _followed.pop(tensor, None)) for tensor in found]


class _Followed(torch.Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        found = [] if torch.compiler.is_compiling() else let_go((args, kwargs))
        if not found:
            with live.no_subclass():
                return func(*args, **(kwargs or {}))
        owners = [owner for _, owner in found if owner is not None]
        if getattr(func, "__name__", "") in ("backward", "grad"):
            owners.clear()  # Under a mode, some derivatives take other formulas.
        elif owners and live.backward_number() >= 0:  # A custom function has saved it.
            live.enter_for_this_node(owners.pop(), None)
            owners.clear()
        is_counted = owners and owners[0] not in compat.dispatch_modes()
        try:
            with owners[0] if is_counted else contextlib.nullcontext():
                returned = func(*args, **(kwargs or {}))
        finally:
            for tensor, owner in found:
                if owner is not None:
                    owner.follow(tensor)
        if is_counted:
            owners[0].follow(returned)
        return returned
