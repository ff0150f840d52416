"""What the ways of running a model share."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoremat import devices
from autoremat.devices.placement import device_of
from autoremat.distributed.rank_budget import RankBudgeter
from autoremat.passes.capture.captures import Match, Region
from autoremat.planning.choices import tracing_probe
from autoremat.planning.options import Options
from autoremat.progress import Progress
from autoremat.values.errors import CaptureError, Origin

Scope = Callable[[], contextlib.AbstractContextManager[None]]


class Context:
    def __init__(
        self, model: nn.Module, options: Options, suspended: Scope, redirected: Scope
    ) -> None:
        """Within `suspended` the model runs as plain PyTorch. Within `redirected`, the call of
        every module in it comes to the engine."""
        self.model, self.options = model, options
        self.suspended, self.redirected = suspended, redirected
        self.progress = Progress()
        self.budgeter = RankBudgeter(model, options, self.progress)
        self.captures = 0

    def match(
        self,
        region: Region,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        device: torch.device | None = None,
    ) -> Match:
        """The capture for this call, made now if there is none."""
        match = region.find(args, kwargs)
        if match is not None:
            return match
        device = device or device_of(self.model, args, kwargs)
        had_reason = region.fixed_shapes
        with self.progress.shown():
            tick = self.progress.stage("tracing and measuring")
            probe = tracing_probe(self.options, devices.of(device), tick)
            try:
                match = region.capture(args, kwargs, probe, device)
            except (CaptureError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                # If the fault is the model's own, running it as Python will raise it again.
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                origin = getattr(error, "autoremat_origin", Origin(region.name))
                raise CaptureError(f"fails without real data ({cause})", "", origin) from error
        self.captures += 1
        if region.fixed_shapes and not had_reason:
            warnings.warn(
                f"autoremat has to trace {Origin(region.name)} again for each new shape, because "
                f"{region.fixed_shapes}. Padding to a few lengths keeps that cheap.",
                stacklevel=1,
            )
        return match
