"""Probes that know about the fused operators."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autoremat.devices import Device, stand_ins, workspaces
from autoremat.devices.measure import measure
from autoremat.devices.sampling import Sampler
from autoremat.ir import operators
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Call, Operand, Outcome, Probe, named_arguments
from autoremat.ir.uses import Uses
from autoremat.kernels import ops
from autoremat.passes.variants.tile.seeds import after_products
from autoremat.passes.variants.tile.spans import Finder

_LEAST_CHUNK = 16
_TRIAL_CHUNKS = 8


def for_variants(
    joint: JointGraph, device: Device, tick: Callable[[], None], room: int | None
) -> Probe:
    """The probe for changes to `joint`. It stays within `room` bytes, or if that is None,
    within what any plan for `joint` needs."""
    plain = device.probe(tick, is_resized=joint.resized_from is not None)
    if device.is_estimate:
        return plain

    def checked(call: Call) -> Outcome:
        """Has each kernel check itself now, so that no step pays for that."""
        if _is_ours(call) and not device.is_host:
            dtypes = [o.spec.dtype for o in call.operands if o.spec.shape]
            # The reference needs other workspace than the kernel, whose figures are on disk.
            if not ops.uses_triton(call.op, device.place, dtypes[0]):
                return measure(call, device)
        return plain(call)

    @functools.cache
    def bounded() -> Probe:
        nbytes = room or _least_peak(joint)
        return Sampler(functools.partial(_in_smaller_chunks, checked, nbytes), device, nbytes)

    return lambda call: bounded()(call)


def has_kernels(device: Device) -> bool:
    """Whether the fused operators would run as kernels, and so are worth offering."""
    return device.is_estimate or ops.is_accelerated(device.place)


def _least_peak(joint: JointGraph) -> int:
    """A lower bound, from the operators that no tile replaces and that need all they touch."""
    spans = after_products(Finder(Uses(joint)), set())
    classes = {joint.values[root].spec.shape[-1] for span in spans for root in span.wide}
    inputs = set(joint.inputs)

    def need(node: fx.Node) -> int:
        roots = {joint.values[n].root for n in node.all_input_nodes if n in joint.values} - inputs
        if not operators.has_tag(node.target, torch.Tag.pointwise):  # type: ignore[arg-type]
            roots.update(joint.computations[node].results)
        values = [joint.values[root] for root in roots]
        is_tiled = any(classes & {*value.spec.shape} for value in values)
        return 0 if is_tiled else sum(value.nbytes for value in values)

    needs = (need(node) for node in (*joint.forward, *joint.backward) if node in joint.computations)
    return max(1, 0, *needs, *(joint.values[node].nbytes for node in joint.gradients.values()))


def _in_smaller_chunks(probe: Probe, room: int, call: Call) -> Outcome:
    """Measures a loss head on a chunk that fits, since the one asked about may not."""
    if not (_is_ours(call) and "cross_entropy" in operators.name(call.op)):
        return probe(call)
    given = named_arguments(call.op, call.args, call.kwargs)  # type: ignore[arg-type]
    x, weight, chunk = given["x"].spec, given["weight"].spec, given["chunk"]
    of_x, of_weight, _ = given.get("wanted", [False] * 3)
    total = workspaces.weight_total(x, weight, chunk, of_weight)
    fixed = stand_ins.allocated_bytes(call) + of_x * x.nbytes + of_weight * weight.nbytes + total
    # Besides the logits, the reference widens a part of them, and the CPU's product all.
    each = weight.shape[0] * (4 if x.dtype.itemsize == 4 else 8)
    smaller = chunk
    while smaller > _LEAST_CHUNK and fixed + smaller * each > room:
        smaller //= 2
    if smaller == chunk:
        return probe(call)

    def probe_with(**changed: Any) -> Outcome:
        return probe(dataclasses.replace(call, args=(*(given | changed).values(),), kwargs={}))

    outcome = probe_with(chunk=smaller)
    workspace = total + math.ceil(max(outcome.workspace - total, 0) * chunk / smaller)
    # Each chunk passes over the whole weight. Twice as many for the same rows show what that adds.
    rows = min(x.shape[0], _TRIAL_CHUNKS * smaller)
    few = {name: _first_rows(given[name], rows) for name in given.keys() & {"x", "labels", "lse"}}
    whole, halved = (probe_with(**few, chunk=size).seconds for size in (smaller, smaller // 2))
    spared = x.shape[0] * (1 / smaller - 1 / chunk) * max(halved - whole, 0.0) * smaller / rows
    seconds = max(outcome.seconds - spared, outcome.seconds * smaller / chunk)
    return dataclasses.replace(outcome, seconds=seconds, workspace=workspace)


def _first_rows(operand: Operand, rows: int) -> Operand:
    spec = operand.spec._replace(shape=(rows, *operand.spec.shape[1:]))
    return Operand(spec, operand.storage, False)


def _is_ours(call: Call) -> bool:
    return getattr(call.op, "namespace", None) == "autoremat"
