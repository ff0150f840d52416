"""Finds each step's capture and plan, and runs them. It alone remembers a model between steps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from autoremat import devices
from autoremat.devices.placement import device_of
from autoremat.distributed.pipelines import schedules
from autoremat.distributed.ranks.rank import Rank, untraceable
from autoremat.engine.fallback.context import Context, Scope
from autoremat.engine.fallback.cover import Cover
from autoremat.engine.fallback.loose import LooseCalls
from autoremat.engine.rehearsal.rehearsal import Rehearsal
from autoremat.ir.seeds import Seeds
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture.capture import Capture
from autoremat.passes.capture.captures import Match, Region
from autoremat.passes.capture.request import Request
from autoremat.passes.emit.rewrite import Program
from autoremat.planning.job import Allowance, History, Job
from autoremat.planning.options import Options
from autoremat.planning.plan import Plan, make_plan
from autoremat.planning.programs import PerCapture
from autoremat.planning.tracing import matched
from autoremat.reports import PlanReport
from autoremat.runtime.program import run_program
from autoremat.values.errors import CaptureError, LeakError
from autoremat.values.text import printable

_COMPILED_AT = 3
"""Where sizes vary, those that have come up so many times are worth compiling."""


class Engine:
    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        options: Options,
        suspended: Scope,
        redirected: Scope,
    ) -> None:
        self._model, self._forward, self._options = model, forward, options
        self._history, self._rank = History(), Rank(model, forward)
        self._context = Context(model, options, self._history, suspended, redirected)
        self._regions: dict[object, Region] = {}
        self._plans = PerCapture(1 << 14)
        self._seeds: weakref.WeakKeyDictionary[Capture, Seeds] = weakref.WeakKeyDictionary()
        """Where a backward pass has started from other seeds than the likely ones."""
        self._latest: Plan | None = None
        self._cover = Cover(self._context)
        self._loose: LooseCalls | None = LooseCalls(self._context, self._cover)
        """None once the model's own forward has been called."""
        self.is_whole = True
        self._stages: dict[nn.Module, Engine] = {}
        """For a model that only holds a rank's chunks of a pipeline. The latest comes last."""

    @property
    def is_sharded(self) -> bool:
        """Whether a step involves other ranks."""
        return self._rank.refresh()

    def report(self) -> PlanReport | None:
        if self._stages:
            return next(reversed(self._stages.values())).report()
        if self._loose is not None:
            self._loose.settle()
        if self.is_whole and self._loose is None:
            report = self._rank.reported(self._latest) if self._latest else None
        else:
            report = self._cover.latest.report if self._cover.latest else None
        captures, solves = self._history.captures, self._history.solves
        return report and dataclasses.replace(report, captures=captures, solves=solves)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan for an example call without running it."""
        self._rank.refresh()
        args, kwargs = self._rank.example((args, kwargs))
        self._latest = None
        self._rank.together(functools.partial(self._ready, args, kwargs, True))
        report = self.report()
        if report is None:
            raise ValueError(
                "No output of the model needs a gradient for example_inputs, so there is no "
                "backward pass to plan. Unfreeze some parameters."
            )
        self._history.declared = report.budget

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._rank.refresh()
        return self._rank.together(functools.partial(self._ready, args, kwargs, False))()

    def _ready(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_example: bool,
        room: Allowance | None,
    ) -> Callable[[], Any]:
        """Do all that can fail for want of a plan, and return the rest."""
        match = self._match(args, kwargs, is_example)
        if match is None:
            request = self._request(args, kwargs)
            return functools.partial(self._cover.run, request, self._cover.plan(request))
        capture, sizes, options = match.capture, match.binding.sizes, self._options
        seeds = self._seeds.get(capture, capture.seeds)
        uses = next(self._plans.get(capture, sizes, lambda: itertools.count(1)))
        compiles = options.compile and (not capture.is_symbolic or uses >= _COMPILED_AT)
        device = devices.of(capture.device)
        job = Job(
            self._model,
            options,
            device,
            self._history,
            compiles=compiles,
            is_run=True,
            allowance=room,
        )
        plan = self._rank.plan(match, seeds, job, functools.partial(self._plan, match, seeds))
        if plan is None:
            return functools.partial(self._plainly, args, kwargs)
        self._latest, replan = plan, functools.partial(self._replan, match.capture, sizes, plan)
        accumulated = self._rank.accumulated()
        return functools.partial(
            run_program, capture, match.binding, plan.program(), replan, accumulated=accumulated
        )

    def _plan(self, match: Match, seeds: Seeds, job: Job, key: Hashable) -> Plan:
        capture, sizes = match.capture, match.binding.sizes
        key = seeds, sizes, job.compiles, job.allowance, key
        return self._plans.get(capture, key, lambda: make_plan(capture, seeds, sizes, job))

    def _replan(
        self, capture: Capture, sizes: Sizes, plan: Plan, seeds: Seeds, kept: frozenset[str]
    ) -> Program:
        """The program for a backward pass, within the same budget if `plan` did not expect it."""
        program = plan.program()
        is_expected = (seeds, kept) == (program.seeds, program.kept)
        votes = plan.job.setting.votes(None if is_expected else (seeds, (*sorted(kept),)))
        if votes is None:
            return program
        job = dataclasses.replace(
            plan.job,
            compiles=False,
            variant=plan.variant,
            given=None,
            start=None,
            kept=kept,
            earlier_budget=plan.solution.budget,
        )
        resumed = self._plans.get(
            capture, (plan, votes), lambda: make_plan(capture, seeds, sizes, job)
        )
        if seeds != program.seeds and kept == program.kept:
            self._seeds[capture], self._latest = seeds, resumed
        return resumed.program()

    def _plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._context.suspended():
            return self._forward(*args, **kwargs)

    def run_part(self, request: Request) -> Any:
        """A call of one of the model's modules."""
        parts = self._cover.parts
        if parts.current is not None:
            return parts.call(request.model, request.forward, request.args, request.kwargs)
        if self._loose is not None and not parts.is_busy:
            if self._rank.refresh():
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
        scopes = self._context.suspended, self._context.redirected
        engine = self._stages.pop(request.model, None) or Engine(
            request.model, request.forward, self._options, *scopes
        )
        self._stages[request.model] = engine
        return engine

    def _captured(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_example: bool) -> Match:
        options = self._options
        with self._rank.traceable(is_example) as forward:
            if forward is not self._forward and options.update and options.update.early:
                raise NotImplementedError("update_in_backward does not work with fully_shard.")
            if forward not in self._regions:
                self._regions[forward] = Region(self._model, forward, options.outputs)
            if self._rank.has_fixed_shapes:
                self._regions[forward].fixed_shapes = "it is one rank's part of a larger graph"
            return matched(self._regions[forward], args, kwargs, options, self._history)

    def _match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_example: bool
    ) -> Match | None:
        self._loose = None
        if not self.is_whole and not self._rank.is_part:
            return None
        try:
            return self._captured(args, kwargs, is_example)
        except CaptureError as error:
            if self._rank.is_part:
                raise
            failure = error
        # Raises whatever is wrong with the call itself, in which case nothing has been learnt.
        try:
            with self._context.suspended():
                Rehearsal(self._request(args, kwargs), device_of(self._model, args, kwargs))
        except NotImplementedError as error:
            if "runs a collective" not in str(error):
                raise
            raise untraceable(failure) from None
        if isinstance(failure, LeakError):
            with contextlib.suppress(CaptureError):
                return self._captured(args, kwargs, is_example)
        if self._options.plan is not None:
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
        return Request(self._model, self._forward, args, kwargs, self._options.outputs)
