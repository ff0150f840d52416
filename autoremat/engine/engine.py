"""Runs each call of a model under a stream, or on the tape. It remembers a model between steps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoremat import compat, devices
from autoremat.compat import dtensors, live, streaming
from autoremat.compat.patches import confined
from autoremat.devices.homes import residents
from autoremat.devices.measure import OutOfMemoryBudgetError
from autoremat.devices.placement import in_use, places_of
from autoremat.distributed.ranks.rank import Rank
from autoremat.engine import following, reporting, streamed, taping
from autoremat.engine.early import Prediction
from autoremat.engine.fallback import Fallback
from autoremat.engine.ledger import Ledger
from autoremat.engine.open_step import OpenStep, Part, StepsByThread, room_for_constants
from autoremat.engine.recipes import Recipes
from autoremat.engine.rehearsal import Rehearsal
from autoremat.engine.scope import Scope
from autoremat.engine.sharing import Sharing
from autoremat.engine.taping import Taping
from autoremat.engine.updating import UpdateHooks
from autoremat.ir.spec import leaves
from autoremat.planning.allowance import without_graph
from autoremat.planning.job import Allowance, History, Job
from autoremat.planning.options import Options
from autoremat.planning.tracing import Tracing
from autoremat.reports import PlanReport
from autoremat.runtime.recipes.heads import lazy_heads
from autoremat.runtime.second_order import second_order_error
from autoremat.runtime.tape.tape import is_taping
from autoremat.stream import interception, rules, stream
from autoremat.stream.handler import Cut, FailedCall, unseen_access
from autoremat.stream.pending import storages_of
from autoremat.stream.request import Request
from autoremat.values.budgets import BudgetError, BudgetWarning
from autoremat.values.errors import CaptureError, Origin
from autoremat.values.text import printable
from autoremat.values.update import Update

Suspension = Callable[[], contextlib.AbstractContextManager[None]]

_OUTSIDE = (
    "code that the plan does not see, such as a loss outside the model, took the rest. Put the "
    "whole step in autoremat.within or compile_step."
)
_NO_PLAN = "no plan for it fits, so it ran on the lowest. Raise the budget."
_MEASURING = (
    "an operator had to be measured whole before the step could be planned. Later steps fit. With "
    "example_inputs, planning happens before the first."
)
_NO_SIZE_YET = f'"min" had no size yet, and {_MEASURING}'


def is_under_a_budget() -> bool:
    return stream.is_open() or is_taping()


class Engine:
    """A `within` block has one too, with an empty module for a model."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        options: Options,
        suspended: Suspension = contextlib.nullcontext,
    ) -> None:
        """Within `suspended` the model runs as plain PyTorch."""
        self.model, self.forward, self.options = model, forward, options
        self._history, self.rank, self.suspended = History(), Rank(model, forward), suspended
        self.tracing, self.sharing, self.prediction = Tracing(), Sharing(self.rank), Prediction()
        self._parts: list[Part] = []
        """Of the latest step. Empty while steps are on the tape."""
        self._taping, self._steps = Taping(), StepsByThread()
        self.hooks = UpdateHooks()
        self.fallback, self.recipes = Fallback(), Recipes(self._latest_ledger)
        self._is_shared = False
        """Whether a sharded model's last step had several calls, which need the tape."""
        self.is_busy = False
        self._measured: int | None = None
        self._measured_kind: object = None
        self._peak = 0
        """The latest step's, if what ran outside its plans has raised it."""
        self.latest_budget = 0
        """What a share or "min" has come to in bytes."""
        self._device: devices.Device | None = None
        self.others = 0
        """Bytes that code outside the model holds throughout the step."""
        self.earlier_results: list[weakref.ref[torch.Tensor]] = []
        """The large ones of calls without gradients since the last step, as a reference's are."""
        self._stages: dict[nn.Module, Engine] = {}
        """For a model that only holds a rank's chunks of a pipeline. The latest comes last."""

    @property
    def is_sharded(self) -> bool:
        """Whether a step involves other ranks."""
        return self.rank.refresh()

    def open_step(self) -> OpenStep | None:
        """This thread's step, between its first call and its backward pass."""
        step = self._steps.current()
        return step if step is not None and step.is_open else None

    def report(self) -> PlanReport | None:
        if self._stages:
            return next(reversed(self._stages.values())).report()
        report = self._taping.report() if not self._parts or self.fallback.reason else None
        if report is not None:
            report = reporting.on_the_tape(report, self.fallback.reason, self.options)
        elif self._parts:
            report = reporting.of_parts(self._parts, self.rank, self.sharing)
            report = reporting.with_peak(report, self._peak, self.options)
            if self._is_in_bytes and self.latest_budget:  # A piece may have had to take more.
                report = dataclasses.replace(report, budget=min(report.budget, self.latest_budget))
            if self.fallback.reason is not None:
                report = reporting.on_the_tape(report, self.fallback.reason, self.options)
        history = self._history
        return report and dataclasses.replace(
            report, captures=history.captures, solves=history.solves, measured_peak=self._measured
        )

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Plan for an example call. One that has a cut, or needs the tape, is run and undone."""
        is_sharded = self.rank.refresh()
        example = self._request(*self.rank.example((args, kwargs)))
        with self.busy():
            is_planned = self.rank.together(functools.partial(self._plan_example, example))
        if not self.rank.on_all(is_planned):
            request = self._request(args, kwargs)
            if is_sharded and self.options.update is None:
                request.forward = self.model  # FSDP's hooks are around the forward.
            with self.suspended():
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
        """A call of the model."""
        request = self._request(args, kwargs)
        following.let_go((args, kwargs))
        if is_under_a_budget():
            return request.selected()
        self.rank.refresh()
        return self._run(request, is_own=True)

    def note_plain_call(self) -> None:
        """A call without gradients still moves running statistics on, and leaves their versions."""
        step = self._steps.current()
        if step is not None and step.ledger.runs and not stream.is_open():
            moving = (m for m in self.model.modules() if m.training and hasattr(m, "running_var"))
            changed = storages_of([b for module in moving for b in module.buffers(recurse=False)])
            for run in step.ledger.runs:
                run.note_changed(changed)

    def run_part(self, request: Request) -> Any:
        """A call of one of the model's modules, from outside the model."""
        following.let_go((request.args, request.kwargs))
        if stream.is_open():
            return request.run()
        self.rank.refresh()
        if self.rank.is_stage:
            engine = self._stages.pop(request.model, None)
            engine = engine or Engine(request.model, request.forward, self.options, self.suspended)
            self._stages[request.model] = engine
            with self.busy():
                return engine.run(request.args, request.kwargs)
        # Under the user's own checkpoint, its recomputation has to save what its first run did.
        if is_taping() or live.backward_number() >= 0 or compat.saved_tensor_packer():
            return request.run()
        return self._run(request)

    def run_guest(self, request: Request, is_loss: bool = False) -> Any:
        """Other code of the step, such as a teacher's forward or the whole loss."""
        self.rank.refresh()
        step = self._step(request)
        step.has_guests |= step.count() > 0
        returned = self._run(request, is_loss=is_loss, step=step)
        if step.tape is not None:
            step.tape.expect(0, room_for_constants(returned))
        elif (
            step.ledger.budget
            and step.ledger.held_bytes() + room_for_constants(returned) > step.ledger.budget
        ):
            step.ledger.shed()
        return returned

    def run_alone(self, request: Request, device: devices.Device, is_loss: bool) -> tuple[Any, int]:
        """A call that is a whole step. Gives its result, and its peak as plain PyTorch."""
        step = self._new_step(device, self._end, is_block=True)
        returned = self._run(request, is_loss=is_loss, step=step)
        step.end()
        return returned, max(step.plain_peak, step.tape.store.peak if step.tape else 0)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Around the code of a `within` block, which is one step."""
        request = Request(self.model, self.forward, (), {})
        step = self._new_step(in_use()[0], self._end, is_block=True)
        try:
            if (reason := self.fallback.reason or streamed.obstacle()) is not None:
                with self.taping(request, step):
                    yield
            else:
                scope = Scope(self, step, request, sees_loss=True)
                with streamed.opened(self, scope, step) as opened:
                    opened.runs_updates = True
                    opened.on_call = opened.on_usual_call = rules.update_at_once
                    with interception.recording(opened):
                        yield
                    opened.cut("")
                reason = scope.failure
        except BaseException as error:
            if step.tape is not None:
                step.tape.close()
            self.fallback.note(
                unseen_access(Origin()) if streaming.is_unseen_access(error) else None
            )
            raise
        self.fallback.note(reason)
        step.end()

    def expect(self, update: Update) -> None:
        """The optimizer now updates other parameters."""
        self.options = dataclasses.replace(self.options, update=update)

    def job(self, device: devices.Device) -> Job:
        return Job(self.model, self.options, device, self._history, is_run=True)

    def job_for_piece(
        self, device: devices.Device, room: Allowance | None, is_loss_seen: bool
    ) -> Job:
        return dataclasses.replace(
            self.job(device),
            allowance=room,
            besides=self._outside_bytes,
            is_loss_seen=is_loss_seen,
        )

    def device(self, request: Request, step: OpenStep) -> devices.Device:
        """Looked up anew, as the model may have moved."""
        if not step.is_block:
            self._device = devices.of(self._places(request)[0])
        return step.device if step.is_block or self._device is None else self._device

    def note_part(self, step: OpenStep, part: Part) -> None:
        if part.is_trained:
            self._parts, self._device = step.parts, part.plan.job.device

    def refuse_stored_plan(self, error: CaptureError) -> None:
        if self.options.plan is not None and not isinstance(error, FailedCall):
            raise ValueError(
                printable(f"A stored plan needs a model that can be traced whole, but {error} ")
                + "Or leave out plan=, and the step runs on the tape."
            ) from error

    @contextlib.contextmanager
    def taping(self, request: Request, step: OpenStep) -> Iterator[list[Any]]:
        """Around code that runs on the tape. Put its result in the list."""
        is_large = next(request.model.children(), None) is not None or request.model is self.model
        if step.tape is None:
            places = in_use() if step.is_block else map(devices.of, self._places(request))
            several = list(places)
            residents(several[0].place).allow(0)
            gatherer = self.rank.gatherer(several[0])
            is_alone = not step.parts and (is_large or not self._parts)
            besides = gatherer.nbytes + self._outside_bytes
            tape = self._taping.begin(self.job(several[0]), several, besides, is_alone)
            step.ledger.tape, tape.gatherer = tape, gatherer
            tape.unseen_bytes = weakref.WeakMethod(step.ledger.unseen_bytes)
        assert step.tape is not None
        if self._is_in_bytes:
            largest = max((part.plan.solution.peak for part in step.parts), default=0)
            step.ledger.share_with_tape(sheds=is_large and 2 * largest > step.tape.store.allowed)
        if step.is_block:
            with step.tape.watching():
                yield []
            return
        # A share is of a plain step's peak, which a tape with recipes would never get to see.
        is_whole = self.options.exact or self.options.limit.kind in ("share", "policy")
        with contextlib.ExitStack() as stack:
            given = stack.enter_context(step.on_tape(is_large))
            if not (is_whole or self.is_sharded):
                stack.enter_context(lazy_heads(self.model, step.tape.store.allowed, self.recipes))
            yield given

    def replay_on_tape(self, step: OpenStep, forward: Callable[[], Any], why: CaptureError) -> Any:
        """A backward pass has found that its program will not do."""
        if self.rank.has_fixed_shapes:
            raise NotImplementedError(
                f"Tensor and pipeline parallelism cannot use the tape, but the step {why.reason}."
            )
        self.fallback.note(CaptureError(why.reason, why.fix, why.origin or Origin()))
        if self.rank.is_part:
            raise second_order_error("it is sharded")
        return self.run_on_tape(Request(self.model, forward, (), {}), step)

    @confined
    def _run(
        self,
        request: Request,
        is_own: bool = False,
        is_loss: bool = False,
        step: OpenStep | None = None,
    ) -> Any:
        """`is_own` is for the model's own forward, the only call in which it may be sharded."""
        step, rank = step or self._step(request), self.rank
        following.stop(step.ledger)
        is_taken = rank.is_part and (not is_own or self._is_shared or step.count(True) > 0)
        reason = None if rank.has_fixed_shapes else self.fallback.reason
        with self.busy():
            if is_taken or reason is not None or step.tape is not None:
                check = not (is_taken or step.tape or step.parts) and (is_own or is_loss)
                rank.together(
                    lambda room: None if room or not check else self._taping.check(step.size)
                )
                returned = self.run_on_tape(request, step)
            else:
                returned = streamed.run(self, request, step, is_own, is_loss)
        if not is_loss:
            step.expect_loss(returned, follows=not (rank.is_stage or compat.in_cuda_graph()))
        return returned

    def run_on_tape(self, request: Request, step: OpenStep) -> Any:
        with self.taping(request, step) as given:
            given.append(returned := request.selected())
        return returned

    def _plan_example(self, request: Request, room: Allowance | None) -> bool:
        """Whether the call is one piece, for which there is a plan now."""
        job = self.job_for_piece(devices.of(self._places(request)[0]), room, False)
        try:
            with self.rank.traceable(True) as forward:
                if (obstacle := streamed.obstacle()) is not None:
                    raise obstacle
                request = dataclasses.replace(request, forward=forward)
                traced = self.tracing.dry_run(request, job, not self.rank.is_part)
        except CaptureError:
            if self.rank.has_fixed_shapes:
                raise
            return False
        if any(traced.match.capture.differentiable_outputs):
            plan = self.sharing.plan_alone(traced.match, job)
            assert plan is not None
            self._parts = [Part(None, traced.match.without_tensors(), plan, 0, Cut(""))]
        return True

    def _step(self, request: Request) -> OpenStep:
        """The step that a call belongs to. A pipeline's micro-batches share a budget otherwise."""
        in_backward = live.backward_number() >= 0
        # Under the user's own checkpoint, the call repeats one that the step has had.
        is_apart = self.rank.has_fixed_shapes or (in_backward and compat.saved_tensor_packer())
        step = None if is_apart else self._steps.current()
        if step is None or not (step.is_open or (in_backward and not step.has_ended)):
            first = next(self.model.parameters(), None)
            if self._device is None or (first is not None and first.device != self._device.place):
                self._device = devices.of(self._places(request)[0])
            is_checked = not (is_apart and (in_backward or self.rank.is_stage))
            step = self._new_step(self._device, self._end if is_checked else lambda _: None)
            step.size = _size(request)
            self._count_earlier_results(step.ledger)
            if not is_apart:
                self._steps.begin(step)
        if in_backward and not is_apart:
            step.hold_open()
        return step

    def _count_earlier_results(self, ledger: Ledger) -> None:
        """Those that are still held as a step begins."""
        results, self.earlier_results = self.earlier_results, []
        for tensor in (result() for result in results) if ledger.budget else ():
            if tensor is not None:
                ledger.add(tensor)

    def _latest_ledger(self) -> Ledger | None:
        step = self._steps.current()
        return None if step is None else step.ledger

    def _new_step(
        self, device: devices.Device, on_end: Callable[[OpenStep], None], is_block: bool = False
    ) -> OpenStep:
        is_planned = not (self.rank.is_part or self.fallback.reason)
        budget = without_graph(self.job(device), [device]) if is_planned else None
        step = OpenStep(Ledger(device, budget), on_end, is_block)
        step.captures, step.libraries = self._history.captures, self._history.libraries
        return step

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Meanwhile a call of one of the model's modules is part of a larger call."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            yield
        except BudgetError as error:
            if was_busy or not self._is_in_bytes:  # A smaller batch is no cure for a share.
                raise
            raise OutOfMemoryBudgetError(str(error), error.minimum) from error.__cause__
        finally:
            self.is_busy = was_busy

    @property
    def _is_in_bytes(self) -> bool:
        """Other budgets grow with the step, so each call can have its own."""
        return self.options.limit.kind in ("bytes", "total", "auto")

    @property
    def _outside_bytes(self) -> int:
        return self.others + self.rank.reducing * self._is_in_bytes

    def _end(self, step: OpenStep) -> None:
        measured = None if step.has_ended else step.ledger.watch.peak()
        if not step.has_ended:
            self._learn_from(step, measured)
        tape, planned = step.tape, [part.reported.solution.peak for part in step.parts]
        peak, budget, cause = measured or step.ledger.peak, step.ledger.budget, _OUTSIDE
        self._peak = step.ledger.peak if step.ledger.peak > max(planned, default=math.inf) else 0
        if tape is not None:
            peak, budget = measured or max(tape.store.peak, step.ledger.peak), tape.store.allowed
            cause = taping.NOTHING_TO_DROP if tape.store.peak > budget else cause
            if step.parts and not self._is_in_bytes:
                return
        elif len(step.parts) > 1 or step.is_block:
            cause = taping.NOTHING_TO_DROP
        elif budget and any(part.plan.is_last_resort for part in step.parts):
            cause = _NO_PLAN
        first = step.parts[0].plan if step.parts and tape is None else None
        if first is not None and first.job.allowance is None:
            if self.options.limit.kind == "share":  # It grows as more of the step is seen.
                budget = max(first.solution.budget, budget or 0)
            elif self._is_in_bytes and len(step.parts) == 1:
                budget = first.solution.budget
        why = _MEASURING if budget or self.latest_budget else _NO_SIZE_YET
        promised = self.latest_budget = budget or max(step.ledger.peak, self.latest_budget)
        if promised and peak <= promised < step.ledger.measuring_peak and not measured:
            peak, budget, cause = step.ledger.measuring_peak, promised, why
        if budget and peak > budget + self._history.libraries and not step.has_warned:
            step.has_warned = True
            taping.warn_of_excess(peak, budget + self._history.libraries, cause)

    def _learn_from(self, step: OpenStep, measured: int | None) -> None:
        kind = step.size, [part.plan for part in step.parts]
        # CUDA shows only a new high, so a step that is like the last keeps that one's figure.
        earlier = self._measured if kind == self._measured_kind else None
        self._measured, self._measured_kind = measured or earlier, kind
        is_shared = self._is_shared or step.ledger.is_crowded or step.count(only_large=True) > 1
        self._is_shared = (is_shared and step.count() > 1) or step.has_guests
        self.prediction.note_step(step)
        self._history.pace.end_step()
        if not self.rank.has_fixed_shapes:
            self.fallback.end_step(self._history.captures > step.captures)
        if step.tape is not None:
            self._taping.end(step.tape, self.job(step.tape.store.devices[0]), step.size)
            self._parts = self._parts if step.parts else []

    def _places(self, request: Request) -> list[torch.device]:
        return places_of(self.model, request.args, request.kwargs)

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        return Request(self.model, self.forward, args, kwargs, self.options.outputs)


def _size(request: Request) -> int:
    given = map(dtensors.local, leaves((request.args, request.kwargs), torch.Tensor))
    return sum(part.nbytes for tensor in given for part in live.parts(tensor))
