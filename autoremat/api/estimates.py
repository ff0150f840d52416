"""Answers about a model that need no training step: `plan`, `frontier` and `max_batch_size`."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import nn

from autoremat.api.capacity import Capacity, Sizes
from autoremat.distributed.cluster import cluster, offline
from autoremat.ir.spec import leaves, substitute
from autoremat.planning.job import Allowance
from autoremat.planning.options import (
    DEFAULT_TIME_LIMIT,
    Inputs,
    Options,
    Outputs,
    limit_of,
    output_names,
    split_inputs,
)
from autoremat.policies.policy import Policy
from autoremat.reports import PlanReport, on_one_scale
from autoremat.values import budgets
from autoremat.values import hardware as gpus
from autoremat.values.budgets import BudgetLike, Limit
from autoremat.values.hardware import Hardware
from autoremat.values.offload import OffloadLike, offload_of


def plan(
    model: nn.Module,
    memory_budget: BudgetLike | None,
    example_inputs: Inputs,
    *,
    hardware: str | Hardware | None = None,
    mesh: Mapping[str, int] | None = None,
    stage: int | None = None,
    exact: bool = False,
    outputs: Outputs = None,
    policy: Policy | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    offload: OffloadLike = False,
) -> PlanReport:
    """The plan that `optimize` would make, without patching the model or running a step.

    With `hardware`, a GPU's name or a `Hardware`, it is an estimate for that GPU, and the model may
    be on the meta device. The other arguments are those of `optimize`.

    With `mesh`, such as `{"dp": 8, "tp": 8, "pp": 4}`, the model is split on paper and the plan is
    for one rank: of pipeline stage `stage`, or else of the stage that adds the most time. The
    budget is a rank's, and `example_inputs` is one of its micro-batches.
    """
    limit = limit_of(memory_budget, policy)
    options = options_of(limit, hardware, exact, outputs, time_limit, offload, policy, optimizer)
    if mesh is not None or stage is not None:
        return cluster.plan(model, options, example_inputs, mesh, stage)
    return offline.reported(offline.example(model, options, example_inputs).plan())


def frontier(
    model: nn.Module,
    example_inputs: Inputs,
    *,
    points: int = 8,
    hardware: str | Hardware | None = None,
    exact: bool = False,
    outputs: Outputs = None,
    policy: Policy | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    offload: OffloadLike = False,
) -> list[PlanReport]:
    """Plans at `points` budgets, from the minimum to no recomputation, from one capture.

    A larger budget never has more added time. `time_limit` is for each point.
    """
    if type(points) is not int or points < 2:
        raise ValueError(f"points must be a whole number of at least 2, not {points!r}")
    options = options_of(Limit("min"), hardware, exact, outputs, time_limit, offload, policy)
    example = offline.example(model, options, example_inputs)
    with example.job.history.progress.shown():
        plans = [example.plan()]
        low = plans[0].solution.budget
        high = max(plans[0].report().unplanned_peak, low)
        # Spaced by ratio, since the added time changes fastest near the minimum.
        between = (int(low * (high / low) ** (k / (points - 1))) for k in range(1, points - 1))
        for budget in sorted({*between, high} - {low}):
            start = plans[-1].variant, plans[-1].solution.schedule
            plans.append(example.plan(allowance=Allowance(budget), start=start))
    return on_one_scale([offline.reported(point) for point in plans])


def max_batch_size(
    model: nn.Module,
    memory_budget: BudgetLike,
    example_inputs: Inputs | Callable[[int], Inputs],
    *,
    hardware: str | Hardware | None = None,
    exact: bool = False,
    outputs: Outputs = None,
    policy: Policy | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    offload: OffloadLike = False,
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
    options = options_of(limit, hardware, exact, outputs, time_limit, offload, policy, optimizer)
    batch_of = example_inputs if callable(example_inputs) else resizer(example_inputs)
    size = Capacity(model, options, batch_of, Sizes()).by_plans()
    if size == Sizes.most:
        raise ValueError("The step's memory does not grow with the batch size that is given.")
    return size


def options_of(
    limit: Limit,
    hardware: str | Hardware | None,
    exact: bool,
    outputs: Outputs,
    time_limit: float,
    offload: OffloadLike = False,
    policy: Policy | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> Options:
    return Options(
        limit=limit,
        exact=exact,
        outputs=output_names(outputs),
        policy=policy,
        optimizer=optimizer,
        time_limit=time_limit,
        hardware=None if hardware is None else gpus.find(hardware),
        offload=offload_of(offload),
    )


def resizer(inputs: Inputs) -> Callable[[int], Inputs]:
    args, kwargs = split_inputs(inputs)
    sizes = {len(tensor) for tensor in leaves((args, kwargs), torch.Tensor) if tensor.dim()}
    if len(sizes) != 1 or sizes == {0}:
        raise ValueError(
            f"Cannot tell the batch dimension of example_inputs, whose first dimensions are "
            f"{sorted(sizes)}. Pass a function from a batch size to inputs."
        )

    def repeat(size: int, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.dim():
            return tensor
        rows = torch.arange(size, device=tensor.device) % len(tensor)
        return tensor.detach()[rows].requires_grad_(tensor.requires_grad)

    return lambda size: substitute(args or kwargs, torch.Tensor, lambda t: repeat(size, t))
