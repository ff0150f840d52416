"""Collectives as graph operators.

Each operator here is one of torch's functional collectives followed by its wait, so the planner
can keep, free or rerun its result like any other. None is run while tracing: a rank that traces
alone must not talk to the others.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from autoremat import compat
from autoremat.compat import OpOverload, live, process_groups
from autoremat.ir.spec import Spec
from autoremat.values.errors import CaptureError

NAMESPACE = "autoremat_c10d"
_library = torch.library.Library(NAMESPACE, "DEF")


def _finished(start: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
    """Run a collective on `tensor` and wait until gloo's threads have let go of all its memory.

    Otherwise they free it a moment later, which is after the plan has counted it as free.
    """
    tensor = tensor.contiguous()
    if not process_groups.uses_threads(tensor.device):
        result = start(tensor)
        return result if result is None else process_groups.wait(result)
    holders = process_groups.holders(tensor)
    result = start(tensor.detach())
    if result is not None:
        result = compat.unversioned(process_groups.wait(result))
        process_groups.until_held_by(result, 1)
    process_groups.until_held_by(tensor, holders)
    return result


def _define(schema: str) -> Callable[[Callable[..., torch.Tensor]], OpOverload]:
    def define(function: Callable[..., torch.Tensor]) -> OpOverload:
        name = _library.define(schema)
        _library.impl(name, function, "CompositeExplicitAutograd")
        return getattr(getattr(torch.ops, NAMESPACE), name).default

    return define


@_define("all_reduce(Tensor input, str reduction, str group) -> Tensor")
def all_reduce(tensor: torch.Tensor, *rest: Any) -> torch.Tensor:
    return _finished(lambda x: process_groups.functional().all_reduce(x, *rest), tensor)


@_define("all_gather(Tensor input, int size, str group) -> Tensor")
def all_gather(tensor: torch.Tensor, *rest: Any) -> torch.Tensor:
    return _finished(lambda x: process_groups.functional().all_gather_into_tensor(x, *rest), tensor)


@_define("reduce_scatter(Tensor input, str reduction, int size, str group) -> Tensor")
def reduce_scatter(tensor: torch.Tensor, reduction: str, size: int, group: str) -> torch.Tensor:
    if process_groups.uses_threads(tensor.device):
        # This is what gloo does, on a copy that it frees whenever its thread gets to it.
        rank = process_groups.resolve(group).rank()
        return all_reduce(tensor, reduction, group).chunk(size)[rank].clone()
    scatter = process_groups.functional().reduce_scatter_tensor
    return _finished(lambda x: scatter(x, reduction, size, group), tensor)


@_define("all_to_all(Tensor input, int[] received, int[] sent, str group) -> Tensor")
def all_to_all(tensor: torch.Tensor, *rest: Any) -> torch.Tensor:
    return _finished(lambda x: process_groups.functional().all_to_all_single(x, *rest), tensor)


@_define("broadcast(Tensor input, int source, str group) -> Tensor")
def broadcast(tensor: torch.Tensor, *rest: Any) -> torch.Tensor:
    return _finished(lambda x: process_groups.functional().broadcast(x, *rest), tensor)


@_define("transpose_shards(Tensor input, int gathered, int split, str group) -> Tensor")
def transpose_shards(tensor: torch.Tensor, *rest: Any) -> torch.Tensor:
    return process_groups.transpose_shards(tensor, *rest).contiguous()


@_define("transfer(Tensor input, int[] shape, str route) -> Tensor")
def transfer(tensor: torch.Tensor, shape: Sequence[int], route: str) -> torch.Tensor:
    """Move boxes between ranks. `route` is JSON: the ranks, and for each move the sender, the
    receiver, the box's corner in the tensors of both, and its size."""
    me, result = dist.get_rank(), tensor.new_empty(shape)
    pending: list[tuple[Any, torch.Tensor, torch.Tensor | None]] = []
    # Every rank takes the moves in one order, so none waits for a rank that waits for it.
    for sender, receiver, origin, corner, size in json.loads(route)["moves"]:
        if sender == receiver == me:
            _box(result, corner, size).copy_(_box(tensor, origin, size))
        elif sender == me:
            piece = _box(tensor, origin, size).contiguous()
            pending.append((dist.isend(piece, receiver), piece, None))
        elif receiver == me:
            box = _box(result, corner, size)
            piece = box if box.is_contiguous() else box.new_empty(size)
            pending.append((dist.irecv(piece, sender), piece, None if piece is box else box))
    for work, piece, place in pending:
        work.wait()
        if place is not None:
            place.copy_(piece)
    return result


@_define("shard(Tensor input, int index, int size, str group) -> Tensor")
def shard(tensor: torch.Tensor, index: int, size: int, group: str) -> torch.Tensor:
    """This rank's part of a dense tensor that all ranks have. It tells no other rank."""
    piece = tensor.as_strided([tensor.numel()], [1]).chunk(size)[index].clone()
    if live.backward_number() < 0:
        piece.whole = tensor  # type: ignore[attr-defined]
    return piece


@_define("unshard(Tensor input, int[] shape, int[] stride, str group) -> Tensor")
def unshard(piece: torch.Tensor, shape: list[int], stride: list[int], group: str) -> torch.Tensor:
    """The tensor that `shard` was given. Right after it, that is still at hand."""
    if "whole" in vars(piece):
        return vars(piece).pop("whole")
    size = process_groups.resolve(group).size()
    return all_gather(piece, size, group).as_strided(shape, stride)


def _box(tensor: torch.Tensor, corner: Sequence[int], size: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(at, at + n) for at, n in zip(corner, size, strict=True))]


def reduce_in_place(tensor: torch.Tensor, op: Any, group: Any) -> None:
    _finished(lambda alias: dist.all_reduce(alias, op, group), tensor)


_BLOCKING = {
    "all_reduce": all_reduce,
    "all_gather_into_tensor": all_gather,
    "reduce_scatter_tensor": reduce_scatter,
    "all_to_all_single": all_to_all,
    "broadcast": broadcast,
    "shard_dim_alltoall": transpose_shards,
}


def is_blocking(op: object) -> bool:
    return isinstance(op, OpOverload) and op.namespace == NAMESPACE


def is_wait(op: OpOverload) -> bool:
    return op.name().partition("::")[2] in ("wait_tensor", "_wrap_tensor_autograd")


def blocking(op: OpOverload, args: tuple[Any, ...]) -> tuple[OpOverload, tuple[Any, ...]]:
    """The operator here that does what torch's `op` does, and its arguments."""
    if is_blocking(op):
        return op, args
    name = op.name().partition("::")[2]
    if name not in _BLOCKING or op.namespace == "c10d":
        raise CaptureError(
            f"runs the collective {name}, which a graph cannot hold",
            "Use DTensor, autoremat.reshard or torch's functional collectives.",
        )
    return _BLOCKING[name], (*args[:-1], getattr(args[-1], "group_name", args[-1]))


def ranks_of(op: object, args: Sequence[Any]) -> tuple[int, ...]:
    """The global ranks that take part in a call."""
    if op is transfer:
        return tuple(json.loads(args[-1])["ranks"])
    return tuple(sorted(dist.get_process_group_ranks(process_groups.resolve(args[-1]))))


def describe(op: OpOverload, args: Sequence[Any], spec: Spec) -> Hashable:
    """What all the ranks of a call must have in common. `spec` is its input's."""
    if op is transfer:
        return op.name(), args[-1], str(spec.dtype)
    if op is all_to_all:
        return op.name(), str(spec.dtype)
    return op.name(), spec.shape, str(spec.dtype), *args[1:-1]
