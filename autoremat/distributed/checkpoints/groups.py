"""Optimizer parameter groups, each with its own slice of the scheduler's state.

Stages can have different groups, and a scheduler keeps lists with one entry for each. So its
state is cut up by group when it is saved, and joined again for the groups that a stage has.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autoremat.compat import checkpoints
from autoremat.distributed.checkpoints.errors import CheckpointError
from autoremat.distributed.checkpoints.values import fingerprint, portable

State = dict[str, Any]


@dataclass(frozen=True)
class Group:
    options: State | None
    """The learning rate and the like. None if only a scheduler was saved."""
    scheduler: State | None
    """The state that the scheduler would have if this were the optimizer's only group."""

    @cached_property
    def identity(self) -> str:
        return fingerprint([self.options, self.scheduler])


def split(param_groups: Sequence[Mapping[str, Any]], scheduler: State | None) -> list[Group]:
    return [
        Group(
            portable({k: v for k, v in group.items() if k not in ("params", "param_names")}),
            None if scheduler is None else portable(_slice(scheduler, index)),
        )
        for index, group in enumerate(param_groups)
    ]


def join_schedulers(states: Sequence[State], like: Sequence[State] | None = None) -> State:
    """One scheduler's state from its groups' slices. Only the slices in `like` have to agree."""
    like = like or states
    joined = {}
    for key, value in like[0].items():
        if key in checkpoints.PER_GROUP_SCHEDULER_KEYS and isinstance(value, list):
            joined[key] = [entry for state in states for entry in state.get(key, value)]
        elif key == checkpoints.INNER_SCHEDULERS_KEY:
            joined[key] = [
                join_schedulers([s[key][i] for s in states], [s[key][i] for s in like])
                for i in range(len(value))
            ]
        elif len({fingerprint(state.get(key)) for state in like}) == 1:
            joined[key] = value
        else:
            raise CheckpointError(
                f"The saved schedulers differ in {key!r}, so one scheduler cannot replace them. "
                "Keep an optimizer and a scheduler for each, or load without the scheduler."
            )
    return joined


def _slice(state: State, index: int) -> State:
    sliced = dict(state)
    for key, value in state.items():
        if key in checkpoints.PER_GROUP_SCHEDULER_KEYS and isinstance(value, list):
            sliced[key] = value[index : index + 1]
        elif key == checkpoints.INNER_SCHEDULERS_KEY:
            sliced[key] = [_slice(inner, index) for inner in value]
    return sliced
