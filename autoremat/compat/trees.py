"""torch's private ways into containers of tensors and into a module's parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.utils import _apply_to_tensors


def differentiable(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _apply_to_tensors(lambda tensor: found.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    wanted = [tensor for tensor in found if tensor.requires_grad]
    found.clear()  # torch leaves the function in a cycle, and a stream would find these held.
    return wanted


def map_differentiable(
    tree: Any, change: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
) -> Any:
    """`change` is called once, with all the tensors that need a gradient."""
    found = differentiable(tree)
    changed = [*change(found)]
    if not found:
        return tree
    return _apply_to_tensors(lambda t: changed.pop(0) if t.requires_grad else t, tree)


def cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return _apply_to_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, tree)


def set_parameter(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    module._parameters[name] = tensor  # type: ignore[assignment]
