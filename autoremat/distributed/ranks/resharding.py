"""Moves a DTensor to other placements or to another mesh, and its gradient back.

Within a mesh DTensor's own redistribution does the work, except towards Partial, which it refuses.
Between meshes each rank is sent exactly the boxes of the tensor that it is to hold.
"""

from __future__ import annotations

import collections
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from autoremat import compat
from autoremat.compat import dtensors
from autoremat.distributed.channel import Peers
from autoremat.ir import collectives
from autoremat.passes.capture.tracer import current_tracer
from autoremat.stream.stream import current

Placements = tuple[Placement, ...]
Box = tuple[tuple[int, int], ...]
"""The start and the stop along each dimension."""

_MOST_DIMENSIONS = 64
_REDUCTIONS = ("sum", "avg", "max", "min")


@dataclass(frozen=True)
class _Whole:
    """The global description of one call of `reshard`, which all ranks must agree on."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    source: Placements
    target: Placements
    requires_grad: bool


def reshard(tensor: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """The same values as `tensor`, laid out over `mesh` as `placements` say. Differentiable.

    Every rank of either mesh must call it, and later run its backward. A rank outside `mesh` gets
    a DTensor whose local tensor is empty.

    Args:
        tensor: A DTensor on any mesh. A plain tensor is taken to be replicated over `mesh`.
        placements: A `Shard`, `Replicate` or `Partial` for each dimension of `mesh`.

    Raises:
        ValueError: On every rank, if placements are invalid on any, or if the ranks disagree on
            the tensor's shape, its dtype or the placements.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"reshard takes a DeviceMesh, not a {type(mesh).__name__}.")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"reshard takes a tensor, not a {type(tensor).__name__}.")
    if (stream := current()) is not None:
        return stream.call(reshard, (tensor, mesh, placements))  # type: ignore[no-any-return]
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    whole = _agreed_whole(tensor, mesh, placements)
    wanted = _checked(placements, mesh, len(whole.shape))
    # A rank that only receives may hold any placeholder, and still has to send gradients back.
    joins = whole.requires_grad and not tensor.requires_grad
    anchor = torch.empty(0, requires_grad=True) if joins else None
    source = tensor if whole.requires_grad else tensor.detach()
    return _Reshard.apply(source, anchor, mesh, wanted, whole)  # type: ignore[no-any-return]


def _agreed_whole(tensor: DTensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> _Whole:
    source = tensor.device_mesh

    def describe() -> _Whole | None:
        if source.device_type != mesh.device_type:
            raise ValueError(
                f"reshard cannot move a tensor from a {source.device_type} mesh to a "
                f"{mesh.device_type} mesh. Give both meshes the same device type."
            )
        if not (_is_member(source) or tensor.numel() or current_tracer()):
            _checked(placements, mesh, _MOST_DIMENSIONS)
            return None
        return _Whole(
            tuple(tensor.shape),
            tensor.dtype,
            tuple(tensor.placements),
            _checked(placements, mesh, tensor.dim()),
            tensor.requires_grad and torch.is_grad_enabled(),
        )

    # While tracing a rank is alone. The ranks compare their graphs' collectives afterwards.
    ranks = tuple(sorted({*_ranks(source), *_ranks(mesh)}))
    views = (
        {dist.get_rank(): describe()} if current_tracer() else Peers(others=[ranks]).each(describe)
    )
    described = {rank: view for rank, view in views.items() if view is not None}
    if not described:
        return _Whole(tuple(tensor.shape), tensor.dtype, tuple(tensor.placements), (), False)
    holders = [rank for rank in _ranks(source) if rank in described] or [*described]
    first = described[holders[0]]
    for rank, view in described.items():
        names = ("shape", "dtype", "source", "target", "requires_grad")
        for name in names if rank in holders else names[:-1]:
            if getattr(view, name) != getattr(first, name):
                what = f"{name} placements" if name in ("source", "target") else name
                raise ValueError(
                    f"The ranks disagree on the {what} in a reshard: {getattr(first, name)} on "
                    f"rank {holders[0]}, but {getattr(view, name)} on rank {rank}. For uneven "
                    "shards, give DTensor.from_local the global shape and stride."
                )
    return first


def _checked(placements: Sequence[Placement], mesh: DeviceMesh, dims: int) -> Placements:
    if not isinstance(placements, list | tuple) or len(placements) != mesh.ndim:
        raise ValueError(
            f"placements must be a list with one entry for each of the mesh's {mesh.ndim} "
            f"dimensions, not {placements!r}."
        )
    for placement in placements:
        if type(placement) not in (Shard, Replicate, Partial):
            raise ValueError(f"{placement!r} is not a Shard(dim), a Replicate() or a Partial().")
        if isinstance(placement, Shard) and not -dims <= placement.dim < dims:
            raise ValueError(f"{placement!r} does not fit a tensor of {dims} dimensions.")
    reductions = {p.reduce_op for p in placements if isinstance(p, Partial)}
    if len(reductions) > 1 or not reductions.issubset(_REDUCTIONS):
        raise ValueError(
            f"The Partial placements must share one of the reductions {', '.join(_REDUCTIONS)}, "
            f"not have {sorted(reductions)}."
        )
    return tuple(Shard(p.dim % dims) if isinstance(p, Shard) else p for p in placements)


class _Reshard(torch.autograd.Function):
    """Moves the tensor, and in the backward pass moves its gradient the other way."""

    @staticmethod
    def forward(
        ctx: Any, tensor: DTensor, _: Any, mesh: DeviceMesh, placements: Placements, whole: _Whole
    ) -> DTensor:
        ctx.source = tensor.device_mesh, _without_partial(whole.source)
        ctx.target, ctx.whole = (mesh, _without_partial(placements)), whole
        ctx.is_placeholder = tuple(tensor.shape) != whole.shape
        place = dtensors.new_place(ctx.source[0], whole.source, whole.shape, whole.dtype)
        source = dtensors.wrap(dtensors.local(tensor).detach(), place)
        return _move(source, mesh, placements, whole)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor | None, ...]:  # type: ignore[override]
        (source, old), (target, new) = ctx.source, ctx.target
        if not _is_same(source, target):
            # Ranks outside the mesh cannot know what placements the gradient has come in.
            gradient = _move(gradient, target, new, ctx.whole)
        moved = _move(gradient, source, old, ctx.whole)
        return None if ctx.is_placeholder else moved, None, None, None, None


