"""Finds the pipeline that is calling a model. All of pipelining's private details are here.

Nothing is passed to `optimize`: a stage and its schedule are found on the call stack.
"""

from __future__ import annotations

import collections
import functools
import importlib.util
import os
import pickle
import sys
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autoremat import devices
from autoremat.compat import process_groups
from autoremat.distributed.pipelines.flight import (
    Action,
    Course,
    one_forward_one_backward,
    receiving,
)
from autoremat.distributed.ranks import channel
from autoremat.values.budgets import BudgetError

_FOLDER = os.path.join("distributed", "pipelining", "")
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
        stages = getattr(self.schedule, "_stages", None) or [self.stage]
        return {stage.stage_index: stage.submod for stage in stages}

    @property
    def course(self) -> Course:
        schedule, stage = self.schedule, self.stage
        count, package = schedule._n_microbatches, sys.modules["torch.distributed.pipelining"]
        if isinstance(schedule, package.Schedule1F1B):
            actions = one_forward_one_backward(self.index, stage.num_stages, count)
            return course_of(actions, stage.num_stages, self.returns_outputs, holds_sends=False)
        order = getattr(schedule, "pipeline_order_with_comms", None) or schedule.pipeline_order
        if order:
            actions = tuple(_actions(order[stage.group_rank]))
        else:  # No order has more in flight than this one.
            actions = ((self.index, "F"),) * count + ((self.index, "B"),) * count
        return course_of(actions, stage.num_stages, self.returns_outputs, holds_sends=True)

    def watch(self) -> Ending:
        if not isinstance(self.schedule._update_losses, Ending):
            self.schedule._update_losses = Ending(self.schedule, self.stage)
        return self.schedule._update_losses  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)  # Every micro-batch asks.
def course_of(
    actions: tuple[Action, ...], stages: int, returns_outputs: bool, *, holds_sends: bool
) -> Course:
    """Up to torch 2.14 the receive buffers exist before the step, so they are left out."""
    course = Course(actions, stages, returns_outputs, holds_sends)
    schedules = importlib.import_module("torch.distributed.pipelining.schedules")
    if hasattr(schedules, "_wait_and_release_fwd_send"):
        course = replace(course, lingering=(0, 1))
    if importlib.util.find_spec("torch.distributed.pipelining._recv_buffers") is None:
        actions = tuple(action for action in actions if not action[1].startswith("RECV"))
    elif not course.allocates_receives:
        actions = tuple(receiving(actions, stages))
    return replace(course, actions=actions)


def _actions(listed: Any) -> Iterator[Action]:
    for action in filter(None, listed):
        yield from _actions(getattr(action, "sub_actions", None) or ())
        if action.computation_type.value in ("F", "B", "I", "W", "RECV_F", "RECV_B"):
            yield action.stage_index, action.computation_type.value


def current() -> StageCall | None:
    package = sys.modules.get("torch.distributed.pipelining")
    if package is None:
        return None
    stage = schedule = None
    returns_outputs, is_rehearsal = True, True
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if _FOLDER in frame.f_code.co_filename:
            owner = frame.f_locals.get("self")
            returns_outputs &= bool(frame.f_locals.get("return_outputs", True))
            is_rehearsal &= frame.f_code.co_name != "forward_one_chunk"
            if stage is None and isinstance(owner, package.stage._PipelineStageBase):
                stage = owner
            elif isinstance(owner, package.schedules._PipelineSchedule):
                schedule = owner
        frame = frame.f_back
    if stage is None:
        return None
    if schedule is None:
        raise NotImplementedError(
            "This stage runs outside a torch.distributed.pipelining schedule, so autoremat "
            "cannot tell how many micro-batches are in flight. Run it with a schedule's step()."
        )
    return StageCall(schedule, stage, returns_outputs, is_rehearsal)


class Ending:
    """Ends each step of a schedule, and raises on every rank if one has found no plan.

    The others are waiting for that rank's activations, so it has to see the step through. It leaves
    word in the store, which is there before any rank can finish.
    """

    def __init__(self, schedule: Any, stage: Any) -> None:
        self._inner, self._device = schedule._update_losses, torch.device(stage.device)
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
