"""The memory of an optimizer, learned from a new one of a class in `torch.optim`.

The user's is only read. Its `step` may be wrapped, talk to other ranks or count in a native
library, and so may a copy's, or that of another instance of its class.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoremat import compat
from autoremat.compat import dtensors
from autoremat.devices import HOST, Device
from autoremat.ir.spec import leaves

Group = dict[str, Any]

_EIGHT_BITS = 1 + 4 / 256
"""bitsandbytes' bytes for a number, with a scale for each block."""


@dataclass(frozen=True)
class OnRank:
    """What one rank of a cluster would have of `whole`, before its first update."""

    whole: Optimizer
    param_groups: list[Group]
    state: dict[Tensor, Any] = field(default_factory=dict)


def on_rank(optimizer: Optimizer, held: Mapping[Any, Tensor]) -> Any:
    """`held` has the rank's part of each weight that it has a part of."""
    whole = unwrapped(optimizer)
    groups = [
        group | {"params": [held[weight] for weight in group["params"] if weight in held]}
        for group in whole.param_groups
    ]
    return OnRank(whole, groups)


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The one that has the state, inside accelerate's, DeepSpeed's or a ZeroRedundancyOptimizer."""
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", None)
    return unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def is_from_torch(optimizer: Optimizer) -> bool:
    """Whether a new one of its class can be stepped in its place, on dense gradients."""
    kind = type(optimizer)
    return kind is getattr(torch.optim, kind.__name__, None) and kind is not torch.optim.SparseAdam


def stepped(kind: Any, settings: Group, weights: Sequence[Tensor]) -> Optimizer:
    """A new optimizer of stand-in `weights`, after the first update, which makes its state."""
    for weight in weights:
        weight.grad = weight.clone()
    settings = {name: value for name, value in settings.items() if name != "param_names"}
    optimizer: Optimizer = kind([settings | {"params": weights}])
    optimizer.step()
    return optimizer


def future_state(optimizer: Optimizer | None, device: Device) -> int:
    """The bytes that it has yet to allocate on `device`."""
    if optimizer is None:
        return 0
    optimizer, total = unwrapped(optimizer), 0
    whole = optimizer.whole if isinstance(optimizer, OnRank) else optimizer
    for group in optimizer.param_groups:
        samples: dict[object, list[Tensor]] = {}
        for weight in group["params"]:
            is_here = weight.is_meta or weight.device == device.place
            if not (is_here and weight.requires_grad) or optimizer.state.get(weight):
                continue
            key = weight.dim(), weight.dtype
            if key not in samples:
                samples[key] = _sample_state(whole, group, weight)
            shape = dtensors.local(weight).shape
            total += sum(device.footprint(_bytes(whole, t, shape)) for t in samples[key])
    return total


def _sample_state(optimizer: Optimizer, group: Group, like: Tensor) -> list[Tensor]:
    """The state of a weight whose sizes are 2, 3, 4 and so on, so that each can be recognised."""
    place = HOST if like.is_meta else like.device
    try:
        with compat.real_tensors():
            sample = torch.ones([*range(2, like.dim() + 2)], dtype=like.dtype, device=place)
            state = stepped(*_nearest(optimizer, group), [sample]).state
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"Cannot tell how much state {type(optimizer).__name__} will make ({error}). "
            "Give the budget in bytes for the step alone, and leave out optimizer=."
        ) from error
    return [tensor for tensor in leaves(dict(state), Tensor) if tensor.device == place]


def _nearest(optimizer: Optimizer, group: Group) -> tuple[type[Optimizer], Group]:
    """The class of torch's whose state is taken for the group's, with its settings."""
    if is_from_torch(optimizer):
        return type(optimizer), group
    if "adafactor" in type(optimizer).__name__.lower():
        return torch.optim.Adafactor, {}
    if "momentum" in group and "eps" not in group:
        return torch.optim.SGD, {"momentum": group["momentum"]}
    return torch.optim.AdamW, {}


def _bytes(optimizer: Optimizer, sample: Tensor, shape: Sequence[int]) -> int:
    """Of the tensor that is to a weight of `shape` what `sample` is to the small one."""
    count = math.prod(shape[size - 2] for size in sample.shape if size > 1)
    settings: Any = getattr(optimizer, "args", None)
    if not hasattr(settings, "optim_bits"):
        return count * sample.itemsize
    is_packed = settings.optim_bits == 8 and count >= settings.min_8bit_size
    return math.ceil(count * (_EIGHT_BITS if is_packed else 4))
