"""What an operator call would do on a GPU that is not here: meta kernels and a roofline."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.devices import workspaces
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
from autoremat.values.hardware import Hardware

# Assumed, not measured: round figures for what tuned kernels reach of a data sheet's peaks.
_MATRIX_EFFICIENCY = 0.65
_BANDWIDTH_EFFICIENCY = 0.8
_LAUNCH_SECONDS = 4e-6

_GATHERS = frozenset({"embedding", "gather", "index", "index_select", "nll_loss_forward"})
_QUANTIZED_PRODUCTS = ("gemm_4bit", "int8_scaled_mm")
"""bitsandbytes'."""
_SHAPE_ONLY = ("_like", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros")


def estimate(call: Call, hardware: Hardware, device: torch.device) -> Outcome:
    """`device` is where the traced tensors claim to be."""
    assert isinstance(call.op, OpOverload)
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
    name, arguments = operators.name(call.op), named_arguments(call.op, args, kwargs)
    if name.startswith("linear_cross_entropy"):
        seconds = _loss_head_seconds(arguments, hardware)
    else:
        flops = _flops(call.op, args, kwargs, returned)
        dtype = call.operands[0].spec.dtype if flops else torch.float32
        seconds = _roofline(name, flops, dtype, _traffic(call, returns), hardware)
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


def _flops(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], returned: Any) -> float:
    """Of its matrix products."""
    name, given = operators.name(op), named_arguments(op, args, kwargs)
    if name in _QUANTIZED_PRODUCTS:
        return float(2 * returned.numel() * given["A"].shape[-1])
    if name == "_grouped_mm":
        return float(2 * args[0].numel() * args[1].shape[-1])
    if op.overloadpacket not in flop_registry:
        return 0.0
    if "query" in given:
        flops = 4 * given["query"].numel() * given["key"].shape[-2]
        return float(
            flops * (2.5 if "backward" in name else 1) / (1 + bool(given.get("is_causal")))
        )
    return float(flop_registry[op.overloadpacket](*args, **kwargs, out_val=returned))


def _roofline(
    name: str, flops: float, dtype: torch.dtype, nbytes: int, hardware: Hardware
) -> float:
    peak, fp32 = hardware.flops, hardware.fp32_flops or hardware.flops / 16
    if hardware.capability < 8 and (dtype.itemsize > 2 or dtype == torch.bfloat16):
        peak = fp32
    elif dtype.itemsize > 2:
        uses_tf32 = compat.allows_tf32("conv" if "convolution" in name else "matmul")
        peak = peak / 2 if uses_tf32 else fp32
    moving = nbytes / (hardware.bandwidth * _BANDWIDTH_EFFICIENCY)
    return _LAUNCH_SECONDS + max(flops / (peak * _MATRIX_EFFICIENCY), moving)


def _loss_head_seconds(given: dict[str, Any], hardware: Hardware) -> float:
    """Each chunk has a product for its logits, and one for each gradient."""
    x, weight, chunk = given["x"], given["weight"], given["chunk"]
    of_x, of_weight, _ = given.get("wanted", [False] * 3)
    rows, logits = chunk * x.shape[1] * x.itemsize, chunk * len(weight) * x.itemsize
    flops = 2 * chunk * weight.numel()
    product = _roofline("mm", flops, x.dtype, rows + weight.nbytes + logits, hardware)
    total = workspaces.weight_total(x, weight, chunk, of_weight)
    traffic = 3 * logits + 2 * of_weight * max(total, weight.nbytes)
    each = (1 + of_x + of_weight) * product + traffic / hardware.bandwidth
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
