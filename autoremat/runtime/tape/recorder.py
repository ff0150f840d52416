"""`record`: writes down a step on the tape for the planner."""

from __future__ import annotations

import dataclasses
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autoremat import compat
from autoremat.compat import live
from autoremat.passes.capture import sources
from autoremat.passes.lowering.recording import TURN, Event, Made, Recording
from autoremat.planner.constraints import Reserve
from autoremat.planner.problem import Op
from autoremat.runtime.tape.notes import Value
from autoremat.runtime.tape.store import Block, Store
from autoremat.values.costed import Label
from autoremat.values.errors import Origin

_MOST_FRAMES = 16


def label(tensor: torch.Tensor) -> Label:
    return Label(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


class Recorder:
    def __init__(self, store: Store, names: Mapping[nn.Module, str]) -> None:
        """Modules that are not in `names` are named as they turn up."""
        places = tuple(device.name for device in store.devices)
        self.recording = Recording(places if len(places) > 1 else ())
        self.modules, self._names = [""], dict(names)
        self._made: list[int] = []
        """Since the last event."""
        self._owned: dict[int, Block] = {}
        """The storages that can be recomputed, while Python has yet to let go of them."""
        self._origins: dict[int | None, Origin] = {}
        self.unpacked: list[tuple[int | None, int | None]] = []
        """What autograd's nodes have been handed, and hold until they are done."""
        store.on_free = self.freed

    def call_module(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if module not in self._names and len(self.modules) == 1 and not self.modules[0]:
            kind = type(module).__name__
            kind += "'" * sum(name.rstrip("'") == kind for name in self._names.values())
            self._names = {m: name for name, m in module.named_modules(prefix=kind)} | self._names
        self.modules.append(self._names.get(module, self.modules[-1]))
        try:
            return call(module, *args, **kwargs)
        finally:
            self.modules.pop()

    def made(self, block: Block, tensor: torch.Tensor | None) -> None:
        """A storage, or a new version of one, that the next event makes."""
        storages, value = self.recording.storages, block.value
        block.number = len(storages)
        self._made.append(block.number)
        storages.append(Made(block.size, block.pool, tensor if tensor is None else label(tensor)))
        if value is not None:
            value.number, storages[-1].key = block.number, value.key
            if value.node is not None:
                self._owned[block.number] = block

    def freed(self, block: Block, later: int = 0) -> None:
        """`later` events from now."""
        if block.number is not None:
            made = self.recording.storages[block.number]
            count = len(self.recording.events) + max(later, block.number in self._made)
            made.freed = count if made.freed is None else made.freed
            self._owned.pop(block.number, None)

    def hand_over(self, value: Value) -> None:
        self.unpacked.append((compat.running_sequence_number(), value.number))

    def look(self) -> None:
        """Find the storages that only the tape still holds."""
        for block in list(self._owned.values()):
            storage = block()
            if storage is not None and not live.is_shared(storage):
                self.freed(block)

    def event(
        self,
        op: Op,
        reads: Iterable[Value | None] = (),
        tick: int | None = None,
        inputs: Sequence[torch.Tensor] = (),
        reuses: Value | None = None,
    ) -> None:
        made, self._made, storages = tuple(self._made), [], self.recording.storages
        running = None if op.recomputable or not self.unpacked else compat.running_sequence_number()
        self.unpacked = [held for held in self.unpacked if held[0] == running or op.recomputable]
        numbers = [value.number for value in reads if value is not None]
        numbers += (number for node, number in self.unpacked if node == running is not None)
        known = tuple(dict.fromkeys(n for n in numbers if n is not None and n not in made))
        old = None if reuses is None else reuses.number
        is_same = old in known and made and storages[old].size == storages[made[0]].size  # type: ignore[index]
        op = dataclasses.replace(op, reads=known, makes=made, reuses=(old,) if is_same else ())  # type: ignore[arg-type]
        self.recording.events.append(Event(op, self._origin(), (*map(label, inputs),), tick))

    def turn(self) -> None:
        self.look()
        self.event(Op(TURN, 0.0, recomputable=False))

    def reserve(self, size: int, start: int, stop: int | None, cause: str) -> None:
        if size > 0:
            self.recording.reserves.append(Reserve(size, start, stop, cause))

    def _origin(self) -> Origin:
        running = compat.running_sequence_number()
        if running is not None and len(self.modules) == 1:
            return self._origins.get(running, Origin())
        frame: types.FrameType | None = sys._getframe(3)
        for _ in range(_MOST_FRAMES):
            if frame is None or not sources.is_framework(frame):
                break
            frame = frame.f_back
        source = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        origin = Origin(self.modules[-1], source)
        self._origins.setdefault(compat.last_sequence_number(), origin)
        return origin
