"""The steps of a script's own loop, of which nothing is known but the calls that it makes."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autoremat.engine.patch import PlannedForward
from autoremat.integrations.steps import Steps, weights_of
from autoremat.values.budgets import BudgetLike

_ATTRIBUTE = "_step_plans"


class _Kept:
    """On the module, so that it does not keep the module alive. A copy or a pickle has None."""

    def __init__(self, planned: PlannedForward) -> None:
        self.planned = planned

    def __reduce__(self) -> tuple[Any, ...]:
        return {}.get, (None,)


class PlainSteps(Steps):
    """Finds the optimizers itself, and keeps no model alive."""

    def __init__(self, budget: BudgetLike | None, options: Mapping[str, Any]) -> None:
        super().__init__(budget, options)
        self._found: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[Any]]]
        self._found = weakref.WeakKeyDictionary()

    def _begin(self, module: nn.Module) -> PlannedForward:
        if self.count.bit_count() == 1:
            self.report()  # The model may be gone by the time that the script ends.
        return super()._begin(module)

    def _trained(self, module: nn.Module) -> Iterable[torch.Tensor]:
        return (w for optimizer in self._optimizers_of(module) for w in weights_of(optimizer))

    def _optimizers_of(self, module: nn.Module) -> Sequence[Any]:
        if module not in self._found:
            own = set(module.parameters())
            alive = (o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer))
            inner = (o for o in alive if "param_groups" in vars(o))
            self._found[module] = [weakref.ref(o) for o in inner if own.intersection(weights_of(o))]
        return [found for reference in self._found[module] if (found := reference()) is not None]

    def _kept(self, module: nn.Module) -> PlannedForward | None:
        planned = getattr(vars(module).get(_ATTRIBUTE), "planned", None)
        is_own = planned is not None and module in (planned.__self__, *planned.__self__.children())
        return planned if is_own else None  # A shallow copy has the original's.

    def _keep(self, module: nn.Module, planned: PlannedForward) -> None:
        vars(module)[_ATTRIBUTE] = _Kept(planned)
