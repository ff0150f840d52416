"""Train PyTorch models within a memory budget, recomputing as little as possible."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from autoremat import _released

if TYPE_CHECKING:
    from autoremat import integrations as integrations
    from autoremat.api.comparison import compare
    from autoremat.api.estimates import frontier, max_batch_size, plan
    from autoremat.api.optimizing import optimize, report, restore
    from autoremat.api.parking import park
    from autoremat.api.verification import verify
    from autoremat.api.within import within
    from autoremat.distributed.ranks.resharding import reshard
    from autoremat.engine.step import compile_step
    from autoremat.policies.policy import Policy
    from autoremat.reports import PlanReport, load_plan
    from autoremat.runtime.marked import no_recompute, recompute
    from autoremat.values.budgets import Budget, BudgetError, BudgetWarning
    from autoremat.values.errors import CaptureError
    from autoremat.values.hardware import Hardware
    from autoremat.values.offload import Offload

__version__ = "0.1.0"
__all__ = [
    "Budget",
    "BudgetError",
    "BudgetWarning",
    "CaptureError",
    "Hardware",
    "Offload",
    "PlanReport",
    "Policy",
    "compare",
    "compile_step",
    "frontier",
    "load_plan",
    "max_batch_size",
    "no_recompute",
    "optimize",
    "park",
    "plan",
    "recompute",
    "report",
    "reshard",
    "restore",
    "verify",
    "within",
]

_released.install_aliases()


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that importing `autoremat.planner` does not import torch.
    if name == "integrations":
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'autoremat' has no attribute {name!r}")
    return _released.load(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "integrations"]
