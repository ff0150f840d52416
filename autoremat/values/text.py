"""Sizes and users' names as text."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

UNITS = (("GiB", 1 << 30, 2), ("MiB", 1 << 20, 1), ("KiB", 1 << 10, 1), ("B", 1, 0))
"""Each one's name, size and decimals."""


def format_bytes(count: int) -> str:
    unit, size, decimals = next((u for u in UNITS if abs(count) >= u[1]), UNITS[-1])
    return f"{count / size:.{decimals}f} {unit}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing."""
    near = difflib.get_close_matches(word, known, 1, cutoff=0.5)
    return f" Did you mean {near[0]!r}?" if near else ""


def printable(text: str) -> str:
    """`text` with the characters that a terminal would act on written out as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
