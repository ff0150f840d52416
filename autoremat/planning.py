"""Answers about a model that need no training step: `plan`, `frontier` and `max_batch_size`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoremat import budgets, costs, reports
from autoremat.budgeting import Allowance, Budgeter
from autoremat.budgets import BudgetError, BudgetLike, Limit
from autoremat.options import (
    DEFAULT_TIME_LIMIT,
    Inputs,
    Options,
    Outputs,
    check_model,
    output_names,
    split_inputs,
)
from autoremat.passes import hardware as gpus
from autoremat.passes.as_cuda import cuda_operators
from autoremat.passes.costed import CostedGraph
from autoremat.passes.hardware import Hardware
from autoremat.passes.lower import lower
from autoremat.passes.spec import leaves, substitute
from autoremat.planner.solver import Solution, peak_floor
from autoremat.progress import Progress
from autoremat.region import Region, device_of
from autoremat.reports import PlanReport

_LARGEST_BATCH = 1 << 24


def plan(
    model: nn.Module,
    memory_budget: BudgetLike,
    example_inputs: Inputs,
    *,
    hardware: str | Hardware | None = None,
    exact: bool = False,
    outputs: Outputs = None,
    optimizer: torch.optim.Optimizer | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
) -> PlanReport:
    """The plan that `optimize` would make, without patching the model or running a step.

    With `hardware`, a GPU's name or a `Hardware`, it is an estimate for that GPU, and the model may
    be on the meta device. The other arguments are those of `optimize`.
    """
    limit = budgets.parse(memory_budget)
    study = _Study(model, limit, hardware, exact, outputs, optimizer, time_limit)
    with study.progress.shown():
        graph = study.capture(example_inputs)
        return study.report(graph, study.budgeter.solve(graph, study.allowance(graph)))


def frontier(
    model: nn.Module,
    example_inputs: Inputs,
    *,
    points: int = 8,
    hardware: str | Hardware | None = None,
    exact: bool = False,
    outputs: Outputs = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
) -> list[PlanReport]:
    """Plans at `points` budgets, from the minimum to no recomputation, from one capture.

    A larger budget never has more added time. `time_limit` is for each point.
    """
    if type(points) is not int or points < 2:
        raise ValueError(f"points must be a whole number of at least 2, not {points!r}")
    study = _Study(model, Limit("min"), hardware, exact, outputs, None, time_limit)
    with study.progress.shown():
        graph = study.capture(example_inputs)
        solutions = [study.budgeter.solve(graph, Allowance(None))]
        low, high = solutions[0].budget, max(graph.unplanned.peak, solutions[0].budget)
        # Spaced by ratio, since the added time changes fastest near the minimum.
        between = (int(low * (high / low) ** (k / (points - 1))) for k in range(1, points - 1))
        for budget in sorted({*between, high} - {low}):
            solutions.append(study.budgeter.solve(graph, Allowance(budget), solutions[-1].schedule))
    return [study.report(graph, solution) for solution in solutions]


def max_batch_size(
    model: nn.Module,
    memory_budget: BudgetLike,
    example_inputs: Inputs | Callable[[int], Inputs],
    *,
    hardware: str | Hardware | None = None,
    exact: bool = False,
    outputs: Outputs = None,
    optimizer: torch.optim.Optimizer | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
) -> int:
    """The largest batch for which a plan fits `memory_budget`.

    `example_inputs` is a batch whose tensors have the batch dimension first, or a function from a
    batch size to such inputs. Raises `BudgetError` if a batch of one does not fit.
    """
    limit = budgets.parse(memory_budget)
    if limit.kind in ("share", "min"):
        raise ValueError(
            f"max_batch_size needs a fixed amount of memory, but {memory_budget!r} grows with the "
            'batch. Give bytes, "auto" or Budget(total=...).'
        )
    study = _Study(model, limit, hardware, exact, outputs, optimizer, time_limit)
    batch_of = example_inputs if callable(example_inputs) else _resizer(example_inputs)
    floors: dict[int, int] = {}
    room = 0

    def fits(size: int) -> bool:
        nonlocal room
        graph = study.capture(batch_of(size))
        allowance = study.allowance(graph)
        floors[size], room = peak_floor(graph.problem), allowance.step or 0
        try:
            study.budgeter.solve(graph, allowance, gap=math.inf)
        except BudgetError:
            if size == 1:
                raise
            return False
        return True

    with study.progress.shown():
        return _largest(fits, floors, lambda: room)


def _largest(fits: Callable[[int], bool], floors: dict[int, int], room: Callable[[], int]) -> int:
    """The least peak is nearly linear in the batch, so two sizes tell where to look next."""
    fits(1)
    low, high, stride = 1, None, 1
    while high is None or high - low > 1:
        if high is not None:
            size, stride = max(high - stride, (low + high) // 2), stride * 2
        elif low >= _LARGEST_BATCH:
            raise ValueError("The step's memory does not grow with the batch size that is given.")
        elif low == 1:
            size = 2
        else:
            before = sorted(floors)[-2]
            slope = max((floors[low] - floors[before]) / (low - before), 1.0)
            size = max(low + 1, min(low + int((room() - floors[low]) / slope), 16 * low))
        low, high = (size, high) if fits(size) else (low, size)
    return low


def _resizer(inputs: Inputs) -> Callable[[int], Inputs]:
    args, kwargs = split_inputs(inputs)
    sizes = {len(tensor) for tensor in leaves((args, kwargs), torch.Tensor) if tensor.dim()}
    if len(sizes) != 1 or sizes == {0}:
        raise ValueError(
            f"Cannot tell the batch dimension of example_inputs, whose first dimensions are "
            f"{sorted(sizes)}. Pass a function from a batch size to inputs."
        )

    def resize(size: int) -> Inputs:
        def repeat(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.dim():
                return tensor
            rows = torch.arange(size, device=tensor.device) % len(tensor)
            return tensor.detach()[rows].requires_grad_(tensor.requires_grad)

        return substitute(args or kwargs, torch.Tensor, repeat)

    return resize


class _Study:
    """A model that is traced and solved, here or for other hardware, but never run."""

    def __init__(
        self,
        model: nn.Module,
        limit: Limit,
        hardware: str | Hardware | None,
        exact: bool,
        outputs: Outputs,
        optimizer: torch.optim.Optimizer | None,
        time_limit: float,
    ) -> None:
        check_model(model)
        self._model = model
        self._options = Options(
            limit=limit,
            exact=exact,
            outputs=output_names(outputs),
            optimizer=optimizer,
            time_limit=time_limit,
            hardware=None if hardware is None else gpus.find(hardware),
        )
        self.progress = Progress()
        self.budgeter = Budgeter(model, self._options, self.progress)
        self._device = torch.device("cpu")

    def capture(self, inputs: Inputs) -> CostedGraph:
        args, kwargs = split_inputs(inputs)
        hardware, tick = self._options.hardware, self.progress.stage("tracing")
        device = self._device = device_of(self._model, args, kwargs, meta_ok=hardware is not None)
        forward: Callable[..., Any] = self._model.forward
        context: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if hardware is None:
            probe = costs.measuring(device, tick)
        else:
            probe = costs.estimating(hardware, device, tick)
            args, kwargs = substitute((args, kwargs), torch.Tensor, _readable)
            context = cuda_operators() if device.type == "cpu" else context
        with torch.enable_grad(), context:
            region = Region(self._model, forward, self._options.outputs)
            capture = region.capture(args, kwargs, probe, device).capture
        if not any(capture.differentiable_outputs):
            raise ValueError(
                "No output of the model needs a gradient, so there is no backward pass to plan. "
                "Unfreeze some parameters."
            )
        return lower(capture.joint(capture.seeds), "cuda" if hardware else device.type).graph

    def allowance(self, graph: CostedGraph) -> Allowance:
        return self.budgeter.allowance(graph, self._device)

    def report(self, graph: CostedGraph, solution: Solution) -> PlanReport:
        hardware = self._options.hardware
        report = reports.describe(graph, solution, hardware.name if hardware else str(self._device))
        return dataclasses.replace(report, estimated=bool(hardware), solves=self.budgeter.solves)


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """Models read their masks and ids. Those without data are taken as all ones: no padding."""
    if tensor.is_meta and not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.ones_like(tensor, device="cpu")
    return tensor