def _move(tensor: DTensor, mesh: DeviceMesh, placements: Placements, whole: _Whole) -> DTensor:
    source = tensor.device_mesh
    if _is_same(source, mesh):
        pairs = zip(tensor.placements, placements, strict=True)
        reached = tuple(
            Replicate() if new.is_partial() and new != old else new for old, new in pairs
        )
        local = _redistributed(tensor, reached)
    else:
        reached = _without_partial(placements)
        local = _transferred(tensor, mesh, reached, whole)
    for index, have, want in zip(mesh.get_coordinate() or (), reached, placements, strict=False):
        # One rank holds the whole of a sum, since dividing it up would round.
        if index and have != want and want == Partial("sum"):
            local = torch.zeros_like(local)
    place = dtensors.new_place(mesh, placements, whole.shape, whole.dtype)
    return dtensors.wrap(local.contiguous().detach(), place)


def _redistributed(tensor: DTensor, placements: Placements) -> torch.Tensor:
    if _is_member(tensor.device_mesh) and tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    return dtensors.local(tensor)


def _transferred(
    tensor: DTensor, mesh: DeviceMesh, placements: Placements, whole: _Whole
) -> torch.Tensor:
    source, held = tensor.device_mesh, _without_partial(tensor.placements)
    if not all(type(placement) in (Shard, Replicate) for placement in held):
        held = (Replicate(),) * source.ndim
    owners = collections.defaultdict(list)
    for rank, box in _boxes(source, held, whole.shape).items():
        owners[box].append(rank)
    wanted, moves = _boxes(mesh, placements, whole.shape), []
    for (turn, (receiver, box)), (had, ranks) in itertools.product(
        enumerate(wanted.items()), owners.items()
    ):
        starts = [max(a[0], b[0]) for a, b in zip(box, had, strict=True)]
        size = [min(a[1], b[1]) - at for a, b, at in zip(box, had, starts, strict=True)]
        if all(n > 0 for n in size):
            sender = receiver if receiver in ranks else ranks[turn % len(ranks)]
            corners = ([at - r[0] for at, r in zip(starts, b, strict=True)] for b in (had, box))
            moves.append((sender, receiver, *corners, size))
    route = {"ranks": sorted({*_ranks(source), *wanted}), "moves": moves}
    nothing = [(0, 0)] * max(len(whole.shape), 1)
    shape = [stop - start for start, stop in wanted.get(dist.get_rank(), nothing)]
    local = _redistributed(tensor, held).to(whole.dtype)
    return collectives.transfer(local, shape, json.dumps(route))


def _boxes(mesh: DeviceMesh, placements: Placements, shape: Sequence[int]) -> dict[int, Box]:
    """Each rank's part, cut as `torch.chunk` cuts, one mesh dimension after another."""
    boxes = {}
    coordinates = itertools.product(*map(range, mesh.shape))
    for rank, coordinate in zip(_ranks(mesh), coordinates, strict=True):
        box = [(0, size) for size in shape]
        for placement, index, count in zip(placements, coordinate, mesh.shape, strict=True):
            if isinstance(placement, Shard):
                start, stop = box[placement.dim]
                step = -(-(stop - start) // count)
                first = min(start + index * step, stop)
                box[placement.dim] = first, min(first + step, stop)
        boxes[rank] = tuple(box)
    return boxes


def _without_partial(placements: Sequence[Placement]) -> Placements:
    """With Replicate for Partial. Every term of a sum has the sum's gradient."""
    return tuple(Replicate() if placement.is_partial() else placement for placement in placements)


def _ranks(mesh: DeviceMesh) -> list[int]:
    with compat.real_tensors():
        return mesh.mesh.flatten().tolist()


def _is_member(mesh: DeviceMesh) -> bool:
    return mesh.get_coordinate() is not None


def _is_same(first: DeviceMesh, second: DeviceMesh) -> bool:
    return first is second or (first.shape == second.shape and _ranks(first) == _ranks(second))
