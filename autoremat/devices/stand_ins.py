"""Real tensors to measure a call on, with values that it accepts and that make it do real work.

An integer out of range trips an assertion on a GPU, which the process does not survive. Offsets
that are all zero leave a kernel nothing to do, and equal indices make its threads queue.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from autoremat.compat import OpOverload
from autoremat.ir import operators
from autoremat.ir.spec import Call, Operand, named_arguments

_PATTERN = 4099
"""Synthetic floats repeat after this many, as computing them all would take longer."""
_GOLDEN = 0.6180339887
_SCATTER = 7919
"""A prime, so that its multiples visit every index."""
_GROUP_ROWS = 16
"""Grouped matrix products want each group aligned."""
_ALONG_A_DIM = ("gather", "scatter", "index_")


def of_call(call: Call, divides: bool = False) -> list[torch.Tensor]:
    """A tensor for each operand. One is valid as a divisor, and zero as almost anything else."""
    divides |= operators.has_tag(call.op, torch.Tag.pointwise) or "div" in operators.name(call.op)
    divides |= operators.name(call.op) == "nonzero_static"  # Its workspace is largest with no zero.
    tensors = of(call.operands, integers=int(divides))
    pairs = zip(call.operands, tensors, strict=True)
    made_up = {
        id(tensor) for operand, tensor in pairs if _is_made_up(operand) and _is_integer(tensor)
    }
    if made_up and isinstance(call.op, OpOverload):
        name, given = operators.name(call.op), named_arguments(call.op, *call.bind(tensors))
        for argument, tensor in given.items():
            if id(tensor) in made_up and (values := _partition(name, argument, given)) is not None:
                tensor.copy_(values)
        if call.op.namespace == "aten":
            _spread([(t, n) for t, n in _indices(name, given) if id(t) in made_up and n])
    if operators.name(call.op) == "masked_scatter_backward" and _is_made_up(call.operands[1]):
        _select_most(tensors[1], tensors[0].numel(), math.prod(call.args[2]))
    return tensors


def of(operands: Sequence[Operand], integers: int) -> list[torch.Tensor]:
    """Real tensors for `operands`, sharing memory as they do."""
    flats = {}
    for key, (extent, place) in _extents(operands).items():
        flats[key] = torch.empty(extent, dtype=key[1], device=place)
        _fill(flats[key], integers, len(flats))

    def tensor(operand: Operand) -> torch.Tensor:
        spec, whole = operand.spec, _borrowed(operand)
        if operand.value is not None:
            return operand.value()
        if whole is None:
            return spec.view_of(flats[operand.storage, spec.dtype])
        return spec._replace(offset=spec.offset + int(whole.storage_offset())).view_of(
            whole.detach()
        )

    return [tensor(operand) for operand in operands]


def allocated_bytes(call: Call) -> int:
    """What the operands of `call` take, other than those that are there anyway."""
    anew = [o for o in call.operands if o.value is not None and _borrowed(o) is None]
    return _made_up_bytes(call) + sum(operand.spec.nbytes for operand in anew)


def peak(call: Call, made: int) -> int:
    """The most that `of_call` allocates, and then a run that takes `made` bytes more."""
    largest = max((extent for extent, _ in _extents(call.operands).values()), default=0)
    return _made_up_bytes(call) + max(made, 4 * min(largest, _PATTERN))


def _made_up_bytes(call: Call) -> int:
    extents = _extents(call.operands).items()
    return sum(extent * dtype.itemsize for (_, dtype), (extent, _) in extents)


def _extents(
    operands: Sequence[Operand],
) -> dict[tuple[int, torch.dtype], tuple[int, torch.device]]:
    extents: dict[tuple[int, torch.dtype], tuple[int, torch.device]] = {}
    for operand in operands:
        if _is_made_up(operand):
            spec, key = operand.spec, (operand.storage, operand.spec.dtype)
            extents[key] = max(extents.get(key, (0,))[0], spec.extent), spec.device
    return extents


def _borrowed(operand: Operand) -> torch.Tensor | None:
    """The model's own tensor, which is no part of the budget, while a copy of it would be."""
    spec = operand.spec
    whole = operand.resident() if operand.resident and not operand.written else None
    if whole is None or (whole.dtype, whole.device) != (spec.dtype, spec.device):
        return None
    reach = (whole.storage_offset() + spec.extent) * spec.dtype.itemsize
    return whole if reach <= whole.untyped_storage().nbytes() else None


