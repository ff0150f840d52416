"""What libraries do to a model's `forward` from outside, and accelerate above all."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

import torch

_CONVERTER = "accelerate.utils.operations", "__call__"
_PASS_RESULTS_ON = frozenset(
    {
        ("accelerate.hooks", "new_forward"),
        ("peft.peft_model", "forward"),
        ("peft.tuners.tuners_utils", "forward"),
        ("torch._compile", "inner"),
        ("torch._dynamo.eval_frame", "_fn"),
        ("torch.amp.autocast_mode", "decorate_autocast"),
        # A module that has hooks, which would see the result, runs in a frame of another name.
        ("torch.nn.modules.module", "_call_impl"),
        ("torch.nn.modules.module", "_wrapped_call_impl"),
    }
)

_DATA_PARALLEL = frozenset({"DeepSpeedEngine", "DistributedDataParallel"})
_SHARDING = frozenset({"DeepSpeedEngine", "FSDPModule", "FullyShardedDataParallel"})

UNPREPARED_FORWARD = "_original_forward"
"""Where accelerate keeps the `forward` that a model had before mixed precision was put on it."""


def conversions_ahead(module: str) -> list[Callable[[Any], Any]]:
    """What the running forward's callers are certain to do to its result before anyone sees it.

    Under mixed precision accelerate copies every output to fp32. Made inside the graph, those
    copies are planned for, and accelerate then finds nothing left to convert.
    `module` names the module that defines the forward, whose frames are passed over.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == _CONVERTER and "convert_to_fp32" in frame.f_code.co_names:
            return [frame.f_globals["convert_to_fp32"]]
        if place not in _PASS_RESULTS_ON and place[0] != module:
            break
        frame = frame.f_back
    return []


def only_calls_another(module: torch.nn.Module) -> bool:
    """Whether a wrapper's forward is just bookkeeping around a call of the module inside."""
    # To get through DDP, Lightning puts `training_step` in the place of its module's forward.
    is_redirected = getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"
    return is_redirected or spreads_over_ranks(module) or type(module).__name__ == "_FabricModule"


def spreads_over_ranks(model: object) -> bool:
    """Whether it is a wrapper that trains its `module` on several ranks."""
    return any(kind.__name__ in _DATA_PARALLEL for kind in type(model).__mro__)


def gathers_weights(module: torch.nn.Module) -> bool:
    """Whether FSDP or DeepSpeed runs hooks of its own around the module's forward."""
    return not _SHARDING.isdisjoint(kind.__name__ for kind in type(module).__mro__)


def without_compile(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod") if type(module).__name__ == "OptimizedModule" else module  # noqa: B009
