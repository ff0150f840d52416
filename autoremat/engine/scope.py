"""Runs the pieces of one stream: as programs, call by call if they are small, or on the tape."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch

from autoremat import compat
from autoremat.compat import live, patches
from autoremat.devices import Device
from autoremat.engine import following
from autoremat.engine.early import EarlyStart
from autoremat.engine.open_step import OpenStep, Part
from autoremat.engine.preview import plain_peak
from autoremat.engine.updating import hooked_inputs
from autoremat.ir.spec import Probe
from autoremat.passes.capture.captures import Match
from autoremat.passes.capture.exits import is_users
from autoremat.passes.capture.functions import attach
from autoremat.planning import tracing
from autoremat.planning.job import Allowance, Job, Loss
from autoremat.planning.offload import pool_of
from autoremat.planning.plan import Plan
from autoremat.planning.tracing import Traced
from autoremat.runtime.program import ProgramRun, leads_to_saved_tensors, run_program
from autoremat.runtime.recipes.heads import recipes_of
from autoremat.runtime.second_order import Replay
from autoremat.stream import heads
from autoremat.stream.handler import Cut, Handler, Overwrite
from autoremat.stream.pending import OpenPiece, fill
from autoremat.stream.request import Request
from autoremat.stream.rules import BACKWARD, MOST_CUTS, SHAPES, WATCHES
from autoremat.stream.stream import Stream
from autoremat.values.budgets import BudgetError
from autoremat.values.errors import CaptureError, LeakError

if TYPE_CHECKING:
    from autoremat.engine.engine import Engine

_LONG = 24
"""Pieces with so many calls are worth a plan each, however many there are."""
_SMALL = 256
"""A piece without weights that allocates one part in so many of the budget is not worth a plan."""
_TINY = 1 << 16
_LOSS_COPIES = 3
"""What a loss or a metric is taken to make of logits that need no gradient."""


class NothingToPlan(Exception):
    """A sharded model's call has turned out to need no gradient."""


