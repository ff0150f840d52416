"""Libraries that give a module its weights only while it runs. Their steps go on the tape."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from autoremat.compat import live
from autoremat.compat.patches import patched


class FreedWeight(NamedTuple):
    """A gathered weight that its library has let go of."""

    storage: torch.UntypedStorage
    refill: Callable[[torch.UntypedStorage], None]
    """Gathers the same bytes into an empty storage. All the ranks have to call it."""


class WeightGatherer:
    """Tells the tape how a library gathers weights. This one suits FSDP2, whose storages stay the
    same and whose calls can be watched."""

    name = "FSDP"

    def __init__(self, units: Collection[nn.Module] = (), nbytes: int = 0) -> None:
        """The weights of `units` are there only in their own forward and backward. `nbytes` is
        the most that the library holds at any moment of a step."""
        self.units, self.nbytes = units, nbytes

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Hide the library's gathers from dispatch modes. `nbytes` counts their memory."""
        yield

    def taken_back(self, unit: nn.Module) -> Sequence[FreedWeight]:
        """The weights that a unit's forward read, and that the library has since freed."""
        return ()


class Fsdp1(WeightGatherer):
    """`FullyShardedDataParallel`, whose gathers are hidden from dispatch modes."""

    name = "FullyShardedDataParallel"

    @classmethod
    def of(cls, model: nn.Module) -> Fsdp1 | None:
        package = sys.modules.get("torch.distributed.fsdp")
        if package is None:
            return None
        units = [m for m in model.modules() if isinstance(m, package.FullyShardedDataParallel)]
        if not (units or any(map(_is_flattened, model.parameters()))):
            return None
        return cls(frozenset(units), _most_held([unit for unit in units if unit._handle], model))

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        runtime = sys.modules["torch.distributed.fsdp._runtime_utils"]
        with contextlib.ExitStack() as stack:
            for name in ("_lazy_init", "_unshard", "_reshard"):
                stack.enter_context(patched(runtime, name, without_modes))
            yield


def without_modes(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with live.no_dispatch():
        return call(*args, **kwargs)


def _is_flattened(weight: torch.Tensor) -> bool:
    """Inside the wrapper's forward, a weight is a view of the flat one."""
    flat = weight if weight._base is None else weight._base
    return hasattr(weight, "_fsdp_flattened") or hasattr(flat, "_is_flat_param")


def _most_held(units: Sequence[Any], model: nn.Module) -> int:
    standing, freed, reduced = 0, [0], [0]
    for unit in units:
        handle, flat, ranks = unit._handle, unit._handle.flat_param, unit.world_size
        numel = flat._unpadded_unsharded_size.numel() + ranks
        own, used = handle._orig_param_dtype.itemsize, handle._fwd_bwd_param_dtype.itemsize
        gathered = numel * used * (handle.uses_sharded_strategy or own != used)
        stays = (
            unit is model or "GRAD_OP" in (kind := unit.sharding_strategy.name) or "ZERO2" in kind
        )
        standing += gathered * stays
        freed.append(gathered * (not stays))
        if flat.requires_grad:
            wide = numel * max(own, handle._reduce_dtype.itemsize)
            is_split = handle.uses_sharded_strategy and unit._sync_gradients
            standing += wide // ranks if is_split else wide
            reduced.append(wide)
    # One unit runs while the next is fetched. A gradient is cast, padded and copied to be reduced.
    return standing + 3 * max(freed) + 3 * max(reduced)
