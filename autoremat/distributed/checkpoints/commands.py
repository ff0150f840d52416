"""The work of `autoremat checkpoint`: open a checkpoint in any format, convert it, summarise it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from autoremat.distributed.checkpoints import contents, manifest, per_rank, sharded, staging
from autoremat.distributed.checkpoints.contents import MODEL, SECTIONS, Contents, Key, size_of
from autoremat.distributed.checkpoints.errors import CheckpointError, listed, quoted
from autoremat.values.layout import PipelineLayout
from autoremat.values.text import format_bytes

_WRITERS = {"distributed": sharded.write, "ranks": per_rank.write, "merged": per_rank.write_merged}
_SIZE_HEADS = ("weights", "master", "optimizer")
Sizes = collections.Counter[tuple[str, str]]
"""Bytes by section and stored name."""


class Source(NamedTuple):
    """A checkpoint that has been opened for `convert` or `inspect`."""

    path: Path
    format: str
    contents: Contents


def open_source(path: Path, thorough: bool = True, **options: Any) -> Source:
    """Check a checkpoint's files and list its contents. If `thorough`, every byte is checked."""
    return _open(staging.locate(path), per_rank.Hints(**options), thorough)


def _open(path: Path, hints: per_rank.Hints, thorough: bool) -> Source:
    if not (path / manifest.NAME).exists():
        return Source(path, "ranks", per_rank.read_foreign(path, hints, thorough))
    if hints != per_rank.Hints():
        raise CheckpointError(
            f"{quoted(path)} describes itself in {manifest.NAME}. "
            "Leave out --from-pp, --from-boundaries, --layer-prefix and --tie."
        )
    described = manifest.read(path)
    if described.storage == "ranks":
        return Source(path, "ranks", per_rank.read(path, described, thorough))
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
    saved = dataclasses.replace(source.contents, layout=layout, items=items)
    with staging.writing_to(destination), staging.draft_of(new, overwrite, is_folder) as draft:
        with _showing_progress("writing", saved) as counted:
            _WRITERS[format](draft, counted)
        with _showing_progress("verifying", saved) as counted:
            wrong = _differences(draft, counted)
        if wrong:
            raise CheckpointError(
                f"What was written for {quoted(new)} differs from the source in {listed(wrong)}, "
                "so it was discarded. Check the disk, and that nothing else is writing to the "
                "source."
            )


@contextlib.contextmanager
def _showing_progress(stage: str, saved: Contents) -> Iterator[Contents]:
    """The same contents. On a terminal, a bar advances at the first read of each tensor."""
    unread = {key: size for key, value in saved.items.items() if (size := size_of(value))}
    total, items = sum(unread.values()), dict(saved.items)

    def read(key: Key) -> Any:
        bar.update(unread.pop(key, 0))
        return contents.fetch(saved.items[key])

    for key in unread:
        items[key] = dataclasses.replace(items[key], read=functools.partial(read, key))
    with tqdm(desc=stage, total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        yield dataclasses.replace(saved, items=items)


def _differences(draft: Path, saved: Contents) -> list[str]:
    """Read the draft as any reader would, and compare every bit with the source."""
    if draft.is_dir():
        written = _open(draft, per_rank.Hints(), thorough=True).contents
        expected, found = _values_by_name(saved), _values_by_name(written)
    else:
        expected = {name: saved.weight(name) for name in saved.structure.anchors}
        [found] = per_rank.RankFile(draft, per_rank.MappedFiles()).chunks.values()
    shared, digest = (name for name in expected if name in found), contents.fingerprint
    wrong = [name for name in shared if digest(expected[name]) != digest(found[name])]
    return sorted(expected.keys() ^ found.keys()) + wrong


def _values_by_name(saved: Contents) -> dict[str, Any]:
    facts = {str(key): value for key, value in saved.items.items()}
    for name, index in saved.group_of.items():
        facts[f"settings of {name}"] = saved.groups[index].identity
    return facts | {"step": saved.step, "generators": saved.generators}


def describe(layout: PipelineLayout) -> str:
    edges = ",".join(map(str, layout.boundaries))
    return f"{layout.layers} layers, pp={layout.pp}, vpp={layout.vpp}, boundaries {edges}"


def summarise(source: Source) -> str:
    saved = source.contents
    structure, layout = saved.structure, saved.layout
    sizes: Sizes = collections.Counter()
    for key, value in saved.items.items():
        sizes[key.section, key.name] += size_of(value)
    has_scheduler = any(group.scheduler is not None for group in saved.groups)
    groups = sum(group.options is not None for group in saved.groups)
    facts = [
        ("checkpoint", quoted(source.path)),
        ("format", source.format),
        ("layout", describe(layout)),
        ("step", "none" if saved.step is None else str(saved.step)),
        ("optimizer", f"{groups} parameter group{'s' * (groups > 1)}" if groups else "none"),
        ("scheduler", "yes" if has_scheduler else "none"),
        ("generators", listed(saved.generators) or "none"),
        *(("tied", f"{name!r} = {first!r}") for name, first in structure.ties.items()),
    ]
    ranks: list[tuple[str, ...]] = [("rank", "layers", *_SIZE_HEADS)]
    for rank in range(layout.pp):
        chunks = layout.chunks(rank)
        names = {structure.stored_name(n) for chunk in chunks for n in structure.names_in(chunk)}
        spans = ", ".join(_span(chunk[0], chunk[-1]) for chunk in chunks)
        ranks.append((str(rank), spans, *_cells(sizes, names)))
    layers = [("layer", *_SIZE_HEADS), *_layer_rows(saved, sizes)]
    layers.append(("total", *_cells(sizes, structure.anchors)))
    return "\n\n".join((_table(facts, 2), _table(ranks, 2), _table(layers, 1)))


def _layer_rows(saved: Contents, sizes: Sizes) -> Iterable[tuple[str, ...]]:
    """Runs of layers with equal sizes share a row, which gives their sum."""
    members: dict[int | str, list[str]] = {}
    for name in saved.structure.anchors:
        layer = contents.layer_of(name, saved.structure.prefix)
        owner = repr(name.rpartition(".")[0] or name) if layer is None else layer
        members.setdefault(owner, []).append(name)

    def kind(entry: tuple[int, int | str]) -> object:
        position, owner = entry
        if isinstance(owner, str):
            return owner
        return owner - position, [sum(sizes[s, n] for n in members[owner]) for s in SECTIONS]

    for _, run in itertools.groupby(enumerate(members), kind):
        owners = [owner for _, owner in run]
        names = [name for owner in owners for name in members[owner]]
        yield (_span(owners[0], owners[-1]), *_cells(sizes, names))


def _cells(sizes: Sizes, names: Iterable[str]) -> list[str]:
    names = list(names)
    totals = (sum(sizes[section, name] for name in names) for section in SECTIONS)
    return [format_bytes(total) if total else "-" for total in totals]


def _span(first: object, last: object) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<" * text_columns + ">" * (len(widths) - text_columns)
    layout = "  ".join(f"{{:{align}{width}}}" for align, width in zip(aligns, widths, strict=True))
    return "\n".join(layout.format(*row).rstrip() for row in rows)