class Scope(Handler):
    """The handler of the stream of one call, or of one `within` block."""

    def __init__(self, engine: Engine, step: OpenStep, request: Request, sees_loss: bool) -> None:
        """With `sees_loss`, what it returns is the loss. So no room is guessed for one."""
        self._engine, self._step, self._request, self._sees_loss = engine, step, request, sees_loss
        self._rank = engine.rank
        super().__init__(functools.partial(tracing.probe_for, engine.job(step.device)))
        self._early: EarlyStart | None = None
        """Until the step's first piece has run."""
        self.stack = contextlib.ExitStack()
        """Holds the tape, and the status line."""
        self.on_tape: list[Any] | None = None
        """Once the stream has gone to the tape, this takes the call's result."""
        self.failure: CaptureError | None = None
        self.has_run = self.has_agreed = False
        self._probe: tuple[Probe, torch.device] | None = None
        self._cuts = 0
        self._shapes: list[Cut] = []
        """The cuts at which sizes have come from activations."""

    def probe(self, stream: Stream) -> tuple[Probe, torch.device]:
        if self._early is not None:
            self._early.give_up(stream)  # A call is new, and measuring it needs the room.
        if self._probe is None:
            job = self._engine.job(self._engine.device(self._request, self._step))
            self.stack.enter_context(job.history.progress.shown())
            probe, place = tracing.probe_for(job)
            self._probe = functools.partial(self._measure, probe, self._step), place
        return self._probe

    def watch(self, stream: Stream) -> None:
        """Bet that a step's first piece repeats the last step's."""
        step = self._step
        if not (step.parts or step.tape or self._rank.is_part or compat.in_cuda_graph()):
            self._early = EarlyStart(self._engine.prediction, step, self._plan_again)
            self.stack.callback(setattr, self, "_early", None)  # It refers back to this.
            self._early.watch(stream)

    def run_ahead(self, stream: Stream) -> None:
        if self._early is not None:
            with torch.inference_mode(False), compat.no_torch_function():
                self._early.launch(stream)

    def read(
        self, stream: Stream, tensors: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor] | None:
        return self._early.read(stream, tensors, self._needs_one_graph) if self._early else None

    def before_cut(self, stream: Stream, reason: str | None) -> None:
        if self._early is not None:
            self._early.before_cut(stream, reason)

    def prefer_tape(self, error: CaptureError) -> None:
        self._engine.fallback.note(error)

    def counting(self) -> contextlib.AbstractContextManager[Any]:
        return self._step.ledger

    def make_room(self, nbytes: int) -> None:
        self._step.ledger.make_room(nbytes)

    def expect_backward(self, nbytes: int) -> None:
        self._step.unplanned = max(self._step.unplanned, nbytes)
        self._step.ledger.make_room(nbytes)

    def count_backward(self, node: Any, nbytes: int) -> None:
        ledger = self._step.ledger
        if live.function_of(node) is not None:
            node.register_prehook(lambda _: live.enter_for_this_node(ledger, None))
        else:  # Under a mode, some of torch's derivatives would take other formulas.
            self.expect_backward(3 * (nbytes + ledger.largest))

    def counted_hook(self, hook: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
        """In a block, where a model that it calls has no plan."""
        is_needed = self._step.is_block and is_users(hook)
        return following.counted_hook(self._step.ledger, hook) if is_needed else hook

    def count(self, tensor: torch.Tensor) -> None:
        self._step.ledger.add(tensor)

    def stop_counting(self, tensor: torch.Tensor) -> None:
        self._step.ledger.discard(tensor)

    def reads(self, storages: Collection[torch.UntypedStorage]) -> bool:
        return bool(storages) and any(run.reads(storages) for run in self._step.ledger.runs)

    def joins_graphs(self) -> bool:
        return any(map(leads_to_saved_tensors, self._step.ledger.runs))

    def start_tape(self, stream: Stream, error: CaptureError) -> None:
        self.failure = self.failure or type(error)(*error.args)
        if self._rank.is_part:
            raise error  # The calls that stand for FSDP's hooks cannot run there.
        self._engine.refuse_stored_plan(error)
        self.agree(lambda _: None)
        self.on_tape = self.stack.enter_context(self._engine.taping(self._request, self._step))
        assert self._step.tape is not None
        self._step.tape.began_late |= bool(stream.piece.calls)
        if any(call.signature.func is attach for call in stream.piece.calls):
            # Later steps have each function as one operator and need less, so none is refused.
            self._step.size = sys.maxsize
        for run in self._step.ledger.runs if isinstance(error, Overwrite) else ():
            self.prefer_tape(error)  # Even if this step cannot go on.
            self._step.tape.adopt(run.move_to_tape(error))

    def run(self, stream: Stream, cut: Cut) -> None:
        piece = stream.piece
        if not piece.calls:
            return None
        if self._step.ledger.runs and self.reads(piece.written_storages()):
            raise Overwrite("writes to a tensor that was read before a cut", "", cut.origin)
        if not (self._early and self._early.plan) and self._is_small(stream, cut):
            nbytes = _with_gradients(piece) * piece.is_differentiable
            with patches.plain_composites(), self.counting():
                stream.run_eagerly()
            self.watch(stream)
            return self.expect_backward(2 * nbytes)
        self._check_cut(stream, cut)
        with compat.without_inference_mode():
            outcome = self.agree(functools.partial(self._prepare, stream, cut))
        if isinstance(outcome, CaptureError):
            raise type(outcome)(*outcome.args)
        return self._launch(stream, cut, *outcome)

    def agree(self, work: Callable[[Allowance | None], Any]) -> Any:
        """Replicas wait for each other once in a step, where it is planned."""
        has_agreed, self.has_agreed = self.has_agreed, True
        return work(None) if has_agreed else self._rank.together(work)

    @property
    def _needs_one_graph(self) -> bool:
        """A policy and a stored plan speak of one graph, which has all of the model."""
        return self._engine.options.policy is not None or self._engine.options.plan is not None

    def _plan_again(self, part: Part) -> Plan:
        self._step.unplanned = max(self._step.unplanned, part.unplanned)
        job = self._job(part.plan.job.device, None, part.cut)
        job = dataclasses.replace(job, hooked=part.plan.job.hooked)
        with self._step.ledger.measuring():
            plan = self._plan(part.key, part.match, part.nbytes, job, part.cut, part.held_before)
        assert plan is not None
        return plan

    @staticmethod
    def _measure(probe: Probe, step: OpenStep, call: Any) -> Any:
        with step.ledger.measuring():
            return probe(call)

    def _check_cut(self, stream: Stream, cut: Cut) -> None:
        """Raises `CaptureError` if the step does better on the tape than in pieces."""
        step, options = self._step, self._engine.options
        is_inner = bool(cut.reason) and cut.reason != BACKWARD
        is_updated = options.update is not None and options.update.early
        if (cut.reason and self._rank.is_part) or (is_inner and is_updated):
            raise CaptureError(cut.reason, "", cut.origin)
        if step.parts and self._needs_one_graph:
            first = step.parts[0].cut
            raise CaptureError(first.reason or "is called more than once", "", first.origin)
        step.calls += len(stream.piece.calls)
        self._shapes += [cut] * (cut.reason == SHAPES and stream.piece.has_weights)
        self._cuts += is_inner and not step.is_block
        count = max(len(step.ledger.runs), self._cuts)
        if len(self._shapes) > 1:
            raise CaptureError(f"{SHAPES}, and then another", "", self._shapes[0].origin)
        if count > MOST_CUTS and (step.calls < _LONG * count or count > _LONG * MOST_CUTS):
            reason = f"{cut.reason or 'is called'}, and is cut more than {MOST_CUTS} times"
            raise (LeakError if cut.reason == "tunes a kernel" else CaptureError)(
                reason, "", cut.origin
            )

    def _is_small(self, stream: Stream, cut: Cut) -> bool:
        piece, step = stream.piece, self._step
        if self._rank.is_part:
            return bool(cut.reason) and piece.is_light
        if piece.is_differentiable:
            is_only = cut.reason in ("", BACKWARD) and not step.parts
            if piece.has_weights or is_only:
                return False
        else:
            ledger, wide = step.ledger, 0 if self._sees_loss or cut.reason else _wide_bytes(piece)
            need = plain_peak(piece, step.device) + ledger.held_bytes() + _LOSS_COPIES * wide
            step.plain_peak = max(step.plain_peak, need)
            if wide and (ledger.runs or ledger.budget is None):
                return False  # A teacher's logits may have to be a recipe, as the student's are.
            if ledger.budget is None:
                return not ledger.runs or not piece.has_weights
            if need + self._engine.others <= ledger.budget:
                return True
        largest = max((part.nbytes for part in step.parts), default=0)
        small = min(step.ledger.budget or largest, largest) // _SMALL
        return _with_gradients(piece) <= max(small, _TINY)

    def _prepare(
        self, stream: Stream, cut: Cut, room: Allowance | None
    ) -> tuple[Traced, Part] | CaptureError:
        """Do all that can fail for want of a plan."""
        engine, step, piece = self._engine, self._step, stream.piece
        passed_on = sum(kind.spec.nbytes for kind in piece.input_kinds if not kind.is_leaf)
        step.waiting = max(step.waiting - passed_on, 0) if step.ledger.runs else 0
        device = tracing.device_of(piece, lambda: engine.device(self._request, step))
        job = self._job(device, room, cut)
        step.has_warned |= room is not None
        early = self._early
        path = early.path(piece, cut.reason, device) if early else None
        try:
            with (
                self._rank.failing_together(),
                step.ledger.measuring(),
            ):
                has_recipes = not self._rank.is_part and cut.reason != WATCHES
                traced = engine.tracing.traced(stream, cut, job, has_recipes)
        except CaptureError as error:
            if self._rank.has_fixed_shapes:
                self.failure = error
                raise
            return type(error)(*error.args)
        if early is not None:
            early.check_capture(stream, traced.match.capture)
        key, nbytes = (len(step.ledger.runs), traced.captures), piece.nbytes
        held = step.ledger.held_bytes()
        hooked = frozenset() if self._rank.is_part else hooked_inputs(traced.piece.inputs)
        job = dataclasses.replace(job, hooked=hooked)
        with step.ledger.measuring():
            plan = (early and early.plan) or self._plan(key, traced.match, nbytes, job, cut)
        if plan is None:
            raise NothingToPlan
        match = traced.match.without_tensors()
        part = Part(key, match, plan, nbytes, Cut(cut.reason, cut.origin), held, job.besides)
        part.reserved, part.unplanned = job.loss.lasting, step.unplanned
        if early is not None and path is not None:
            early.note(stream, path, dataclasses.replace(part))
        return traced, part

    def _job(self, device: Device, room: Allowance | None, cut: Cut) -> Job:
        job = self._engine.job_for_piece(device, room, self._sees_loss or bool(cut.reason))
        loss = Loss(lasting=self._step.waiting + self._step.unplanned)
        is_one_of_several = bool(self._step.ledger.runs) or self._request.model is not job.model
        return dataclasses.replace(
            job, loss=loss, is_one_of_several=is_one_of_several, is_waited_for=True
        )

    def _plan(
        self, key: Any, match: Match, nbytes: int, job: Job, cut: Cut, coming: int = 0
    ) -> Plan | None:
        """Where it is the rest of the step that leaves too little, the step goes on, and warns."""
        step, sharing = self._step, self._engine.sharing
        is_final = cut.reason == BACKWARD or (self._sees_loss and not cut.reason)
        hooks = self._engine.hooks
        job = dataclasses.replace(job, hooks_free=bool(job.hooked and hooks.free))
        is_first_share = job.options.limit.kind == "share" and step.ledger.budget is None
        try:
            if not (is_first_share and cut.reason and sharing.will_miss_share(key, match, job)):
                return sharing.plan(key, match, nbytes, job, step, is_final, coming)
        except BudgetError as error:
            if job.hooked and hooks.free is None:
                hooks.free = True  # Only so can it fit. The backward pass will show.
                return self._plan(key, match, nbytes, job, cut, coming)
            if self._refuses(error, key, match, job, cut):
                step.has_warned = True  # The error says it all.
                raise
            if is_first_share:
                sharing.note_missed_share(key, match, job, error.minimum - step.ledger.held_bytes())
        if step.ledger.budget is None and not step.parts:
            step.ledger.budget = sharing.share(match, job)
            job.history.largest_share = max(job.history.largest_share, step.ledger.budget)
        # There is no room for what may follow. The ledger counts what does.
        least = dataclasses.replace(job, allowance=Allowance(None), is_loss_seen=True)
        return sharing.plan(key, match, nbytes, least, step, True, coming)

    def _refuses(self, error: BudgetError, key: Any, match: Match, job: Job, cut: Cut) -> bool:
        """Whether it is the piece alone that does not fit, before anything of the step has run."""
        step, is_whole = self._step, self._request.model is job.model
        has_begun = step.ledger.runs or step.tape or live.backward_number() >= 0
        if step.is_block or has_begun or not is_whole:
            return False
        if self._engine.prediction.is_merged and not self._needs_one_graph:
            return False  # Earlier steps have run these calls in pieces.
        others = step.ledger.held_bytes() + job.besides + job.loss.lasting + job.loss.passing
        if others and error.minimum - others <= 1.1 * (step.ledger.budget or 0):
            return False
        if self._engine.sharing.is_followed(key) or not any(match.capture.differentiable_outputs):
            return False
        return not cut.reason or job.options.limit.kind != "share"

    def _launch(self, stream: Stream, cut: Cut, traced: Traced, part: Part) -> None:
        step, plan, engine = self._step, part.plan, self._engine
        program, self.has_run = plan.program(), True
        plan.make_room()
        on_tape = functools.partial(engine.replay_on_tape, step)
        with torch.inference_mode(False), torch.enable_grad():
            with compat.no_torch_function():
                again = Replay(traced.piece, [*traced.outputs], program, on_tape)
                again.versions = stream.piece.versions
                backward = functools.partial(engine.sharing.backward, step, part)
                run = ProgramRun(traced.match, program, backward, again, pool_of(plan.job))
                is_shared = bool(step.parts) or step.is_block
                if (early := self._early) is not None:
                    self._early = None
                    run.take_over(early.state, early.stages)
                run.on_gradient = step.ledger.add
                run.free_up = functools.partial(step.ledger.free_up, planned=plan.solution.budget)
                made = run_program(run, self._rank.accumulated(), self._rank.reducing > 0)
                for pending, real in zip(traced.outputs.values(), made, strict=True):
                    is_leaf = real.is_leaf and stream.recorder.kind(pending).requires_grad
                    fill(pending, real.requires_grad_() if is_leaf else real)
                run.watch_outputs([*traced.outputs.values()])
                given = {
                    t.untyped_storage() for t in traced.piece.inputs if type(t) is torch.Tensor
                }
                for output in traced.outputs.values() if is_shared or cut.reason else ():
                    if type(output) is torch.Tensor and output.untyped_storage() not in given:
                        step.ledger.add(output)
                step.add_part(part, run)
                if plan.job.hooked:
                    weights = [traced.piece.inputs[at] for at in plan.job.hooked]
                    engine.hooks.watch(run.node(), weights, step.ledger, plan.job.hooks_free)
            recipes = recipes_of([head for _, head in traced.recipes], engine.recipes)
            for (pending, _), recipe in zip(traced.recipes, recipes, strict=True):
                fill(pending, recipe)
        seeded = zip(traced.outputs.values(), program.seeds.layouts, strict=True)
        step.waiting += sum(output.nbytes for output, layout in seeded if layout is not None)
        if cut.reason and step.ledger.budget is None and plan.job.options.limit.kind == "share":
            step.ledger.budget = plan.solution.budget
        engine.note_part(step, part)


def _wide_bytes(piece: OpenPiece) -> int:
    """Of the outputs that could be recipes, in fp32."""
    return sum(4 * piece.kinds[ref].spec.numel for ref in heads.find(piece, piece.held()))


def _with_gradients(piece: OpenPiece) -> int:
    """The bytes of all that it allocates, and of the gradients that its inputs will get."""
    inputs = piece.input_kinds if piece.is_differentiable else ()
    return piece.nbytes + sum(kind.spec.nbytes for kind in inputs if kind.requires_grad)
