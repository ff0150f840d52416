"""`within`: any block of code under one budget."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

from torch import nn

from autoremat.compat.patches import confined
from autoremat.devices.placement import in_use
from autoremat.engine import taping
from autoremat.engine.taping import Taping
from autoremat.planning.job import History, Job
from autoremat.planning.options import DEFAULT_TIME_LIMIT, Options
from autoremat.reports import PlanReport
from autoremat.runtime.tape.tape import is_taping
from autoremat.values.budgets import BudgetLike, parse
from autoremat.values.offload import OffloadLike, offload_of

F = TypeVar("F", bound=Callable[..., Any])

BLOCK = "_autoremat_block"
"""The attribute in which a decorated function has its block."""
_MOST_PLACES = 64
_blocks: collections.OrderedDict[Hashable, Block] = collections.OrderedDict()
_REASON = "it is a block under autoremat.within, where Python runs as written"


def within(
    memory_budget: BudgetLike,
    *,
    exact: bool = False,
    time_limit: float = DEFAULT_TIME_LIMIT,
    offload: OffloadLike = False,
) -> Block:
    """A context manager or decorator that keeps all the code in it under `memory_budget`.

    The block may hold any number of models, forward and backward passes. Its first run follows an
    online rule, and later runs of the same `with` statement follow a plan of that run. The
    arguments are those of `optimize`. `autoremat.report` takes what `with ... as` gives.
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
    place = caller.f_code, caller.f_lasti, options
    block = _blocks.setdefault(place, Block(options))
    _blocks.move_to_end(place)
    if len(_blocks) > _MOST_PLACES:
        _blocks.popitem(last=False)
    return block


class Block:
    def __init__(self, options: Options) -> None:
        self._options, self._history, self._taping = options, History(), Taping()
        self._measured: int | None = None
        self._open = threading.local()

    def __enter__(self) -> Block:
        running = self._running()
        running.__enter__()
        self._open.running = running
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
        found = self._taping.report()
        changes: dict[str, Any] = {"captures": 0, "solves": self._history.solves}
        changes |= {"opaque": (("", _REASON),), "measured_peak": self._measured, "_model": "block"}
        return found and dataclasses.replace(found, **changes)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if is_taping():
            raise RuntimeError(
                "This code is already under a budget, from another within or an optimized model. "
                "Use only the outer one."
            )
        devices = in_use()
        job = Job(nn.Module(), self._options, devices[0], self._history)
        tape = self._taping.begin(job, devices, 0, may_record=True)
        measured_peak = devices[0].watch()
        try:
            with tape.watching():
                yield
        except BaseException:
            tape.close()
            raise
        self._taping.end(tape, job)
        measured = measured_peak()
        self._measured = max(filter(None, (measured, self._measured)), default=None)
        peak, budget = measured or tape.store.peak, tape.store.allowed
        if budget and peak > budget:
            taping.warn_of_excess(peak, budget, taping.NOTHING_TO_DROP)
