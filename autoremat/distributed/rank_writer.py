"""Writes plain `torch.save` files: one for each rank, or one state dict for the whole model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autoremat.distributed import groups, manifest, naming
from autoremat.distributed.contents import MASTER, MODEL, Contents, Key, generator_state
from autoremat.distributed.rank_file import ALL_GENERATORS, file_name
from autoremat.distributed.values import fetch, size_of, write_file

Advance = Callable[[int], object]
Read = Callable[[Key], Any]


def write(folder: Path, contents: Contents, advance: Advance) -> None:
    counted: set[Key] = set()
    for rank in range(contents.layout.pp):
        # Nothing names the rank's tensors, so they are gone before the next rank's are read.
        write_file(
            folder / file_name(rank), _rank(contents, rank, _reader(contents, advance, counted))
        )
    manifest.write(folder, "ranks", contents)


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
    qualified: dict[str, str] = {}
    for position, layers in enumerate(contents.layout.chunks(rank)):
        chunks.append({})
        for name in structure.names_in(layers):
            local = naming.shifted(name, structure.prefix, -layers.start)
            stored = structure.stored_name(name)
            chunks[-1][local] = read(Key(MODEL, stored))
            qualified.setdefault(stored, f"{position}.{local}" if is_list else local)
    saved: dict[str, Any] = {"model": chunks if is_list else chunks[0]}
    masters = {
        name: read(Key(MASTER, stored))
        for stored, name in qualified.items()
        if Key(MASTER, stored) in contents.items
    }
    if masters:
        saved["master"] = masters
    saved |= _optimizer(contents, qualified, read)
    if contents.step is not None:
        saved["step"] = contents.step
    if contents.generators:
        saved["generators"] = {n: generator_state(s, rank) for n, s in contents.generators.items()}
        if rank == 0:
            saved[ALL_GENERATORS] = contents.generators
    return saved


def _optimizer(contents: Contents, qualified: dict[str, str], read: Read) -> dict[str, Any]:
    """The optimizer's and scheduler's state dicts, with parameters in the model's order."""
    keys = contents.optimizer_keys()
    state, param_groups, schedulers = {}, [], []
    count = 0
    for index, group in enumerate(contents.groups):
        members = [name for name in qualified if contents.group_of.get(name) == index]
        if not members and group.options is not None and not contents.structure.keeps_empty_groups:
            continue
        numbers = list(range(count, count + len(members)))
        count += len(members)
        for number, name in zip(numbers, members, strict=True):
            if name in keys:
                state[number] = {key.field: read(key) for key in keys[name]}
        if group.options is not None:
            names = [qualified[name] for name in members]
            param_groups.append(group.options | {"params": numbers, "param_names": names})
        if group.scheduler is not None:
            schedulers.append(group.scheduler)
    saved: dict[str, Any] = {}
    if param_groups:
        saved["optimizer"] = {"state": state, "param_groups": param_groups}
    if schedulers:
        saved["scheduler"] = groups.join_schedulers(schedulers)
    return saved
