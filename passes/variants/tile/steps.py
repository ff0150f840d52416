"""What a tile runs in the place of an operator that cannot simply be given fewer rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Positions = slice | Tensor


def add_rows(total: Tensor, tile: Tensor, with_columns: bool, share: float) -> None:
    part = tile.sum((0, 1) if with_columns else 0, dtype=total.dtype)
    total.add_(part.view(total.shape), alpha=share)


def add_product(total: Tensor, left: Tensor, right: Tensor, is_host: bool) -> None:
    """An accelerator multiplies far faster in 16 bits, so there only the sum is in fp32."""
    if left.dtype == total.dtype or is_host:
        torch.addmm(total, left.to(total.dtype).t(), right.to(total.dtype), out=total)
    else:
        total.add_(torch.mm(left.t(), right))


def scaled(op: Any, share: float, *args: Any) -> Tensor:
    return op(*args).mul_(share)  # type: ignore[no-any-return]


def add_scaled(
    total: Tensor, op: Any, share: float, left: Tensor, right: Tensor, *rest: Any
) -> None:
    """A tile's sum might overflow in 16 bits."""
    total.add_(op(left.to(total.dtype), right.to(total.dtype), *rest), alpha=share)


def filled(rows: int, width: int, value: int, dtype: torch.dtype, place: torch.device) -> Tensor:
    return torch.full((rows, width), value, dtype=dtype, device=place)


def among_columns(tile: Tensor, width: int, start: int, step: int) -> Tensor:
    whole = tile.new_zeros((len(tile), width))
    whole[:, start::step][:, : tile.shape[1]].copy_(tile)
    return whole


def among_rows(tile: Tensor, rows: int, positions: Positions) -> Tensor:
    if isinstance(positions, Tensor):
        return tile.new_zeros((rows, tile.shape[1])).index_copy_(0, positions, tile)
    if len(tile) == rows:
        return tile
    whole = tile.new_zeros((rows, tile.shape[1]))
    whole[positions].copy_(tile)
    return whole


def losses(scores: Tensor, labels: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    return aten.nll_loss_forward.default(scores, _flat(labels), weight, 0, ignored)[0]


def add_losses(
    total: Tensor,
    count: Tensor,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    ignored: int,
) -> None:
    total.add_(losses(scores, labels, weight, ignored).sum(dtype=total.dtype))
    live = _flat(labels) != ignored
    each = live if weight is None else weight.index_select(0, _flat(labels).long() * live) * live
    count.add_(each.sum(dtype=count.dtype))


def loss_gradient(
    gradient: Tensor,
    count: Tensor | None,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
) -> Tensor:
    """`count` is that of all the tiles."""
    if count is None:
        gradient, count = _flat(gradient), scores.new_zeros(())
    args = gradient, scores, _flat(labels), weight, reduction, ignored, count
    return aten.nll_loss_backward.default(*args)


def _flat(column: Tensor) -> Tensor:
    return column[:, 0].contiguous()
