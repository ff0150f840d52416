"""RMSNorm and LayerNorm over the last dimension, after an optional residual add.

`summed = x + residual` is rounded as eager rounds it. The rest is computed in fp32 and rounded
once, to `summed`'s dtype. The gain is `offset + weight`. RMSNorm is LayerNorm with no mean.
"""

from __future__ import annotations

import torch
from torch import Tensor

from autoremat.kernels.layout import promoted, wide


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
    centered: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    y, summed, mean, rstd = empty_norm(x, residual, centered)
    source = x if residual is None else torch.add(x, residual, out=summed)
    work = (y if y.dtype == rstd.dtype else torch.empty_like(y, dtype=rstd.dtype)).copy_(source)
    if centered:
        work.sub_(torch.mean(work, -1, keepdim=True, out=mean))
    torch.linalg.vector_norm(work, dim=-1, keepdim=True, out=rstd)
    work.mul_(rstd.square_().div_(x.shape[-1]).add_(eps).rsqrt_())
    if weight is not None:
        work.mul_(weight.to(work.dtype) + offset)
    if bias is not None:
        work.add_(bias)
    return y.copy_(work), summed, mean, rstd


def norm_backward(
    grad_y: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    offset: float,
    weight_wanted: bool,
    bias_wanted: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, grad_weight, grad_bias = empty_gradients(summed, weight, weight_wanted, bias_wanted)
    normed = summed * rstd if mean is None else (summed - mean).mul_(rstd)
    work = grad_x if grad_x.dtype == rstd.dtype else torch.empty_like(grad_x, dtype=rstd.dtype)
    rows = work.view(rstd.numel(), summed.shape[-1])
    gain = 1.0 if weight is None else weight.to(work.dtype) + offset
    if bias_wanted:
        work.copy_(grad_y)
        grad_bias.copy_(rows.sum(0))
    torch.mul(grad_y, normed, out=work)
    if weight_wanted:
        grad_weight.copy_(rows.sum(0))
    along = work.mul_(gain).mean(-1, keepdim=True)
    work.copy_(grad_y).mul_(gain)
    if mean is not None:
        work.sub_(work.mean(-1, keepdim=True))
    work.addcmul_(normed, along, value=-1).mul_(rstd)
    if grad_summed is not None:
        work.add_(grad_summed)
    return grad_x.copy_(work), grad_weight, grad_bias


def empty_norm(
    x: Tensor, residual: Tensor | None, centered: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if residual is not None and residual.shape != x.shape:
        raise ValueError(
            f"The residual must have x's shape, {list(x.shape)}, not {list(residual.shape)}."
        )
    y = x.new_empty(x.shape, dtype=promoted(x, residual))
    rstd = x.new_empty((*x.shape[:-1], 1), dtype=wide(y.dtype))
    summed = y.new_empty(0 if residual is None else y.shape)
    return y, summed, rstd.new_empty(rstd.shape if centered else 0), rstd


def empty_gradients(
    summed: Tensor, weight: Tensor | None, weight_wanted: bool, bias_wanted: bool
) -> tuple[Tensor, Tensor, Tensor]:
    like, width = summed if weight is None else weight, summed.shape[-1]
    return (
        summed.new_empty(summed.shape),
        like.new_empty(width if weight_wanted else 0),
        like.new_empty(width if bias_wanted else 0),
    )
