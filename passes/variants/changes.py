"""The changes that make a variant of a graph. Files and reports hold them as text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar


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
    """A row-wise span, run on so many rows at a time."""

    span: str
    rows: int
    is_exact: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"{self.span}:{self.rows}"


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


def with_change(variant: Variant, change: Change) -> Variant:
    """`change` takes the place of any other for the same pattern, span or storage."""
    return (*(other for other in variant if _target(other) != _target(change)), change)


def spelled(variant: Variant) -> tuple[str, ...]:
    return tuple(map(str, variant))


def parse(texts: Iterable[str]) -> Variant:
    return tuple(map(_parse, texts))


def _parse(text: str) -> Change:
    kind, _, setting = text.partition(":")
    if kind == "stash":
        return Stashing(setting)
    return Tile(kind, int(setting)) if setting.isdecimal() else Fuse(kind, bool(setting))


def _target(change: Change) -> str:
    if isinstance(change, Stashing):
        return str(change)
    return change.pattern if isinstance(change, Fuse) else change.span
