"""Runs the start of a piece's program while Python is still making the piece's calls.

It bets that the piece repeats the last step's. A stage of the forward is launched once Python has
gone past it by the same calls, so that the device need not wait. Where Python reads a value, the
stages up to there give it, and the piece goes on under the same plan. A stage changes nothing
outside the step, so if the stream then turns elsewhere, its results are dropped and the generators
are put back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autoremat import compat
from autoremat.devices import Device
from autoremat.engine.open_step import OpenStep, Part
from autoremat.engine.preview import Preview
from autoremat.engine.sharing import MARGIN
from autoremat.passes.capture import reads
from autoremat.passes.capture.capture import Capture
from autoremat.passes.capture.piece import Ref, Signature, Site
from autoremat.planning.offload import pool_of
from autoremat.planning.plan import Plan
from autoremat.runtime.program import initial_state
from autoremat.stream.pending import OpenPiece, note_of
from autoremat.stream.rules import READS
from autoremat.stream.stream import NO_INPUT, Stream

_LONGEST_PAUSE = 256
_MOST_PREVIEWS, _REPAID = 3.0, 0.25
"""A step with a preview runs its forward twice. Each step that a plan serves earns some back."""
_MOST_READS = 256


@dataclass(frozen=True, eq=False)
class Path:
    """The first piece of a step, without its tensors."""

    signatures: list[Signature]
    sites: list[Site]
    coefficients: list[Any]
    held: list[Ref]
    reason: str

    @classmethod
    def of(cls, piece: OpenPiece, reason: str) -> Path:
        signatures, sites = [c.signature for c in piece.calls], [c.site for c in piece.calls]
        return cls(signatures, sites, _coefficients(piece), [*piece.held()], reason)

    def reads_at(self, position: int) -> bool:
        following = self.signatures[position : position + 1]
        return any(signature.func is reads.python_reads for signature in following)


class Prediction:
    """The path that a model's steps have been taking. After a lost bet it waits, ever longer."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.part: Part | None = None
        self.is_clear = False
        """Whether the piece's stages can run ahead."""
        self.is_split = False
        """Whether the path ends at a read, in a step that would gain from having one plan."""
        self.is_merged = False
        """Whether a piece has gone on after a read."""
        self.peak = 0
        """Of the last step, which stands for a budget that is not known until the step is."""
        self.previews = 0.0
        self.pause = self._next_pause = 0

    def note_bet(self, was_lost: bool) -> None:
        if was_lost:
            self.pause = self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
        else:
            self.pause -= 1

    def note_step(self, step: OpenStep) -> None:
        trained = [part for part in step.parts if part.is_trained]
        is_tight = 2 * step.ledger.peak > (step.ledger.budget or 0)
        self.is_split = is_tight and len(trained) > 1 and step.parts[0].cut.reason == READS
        self.peak = step.ledger.peak


