"""What a checkpoint holds, under global names and apart from how it is stored.

A global name has the form `<prefix>.<layer number>.<rest>`, unless it is outside the layers.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from autoremat.compat.checkpoints import INNER_SCHEDULERS_KEY, PER_GROUP_SCHEDULER_KEYS
from autoremat.devices import HOST
from autoremat.distributed.checkpoints.errors import CheckpointError, listed
from autoremat.values.layout import PipelineLayout

MODEL, MASTER, OPTIMIZER = SECTIONS = "model", "master", "optimizer"

State = dict[str, Any]
Generators = dict[str, dict[int, list[torch.Tensor]]]
"""States by the generator's name, then pipeline rank, then place among that rank's replicas."""


class Key(NamedTuple):
    """Names one value: a weight, its master copy, or a field of its state such as `exp_avg`."""

    section: str
    name: str
    field: str = ""

    def __str__(self) -> str:
        return ".".join(filter(None, self))


@dataclass(frozen=True)
class Stored:
    """A tensor that is not in memory. It has no `read` if it is on another rank."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True)
class Group:
    """The settings of an optimizer's parameter group.

    Stages can have different groups, and a scheduler keeps lists with one entry for each. So its
    state is cut up by group when it is saved, and joined again for the groups that a stage has.
    """

    options: State | None
    """The learning rate and the like. None if only a scheduler was saved."""
    scheduler: State | None
    """The state that the scheduler would have if this were the optimizer's only group."""

    @cached_property
    def identity(self) -> str:
        return fingerprint([self.options, self.scheduler])


@dataclass(frozen=True)
class Structure:
    """What it takes to deal a model's names out to the chunks of any layout."""

    prefix: str
    """The container of the numbered layers."""
    anchors: dict[str, tuple[int, ...]]
    """Every name in the model's order. It belongs in each chunk that has one of these layers."""
    ties: dict[str, str]
    """For each later name of a tied tensor, the first name, which it is stored under."""
    keeps_empty_groups: bool
    """Whether a rank's optimizer has the parameter groups that it has no parameters for."""

    def stored_name(self, name: str) -> str:
        return self.ties.get(name, name)

    def names_in(self, chunk: range) -> list[str]:
        return [name for name, layers in self.anchors.items() if any(n in chunk for n in layers)]


@dataclass(frozen=True)
class Contents:
    """The whole model's training state, which every format is read into and written from."""

    layout: PipelineLayout
    structure: Structure
    items: dict[Key, Any]
    """`Stored` for tensors, else the value itself."""
    groups: list[Group]
    group_of: dict[str, int]
    step: int | None
    generators: Generators

    @cached_property
    def optimizer_keys(self) -> dict[str, list[Key]]:
        """By stored name."""
        found: dict[str, list[Key]] = {}
        for key in self.items:
            if key.section == OPTIMIZER:
                found.setdefault(key.name, []).append(key)
        return found

    def weight(self, name: str) -> Any:
        return self.items[Key(MODEL, self.structure.stored_name(name))]

    def generator_state(self, name: str, rank: int, replica: int = 0) -> torch.Tensor:
        """The state saved at this place. Places that are new take the saved ones in turn."""
        states = self.generators[name]
        replicas = states[rank if rank in states else sorted(states)[rank % len(states)]]
        return replicas[replica % len(replicas)].clone()


def outline(value: Any) -> Any:
    """A tensor's shape and type without its data; any other value as it will be stored."""
    if isinstance(value, torch.Tensor):
        return Stored(tuple(value.shape), value.dtype)
    return portable(value)


def fetch(value: Any) -> Any:
    if not isinstance(value, Stored):
        return value
    assert value.read is not None
    return value.read()


def size_of(value: Any) -> int:
    is_tensor = isinstance(value, Stored)
    return torch.Size(value.shape).numel() * value.dtype.itemsize if is_tensor else 0


def portable(value: Any) -> Any:
    """With tensors on the CPU, and NumPy's scalars, which `weights_only` refuses, as Python's."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(HOST)
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: portable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(portable, value))
    return value


def fingerprint(value: Any) -> str:
    """Equal only for values that are equal bit for bit: NaN matches NaN, and 0.0 is not -0.0."""
    value = fetch(value)
    if isinstance(value, torch.Tensor):
        flat = value.detach().to(HOST).contiguous()
        data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
        return f"{outline(value)}{hashlib.sha256(data.data).hexdigest()}"
    if isinstance(value, dict):
        return repr(sorted((repr(key), fingerprint(item)) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return repr([fingerprint(item) for item in value])
    return repr(value)


def split_groups(param_groups: Sequence[Mapping[str, Any]], scheduler: State | None) -> list[Group]:
    return [
        Group(
            portable({k: v for k, v in group.items() if k not in ("params", "param_names")}),
            None if scheduler is None else portable(_scheduler_slice(scheduler, index)),
        )
        for index, group in enumerate(param_groups)
    ]


def _scheduler_slice(state: State, index: int) -> State:
    sliced = dict(state)
    for key, value in state.items():
        if key in PER_GROUP_SCHEDULER_KEYS and isinstance(value, list):
            sliced[key] = value[index : index + 1]
        elif key == INNER_SCHEDULERS_KEY:
            sliced[key] = [_scheduler_slice(inner, index) for inner in value]
    return sliced


def join_schedulers(states: Sequence[State], like: Sequence[State]) -> State:
    """One scheduler's state from its groups' slices. Only the slices in `like` have to agree."""
    joined = dict(like[0])
    for key, value in like[0].items():
        if key in PER_GROUP_SCHEDULER_KEYS and isinstance(value, list):
            joined[key] = [entry for state in states for entry in state.get(key, value)]
        elif key == INNER_SCHEDULERS_KEY:
            joined[key] = [
                join_schedulers([s[key][i] for s in states], [s[key][i] for s in like])
                for i in range(len(value))
            ]
        elif len({fingerprint(state.get(key)) for state in like}) > 1:
            raise CheckpointError(
                f"The saved schedulers differ in {key!r}, so one scheduler cannot replace them. "
                "Keep an optimizer and a scheduler for each, or load without the scheduler."
            )
    return joined


def _layer_number(name: str, prefix: str) -> re.Match[str] | None:
    head = re.escape(f"{prefix}.") if prefix else ""
    return re.match(rf"{head}([0-9]+)(\.|$)", name)


def layer_of(name: str, prefix: str) -> int | None:
    """The layer that `name` is in, or None if it is outside the numbered layers."""
    found = _layer_number(name, prefix)
    return int(found[1]) if found else None


def shifted(name: str, prefix: str, by: int) -> str:
    found = _layer_number(name, prefix)
    return f"{name[: found.start(1)]}{int(found[1]) + by}{name[found.end(1) :]}" if found else name


def layers_in(names: Iterable[str], prefix: str) -> set[int]:
    return {layer for name in names if (layer := layer_of(name, prefix)) is not None}


def prefixes_in(names: Iterable[str]) -> set[str]:
    """The outermost containers whose children are numbered."""
    numbers = (re.search(r"(^|\.)[0-9]+(\.|$)", name) for name in names)
    return {found.string[: found.start()] for found in numbers if found}


def choose_prefix(candidates: Sequence[Collection[str]], option: str) -> str:
    """The one prefix that is a candidate in every chunk. `option` is how a user names it."""
    common = sorted(set(candidates[0]).intersection(*candidates))
    if len(common) == 1:
        return common[0]
    found = f"Each of {listed(common)} could be" if common else "No container is in all chunks as"
    raise CheckpointError(f"{found} the list of numbered layers. Name it with {option}.")
