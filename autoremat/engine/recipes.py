"""Runs a call that narrows a recipe, such as a loss on logits, as a piece with a plan of its own.

That plan has the room which the model's plan has left for it, and gets its tiles as any other does.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from autoremat import compat, devices
from autoremat.compat import live, streaming
from autoremat.compat.patches import confined
from autoremat.engine import following
from autoremat.engine.ledger import Ledger
from autoremat.ir.seeds import Seeds
from autoremat.ir.spec import Spec, substitute
from autoremat.passes.capture.captures import Match
from autoremat.passes.capture.piece import Kind, Signature, plain_kind
from autoremat.passes.emit.rewrite import Program
from autoremat.planning.job import Allowance, History, Job, Loss
from autoremat.planning.options import Options
from autoremat.planning.plan import Plan, make_plan
from autoremat.planning.programs import PerCapture
from autoremat.planning.tracing import Tracing, probe_for
from autoremat.runtime.program import ProgramRun, run_program
from autoremat.runtime.recipes.formulas import Formula
from autoremat.runtime.recipes.recipe import Recipe
from autoremat.runtime.second_order import Replay
from autoremat.stream import interception
from autoremat.stream.handler import Cut, Handler
from autoremat.stream.pending import fill
from autoremat.stream.stream import Stream
from autoremat.values.budgets import BudgetError, Limit
from autoremat.values.errors import CaptureError

_NO_MODEL = nn.Module()
_NARROW_COPIES = 3
"""Of a head's input: its gradient, and a selection of each."""
_SECONDS = 0.5


class Recipes:
    """The `Runner` of one engine's recipes, which may outlive that engine."""

    def __init__(self, latest_ledger: Callable[[], Ledger | None]) -> None:
        self._latest_ledger = weakref.WeakMethod(latest_ledger)
        self._tracing, self._history, self._plans = Tracing(), History(), PerCapture(1 << 10)
        self._runs: weakref.WeakSet[ProgramRun] = weakref.WeakSet()

    @property
    def _ledger(self) -> Ledger | None:
        latest_ledger = self._latest_ledger()
        return latest_ledger() if latest_ledger else None

    def counted(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        ledger = self._ledger
        return following.counted(ledger, func, args, kwargs) if ledger else func(*args, **kwargs)

    @confined
    def describe(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Signature | None:
        first = next(x for x in streaming.tensors_in((args, kwargs)) if isinstance(x, Recipe))
        assert first.formula is not None
        probe = functools.partial(probe_for, self._job(first.formula, first.device))
        self._tracing.memory.renew()
        try:
            with interception.aside(self._tracing.memory, probe, None) as stream:
                given = substitute((args, kwargs), Recipe, lambda x: stream.piece.given(_kind(x)))
                func(*given[0], **given[1])
                calls = [call.signature for call in stream.piece.calls]
        except CaptureError:
            return None
        waits = len(calls) == 1 and not (calls[0].writes or calls[0].changes or calls[0].generators)
        return calls[0] if waits else None

    @confined
    def run(self, formula: Formula, tensors: Sequence[Tensor]) -> Any:
        job = self._job(formula, tensors[0].device)
        # One term of a loss may keep its gradients. Any others keep nothing, or they would add up.
        if any(not run.is_over for run in self._runs):
            job = dataclasses.replace(job, kept=frozenset(), loss=Loss())
        handler = _Piece(functools.partial(probe_for, job), functools.partial(self._launch, job))
        self._tracing.memory.renew()
        stream = interception.new_stream(self._tracing.memory, _NO_MODEL, handler)
        stream.runs_on_error = False
        try:
            with interception.recording(stream, drives_sharding=True):
                returned = formula.run(tensors)
            stream.cut("", streaming.tensors_in(returned))
        except CaptureError:
            return self.counted(formula.run, (tensors,), {})
        finally:
            stream.piece.close()
        return returned

    def _job(self, formula: Formula, place: torch.device) -> Job:
        lasting, passing, narrow = formula.room(torch.is_grad_enabled())
        self._history.classes.update(head.width for head, _ in formula.heads())
        room = lasting + passing + _NARROW_COPIES * narrow
        options = Options(limit=Limit("bytes", Fraction(room)), time_limit=_SECONDS)
        job = Job(_NO_MODEL, options, devices.of(place), self._history, allowance=Allowance(room))
        return dataclasses.replace(job, loss=Loss(passing=passing), is_loss_seen=True)

    def _launch(self, job: Job, stream: Stream, cut: Cut) -> None:
        with compat.without_modes(), compat.without_inference_mode():
            traced = self._tracing.traced(stream, cut, job, has_recipes=False)
            match = traced.match.without_tensors()
            plan = self._plan(match, match.capture.seeds, job)
        ledger = self._ledger
        if ledger is not None and (ledger.tape is None or ledger.is_outside):
            kept = sum(run.held_bytes() for run in self._runs)
            ledger.free_up(kept + plan.solution.peak)
            ledger.make_room(plan.solution.peak, reserved=int(job.options.limit.amount) - kept)
        again = Replay(traced.piece, [*traced.outputs], plan.program(), lambda run, _: run())
        again.versions = stream.piece.versions
        backward = functools.partial(self._backward, match, plan)
        run = ProgramRun(traced.match, plan.program(), backward, again, None)
        with torch.inference_mode(False), torch.enable_grad(), compat.no_torch_function():
            for pending, real in zip(traced.outputs.values(), run_program(run), strict=True):
                fill(pending, real)
        if any(match.capture.differentiable_outputs):
            self._runs.add(run)
            if ledger is not None:
                ledger.losses.add(run)
                run.node().register_prehook(functools.partial(_count_replay, ledger, again))

    def _backward(
        self, match: Match, plan: Plan, _: Any, seeds: Seeds, kept: frozenset[str], __: Any
    ) -> Program:
        program = plan.program()
        if (seeds, kept) == (program.seeds, program.kept):
            return program
        job = dataclasses.replace(plan.job, variant=plan.variant, kept=kept, loss=Loss())
        with compat.without_modes():
            return self._plan(match, seeds, job).program()

    def _plan(self, match: Match, seeds: Seeds, job: Job) -> Plan:
        """Where the room will not do, the least that does. The step hears of that."""
        capture, sizes = match.capture, match.binding.sizes

        def make() -> Plan:
            try:
                return make_plan(capture, seeds, sizes, job)
            except BudgetError:
                least = dataclasses.replace(job, allowance=Allowance(None), loss=Loss())
                return make_plan(capture, seeds, sizes, least)

        return self._plans.get(capture, (seeds, sizes, job.allowance, job.kept, job.variant), make)


class _Piece(Handler):
    """The handler of a stream that has no cut before its end."""

    def __init__(self, probe: Callable[[], Any], launch: Callable[[Stream, Cut], None]) -> None:
        super().__init__(probe)
        self._launch = launch

    def run(self, stream: Stream, cut: Cut) -> None:
        if cut.reason:
            super().run(stream, cut)
        self._launch(stream, cut)


def _count_replay(ledger: Ledger, replay: Replay, _: object) -> None:
    """A second derivative makes the calls again without a plan."""
    if torch.is_grad_enabled() or replay.has_run:
        live.enter_for_this_node(ledger, None)


def _kind(recipe: Recipe) -> Kind:
    with compat.no_torch_function():
        kind = plain_kind(Spec.of(recipe))
        return kind.but(requires_grad=recipe.requires_grad, is_leaf=not recipe.requires_grad)
