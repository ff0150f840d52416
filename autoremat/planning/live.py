"""What a report can only learn from the model itself."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref

import torch
from torch import nn

from autoremat import devices
from autoremat.planning import resident
from autoremat.reports.report import PlanReport

_MEASURED: weakref.WeakKeyDictionary[nn.Module, dict[int, int]] = weakref.WeakKeyDictionary()
"""By model and plan. Kept out of the model, on which `verify` leaves no trace."""


def completed(
    report: PlanReport,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    place: torch.device | None = None,
) -> PlanReport:
    """`report` with the rest of the device's memory, and the measured peak if there is one."""
    device = devices.of(place or torch.device(report.device))
    alone, state = resident.total_bytes(model, None, device), None
    if optimizer is not None:
        with contextlib.suppress(ValueError):  # It shows as not counted.
            state = resident.total_bytes(model, optimizer, device) - alone
    return dataclasses.replace(
        report,
        measured_peak=_MEASURED.get(model, {}).get(_key(report), report.measured_peak),
        _model=type(model).__name__,
        _weights=alone - resident.gradient_bytes(model, device),
        _optimizer=state,
    )


def note_measured(model: nn.Module, report: PlanReport, peak: int) -> None:
    _MEASURED.setdefault(model, {})[_key(report)] = peak


def _key(report: PlanReport) -> int:
    return hash((report._problem, report._schedule, report.predicted_peak, report.notes))
