"""Rotary embedding in Triton, walking the result in memory order."""

# Triton reads a kernel's annotations as argument types, so only constants have them.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from autoremat.kernels import rope
from autoremat.kernels.layout import Unsupported, blocks, memory_order, power_of_two
from autoremat.kernels.replay import launch

_TILE = 1024


@triton.jit
def _halves(start, row_stride, column_stride, row, column, inside, HALF: tl.constexpr):
    rows = start + row * row_stride
    low = tl.load(rows + column * column_stride, mask=inside)
    high = tl.load(rows + (column + HALF) * column_stride, mask=inside)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def rotary_kernel(
    x, x0, x1, x2, x3, cos, c0, c1, c2, c3, sin, s0, s1, s2, s3, y, y0, y1, y2, y3, size1, size2,
    INVERSE: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(size2, ROWS)
    outer = tl.program_id(0) // tiles
    i, j = (outer // size1).to(tl.int64), (outer % size1).to(tl.int64)
    row = (tl.program_id(0) % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    inside = (row < size2) & (column < HALF)
    x_low, x_high = _halves(x + i * x0 + j * x1, x2, x3, row, column, inside, HALF)
    cos_low, cos_high = _halves(cos + i * c0 + j * c1, c2, c3, row, column, inside, HALF)
    sin_low, sin_high = _halves(sin + i * s0 + j * s1, s2, s3, row, column, inside, HALF)
    if INVERSE:
        low, high = x_low * cos_low + x_high * sin_high, x_high * cos_high - x_low * sin_low
    else:
        low, high = x_low * cos_low - x_high * sin_low, x_high * cos_high + x_low * sin_high
    rows = y + i * y0 + j * y1 + row * y2
    tl.store(rows + column * y3, low.to(y.dtype.element_ty), mask=inside)
    tl.store(rows + (column + HALF) * y3, high.to(y.dtype.element_ty), mask=inside)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    y = rope.empty_rotary(x, cos, sin)
    half = x.shape[3] // 2
    if half > _TILE:
        raise Unsupported
    # Dimensions of size one go outermost, so that the innermost has rows to fill a tile with.
    order = [*sorted(memory_order(y.stride()[:3]), key=lambda dim: x.shape[dim] > 1), 3]
    size0, size1, size2, _ = (x.shape[dim] for dim in order)
    operands: list[Tensor | int] = []
    for tensor in (x, cos.expand_as(x), sin.expand_as(x), y):
        strides = tensor.stride()
        operands += [tensor, *(strides[dim] for dim in order)]
    block = power_of_two(half)
    rows = min(_TILE // block, power_of_two(size2))
    programs = size0 * size1 * blocks(size2, rows)
    launch(rotary_kernel, programs, *operands, size1, size2, inverse, half, rows, block)
    return y
