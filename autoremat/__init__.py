"""Train PyTorch models within a memory budget, recomputing as little as possible."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoremat.api import optimize, report, restore
    from autoremat.budgets import Budget, BudgetError
    from autoremat.comparison import compare
    from autoremat.distributed.resharding import reshard
    from autoremat.marked import no_recompute, recompute
    from autoremat.passes.errors import CaptureError
    from autoremat.passes.hardware import Hardware
    from autoremat.planning import frontier, max_batch_size, plan
    from autoremat.policy import Policy
    from autoremat.reports import PlanReport
    from autoremat.step import compile_step
    from autoremat.stored import load_plan
    from autoremat.verification import verify

__version__ = "0.1.0"
__all__ = [
    "Budget",
    "BudgetError",
    "CaptureError",
    "Hardware",
    "PlanReport",
    "Policy",
    "compare",
    "compile_step",
    "frontier",
    "load_plan",
    "max_batch_size",
    "no_recompute",
    "optimize",
    "plan",
    "recompute",
    "report",
    "reshard",
    "restore",
    "verify",
]

# Loaded on first use, so that importing `autoremat.planner` does not import torch.
_HOMES = {
    "Budget": "budgets",
    "BudgetError": "budgets",
    "CaptureError": "passes.errors",
    "Hardware": "passes.hardware",
    "PlanReport": "reports",
    "Policy": "policy",
    "compare": "comparison",
    "compile_step": "step",
    "frontier": "planning",
    "load_plan": "stored",
    "max_batch_size": "planning",
    "no_recompute": "marked",
    "optimize": "api",
    "plan": "planning",
    "recompute": "marked",
    "report": "api",
    "reshard": "distributed.resharding",
    "restore": "api",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autoremat' has no attribute {name!r}")
    return getattr(importlib.import_module(f"autoremat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
