"""The calls that make up one step and share its budget.

A step begins at the first call that needs gradients, and ends with the backward pass that consumes
it. One call of the model can run as a program. Any other call runs on the tape.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import Device
from autoremat.ir.spec import leaves
from autoremat.passes.capture import template
from autoremat.passes.lowering.lower import loss_room
from autoremat.runtime.outside import Need, Outside
from autoremat.runtime.program import Run
from autoremat.runtime.tape.tape import Tape

_CONSTANT_COPIES = 2
"""A loss on a teacher's logits scales them, and then takes their softmax."""


def room_for_constants(returned: Any) -> int:
    """What a loss may make of the outputs that need no gradient, which are not followed."""
    tensors = leaves(template.fields(returned) or returned, torch.Tensor)
    constants = (t for t in tensors if t.is_floating_point() and not t.requires_grad)
    return _CONSTANT_COPIES * sum(t.nbytes for t in constants if live.is_dense(t))


class Calls:
    def __init__(self, device: Device, on_end: Callable[[Calls], None]) -> None:
        self.device, self.measured_peak = device, device.watch()
        self._on_end: Callable[[Calls], None] | None = on_end
        self.tape: Tape | None = None
        self.program: Callable[[], Run | None] = lambda: None
        self.plan: Any = None
        """The program's."""
        self.size = 0
        """The bytes of the first call's tensors."""
        self.is_crowded = False
        """Whether the program had to give up what it kept."""
        self.has_guests = self.is_in_backward = self.has_had_a_backward = False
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

    def count(self, only_large: bool = False) -> int:
        """The calls whose graphs are alive. A large one is of a module that has others inside."""
        return sum(
            alive() is not None and is_large >= only_large for alive, is_large in self._calls
        )

    @property
    def tape_bytes(self) -> int:
        return 0 if self.tape is None else max(self.tape.store.live[0] - self._program_bytes, 0)

    def add_program(self, run: Run, plan: Any) -> None:
        self.program, self.plan = weakref.ref(run), plan
        self._calls.append((self.program, True))
        run.on_backward = self._on_program_backward
        self._since = compat.last_sequence_number()
        if self.tape is not None:
            self.tape.stop_recording()

    def share_with_program(self, is_large: bool) -> None:
        """Count what the program holds in the tape's memory, and let the tape take that away."""
        run, tape = self.program(), self.tape
        if run is None or tape is None or self._program_bytes:
            return
        self._program_bytes = run.held_bytes()
        tape.store.live[0] += self._program_bytes
        tape.store.shed = weakref.WeakMethod(self._shed)
        if is_large and 2 * self.plan.solution.peak > tape.store.allowed:
            tape.store.live[0] -= self._shed()

    def admit_guest(self) -> None:
        """No plan has left room for a call of another model."""
        self.has_guests |= self.count() > 0
        if self.tape is None:
            self._shed()

    def run_on_tape(self, forward: Callable[[], Any], is_large: bool) -> Any:
        assert self.tape is not None
        self.tape.on_backward_end = weakref.WeakMethod(self._on_tape_backward_end)
        returned, graph = self.tape.call(forward, self._since)
        self._since = compat.last_sequence_number()
        self._calls = [call for call in self._calls if call[0]() is not None]
        self._calls.append((weakref.ref(graph), is_large))
        return returned

    def follow(self, returned: Any) -> None:
        """Watch what the code after a call makes of its outputs, unless they have the loss."""
        roots = [root for root in template.likely_roots(returned) if root.dim()]
        parts = (part for root in roots for part in live.parts(root))
        seeds = [(self.device.footprint(part.nbytes), part.dtype) for part in parts]
        wide, passing = loss_room(seeds)
        solution = None if self.plan is None else self.plan.solution
        if wide and (solution is None or 2 * solution.peak > solution.budget):
            self._wide, self._usual = wide, wide + passing + sum(nbytes for nbytes, _ in seeds)
            self.outside = self.outside or Outside(self.device, self._make_room)
            self.outside.follow(roots)

    def _make_room(self, need: Need) -> None:
        self.copies = max((need.passing - self._usual) / self._wide, self.copies)
        if self.tape is not None:
            self.tape.expect(need.lasting, need.passing)
            if need.is_open_ended and self.tape.store.guide is None:
                self.tape.store.make_room(self.tape.store.allowed // 2, 0, is_guess=True)
        elif self.plan is not None:
            loss, solution = self.plan.job.loss, self.plan.solution
            more = (self.copies - loss.copies) * self._wide + need.lasting - loss.lasting
            if more > solution.budget - solution.peak or (need.is_open_ended and not loss.copies):
                self._shed()

    def end(self) -> None:
        if self.outside is not None:
            self.outside.end()
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            on_end(self)

    def _shed(self) -> int:
        run = self.program()
        freed = run.shed() if run is not None and self.plan.can_resume else 0
        self._program_bytes = max(self._program_bytes - freed, 0)
        self.is_crowded |= freed > 0
        return freed

    def _on_program_backward(self) -> None:
        self.has_had_a_backward, self.is_in_backward = self.is_in_backward, True
        if self.outside is not None:
            self.outside.end()
        live.at_end_of_backward(self.end)

    def _on_tape_backward_end(self, has_made_a_graph: bool) -> None:
        if not has_made_a_graph:
            self.end()
