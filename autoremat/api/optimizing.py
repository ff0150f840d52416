"""`optimize`, `report` and `restore`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from autoremat.api.within import BLOCK, Block
from autoremat.compat import wrappers
from autoremat.engine import patch
from autoremat.engine.step import Step
from autoremat.planner.files import PathLike
from autoremat.planning import live, resident
from autoremat.planning.options import (
    DEFAULT_TIME_LIMIT,
    Inputs,
    Options,
    Outputs,
    check_model,
    limit_of,
    output_names,
    split_inputs,
)
from autoremat.policies.policy import Policy
from autoremat.policies.targets import check_modules
from autoremat.reports import PlanReport, load_plan
from autoremat.values.budgets import BudgetLike
from autoremat.values.offload import OffloadLike, offload_of

Model = TypeVar("Model", bound=nn.Module)

COVERED: weakref.WeakKeyDictionary[nn.Module, Callable[[], PlanReport | None]]
COVERED = weakref.WeakKeyDictionary()
"""What gives the report of a model that a callback has trained, and that has no patch."""


def optimize(
    model: Model,
    memory_budget: BudgetLike | None,
    *,
    example_inputs: Inputs | None = None,
    exact: bool = False,
    compile: bool = False,
    outputs: Outputs = None,
    policy: Policy | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    plan: PlanReport | PathLike | None = None,
    offload: OffloadLike = False,
) -> Model:
    """Make `model`'s forward and backward pass fit in `memory_budget`, and return the same model.

    Args:
        memory_budget: Bytes (`6e9`, `"6GiB"`), a share of the unplanned peak (`0.4`, `"40%"`),
            `"min"`, `"auto"` or `Budget(total="24GiB")`.
        example_inputs: A tuple of arguments or a dict of keywords to plan for at once. Without
            it, planning happens at the first call that needs gradients.
        exact: Allow only plans whose results are bit-identical to plain PyTorch's.
        compile: Run the light operators through Inductor. Results are equal to rounding.
        outputs: The names or positions of the outputs needed. The others come back as None.
        policy: What to keep or recompute whatever it costs. With `memory_budget=None` it runs as
            written, and with a budget the solver decides the rest.
        optimizer: Counted by the `"auto"` and total budgets. It is never stepped or changed.
        time_limit: Seconds for each solve.
        plan: A saved plan, or its file, to use for the first call in place of a solve.
        offload: Let the plan offload tensors to host memory: True, a size such as `"64GiB"`, or an
            `Offload`. On the CPU they go to a folder.

    Raises:
        BudgetError: No plan fits. Its `minimum` is a budget that does.
    """
    inner = _unwrapped(model)
    check_model(inner)
    options = Options(
        limit=limit_of(memory_budget, policy),
        exact=exact,
        compile=compile,
        outputs=output_names(outputs),
        policy=policy,
        optimizer=optimizer,
        time_limit=time_limit,
        plan=plan if plan is None or isinstance(plan, PlanReport) else load_plan(plan),
        offload=offload_of(offload),
    )
    check_modules(inner, policy)
    resident.prepare(inner)
    with patch.installing(inner, options) as planned, torch.enable_grad():
        if example_inputs is not None:
            planned.engine.prepare(*split_inputs(example_inputs))
    return model


def report(model_or_step: nn.Module | Step | Block | Callable[..., object]) -> PlanReport:
    """The plan that the model's latest call used. Print it for a summary by layer."""
    given = getattr(model_or_step, "__dict__", {}).get(BLOCK, model_or_step)
    if isinstance(given, Block):
        found = given._report()
    elif isinstance(given, nn.Module) and given in COVERED and patch.find(given) is None:
        found = COVERED[given]()
    else:
        planned = given._planned if isinstance(given, Step) else patch.require(given)
        found = planned.engine.report()
        found = found and live.completed(found, planned.__self__, planned.options.optimizer)
    if found is None:
        raise RuntimeError(
            "There is no plan yet. Run one training step first, or pass example_inputs to optimize."
        )
    return found


def restore(model: Model) -> Model:
    """Undo `optimize`, and return the model. A model that is not optimized stays as it is."""
    check_model(_unwrapped(model))
    patch.uninstall(model)
    return model


def _unwrapped(model: nn.Module) -> nn.Module:
    return model.module if wrappers.spreads_over_ranks(model) else model  # type: ignore[return-value]
