"""DeepSpeed's ZeRO. All of its private details are in this file."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autoremat import compat
from autoremat.compat import accumulation_hooks, live
from autoremat.compat.gathering import FreedWeight, WeightGatherer, without_modes
from autoremat.compat.patches import patched

_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator"
_STAGES_1_AND_2 = "deepspeed.runtime.zero.stage_1_and_2"
_LISTS = nn.ModuleList, nn.Sequential


def reduction_bytes(model: nn.Module) -> int:
    """What stages 1 and 2 allocate in each backward pass: buckets, copies and a rank's share."""
    optimizer = _hooking_optimizer(model)
    if optimizer is None:
        return 0
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    size, sizes = int(optimizer.reduce_bucket_size), [weight.numel() for weight in trained]
    buckets = size * (1 + optimizer.overlap_comm) * optimizer.contiguous_gradients
    copy = max([min(size, sum(sizes)), *sizes])
    width = max(optimizer.communication_data_type.itemsize, *(w.element_size() for w in trained))
    share = sum(optimizer.partition_size) + max(sizes)  # Made whole, at its first gradient.
    return (buckets + 2 * copy + int(share) * (not optimizer.cpu_offload)) * width


class Zero3(WeightGatherer):
    """DeepSpeed gathers for each leaf module, into new memory each time. To recompute more than a
    leaf, a block's weights are gathered once more, by every rank, when its backward begins."""

    name = "DeepSpeed's ZeRO-3"

    @classmethod
    def of(cls, model: nn.Module) -> Zero3 | None:
        weights = [*model.parameters()] if _COORDINATOR in sys.modules else []
        return cls(model) if any(hasattr(weight, "ds_id") for weight in weights) else None

    def __init__(self, model: nn.Module) -> None:
        units = frozenset(_blocks(model))
        super().__init__(units, _most_held(model, units))
        self._seen: dict[nn.Parameter, torch.UntypedStorage] = {}

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        coordinator = sys.modules[_COORDINATOR].PartitionedParameterCoordinator
        with patched(coordinator, "fetch_sub_module", self._fetch):
            try:
                yield
            finally:
                self._seen.clear()

    def _fetch(
        self, fetch: Callable[..., None], coordinator: Any, module: nn.Module, /, **how: Any
    ) -> None:
        without_modes(fetch, coordinator, module, **how)
        with compat.no_torch_function():
            for weight in module.parameters(recurse=getattr(module, "_z3_leaf", False)):
                if _is_plain(weight):
                    self._seen[weight] = weight.untyped_storage()

    def taken_back(self, unit: nn.Module) -> Sequence[FreedWeight]:
        seen, self._seen = self._seen, {}
        return [
            FreedWeight(seen[weight], functools.partial(_gather, weight))
            for weight in unit.parameters()
            if weight in seen and weight.untyped_storage() is not seen[weight]
        ]


def _hooking_optimizer(model: nn.Module) -> Any:
    """That of stages 1 and 2. Nothing links a weight to it but the closure of its hook."""
    weights = model.parameters() if _STAGES_1_AND_2 in sys.modules else ()
    hooks = (hook for weight in weights for hook in (accumulation_hooks(weight) or {}).values())
    own = (hook for hook in hooks if getattr(hook, "__module__", None) == _STAGES_1_AND_2)
    return next((inspect.getclosurevars(hook).nonlocals["self"] for hook in own), None)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost items of lists, and each module with weights of its own that is in none."""
    for child in module.children():
        is_item = isinstance(module, _LISTS) and not isinstance(child, nn.ModuleList)
        is_leaf = next(child.children(), None) is None
        if not (is_item or is_leaf):
            yield from _blocks(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _is_plain(weight: Any) -> bool:
    """Whether its storage is just the shards in order. Any other stays while the tape reads it."""
    shard = getattr(weight, "ds_tensor", None)
    if shard is None or shard.final_location == "nvme" or shard.dtype != weight.dtype:
        return False
    padded = shard.ds_numel * dist.get_world_size(weight.ds_process_group) * weight.element_size()
    return weight.storage_offset() == 0 and 0 < weight.untyped_storage().nbytes() <= padded


def _gather(weight: Any, storage: torch.UntypedStorage) -> None:
    with live.no_dispatch(), compat.no_torch_function(), torch.no_grad():
        shard = weight.ds_tensor.to(storage.device)
        storage.resize_(shard.nbytes * dist.get_world_size(weight.ds_process_group))
        whole = shard.new_empty(0).set_(storage)
        dist.all_gather(list(whole.split(shard.numel())), shard, weight.ds_process_group)


def _most_held(model: nn.Module, units: frozenset[nn.Module]) -> int:
    def numel(module: nn.Module) -> int:
        return sum(getattr(weight, "ds_numel", 0) for weight in module.parameters())

    links = (getattr(weight, "_z3_optimizer", None) for weight in model.parameters())
    total, optimizer = numel(model), next(filter(None, links), None)
    kept = ahead = total
    # An engine that trains nothing, as a reference model's, has these in place of an optimizer.
    settings: Any = optimizer.parameter_offload if optimizer else getattr(model, "optimizer", None)
    if hasattr(settings, "_prefetch_bucket_sz"):
        ahead = min(settings._prefetch_bucket_sz, total)
        # Each module's call fetches another bucket ahead, until the most allowed are there.
        kept = settings._max_available_parameters_in_numel + settings._max_reuse_distance_in_numel
    weights: list[Any] = [weight for weight in model.parameters() if hasattr(weight, "ds_id")]
    lasting = sum(weight.ds_numel for weight in weights if weight.ds_persist)
    trained = [weight.ds_numel for weight in weights if weight.requires_grad]
    bucket = min(optimizer.reduce_bucket_size, sum(trained)) if optimizer else 0
    # A gather has a flat buffer too, and a reduction a padded copy and its result.
    passing = ahead + 2 * max(map(numel, units), default=total) + 3 * max([bucket, *trained])
    return (min(kept + lasting, total) + passing) * max(w.element_size() for w in weights)
