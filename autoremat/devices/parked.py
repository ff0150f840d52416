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

from autoremat import compat
from autoremat.compat import streaming
from autoremat.devices.device import HOST
from autoremat.devices.homes import Fetch, Home, residents
from autoremat.devices.pool import Pool
from autoremat.ir import operators
from autoremat.ir.spec import Spec, leaves, substitute, view_specs

aten = torch.ops.aten
_NO_ADDRESS = "This weight is parked, so it has no memory on the device. Pass a clone of it."


class Parked(Tensor):
    """Mixed into the weight's own class, whose name and attributes it keeps."""

    __torch_function__ = compat.NO_TORCH_FUNCTION  # type: ignore[assignment]
    is_parked = True
    plain: type[Tensor] = Tensor
    """The class that it had."""
    home: Home
    spec: Spec
    """Its offset is from the start of its home."""

    # A quantised weight's own methods would wrap the result again.
    to, cpu, cuda = Tensor.to, Tensor.cpu, Tensor.cuda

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
        return _on_copies(func, tuple(args), kwargs)

    @property
    def data(self) -> Any:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        """It then shares its memory with `value`, and so is parked only if that is."""
        if not isinstance(value, Parked):
            self._become(Tensor.detach(value).as_subclass(self.plain))
        elif (value.home, value.spec) != (self.home, self.spec):
            streaming.become(self, _made(type(self), value.home, value.spec))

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
                self._become(self.clone().as_subclass(self.plain).requires_grad_())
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
        array = (self.on_host() if self.spec.device == HOST else self.clone()).numpy(force=force)
        array.flags.writeable = False
        return array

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
        twin = memo[id(self)] = _made(type(self), memo[id(self.home)], self.spec)
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("home", "spec")}

    def _become(self, plain: Tensor) -> None:
        streaming.become(self, plain)
        del self.home, self.spec


def is_parked(tensor: Tensor) -> bool:
    """Also true of a tensor on the meta device that an estimate takes to be."""
    return getattr(tensor, "is_parked", False)


def send_home(weight: Tensor, shelf: Pool) -> None:
    """Park it in place, so that all that refers to it still does."""
    spec = Spec.of(weight)._replace(device=shelf.place)
    flat = weight.detach().as_subclass(Tensor).as_strided([spec.extent], [1]).view(torch.uint8)
    streaming.become(weight, _made(_class_for(type(weight)), Home(shelf, flat), spec))


def fetch(weight: Parked) -> Fetch:
    """The operator of a plan that starts a weight's copy."""
    return Fetch(weight.home, weight.spec)


def resident(weight: Parked) -> Tensor:
    """Its copy on the device, which stays there for later steps."""
    return Fetch(weight.home, weight.spec, stays=True).take()


@functools.cache
def _class_for(kind: type[Tensor]) -> type[Parked]:
    return Parked if kind is Tensor else type(kind.__name__, (Parked, kind), {"plain": kind})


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
