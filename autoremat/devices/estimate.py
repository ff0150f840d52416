"""What an operator call would do on a GPU that is not here: meta kernels and a roofline."""

from __future__ import annotations

import dataclasses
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
    arguments = named_arguments(call.op, args, kwargs)
    seconds = max(
        _matrix_seconds(call.op, args, kwargs, returned, hardware),
        _traffic(call, returns) / (hardware.bandwidth * _BANDWIDTH_EFFICIENCY),
    )
    reusable = [
        index
        for index in operators.overwritable(call, returns)
        if operators.overwriting(call.op, args, kwargs, tensors[index])
    ]
    workspace = workspaces.workspace(operators.name(call.op), arguments)
    random = operators.may_draw(call)
    return Outcome(returns, _LAUNCH_SECONDS + seconds, workspace, random, tuple(reusable))


def _grouped_product(
    left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor | None = None, *_: Any, **__: Any
) -> torch.Tensor:
    """Its meta kernel refuses fp32, for which CUDA has a loop. Rows are aligned to 16 bytes."""
    groups = () if left.dim() != right.dim() else (len(left if offs is None else offs),)
    multiple, columns = 16 // left.itemsize, right.shape[-1]
    padded = left.new_empty(*groups, left.shape[-2], -(-columns // multiple) * multiple)
    return left.new_empty_strided((*padded.shape[:-1], columns), padded.stride())


def _matrix_seconds(
    op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], returned: Any, hardware: Hardware
) -> float:
    formula, arguments = flop_registry.get(op.overloadpacket), named_arguments(op, args, kwargs)
    if operators.name(op) in _QUANTIZED_PRODUCTS:
        flops = 2 * returned.numel() * arguments["A"].shape[-1]
    elif operators.name(op) == "_grouped_mm":
        left, right = args[:2]
        flops = 2 * left.numel() * right.shape[-1]
    elif formula is None:
        return 0.0
    elif "query" in arguments:
        query, key = arguments["query"], arguments["key"]
        flops = 4 * query.numel() * key.shape[-2] * (2.5 if "backward" in operators.name(op) else 1)
        flops /= 2 if arguments.get("is_causal") else 1
    else:
        flops = formula(*args, **kwargs, out_val=returned)
    peak, dtype = hardware.flops, next(leaves(args, torch.Tensor)).dtype
    if hardware.capability < 8 and (dtype.itemsize > 2 or dtype == torch.bfloat16):
        peak = hardware.fp32_flops or peak / 16
    elif dtype.itemsize > 2:
        uses_tf32 = compat.allows_tf32("conv" if "convolution" in operators.name(op) else "matmul")
        peak = peak / 2 if uses_tf32 else hardware.fp32_flops or peak / 16
    return float(flops / (peak * _MATRIX_EFFICIENCY))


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
