"""Counts all the bytes of one step: its programs', its tape's, and those of code outside both."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import dtensors, live
from autoremat.devices import Device, beside
from autoremat.devices.homes import residents
from autoremat.ir import operators
from autoremat.ir.spec import substitute
from autoremat.passes.lowering.reserves import loop_scalars
from autoremat.runtime.program import ProgramRun
from autoremat.runtime.tape import demands
from autoremat.runtime.tape.notes import Storage, dense_parts
from autoremat.runtime.tape.tape import Tape

_SELECTIONS = frozenset({"index", "masked_select", "nonzero", "_unique2"})
"""Their sizes depend on data, but are at most about their operands'."""
_NOTABLE = 0.002
"""A smaller share of the budget is within the allocator's rounding, and not worth a new plan."""


class Ledger(live.QuickMode, live.Transparent):
    """As a mode, it makes room for each operator that no plan has, and counts its results.

    It has no finalizers, in which a Ctrl-C would be lost.
    """

    def __init__(self, device: Device, budget: int | None) -> None:
        super().__init__()
        self.device, self.budget = device, budget
        """In bytes, once that is known."""
        self.watch, self.peak = device.watch(), 0
        self._residents = residents(device.place)
        self._stayed = self._residents.nbytes
        """The bytes of the parked weights that earlier steps have left on the device."""
        self.reached = 0
        """As `peak`, without the backward passes that its plans foresee."""
        self.measuring_peak = 0
        """The most that the step has held while an operator was measured for its plans."""
        self.tape: Tape | None = None
        self.is_crowded = False
        """Whether a program has had to give up what it kept."""
        self.is_outside = False
        """Whether a call has returned, and the code after it is being followed."""
        self.since = 0
        """The number of the last autograd node from before that."""
        self.largest = 0
        """The most that one operator has taken."""
        self.passing = 0
        """The most that code outside all plans has added since the latest program's forward."""
        self._runs: list[tuple[weakref.ref[ProgramRun], bool]] = []
        self.losses: weakref.WeakSet[ProgramRun] = weakref.WeakSet()
        """The runs of losses on recipes. The step's plans have left room for what they keep."""
        self._in_programs: dict[int, int] | None = None
        """The sizes of their storages, which stay the same while a loss is followed."""
        self._storages: list[weakref.ref[Storage]] = []
        self._loose = self._loose_before = self._lent_to_tape = 0
        self._weights: dict[int, int] = {}
        """The bytes of the gradients that a loss's own weights will get."""
        self._scratch: weakref.WeakSet[Storage] = weakref.WeakSet()
        """What a custom function in the loss works on, and may have made where nobody saw it."""

    @property
    def runs(self) -> list[ProgramRun]:
        """Those that a backward pass has yet to free."""
        found = (run() for run, _ in self._runs)
        return [run for run in found if run is not None and not run.is_over]

    def add_run(self, run: ProgramRun, can_shed: bool, peak: int) -> None:
        self._runs.append((weakref.ref(run), can_shed))
        self._in_programs = None
        self._loose_storages()
        self.peak, self.passing, self._loose_before = max(self.peak, peak), 0, self._loose

    def add(self, tensor: torch.Tensor) -> None:
        """Count its memory until that is freed."""
        for part in live.parts(dtensors.local(tensor)):
            self._storages.append(weakref.ref(storage := part.untyped_storage()))
            self._loose += sum(self._sizes([storage]).values())

    def discard(self, tensor: torch.Tensor) -> None:
        """Only for the latest one."""
        if self._storages and self._storages[-1]() is tensor.untyped_storage():
            self._storages.pop()

    def held_bytes(self, but: ProgramRun | None = None, given: Sequence[Any] = ()) -> int:
        """What the step holds now, other than one run and the gradients that it was `given`."""
        sizes = self._in_programs if self.is_outside and but is None else None
        if sizes is None:
            sizes = self._sizes(s for run in self.runs if run is not but for s in run.storages())
            self._in_programs = sizes if self.is_outside else None
        sizes = sizes | self._sizes(self._loose_storages())
        if but is not None and sizes:
            own = (*but.storages(), *(g.untyped_storage() for g in given if g is not None))
            sizes = {key: sizes[key] for key in sizes.keys() - map(id, own)}
        on_tape = 0 if self.tape is None else self.tape.store.live[0] - self._lent_to_tape
        return sum(sizes.values()) + max(on_tape, 0)

    def unseen_bytes(self, counted: int = 0) -> int:
        """What the allocator has given out since the step began, beyond all that is counted here
        and `counted`. Its peak does not show that while an earlier, higher one stands."""
        held = self.watch.held()
        self.peak = max(self.peak, held)
        counted += self._residents.nbytes - self._stayed if not self.device.is_host else 0
        unseen = held - counted - self.held_bytes() if held > counted else 0
        return unseen if unseen > _NOTABLE * max(self.budget or 0, self.peak) else 0

    def make_room(self, need: int, reserved: int = 0) -> None:
        """Code outside all plans is about to allocate so much. They have `reserved` a part."""
        self.free_up(need + loop_scalars(self.device))
        self._note(need, need - reserved)

    def free_up(self, nbytes: int, planned: int | None = None) -> None:
        """As `make_room`, for a guess. `planned` is a plan's budget, for a step that has none."""
        budget = planned if self.budget is None else self.budget
        nbytes += self.scratch_bytes() if self._scratch else 0
        if self._residents.shelves and budget is not None:
            self._residents.trim(budget - self.held_bytes() - nbytes)
        if self.tape is not None and self.is_outside:
            self._loose_storages()
            self.tape.expect(sum(self._weights.values()), self._loose - self._loose_before + nbytes)
        elif self.runs and budget is not None and self.held_bytes() + nbytes > budget:
            self.shed()

    def measuring(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, measuring an operator shares the budget with the step."""
        return beside.step(
            beside.Step(self.held_bytes, self.free_up, self._note_measuring, self.budget)
        )

    def _note_measuring(self, nbytes: int) -> None:
        self.measuring_peak = max(self.measuring_peak, self.held_bytes() + nbytes)

    def shed(self, but: ProgramRun | None = None) -> int:
        """Have the programs let go of all that they can recompute, and say how many bytes."""
        runs = (run() for run, can_shed in self._runs if can_shed)
        freed = sum(run.shed() for run in runs if run is not None and run is not but)
        self._lent_to_tape = max(self._lent_to_tape - freed, 0)
        self.is_crowded, self._in_programs = self.is_crowded or freed > 0, None
        return freed

    def share_with_tape(self, sheds: bool) -> None:
        """Have the tape count what the programs hold, and let it take that away."""
        tape = self.tape
        if tape is None or self._lent_to_tape or not (self._runs or self._loose):
            return
        self.tape = self._in_programs = None
        self.tape, self._lent_to_tape = tape, self.held_bytes()
        self._loose_before = self._loose
        tape.store.live[0] += self._lent_to_tape
        tape.store.shed = weakref.WeakMethod(self.shed)
        if sheds:
            tape.store.live[0] -= self.shed()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if types and dtensors.is_inferring_shapes():
            return func(*args, **kwargs)
        if types and any(map(live.has_own_dispatch, types)):
            return NotImplemented  # The subclass comes back with its plain tensors.
        if demands.traits(func).is_free:
            return func(*args, **kwargs)
        with compat.no_torch_function():
            given = dense_parts((args, kwargs))
            for weight in (x for x in given if x.requires_grad and live.is_weight(x)):
                self._weights[id(weight.untyped_storage())] = weight.nbytes
            unseen = self.scratch_bytes(given) if self.is_outside else 0
            need, workspace = self._need(func, args, kwargs, given)
            self.largest = max(self.largest, need)
            self.free_up(need + loop_scalars(self.device))
            before = self._loose
            returned = func(*args, **kwargs)
            old = {part.untyped_storage() for part in given}
            for part in (p for p in dense_parts(returned) if p.untyped_storage() not in old):
                self.add(part)
            self._note(workspace, max(need - (self._loose - before), workspace) + unseen)
        return returned

    def scratch_bytes(self, given: Sequence[torch.Tensor] = ()) -> int:
        """Room for a custom function's other operands, which now include `given`, and for as much
        again. They may be older than the step, so `peak` is without them."""
        if given and live.is_in_custom_function():
            self.held_bytes()
            known = {*(self._in_programs or ()), *map(id, self._loose_storages())}
            known.update(self.tape.store.blocks if self.tape else ())
            storages = (part.untyped_storage() for part in given if not live.is_weight(part))
            self._scratch.update(storage for storage in storages if id(storage) not in known)
        return 2 * sum(self._sizes(self._scratch).values())

    def _note(self, passing: int, to_reserve: int) -> None:
        """So much is taken now on top of what is held, and so much may be in another step."""
        scalars = loop_scalars(self.device)
        if self._runs or self.tape is not None or self._loose + passing + scalars > self.peak:
            kept = sum(run.held_bytes() for run in self.losses)
            self.reached = max(self.reached, self.held_bytes() + kept + passing + scalars)
            self.peak = max(self.peak, self.reached)
            added = self._loose - self._loose_before + to_reserve + scalars
            self.passing = max(self.passing, added)

    def _need(
        self, op: Any, args: Sequence[Any], kwargs: Any, given: Sequence[torch.Tensor]
    ) -> tuple[int, int]:
        """All that it may take, and its workspace. The first call of its kind is measured."""
        call, device = (args, kwargs), self.device
        if any(tensor.device != device.place for tensor in given if tensor.dim()):
            return demands.from_shapes(op, call, device)[0] or 0, 0
        key = op, device, repr(substitute(call, torch.Tensor, _layout))
        if (found := demands.known.get(key)) is None:
            # A plan leaves a loss little more than its results need, and some cannot be foreseen.
            made = demands.from_shapes(op, call, device)[0] if self.is_outside else None
            if self.is_outside and made is None and operators.name(op) not in _SELECTIONS:
                made = (self.budget or 0) // (1 if self.tape is None else 2)
            is_open = made is None or demands.traits(op).writes
            make_room = self.free_up if is_open else lambda _: self.free_up(made or 0)
            found = demands.demand(op, call, key, device, make_room)
            self._note(found.made + found.workspace, 0)
        # Other values may make more.
        return found.made * (1 + found.is_guess) + found.workspace, found.workspace

    def _loose_storages(self) -> set[Storage]:
        """Those that belong to no program, and that the tape has not counted since."""
        alive = {storage for each in self._storages if (storage := each()) is not None}
        if self.tape is not None and self._lent_to_tape == 0:
            alive = {storage for storage in alive if id(storage) not in self.tape.store.blocks}
        self._storages, self._loose = [*map(weakref.ref, alive)], sum(self._sizes(alive).values())
        return alive

    def _sizes(self, storages: Iterable[Storage]) -> dict[int, int]:
        counted = (s for s in storages if s.device.type == self.device.place.type)
        return {id(storage): self.device.footprint(storage.nbytes()) for storage in counted}


def _layout(tensor: torch.Tensor) -> object:
    return [(part.shape, part.stride(), part.dtype) for part in live.parts(tensor)]
