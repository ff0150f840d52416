"""Finds each step's capture and plan, and runs them. It alone remembers a model between steps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from autoremat import compat, devices
from autoremat.compat import dtensors, live
from autoremat.devices.placement import places_of
from autoremat.distributed.ranks.rank import Rank
from autoremat.engine import taping
from autoremat.engine.calls import Calls, room_for_constants
from autoremat.engine.rehearsal.rehearsal import Rehearsal
from autoremat.engine.taping import Taping
from autoremat.ir.seeds import Seeds
from autoremat.ir.spec import leaves
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture import template
from autoremat.passes.capture.capture import Capture
from autoremat.passes.capture.captures import Captures, Match
from autoremat.passes.capture.python.state import Snapshot
from autoremat.passes.capture.request import Request
from autoremat.passes.emit.rewrite import Program
from autoremat.planning.allowance import without_graph
from autoremat.planning.heads import without_wide_outputs
from autoremat.planning.job import Allowance, History, Job, Loss
from autoremat.planning.offload import pool_of
from autoremat.planning.options import Options
from autoremat.planning.plan import Plan, make_plan
from autoremat.planning.programs import PerCapture
from autoremat.planning.tracing import matched
from autoremat.reports import PlanReport
from autoremat.runtime import outside
from autoremat.runtime.program import run_program
from autoremat.runtime.recipes.heads import lazy_heads, with_recipes
from autoremat.runtime.second_order import Encore, OnTape, too_late
from autoremat.runtime.tape.notes import gone
from autoremat.runtime.tape.tape import is_taping
from autoremat.values.budgets import BudgetError, BudgetWarning
from autoremat.values.errors import CaptureError, LeakError, Origin
from autoremat.values.text import printable
from autoremat.values.update import Update

Scope = Callable[[], contextlib.AbstractContextManager[None]]

_COMPILED_AT = 3
"""Where sizes vary, those that have come up so many times are worth compiling."""
_SEVERAL_CALLS = "the step calls it more than once, or calls its modules"
_OUTSIDE = (
    "code that the plan does not see, such as a loss outside the model, took the rest. Put the "
    "whole step in autoremat.within or compile_step."
)


class Engine:
    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], options: Options, suspended: Scope
    ) -> None:
        """Within `suspended` the model runs as plain PyTorch."""
        self._model, self._forward, self._options = model, forward, options
        self._history, self._rank, self._suspended = History(), Rank(model, forward), suspended
        self._captures: dict[object, Captures] = {}
        self._plans = PerCapture(1 << 14)
        self._seeds: weakref.WeakKeyDictionary[Capture, Seeds] = weakref.WeakKeyDictionary()
        """Where a backward pass has started from other seeds than the likely ones."""
        self._latest: Plan | None = None
        """None while steps are on the tape."""
        self._taping, self._thread = Taping(), threading.local()
        self.reason: CaptureError | None = None
        """Why the model cannot be captured, if it cannot."""
        self._is_shared = False
        """Whether the last step had several calls, so that the next one starts on the tape."""
        self._has_leaked = self.is_busy = False
        self._measured: int | None = None
        self._loss: Loss | None = None
        """None until a step has been followed. Later ones are, if its loss was a large one."""
        self.others = 0
        """Bytes that code outside the model holds throughout the step."""
        self._stages: dict[nn.Module, Engine] = {}
        """For a model that only holds a rank's chunks of a pipeline. The latest comes last."""

    @property
    def is_sharded(self) -> bool:
        """Whether a step involves other ranks."""
        return self._rank.refresh()

    @property
    def is_mid_step(self) -> bool:
        calls = getattr(self._thread, "calls", gone)()
        return calls is not None and calls.is_open

    def report(self) -> PlanReport | None:
        if self._stages:
            return next(reversed(self._stages.values())).report()
        taped = self._taped_report() if self._latest is None or self.reason else None
        report = taped or (self._rank.reported(self._latest) if self._latest else None)
        history = self._history
        return report and dataclasses.replace(
            report, captures=history.captures, solves=history.solves, measured_peak=self._measured
        )

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan for an example call. A model that cannot be captured runs a step that is undone."""
        is_sharded = self._rank.refresh()
        example = self._request(*self._rank.example((args, kwargs)))
        self._rank.together(functools.partial(self._ready, example, None))
        if self.reason or (self._has_leaked and self._latest is None):
            request = self._request(args, kwargs)
            if is_sharded and self._options.update is None:
                request.forward = self._model  # FSDP's hooks are around the forward.
            with self._suspended():
                rehearsal = Rehearsal(request, self._places(request)[0], is_sharded)
            with rehearsal.undone(), warnings.catch_warnings():
                warnings.simplefilter("ignore", BudgetWarning)
                rehearsal.step(
                    request.run if is_sharded else lambda: self.run(request.args, request.kwargs)
                )
            self._taping.check(_size(request))
        report = self.report()
        if report is None:
            raise ValueError(
                "No output of the model needs a gradient for example_inputs, so there is no "
                "backward pass to plan. Unfreeze some parameters."
            )
        self._history.declared = report.budget

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outside.let_go((args, kwargs))
        request = self._request(args, kwargs)
        if is_taping():
            return _selected(request)
        self._rank.refresh()
        was_busy, self.is_busy = self.is_busy, True
        try:
            calls = self._calls(request)
            ready = functools.partial(self._ready, request, calls)
            return self._followed(self._rank.together(ready)(), calls)
        finally:
            self.is_busy = was_busy

    def run_part(self, request: Request) -> Any:
        """A call of one of the model's modules, from outside the model."""
        outside.let_go((request.args, request.kwargs))
        self._rank.refresh()
        if self._rank.is_stage:
            engine = self._stages.pop(request.model, None)
            engine = engine or Engine(
                request.model, request.forward, self._options, self._suspended
            )
            self._stages[request.model] = engine
        # Under the user's own checkpoint, its recomputation has to save what its first run did.
        elif is_taping() or live.backward_number() >= 0 or compat.saved_tensor_packer():
            return request.run()
        self.is_busy = True
        try:
            if self._rank.is_stage:
                return self._stages[request.model].run(request.args, request.kwargs)
            calls = self._calls(request)
            return self._followed(self._on_tape(request, calls), calls)
        finally:
            self.is_busy = False

    def run_guest(self, request: Request) -> Any:
        """Any other code that belongs to the step, such as a teacher's forward."""
        outside.let_go((request.args, request.kwargs))
        self._rank.refresh()
        calls = self._calls(request)
        calls.admit_guest()
        returned = self._followed(self._on_tape(request, calls), calls)
        assert calls.tape is not None
        calls.tape.expect(0, room_for_constants(returned))
        return returned

    def expect(self, update: Update) -> None:
        """The optimizer now updates other parameters."""
        self._options = dataclasses.replace(self._options, update=update)

    def _followed(self, returned: Any, calls: Calls) -> Any:
        is_own = not (self._rank.is_part or self._rank.has_fixed_shapes or compat.in_cuda_graph())
        if self._loss != Loss() and self._is_in_bytes and is_own:
            calls.follow(returned)
        return returned

    def _calls(self, request: Request) -> Calls:
        """The step that a call belongs to. A pipeline's micro-batches share a budget otherwise."""
        is_apart = self._rank.has_fixed_shapes or live.backward_number() >= 0
        calls = None if is_apart else getattr(self._thread, "calls", gone)()
        if calls is None or not calls.is_open:
            place = self._latest.job.device.place if self._latest else self._places(request)[0]
            calls = Calls(devices.of(place), (lambda _: None) if is_apart else self._end)
            calls.size = _size(request)
            if not is_apart:
                self._thread.calls = weakref.ref(calls)
        return calls

    def _ready(
        self, request: Request, calls: Calls | None, room: Allowance | None
    ) -> Callable[[], Any]:
        """Do all that can fail for want of a plan, and return the rest. Examples have no step."""
        is_taken = calls is not None and (self._is_shared or calls.count(only_large=True) > 0)
        match, failure = None, None
        if not is_taken and (self.reason is None or self._rank.has_fixed_shapes):
            try:
                match = self._captured(request.args, request.kwargs, calls is None)
            except CaptureError as error:
                failure = self._refused(error)
        if match is None:
            if calls is None:
                self._note(failure)
                return gone
            if not is_taken and calls.tape is None and room is None:
                self._taping.check(calls.size)
            return functools.partial(self._on_tape, request, calls, failure)
        capture, sizes, options = match.capture, match.binding.sizes, self._options
        seeds = self._seeds.get(capture, capture.seeds)
        uses = next(self._plans.get(capture, sizes, lambda: itertools.count(1)))
        job = dataclasses.replace(
            self._job(devices.of(capture.device)),
            compiles=options.compile and (not capture.is_symbolic or uses >= _COMPILED_AT),
            allowance=room,
            besides=self._besides(calls),
            loss=self._loss or Loss(),
        )
        plan = self._rank.plan(match, seeds, job, functools.partial(self._plan, match, seeds))
        if plan is None:
            return functools.partial(self._plainly, request)
        self._latest, program, accumulated = plan, plan.program(), self._rank.accumulated()
        if calls is None:
            return gone
        replan = functools.partial(self._replan, capture, sizes, plan, calls)
        started = functools.partial(calls.add_program, plan=plan)
        begin = functools.partial(self._begin_again, request, calls)
        encore = Encore(request, match.binding.tensors, program, begin)
        run = functools.partial(
            run_program,
            capture,
            match.binding,
            program,
            replan,
            started,
            encore,
            accumulated,
            pool_of(job),
        )
        return functools.partial(with_recipes, run) if capture.defers else run

    def _plan(self, match: Match, seeds: Seeds, job: Job, key: Hashable) -> Plan:
        capture, sizes = match.capture, match.binding.sizes
        key = (
            seeds,
            sizes,
            job.compiles,
            job.allowance,
            job.besides,
            job.loss,
            job.options.update,
            key,
        )
        return self._plans.get(capture, key, lambda: _shared_plan(capture, seeds, sizes, job))

    def _replan(
        self,
        capture: Capture,
        sizes: Sizes,
        plan: Plan,
        calls: Calls,
        seeds: Seeds,
        kept: frozenset[str],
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
            kept=kept - program.turned,
            parked=program.parked,
            earlier_budget=plan.solution.budget,
            besides=self._besides(calls) + self._earlier_gradients(calls),
        )
        resume = functools.partial(_shared_plan, capture, seeds, sizes, job)
        calls.plan = resumed = self._plans.get(capture, (plan, votes, job.besides), resume)
        if seeds != program.seeds and kept == program.kept:
            self._seeds[capture], self._latest = seeds, resumed
        return resumed.program()

    def _earlier_gradients(self, calls: Calls) -> int:
        """A step's second backward pass runs beside the gradients of its first."""
        weights = self._model.parameters() if calls.has_had_a_backward and self._is_in_bytes else ()
        gradients = (dtensors.local(w.grad) for w in weights if w.grad is not None)
        return sum(calls.device.footprint(p.nbytes) for g in gradients for p in live.parts(g))

    def _begin_again(self, request: Request, calls: Calls) -> tuple[Snapshot, OnTape]:
        """A backward pass is about to make a graph of its own."""
        if self._rank.has_fixed_shapes:
            raise NotImplementedError(
                "A tensor-parallel model or a pipeline cannot be differentiated twice."
            )
        self._note(CaptureError("is differentiated twice", origin=Origin()))
        if self._rank.is_part:
            raise too_late("it is sharded")

        def on_tape(forward: Callable[[], Any]) -> Any:
            with self._suspended():
                return self._on_tape(Request(self._model, forward, (), {}), calls)

        return self._captures[self._forward].state(request), on_tape

    def _besides(self, calls: Calls | None) -> int:
        """What the step's other calls hold, rounded up so that it seldom makes for a new plan."""
        held = calls.tape_bytes if calls is not None and self._is_in_bytes else 0
        others = self.others + self._rank.reducing * self._is_in_bytes
        held = max(held - others, 0)
        unit = 1 << max(held.bit_length() - 3, 0)
        return -(-held // unit) * unit + others

    @property
    def _is_in_bytes(self) -> bool:
        """Other budgets grow with the step, so each call can have its own."""
        return self._options.limit.kind in ("bytes", "total", "auto")

    def _plainly(self, request: Request) -> Any:
        with self._suspended():
            return request.run()

    def _captured(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_example: bool) -> Match:
        options = self._options
        with self._rank.traceable(is_example) as forward:
            if forward is not self._forward and options.update and options.update.early:
                raise NotImplementedError("update_in_backward does not work with fully_shard.")
            if forward not in self._captures:
                self._captures[forward] = Captures(self._model, forward, options.outputs)
            if self._rank.has_fixed_shapes:
                self._captures[forward].fixed_shapes = "it is one rank's part of a larger graph"
            match = matched(self._captures[forward], args, kwargs, options, self._history)
            if not match.capture.heads or match.capture.defers or self.is_sharded:
                return match
            job = self._job(devices.of(match.capture.device))
            return without_wide_outputs(match, self._captures[forward], args, kwargs, job)

    def _refused(self, error: CaptureError) -> CaptureError:
        if self._rank.has_fixed_shapes:
            raise error
        if self._options.plan is not None:
            raise ValueError(
                printable(f"A stored plan needs a model that can be traced whole, but {error} ")
                + "Or leave out plan=, and the step runs on the tape."
            ) from error
        return type(error)(*error.args)  # Without its traceback, which holds the trace.

    def _note(self, failure: CaptureError | None) -> None:
        """A cache that a trace could not fill is filled by a real run, so that gets another try."""
        if isinstance(failure, LeakError) and not self._has_leaked:
            self._has_leaked = True
        elif failure is not None:
            self.reason = failure
            message = f"{failure} The step runs on the tape, where its Python runs as written."
            warnings.warn(printable(message), stacklevel=1)

    def _on_tape(self, request: Request, calls: Calls, failure: CaptureError | None = None) -> Any:
        is_large = next(request.model.children(), None) is not None or request.model is self._model
        if calls.tape is None:
            several = [devices.of(place) for place in self._places(request)]
            lender = self._rank.lender(several[0])
            besides = lender.nbytes + self._rank.reducing * self._is_in_bytes + self.others
            is_alone = calls.plan is None and (is_large or self._latest is None)
            calls.tape = self._taping.begin(self._job(several[0]), several, besides, is_alone)
            calls.tape.lender = lender
        if self._is_in_bytes:
            calls.share_with_program(is_large)
        forward, options = functools.partial(_selected, request), self._options
        # A share is of a plain step's peak, which a tape with recipes would never get to see.
        if (
            not options.exact
            and options.limit.kind not in ("share", "policy")
            and not self.is_sharded
        ):
            forward = functools.partial(lazy_heads, self._model, forward, calls.tape.store.allowed)
        returned = calls.run_on_tape(forward, is_large)
        self._note(failure)  # Not before: if the fault is the model's own, it has just been raised.
        return returned

    def _end(self, calls: Calls) -> None:
        tape, plan, measured = calls.tape, calls.plan, calls.measured_peak()
        is_shared = self._is_shared or calls.is_crowded or calls.count(only_large=True) > 1
        self._is_shared = (is_shared and calls.count() > 1) or calls.has_guests
        self._measured = max(filter(None, (measured, self._measured)), default=None)
        if calls.outside is not None:
            old, lasting = self._loss or Loss(), calls.outside.need.lasting
            copies = old.copies if calls.copies <= old.copies else math.ceil(1.25 * calls.copies)
            self._loss = Loss(copies, max(old.lasting, lasting))
        peak, budget, cause = measured or 0, 0, _OUTSIDE
        if tape is not None:
            peak, budget = measured or tape.store.peak, tape.store.allowed
            cause = taping.NOTHING_TO_DROP if tape.store.peak > budget else cause
            self._taping.end(tape, self._job(tape.store.devices[0]), calls.size)
        if plan is None:
            self._latest = None
        elif tape is not None and not self._is_in_bytes:
            return
        elif tape is not None:
            peak = measured or max(peak, plan.solution.peak)
        elif self._options.limit.kind not in ("min", "policy") and plan.job.allowance is None:
            budget = plan.solution.budget
        elif any(plan.job.loss):
            peak, budget = (
                measured or plan.solution.peak,
                without_graph(self._job(calls.device), [calls.device]) or 0,
            )
        if budget and peak > budget + self._history.libraries:
            taping.warn_of_excess(peak, budget + self._history.libraries, cause)

    def _taped_report(self) -> PlanReport | None:
        report, reason = self._taping.report(), self.reason
        why = "", _SEVERAL_CALLS
        if reason is not None:
            origin = reason.origin or Origin()
            why = (
                origin.module,
                f"it {reason.reason}" + (f" ({origin.source})" if origin.source else ""),
            )
        notes = ("Steps on the tape are not compiled.",) * self._options.compile
        return report and dataclasses.replace(report, opaque=(why,), notes=(*report.notes, *notes))

    def _job(self, device: devices.Device) -> Job:
        return Job(self._model, self._options, device, self._history, is_run=True)

    def _places(self, request: Request) -> list[torch.device]:
        return places_of(self._model, request.args, request.kwargs)

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        return Request(self._model, self._forward, args, kwargs, self._options.outputs)


def _shared_plan(capture: Capture, seeds: Seeds, sizes: Sizes, job: Job) -> Plan:
    """Where it is the rest of the step that leaves too little, the step goes on, and warns."""
    try:
        return make_plan(capture, seeds, sizes, job)
    except BudgetError:
        if not (job.besides or any(job.loss)):
            raise
    return make_plan(capture, seeds, sizes, dataclasses.replace(job, allowance=Allowance(None)))


def _selected(request: Request) -> Any:
    returned = request.run()
    return returned if request.outputs is None else template.select(returned, request.outputs)


def _size(request: Request) -> int:
    given = map(dtensors.local, leaves((request.args, request.kwargs), torch.Tensor))
    return sum(part.nbytes for tensor in given for part in live.parts(tensor))
