"""What a checkpoint holds, under global names and apart from how it is stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from autoremat.distributed.checkpoints.groups import Group
from autoremat.values.layout import PipelineLayout

MODEL, MASTER, OPTIMIZER = "model", "master", "optimizer"

Generators = dict[str, dict[int, list[torch.Tensor]]]
"""States by the generator's name, then pipeline rank, then place among that rank's replicas."""


class Key(NamedTuple):
    section: str
    name: str
    field: str = ""
    """For optimizer state: `exp_avg`, `step` and the like."""

    def __str__(self) -> str:
        return ".".join(filter(None, self))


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
    layout: PipelineLayout
    structure: Structure
    items: dict[Key, Any]
    """`Stored` for tensors, else the value itself."""
    groups: list[Group]
    group_of: dict[str, int]
    step: int | None
    generators: Generators

    def optimizer_keys(self) -> dict[str, list[Key]]:
        """By stored name."""
        found: dict[str, list[Key]] = {}
        for key in self.items:
            if key.section == OPTIMIZER:
                found.setdefault(key.name, []).append(key)
        return found


@dataclass(frozen=True)
class Part:
    """What one process or one per-rank file holds. Names are global, but ties are not resolved."""

    origin: str
    rank: int
    chunks: list[list[str]]
    buffers: set[str]
    """Names that are known not to be trained."""
    ties: list[list[str]]
    items: list[tuple[Key, Any]]
    optimizers: list[list[tuple[Group, list[str]]]]
    step: int | None
    generators: dict[str, torch.Tensor]


def generator_state(
    states: Mapping[int, Sequence[torch.Tensor]], rank: int, replica: int = 0
) -> torch.Tensor:
    """The state saved at this place. Places that are new take the saved ones in turn."""
    replicas = states[rank if rank in states else sorted(states)[rank % len(states)]]
    return replicas[replica % len(replicas)].clone()
