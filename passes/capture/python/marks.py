"""The regions that model code has marked by hand, as seen while it is traced."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Literal

Marks = tuple[tuple[str, int], ...]
"""The open regions, outermost first: "recompute" or "keep", and a number that tells them apart."""

_local = threading.local()
_numbers = itertools.count()


def current() -> Marks:
    return getattr(_local, "marks", ())


@contextlib.contextmanager
def opened(kind: Literal["recompute", "keep"]) -> Iterator[None]:
    outer = current()
    _local.marks = (*outer, (kind, next(_numbers)))
    try:
        yield
    finally:
        _local.marks = outer
