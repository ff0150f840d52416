"""Rotary position embedding: `x * cos + rotate_half(x) * sin`, and its transpose."""

from __future__ import annotations

import torch
from torch import Tensor

from autoremat.kernels.layout import promoted


def rotary(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    y = empty_rotary(x, cos, sin)
    torch.mul(x, cos.expand_as(x), out=y)
    half = x.shape[-1] // 2
    low, high = (..., slice(half)), (..., slice(half, None))
    sin = sin.expand_as(x)
    if inverse:
        y[low].addcmul_(x[high], sin[high])
        y[high].addcmul_(x[low], sin[low], value=-1)
    else:
        y[low].addcmul_(x[high], sin[low], value=-1)
        y[high].addcmul_(x[low], sin[high])
    return y


def empty_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if x.dim() != 4 or x.shape[-1] % 2:
        raise ValueError(f"Expected x[B, H, T, D] with D even, but got {list(x.shape)}.")
    return torch.empty_like(x, dtype=promoted(x, cos, sin))
