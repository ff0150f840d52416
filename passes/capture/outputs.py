"""Finds the parts of what a model returns, whatever holds them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch

from autoremat.ir.spec import leaves


def fields(returned: Any) -> dict[str | int, Any]:
    """The parts of a model's output by name or position; empty if it has no parts."""
    if isinstance(returned, Mapping):
        return dict(returned)
    if dataclasses.is_dataclass(returned):
        return {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    if isinstance(returned, tuple | list):
        return dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    return {}


def likely_roots(returned: Any) -> list[torch.Tensor]:
    """The outputs that a training loop will probably differentiate."""
    parts = fields(returned)
    loss = parts.get("loss")
    if isinstance(loss, torch.Tensor) and loss.requires_grad:
        return [loss]
    tensors = [t for t in leaves(parts or returned, torch.Tensor) if t.requires_grad]
    return [tensor for tensor in tensors if not tensor.dim()] or tensors


def select(returned: Any, wanted: Collection[str | int]) -> Any:
    """`returned` with None for every part that is not wanted."""
    parts = fields(returned)
    names = {
        list(parts)[w] if isinstance(w, int) and w not in parts and w < len(parts) else w
        for w in wanted
    }
    unknown = [name for name in names if name not in parts]
    if unknown:
        has = f"has {list(parts)}" if parts else f"is a single {type(returned).__name__}"
        hint = " Did the call leave out the labels?" if "loss" in unknown and parts else ""
        raise ValueError(f"outputs= names {unknown}, but the model's output {has}.{hint}")
    kept = {name: part if name in names else None for name, part in parts.items()}
    if isinstance(returned, tuple | list):
        build = getattr(returned, "_make", type(returned))
        return build(kept.values())
    if dataclasses.is_dataclass(returned) and isinstance(returned, Mapping):
        return type(returned)(**{str(name): part for name, part in kept.items()})
    selected = copy.copy(returned)
    for name, part in kept.items():
        if isinstance(selected, Mapping):
            selected[name] = part  # type: ignore[index]
        else:
            object.__setattr__(selected, str(name), part)
    return selected
