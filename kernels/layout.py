"""Dtypes and strides, as the references, the Triton kernels and the fakes all see them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Unsupported(Exception):
    """Raised by a Triton launcher for a call that it leaves to the reference."""


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums and statistics are taken in: fp32, or fp64 for fp64."""
    return torch.promote_types(dtype, torch.float32)


def promoted(*tensors: Tensor | None) -> torch.dtype:
    return functools.reduce(torch.promote_types, [t.dtype for t in tensors if t is not None])


def memory_order(strides: Sequence[int]) -> list[int]:
    """Dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view that is contiguous whenever `tensor` is dense."""
    return tensor if tensor.is_contiguous() else tensor.permute(memory_order(tensor.stride()))


def as_rows(tensor: Tensor | None, shape: Sequence[int]) -> tuple[Any, int, int]:
    """A tensor of `shape` as a matrix and its strides. Copied only if no such view exists."""
    if tensor is None:
        return None, 0, 0
    if tensor.shape != shape:
        raise Unsupported
    if tensor.is_contiguous():
        return tensor, shape[-1], 1
    matrix = tensor.reshape(-1, shape[-1])
    return matrix, matrix.stride(0), matrix.stride(1)


def blocks(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << (count - 1).bit_length()
