"""Decides how each call runs: as one graph if the model can be traced whole, and else in parts."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from autoremat.context import Context
from autoremat.cover import Cover
from autoremat.loose import LooseCalls
from autoremat.passes.errors import CaptureError, LeakError
from autoremat.passes.request import Request
from autoremat.region import Match, Region, device_of
from autoremat.rehearsal import Rehearsal
from autoremat.reports import PlanReport, printable
from autoremat.whole import WholeGraph


class Engine:
    def __init__(self, context: Context, forward: Callable[..., Any]) -> None:
        self._context = context
        self._region = Region(context.model, forward, context.options.outputs)
        self._whole = WholeGraph(context.options, context.budgeter, context.progress)
        self._cover = Cover(context)
        self._loose: LooseCalls | None = LooseCalls(context, self._cover)
        """None once the model's own forward has been called."""
        self.is_whole = True

    def report(self) -> PlanReport | None:
        if self._loose is not None:
            self._loose.settle()
        if self.is_whole and self._loose is None:
            report = self._whole.latest.report() if self._whole.latest else None
        else:
            report = self._cover.latest.report if self._cover.latest else None
        captures, solves = self._context.captures, self._context.budgeter.solves
        return report and dataclasses.replace(report, captures=captures, solves=solves)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan for an example call without running it."""
        match = self._match(args, kwargs)
        if match is None:
            budget = self._cover.plan(self._request(args, kwargs)).report.budget
        elif any(match.capture.differentiable_outputs):
            budget = self._whole.plan(match).budget
        else:
            raise ValueError(
                "No output of the model needs a gradient for example_inputs, so there is no "
                "backward pass to plan. Unfreeze some parameters."
            )
        self._context.budgeter.declare_largest(budget)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        match = self._match(args, kwargs)
        if match is None:
            return self._cover.run(self._request(args, kwargs))
        if any(match.capture.differentiable_outputs):
            return self._whole.run(match)
        with self._context.suspended():
            return self._region.forward(*args, **kwargs)

    def run_part(self, request: Request) -> Any:
        """A call of one of the model's modules."""
        parts = self._cover.parts
        if parts.current is not None:
            return parts.call(request.model, request.forward, request.args, request.kwargs)
        if self._loose is not None and not parts.is_busy:
            return self._loose.call(request)
        if not parts.is_busy and next(request.model.children(), None) is not None:
            warnings.warn(
                printable(f"{request.name!r} was called outside the optimized model's forward, ")
                + "so that call is not part of the plan or the budget.",
                stacklevel=1,
            )
        return request.run()

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Match | None:
        self._loose = None
        if not self.is_whole:
            return None
        try:
            return self._context.match(self._region, args, kwargs)
        except CaptureError as error:
            failure = error
        # Raises whatever is wrong with the call itself, in which case nothing has been learnt.
        with self._context.suspended():
            Rehearsal(self._request(args, kwargs), device_of(self._context.model, args, kwargs))
        if isinstance(failure, LeakError):
            with contextlib.suppress(CaptureError):
                return self._context.match(self._region, args, kwargs)
        if self._context.options.plan is not None:
            raise failure
        self.is_whole = False
        self._cover.parts.note_failure(failure)
        warnings.warn(
            printable(f"{failure} That part runs as Python, and the rest is planned around it."),
            stacklevel=1,
        )
        return None

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        context = self._context
        return Request(context.model, self._region.forward, args, kwargs, context.options.outputs)
