"""Starts a piece's program while Python is still walking its calls, so the device need not wait.

It bets that the piece repeats the last step's. Each stage of the forward is launched once Python
has gone past it by the same calls. A stage changes nothing outside the step, so if the stream then
turns elsewhere, its results are dropped and the generators are put back.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from autoremat import compat
from autoremat.devices import randomness
from autoremat.engine.open_step import Part
from autoremat.passes.capture.piece import Ref, Signature, Site
from autoremat.planning.offload import pool_of
from autoremat.planning.plan import Plan
from autoremat.runtime.program import initial_state
from autoremat.stream.pending import OpenPiece

_LONGEST_PAUSE = 256


@dataclass(frozen=True, eq=False)
class Path:
    """The first piece of a stream, without its tensors."""

    signatures: list[Signature]
    sites: list[Site]
    coefficients: list[Any]
    held: list[Ref]
    reason: str

    @classmethod
    def of(cls, piece: OpenPiece, reason: str) -> Path:
        signatures, sites = [c.signature for c in piece.calls], [c.site for c in piece.calls]
        return cls(signatures, sites, _coefficients(piece), [*piece.held()], reason)


class Prediction:
    """The path that a model's streams have been taking. After a lost bet it waits, ever longer."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.part: Part | None = None
        self._pause = self._next_pause = 0

    @property
    def is_trusted(self) -> bool:
        return self.part is not None and self._pause <= 0

    def note(self, path: Path, part: Part | None, was_lost: bool) -> None:
        """`part` is None if the piece could not start early."""
        if was_lost:
            self._pause = self._next_pause = min(2 * self._next_pause + 1, _LONGEST_PAUSE)
        else:
            self._pause -= 1
        self.path, self.part = path, part


class EarlyStart:
    """The stages of one program that have run ahead of its piece's cut."""

    def __init__(self, path: Path, part: Part, plan: Plan) -> None:
        self.path, self.part, self.plan, self.program = path, part, plan, plan.program()
        self.state: dict[str, Any] = {}
        self.stages = 0
        self._checked = 0
        """The calls that are known to be the path's."""
        self._before: dict[torch.Generator, bytes] = {}

    @property
    def next_input(self) -> int | None:
        """The input whose first use shows that Python has gone past the next stage."""
        stages = self.program.stages
        return stages[self.stages][0] if self.stages < len(stages) else None

    def follows(self, piece: OpenPiece) -> bool:
        """Whether the calls so far are those of the path."""
        path, start, count = self.path, self._checked, len(piece.calls)
        if count > len(path.sites) or (count and piece.site is not path.sites[count - 1]):
            return False
        self._checked, varying = count, self.part.match.capture.coefficients
        pairs = enumerate(zip(_coefficients(piece), path.coefficients, strict=False))
        is_same = all(now == then or at in varying for at, (now, then) in pairs)
        return (
            is_same and [c.signature for c in piece.calls[start:]] == path.signatures[start:count]
        )

    def ends_alike(self, piece: OpenPiece, reason: str) -> bool:
        is_whole = len(piece.calls) == len(self.path.sites) and reason == self.path.reason
        return is_whole and self.follows(piece) and [*piece.held()] == self.path.held

    def launch(self, piece: OpenPiece) -> bool:
        """Run the stages that Python has gone past. False if they cannot be used."""
        program, match = self.program, self.part.match
        for generator in set(program.generators.values()):
            state = randomness.fingerprint(generator)
            self._before.setdefault(generator, piece.states.get(generator, state))
            if piece.states.setdefault(generator, state) != state:
                return False
        names = match.capture.coefficients
        numbers = {names[at]: piece.extras[at] for at in names if at < len(piece.extras)}
        fresh = initial_state(match, program, piece.inputs, pool_of(self.plan.job), self.state)
        self.state |= fresh | numbers
        try:
            with torch.no_grad(), compat.no_autocast():
                while (first := self.next_input) is not None and first < len(piece.inputs):
                    self.stages += 1
                    program.stages[self.stages - 1][1].run(self.state)
        except Exception:  # If the fault is real, it comes again at the cut, in its place.
            return False
        finally:
            piece.states |= {g: randomness.fingerprint(g) for g in self._before}
        return True

    def undo(self, piece: OpenPiece) -> None:
        self.state = {}
        for generator, state in self._before.items():
            if randomness.fingerprint(generator) == piece.states[generator]:
                randomness.set_state(generator, state)
            piece.states[generator] = state


def _coefficients(piece: OpenPiece) -> list[Any]:
    return [extra.hex() if type(extra) is float else None for extra in piece.extras]
