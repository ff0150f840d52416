"""Where each name lives that programs import or that pickles hold. Imports nothing of autoremat.

A pickle names a class by the module that defined it when the pickle was made. To move such a class
or a public function, give it its new home in `_HOMES`, and list it under the module that it left.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

_HOMES = {
    "api.comparison": ("compare", "Comparison", "Row"),
    "api.estimates": ("frontier", "max_batch_size", "plan"),
    "api.optimizing": ("optimize", "report", "restore"),
    "api.verification": ("verify", "Verification"),
    "api.within": ("within",),
    "distributed.checkpoints.errors": ("CheckpointError",),
    "distributed.checkpoints.load": ("load_checkpoint",),
    "distributed.checkpoints.save": ("save_checkpoint",),
    "distributed.ranks.resharding": ("reshard",),
    "engine.patch": ("PartForward", "PlannedForward", "_Unbound"),
    "engine.step": ("compile_step", "Step", "_Loop", "_loss"),
    "planning.options": ("Options", "refuse_data_parallel"),
    "policies.policy": ("Policy",),
    "reports": ("PlanReport",),
    "reports.loading": ("load_plan",),
    "runtime.marked": ("no_recompute", "recompute"),
    "values.budgets": ("Budget", "BudgetError", "BudgetWarning", "Limit"),
    "values.costed": ("CostedGraph", "Label", "Pick"),
    "values.errors": ("CaptureError", "LeakError", "Origin"),
    "values.hardware": ("Hardware",),
    "values.layout": ("PipelineLayout",),
    "values.offload": ("Offload",),
    "values.update": ("Update",),
}

_GONE = {
    "budgets": ("Budget", "BudgetError", "Limit"),
    "comparison": ("compare", "Comparison", "Row"),
    "distributed.errors": ("CheckpointError",),
    "distributed.layout": ("PipelineLayout",),
    "distributed.load": ("load_checkpoint",),
    "distributed.resharding": ("reshard",),
    "distributed.save": ("save_checkpoint",),
    "marked": ("no_recompute", "recompute"),
    "options": ("Options", "refuse_data_parallel"),
    "passes.costed": ("CostedGraph", "Label", "Pick"),
    "passes.errors": ("CaptureError", "LeakError", "Origin"),
    "passes.hardware": ("Hardware",),
    "passes.update": ("Update",),
    "patch": ("PartForward", "PlannedForward", "_Unbound"),
    "policy": ("Policy",),
    "step": ("compile_step", "Step", "_Loop", "_loss"),
    "stored": ("load_plan",),
    "verification": ("verify", "Verification"),
}
"""Modules that no longer exist, and what they had. No new module may take one of their names."""

_LEFT = {
    "api": ("optimize", "report", "restore"),
    # Without `plan`, which is the name of a module there.
    "planning": ("frontier", "max_batch_size"),
}
"""The same for modules that still exist. Each sets `__getattr__ = forwarding(__name__)`."""


def load(name: str) -> Any:
    home = next(module for module, names in _HOMES.items() if name in names)
    return getattr(importlib.import_module(f"autoremat.{home}"), name)


def forwarding(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for `module` that finds what it once defined."""
    return functools.partial(_forward, module, (_GONE | _LEFT)[module.removeprefix("autoremat.")])


def install_aliases() -> None:
    for old in _GONE:
        alias = module_from_spec(ModuleSpec(f"autoremat.{old}", None))
        vars(alias)["__getattr__"] = forwarding(alias.__name__)
        sys.modules[alias.__name__] = alias
        if "." not in old:
            setattr(sys.modules["autoremat"], old, alias)


def _forward(module: str, names: tuple[str, ...], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return load(name)
