"""Runs one call under a stream, and again on the tape if the stream has to be given up."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from autoremat import compat
from autoremat.compat import streaming
from autoremat.engine.open_step import OpenStep
from autoremat.engine.scope import NothingToPlan, Scope
from autoremat.passes.capture import outputs
from autoremat.stream import interception, modes
from autoremat.stream.handler import FailedCall, unseen_access
from autoremat.stream.request import Request
from autoremat.stream.stream import Stream
from autoremat.values.budgets import BudgetError
from autoremat.values.errors import CaptureError, Origin

if TYPE_CHECKING:
    from autoremat.engine.engine import Engine


def run(engine: Engine, request: Request, step: OpenStep, is_own: bool, is_loss: bool) -> Any:
    """`is_own` is for the model's own forward, and `is_loss` for a call that returns the loss."""
    scope, rank = Scope(engine, step, request, is_loss), engine.rank
    # Python runs twice only where the stream has to be given up, which a first step shows.
    before = None if engine.tracing.memory.sites else request.snapshot()
    try:
        returned = _record(engine, scope, request, step, is_own)
    except NothingToPlan:
        with engine.suspended():
            return request.selected()
    except Exception as error:
        failure = scope.failure if rank.is_part else None
        failure = error if isinstance(error, CaptureError) else failure
        failure = unseen_access(Origin()) if streaming.is_unseen_access(error) else failure
        if isinstance(error, BudgetError) and not scope.has_agreed:
            scope.agree(functools.partial(_raise, error))
        if isinstance(error, FailedCall) and rank.has_fixed_shapes and error.cause is not None:
            raise error.cause from None
        if failure is None or rank.has_fixed_shapes or scope.on_tape is not None:
            raise
        failure = type(failure)(*failure.args)  # Without its traceback, which holds the stream.
        if scope.has_run:
            engine.fallback.note(failure)
            raise
    else:
        engine.fallback.note(scope.failure)  # Not before: the model's own fault has been raised.
        return returned
    engine.refuse_stored_plan(failure)
    if before is not None:
        before.restore()
    scope.agree(lambda _: None)
    returned = engine.run_on_tape(request, step)
    engine.fallback.note(failure)
    return returned


@contextlib.contextmanager
def opened(engine: Engine, scope: Scope, step: OpenStep) -> Iterator[Stream]:
    """A stream whose pieces go to `scope`. It records nothing until it is entered."""
    engine.tracing.memory.renew()
    stream = interception.new_stream(engine.tracing.memory, engine.model, scope)
    step.streams += 1
    try:
        with scope.stack:
            scope.watch(stream)
            yield stream
    except BaseException:
        stream.abandon()
        raise
    finally:
        step.streams -= 1


def obstacle() -> CaptureError | None:
    """A dispatch mode that would not do to a graph what it does to the model's own calls."""
    for mode in compat.dispatch_modes():
        if not modes.only_watches(mode):
            reason = f"runs under {type(mode).__name__}, a mode that may change results"
            return CaptureError(reason, "", Origin())
    return None


def _record(engine: Engine, scope: Scope, request: Request, step: OpenStep, is_own: bool) -> Any:
    rank, update = engine.rank, engine.options.update
    with opened(engine, scope, step) as stream:
        traceable = rank.traceable(False) if is_own else contextlib.nullcontext(request.forward)
        with traceable as forward:
            if is_own and forward is not engine.forward and update and update.early:
                raise NotImplementedError("update_in_backward does not work with fully_shard.")
            if (error := obstacle()) is not None:
                raise error
            stream.runs_on_error = not rank.is_part
            with interception.recording(stream, drives_sharding=is_own):
                returned = dataclasses.replace(request, forward=forward).selected()
                roots = outputs.likely_roots(returned)
            if scope.failure is not None and scope.on_tape is None:
                raise scope.failure  # The model has caught it.
        stream.cut("", roots or None)
        scope.agree(lambda _: None)
        if scope.on_tape is not None:
            scope.on_tape.append(returned)
    return returned


def _raise(error: Exception, _: object) -> None:
    raise error
