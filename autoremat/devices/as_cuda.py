"""Makes a trace on the CPU use the operators that CUDA would, where they save different tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autoremat.compat.patches import patched

aten = torch.ops.aten

_PLAIN_ATTENTION = functional.scaled_dot_product_attention
_LARGEST_FLASH_HEAD = 256


@contextlib.contextmanager
def cuda_operators() -> Iterator[None]:
    # The mode does not see the calls inside torch's own Python functions, so replace the name too.
    name = "scaled_dot_product_attention"
    with patched(functional, name, lambda _, *a, **k: _attention(*a, **k)), _Substitutions():
        yield


class _Substitutions(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _SUBSTITUTES.get(func, func)(*args, **(kwargs or {}))


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (x.to(torch.get_autocast_dtype("cpu")) for x in (query, key, value))
    fusible = query.dim() == 4 and query.dtype.itemsize <= 4
    same_size = query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    if fusible and same_size and attn_mask is None and query.dtype.itemsize == 2:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if not fusible or query.shape[1] != key.shape[1]:
        return _PLAIN_ATTENTION(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return functional.dropout(input, p, training, inplace)


_SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    _PLAIN_ATTENTION: _attention,
    functional.dropout: _dropout,
}
