"""Mask packing in Triton. The bits are laid out as `masks` lays them out."""

# Triton reads a kernel's annotations as argument types, so only constants have them.
# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from autoremat.kernels import masks
from autoremat.kernels.layout import Unsupported, blocks, in_memory_order
from autoremat.kernels.replay import launch

BYTES = 512


@triton.jit
def pack_kernel(source, bits, count, POSITIVE: tl.constexpr, BYTES: tl.constexpr):
    byte = tl.program_id(0).to(tl.int64) * BYTES + tl.arange(0, BYTES)
    place = tl.arange(0, 8)[None, :]
    element = byte[:, None] * 8 + place
    values = tl.load(source + element, mask=element < count, other=0).to(tl.float32)
    clear = values <= 0 if POSITIVE else values == 0
    packed = tl.sum(tl.where(clear, 0, 1) << (7 - place), 1)
    tl.store(bits + byte, packed.to(tl.uint8), mask=byte * 8 < count)


@triton.jit
def unpack_kernel(bits, result, count, pattern, BYTES: tl.constexpr):
    byte = tl.program_id(0).to(tl.int64) * BYTES + tl.arange(0, BYTES)
    place = tl.arange(0, 8)[None, :]
    element = byte[:, None] * 8 + place
    packed = tl.load(bits + byte, mask=byte * 8 < count, other=0).to(tl.int32)
    values = ((packed[:, None] >> (7 - place)) & 1) * pattern
    tl.store(result + element, values.to(result.dtype.element_ty), mask=element < count)


def pack_mask(mask: Tensor) -> Tensor:
    return _pack(mask, positive=False)


def pack_positive(x: Tensor) -> Tensor:
    return _pack(x, positive=True)


def unpack_mask(
    bits: Tensor, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, value: float
) -> Tensor:
    if dtype.itemsize > 4:
        raise Unsupported
    result = masks.empty_mask(bits, size, stride, dtype)
    integers, pattern = masks.as_integers(_dense(result)), masks.bit_pattern(value, dtype)
    programs = blocks(len(bits), BYTES)
    launch(unpack_kernel, programs, bits.contiguous(), integers, result.numel(), pattern, BYTES)
    return result


def _pack(source: Tensor, positive: bool) -> Tensor:
    source = _dense(source.view(torch.uint8) if source.dtype == torch.bool else source)
    bits = masks.empty_bits(source)
    launch(pack_kernel, blocks(len(bits), BYTES), source, bits, source.numel(), positive, BYTES)
    return bits


def _dense(tensor: Tensor) -> Tensor:
    ordered = in_memory_order(tensor)
    if not ordered.is_contiguous():
        raise Unsupported
    return ordered
