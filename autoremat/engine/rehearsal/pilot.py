"""Watches a real forward pass for what it overwrites, so that it can be undone."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import randomness
from autoremat.engine.rehearsal.edits import Edits
from autoremat.ir import operators
from autoremat.ir.spec import leaves


class NothingSaved(RuntimeError):
    """The forward pass runs a backward of its own, so it has to be watched with `saves`."""


class Pilot(live.QuickMode):
    """Unless it `saves` for a backward pass, it runs in about the memory of inference."""

    def __init__(self, saves: bool) -> None:
        super().__init__()
        self._saves = saves
        self._fresh: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._states: list[tuple[torch.Generator, torch.Generator]] = []
        self._edits = Edits(self._is_old)

    @property
    def generators(self) -> list[torch.Generator]:
        return [generator for generator, _ in self._states]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack), self._edits, self:
            yield

    def protect(self, tensors: Iterable[torch.Tensor]) -> None:
        """Have `restore` put these back, whether or not a write to them is seen."""
        self._tensors += [(compat.unversioned(t), t.detach().clone()) for t in tensors]

    def restore(self) -> None:
        """Put back the tensors and generators from before the pass."""
        self._edits.undo()
        for tensor, copy in reversed(self._tensors):
            tensor.copy_(copy)
        for generator, saved in reversed(self._states):
            generator.set_state(saved.get_state())

    def __torch_dispatch__(
        self, func: compat.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with compat.no_torch_function():
            for tensor in filter(self._is_old, _dense(operators.written(func, args, kwargs))):
                self._edits.save(tensor)  # The operator may resize it.
                self.protect([tensor])
            for generator in leaves((args, kwargs), torch.Generator):
                self._states.append((generator, randomness.save(generator)))
            returned = func(*args, **kwargs)
            old = [] if func is torch.ops.aten.lift_fresh.default else _dense((args, kwargs))
            storages = {tensor.untyped_storage() for tensor in _dense(returned)}
            self._fresh.update(storages - {tensor.untyped_storage() for tensor in old})
            return returned

    def _is_old(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() not in self._fresh

    def _pack(self, tensor: torch.Tensor) -> torch.Tensor | None:
        with compat.no_torch_function():
            return tensor.detach() if self._saves else None


def _unpack(saved: torch.Tensor | None) -> torch.Tensor:
    if saved is None:
        raise NothingSaved("a backward pass went through a trial run that autoremat made")
    return saved


def _dense(tree: Any) -> list[torch.Tensor]:
    return [tensor for tensor in leaves(tree, torch.Tensor) if live.is_dense(tensor)]
