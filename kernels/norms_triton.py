"""RMSNorm and LayerNorm in Triton. A program holds whole rows, so each is read once."""

# Triton reads a kernel's annotations as argument types, so only constants have them.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from autoremat.kernels import norms
from autoremat.kernels.layout import Unsupported, as_rows, blocks, power_of_two
from autoremat.kernels.replay import launch

WIDEST = 16384
"""Wider rows do not fit a program's registers."""
_TILE = 2048
_PARTIAL_SUMS = 256
"""The most programs in a backward. Each has a row of partial sums, so no atomics are needed."""


@triton.jit
def _load(base, row_stride, column_stride, row, column, inside):
    return tl.load(base + row * row_stride + column * column_stride, mask=inside, other=0.0).to(
        tl.float32
    )


@triton.jit
def norm_kernel(
    x, x_row, x_column, residual, residual_row, residual_column, weight, bias,
    y, summed, mean, rstd, rows, eps, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = _load(x, x_row, x_column, row, column, inside)
    if residual is not None:
        values += _load(residual, residual_row, residual_column, row, column, inside)
        rounded = values.to(summed.dtype.element_ty)
        tl.store(summed + row * WIDTH + column, rounded, mask=inside)
        values = rounded.to(tl.float32)
    if mean is not None:
        center = tl.sum(values, 1)[:, None] / WIDTH
        tl.store(mean + row, center, mask=row < rows)
        values = tl.where(inside, values - center, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    tl.store(rstd + row, scale, mask=row < rows)
    values *= scale
    if weight is not None:
        values *= tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32) + offset
    if bias is not None:
        values += tl.load(bias + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(y + row * WIDTH + column, values.to(y.dtype.element_ty), mask=inside)


@triton.jit
def norm_backward_kernel(
    grad_y, grad_row, grad_column, grad_summed, extra_row, extra_column,
    summed, summed_row, summed_column, weight, mean, rstd,
    grad_x, weight_sums, bias_sums, rows, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    if weight is not None:
        gain = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32) + offset
    of_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    of_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    first = program * ROWS
    while first < rows:
        row = first + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < WIDTH)
        grad = _load(grad_y, grad_row, grad_column, row, column, inside)
        normed = _load(summed, summed_row, summed_column, row, column, inside)
        if mean is not None:
            normed = tl.where(inside, normed - tl.load(mean + row, mask=row < rows, other=0.0), 0.0)
        scale = tl.load(rstd + row, mask=row < rows, other=0.0)
        normed *= scale
        if weight_sums is not None:
            of_weight += grad * normed
        if bias_sums is not None:
            of_bias += grad
        if weight is not None:
            grad *= gain
        result = grad - normed * (tl.sum(grad * normed, 1)[:, None] / WIDTH)
        if mean is not None:
            result -= tl.sum(grad, 1)[:, None] / WIDTH
        result *= scale
        if grad_summed is not None:
            result += _load(grad_summed, extra_row, extra_column, row, column, inside)
        tl.store(grad_x + row * WIDTH + column, result.to(grad_x.dtype.element_ty), mask=inside)
        first += tl.num_programs(0) * ROWS
    place = program * WIDTH + column
    if weight_sums is not None:
        tl.store(weight_sums + place, tl.sum(of_weight, 0)[None, :], mask=column < WIDTH)
    if bias_sums is not None:
        tl.store(bias_sums + place, tl.sum(of_bias, 0)[None, :], mask=column < WIDTH)


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
    centered: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tile = _tile(x.shape[-1])
    y, summed, mean, rstd = norms.empty_norm(x, residual, centered)
    rows = rstd.numel()
    programs = blocks(rows, tile["ROWS"])
    terms = *as_rows(x, x.shape), *as_rows(residual, x.shape)
    affine = _exactly(weight, x.shape[-1:]), _exactly(bias, x.shape[-1:])
    results = y, None if residual is None else summed, mean if centered else None, rstd
    launch(norm_kernel, programs, *terms, *affine, *results, rows, eps, offset, **tile)
    return y, summed, mean, rstd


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
    *leading, width = summed.shape
    tile = _tile(width)
    grad_x, *grads = norms.empty_gradients(summed, weight, weight_wanted, bias_wanted)
    programs = blocks(rstd.numel(), 2 * tile["ROWS"])
    if weight_wanted or bias_wanted:
        programs = min(programs, _PARTIAL_SUMS)
    sums = [
        summed.new_empty(programs, width, dtype=torch.float32) if wanted else None
        for wanted in (weight_wanted, bias_wanted)
    ]
    matrices = [item for t in (grad_y, grad_summed, summed) for item in as_rows(t, summed.shape)]
    statistics = _exactly(mean, (*leading, 1)), _exactly(rstd, (*leading, 1))
    operands = *matrices, _exactly(weight, (width,)), *statistics
    launch(norm_backward_kernel, programs, *operands, grad_x, *sums, rstd.numel(), offset, **tile)
    for grad, partial in zip(grads, sums, strict=True):
        if partial is not None:
            grad.copy_(partial.sum(0))
    return grad_x, grads[0], grads[1]


def _tile(width: int) -> dict[str, Any]:
    if width > WIDEST:
        raise Unsupported
    block = power_of_two(width)
    warps = min(max(block // 512, 4), 16)
    return {"WIDTH": width, "ROWS": max(_TILE // block, 1), "BLOCK": block, "num_warps": warps}


def _exactly(tensor: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    if tensor is None:
        return None
    if tensor.shape != shape:
        raise Unsupported
    return tensor.contiguous()
