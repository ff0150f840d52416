"""The private details of `torch.distributed.pipelining`."""

from __future__ import annotations

import importlib.util
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

_FOLDER = os.path.join("distributed", "pipelining", "")

END_OF_STEP = "_update_losses"
"""The method of a schedule that every rank calls last in a step."""


def calling() -> tuple[Any, Any, bool, bool] | None:
    """The schedule and stage on the call stack, whether outputs are returned, and whether the
    stage is only finding out the shapes that it will send."""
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
    return schedule, stage, returns_outputs, is_rehearsal


def stages(schedule: Any) -> list[Any]:
    """Empty for a schedule that has one stage a rank."""
    return getattr(schedule, "_stages", None) or []


def micro_batches(schedule: Any) -> int:
    return schedule._n_microbatches


def actions(schedule: Any, stage: Any) -> tuple[tuple[int, str], ...]:
    """What this rank does, in order. Empty if the schedule does not say."""
    order = getattr(schedule, "pipeline_order_with_comms", None) or schedule.pipeline_order
    return tuple(_actions(order[stage.group_rank])) if order else ()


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
