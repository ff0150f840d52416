"""Gives a live optimizer and its scheduler the saved state of the parameters that it has."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.optim import Optimizer

from autoremat.devices import HOST
from autoremat.distributed.checkpoints import contents
from autoremat.distributed.checkpoints.contents import Group, Key, State, Stored, fingerprint
from autoremat.distributed.checkpoints.errors import CheckpointError, listed
from autoremat.distributed.checkpoints.sharded import ShardReader
from autoremat.distributed.checkpoints.training_state import TrainingState

_ADDED_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


class OptimizerLoader:
    """Loads one optimizer and its scheduler. Making it checks that the checkpoint suits them."""

    def __init__(
        self, reader: ShardReader, live: TrainingState, optimizer: Optimizer, scheduler: Any
    ) -> None:
        self._reader, self._optimizer, self._scheduler = reader, optimizer, scheduler
        stored, items = reader.contents.structure.stored_name, reader.contents.items
        groups = [list(map(stored, names)) for names in live.names_in(optimizer)]
        names = [name for group in groups for name in group]
        given = {stored(name) for name, _ in live.masters}
        if lost := [n for n in names if Key(contents.MASTER, n) in items and n not in given]:
            raise CheckpointError(
                f"The checkpoint has master weights for {listed(lost)}, and training on without "
                "them would lose precision. Pass master_weights, or load without the optimizer."
            )
        self._saved = list(map(self._saved_group, groups))
        self._scheduler_state = None if scheduler is None else self._joined_scheduler()
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        self._entries = [
            (parameter, key, items[key])
            for parameter, name in zip(parameters, names, strict=True)
            for key in reader.contents.optimizer_keys.get(name, ())
        ]

    def check_data(self) -> None:
        for parameter, key, saved in self._entries:
            if isinstance(saved, Stored):
                is_alike = _is_like(parameter, saved, key)
                like = parameter.detach() if is_alike else torch.empty(saved.shape, device="meta")
                self._reader.check(key, like)

    def load(self) -> None:
        optimizer = self._optimizer
        # The old state goes first, so that the device never holds both.
        optimizer.state.clear()
        states: dict[torch.Tensor, State] = {}
        for parameter, key, saved in self._entries:
            states.setdefault(parameter, {})[key.field] = self._read(parameter.detach(), key, saved)
        packed = optimizer.state_dict()
        groups = zip(optimizer.param_groups, packed["param_groups"], self._saved, strict=True)
        for live, group, settings in groups:
            for option, value in ((settings and settings.options) or {}).items():
                now = live.get(option)
                if isinstance(now, torch.Tensor) and isinstance(value, torch.Tensor):
                    value = value.to(now.device, copy=True)
                group[option] = value
            for parameter, number in zip(live["params"], group["params"], strict=True):
                if parameter in states:
                    packed["state"][number] = dict(states[parameter])
        optimizer.load_state_dict(packed)
        # torch casts state to its parameter's type, which would round fp32 moments to bf16.
        for parameter, key, saved in self._entries:
            cast = optimizer.state[parameter].get(key.field)
            if isinstance(cast, torch.Tensor) and isinstance(saved, Stored):
                optimizer.state[parameter][key.field] = states[parameter][key.field].to(cast.device)
        if self._scheduler is not None:
            self._scheduler.load_state_dict(copy.deepcopy(self._scheduler_state))

    def _read(self, parameter: torch.Tensor, key: Key, saved: Any) -> Any:
        """One field of a parameter's state, placed and sharded as the parameter is."""
        if not isinstance(saved, Stored):
            return copy.deepcopy(saved)
        if _is_like(parameter, saved, key):
            empty = torch.empty_like(parameter, dtype=saved.dtype)
        elif saved.shape:
            empty = parameter.new_empty(saved.shape, dtype=saved.dtype)
        else:
            empty = torch.empty((), dtype=saved.dtype, device=HOST)
        return self._reader.read_into(key, empty)

    def _saved_group(self, names: list[str]) -> Group | None:
        groups, group_of = self._reader.contents.groups, self._reader.contents.group_of
        if absent := [name for name in names if name not in group_of]:
            raise CheckpointError(
                f"The checkpoint has no optimizer state for {listed(absent)}. Load without the "
                "optimizer, or add those parameters to it after loading."
            )
        if not names:
            return None
        first = groups[group_of[names[0]]]
        for name in names:
            other = groups[group_of[name]]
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
        own = contents.split_groups(self._optimizer.param_groups, live)
        saved = [group.scheduler for group in self._saved if group is not None]
        # An optimizer with no parameters on this stage still has to keep count.
        saved = saved or [group.scheduler for group in self._reader.contents.groups[:1]]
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
        return contents.join_schedulers(slices, present)


def _is_like(parameter: torch.Tensor, saved: Stored, key: Key) -> bool:
    return saved.shape == tuple(parameter.shape) and key.field != "step"


def _difference(first: Group, other: Group) -> str:
    mine, theirs = first.options or {}, other.options or {}
    options = [k for k in mine | theirs if fingerprint(mine.get(k)) != fingerprint(theirs.get(k))]
    return listed(options) or "schedulers"
