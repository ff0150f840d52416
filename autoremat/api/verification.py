"""`verify`: one planned step against one plain step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat import devices
from autoremat.compat import dtensors
from autoremat.compat.patches import confined
from autoremat.devices.placement import device_of
from autoremat.engine import patch
from autoremat.engine.rehearsal import Rehearsal
from autoremat.engine.step import Step
from autoremat.planning import live
from autoremat.planning.options import Inputs, split_inputs
from autoremat.reports import PlanReport
from autoremat.stream.request import Request
from autoremat.values.text import format_bytes, printable

_ROUNDING = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""The relative error that counts as rounding, by the least precise type in the step."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification:
    """What `verify` found. It is true if the results agree and the measured peak fits."""

    identical: bool
    """Whether outputs, gradients, buffers and generator state agree bit for bit."""
    max_error: float
    """The largest difference in any tensor, relative to that tensor's scale."""
    mismatches: tuple[str, ...]
    """What differs by more than the options allow."""
    measured_peak: int
    predicted_peak: int
    budget: int

    @property
    def ok(self) -> bool:
        return not self.mismatches and self.measured_peak <= self.budget

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        results = f"equal to rounding (largest relative error {self.max_error:.1e})"
        if self.identical:
            results = "bit-identical"
        if self.mismatches:
            more = f" and {len(self.mismatches) - 5} more" if len(self.mismatches) > 5 else ""
            results = f"DIFFERENT in {', '.join(self.mismatches[:5])}{more}"
        return printable(
            f"{'ok' if self.ok else 'FAILED'}: results are {results}; measured peak "
            f"{format_bytes(self.measured_peak)}, predicted {format_bytes(self.predicted_peak)}, "
            f"budget {format_bytes(self.budget)}"
        )

    __repr__ = __str__


def verify(model: nn.Module | Step, inputs: Inputs) -> Verification:
    """Run one planned and one plain step on `inputs`, compare them, and leave no trace.

    The plain step needs the unplanned peak, so use a batch that plain PyTorch can hold. What
    `compile_step` returns is checked up to its update, which is not made. Every rank of a sharded
    model must call it, and each learns of its own shards.
    """
    args, kwargs = split_inputs(inputs)
    if not isinstance(model, Step):
        planned = patch.require(model)
        return _compare(planned, planned.__self__, args, kwargs)
    if model._loop.early:
        raise ValueError(
            "A step with update_in_backward keeps its budget only by updating the weights, which "
            "verify must not do. Verify a step that is compiled without it."
        )

    def forward(*args: Any, **kwargs: Any) -> Any:
        with model._casting(args, kwargs):
            return model._planned(*args, **kwargs)

    with model._alone():
        return _compare(model._planned, forward, args, kwargs)


@confined
def _compare(
    planned: patch.PlannedForward,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Verification:
    model, options = planned.__self__, planned.options
    is_sharded = planned.engine.is_sharded
    # The first call does this, and undoing that step must not undo it.
    planned._keep_outermost_children()
    device = device_of(model, args, kwargs)
    request = Request(model, forward, args, kwargs, options.outputs)
    with planned.suspended():
        rehearsal = Rehearsal(request, device, is_sharded)

    def results() -> dict[str, torch.Tensor | None]:
        with rehearsal.undone():
            found = rehearsal.step(request.run) | rehearsal.state()
            return {name: t if t is None else _copied(t) for name, t in found.items()}

    ours = results()
    report = planned.engine.report()
    if report is None or all(t is None for name, t in ours.items() if _is_gradient(name)):
        raise ValueError(
            "The step gave no parameter or input a gradient, so there is nothing to verify. "
            "Unfreeze some parameters, and pass the inputs of a training step."
        )
    with rehearsal.undone():
        peak = devices.of(device).peak(lambda: rehearsal.step(request.run), worst_case=False)
    # The first backward pass may have led to another plan.
    report = planned.engine.report() or report
    live.note_measured(model, report, peak)
    with planned.suspended():
        plain = results()
        errors, rounding = _errors(ours, plain), _tolerance(model, report)
        # Some kernels add in no fixed order. Nothing can be identical to what they give.
        # The ranks of a sharded model must all take that second step, or none.
        looks_again = options.exact and (is_sharded or any(errors.values()))
        is_exact = options.exact and not (looks_again and any(_errors(results(), plain).values()))
    tolerance = 0.0 if is_exact else rounding
    return Verification(
        identical=not any(errors.values()),
        max_error=max(errors.values()),
        mismatches=tuple(name for name, error in errors.items() if error > tolerance),
        measured_peak=peak,
        predicted_peak=report.predicted_peak,
        budget=report.budget,
    )


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """Dense and off the device."""
    return dtensors.local(tensor.detach()).to(devices.HOST, copy=True).to_dense()


def _is_gradient(name: str) -> bool:
    return name.startswith("gradient")


def _tolerance(model: nn.Module, report: PlanReport) -> float:
    dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in model.parameters()}
    dtypes |= {label.dtype for label in report._ledger.record.labels if label}
    return max(
        (_ROUNDING[name] for name in dtypes & _ROUNDING.keys()), default=_ROUNDING["float32"]
    )


def _errors(
    ours: Mapping[str, torch.Tensor | None], plain: Mapping[str, torch.Tensor | None]
) -> dict[str, float]:
    gradients = [t for name, t in plain.items() if t is not None and _is_gradient(name)]
    # A gradient that is zero in exact arithmetic is all rounding, and has no scale of its own.
    floor = 1e-2 * max(map(_scale, gradients), default=0.0)
    return {
        name: _error(ours.get(name), plain.get(name), floor if _is_gradient(name) else 0.0)
        for name in {**plain, **ours}
    }


def _error(ours: torch.Tensor | None, plain: torch.Tensor | None, floor: float) -> float:
    if ours is None or plain is None:
        return 0.0 if ours is plain else math.inf
    if ours.shape != plain.shape or ours.dtype != plain.dtype:
        return math.inf
    differs = (ours != plain) & ~(ours.isnan() & plain.isnan())
    if not differs.any():
        return 0.0
    if not (ours.is_floating_point() or ours.is_complex()):
        return math.inf
    error = float((ours[differs] - plain[differs]).abs().max()) / (max(_scale(plain), floor) or 1.0)
    return math.inf if math.isnan(error) else error


def _scale(tensor: torch.Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0
