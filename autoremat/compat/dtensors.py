"""Tensors that wrap a rank's own tensor: DTensors, and results of collectives still under way.

A graph holds local tensors only. They are unwrapped on the way in and wrapped on the way out.
The private details of these classes are kept here, and torch's DTensor package, which is slow to
import, is loaded only by whoever makes one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

Placed = Any
"""A DTensor's mesh, placements, and global shape and strides."""


@dataclass
class Placements:
    """How a graph's local results are to be wrapped."""

    gradients: dict[int, Placed] = field(default_factory=dict)
    """By the position of the input."""
    outputs: dict[fx.Node, Placed] = field(default_factory=dict)
    has_collectives: bool = False


def _classify(cls: type) -> str | None:
    names = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("torch.dist")}
    if cls.__name__ == "DTensor" and names:
        return "distributed"
    return "pending" if "AsyncCollectiveTensor" in names else None


_kind: Callable[[type], str | None] = functools.cache(_classify)


def is_distributed_type(cls: type) -> bool:
    return _kind(cls) == "distributed"


def is_distributed(tensor: object) -> bool:
    return _kind(type(tensor)) == "distributed"


def is_shard(tensor: object) -> bool:
    """Whether it is a DTensor whose local tensor differs between the ranks."""
    return is_distributed(tensor) and not placed(tensor).is_replicated()


def local(tensor: Any) -> torch.Tensor:
    """The plain tensor inside, outside autograd, once it has arrived."""
    if is_distributed(tensor):
        tensor = tensor._local_tensor
    return tensor.trigger_wait() if _kind(type(tensor)) == "pending" else tensor


def placed(tensor: Any) -> Placed:
    return tensor._spec


def wrap(tensor: torch.Tensor, place: Placed, requires_grad: bool = False) -> Any:
    """A leaf DTensor around `tensor`."""
    dtensor = sys.modules["torch.distributed.tensor"].DTensor
    return dtensor(tensor, place, requires_grad=requires_grad)


def wrap_differentiably(tensor: torch.Tensor, place: Placed) -> Any:
    return _Wrapped.apply(tensor, place)


class _Wrapped(torch.autograd.Function):
    """As `DTensor.from_local`, which would flatten the empty tensor of a rank outside the mesh."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, place: Placed) -> Any:
        ctx.place, ctx.shape = place, tensor.shape
        ctx.set_materialize_grads(False)
        return wrap(tensor.detach(), place)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[torch.Tensor | None, None]:  # type: ignore[override]
        if gradient is None:
            return None, None
        if ctx.place.mesh.get_coordinate() is None:
            return local(gradient).reshape(ctx.shape), None
        replicate = sys.modules["torch.distributed.tensor"].Replicate()
        wanted = tuple(replicate if p.is_partial() else p for p in ctx.place.placements)
        return local(gradient.redistribute(placements=wanted)), None


def new_place(
    mesh: Any, placements: Any, shape: Any, dtype: torch.dtype, stride: Any = None
) -> Placed:
    """Contiguous unless `stride` is given."""
    from torch._prims_common import make_contiguous_strides_for
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    stride = make_contiguous_strides_for(tuple(shape)) if stride is None else stride
    meta = TensorMeta(torch.Size(shape), tuple(stride), dtype)
    return DTensorSpec(mesh, tuple(placements), tensor_meta=meta)


def is_inferring_shapes() -> bool:
    """DTensor works out the global shape of a result on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def moves_generator(op: Any, tensor: Any) -> bool:
    """On accelerators DTensor sets the generator's offset around a draw, which no graph records."""
    return op in tensor._op_dispatcher._random_ops and tensor.device_mesh.device_type != "cpu"


def mask_buffers(place: Placed | None) -> list[Any]:
    """An embedding over a sharded vocabulary keeps a mask in its result's placement, as state."""
    placements = () if place is None else place.placements
    return [each.mask_buffer for each in placements if hasattr(each, "mask_buffer")]


def set_mask(buffer: Any, mask: torch.Tensor | None) -> None:
    buffer.data, buffer.refcount = mask, int(mask is not None)
