"""Writes plain `torch.save` files: one for each rank, or one state dict for the whole model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autoremat.distributed.checkpoints import contents, manifest, staging
from autoremat.distributed.checkpoints.contents import MASTER, MODEL, Contents, Key, State


def write(folder: Path, whole: Contents) -> None:
    for rank in range(whole.layout.pp):
        # Nothing names the rank's tensors, so they are gone before the next rank's are read.
        staging.write_file(folder / f"rank_{rank}.pt", _rank_file(whole, rank))
    manifest.write(folder, "ranks", whole, {})


def write_merged(path: Path, whole: Contents) -> None:
    read, stored = _reader(whole), whole.structure.stored_name
    staging.write_file(path, {n: read(Key(MODEL, stored(n))) for n in whole.structure.anchors})


def _reader(whole: Contents) -> Callable[[Key], Any]:
    """Reads each value once, so that tied names in a file share their storage."""
    return functools.cache(lambda key: contents.fetch(whole.items[key]))


def _rank_file(whole: Contents, rank: int) -> State:
    structure, is_list, read = whole.structure, whole.layout.vpp > 1, _reader(whole)
    chunks: list[State] = []
    # Each chunk has its own copy of a tied weight, under the first of its names there.
    parameters: dict[tuple[int, str], str] = {}
    for position, layers in enumerate(whole.layout.chunks(rank)):
        chunks.append({})
        for name in structure.names_in(layers):
            local = contents.shifted(name, structure.prefix, -layers.start)
            stored = structure.stored_name(name)
            chunks[-1][local] = read(Key(MODEL, stored))
            parameters.setdefault((position, stored), f"{position}.{local}" if is_list else local)
    stored_as = {name: stored for (_, stored), name in parameters.items()}
    taken: set[Key] = set()

    def read_own(key: Key) -> Any:
        # An optimizer keeps the tensors that it loads, and would step a shared one twice.
        value = copy.deepcopy(read(key)) if key in taken else read(key)
        taken.add(key)
        return value

    saved: State = {"model": chunks if is_list else chunks[0]}
    keys = {name: Key(MASTER, stored) for name, stored in stored_as.items()}
    if masters := {name: read_own(key) for name, key in keys.items() if key in whole.items}:
        saved["master"] = masters
    saved |= _optimizer(whole, stored_as, read_own)
    if whole.step is not None:
        saved["step"] = whole.step
    if whole.generators:
        saved["generators"] = {name: whole.generator_state(name, rank) for name in whole.generators}
        if rank == 0:  # With the ranks that this layout lacks, so that converting loses none.
            saved["all_generators"] = whole.generators
    return saved


def _optimizer(whole: Contents, stored_as: dict[str, str], read: Callable[[Key], Any]) -> State:
    """The optimizer's and scheduler's state dicts, with parameters in the model's order."""
    state, param_groups, schedulers = {}, [], []
    count = 0
    for index, group in enumerate(whole.groups):
        names = [name for name, stored in stored_as.items() if whole.group_of.get(stored) == index]
        if not names and group.options is not None and not whole.structure.keeps_empty_groups:
            continue
        numbers = list(range(count, count + len(names)))
        count += len(names)
        for number, name in zip(numbers, names, strict=True):
            if keys := whole.optimizer_keys.get(stored_as[name]):
                state[number] = {key.field: read(key) for key in keys}
        if group.options is not None:
            param_groups.append(group.options | {"params": numbers, "param_names": names})
        if group.scheduler is not None:
            schedulers.append(group.scheduler)
    saved: State = {}
    if param_groups:
        saved["optimizer"] = {"state": state, "param_groups": param_groups}
    if schedulers:
        saved["scheduler"] = contents.join_schedulers(schedulers, schedulers)
    return saved
