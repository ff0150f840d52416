"""The step that is under way: its pieces, its tape, and the memory that they share.

A step begins at the first call that needs gradients, and ends with the backward pass that consumes
it. A `within` block is one step, however many backward passes it has.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import Device
from autoremat.engine.interrupts import Guard
from autoremat.engine.meter import Meter
from autoremat.ir.spec import leaves
from autoremat.passes.capture import outputs
from autoremat.passes.capture.captures import Match
from autoremat.passes.lowering.lower import loop_scalars, loss_room
from autoremat.planning.plan import Plan
from autoremat.runtime.outside import Need, Outside
from autoremat.runtime.program import ProgramRun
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
    outside_loss: int = 0
    """What that code adds from the piece's end on."""
    unplanned: int = 0
    """The step's, when the piece was planned."""
    run: Callable[[], ProgramRun | None] = lambda: None
    resumed: Plan | None = None
    """The plan for its backward, if that has started from other outputs than expected."""
    eager_peak: int = 0
    """The most that was held outside all plans, from its end on."""

    @property
    def reported(self) -> Plan:
        return self.resumed or self.plan

    @property
    def is_trained(self) -> bool:
        return any(self.match.capture.differentiable_outputs)


class OpenStep:
    """It lives as long as one of the step's autograd graphs does, or a stream of it is open."""

    def __init__(self, device: Device, on_end: Callable[[OpenStep], None], is_block: bool) -> None:
        self.device, self.measured_peak, self.is_block = device, device.watch(), is_block
        self._on_end: Callable[[OpenStep], None] | None = on_end
        self._guard = Guard.shared()
        self.meter = Meter(device, self.make_room, self.free_up)
        self.parts: list[Part] = []
        self.tape: Tape | None = None
        self.budget: int | None = None
        """In bytes, once that is known."""
        self.peak = 0
        """By the plans and the meter."""
        self.size = 0
        """The bytes of the first call's tensors."""
        self.calls = 0
        """In its pieces."""
        self.captures = 0
        """How many there had been when it began."""
        self.is_crowded = False
        """Whether a program had to give up what it kept."""
        self.has_guests = self.is_in_backward = self.has_warned = False
        self.waiting = 0
        """The bytes of the gradients that will wait for earlier pieces during a later one's."""
        self.unplanned = 0
        """The most that a hook, or a call that has run by itself, will take in the backward."""
        self.streams = 0
        """How many are open."""
        self._calls: list[tuple[Callable[[], object], bool]] = []
        self._since = compat.last_sequence_number()
        self._program_bytes = 0
        self.outside: Outside | None = None
        self.copies = 0.0
        """By how many copies of the outputs the loss has outgrown the usual room for it."""
        self._wide = self._usual = 0

    @property
    def is_open(self) -> bool:
        """A step whose outputs have all gone, or whose backward has failed, is over too."""
        has_failed = self.is_in_backward or (self.tape is not None and self.tape.store.in_backward)
        return self._on_end is not None and not has_failed and self.count() > 0

    @property
    def runs(self) -> list[ProgramRun]:
        """Those that a backward pass has yet to free."""
        found = (part.run() for part in self.parts)
        return [run for run in found if run is not None and not run.is_over]

    def count(self, only_large: bool = False) -> int:
        """The calls whose graphs are alive. A large one is of a module that has others inside."""
        return sum(
            alive() is not None and is_large >= only_large for alive, is_large in self._calls
        )

    def held_bytes(self, but: ProgramRun | None = None, given: Sequence[Any] = ()) -> int:
        """What the step holds now, other than one run and the gradients that it was `given`."""
        storages = self.meter.storages().union(*(run.storages() for run in self.runs))
        if but is not None and storages:
            storages -= {*but.storages(), *(g.untyped_storage() for g in given if g is not None)}
        on_tape = 0 if self.tape is None else self.tape.store.live[0] - self._program_bytes
        return self.meter.bytes_of(storages) + max(on_tape, 0)

    def add_part(self, part: Part, run: ProgramRun) -> None:
        part.run, self._since = weakref.ref(run), compat.last_sequence_number()
        self.parts.append(part)
        self._calls.append((part.run, True))
        if self.tape is not None:
            self.tape.stop_recording()

    def share_with_programs(self, is_large: bool) -> None:
        """Count what the programs hold in the tape's memory, and let the tape take that away."""
        tape = self.tape
        if tape is None or self._program_bytes or not (self.parts or self.meter.at_most):
            return
        self.tape = None
        self.tape, self._program_bytes = tape, self.held_bytes()
        tape.store.live[0] += self._program_bytes
        tape.store.shed = weakref.WeakMethod(self.shed)
        peaks = (part.plan.solution.peak for part in self.parts)
        if is_large and 2 * max(peaks, default=0) > tape.store.allowed:
            tape.store.live[0] -= self.shed()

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

    def expect_loss(self, returned: Any) -> None:
        """A call has ended after a cut, so no plan has left room for a loss on its outputs."""
        if self.tape is None and self.parts and self.parts[-1].plan.job.is_loss_seen:
            self.make_room(self._loss_room(returned)[2])

    def follow(self, returned: Any) -> None:
        """Watch what the code after a call makes of its outputs, unless they have the loss."""
        roots, wide, usual = self._loss_room(returned)
        solution = self.parts[-1].plan.solution if self.parts else None
        if wide and (solution is None or 2 * solution.peak > solution.budget):
            self._wide, self._usual = wide, usual
            self.outside = self.outside or Outside(self.device, self._make_room_outside)
            self.outside.follow(roots)

    def shed(self) -> int:
        """Have the programs let go of all that they can recompute, and say how many bytes."""
        runs = (part.run() for part in self.parts if part.plan.can_resume)
        freed = sum(run.shed() for run in runs if run is not None)
        self._program_bytes = max(self._program_bytes - freed, 0)
        self.is_crowded |= freed > 0
        return freed

    def free_up(self, nbytes: int, planned: int | None = None) -> None:
        """`planned` is a plan's own budget, for a step that has none in bytes."""
        budget = planned if self.budget is None else self.budget
        if self.runs and budget is not None and self.held_bytes() + nbytes > budget:
            self.shed()

    def on_backward(self) -> None:
        """A program's backward pass begins."""
        if self.outside is not None:
            self.outside.end()
        if not (self.streams or self.is_in_backward):
            self.is_in_backward = True
            live.at_end_of_backward(self.end)

    def end(self) -> None:
        if self.outside is not None:
            self.outside.end()
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            on_end(self)

    def _loss_room(self, returned: Any) -> tuple[list[torch.Tensor], int, int]:
        """The outputs that are no loss yet, a copy of them in bytes, and all that a loss takes."""
        roots = [root for root in outputs.likely_roots(returned) if root.dim()]
        parts = (part for root in roots for part in live.parts(root))
        seeds = [(self.device.footprint(part.nbytes), part.dtype) for part in parts]
        wide, passing = loss_room(seeds)
        return roots, wide, wide + passing + sum(nbytes for nbytes, _ in seeds)

    def make_room(self, need: int) -> None:
        """An operator outside all plans is about to allocate so much."""
        last, need = self.parts[-1] if self.parts else None, need + loop_scalars(self.device)
        if last is not None:
            last.eager_peak = max(last.eager_peak, need)
        if self.runs or self.meter.at_most + need > self.peak:
            held = self.held_bytes()
            if self.budget is not None and held + need > self.budget and self.shed():
                held = self.held_bytes()
            self.peak = max(self.peak, held + need)

    def _make_room_outside(self, need: Need) -> None:
        self.copies = max((need.passing - self._usual) / self._wide, self.copies)
        if self.tape is not None:
            self.tape.expect(need.lasting, need.passing)
            if need.is_open_ended and self.tape.store.guide is None:
                self.tape.store.make_room(self.tape.store.allowed // 2, 0, is_guess=True)
        elif self.parts:
            loss, solution = self.parts[-1].plan.job.loss, self.parts[-1].plan.solution
            more = (self.copies - loss.copies) * self._wide + need.lasting - loss.lasting
            if more > solution.budget - solution.peak or (need.is_open_ended and not loss.copies):
                self.shed()

    def _on_tape_backward_end(self, has_made_a_graph: bool) -> None:
        if not (has_made_a_graph or self.streams):
            self.end()
