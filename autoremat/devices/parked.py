"""A frozen weight that lives in host memory or in a file, and acts as a tensor of a device.

Its views are parked too. Any other operator gets a copy on the device, and what it writes to that
goes back. A plan does the fetching itself, ahead of time.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autoremat import compat
from autoremat.compat import streaming
from autoremat.devices.device import HOST
from autoremat.devices.homes import Fetch, Home, residents
from autoremat.devices.pool import Pool
from autoremat.ir import operators
from autoremat.ir.spec import Spec, leaves, substitute, view_specs

aten = torch.ops.aten
_NO_ADDRESS = "This weight is parked, so it has no memory on the device. Pass a clone of it."
_shelves: Any = WeakIdKeyDictionary()
"""For each weight that has left its home, the pool that had it."""


class _Weight(Tensor):
    """Mixed into a weight's own class, whose name and attributes it keeps.

    One that has left its home goes back there when it is given parked data again, as when a model
    has been moved to the CPU and returns.
    """

    __torch_function__ = compat.NO_TORCH_FUNCTION  # type: ignore[assignment]
    plain: type[Tensor] = Tensor
    """The class that it had."""

    @property
    def data(self) -> Any:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        """It then shares its memory with `value`, unless that is a cast of it."""
        if isinstance(self, Parked) and value.dtype != self.dtype and value.device == self.device:
            value = _at_home(Parked, value, self.home.shelf)
        if isinstance(value, Parked) and not self.requires_grad:
            if (value.home, value.spec) != (vars(self).get("home"), vars(self).get("spec")):
                streaming.become(self, _made(_mixed(Parked, self.plain), value.home, value.spec))
        elif isinstance(self, Parked):
            _shelves[self] = self.home.shelf
            self._leave(value.detach().as_subclass(_mixed(_Weight, self.plain)))
        else:
            Tensor.data.__set__(self, value.clone() if isinstance(value, Parked) else value)  # type: ignore[attr-defined]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A quantised weight's own method would wrap the result again."""
        place, dtype = compat.target_of(*args, **kwargs)
        is_move = dtype in (None, self.dtype) and not (kwargs.get("copy") or self.requires_grad)
        if is_move and place is not None and place.type != self.device.type:
            place = torch.empty(0, device=place).device
            if isinstance(self, Parked) and place == HOST:
                self.home.is_lent = True  # Saving would otherwise hold a copy of every weight.
                return self.on_host()
            shelf = None if isinstance(self, Parked) else _shelves.get(self)
            if shelf is not None and shelf.place == place:
                return _at_home(Parked, self, shelf)
        return Tensor.to(self, *args, **kwargs)

    def cpu(self, *args: Any, **kwargs: Any) -> Any:
        return self.to(HOST)

    def cuda(self, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self.to("cuda" if device is None else device)


class Parked(_Weight):
    """A tensor without data on its device."""

    is_parked = True
    home: Home
    spec: Spec
    """Its offset is from the start of its home."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if operators.is_view(func) and isinstance(first, Parked):
            # In inference mode, calls such as `reshape` arrive before they are known to be views.
            if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                return parts
            specs = view_specs(func, first.spec, args[1:], kwargs)
            return substitute(specs, Spec, functools.partial(_made, Parked, first.home))
        if operators.has_tag(func, torch.Tag.inplace_view):
            raise RuntimeError(f"{func} cannot change a parked weight. Call it on a clone.")
        if func is aten._to_copy.default and kwargs.get("device") == HOST != first.spec.device:
            return func(first.on_host(), **kwargs)
        if operators.name(func).startswith("_foreach") and len(first) > 1:  # One weight at a time.
            each = (
                [x[n : n + 1] if type(x) is list else x for x in args] for n in range(len(first))
            )
            made = [func(*one, **kwargs) for one in each]
            return made[0] and [result for [result] in made]
        return _on_copies(func, tuple(args), kwargs)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, is_trained: bool) -> None:
        self.requires_grad_(is_trained)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """A weight that is to be trained moves to the device."""
        if requires_grad:
            with compat.no_torch_function():
                self._leave(self.clone().as_subclass(self.plain).requires_grad_())
        return self

    def on_host(self) -> Tensor:
        """Its own memory, which must only be read."""
        with compat.no_torch_function(), compat.real_tensors():
            return self.spec.view_of(self.home.on_host.view(self.spec.dtype))

    def untyped_storage(self) -> torch.UntypedStorage:
        """Libraries save these bytes, and tell tied weights by their address."""
        with compat.no_torch_function():
            return self.home.on_host.untyped_storage()

    def data_ptr(self) -> int:
        return self.untyped_storage().data_ptr() + self.spec.offset * self.spec.dtype.itemsize

    def numpy(self, *, force: bool = False) -> Any:
        """NumPy could write where no copy on the device would hear of it."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def share_memory_(self) -> Any:
        return self

    def __format__(self, style: str) -> str:
        return format(self.item(), style) if not self.dim() else repr(self)

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parked for {self.spec.device}:\n{self.on_host()!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As the tensor that it was in host memory."""
        plain = self.on_host().as_subclass(self.plain)
        vars(plain).update(self._attributes())
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if id(self.home) not in memo:
            memo[id(self.home)] = Home(self.home.shelf, self.home.on_host.clone())
            memo[id(self.home)].is_lent = False
        twin = memo[id(self)] = _made(type(self), memo[id(self.home)], self.spec)
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("home", "spec")}

    def _leave(self, values: Tensor) -> None:
        streaming.become(self, values)
        del self.home, self.spec


def is_parked(tensor: Tensor) -> bool:
    """Also true of a tensor on the meta device that an estimate takes to be."""
    return getattr(tensor, "is_parked", False)


def send_home(weight: Tensor, shelf: Pool) -> None:
    """Park it in place, so that all that refers to it still does."""
    plain = getattr(weight, "plain", type(weight))
    streaming.become(weight, _at_home(_mixed(Parked, plain), weight, shelf))


def fetch(weight: Parked) -> Fetch:
    """The operator of a plan that starts a weight's copy."""
    return Fetch(weight.home, weight.spec)


def resident(weight: Parked) -> Tensor:
    """Its copy on the device, which stays there for later steps."""
    return Fetch(weight.home, weight.spec, stays=True).take()


@functools.cache
def _mixed(mixin: Any, kind: type[Tensor]) -> Any:
    return mixin if kind is Tensor else type(kind.__name__, (mixin, kind), {"plain": kind})


def _at_home(kind: type[Parked], values: Tensor, shelf: Pool) -> Parked:
    spec = Spec.of(values)._replace(device=shelf.place)
    flat = values.detach().as_subclass(Tensor).as_strided([spec.extent], [1]).view(torch.uint8)
    return _made(kind, Home(shelf, flat), spec)


def _made(kind: type[Parked], home: Home, spec: Spec) -> Parked:
    tensor: Parked = streaming.without_data(kind, spec, _NO_ADDRESS)
    tensor.home, tensor.spec = home, spec
    return tensor


def _on_copies(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    weights = {id(weight): weight for weight in leaves((args, kwargs), Parked)}
    # Collectives do not say what they write to, and do it later.
    is_shared = func.namespace == "c10d"
    written = [*leaves(args[0] if is_shared else operators.written(func, args, kwargs), Parked)]
    for weight in written:
        residents(weight.spec.device).trim(0)
    copies = {key: weight.home.values(weight.spec) for key, weight in weights.items()}
    args, kwargs = substitute((args, kwargs), Parked, lambda weight: copies[id(weight)])
    returned = func(*args, **kwargs)
    for work in leaves(returned, torch.ScriptObject) if is_shared else ():
        work.wait()
    for weight in written:
        weight.home.write(weight.spec, copies[id(weight)])
    originals = {id(copies[id(weight)]): weight for weight in written}
    return substitute(returned, Tensor, lambda tensor: originals.get(id(tensor), tensor))
