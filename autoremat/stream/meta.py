"""Runs a function on the meta device, for the sizes of its results and of its temporaries."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.ir.spec import leaves, substitute


def run(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> tuple[Any, int]:
    """Its results, and the most bytes that it has held."""
    args, counter = substitute(args, torch.Tensor, _on_meta), _Counter()
    with _OnMeta(), counter:
        made = function(*args, **kwargs)
    return made, counter.peak


class _OnMeta(torch.overrides.TorchFunctionMode):
    """Makes each call on the meta device, whatever its tensors are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = substitute((tuple(args), kwargs or {}), torch.Tensor, _on_meta)
        return func(*args, **kwargs)


class _Counter(compat.TorchDispatchMode):
    """Counts the storages that operators make."""

    def __init__(self) -> None:
        super().__init__()
        self._alive, self.peak = weakref.WeakSet[torch.UntypedStorage](), 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **kwargs or {})
        given = {tensor.untyped_storage() for tensor in leaves((args, kwargs), torch.Tensor)}
        self._alive |= {tensor.untyped_storage() for tensor in leaves(made, torch.Tensor)} - given
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return made


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    with compat.no_torch_function():
        shape, dtype = tensor.shape, tensor.dtype
        return tensor if tensor.is_meta else torch.empty(shape, dtype=dtype, device="meta")
