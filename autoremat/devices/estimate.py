"""What an operator call would do on a GPU that is not here: meta kernels and the card's prices."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.devices import workspaces
from autoremat.devices.prices import Prices
from autoremat.ir import operators
from autoremat.ir.spec import (
    Call,
    Outcome,
    Result,
    describe_results,
    leaves,
    named_arguments,
    substitute,
)
from autoremat.values.errors import CaptureError

_GATHERS = frozenset({"embedding", "gather", "index", "index_select", "nll_loss_forward"})
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_grouped_mm"), ("self", "mat2")),
    **dict.fromkeys(("addmm", "addmm_"), ("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "baddbmm_"), ("batch1", "batch2")),
}
"""With the names of their two factors."""
_QUANTIZED_PRODUCTS = ("gemm_4bit", "int8_scaled_mm")
"""bitsandbytes'."""
_SHAPE_ONLY = ("_like", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros")


def on_meta(call: Call, device: torch.device) -> tuple[list[torch.Tensor], Any, Any]:
    """The call's operands and what it returns, without data, and the latter with `Result`s."""
    with compat.real_tensors(), torch.no_grad():
        flats = (
            torch.empty(o.spec.extent, dtype=o.spec.dtype, device="meta") for o in call.operands
        )
        tensors = [o.spec.view_of(flat) for o, flat in zip(call.operands, flats, strict=True)]
        args, kwargs = call.bind(tensors)
        if "device" in kwargs:
            kwargs |= {"device": torch.device("meta"), "pin_memory": None}
        try:
            is_grouped = operators.name(call.op) == "_grouped_mm"
            returned = (_grouped_product if is_grouped else call.op)(*args, **kwargs)
        except NotImplementedError as error:
            raise CaptureError(
                f"calls {call.op}, which has no meta kernel to estimate with",
                "Register one with torch.library.register_fake.",
            ) from error
        returns = substitute(
            describe_results(returned, tensors),
            Result,
            lambda result: dataclasses.replace(result, spec=result.spec._replace(device=device)),
        )
    return tensors, returned, returns


def estimate(call: Call, prices: Prices, device: torch.device) -> Outcome:
    """`device` is where the traced tensors claim to be."""
    assert isinstance(call.op, OpOverload)
    tensors, returned, returns = on_meta(call, device)
    args, kwargs = call.bind(tensors)
    name, arguments = operators.name(call.op), named_arguments(call.op, args, kwargs)
    seconds = _product_seconds(name, arguments, prices)
    if seconds is None:
        count = flop_registry.get(call.op.overloadpacket)
        flops = count(*args, **kwargs, out_val=returned) if count else 0
        dtype = call.operands[0].spec.dtype if flops else torch.float32
        kind = "conv" if "convolution" in name else "matmul"
        seconds = prices.other(flops, _traffic(call, returns), dtype, kind)
    reusable = [
        index
        for index in operators.overwritable(call, returns)
        if operators.overwriting(call.op, args, kwargs, tensors[index])
    ]
    workspace = workspaces.workspace(name, arguments)
    return Outcome(returns, seconds, workspace, operators.may_draw(call), tuple(reusable))


def _grouped_product(
    left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor | None = None, *_: Any, **__: Any
) -> torch.Tensor:
    """Its meta kernel refuses fp32, for which CUDA has a loop. Rows are aligned to 16 bytes."""
    groups = () if left.dim() != right.dim() else (len(left if offs is None else offs),)
    multiple, columns = 16 // left.itemsize, right.shape[-1]
    padded = left.new_empty(*groups, left.shape[-2], -(-columns // multiple) * multiple)
    return left.new_empty_strided((*padded.shape[:-1], columns), padded.stride())


def _product_seconds(name: str, given: dict[str, Any], prices: Prices) -> float | None:
    """None for an operator that is neither made of plain matrix products nor attention."""
    if name.startswith("linear_cross_entropy"):
        return _loss_head_seconds(given, prices)
    if "attention" in name and given.keys() >= {"query", "key"} and given["key"].dim() == 4:
        is_causal = bool(given.get("is_causal"))
        return prices.attention(given["query"], given["key"], is_causal, "backward" in name)
    if name in _QUANTIZED_PRODUCTS:  # The weight is unpacked first.
        x = given["A"]
        n, k = given.get("shapeB") or given["B"].shape
        unpacking = prices.traffic(given["B"].nbytes + n * k * x.itemsize)
        return unpacking + prices.product(x.numel() // k, n, k, x.dtype)
    if name not in _PRODUCTS:
        return None
    left, right = (given[operand] for operand in _PRODUCTS[name])
    (m, k), n, offsets = left.shape[-2:], right.shape[-1], given.get("offs")
    count = len(offsets) if offsets is not None else len(left) if left.dim() == 3 else 1
    if offsets is not None and count:  # The groups share out one size.
        m, k, n = {(2, 3): (m / count, k, n), (2, 2): (m, k / count, n)}.get(
            (left.dim(), right.dim()), (m, k, n / count)
        )
    return prices.product(m, n, k, left.dtype, count)


def _loss_head_seconds(given: dict[str, Any], prices: Prices) -> float:
    """Each chunk has a product for its logits, and one for each gradient."""
    x, weight, chunk = given["x"], given["weight"], given["chunk"]
    (classes, width), (of_x, of_weight, _) = weight.shape, given.get("wanted", [False] * 3)
    rows, total = min(chunk, len(x)), workspaces.weight_total(x, weight, chunk, of_weight)
    traffic = 3 * rows * classes * x.itemsize + 2 * of_weight * max(total, weight.nbytes)
    each = prices.product(rows, classes, width, x.dtype) + prices.traffic(traffic)
    each += of_x * prices.product(rows, width, classes, x.dtype)
    each += of_weight * prices.product(classes, width, rows, x.dtype)
    return float(math.ceil(len(x) / chunk) * each)


def _traffic(call: Call, returns: Any) -> int:
    name = operators.name(call.op)
    written = sum(result.spec.nbytes for result in leaves(returns, Result))
    if "empty" in name:
        return 0
    if name.endswith(_SHAPE_ONLY):
        return written
    if name in _GATHERS:
        return 2 * written
    specs = (operand.spec for operand in call.operands)
    return written + sum(min(s.numel, s.extent - s.offset) * s.dtype.itemsize for s in specs)