def _fill(flat: torch.Tensor, integers: int, phase: int) -> None:
    """Operands differ by their `phase`: equal ones would hide how an operator rounds."""
    if not (flat.is_floating_point() or flat.is_complex()):
        flat.fill_(integers)
        return
    # Values inside (0, 1) are valid as probabilities, logarithms and divisors alike. They are made
    # where they are needed, since a copy from the host would wait for the device.
    count = min(len(flat), _PATTERN)
    pattern = torch.arange(phase, phase + count, dtype=torch.float32, device=flat.device)
    pattern.mul_(_GOLDEN).frac_().mul_(0.8).add_(0.1)
    whole = len(flat) - len(flat) % max(count, 1)
    flat[:whole].view(whole // max(count, 1), count).copy_(pattern)
    flat[whole:].copy_(pattern[: len(flat) - whole])


def _is_made_up(operand: Operand) -> bool:
    return operand.value is None and _borrowed(operand) is None


def _is_integer(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.numel() > 0


def _partition(name: str, argument: str, given: dict[str, Any]) -> torch.Tensor | None:
    """For an argument that divides something among groups: equal shares."""
    tensor = given[argument]
    count = tensor.shape[-1] if tensor.dim() else 1
    others = [t for t in given.values() if isinstance(t, torch.Tensor) and t is not tensor]

    def bounds(total: int, groups: int, multiple: int = 1) -> torch.Tensor:
        found = torch.arange(groups + 1, device=tensor.device) * total // max(groups, 1)
        found[:-1].floor_divide_(multiple).mul_(multiple)
        return found

    if argument == "offs" and len(others) > 1:
        left, right = others[:2]
        total = right.shape[-1] if left.dim() == 3 else left.shape[0 if right.dim() == 3 else 1]
        return bounds(total, count, _GROUP_ROWS)[1:]
    if argument == "repeats" and given.get("output_size") is not None:
        return bounds(given["output_size"], count).diff().view(tensor.shape)
    if argument.startswith(("cum_seq_", "cu_seq")):
        is_keys = argument.removesuffix("v").endswith("k")
        rows = next((given[n] for n in (("key", "k") if is_keys else ()) if n in given), others[0])
        return bounds(rows.shape[1 if rows.dim() == 4 else 0], count - 1)
    if argument == "offsets" and "embedding_bag" in name:
        groups = count - bool(given.get("include_last_offset"))
        return bounds(given["indices"].numel(), groups)[:count]
    if argument in ("lengths", "offsets") and "segment_reduce" in name:
        total = given["data"].shape[given.get("axis", 0)]
        return bounds(total, count).diff() if argument == "lengths" else bounds(total, count - 1)
    if "pivots" in argument or argument == "bag_size":
        return torch.arange(1, count + 1, device=tensor.device)
    return None


def _indices(name: str, given: dict[str, Any]) -> list[tuple[Any, int]]:
    """Each argument that picks from a dimension, with that dimension's size."""
    source = given.get("self")
    if "embedding" in name and "indices" in given:
        table: Any = given.get("weight", source)
        return [(given["indices"], given.get("num_weights") or len(table))]
    if source is None or not source.dim():
        return []
    if isinstance(given.get("indices"), list | tuple):
        # A mask stands for as many dimensions as it has.
        are_plain = all(index is None or _is_integer(index) for index in given["indices"])
        return [*zip(given["indices"], source.shape, strict=False)] if are_plain else []
    if name.startswith(_ALONG_A_DIM) and {"index", "dim"} <= given.keys():
        return [(given["index"], source.shape[given["dim"]])]
    if name.startswith("nll_loss"):
        return [(given["target"], source.shape[min(source.dim() - 1, 1)])]
    return []


def _select_most(mask: torch.Tensor, among: int, most: int) -> None:
    """Make a mask that is broadcast to `among` numbers select as many as it can, up to `most`."""
    flat = mask.as_strided([mask.untyped_storage().nbytes()], [1], 0)
    flat[: most * len(flat) // max(among, 1)].fill_(True)


def _spread(indices: list[tuple[torch.Tensor, int]]) -> None:
    """Whole storages are filled, since an index may be expanded or share one with another."""
    limits: dict[int, int] = {}
    for tensor, limit in indices:
        storage = tensor.untyped_storage()
        limit = limits[id(storage)] = min(limit, limits.get(id(storage), limit))
        flat = tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
        torch.arange(len(flat), out=flat).mul_(_SCATTER).remainder_(limit)
