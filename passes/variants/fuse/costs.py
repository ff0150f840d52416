"""Probes that know about the fused operators."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autoremat.compat import OpOverload
from autoremat.devices import Device, estimate, stand_ins
from autoremat.devices.absent import Absent
from autoremat.devices.measure import measure
from autoremat.devices.sampling import Sampler
from autoremat.ir import operators
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Call, Operand, Outcome, Probe, Spec, named_arguments
from autoremat.ir.uses import Uses
from autoremat.kernels import ops
from autoremat.passes.variants.tile.spans import Finder
from autoremat.values.hardware import Hardware

_PER_ROW_BYTES = 48
"""The loss head's labels, masks, scales and losses."""
_LEAST_CHUNK = 16
_TRIAL_CHUNKS = 8


def probe(device: Device, tick: Callable[[], None], is_resized: bool = False) -> Probe:
    plain = device.probe(tick, is_resized=is_resized)
    return _estimated(plain, device) if isinstance(device, Absent) else _checked(plain, device)


def for_variants(
    joint: JointGraph, device: Device, tick: Callable[[], None], room: int | None
) -> Probe:
    """The probe for changes to `joint`. It stays within `room` bytes, or if that is None,
    within what any plan for `joint` needs."""
    plain = probe(device, tick, joint.is_resized)
    if device.is_estimate:
        return plain

    @functools.cache
    def bounded() -> Probe:
        nbytes = room or _least_peak(joint)
        return Sampler(_in_smaller_chunks(plain, nbytes), device, nbytes)

    return lambda call: bounded()(call)


def has_kernels(device: Device) -> bool:
    """Whether the fused operators would run as kernels, and so are worth offering."""
    return device.is_estimate or ops.is_accelerated(device.place)


def _least_peak(joint: JointGraph) -> int:
    """A lower bound, from the operators that no tile replaces and that need all they touch."""
    spans = Finder(Uses(joint)).spans()
    classes = {rule.width for span in spans for rule in span.wide.values()}
    inputs = set(joint.inputs)

    def need(node: fx.Node) -> int:
        roots = {joint.values[n].root for n in node.all_input_nodes if n in joint.values} - inputs
        if not operators.has_tag(node.target, torch.Tag.pointwise):  # type: ignore[arg-type]
            roots.update(joint.computations[node].results)
        values = [joint.values[root] for root in roots]
        return (
            0 if any(classes & {*v.spec.shape} for v in values) else sum(v.nbytes for v in values)
        )

    needs = (need(node) for node in (*joint.forward, *joint.backward) if node in joint.computations)
    return max(1, 0, *needs, *(joint.values[node].nbytes for node in joint.gradients.values()))


def _in_smaller_chunks(probe: Probe, room: int) -> Probe:
    """Measures a loss head on a chunk that fits, since the one asked about may not."""

    def run(call: Call) -> Outcome:
        if not _is_head(call):
            return probe(call)
        assert isinstance(call.op, OpOverload)
        given = named_arguments(call.op, call.args, call.kwargs)
        x, weight, chunk = given["x"].spec, given["weight"].spec, given["chunk"]
        of_x, of_weight, _ = given.get("wanted", [False] * 3)
        total = _wide_total(given)
        fixed = (
            stand_ins.allocated_bytes(call) + of_x * x.nbytes + of_weight * weight.nbytes + total
        )
        # Besides the logits, the reference widens a part of them, and the CPU's product all.
        each = weight.shape[0] * (4 if x.dtype.itemsize == 4 else 8)
        smaller = chunk
        while smaller > _LEAST_CHUNK and fixed + smaller * each > room:
            smaller //= 2
        if smaller == chunk:
            return probe(call)
        changed = given | {"chunk": smaller}
        outcome = probe(dataclasses.replace(call, args=tuple(changed.values()), kwargs={}))
        workspace = total + math.ceil(max(outcome.workspace - total, 0) * chunk / smaller)
        spared = x.shape[0] * (1 / smaller - 1 / chunk) * _chunk_seconds(probe, call, smaller)
        seconds = max(outcome.seconds - spared, outcome.seconds * smaller / chunk)
        return dataclasses.replace(outcome, seconds=seconds, workspace=workspace)

    return run


def _chunk_seconds(probe: Probe, call: Call, chunk: int) -> float:
    """What one more chunk adds for the same rows, since each passes over the whole weight."""
    assert isinstance(call.op, OpOverload)
    given = named_arguments(call.op, call.args, call.kwargs)
    rows = min(given["x"].spec.shape[0], _TRIAL_CHUNKS * chunk)
    for name in given.keys() & {"x", "labels", "lse"}:
        spec = given[name].spec
        given[name] = Operand(
            spec._replace(shape=(rows, *spec.shape[1:])), given[name].storage, False
        )
    whole, halved = (
        probe(dataclasses.replace(call, args=(*(given | {"chunk": size}).values(),), kwargs={}))
        for size in (chunk, chunk // 2)
    )
    return max(halved.seconds - whole.seconds, 0.0) * chunk / rows


def _wide_total(given: dict[str, Any]) -> int:
    """The bytes in which a 16-bit weight's gradient is added up over the chunks."""
    x, is_wanted = given["x"].spec, given.get("wanted", [False] * 3)[1]
    return (
        4
        * given["weight"].spec.numel
        * (is_wanted and given["chunk"] < x.shape[0] and x.dtype.itemsize < 4)
    )


def _is_head(call: Call) -> bool:
    return _is_ours(call) and "cross_entropy" in operators.name(call.op)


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
        if not _is_head(call):
            return outcome
        assert isinstance(call.op, OpOverload)
        given = named_arguments(call.op, call.args, call.kwargs)
        x, weight, chunk = given["x"].spec, given["weight"].spec, given["chunk"]
        wanted = given.get("wanted", [False] * 3)
        classes, chunks = weight.shape[0], -(-x.shape[0] // chunk)
        logits = Spec((chunk, classes), (classes, 1), x.dtype, x.device)
        product = _product(x._replace(shape=(chunk, x.shape[1])), weight, hardware)
        total = _wide_total(given)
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
