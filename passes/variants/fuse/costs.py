"""Probes that know about the fused operators."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from autoremat.compat import OpOverload
from autoremat.devices import Device, estimate
from autoremat.devices.absent import Absent
from autoremat.devices.measure import measure
from autoremat.ir import operators
from autoremat.ir.spec import Call, Operand, Outcome, Probe, Spec, named_arguments
from autoremat.kernels import ops
from autoremat.values.hardware import Hardware

_PER_ROW_BYTES = 48
"""The loss head's labels, masks, scales and losses."""


def probe(device: Device, tick: Callable[[], None]) -> Probe:
    plain = device.probe(tick)
    return _estimated(plain, device) if isinstance(device, Absent) else _checked(plain, device)


def has_kernels(device: Device) -> bool:
    """Whether the fused operators would run as kernels, and so are worth offering."""
    return device.is_estimate or ops.is_accelerated(device.place)


def _checked(probe: Probe, device: Device) -> Probe:
    """Has each kernel check itself now, so that no step pays for that."""

    def run(call: Call) -> Outcome:
        if _is_ours(call) and device.runs_kernels:
            dtypes = [o.spec.dtype for o in call.operands if o.spec.shape]
            # The reference needs other workspace than the kernel, whose figures are on disk.
            if not ops.uses_triton(call.op, device.place, dtypes[0]):
                return measure(call, device)
        return probe(call)

    return run


def _estimated(probe: Probe, device: Absent) -> Probe:
    """Adds the loss head's matrix products and chunk, which its arguments do not show."""
    hardware = device.hardware

    def run(call: Call) -> Outcome:
        outcome = probe(call)
        if not _is_ours(call) or "cross_entropy" not in operators.name(call.op):
            return outcome
        assert isinstance(call.op, OpOverload)
        given = named_arguments(call.op, call.args, call.kwargs)
        x, weight, chunk = given["x"].spec, given["weight"].spec, given["chunk"]
        wanted = given.get("wanted", [False] * 3)
        classes, chunks = weight.shape[0], -(-x.shape[0] // chunk)
        logits = Spec((chunk, classes), (classes, 1), x.dtype, x.device)
        product = _product(x._replace(shape=(chunk, x.shape[1])), weight, hardware)
        is_summed_apart = wanted[1] and chunks > 1 and x.dtype.itemsize < 4
        total = 4 * weight.numel * is_summed_apart
        traffic = 3 * logits.nbytes + 2 * wanted[1] * max(total, weight.nbytes)
        each = (1 + sum(wanted[:2])) * product + traffic / hardware.bandwidth
        parts = logits.nbytes, total, _PER_ROW_BYTES * x.shape[0]
        workspace = sum(device.footprint(nbytes) for nbytes in parts)
        return dataclasses.replace(outcome, seconds=chunks * each, workspace=workspace)

    return run


def _product(x: Spec, weight: Spec, hardware: Hardware) -> float:
    turned = weight._replace(shape=weight.shape[::-1], stride=weight.stride[::-1])
    operands: tuple[Any, ...] = Operand(x, 0, False), Operand(turned, 1, False)
    call = Call(torch.ops.aten.mm.default, operands, {})
    return estimate.estimate(call, hardware, x.device).seconds


def _is_ours(call: Call) -> bool:
    return getattr(call.op, "namespace", None) == "autoremat"
