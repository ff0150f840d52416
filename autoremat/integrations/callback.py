"""What the frameworks' callbacks have in common."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn

from autoremat.api.optimizing import optimize
from autoremat.integrations import watching
from autoremat.integrations.steps import OWN_BUDGET, Steps, is_optimized
from autoremat.planning.options import limit_of
from autoremat.values.budgets import BudgetLike

F = TypeVar("F", bound=Callable[..., None])

_NEED_THE_MODEL = ("example_inputs", "policy")


def _with_the_options_of_optimize(initialize: F) -> F:
    """Lightning's YAML reader, like `help`, goes by the signature."""
    own, theirs = (inspect.signature(each, eval_str=True) for each in (initialize, optimize))
    parameters = [*own.parameters.values()][:-1] + [*theirs.parameters.values()][2:]
    vars(initialize)["__signature__"] = own.replace(parameters=parameters)
    return initialize


class Callback:
    """Holds the options, and during a run its `Steps` and the trainer's wrapped methods."""

    @_with_the_options_of_optimize
    def __init__(self, budget: BudgetLike | None = "auto", **options: Any) -> None:
        _check(budget, options)
        self.budget, self.options = budget, options
        self.gives_way = False
        """Whether it is the launcher's, and so does nothing where a script has its own budget."""
        self._steps: Steps | None = None
        self._wrapped = contextlib.ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """Lightning sends its callbacks to the processes that it spawns."""
        return {**vars(self), "_steps": None, "_wrapped": contextlib.ExitStack()}

    def _start(
        self,
        callbacks: Iterable[object],
        root: nn.Module,
        optimizers: Sequence[Any],
        others: Iterable[nn.Module] = (),
    ) -> Steps | None:
        self._stop()  # A run that failed may have had no end.
        has_own = any(isinstance(c, Callback) and not c.gives_way for c in callbacks)
        if self.gives_way and (has_own or is_optimized(root)):
            warnings.warn(OWN_BUDGET, stacklevel=1)
            return None
        if is_optimized(root):
            raise ValueError(
                "This model is already optimized, and a step can have only one budget. Leave out "
                "the callback or the call of autoremat.optimize."
            )
        self._steps = Steps(self.budget, self.options, root, optimizers, others)
        return self._steps

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._wrapped.enter_context(watching.wrapped(owner, name, wrapper))

    def _stop(self) -> Steps | None:
        self._wrapped.close()
        steps, self._steps = self._steps, None
        return steps


def _check(budget: BudgetLike | None, options: Mapping[str, Any]) -> None:
    """Refuse now what `optimize` would refuse at the first step."""
    known = [*inspect.signature(optimize).parameters][2:]
    for name in options.keys() - known:
        raise TypeError(f"There is no option {name!r}. The options are {', '.join(known)}.")
    limit_of(budget, options.get("policy"))
    optimize(nn.Module(), "min", **{k: v for k, v in options.items() if k not in _NEED_THE_MODEL})
