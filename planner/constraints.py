"""The rules of a problem besides its data flow. Each speaks of operators by their first runs."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Reserve:
    """Bytes that something outside the graph holds from `start` to `stop`, both included."""

    size: int
    start: int
    stop: int | None
    """None for the end of the step."""
    cause: str
    pool: int = 0


@dataclass(frozen=True)
class Cap:
    """At most `size` bytes of storages are resident as `op` starts."""

    size: int
    op: int


Span = tuple[int, int | None]
"""After one operator and before another, or to the end of the step."""


@dataclass(frozen=True)
class Window:
    """`ops` may be recomputed only within one of `spans`."""

    ops: tuple[int, ...]
    spans: tuple[Span, ...]
    cause: str
