"""Finds the pipeline that is calling a model.

Nothing is passed to `optimize`: a stage and its schedule are found on the call stack.
"""

from __future__ import annotations

import collections
import functools
import pickle
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autoremat import devices
from autoremat.compat import pipelining, process_groups
from autoremat.distributed import channel
from autoremat.distributed.pipelines.flight import (
    Action,
    Course,
    one_forward_one_backward,
    receiving,
)
from autoremat.values.budgets import BudgetError

_steps: weakref.WeakKeyDictionary[Any, collections.Counter[channel.Ranks]]
_steps = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class StageCall:
    schedule: Any
    stage: Any
    returns_outputs: bool
    is_rehearsal: bool
    """Whether the stage is only finding out the shapes that it will send."""

    @property
    def index(self) -> int:
        return int(self.stage.stage_index)

    @property
    def chunks(self) -> dict[int, nn.Module]:
        """This rank's stages."""
        stages = pipelining.stages(self.schedule) or [self.stage]
        return {stage.stage_index: stage.submod for stage in stages}

    @property
    def course(self) -> Course:
        schedule, stage = self.schedule, self.stage
        count = pipelining.micro_batches(schedule)
        if isinstance(schedule, sys.modules["torch.distributed.pipelining"].Schedule1F1B):
            actions = one_forward_one_backward(self.index, stage.num_stages, count)
            return course_of(actions, stage.num_stages, self.returns_outputs, holds_sends=False)
        most_in_flight = ((self.index, "F"),) * count + ((self.index, "B"),) * count
        actions = pipelining.actions(schedule, stage) or most_in_flight
        return course_of(actions, stage.num_stages, self.returns_outputs, holds_sends=True)

    def watch(self) -> Ending:
        ending = getattr(self.schedule, pipelining.END_OF_STEP)
        if not isinstance(ending, Ending):
            ending = Ending(ending, self.stage)
            setattr(self.schedule, pipelining.END_OF_STEP, ending)
        return ending


@functools.lru_cache(maxsize=64)  # Every micro-batch asks.
def course_of(
    actions: tuple[Action, ...], stages: int, returns_outputs: bool, *, holds_sends: bool
) -> Course:
    """Receive buffers that exist before the step are left out."""
    course = Course(actions, stages, returns_outputs, holds_sends)
    if pipelining.releases_sends():
        course = replace(course, lingering=(0, 1))
    if not pipelining.allocates_receives():
        actions = tuple(action for action in actions if not action[1].startswith("RECV"))
    elif not course.allocates_receives:
        actions = tuple(receiving(actions, stages))
    return replace(course, actions=actions)


def current() -> StageCall | None:
    found = pipelining.calling()
    return StageCall(*found) if found else None


class Ending:
    """Ends each step of a schedule, and raises on every rank if one has found no plan.

    The others are waiting for that rank's activations, so it has to see the step through. It leaves
    word in the store, which is there before any rank can finish.
    """

    def __init__(self, inner: Callable[..., None], stage: Any) -> None:
        self._inner, self._device = inner, torch.device(stage.device)
        self._ranks = channel.ranks_in(stage.group or dist.group.WORLD)
        self._steps = _steps.setdefault(dist.group.WORLD, collections.Counter())
        self.error: BudgetError | None = None

    def fail(self, error: BudgetError) -> None:
        self.error, store = error, process_groups.store()
        store.set(self._key(dist.get_rank()), pickle.dumps(channel.Failure.of(error)))
        store.add(self._key("any"), 1)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._inner(*args, **kwargs)
        devices.of(self._device).synchronize()
        store, own, self.error = process_groups.store(), self.error, None
        keys = {r: self._key(r) for r in self._ranks} if store.check([self._key("any")]) else {}
        self._steps[self._ranks] += 1
        failures = {r: pickle.loads(store.get(k)) for r, k in keys.items() if store.check([k])}
        if failures:
            raise channel.error_for(failures, own)

    def _key(self, name: object) -> str:
        return f"{channel.key_for(self._ranks)}/step {self._steps[self._ranks]}/{name}"
