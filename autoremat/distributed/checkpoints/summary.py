"""The text that `autoremat checkpoint inspect` prints."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence

from autoremat.distributed.checkpoints.contents import SECTIONS, Contents, layer_of, size_of
from autoremat.distributed.checkpoints.convert import Source
from autoremat.distributed.checkpoints.errors import listed, quoted
from autoremat.values.layout import PipelineLayout
from autoremat.values.text import format_bytes

_SIZE_HEADS = ("weights", "master", "optimizer")
Sizes = collections.Counter[tuple[str, str]]


def describe_layout(layout: PipelineLayout) -> str:
    edges = ",".join(map(str, layout.boundaries))
    return f"{layout.layers} layers, pp={layout.pp}, vpp={layout.vpp}, boundaries {edges}"


def summarise(source: Source) -> str:
    contents = source.contents
    structure, layout = contents.structure, contents.layout
    sizes: Sizes = collections.Counter()
    for key, value in contents.items.items():
        sizes[key.section, key.name] += size_of(value)
    has_scheduler = any(group.scheduler is not None for group in contents.groups)
    groups = sum(group.options is not None for group in contents.groups)
    facts = [
        ("checkpoint", quoted(source.path)),
        ("format", source.format),
        ("layout", describe_layout(layout)),
        ("step", "none" if contents.step is None else str(contents.step)),
        ("optimizer", f"{groups} parameter group{'s' * (groups > 1)}" if groups else "none"),
        ("scheduler", "yes" if has_scheduler else "none"),
        ("generators", listed(contents.generators) or "none"),
        *(("tied", f"{name!r} = {first!r}") for name, first in structure.ties.items()),
    ]
    ranks: list[tuple[str, ...]] = [("rank", "layers", *_SIZE_HEADS)]
    for rank in range(layout.pp):
        chunks = layout.chunks(rank)
        names = {structure.stored_name(n) for chunk in chunks for n in structure.names_in(chunk)}
        spans = ", ".join(_span(chunk[0], chunk[-1]) for chunk in chunks)
        ranks.append((str(rank), spans, *_cells(sizes, names)))
    layers = [("layer", *_SIZE_HEADS), *_layer_rows(contents, sizes)]
    layers.append(("total", *_cells(sizes, structure.anchors)))
    return "\n\n".join((_table(facts, 2), _table(ranks, 2), _table(layers, 1)))


def _layer_rows(contents: Contents, sizes: Sizes) -> Iterable[tuple[str, ...]]:
    """Runs of layers with equal sizes share a row, which gives their sum."""
    members: dict[int | str, list[str]] = {}
    for name in contents.structure.anchors:
        layer = layer_of(name, contents.structure.prefix)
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
