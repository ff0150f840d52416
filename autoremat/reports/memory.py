"""Where the device's memory is at the peak."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autoremat.reports import names
from autoremat.values import hardware
from autoremat.values.costed import Label

if TYPE_CHECKING:
    from autoremat.reports.report import PlanReport


@dataclass(frozen=True)
class Breakdown:
    """The last three add up to the predicted peak. None is for what is not known."""

    weights: int | None
    optimizer_state: int | None
    gradients: int
    activations: int
    workspace: int

    @property
    def total(self) -> int:
        return sum(size or 0 for size in vars(self).values())


@dataclass(frozen=True)
class Group:
    """Tensors that differ only in their layer."""

    module: str
    operator: str
    phase: str
    shape: tuple[int, ...] | None
    dtype: str | None
    count: int
    bytes: int


def breakdown(report: PlanReport) -> Breakdown:
    ledger, room = report._ledger, report.predicted_peak
    gradients = set(ledger.record.gradients).intersection(ledger.peak.alive)
    forward = (s for s in ledger.peak.alive if s in ledger.decisions and s not in gradients)
    # Compiled code may peak lower than its schedule, and other micro-batches add to a pipeline's.
    others = max(room - ledger.simulation.peak, 0)
    gradient_bytes = min(sum(map(ledger.size, gradients)), room)
    activations = min(sum(map(ledger.size, forward)) + others, room - gradient_bytes)
    workspace = room - gradient_bytes - activations
    return Breakdown(report._weights, report._optimizer, gradient_bytes, activations, workspace)


def capacity(report: PlanReport) -> int | None:
    """The memory of the GPU that an estimate is for, if that is a known one."""
    with contextlib.suppress(ValueError):
        return int(hardware.find(report.device).memory or 0) if report.estimated else None
    return None


def alive(report: PlanReport) -> list[Group]:
    return groups(report, report._ledger.peak.alive)


def groups(report: PlanReport, among: Iterable[int]) -> list[Group]:
    """Largest first."""
    ledger, problem = report._ledger, report._problem
    members: dict[tuple[str, str, str, Label | None], list[int]] = {}
    for storage in filter(ledger.is_tensor, among):
        op = problem.producer[storage]
        phase = "forward" if op < problem.boundary else "backward"
        module, label = names.pattern(ledger.module(op)), ledger.record.labels[storage]
        members.setdefault((module, problem.ops[op].name, phase, label), []).append(storage)
    found = []
    for (_, operator, phase, label), storages in members.items():
        name = names.common(ledger.module(problem.producer[storage]) for storage in storages)
        shape, dtype = (label.shape, label.dtype) if label else (None, None)
        size = sum(map(ledger.size, storages))
        found.append(Group(name, operator, phase, shape, dtype, len(storages), size))
    return sorted(found, key=lambda group: -group.bytes)
