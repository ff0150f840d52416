"""How pickles find autoremat's classes. Imports nothing of autoremat.

A pickle of an optimized model names only `unpickle`, which looks each class up in `_HOMES`. After
moving a class, give it its new home there. After renaming one, add it to `_RENAMED` as well.
"""

from __future__ import annotations

import copyreg
import functools
import importlib
import pickle
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, TypeVar

T = TypeVar("T")

VERSION = 1
"""Of pickles. Raise it when older releases could not use what a class now stores."""
_HOMES = {
    "api.comparison": ("compare", "Comparison", "Row"),
    "api.estimates": ("frontier", "max_batch_size", "plan"),
    "api.optimizing": ("optimize", "report", "restore"),
    "api.parking": ("park",),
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
    "reports.accounts": ("Accounts", "LayerReport", "Tensor"),
    "reports.report": ("PlanReport", "load_plan"),
    "runtime.marked": ("no_recompute", "recompute"),
    "values.budgets": ("Budget", "BudgetError", "BudgetWarning", "Limit"),
    "values.costed": ("CostedGraph", "Label", "Pick"),
    "values.errors": ("CaptureError", "Origin"),
    "values.hardware": ("Hardware",),
    "values.layout": ("PipelineLayout",),
    "values.offload": ("Offload",),
    "values.update": ("Update",),
}
_RENAMED = {"Ledger": "Accounts", "Choice": "Tensor", "Peak": "Tensor"}
"""The last two are gone. They were only in caches, which `Accounts` discards as it is unpickled."""
_GONE = (
    *("budgets", "comparison", "options", "patch", "policy", "step", "verification"),
    *("distributed.errors", "distributed.layout", "reports.ledger"),
    *("passes.costed", "passes.errors", "passes.hardware", "passes.update"),
)
"""Modules that older pickles name. No new module may take one of these names."""


def load(name: str) -> Any:
    """The class or function that has, or once had, this name."""
    name = _RENAMED.get(name, name)
    home = next((module for module, names in _HOMES.items() if name in names), None)
    if home is None:
        raise AttributeError(f"module 'autoremat' has no attribute {name!r}")
    return getattr(importlib.import_module(f"autoremat.{home}"), name)


def unpickle(version: int, name: str, *arguments: Any) -> Any:
    """An empty instance of the class `name`, or a `Function`. It must keep its name and place."""
    if version > VERSION:
        raise pickle.UnpicklingError("A newer autoremat made this pickle. Upgrade autoremat.")
    found = load(name)
    return object.__new__(found) if isinstance(found, type) else Function(found, *arguments)


def reduce(instance: object, state: object = None) -> tuple[Any, ...]:
    """For `__reduce__`. By default the `state` is all of the instance's attributes."""
    return unpickle, (VERSION, type(instance).__name__), state or vars(instance)


def pickled(kind: type[T]) -> type[T]:
    """Decorates a class whose instances, but not those of subclasses, pickle by `reduce`."""
    copyreg.pickle(kind, reduce)
    return kind


class Function(functools.partial[Any]):
    """One of the functions in `_HOMES`, and its first arguments."""

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (VERSION, self.func.__name__, *self.args)


def install_aliases() -> None:
    for old in _GONE:
        alias = module_from_spec(ModuleSpec(f"autoremat.{old}", None))
        vars(alias)["__getattr__"] = load
        sys.modules[alias.__name__] = alias
