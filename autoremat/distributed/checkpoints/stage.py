"""The live training state of one pipeline rank, seen under global names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autoremat import devices
from autoremat.compat import checkpoints
from autoremat.devices import randomness
from autoremat.distributed.checkpoints import naming
from autoremat.distributed.checkpoints.errors import CheckpointError, listed
from autoremat.values.layout import PipelineLayout

Models = nn.Module | Sequence[nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | None
Schedulers = LRScheduler | Sequence[LRScheduler] | None
MasterWeights = Mapping[Any, torch.Tensor] | None

DEFAULT_GENERATORS = tuple(f"torch.{kind}" for kind in devices.KINDS)


class Chunk:
    """A module that holds the global `layers`, numbered either from 0 or globally."""

    def __init__(self, module: nn.Module, layers: range) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"A chunk must be a torch.nn.Module, not a {type(module).__name__}.")
        module = checkpoints.uncompiled(module)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            module = module.module
        self.module, self.layers = module, layers
        self.state = module.state_dict(keep_vars=True)
        modules = module.named_modules(remove_duplicate=False)
        self._modules = [checkpoints.unwrapped_name(name) for name, _ in modules]

    def prefixes(self, given: str | None) -> list[str]:
        """The containers that could be the list of layers."""
        tried = sorted(naming.prefixes_in(self._modules)) if given is None else [given]
        fitting = [prefix for prefix in tried if self._offset(prefix) is not None]
        if not fitting:
            found = (f"{len(naming.layers_in(self._modules, p))} under {p!r}" for p in tried)
            raise CheckpointError(
                f"The layout gives this chunk the {len(self.layers)} layers {self.layers[0]} to "
                f"{self.layers[-1]}, but its module has {', '.join(found) or 'none numbered'}. "
                "Build it from layout.chunks(rank), with the layers in a ModuleList, ModuleDict "
                "or Sequential and numbered from 0 or globally."
            )
        return fitting

    def global_names(self, names: Sequence[str], prefix: str) -> list[str]:
        offset = self._offset(self.prefixes(prefix)[0])
        assert offset is not None
        return [naming.shifted(checkpoints.unwrapped_name(name), prefix, offset) for name in names]

    def _offset(self, prefix: str) -> int | None:
        present = naming.layers_in(self._modules, prefix)
        if present == set(range(len(self.layers))):
            return self.layers.start
        # Other ranks' layers may have been left as empty placeholders.
        with_state = naming.layers_in(map(checkpoints.unwrapped_name, self.state), prefix)
        return 0 if with_state <= set(self.layers) <= present else None


def chunks_of(model: Models, layout: PipelineLayout, rank: int) -> list[Chunk]:
    is_list = isinstance(model, Sequence) or (isinstance(model, nn.ModuleList) and layout.vpp > 1)
    modules: list[Any] = list(model) if is_list else [model]  # type: ignore[arg-type]
    if len(modules) != layout.vpp:
        raise CheckpointError(
            f"The layout has vpp={layout.vpp}, so pass a list of that many modules, one for each "
            f"range of layout.chunks(rank), not {len(modules)}."
        )
    return [Chunk(*pair) for pair in zip(modules, layout.chunks(rank), strict=True)]


class Stage:
    def __init__(
        self,
        chunks: list[Chunk],
        prefix: str,
        optimizer: Optimizers,
        scheduler: Schedulers,
        master_weights: MasterWeights,
        generators: Mapping[str, torch.Generator] | None,
    ) -> None:
        self.chunks = chunks
        self.names = [chunk.global_names(list(chunk.state), prefix) for chunk in chunks]
        """For each chunk, the global name of each entry of its state."""
        self.weights = [
            pair
            for chunk, names in zip(chunks, self.names, strict=True)
            for pair in zip(names, chunk.state.values(), strict=True)
        ]
        self._names_of: dict[int, list[str]] = {}
        for name, value in self.weights:
            if isinstance(value, torch.Tensor):
                self._names_of.setdefault(id(value), []).append(name)
                if value.is_meta:
                    raise CheckpointError(f"{name!r} is on the meta device. Call to_empty first.")
        self.ties = [names for names in self._names_of.values() if len(names) > 1]
        self.masters = [(self.name_of(p), m) for p, m in (master_weights or {}).items()]
        self._names_of.update({id(master): [name] for name, master in self.masters})
        self.optimizers = _paired(optimizer, scheduler)
        self.generators = _with_defaults(generators or {})

    def name_of(self, parameter: object) -> str:
        if id(parameter) in self._names_of:
            return self._names_of[id(parameter)][0]
        if not isinstance(parameter, torch.Tensor):
            raise TypeError(f"master_weights maps parameters, not {parameter!r}, to their copies.")
        raise CheckpointError(
            f"The optimizer or master_weights has a parameter of shape {list(parameter.shape)} "
            "that the model does not. Pass every chunk of this rank, and pass "
            "master_weights={parameter: copy} if the optimizer steps copies."
        )


def _paired(optimizer: Optimizers, scheduler: Schedulers) -> list[tuple[Optimizer, Any]]:
    optimizers, schedulers = _as_list(optimizer), _as_list(scheduler)
    if schedulers and len(schedulers) != len(optimizers):
        raise ValueError(
            f"Pass one optimizer for each scheduler, not {len(optimizers)} for {len(schedulers)}."
        )
    for each in optimizers:
        # It keeps its state out of sight, and a checkpoint would silently lack it.
        if hasattr(each, "consolidate_state_dict"):
            raise TypeError(f"{type(each).__name__} is not supported. Shard with fully_shard.")
    return list(zip(optimizers, schedulers or [None] * len(optimizers), strict=True))


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Sequence) else [given]


def _with_defaults(named: Mapping[str, torch.Generator]) -> dict[str, torch.Generator]:
    if taken := [name for name in named if name in DEFAULT_GENERATORS]:
        raise ValueError(f"{listed(taken)} names a default generator, which is always included.")
    return {**{f"torch.{g.device.type}": g for g in randomness.defaults_in_use()}, **named}
