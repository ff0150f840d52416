"""`within`: any block of code under one budget."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from autoremat.compat.patches import confined
from autoremat.engine.engine import Engine, is_under_a_budget
from autoremat.planning.options import DEFAULT_TIME_LIMIT, Options
from autoremat.reports import PlanReport
from autoremat.values.budgets import BudgetLike, parse
from autoremat.values.offload import OffloadLike, offload_of

F = TypeVar("F", bound=Callable[..., Any])

BLOCK = "_autoremat_block"
"""The attribute in which a decorated function has its block."""


def within(
    memory_budget: BudgetLike,
    *,
    exact: bool = False,
    time_limit: float = DEFAULT_TIME_LIMIT,
    offload: OffloadLike = False,
) -> Block:
    """A context manager or decorator that keeps all the code in it under `memory_budget`.

    The block may hold any number of models, forward and backward passes. Later runs of the same
    `with` statement use the plans of the earlier ones. The arguments
    are those of `optimize`. `autoremat.report` takes what `with ... as` gives.
    """
    options = Options(
        limit=parse(memory_budget), exact=exact, time_limit=time_limit, offload=offload_of(offload)
    )
    if options.limit.kind == "total":
        raise ValueError(
            "within does not know which weights a total should count. "
            'Give bytes for the block, or "auto".'
        )
    caller = sys._getframe(1)
    return _block_at((caller.f_code, caller.f_lasti), options)


@functools.lru_cache(maxsize=64)
def _block_at(place: Hashable, options: Options) -> Block:
    return Block(options)


class Block:
    """What `within` returns. It remembers one `with` statement, or one function, between steps."""

    def __init__(self, options: Options) -> None:
        self._options, self._open = options, threading.local()
        self._engine = Engine(nn.Module(), _no_forward, options)

    def __enter__(self) -> Block:
        if is_under_a_budget():
            raise RuntimeError(
                "This code is already under a budget, from another within or an optimized model. "
                "Use only the outer one."
            )
        with contextlib.ExitStack() as stack:
            # The block's patches hold for this thread, so a backward pass has to stay on it.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(self._engine.block())
            self._open.running = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        vars(self._open).pop("running").__exit__(*failure)

    def __call__(self, function: F) -> F:
        block = Block(self._options)

        @confined
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with block:
                return function(*args, **kwargs)

        vars(run)[BLOCK] = block
        return cast(F, run)

    def _report(self) -> PlanReport | None:
        found = self._engine.report()
        return found and dataclasses.replace(found, _model="block")


def _no_forward() -> None:
    """A block has no model."""
