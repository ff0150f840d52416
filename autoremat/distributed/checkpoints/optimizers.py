"""Gives a live optimizer and its scheduler the saved state of the parameters that it has."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from autoremat.devices import HOST
from autoremat.distributed.checkpoints import groups
from autoremat.distributed.checkpoints.contents import MASTER, Contents, Key
from autoremat.distributed.checkpoints.errors import CheckpointError, listed
from autoremat.distributed.checkpoints.groups import Group, State
from autoremat.distributed.checkpoints.stage import Stage
from autoremat.distributed.checkpoints.values import Stored, fingerprint

_ADDED_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


class OptimizerLoad:
    """Making one checks that the load can succeed. `allocate` and `apply` then make it."""

    def __init__(
        self, contents: Contents, stage: Stage, optimizer: Optimizer, scheduler: Any
    ) -> None:
        self._contents, self._optimizer, self._scheduler = contents, optimizer, scheduler
        self._names = [
            [contents.structure.stored_name(stage.name_of(p)) for p in group["params"]]
            for group in optimizer.param_groups
        ]
        self._check_masters(stage)
        self._saved = [self._saved_group(names) for names in self._names]
        self._scheduler_state = None if scheduler is None else self._joined_scheduler()
        self._state: dict[torch.Tensor, State] = {}

    def likenesses(self) -> list[tuple[Key, torch.Tensor]]:
        """Tensors shaped and sharded as those of `allocate` will be, which take no memory."""
        return [
            (
                key,
                p.detach() if _follows(p, saved, key) else torch.empty(saved.shape, device="meta"),
            )
            for p, key, saved in self._entries()
            if isinstance(saved, Stored)
        ]

    def allocate(self) -> list[tuple[Key, torch.Tensor]]:
        """Empty state tensors to read into, placed and sharded as their parameters are."""
        targets = []
        # The old state goes first, so that the device never holds both.
        self._optimizer.state.clear()
        for parameter, key, saved in self._entries():
            if isinstance(saved, Stored):
                value = _empty_state(parameter.detach(), saved, key)
                targets.append((key, value))
            else:
                value = copy.deepcopy(saved)
            self._state.setdefault(parameter, {})[key.field] = value
        return targets

    def apply(self) -> None:
        packed = self._optimizer.state_dict()
        pairs = zip(self._optimizer.param_groups, packed["param_groups"], strict=True)
        for (live, group), saved in zip(pairs, self._saved, strict=True):
            for option, value in ((saved and saved.options) or {}).items():
                now = live.get(option)
                if isinstance(now, torch.Tensor) and isinstance(value, torch.Tensor):
                    value = value.to(now.device, copy=True)
                group[option] = value
            for parameter, number in zip(live["params"], group["params"], strict=True):
                if parameter in self._state:
                    packed["state"][number] = dict(self._state[parameter])
        self._optimizer.load_state_dict(packed)
        # torch casts state to its parameter's type, which would round fp32 moments to bf16.
        for parameter, state in self._state.items():
            for field, value in state.items():
                cast = self._optimizer.state[parameter].get(field)
                if isinstance(cast, torch.Tensor) and isinstance(value, torch.Tensor):
                    self._optimizer.state[parameter][field] = value.to(cast.device)
        if self._scheduler is not None:
            self._scheduler.load_state_dict(copy.deepcopy(self._scheduler_state))

    def _entries(self) -> Iterator[tuple[torch.Tensor, Key, Any]]:
        keys = self._contents.optimizer_keys()
        for group, names in zip(self._optimizer.param_groups, self._names, strict=True):
            for parameter, name in zip(group["params"], names, strict=True):
                yield from ((parameter, k, self._contents.items[k]) for k in keys.get(name, ()))

    def _check_masters(self, stage: Stage) -> None:
        given = {self._contents.structure.stored_name(name) for name, _ in stage.masters}
        names = (name for names in self._names for name in names if name not in given)
        if lost := [name for name in names if Key(MASTER, name) in self._contents.items]:
            raise CheckpointError(
                f"The checkpoint has master weights for {listed(lost)}, and training on without "
                "them would lose precision. Pass master_weights, or load without the optimizer."
            )

    def _saved_group(self, names: list[str]) -> Group | None:
        contents = self._contents
        if absent := [name for name in names if name not in contents.group_of]:
            raise CheckpointError(
                f"The checkpoint has no optimizer state for {listed(absent)}. Load without the "
                "optimizer, or add those parameters to it after loading."
            )
        if not names:
            return None
        first = contents.groups[contents.group_of[names[0]]]
        for name in names:
            other = contents.groups[contents.group_of[name]]
            if other.identity != first.identity:
                raise CheckpointError(
                    f"{names[0]!r} and {name!r} are in one parameter group here, but were saved "
                    f"with different {_difference(first, other)}. Put them in separate groups."
                )
        saved, own = set(first.options or ()) - _ADDED_BY_SCHEDULERS, set(self._optimizer.defaults)
        # Options come and go between releases of torch, but not in both directions at once.
        if own - saved and saved - own - {k for g in self._optimizer.param_groups for k in g}:
            raise CheckpointError(
                f"{names[0]!r} was saved by an optimizer with the options "
                f"{listed(sorted(saved - own))}, which {type(self._optimizer).__name__} lacks. "
                "Use the same kind of optimizer, or load without it."
            )
        return first

    def _joined_scheduler(self) -> State:
        live = self._scheduler.state_dict()
        own = groups.split(self._optimizer.param_groups, live)
        saved = [group.scheduler for group in self._saved if group is not None]
        # An optimizer with no parameters on this stage still has to keep count.
        saved = saved or [group.scheduler for group in self._contents.groups[:1]]
        present = [state for state in saved if state is not None]
        if not present or len(present) < len(saved):
            raise CheckpointError("The checkpoint has no scheduler. Load without scheduler.")
        if live.keys() - present[0].keys() and present[0].keys() - live.keys():
            raise CheckpointError(
                f"The saved scheduler has {listed(sorted(present[0].keys() - live.keys()))}, which "
                f"{type(self._scheduler).__name__} lacks. Use the same kind, or load without it."
            )
        slices = [
            (found or mine).scheduler or {} for found, mine in zip(self._saved, own, strict=True)
        ]
        return groups.join_schedulers(slices, present)


def _follows(parameter: torch.Tensor, saved: Stored, key: Key) -> bool:
    return saved.shape == tuple(parameter.shape) and key.field != "step"


def _empty_state(parameter: torch.Tensor, saved: Stored, key: Key) -> torch.Tensor:
    if _follows(parameter, saved, key):
        return torch.empty_like(parameter, dtype=saved.dtype)
    if saved.shape:
        return parameter.new_empty(saved.shape, dtype=saved.dtype)
    return torch.empty((), dtype=saved.dtype, device=HOST)


def _difference(first: Group, other: Group) -> str:
    mine, theirs = first.options or {}, other.options or {}
    options = [k for k in mine | theirs if fingerprint(mine.get(k)) != fingerprint(theirs.get(k))]
    return listed(options) or "schedulers"
