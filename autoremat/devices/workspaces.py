"""The scratch memory of CUDA's kernels, for a GPU that is not here.

Each formula follows the allocations in the kernel's source, for an H100. An operator that is not
here needs none, or an amount that only its library knows, as cuDNN's convolutions do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from autoremat.devices.cuda_allocator import Rounding

Arguments = dict[str, Any]

_MOST_UNSORTED = 3072
"""An embedding's backward sorts its indices if there are more."""
_FEWEST_STAGED = 1024
"""A sum of so many rows is spread over thread blocks, which meet in a staging buffer."""
_STAGING_BYTES = 136 << 20
"""When that buffer has a place for every block that the card can run at once."""
_PER_ROW_BYTES = 48
"""The loss head's labels, masks, scales and losses."""


def workspace(name: str, arguments: Arguments) -> int:
    is_attention = "query" in arguments and "backward" in name
    buffers = _attention_backward if is_attention else _BUFFERS.get(name)
    buffers = _loss_head if name.startswith("linear_cross_entropy") else buffers
    return sum(Rounding().footprint(int(size)) for size in buffers(arguments)) if buffers else 0


def weight_total(x: Any, weight: Any, chunk: int, is_wanted: bool) -> int:
    """The bytes in which a loss head adds up a 16-bit weight's gradient over its chunks."""
    is_summed = is_wanted and chunk < x.shape[0] and x.dtype.itemsize < 4
    return 4 * int(math.prod(weight.shape)) if is_summed else 0


def _loss_head(given: Arguments) -> list[int]:
    x, weight, chunk = given["x"], given["weight"], given["chunk"]
    total = weight_total(x, weight, chunk, given.get("wanted", [False] * 3)[1])
    return [chunk * len(weight) * x.itemsize, total, _PER_ROW_BYTES * len(x)]


def _attention_backward(given: Arguments) -> list[int]:
    """The query's gradient is added up in fp32, beside a sum for each row."""
    query, key = given["query"], given["key"]
    groups = query.shape[1] // key.shape[1]
    # With grouped queries, the key's and value's gradients are first made for every head.
    expanded = [key.nbytes * groups] * 2 if groups > 1 else []
    return [4 * query.numel(), 8 * query.numel() // query.shape[-1], *expanded]


def _embedding_backward(given: Arguments) -> list[int]:
    """A row in fp32 for each distinct index, and for each ten of the same."""
    count, width = given["indices"].numel(), given["grad_output"].shape[-1]
    rows = count // 10 + min(count, given["num_weights"])
    return [4 * rows * width, 64 * count] if count > _MOST_UNSORTED else []


def _sum(given: Arguments) -> list[int]:
    tensor = given["self"]
    dims = {dim % max(tensor.dim(), 1) for dim in given.get("dim") or ()}
    if not dims or tensor.dim() - 1 in dims:
        return []
    rows = math.prod(tensor.shape[dim] for dim in dims)
    vector = math.gcd(tensor.shape[-1], 4)
    staged = max(_STAGING_BYTES, tensor.numel() * vector**3 // 128)
    return [min(staged, 8 * tensor.numel())] if rows >= _FEWEST_STAGED else []


def _accumulation(given: Arguments) -> list[int]:
    """The indices are sorted first."""
    count = max((index.numel() for index in given["indices"] if index is not None), default=0)
    return [8 * count] * 8 if given.get("accumulate") else []


def _four_bit_product(given: Arguments) -> list[int]:
    """bitsandbytes unpacks the weight, and its scales in two steps."""
    weights = math.prod(given["shapeB"])
    return [weights * given["A"].itemsize, *[4 * weights // given["blocksize"]] * 2]


def _eight_bit_product(given: Arguments) -> list[int]:
    """In int32, and then in fp16."""
    results = given["A"].numel() // given["A"].shape[-1] * len(given["B"])
    return [4 * results, 2 * results]


_BUFFERS: dict[str, Callable[[Arguments], list[int]]] = {
    "_softmax_backward_data": lambda given: [given["output"].nbytes],
    "embedding_dense_backward": _embedding_backward,
    "gemm_4bit": _four_bit_product,
    "index_put": _accumulation,
    "index_put_": _accumulation,
    "int8_scaled_mm": _eight_bit_product,
    "sort": lambda given: [8 * given["self"].numel()] * 3,
    "sum": _sum,
}
