"""Changes to a tensor object rather than to its memory, which the dispatcher does not see."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autoremat import compat

_EDITS = frozenset(
    {
        "__set__",
        "register_hook",
        "register_post_accumulate_grad_hook",
        "requires_grad_",
        *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "t_", "unsqueeze_"),
    }
)


def _hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    return [compat.tensor_hooks(tensor) or {}, compat.accumulation_hooks(tensor) or {}]


class _Saved:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self._data = tensor, compat.unversioned(tensor)
        self._requires_grad, self._grad = tensor.requires_grad, tensor.grad
        self._hooks = [dict(hooks) for hooks in _hooks(tensor)]

    def is_same(self) -> bool:
        tensor = self.tensor
        return (
            tensor.is_set_to(self._data)
            and tensor.requires_grad == self._requires_grad
            and tensor.grad is self._grad
            and _hooks(tensor) == self._hooks
        )

    def put_back(self) -> None:
        tensor = self.tensor
        tensor.data = self._data
        tensor.requires_grad_(self._requires_grad).grad = self._grad
        for hooks, saved in zip(_hooks(tensor), self._hooks, strict=True):
            for key in set(hooks) - set(saved):
                del hooks[key]


class Edits(TorchFunctionMode):
    """Notes such changes as `weight.data = ...`, so that they can be undone."""

    def __init__(self, is_old: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()
        self._is_old = is_old
        self._saved: dict[int, _Saved] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tensor = args[0] if args and getattr(func, "__name__", "") in _EDITS else None
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            with compat.without_modes():
                self.save(tensor)
        return func(*args, **(kwargs or {}))

    def save(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._saved and tensor.is_leaf and self._is_old(tensor):
            self._saved[id(tensor)] = _Saved(tensor)

    def undo(self) -> None:
        for saved in self._saved.values():
            if saved.tensor.is_leaf and not saved.is_same():
                saved.put_back()
