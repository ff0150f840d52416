"""The live training state of one pipeline rank, seen under global names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autoremat import devices
from autoremat.compat import checkpoints, wrappers
from autoremat.devices import randomness
from autoremat.distributed.checkpoints.contents import State, layers_in, prefixes_in, shifted
from autoremat.distributed.checkpoints.errors import CheckpointError, listed
from autoremat.distributed.checkpoints.merge import names_by_tensor
from autoremat.values.layout import PipelineLayout

Models = nn.Module | Sequence[nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | None
Schedulers = LRScheduler | Sequence[LRScheduler] | None
MasterWeights = Mapping[Any, torch.Tensor] | None

DEFAULT_GENERATORS = tuple(f"torch.{kind}" for kind in devices.KINDS)


class ChunkModule:
    """A module that holds the global `layers`, numbered either from 0 or globally."""

    def __init__(self, module: nn.Module, layers: range) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"A chunk must be a torch.nn.Module, not a {type(module).__name__}.")
        module = wrappers.without_compile(module)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            module = module.module
        self.module, self.layers = module, layers
        self.state = module.state_dict(keep_vars=True)
        modules = module.named_modules(remove_duplicate=False)
        self._modules = [checkpoints.unwrapped_name(name) for name, _ in modules]

    def offsets(self, prefix: str | None) -> dict[str, int]:
        """For each container that could be the list of layers, what makes its numbers global."""
        tried = sorted(prefixes_in(self._modules)) if prefix is None else [prefix]
        fitting = {}
        for each in tried:
            present = layers_in(self._modules, each)
            with_state = layers_in(map(checkpoints.unwrapped_name, self.state), each)
            if present == set(range(len(self.layers))):
                fitting[each] = self.layers.start
            elif with_state <= set(self.layers) <= present:
                fitting[each] = 0  # Other ranks' layers may have been left as empty placeholders.
        if not fitting:
            found = (f"{len(layers_in(self._modules, p))} under {p!r}" for p in tried)
            raise CheckpointError(
                f"The layout gives this chunk the {len(self.layers)} layers {self.layers[0]} to "
                f"{self.layers[-1]}, but its module has {', '.join(found) or 'none numbered'}. "
                "Build it from layout.chunks(rank), with the layers in a ModuleList, ModuleDict "
                "or Sequential and numbered from 0 or globally."
            )
        return fitting

    def global_state(self, prefix: str) -> State:
        by, items = self.offsets(prefix)[prefix], self.state.items()
        return {shifted(checkpoints.unwrapped_name(name), prefix, by): v for name, v in items}


def chunks_of(model: Models, layout: PipelineLayout, rank: int) -> list[ChunkModule]:
    is_list = isinstance(model, Sequence) or (isinstance(model, nn.ModuleList) and layout.vpp > 1)
    modules: list[Any] = list(model) if is_list else [model]  # type: ignore[arg-type]
    if len(modules) != layout.vpp:
        raise CheckpointError(
            f"The layout has vpp={layout.vpp}, so pass a list of that many modules, one for each "
            f"range of layout.chunks(rank), not {len(modules)}."
        )
    return [ChunkModule(*pair) for pair in zip(modules, layout.chunks(rank), strict=True)]


class TrainingState:
    """The arguments of `save_checkpoint` or `load_checkpoint`, checked and given global names."""

    def __init__(
        self,
        chunks: list[ChunkModule],
        prefix: str,
        optimizer: Optimizers,
        scheduler: Schedulers,
        master_weights: MasterWeights,
        generators: Mapping[str, torch.Generator] | None,
    ) -> None:
        self.chunks = chunks
        self.weights = [chunk.global_state(prefix) for chunk in chunks]
        for name, value in (item for state in self.weights for item in state.items()):
            if isinstance(value, torch.Tensor) and value.is_meta:
                raise CheckpointError(f"{name!r} is on the meta device. Call to_empty first.")
        self._names_of = names_by_tensor(self.weights)
        self.ties = [names for names in self._names_of.values() if len(names) > 1]
        self.masters = [(self._name_of(p), m) for p, m in (master_weights or {}).items()]
        self._names_of.update({id(master): [name] for name, master in self.masters})
        self.optimizers = _paired(optimizer, scheduler)
        self.generators = _with_defaults(generators or {})

    def names_in(self, optimizer: Optimizer) -> list[list[str]]:
        """The global names in each of its parameter groups."""
        return [[self._name_of(p) for p in group["params"]] for group in optimizer.param_groups]

    def _name_of(self, parameter: object) -> str:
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
