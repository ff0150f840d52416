"""Reads per-rank `torch.save` files whose layers are numbered from 0 in each chunk."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoremat.distributed.checkpoints import groups, manifest, naming
from autoremat.distributed.checkpoints.checksums import check_archive
from autoremat.distributed.checkpoints.contents import MASTER, MODEL, OPTIMIZER, Contents, Key, Part
from autoremat.distributed.checkpoints.errors import CheckpointError, listed, quoted
from autoremat.distributed.checkpoints.groups import Group
from autoremat.distributed.checkpoints.merge import copies_differ, merge
from autoremat.distributed.checkpoints.rank_file import (
    ALL_GENERATORS,
    RankFile,
    Window,
    file_name,
    identity,
)
from autoremat.distributed.checkpoints.values import fingerprint
from autoremat.values.layout import PipelineLayout


@dataclass(frozen=True)
class Hints:
    """What a user says about files that have no manifest."""

    pp: int | None = None
    boundaries: Sequence[int] | None = None
    layer_prefix: str | None = None
    tied: Sequence[Sequence[str]] = ()


def read(folder: Path, described: manifest.Manifest, thorough: bool) -> Contents:
    checker = described.checker(folder)
    for name in described.sizes if thorough else ():
        checker.check_file(name)
    window = Window()
    files = [RankFile(folder / file_name(rank), window) for rank in range(described.pp)]
    structure = described.structure
    contents = _merged(files, described.layout(), structure.prefix, list(structure.ties.items()))
    generators = files[0].get(ALL_GENERATORS) or contents.generators
    return dataclasses.replace(contents, structure=structure, generators=generators)


def read_foreign(path: Path, hints: Hints, thorough: bool) -> Contents:
    """A folder of per-rank files, or one file, that a training script wrote itself."""
    if path.is_file() and hints.pp not in (None, 1):
        raise CheckpointError(f"{quoted(path)} is one file. Give the folder that has all ranks.")
    window = Window()
    paths = [path] if path.is_file() else _find_files(path, hints.pp)
    for each in paths if thorough else ():
        check_archive(each)
    files = [RankFile(each, window) for each in paths]
    for file in files:
        if len(file.chunks) != len(files[0].chunks):
            raise CheckpointError(
                f"{quoted(file.path)} has {len(file.chunks)} chunks, but {quoted(files[0].path)} "
                f"has {len(files[0].chunks)}. All files must come from one save."
            )
    if others := sorted({key for file in files for key in file.unknown_keys}):
        warnings.warn(f"{quoted(path)} also has {listed(others)}, which is left out.", stacklevel=2)
    vpp = len(files[0].chunks)
    chunks = [(file, list(file.chunks[position])) for position in range(vpp) for file in files]
    prefix = hints.layer_prefix
    if prefix is None:
        found = [naming.prefixes_in(names) for _, names in chunks if names]
        if not any(found):
            raise CheckpointError(
                f"{quoted(path)} has no numbered layers to split, such as 'layers.0.weight'."
            )
        prefix = naming.choose_prefix(found, "--layer-prefix")
    edges = hints.boundaries or [0, *itertools.accumulate(_length(*c, prefix) for c in chunks)]
    layout = PipelineLayout(layers=edges[-1], pp=len(files), vpp=vpp, method=edges)
    return _merged(files, layout, prefix, hints.tied)


def _find_files(folder: Path, pp: int | None) -> list[Path]:
    by_rank: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        numbers = re.findall("[0-9]+", path.stem)
        if path.suffix in (".pt", ".pth", ".bin") and numbers:
            other = by_rank.setdefault(int(numbers[-1]), path)
            if other != path:
                raise CheckpointError(
                    f"Both {quoted(other)} and {quoted(path)} end in the same number, which is "
                    "taken for the rank. Keep one file for each rank in the folder."
                )
    if not by_rank:
        raise CheckpointError(
            f"{quoted(folder)} is not a checkpoint: it has neither {manifest.NAME} nor "
            f"per-rank files such as {file_name(0)}."
        )
    if pp is None:
        raise CheckpointError(
            f"{quoted(folder)} has no {manifest.NAME}, so a missing rank would go unnoticed. "
            "Say how many ranks wrote it with --from-pp."
        )
    if absent := [rank for rank in range(pp) if rank not in by_rank]:
        raise CheckpointError(
            f"{quoted(folder)} is missing the file of rank {absent[0]}, such as "
            f"{file_name(absent[0])}. Copy it again, or correct --from-pp."
        )
    if len(by_rank) > pp:
        raise CheckpointError(f"{quoted(by_rank[max(by_rank)])} is beyond --from-pp {pp}.")
    return [by_rank[rank] for rank in range(pp)]


def _length(file: RankFile, names: Sequence[str], prefix: str) -> int:
    layers = naming.layers_in(names, prefix)
    if 0 not in layers:
        raise CheckpointError(
            f"A chunk in {quoted(file.path)} has no weights for a layer 0 under {prefix!r}. Layers "
            "must be numbered from 0 in each chunk. If some lack weights, give --from-boundaries."
        )
    return max(layers) + 1


def _merged(
    files: Sequence[RankFile], layout: PipelineLayout, prefix: str, tied: Sequence[Sequence[str]]
) -> Contents:
    parts = [_part(file, rank, layout, prefix, tied) for rank, file in enumerate(files)]
    for section in ("optimizer", "scheduler"):
        lacking = [file for file in files if file.get(section) is None and any(file.chunks)]
        if lacking and any(file.get(section) is not None for file in files):
            raise CheckpointError(
                f"{quoted(lacking[0].path)} has no {section!r}, though other ranks' files do. "
                "All files must come from one save."
            )
    contents, copies = merge(parts, layout, prefix)
    for first, *others in copies.values():
        expected = fingerprint(first.value)
        for other in others:
            if fingerprint(other.value) != expected:
                raise copies_differ(first, other)
    return contents


def _part(
    file: RankFile, rank: int, layout: PipelineLayout, prefix: str, tied: Sequence[Sequence[str]]
) -> Part:
    names: dict[str, str] = {}
    chunks, items = [], []
    shared: dict[object, list[str]] = {}
    for position, (state, layers) in enumerate(zip(file.chunks, layout.chunks(rank), strict=True)):
        chunks.append([_global_name(file, local, layers, prefix) for local in state])
        for local, name in zip(state, chunks[-1], strict=True):
            names[file.qualified(position, local)] = name
            same = shared.setdefault(identity(state[local]), [])
            if not same:
                items.append((Key(MODEL, name), file.weight(position, local)))
            same.append(name)
    rename = functools.partial(_renamed, file, names)
    items += [(Key(MASTER, rename(n)), file.lazy("master", n)) for n in file.get("master") or ()]
    members = [[rename(name) for name in group] for group in file.parameter_names()]
    items += _optimizer_items(file, members)
    trained = set(itertools.chain(*members))
    return Part(
        quoted(file.path),
        rank,
        chunks,
        set(names.values()) - trained if trained else set(),
        [*(same for same in shared.values() if len(same) > 1), *map(list, tied)],
        items,
        _optimizers(file, members),
        None if file.get("step") is None else int(file.get("step")),
        file.get("generators") or {},
    )


def _global_name(file: RankFile, local: str, layers: range, prefix: str) -> str:
    if (naming.layer_of(local, prefix) or 0) >= len(layers):
        raise CheckpointError(
            f"{quoted(file.path)} has {local!r} in a chunk of {len(layers)} layers. Layers must be "
            "numbered from 0 in each chunk, and fit the source's boundaries."
        )
    return naming.shifted(local, prefix, layers.start)


def _renamed(file: RankFile, names: dict[str, str], name: str) -> str:
    if name not in names:
        raise CheckpointError(
            f"{quoted(file.path)} has optimizer state or a master weight for {name!r}, which is "
            f"not in its model. Use the model's names, such as {listed(names, 1)}."
        )
    return names[name]


def _optimizer_items(file: RankFile, members: list[list[str]]) -> Iterator[tuple[Key, Any]]:
    optimizer = file.get("optimizer")
    for group, names in zip(optimizer["param_groups"] if optimizer else (), members, strict=True):
        for number, name in zip(group["params"], names, strict=True):
            for field in optimizer["state"].get(number, ()):
                yield Key(OPTIMIZER, name, field), file.lazy("optimizer", "state", number, field)


def _optimizers(file: RankFile, members: list[list[str]]) -> list[list[tuple[Group, list[str]]]]:
    optimizer, scheduler = file.get("optimizer"), file.get("scheduler")
    if optimizer is None:
        return [] if scheduler is None else [[(Group(None, scheduler), [])]]
    return [list(zip(groups.split(optimizer["param_groups"], scheduler), members, strict=True))]
