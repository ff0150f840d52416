"""The step that is under way: its pieces, its tape and its ledger.

A step begins at the first call that needs gradients, and ends with the backward pass that consumes
it. A `within` block is one step, however many backward passes it has.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import live, memory
from autoremat.engine import following, taping
from autoremat.engine.interrupts import Guard
from autoremat.engine.ledger import Ledger
from autoremat.ir.spec import leaves
from autoremat.passes.capture import outputs
from autoremat.passes.capture.captures import Match
from autoremat.passes.lowering.reserves import loss_room
from autoremat.planning.plan import Plan
from autoremat.runtime.program import ProgramRun
from autoremat.runtime.tape.notes import gone
from autoremat.runtime.tape.tape import Tape
from autoremat.stream.handler import Cut

_CONSTANT_COPIES = 2
"""A loss on a teacher's logits scales them, and then takes their softmax."""


def room_for_constants(returned: Any) -> int:
    """What a loss may make of the outputs that need no gradient, which are not followed."""
    tensors = leaves(outputs.fields(returned) or returned, torch.Tensor)
    constants = (t for t in tensors if t.is_floating_point() and not t.requires_grad)
    return _CONSTANT_COPIES * sum(t.nbytes for t in constants if live.is_dense(t))


@dataclass(eq=False)
class Part:
    """A piece that has been planned, as one part of a step."""

    key: Hashable
    """The same for the same piece at the same place in another step."""
    match: Match
    """Without its tensors."""
    plan: Plan
    nbytes: int
    """All that its calls allocate."""
    cut: Cut
    held_before: int = 0
    """By the step's earlier pieces."""
    outside: int = 0
    """What code that no stream sees holds throughout."""
    reserved: int = 0
    """What its plan leaves from its end on, for hooks and for gradients that wait."""
    guessed: tuple[int, int] = 0, 0
    """The lasting bytes and all the bytes that a loss on its outputs is taken to need."""
    unplanned: int = 0
    """The step's, when the piece was planned."""
    run: Callable[[], ProgramRun | None] = lambda: None
    resumed: Plan | None = None
    """The plan for its backward, if that has started from other outputs than expected."""
    passing: int = 0
    """The most that code outside all plans has added, between its end and the next piece."""

    @property
    def reported(self) -> Plan:
        return self.resumed or self.plan

    @property
    def is_trained(self) -> bool:
        return any(self.match.capture.differentiable_outputs)


