"""The changes that make a variant of a graph. Files and reports hold them as text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

INSIDE = "/"


@dataclass(frozen=True)
class Fuse:
    """A fused operator wherever the graph has its pattern."""

    pattern: str
    residual: bool = False
    """Whether it takes in the residual add before the pattern."""
    is_exact: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.pattern + ":residual" * self.residual


@dataclass(frozen=True)
class Tile:
    """A span, run on so many indices of its axis at a time."""

    span: str
    """It is "head" for the fused loss, "samples", "casts", "masks" or "sums". Or it is a module
    with "[heads]", "[experts]" or the width that it gives its rows: "layers.*.mlp.up_proj[448]".
    Repeated layers share a name, and so a size. A span in the tiles of another has no module, and
    follows that one's name: "samples/[448]"."""
    size: int
    is_exact: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"{self.span}:{self.size}"


@dataclass(frozen=True)
class Stashing:
    """One storage can wait for the backward in a smaller form."""

    storage: str
    is_exact: ClassVar[bool] = True

    def __str__(self) -> str:
        return f"stash:{self.storage}"


class Pack(Stashing):
    """A mask, at one bit an element."""


class Reshard(Stashing):
    """A tensor that is the same on all ranks of a group, as one shard on each."""


Change = Fuse | Tile | Stashing
Variant = tuple[Change, ...]


def is_exact(variant: Variant) -> bool:
    """Whether the variant gives the traced graph's results to the bit."""
    return all(change.is_exact for change in variant)


def with_change(variant: Variant, *changes: Change) -> Variant:
    """Each change takes the place of any other for the same pattern, span or storage."""
    targets = set(map(_target, changes))
    return (*(other for other in variant if _target(other) not in targets), *changes)


def spelled(variant: Variant) -> tuple[str, ...]:
    return tuple(map(str, variant))


def parse(texts: Iterable[str]) -> Variant:
    return tuple(map(_parse, texts))


def _parse(text: str) -> Change:
    if text.startswith("stash:"):
        return Stashing(text.partition(":")[2])
    span, _, rows = text.rpartition(":")
    if rows.isdecimal():
        return Tile(span, int(rows))
    pattern, _, residual = text.partition(":")
    return Fuse(pattern, bool(residual))


def _target(change: Change) -> str:
    if isinstance(change, Stashing):
        return str(change)
    return change.pattern if isinstance(change, Fuse) else change.span
