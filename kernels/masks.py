"""Masks at one bit an element, in memory order, each byte's first element in its top bit.

Eight bytes of 0 or 1, read as one little-endian word, are gathered into a byte or spread from
one by a single multiplication, so the arithmetic runs on an eighth of the elements.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from autoremat.kernels.layout import blocks, in_memory_order

_DIAGONAL = 0x8040201008040201 - (1 << 64)
_LOW_BITS = 0x0101010101010101
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CPU_BLOCK = 1 << 20


def pack_mask(mask: Tensor) -> Tensor:
    return _pack(mask, lambda part, flags: flags.copy_(part))


def pack_positive(x: Tensor) -> Tensor:
    return _pack(x, _positive)


def unpack_mask(
    bits: Tensor, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, value: float
) -> Tensor:
    result = empty_mask(bits, size, stride, dtype)
    ordered = in_memory_order(result)
    dense = ordered if ordered.is_contiguous() else ordered.new_empty(ordered.shape)
    # As integers: 0.0 times a negative or infinite value is not +0.0.
    flat = as_integers(dense.view(-1))
    pattern = bit_pattern(value, dtype)
    for part, packed, words in _parts(flat, bits):
        words.copy_(packed).mul_(_DIAGONAL).bitwise_right_shift_(7).bitwise_and_(_LOW_BITS)
        part.copy_(words.view(torch.uint8)[: len(part)])
        if pattern != 1:
            part.mul_(pattern)
    if dense is not ordered:
        ordered.copy_(dense)
    return result


def empty_bits(mask: Tensor) -> Tensor:
    return mask.new_empty((mask.numel() + 7) // 8, dtype=torch.uint8)


def empty_mask(
    bits: Tensor, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype
) -> Tensor:
    result = bits.new_empty_strided(size, stride, dtype=dtype)
    needed = (result.numel() + 7) // 8
    if bits.dtype != torch.uint8 or bits.shape != (needed,):
        raise ValueError(
            f"A mask of size {list(size)} unpacks from uint8[{needed}], "
            f"not from {bits.dtype}{list(bits.shape)}."
        )
    return result


def bit_pattern(value: float, dtype: torch.dtype) -> int:
    """`value` rounded to `dtype`, read as an integer of the same width."""
    return int(as_integers(torch.tensor(value, dtype=dtype, device="cpu")))


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.dtype.itemsize])


def _positive(part: Tensor, flags: Tensor) -> None:
    if not part.is_cpu or part.dtype != torch.float32:
        torch.le(part, 0, out=flags).logical_not_()
        return
    # The CPU clamps and converts in half the time that it compares. NaN survives both.
    for values, out in zip(part.chunk(4), flags.chunk(4), strict=True):
        out.copy_(values.clamp_min(0))


def _pack(source: Tensor, test: Callable[[Tensor, Tensor], object]) -> Tensor:
    bits = empty_bits(source)
    for part, packed, words in _parts(in_memory_order(source).reshape(-1), bits):
        if len(part) % 8:
            words[-1].zero_()
        test(part, words.view(torch.bool)[: len(part)])
        packed.copy_(words.mul_(_DIAGONAL).bitwise_right_shift_(56))
    return bits


def _parts(flat: Tensor, bits: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Matching parts of a mask and its bits, with a word of scratch for each byte."""
    step = _CPU_BLOCK // 8 if flat.is_cpu else max(_CPU_BLOCK, blocks(len(bits), 4))
    words = bits.new_empty(min(step, len(bits)), dtype=torch.int64)
    for start in range(0, len(bits), step):
        packed = bits[start : start + step]
        yield flat[8 * start : 8 * (start + step)], packed, words[: len(packed)]