class OpenStep:
    """It lives as long as one of the step's autograd graphs does, or a stream of it is open."""

    def __init__(self, ledger: Ledger, on_end: Callable[[OpenStep], None], is_block: bool) -> None:
        self.ledger, self.device, self.is_block = ledger, ledger.device, is_block
        self._on_end = on_end
        self._guard = Guard.shared()
        self.parts: list[Part] = []
        self.size = 0
        """The bytes of the first call's tensors."""
        self.calls = 0
        """In its pieces."""
        self.captures = 0
        """How many there had been when it began."""
        self.libraries = 0
        """What has been taken off its budget for their workspaces."""
        self.has_guests = self.is_in_backward = self.has_warned = self.has_ended = False
        self.waiting = 0
        """The bytes of the gradients that will wait for earlier pieces during a later one's."""
        self.unplanned = 0
        """The most that a hook, or a call that has run by itself, will take in the backward."""
        self.plain_peak = 0
        """The most that a piece without gradients would take, and all beside it, with no plan."""
        self._is_held = False
        self.streams = 0
        """How many are open."""
        self._calls: list[tuple[Callable[[], object], bool]] = []
        self._since = compat.last_sequence_number()

    def __del__(self) -> None:
        """A forward that no backward has followed may have gone over too."""
        if self.has_ended or self.has_warned:
            return
        peak, budget = self.ledger.reached, self.ledger.budget
        if self.tape is not None:
            peak, budget = max(peak, self.tape.store.peak), self.tape.store.allowed
        if budget and peak > budget + self.libraries:
            taping.warn_of_excess(peak, budget + self.libraries, taping.NOTHING_TO_DROP)

    @property
    def tape(self) -> Tape | None:
        return self.ledger.tape

    @property
    def is_open(self) -> bool:
        """A step whose outputs have all gone, or whose backward has failed, is over too."""
        has_failed = self.is_in_backward or (self.tape is not None and self.tape.store.in_backward)
        return not (self.has_ended or has_failed) and self.count() > 0

    def count(self, only_large: bool = False) -> int:
        """The calls whose graphs are alive. A large one is of a module that has others inside."""
        return sum(
            alive() is not None and is_large >= only_large for alive, is_large in self._calls
        )

    def add_part(self, part: Part, run: ProgramRun) -> None:
        self.note_passing()
        part.run, self._since = weakref.ref(run), compat.last_sequence_number()
        self.parts.append(part)
        self._calls.append((part.run, True))
        self.ledger.add_run(run, part.plan.can_resume, part.plan.solution.peak)
        if part.plan.solution.peak > (self.ledger.budget or math.inf):
            self.ledger.reached = max(self.ledger.reached, part.plan.forward_peak())
        if self.tape is not None:
            self.tape.stop_recording()

    def note_passing(self) -> None:
        if self.parts:
            self.parts[-1].passing = self.ledger.passing

    @contextlib.contextmanager
    def on_tape(self, is_large: bool) -> Iterator[list[Any]]:
        """Around a call on the tape. Put its result in the list."""
        assert self.tape is not None
        self.tape.on_backward_end = weakref.WeakMethod(self._on_tape_backward_end)
        with self.tape.calling(self._since) as given:
            yield given
        self._since = compat.last_sequence_number()
        self._calls = [call for call in self._calls if call[0]() is not None]
        self._calls.append((weakref.ref(given.pop()), is_large))

    def expect_loss(self, returned: Any, follows: bool) -> None:
        """A call has returned. What the code after it makes of its outputs may be followed."""
        roots = [root for root in outputs.likely_roots(returned) if root.dim()]
        parts = (part for root in roots for part in live.parts(root))
        seeds = [(self.device.footprint(part.nbytes), part.dtype) for part in parts]
        lasting, passing = loss_room(seeds)
        passing += lasting + sum(nbytes for nbytes, _ in seeds)
        plan = self.parts[-1].plan if self.parts and self.tape is None else None
        if plan is not None and self.parts[-1].cut.reason:
            self.ledger.make_room(passing)  # It has ended after a cut, so no plan has left room.
        elif plan is not None:
            self.parts[-1].guessed = lasting, passing
        tensors = leaves(outputs.fields(returned) or returned, torch.Tensor) if follows else ()
        trained = [tensor for tensor in tensors if tensor.requires_grad and tensor.dim()]
        if trained:
            following.start(self.ledger, trained)

    def on_backward(self) -> None:
        """A program's backward pass begins."""
        following.stop(self.ledger)
        if not (self.streams or self.is_in_backward):
            self.is_in_backward = True
            live.at_end_of_backward(self.end)

    def hold_open(self) -> None:
        """A hook calls the model. The step lasts until the backward pass that runs it is over."""
        if not self._is_held:
            self._is_held, self.streams = True, self.streams + 1
            live.at_end_of_backward(self._release)

    def _release(self) -> None:
        self._is_held, self.streams = False, self.streams - 1
        if not self.streams:
            self.end()

    def end(self) -> None:
        """Again after each later backward pass, such as that of a second loss."""
        following.stop(self.ledger)
        for device in self.tape.store.devices if self.tape else [self.device]:
            device.end_step()
        try:
            self._on_end(self)
        finally:
            self.has_ended, self.is_in_backward = True, False

    def _on_tape_backward_end(self, has_made_a_graph: bool) -> None:
        if not (has_made_a_graph or self.streams):
            self.end()


class StepsByThread:
    """Refers weakly to each thread's latest step. CUDA's backward threads get the latest of all."""

    def __init__(self) -> None:
        self._own = threading.local()
        self._latest: Callable[[], OpenStep | None] = gone

    def begin(self, step: OpenStep) -> None:
        self._own.step = self._latest = weakref.ref(step)

    def current(self) -> OpenStep | None:
        is_backward = memory.is_autograd_thread() and live.backward_number() >= 0
        return (self._latest if is_backward else getattr(self._own, "step", gone))()
