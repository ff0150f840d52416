"""Walks the tape's notes for the operators that must run again once a value is lost."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from autoremat.runtime.tape.notes import TapeNode, TapeValue

_MOST_STEPS = 256
"""A price looks only so far along the chain around a value."""


def chain(value: TapeValue) -> list[TapeNode]:
    """The operators that make the value again, in the order in which they first ran."""
    assert value.node is not None
    return sorted(_reached([value.node], _missing_makers, math.inf), key=lambda n: n.number)


def seconds(value: TapeValue) -> float:
    """Its own recomputation, and that of the dropped storages which are made from it."""
    assert value.node is not None
    later = _reached(_readers(value), _missing_readers)
    is_needed = value.savers or value.locks or later
    nodes = (*_reached([value.node], _missing_makers), *later) if is_needed else ()
    return sum(node.cost for node in nodes)


def _readers(value: TapeValue) -> list[TapeNode]:
    nodes = (reference() for reference in value.readers)
    return [node for node in nodes if node is not None and any(_missing(node))]


def _missing(node: TapeNode) -> Iterable[TapeValue]:
    values = (reference() for reference in node.outputs.values())
    return (value for value in values if value is not None and is_lost(value))


def _missing_readers(node: TapeNode) -> list[TapeNode]:
    return [reader for value in _missing(node) for reader in _readers(value)]


def _missing_makers(node: TapeNode) -> list[TapeNode]:
    sources = (source for source in node.inputs if type(source) is TapeValue)
    return [source.node for source in sources if source.node and is_lost(source)]


def is_lost(value: TapeValue) -> bool:
    return value.link() is None and value.parcel is None


def _reached(
    first: list[TapeNode],
    following: Callable[[TapeNode], list[TapeNode]],
    most: float = _MOST_STEPS,
) -> set[TapeNode]:
    seen, todo = set(first), first
    while todo and len(seen) < most:
        new = [node for node in following(todo.pop()) if node not in seen]
        seen.update(new)
        todo += new
    return seen
