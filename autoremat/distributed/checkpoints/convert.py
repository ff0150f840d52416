"""Rewrites a checkpoint for another layout or format in one process, and checks the result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from autoremat.distributed.checkpoints import manifest, rank_reader, rank_writer, sharded, staging
from autoremat.distributed.checkpoints.contents import MODEL, Contents, Key
from autoremat.distributed.checkpoints.errors import CheckpointError, listed, quoted
from autoremat.distributed.checkpoints.rank_file import RankFile, Window
from autoremat.distributed.checkpoints.rank_reader import Hints
from autoremat.distributed.checkpoints.values import fingerprint, size_of
from autoremat.values.layout import PipelineLayout

_WRITERS = {
    "distributed": sharded.write,
    "ranks": rank_writer.write,
    "merged": rank_writer.write_merged,
}


@dataclass(frozen=True)
class Source:
    path: Path
    format: str
    contents: Contents


def open_source(path: Path, hints: Hints, thorough: bool = True) -> Source:
    """Check a checkpoint's files and list its contents. If `thorough`, every byte is checked."""
    path = staging.locate(path)
    if not (path / manifest.NAME).exists():
        return Source(path, "ranks", rank_reader.read_foreign(path, hints, thorough))
    if hints != Hints():
        raise CheckpointError(
            f"{quoted(path)} describes itself in {manifest.NAME}. "
            "Leave out --from-pp, --from-boundaries, --layer-prefix and --tie."
        )
    described = manifest.read(path)
    return Source(path, described.storage, _read(path, described, thorough))


def convert(
    source: Source, destination: Path, layout: PipelineLayout, format: str, overwrite: bool = False
) -> None:
    old, new = source.path.resolve(), destination.resolve()
    if old.is_relative_to(new) or new.is_relative_to(old):
        raise CheckpointError(
            f"Writing {quoted(destination)} would change the source, {quoted(source.path)}. "
            "Choose a destination outside it."
        )
    contents = dataclasses.replace(source.contents, layout=layout)
    if format == "merged":
        weights = {key: value for key, value in contents.items.items() if key.section == MODEL}
        contents = dataclasses.replace(contents, items=weights)
    total = sum(map(size_of, contents.items.values()))
    with staging.writing_to(destination):
        draft = staging.begin(destination, overwrite, is_folder=format != "merged")
        try:
            with _progress("writing", total) as bar:
                _WRITERS[format](draft.path, contents, bar.update)
            with _progress("verifying", total) as bar:
                _verify(draft, contents, bar.update)
            draft.publish()
        finally:
            draft.discard()


def _read(folder: Path, described: manifest.Manifest, thorough: bool = True) -> Contents:
    if described.storage == "ranks":
        return rank_reader.read(folder, described, thorough)
    reader = sharded.Reader(folder, described)
    if thorough:
        reader.check_all()
    return reader.contents


def _progress(stage: str, total: int) -> tqdm[Any]:
    """A bar on a terminal, and nothing in a log."""
    return tqdm(desc=stage, total=total, unit="B", unit_scale=True, leave=False, disable=None)


def _verify(draft: staging.Draft, contents: Contents, advance: Callable[[int], object]) -> None:
    """Read the draft as any reader would, and compare every bit with the source."""
    if draft.is_folder:
        written = _read(draft.path, manifest.read(draft.path))
        expected, found = _facts(contents), _facts(written)
    else:
        file, structure = RankFile(draft.path, Window()), contents.structure
        expected = {
            n: contents.items[Key(MODEL, structure.stored_name(n))] for n in structure.anchors
        }
        found = {name: file.weight(0, name) for name in file.chunks[0]}
    wrong = sorted(expected.keys() ^ found.keys())
    for name, value in expected.items():
        if name in found and fingerprint(value) != fingerprint(found[name]):
            wrong.append(name)
        advance(0 if name in contents.structure.ties else size_of(value))
    if wrong:
        raise CheckpointError(
            f"What was written for {quoted(draft.destination)} differs from the source in "
            f"{listed(wrong)}, so it was discarded. Check the disk, and that nothing else is "
            "writing to the source."
        )


def _facts(contents: Contents) -> dict[str, Any]:
    facts = {str(key): value for key, value in contents.items.items()}
    for name, index in contents.group_of.items():
        facts[f"settings of {name}"] = contents.groups[index].identity
    return facts | {"step": contents.step, "generators": contents.generators}