class EarlyStart:
    """All that has run ahead of the cut of a step's first piece. Each stream has one."""

    def __init__(
        self, prediction: Prediction, step: OpenStep, plan_again: Callable[[Part], Plan]
    ) -> None:
        self._prediction, self._step, self._plan_again = prediction, step, plan_again
        self.plan: Plan | None = None
        """Given while the bet is on."""
        self.state: dict[str, Any] = {}
        self.stages = 0
        self._checked = 0
        """How many calls are known to be the path's."""
        self._is_lost = self._has_wasted = False
        self._preview: Preview | None = None
        self._reads = 0
        """How many the open piece has gone on after."""

    def watch(self, stream: Stream) -> None:
        """Have `stream` tell when it has got far enough for the next stage."""
        prediction = self._prediction
        if prediction.part is not None and prediction.is_clear and prediction.pause <= 0:
            stages = (self.plan or prediction.part.plan).program().stages[self.stages :]
            is_next = stages and stages[0].before is not None and not self._is_lost
            stream.watched_input = stages[0].before if is_next else NO_INPUT  # type: ignore[assignment]

    def launch(self, stream: Stream) -> None:
        """Run the stages that Python has gone past."""
        if self._run(stream.piece, to_read=False) is None:
            self.give_up(stream)
        self.watch(stream)

    def read(
        self, stream: Stream, tensors: Sequence[torch.Tensor], is_forced: bool
    ) -> Sequence[torch.Tensor] | None:
        """The values of these pending tensors, or None if the piece has to end for them.

        It goes on where it repeats a step that reads have split, or if it `is_forced` to.
        """
        prediction, piece = self._prediction, stream.piece
        path, follows = prediction.path, self._follows(piece)
        is_planned = follows and path is not None and path.reads_at(len(piece.calls))
        is_wanted = is_forced or self._reads or is_planned or (follows and prediction.is_split)
        is_planned = is_planned and prediction.is_clear
        if not is_wanted or not (is_planned or self._may_preview(piece, is_forced)):
            return None
        self._reads, prediction.is_merged = self._reads + 1, True
        stream.recorder.note(reads.signature(tuple(map(stream.recorder.kind, tensors))), tensors)
        if is_planned and (values := self._run(piece, to_read=True)) is not None:
            self.watch(stream)
            return values
        self.give_up(stream)
        if is_planned and not self._may_preview(piece, is_forced):
            return None
        return self._previewed(piece, tensors)

    def give_up(self, stream: Stream) -> None:
        """Drop what the stages have made."""
        stream.watched_input, self._is_lost = NO_INPUT, True
        if self.plan is not None:
            self._has_wasted, self.plan, self.state, self.stages = self.stages > 0, None, {}, 0
            stream.piece.rewind()

    def before_cut(self, stream: Stream, reason: str | None) -> None:
        """Undo all that has run, unless it is the start of the plan for a cut for this reason."""
        piece, path, part = stream.piece, self._prediction.path, self._prediction.part
        if self.plan is not None and path is not None and part is not None:
            step = self._step
            fits = step.ledger.held_bytes() <= part.held_before and step.unplanned <= part.unplanned
            is_whole = len(piece.calls) == len(path.sites) and reason == path.reason
            if fits and is_whole and self._follows(piece) and [*piece.held()] == path.held:
                return
        if piece.calls:
            self.give_up(stream)
        self._preview = None
        piece.rewind()

    def check_capture(self, stream: Stream, capture: Capture) -> None:
        """The same calls may end otherwise, as when their logits have since become a recipe."""
        part = self._prediction.part
        if self.plan is not None and part is not None and part.match.capture is not capture:
            self.give_up(stream)

    def path(self, piece: OpenPiece, reason: str, device: Device) -> Path | None:
        """Of a piece that ends here, unless nothing would be gained by a bet on it."""
        if self.plan is not None:
            return self._prediction.path
        is_useful = device.runs_apart or self._reads or reason == READS
        return Path.of(piece, reason) if is_useful else None

    def note(self, stream: Stream, path: Path, part: Part) -> None:
        """The piece has its plan, and is the one to bet on in the next step."""
        prediction, stages = self._prediction, part.plan.program().stages
        first, small = stages and stages[0].before, part.plan.solution.budget // MARGIN
        # The tensors of a read that the plan does not know would come on top of its stages.
        is_early = (n <= (first or 0) or size <= small for n, size in stream.peeks)
        prediction.path, prediction.part = path, part
        prediction.is_clear = bool(stages) and all(is_early)
        prediction.note_bet(self._has_wasted)
        if self._reads:
            prediction.previews = max(prediction.previews + (-_REPAID if self.plan else 1), 0)

    def _follows(self, piece: OpenPiece) -> bool:
        """Whether the calls so far are those of the path."""
        path, part, count = self._prediction.path, self._prediction.part, len(piece.calls)
        if path is None or part is None or self._is_lost or count > len(path.sites):
            return False
        start, self._checked, varying = self._checked, count, part.match.capture.coefficients
        pairs = enumerate(zip(_coefficients(piece), path.coefficients, strict=False))
        self._is_lost = (
            piece.site is not path.sites[count - 1]
            or any(now != then and at not in varying for at, (now, then) in pairs)
            or [call.signature for call in piece.calls[start:]] != path.signatures[start:count]
        )
        return not self._is_lost

    def _run(self, piece: OpenPiece, to_read: bool) -> Sequence[torch.Tensor] | None:
        """Run stages, up to the next read if Python is there. None if they cannot be used."""
        part = self._prediction.part
        if part is None or not self._follows(piece):
            return None
        if self.plan is None:
            self.plan = self._plan_again(part)
            self.plan.make_room()
        program, capture = self.plan.program(), part.match.capture
        names, pool = capture.coefficients, pool_of(self.plan.job)
        self.state |= initial_state(part.match, program, piece.inputs, pool, self.state)
        self.state |= {names[at]: piece.extras[at] for at in names if at < len(piece.extras)}
        self.state |= capture.named_constants
        with (
            contextlib.suppress(Exception),  # If the fault is real, it comes again at the cut.
            piece.running_ahead(program.generators.values()),
            torch.no_grad(),
            compat.no_autocast(),
        ):
            for before, segment in program.stages[self.stages :]:
                if not to_read and (before is None or before >= len(piece.inputs)):
                    break
                self.stages += 1
                values: Sequence[torch.Tensor] = segment.run(self.state)
                if before is None:
                    return values
            return None if to_read else ()
        return None

    def _may_preview(self, piece: OpenPiece, is_forced: bool) -> bool:
        prediction, step = self._prediction, self._step
        if prediction.previews > _MOST_PREVIEWS or self._reads >= _MOST_READS:
            return False
        need = (self._preview or Preview()).need(piece, step.device)
        room = step.ledger.budget or (None if is_forced else prediction.peak)
        return need is not None and (room is None or step.ledger.held_bytes() + need <= room)

    def _previewed(
        self, piece: OpenPiece, tensors: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor] | None:
        preview = self._preview = self._preview or Preview()
        self._step.ledger.make_room(preview.need(piece, self._step.device) or 0)
        with contextlib.suppress(Exception):  # If the fault is real, it comes again at the cut.
            preview.run(piece)
            for value in preview.values.values():
                self._step.ledger.add(value)
            return [preview.values[note[1]] for note in map(note_of, tensors) if note]
        return None


def _coefficients(piece: OpenPiece) -> list[Any]:
    return [extra.hex() if type(extra) is float else None for extra in piece.extras]
