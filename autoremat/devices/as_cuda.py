"""Makes a trace on the CPU use the operators that CUDA would, where they save different tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from autoremat.compat.patches import patched
from autoremat.devices.attention import directly
from autoremat.ir.spec import substitute

aten = torch.ops.aten

_PLAIN_ATTENTION = functional.scaled_dot_product_attention
_LARGEST_FLASH_HEAD = 256
_AUTOCAST_TO_FP32 = {
    *("__pow__", "cumprod", "cumsum", "exp", "expm1", "group_norm", "layer_norm", "log"),
    *("log1p", "log_softmax", "logsumexp", "norm", "normalize", "pow", "reciprocal"),
    *("rms_norm", "rsqrt", "softmax", "softplus", "sum"),
}
"""By CUDA's autocast, and not by the CPU's."""


@contextlib.contextmanager
def cuda_operators(capability: float) -> Iterator[None]:
    # The mode does not see the calls inside torch's own Python functions, so replace the name too.
    name = "scaled_dot_product_attention"
    attention = functools.partial(directly, functools.partial(_attention, capability))
    with patched(functional, name, lambda _, *a, **k: attention(*a, **k)), _AsCuda(attention):
        yield


class _AsCuda(TorchFunctionMode):
    """Swaps attention and dropout for CUDA's, and widens what CUDA's autocast does."""

    def __init__(self, attention: Callable[..., Any]) -> None:
        super().__init__()
        self._swaps: dict[Any, Any] = {_PLAIN_ATTENTION: attention, functional.dropout: _dropout}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_widened = getattr(func, "__name__", "") in _AUTOCAST_TO_FP32
        if is_widened and torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None:
            args, kwargs = substitute((tuple(args), kwargs), torch.Tensor, _widened)
        return self._swaps.get(func, func)(*args, **kwargs)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _attention(
    capability: float,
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
    fusible &= capability >= 8 or query.dtype != torch.bfloat16
    same_size = query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    has_flash = capability >= 8 and query.dtype.itemsize == 2
    if fusible and same_size and attn_mask is None and has_flash:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if not fusible or query.shape[1] != key.shape[1]:
        # The CPU's own fused kernel would take cases for which CUDA makes the whole matrix.
        with sdpa_kernel(SDPBackend.MATH):
            given = query, key, value, attn_mask, dropout_p, is_causal
            return _PLAIN_ATTENTION(*given, scale=scale, enable_gqa=enable_gqa)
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
