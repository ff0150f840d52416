"""Runs attention in parts where its tensors are too large for kernels with 32-bit offsets.

Samples and heads are independent, so the parts give what the whole call is meant to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoremat import compat

Caller = Callable[[Any, Sequence[Any], dict[str, Any]], Any]
"""Makes or records one torch call, from its function and its arguments."""

MOST_ELEMENTS = 2**31 - 1
_INPUTS = "query", "key", "value"
_POSITIONAL = *_INPUTS, "attn_mask", "dropout_p", "is_causal"
_BATCH, _HEADS, _TOKENS = range(3)


def directly(attention: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """`in_parts`, for calls that run as they are made."""
    return in_parts(lambda func, given, named: func(*given, **named), attention, args, kwargs)


def in_parts(call: Caller, attention: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make a call of `attention`, which is like `scaled_dot_product_attention`."""
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    with compat.no_torch_function():
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        is_large = any(tensors[n].numel() > MOST_ELEMENTS for n in _INPUTS if n in tensors)
        shapes = {name: x.shape for name, x in tensors.items() if is_large and not x.is_nested}
    if any(len(shapes.get(name, ())) != 4 for name in _INPUTS):
        return call(attention, args, kwargs)
    dim = _BATCH if shapes["query"][_BATCH] > 1 else _HEADS
    count, shared = shapes["query"][dim], shapes["key"][dim]
    if count == 1:
        raise ValueError(
            f"One head of attention over {shapes['key'][_TOKENS]:,} tokens has 2^31 elements or "
            "more, which the kernels cannot index. Use a shorter sequence."
        )
    # In halves, and between the groups of queries that share a key.
    first = count // shared * (shared // 2) if shared > 1 else count // 2
    halves = [dict(given), dict(given)]
    for name, shape in shapes.items():
        size = shape[dim - 4] if len(shape) >= 4 - dim else 1
        sizes = [size * first // count, size - size * first // count]
        parts = _split(call, given[name], sizes, dim, name in _INPUTS) if size > 1 else ()
        for half, part in zip(halves, parts, strict=False):
            half[name] = part
    results = [_by_token(call, in_parts(call, attention, (), half)) for half in halves]
    return _by_token(call, call(torch.cat, (results, _TOKENS if dim == _HEADS else dim), {}))


def _split(call: Caller, tensor: Tensor, sizes: list[int], dim: int, is_input: bool) -> Any:
    """A slice of the heads keeps the whole tensor's strides, and so its offsets. It is copied."""
    if dim == _BATCH or not is_input:
        return call(Tensor.split, (tensor, sizes, dim - 4), {})
    parts = call(Tensor.split, (_by_token(call, tensor), sizes, _TOKENS), {})
    return [_by_token(call, call(Tensor.contiguous, (part,), {})) for part in parts]


def _by_token(call: Caller, tensor: Tensor) -> Any:
    """Swaps heads and tokens. Models and kernels keep the tokens outermost."""
    return call(Tensor.transpose, (tensor, _HEADS, _TOKENS), {})
