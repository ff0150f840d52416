"""Finds or makes the capture that a plan starts from."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from autoremat import devices
from autoremat.compat.patches import confined
from autoremat.devices import Device
from autoremat.devices.placement import device_of
from autoremat.passes.capture.captures import Captures, Match
from autoremat.planning import resident
from autoremat.planning.job import History
from autoremat.planning.options import Options
from autoremat.values.errors import CaptureError, Origin


def matched(
    captures: Captures,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    history: History,
    place: torch.device | None = None,
) -> Match:
    """The capture for this call, made now if there is none."""
    match = captures.find(args, kwargs)
    if match is not None:
        return match
    had_reason = captures.fixed_shapes
    device = devices.of(place or device_of(captures.module, args, kwargs))
    try:
        match = captured(captures, args, kwargs, options, history, device)
    except (CaptureError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # If the fault is the model's own, running it as Python will raise it again.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        origin = getattr(error, "autoremat_origin", Origin())
        raise CaptureError(f"fails without real data ({cause})", "", origin) from error
    if captures.fixed_shapes and not had_reason:
        warnings.warn(
            f"autoremat has to trace {Origin()} again for each new shape, because "
            f"{captures.fixed_shapes}. Padding to a few lengths keeps that cheap.",
            stacklevel=1,
        )
    return match


@confined
def captured(
    captures: Captures,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    history: History,
    device: Device,
) -> Match:
    with history.progress.shown(), device.tracing():
        tick = history.progress.stage("tracing and measuring")
        probe = resident.tracing_probe(captures.module, options, device, tick)
        match = captures.capture(args, kwargs, probe, device.place)
    history.captures += 1
    return match
