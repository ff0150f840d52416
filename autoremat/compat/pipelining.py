"""The private details of `torch.distributed.pipelining`."""

from __future__ import annotations

import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_FOLDER = os.path.join("distributed", "pipelining", "")

END_OF_STEP = "_update_losses"
"""The method of a schedule that every rank calls last in a step."""


class StageCall(NamedTuple):
    """The schedule and the stage that are calling a model."""

    schedule: Any
    stage: Any
    returns_outputs: bool
    is_rehearsal: bool
    """Whether the stage is only finding out the shapes that it will send."""

    @property
    def stage_index(self) -> int:
        return self.stage.stage_index

    @property
    def chunks(self) -> dict[int, Any]:
        """The module of each of this rank's stages."""
        stages = getattr(self.schedule, "_stages", None) or [self.stage]
        return {stage.stage_index: stage.submod for stage in stages}

    @property
    def micro_batches(self) -> int:
        return self.schedule._n_microbatches

    def actions(self) -> tuple[tuple[int, str], ...]:
        """What this rank does, in order. Empty if the schedule does not say."""
        schedule = self.schedule
        order = getattr(schedule, "pipeline_order_with_comms", None) or schedule.pipeline_order
        return tuple(_actions(order[self.stage.group_rank])) if order else ()


def current_call() -> StageCall | None:
    """Nothing is passed to `optimize`: a stage and its schedule are found on the call stack."""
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


def _actions(listed: Any) -> Iterator[tuple[int, str]]:
    for action in filter(None, listed):
        yield from _actions(getattr(action, "sub_actions", None) or ())
        if action.computation_type.value in ("F", "B", "I", "W", "RECV_F", "RECV_B"):
            yield action.stage_index, action.computation_type.value


def releases_sends() -> bool:
    schedules = importlib.import_module("torch.distributed.pipelining.schedules")
    return hasattr(schedules, "_wait_and_release_fwd_send")


def allocates_receives() -> bool:
    """Up to torch 2.14 the receive buffers exist before the step."""
    return importlib.util.find_spec("torch.distributed.pipelining._recv_buffers") is not None
