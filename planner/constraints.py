"""The rules of a problem besides its data flow. Each speaks of operators by their first runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple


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


@dataclass(frozen=True)
class Link:
    """The way to a second pool of `capacity` bytes, in which any of `storages` can be offloaded.

    Each direction carries one copy at a time, in the order that they start, beside the operators.
    """

    capacity: int
    speed: float
    """Bytes per second each way."""
    storages: tuple[int, ...]
    latency: float = 0.0
    weights: tuple[int, ...] = ()
    """Storages that are at home in that pool. Each run of their operator only starts a fetch."""

    def seconds(self, size: int) -> float:
        return self.latency + size / self.speed


class Move(NamedTuple):
    """In a schedule, between two runs. A reader of a fetched storage waits for its copy."""

    kind: Literal["send", "drop", "fetch", "stay"]
    """Start the copy out; wait for that and free the memory; allocate and start the copy back. A
    weight that is to "stay" takes memory all through the step, and its fetches do nothing."""
    storage: int
