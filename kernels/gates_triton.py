"""SwiGLU and GeGLU in Triton. Inputs may be column slices of one fused projection."""

# Triton reads a kernel's annotations as argument types, so only constants have them.
# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from autoremat.kernels import gates
from autoremat.kernels.layout import Unsupported, as_rows, blocks
from autoremat.kernels.replay import launch

BLOCK = 1024


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    """The activation and its derivative. Each is `x` times a function that rises from 0 to 1."""
    if ACTIVATION == "silu":
        rise = tl.sigmoid(x)
        slope = rise * (1 - rise)
    elif ACTIVATION == "gelu":
        rise = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi).
        rise = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = rise * (1 - rise) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    return x * rise, rise + x * slope


@triton.jit
def _place(width, BLOCK: tl.constexpr):
    per_row = tl.cdiv(width, BLOCK)
    program = tl.program_id(0)
    column = (program % per_row).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return (program // per_row).to(tl.int64), column, column < width


@triton.jit
def gated_kernel(
    gate, gate_row, gate_column, up, up_row, up_column, width, y,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column, inside = _place(width, BLOCK)
    x = tl.load(gate + row * gate_row + column * gate_column, mask=inside).to(tl.float32)
    factor = tl.load(up + row * up_row + column * up_column, mask=inside).to(tl.float32)
    value, _ = _activate(x, ACTIVATION)
    tl.store(y + row * width + column, (value * factor).to(y.dtype.element_ty), mask=inside)


@triton.jit
def gated_backward_kernel(
    grad, grad_row, grad_column, gate, gate_row, gate_column, up, up_row, up_column, width,
    grad_gate, grad_up, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column, inside = _place(width, BLOCK)
    g = tl.load(grad + row * grad_row + column * grad_column, mask=inside).to(tl.float32)
    x = tl.load(gate + row * gate_row + column * gate_column, mask=inside).to(tl.float32)
    factor = tl.load(up + row * up_row + column * up_column, mask=inside).to(tl.float32)
    value, slope = _activate(x, ACTIVATION)
    place = row * width + column
    tl.store(grad_gate + place, (g * factor * slope).to(grad_gate.dtype.element_ty), mask=inside)
    tl.store(grad_up + place, (g * value).to(grad_up.dtype.element_ty), mask=inside)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    y = gates.empty_gated(gate, up, activation)
    programs, operands = _operands(gate, up)
    launch(gated_kernel, programs, *operands, y, activation, BLOCK)
    return y


def gated_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = gates.empty_gradients(gate, up, activation)
    programs, operands = _operands(grad, gate, up)
    launch(gated_backward_kernel, programs, *operands, grad_gate, grad_up, activation, BLOCK)
    return grad_gate, grad_up


def _operands(*tensors: Tensor) -> tuple[int, list[Any]]:
    """The number of programs, and each tensor with its two strides, then the width of a row."""
    shape, count = tensors[0].shape, tensors[0].numel()
    if any(tensor.shape != shape for tensor in tensors):
        raise Unsupported
    # One long row where that is possible, while rounding its width up cannot overflow 32 bits.
    if count < 2**30 and all(tensor.is_contiguous() for tensor in tensors):
        width, operands = count, [(tensor, 0, 1) for tensor in tensors]
    else:
        width, operands = shape[-1], [as_rows(tensor, shape) for tensor in tensors]
    flat = [item for operand in operands for item in operand]
    return count // width * blocks(width, BLOCK), [*flat, width]
