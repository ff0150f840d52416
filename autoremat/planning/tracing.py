"""Finds or makes the capture of a piece, which a plan starts from."""

from __future__ import annotations

import functools
import gc
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from autoremat import devices
from autoremat.compat.patches import confined
from autoremat.devices import Device
from autoremat.devices.sampling import Sampler
from autoremat.ir.spec import Probe
from autoremat.passes.capture import outputs
from autoremat.passes.capture.capture import Ending
from autoremat.passes.capture.captures import Captures, Match
from autoremat.passes.capture.piece import Piece, Ref
from autoremat.planning import resident
from autoremat.planning.heads import may_defer, should_defer
from autoremat.planning.job import Job
from autoremat.stream import heads, interception
from autoremat.stream.handler import Cut, FailedCall, Handler
from autoremat.stream.heads import Deferred
from autoremat.stream.pending import OpenPiece, note_of
from autoremat.stream.recorder import Memory
from autoremat.stream.request import Request
from autoremat.stream.stream import Stream
from autoremat.values.budgets import BudgetError
from autoremat.values.errors import CaptureError, Origin

_MANY_CALLS = 2000
"""A piece of so many starts on a quick plan, for which rough times will do."""


@dataclass(frozen=True)
class Traced:
    """A piece with its capture, and the pending tensors that wait for it to run."""

    piece: Piece
    match: Match
    captures: Captures
    """Of all the pieces that make the same calls."""
    outputs: Mapping[Ref, torch.Tensor]
    recipes: list[tuple[torch.Tensor, Deferred]]


def probe_for(
    job: Job, is_timed: bool = False, is_brief: bool = True
) -> tuple[Probe, torch.device]:
    tick = job.history.progress.stage("tracing and measuring")
    probe = resident.tracing_probe(job.model, job.options, job.device, tick, is_timed, is_brief)
    if isinstance(probe, Sampler):  # A later step may have new calls on logits that are not new.
        probe.classes = job.history.classes
    return probe, job.device.place


def device_of(piece: Piece, otherwise: Callable[[], Device]) -> Device:
    """The accelerator that the piece works on, or the first of several."""
    places = {kind.spec.device for kind in piece.input_kinds} - {devices.HOST}
    return devices.of(min(places, key=str)) if places else otherwise()


class Tracing:
    """Holds all that the streams of one model have seen."""

    def __init__(self) -> None:
        self.memory = Memory()
        self._has_warned = False

    def traced(self, stream: Stream, cut: Cut, job: Job, has_recipes: bool) -> Traced:
        """The capture of the stream's open piece. Raises `CaptureError` if there can be none."""
        piece, held = stream.piece, _held(stream.piece)
        if piece.writes_to_an_alias():
            raise CaptureError("writes to a tensor that it also reads through another view")
        roots = None if cut.roots is None else _refs(cut.roots)
        may_round = not (job.options.exact or job.options.policy)
        chains = heads.find(piece, held) if has_recipes and may_defer(job) else {}
        own = tuple(chain.head([*held].index(ref)) for ref, chain in chains.items())
        captures = _captures(piece, Ending(tuple(held), roots, own, moves_rows=may_round))
        if not captures.is_deferred:
            match = self._match(captures, piece, job)
            captures.is_deferred = bool(chains) and should_defer(match, job)
            if not captures.is_deferred:
                return Traced(piece.frozen(), match, captures, held, [])
        deferred = heads.defer(stream.recorder, chains)
        recipes = [(held.pop(ref), head) for ref, head in deferred.items()]
        parts = {ref: (head.x, head.weight, head.bias) for ref, head in deferred.items()}
        roots = roots and roots.union(*(_refs(parts[ref]) for ref in roots if ref in parts))
        held = {ref: tensor for ref, tensor in piece.held().items() if ref not in deferred}
        positions = {ref: [*held].index(*_refs([head.x])) for ref, head in deferred.items()}
        own = tuple({at: chains[ref].head(at) for ref, at in positions.items()}.values())
        captures = _captures(piece, Ending(tuple(held), roots, own, True, may_round))
        return Traced(piece.frozen(), self._match(captures, piece, job), captures, held, recipes)

    @confined
    def dry_run(self, request: Request, job: Job, has_recipes: bool) -> Traced:
        """Capture a call without running it, and leave the model as it was."""
        device = job.device
        meta = device.place if device.is_estimate else None
        handler = _DryRun(functools.cache(functools.partial(probe_for, job)))
        self.memory.renew()
        stream = interception.new_stream(self.memory, request.model, handler, meta)
        stream.runs_on_error = False
        try:
            with job.history.progress.shown(), request.snapshot().undone(), device.tracing():
                with interception.recording(stream, drives_sharding=True):
                    returned = request.selected()
                    roots = outputs.likely_roots(returned) or None
                traced = self.traced(stream, Cut("", roots=roots), job, has_recipes)
                del returned, roots
                return Traced(traced.piece, traced.match, traced.captures, {}, [])
        finally:
            traced = None  # type: ignore[assignment]
            stream.abandon()

    def _match(self, captures: Captures, piece: Any, job: Job) -> Match:
        match = captures.find(piece)
        if match is not None:
            return match
        is_brief = job.is_waited_for and len(piece.calls) >= _MANY_CALLS
        try:
            with job.history.progress.shown():
                probe = probe_for(job, not captures.has_similar(piece), is_brief)
                match = captures.capture(piece.frozen(), *probe)
        except (CaptureError, BudgetError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # If the fault is the model's own, running its calls will raise it again.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise FailedCall(f"fails without real data ({cause})", error, Origin()) from error
        job.history.captures += 1
        if captures.fixed_shapes and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"autoremat has to trace {Origin()} again for each new shape, because "
                f"{captures.fixed_shapes}. Padding to a few lengths keeps that cheap.",
                stacklevel=1,
            )
        return match


def _held(piece: OpenPiece) -> dict[Ref, torch.Tensor]:
    """Young garbage, such as the cycles that torch's pytree leaves, must not make a new ending."""
    refs = tuple(piece.held())
    if all(ending.outputs != refs for ending in piece.site.outcomes or ()):  # type: ignore[attr-defined]
        gc.collect(1)
    return piece.held()


def _captures(piece: Piece, ending: Ending) -> Captures:
    known = piece.site.outcomes = piece.site.outcomes or {}
    return known.get(ending) or known.setdefault(ending, Captures(ending))  # type: ignore[no-any-return]


def _refs(tensors: Any) -> frozenset[Ref]:
    return frozenset(note[1] for note in map(note_of, tensors) if note is not None)


class _DryRun(Handler):
    """Runs nothing of the model's. Calls on the batch alone may run."""

    def run(self, stream: Stream, cut: Cut) -> None:
        if not stream.piece.is_light:
            super().run(stream, cut)
        stream.run_eagerly()
