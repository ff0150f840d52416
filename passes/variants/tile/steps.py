"""What a tile runs in the place of an operator that cannot simply be given fewer indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_MOST_ELEMENTS = 1 << 26
"""Of a product that is made only to be added to a total."""


def total_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def add_product(
    total: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, start: int, is_host: bool
) -> None:
    """An accelerator multiplies far faster in 16 bits, so there only the sum is in fp32."""
    if bias is not None and not start:
        total.add_(bias)
    if left.dtype == total.dtype or is_host:
        torch.addmm(total, left.to(total.dtype), right.to(total.dtype), out=total)
        return
    rows = max(_MOST_ELEMENTS // total.shape[1], 1)
    for start in range(0, len(total), rows):
        total[start : start + rows].add_(torch.mm(left[start : start + rows], right))


def add_rows(total: Tensor, rows: Tensor, places: Tensor, skipped: int) -> None:
    """Unlike `index_add_`, this gives the same bits in every run on CUDA."""
    rows = rows.to(total.dtype)
    if skipped >= 0:
        rows = rows.masked_fill((places == skipped).unsqueeze(-1), 0)
    total.index_put_((places,), rows, accumulate=True)


def grouped_product(left: Tensor, right: Tensor, ends: Tensor, start: int, length: int) -> Any:
    rows = left.shape[0 if right.dim() == 3 else 1]
    return aten._grouped_mm.default(left, right, (ends - start * rows // length).clamp(0, rows))


def add_losses(
    total: Tensor,
    count: Tensor,
    op: Any,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    ignored: int,
) -> None:
    losses = op(scores, labels, weight, 0, ignored)[0]
    total.add_(losses.sum(dtype=total.dtype))
    labels = labels.long()  # In 8 bits, -100 would be 156.
    live = labels != ignored
    each = live if weight is None else weight[labels * live] * live
    count.add_(each.sum(dtype=count.dtype))


def filled(shape: Sequence[int], value: int, dtype: torch.dtype, place: torch.device) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device=place)


def among_zeros(
    placed: Sequence[Sequence[Any]], sizes: Sequence[int], dtype: torch.dtype, place: torch.device
) -> Tensor:
    """Each of `placed` is a tile, if it has any indices here, and its positions."""
    tiles = [(x.reshape(sizes[0], -1, sizes[2]), at) for x, at in placed if x is not None]
    if tiles and isinstance(tiles[0][1], slice) and tiles[0][1] == slice(None):
        return tiles[0][0].contiguous().view(-1)  # type: ignore[no-any-return]
    whole = torch.full(sizes, 0, dtype=dtype, device=place)
    for tile, positions in tiles:
        if isinstance(positions, Tensor):
            whole.index_copy_(1, positions, tile)
        else:
            whole[:, positions].copy_(tile)
    return whole.view(-1)


def unpacked(op: Any, bits: Tensor, dtype: torch.dtype, value: float) -> Tensor:
    return op(bits, [8 * len(bits)], [1], dtype, value)  # type: ignore[no-any-return]
