"""Writes plain `torch.save` files: one for each rank, or one state dict for the whole model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from autoremat.distributed.checkpoints import groups, manifest, naming
from autoremat.distributed.checkpoints.contents import MASTER, MODEL, Contents, Key, generator_state
from autoremat.distributed.checkpoints.rank_file import ALL_GENERATORS, file_name
from autoremat.distributed.checkpoints.values import fetch, size_of, write_file

Advance = Callable[[int], object]
Read = Callable[[Key], Any]


class _Slot(NamedTuple):
    """A tensor of one chunk. Tied names share a slot within a chunk, but not across chunks."""

    name: str
    stored: str
    is_repeat: bool

    def own(self, value: Any) -> Any:
        # An optimizer keeps the tensors that it loads, and would step a shared one twice.
        return copy.deepcopy(value) if self.is_repeat else value


def write(folder: Path, contents: Contents, advance: Advance) -> None:
    counted: set[Key] = set()
    for rank in range(contents.layout.pp):
        # Nothing names the rank's tensors, so they are gone before the next rank's are read.
        write_file(
            folder / file_name(rank), _rank(contents, rank, _reader(contents, advance, counted))
        )
    manifest.write(folder, "ranks", contents, {})


def write_merged(path: Path, contents: Contents, advance: Advance) -> None:
    read, structure = _reader(contents, advance, set()), contents.structure
    write_file(path, {n: read(Key(MODEL, structure.stored_name(n))) for n in structure.anchors})


def _reader(contents: Contents, advance: Advance, counted: set[Key]) -> Read:
    """Reads each value once, so that tied names in a file share their storage."""

    @functools.cache
    def read(key: Key) -> Any:
        if key not in counted:
            counted.add(key)
            advance(size_of(contents.items[key]))
        return fetch(contents.items[key])

    return read


def _rank(contents: Contents, rank: int, read: Read) -> dict[str, Any]:
    structure, is_list = contents.structure, contents.layout.vpp > 1
    chunks: list[dict[str, Any]] = []
    slots: list[_Slot] = []
    for position, layers in enumerate(contents.layout.chunks(rank)):
        chunks.append({})
        earlier, own = {slot.stored for slot in slots}, dict[str, _Slot]()
        for name in structure.names_in(layers):
            local = naming.shifted(name, structure.prefix, -layers.start)
            stored = structure.stored_name(name)
            chunks[-1][local] = read(Key(MODEL, stored))
            qualified = f"{position}.{local}" if is_list else local
            own.setdefault(stored, _Slot(qualified, stored, stored in earlier))
        slots += own.values()
    saved: dict[str, Any] = {"model": chunks if is_list else chunks[0]}
    masters = {
        slot.name: slot.own(read(Key(MASTER, slot.stored)))
        for slot in slots
        if Key(MASTER, slot.stored) in contents.items
    }
    if masters:
        saved["master"] = masters
    saved |= _optimizer(contents, slots, read)
    if contents.step is not None:
        saved["step"] = contents.step
    if contents.generators:
        saved["generators"] = {n: generator_state(s, rank) for n, s in contents.generators.items()}
        if rank == 0:
            saved[ALL_GENERATORS] = contents.generators
    return saved


def _optimizer(contents: Contents, slots: list[_Slot], read: Read) -> dict[str, Any]:
    """The optimizer's and scheduler's state dicts, with parameters in the model's order."""
    keys = contents.optimizer_keys()
    state, param_groups, schedulers = {}, [], []
    count = 0
    for index, group in enumerate(contents.groups):
        members = [slot for slot in slots if contents.group_of.get(slot.stored) == index]
        if not members and group.options is not None and not contents.structure.keeps_empty_groups:
            continue
        numbers = list(range(count, count + len(members)))
        count += len(members)
        for number, slot in zip(numbers, members, strict=True):
            if slot.stored in keys:
                state[number] = {key.field: slot.own(read(key)) for key in keys[slot.stored]}
        if group.options is not None:
            names = [slot.name for slot in members]
            param_groups.append(group.options | {"params": numbers, "param_names": names})
        if group.scheduler is not None:
            schedulers.append(group.scheduler)
    saved: dict[str, Any] = {}
    if param_groups:
        saved["optimizer"] = {"state": state, "param_groups": param_groups}
    if schedulers:
        saved["scheduler"] = groups.join_schedulers(schedulers)
    return saved
