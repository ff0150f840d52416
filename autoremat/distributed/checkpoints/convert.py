"""Rewrites a checkpoint for another layout or format in one process, and checks the result."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from autoremat.distributed.checkpoints import manifest, rank_reader, rank_writer, sharded, staging
from autoremat.distributed.checkpoints.contents import (
    MODEL,
    Contents,
    Key,
    fetch,
    fingerprint,
    size_of,
)
from autoremat.distributed.checkpoints.errors import CheckpointError, listed, quoted
from autoremat.values.layout import PipelineLayout

_WRITERS = {
    "distributed": sharded.write,
    "ranks": rank_writer.write,
    "merged": rank_writer.write_merged,
}


class Source(NamedTuple):
    """A checkpoint that has been opened for `convert` or `inspect`."""

    path: Path
    format: str
    contents: Contents


def open_source(path: Path, thorough: bool = True, **options: Any) -> Source:
    """Check a checkpoint's files and list its contents. If `thorough`, every byte is checked."""
    return _open(staging.locate(path), rank_reader.Hints(**options), thorough)


def _open(path: Path, hints: rank_reader.Hints, thorough: bool) -> Source:
    if not (path / manifest.NAME).exists():
        return Source(path, "ranks", rank_reader.read_foreign(path, hints, thorough))
    if hints != rank_reader.Hints():
        raise CheckpointError(
            f"{quoted(path)} describes itself in {manifest.NAME}. "
            "Leave out --from-pp, --from-boundaries, --layer-prefix and --tie."
        )
    described = manifest.read(path)
    if described.storage == "ranks":
        return Source(path, "ranks", rank_reader.read(path, described, thorough))
    reader = sharded.ShardReader(path, described)
    if thorough:
        reader.check_all()
    return Source(path, "distributed", reader.contents)


def convert(
    source: Source, destination: Path, layout: PipelineLayout, format: str, overwrite: bool
) -> None:
    old, new = source.path.resolve(), destination.resolve()
    if old.is_relative_to(new) or new.is_relative_to(old):
        raise CheckpointError(
            f"Writing {quoted(destination)} would change the source, {quoted(source.path)}. "
            "Choose a destination outside it."
        )
    is_folder = format != "merged"
    items = {k: v for k, v in source.contents.items.items() if is_folder or k.section == MODEL}
    contents = dataclasses.replace(source.contents, layout=layout, items=items)
    with staging.writing_to(destination), staging.draft_of(new, overwrite, is_folder) as draft:
        with _showing_progress("writing", contents) as counted:
            _WRITERS[format](draft, counted)
        with _showing_progress("verifying", contents) as counted:
            wrong = _differences(draft, counted)
        if wrong:
            raise CheckpointError(
                f"What was written for {quoted(new)} differs from the source in {listed(wrong)}, "
                "so it was discarded. Check the disk, and that nothing else is writing to the "
                "source."
            )


@contextlib.contextmanager
def _showing_progress(stage: str, contents: Contents) -> Iterator[Contents]:
    """The same contents. On a terminal, a bar advances at the first read of each tensor."""
    unread = {key: size for key, value in contents.items.items() if (size := size_of(value))}
    total, items = sum(unread.values()), dict(contents.items)

    def read(key: Key) -> Any:
        bar.update(unread.pop(key, 0))
        return fetch(contents.items[key])

    for key in unread:
        items[key] = dataclasses.replace(items[key], read=functools.partial(read, key))
    with tqdm(desc=stage, total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        yield dataclasses.replace(contents, items=items)


def _differences(draft: Path, contents: Contents) -> list[str]:
    """Read the draft as any reader would, and compare every bit with the source."""
    if draft.is_dir():
        expected, found = _facts(contents), _facts(_open(draft, rank_reader.Hints(), True).contents)
    else:
        expected = {name: contents.weight(name) for name in contents.structure.anchors}
        [found] = rank_reader.RankFile(draft, rank_reader.MappedFiles()).chunks.values()
    wrong = [
        n for n in expected if n in found and fingerprint(expected[n]) != fingerprint(found[n])
    ]
    return sorted(expected.keys() ^ found.keys()) + wrong


def _facts(contents: Contents) -> dict[str, Any]:
    facts = {str(key): value for key, value in contents.items.items()}
    for name, index in contents.group_of.items():
        facts[f"settings of {name}"] = contents.groups[index].identity
    return facts | {"step": contents.step, "generators": contents.generators}
