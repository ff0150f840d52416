"""The private APIs of process groups that the project uses."""

from __future__ import annotations

import datetime
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_PATIENCE = 0.25
"""Seconds to wait for a thread to let go of a tensor. It takes microseconds once it is running."""


def is_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def functional() -> Any:
    return torch.ops._c10d_functional


def wait(tensor: torch.Tensor) -> torch.Tensor:
    return functional().wait_tensor(tensor)


def transpose_shards(tensor: torch.Tensor, *rest: Any) -> torch.Tensor:
    return torch.ops._dtensor.shard_dim_alltoall(tensor, *rest)


def resolve(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)


def store() -> Any:
    return dist.distributed_c10d._get_default_store()


def timeout(group: Any) -> datetime.timedelta:
    backend = group._get_backend(group._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", dist.default_pg_timeout)


def holders(tensor: torch.Tensor) -> int:
    """How many tensors share this one's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def until_held_by(tensor: torch.Tensor, count: int) -> None:
    deadline = time.monotonic() + _PATIENCE
    while holders(tensor) > count and time.monotonic() < deadline:
        time.sleep(1e-5)


def replicating_wrapper(model: torch.nn.Module) -> Any:
    """The running DistributedDataParallel, if every one of its ranks is now calling `model`.

    That is not certain of a module further inside, nor under `join`, where some have no data left.
    """
    wrapper: Any = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or wrapper._join_config.enable:
        return None
    return wrapper if getattr(wrapper.module, "_orig_mod", wrapper.module) is model else None


def uses_threads(device: torch.device) -> bool:
    """Whether collectives there run on gloo's threads, which free memory in their own time."""
    return device.type == "cpu"


def through_wrapper(wrapper: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What calling a DistributedDataParallel does, with `forward` in the place of its module."""
    args, kwargs = wrapper._pre_forward(*args, **kwargs)
    with wrapper._inside_ddp_forward():
        returned = forward(*args, **kwargs)
    return wrapper._post_forward(returned)
