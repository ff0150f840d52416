"""Decides how each call runs: as one graph if the model can be traced whole, and else in parts."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from autoremat.devices.placement import device_of
from autoremat.distributed.pipelines import schedules
from autoremat.engine.context import Context
from autoremat.engine.driver import Driver, among_replicas, untraceable
from autoremat.engine.fallback.cover import Cover
from autoremat.engine.fallback.loose import LooseCalls
from autoremat.engine.rehearsal.rehearsal import Rehearsal
from autoremat.engine.whole import WholeGraph
from autoremat.passes.capture.captures import Match, Region
from autoremat.passes.capture.request import Request
from autoremat.reports import PlanReport
from autoremat.values.errors import CaptureError, LeakError
from autoremat.values.text import printable


class Engine:
    def __init__(self, context: Context, forward: Callable[..., Any]) -> None:
        self._context = context
        self._region = Region(context.model, forward, context.options.outputs)
        self._whole = WholeGraph(context.options, context.budgeter, context.progress)
        self._cover = Cover(context)
        self._loose: LooseCalls | None = LooseCalls(context, self._cover)
        """None once the model's own forward has been called."""
        self.is_whole = True
        self._driver = Driver(context, forward)
        self._stages: dict[nn.Module, Engine] = {}
        """For a model that only holds a rank's chunks of a pipeline. The latest comes last."""

    @property
    def is_sharded(self) -> bool:
        """Whether a step involves other ranks, so that it cannot be rehearsed on this one."""
        return self._driver.is_needed()

    def report(self) -> PlanReport | None:
        if self._stages:
            return next(reversed(self._stages.values())).report()
        if self._loose is not None:
            self._loose.settle()
        if self._driver.has_planned:
            report = self._driver.report()
        elif self.is_whole and self._loose is None:
            report = self._whole.latest.report() if self._whole.latest else None
        else:
            report = self._cover.latest.report if self._cover.latest else None
        captures, solves = self._context.captures, self._context.budgeter.solves
        return report and dataclasses.replace(report, captures=captures, solves=solves)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan for an example call without running it."""
        budget = None
        match = None if self._driver.is_needed() else self._match(args, kwargs)
        if self._driver.is_needed() or (match is not None and self._driver.claims(match)):
            budget = self._driver.prepare(args, kwargs)
        elif match is None:
            budget = self._cover.plan(self._request(args, kwargs)).report.budget
        elif any(match.capture.differentiable_outputs):
            budget = self._whole.plan(match).budget
        if budget is None:
            raise ValueError(
                "No output of the model needs a gradient for example_inputs, so there is no "
                "backward pass to plan. Unfreeze some parameters."
            )
        self._context.budgeter.declare_largest(budget)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._driver.is_needed():
            return self._driver.run(args, kwargs)
        plan = functools.partial(self._planned, args, kwargs)
        return among_replicas(self._context.model, plan)()

    def _planned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """Do all that can fail for want of a plan, and return the rest."""
        match = self._match(args, kwargs)
        if match is None:
            request = self._request(args, kwargs)
            return functools.partial(self._cover.run, request, self._cover.plan(request))
        if self._driver.claims(match):
            return functools.partial(self._driver.run, args, kwargs)
        if any(match.capture.differentiable_outputs):
            self._whole.plan(match)
            return functools.partial(self._whole.run, match)
        return functools.partial(self._plainly, args, kwargs)

    def _plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._context.suspended():
            return self._region.forward(*args, **kwargs)

    def run_part(self, request: Request) -> Any:
        """A call of one of the model's modules."""
        parts = self._cover.parts
        if parts.current is not None:
            return parts.call(request.model, request.forward, request.args, request.kwargs)
        if self._loose is not None and not parts.is_busy:
            if self._driver.is_needed():
                return self._stage(request).run(request.args, request.kwargs)
            return self._loose.call(request)
        if not parts.is_busy and next(request.model.children(), None) is not None:
            warnings.warn(
                printable(f"{request.name!r} was called outside the optimized model's forward, ")
                + "so that call is not part of the plan or the budget.",
                stacklevel=1,
            )
        return request.run()

    def _stage(self, request: Request) -> Engine:
        if schedules.current() is None:
            raise NotImplementedError(
                printable(f"{request.name!r} was called outside the forward of a sharded model. ")
                + "Call the model itself, or optimize a module whose forward makes that call."
            )
        context = self._context
        engine = self._stages.pop(request.model, None) or Engine(
            Context(request.model, context.options, context.suspended, context.redirected),
            request.forward,
        )
        self._stages[request.model] = engine
        return engine

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Match | None:
        self._loose = None
        if not self.is_whole:
            return None
        try:
            return self._context.match(self._region, args, kwargs)
        except CaptureError as error:
            failure = error
        # Raises whatever is wrong with the call itself, in which case nothing has been learnt.
        try:
            with self._context.suspended():
                Rehearsal(self._request(args, kwargs), device_of(self._context.model, args, kwargs))
        except NotImplementedError as error:
            if "runs a collective" not in str(error):
                raise
            raise untraceable(failure) from None
        if isinstance(failure, LeakError):
            with contextlib.suppress(CaptureError):
                return self._context.match(self._region, args, kwargs)
        if self._context.options.plan is not None:
            raise ValueError(
                printable(f"A stored plan needs a model that can be traced whole, but {failure} ")
                + "Or leave out plan=, and the model is planned in parts."
            ) from failure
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
