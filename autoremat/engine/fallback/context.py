"""What the parts of the fallback share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from autoremat import devices
from autoremat.planning.job import History, Job
from autoremat.planning.options import Options

Scope = Callable[[], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class Context:
    model: nn.Module
    options: Options
    history: History
    suspended: Scope
    """Within it the model runs as plain PyTorch."""
    redirected: Scope
    """Within it, the call of every module in the model comes to the engine."""

    def job(self, place: torch.device) -> Job:
        return Job(self.model, self.options, devices.of(place), self.history)
