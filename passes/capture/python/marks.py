"""The regions that model code has marked by hand, as seen while it is traced."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

Marks = tuple[tuple[str, int], ...]
"""The open regions, outermost first: "recompute" or "keep", and a number that tells them apart."""
Scope = Callable[[], contextlib.AbstractContextManager[None]]

_local = threading.local()
_numbers = itertools.count()


def current() -> Marks:
    return getattr(_local, "marks", ())


def opened(kind: Literal["recompute", "keep"]) -> contextlib.AbstractContextManager[None]:
    return _set("marks", (*current(), (kind, next(_numbers))))


def in_untraced_code(plainly: Scope) -> contextlib.AbstractContextManager[None]:
    """A region marked in code that runs as Python cannot become a pin, so it recomputes itself.
    Both of its runs go inside `plainly`, where the modules that it calls are not planned."""
    return _set("plainly", plainly)


def eager_scope() -> Scope:
    return getattr(_local, "plainly", None) or contextlib.nullcontext


@contextlib.contextmanager
def _set(name: str, value: Any) -> Iterator[None]:
    outer = getattr(_local, name, ())
    setattr(_local, name, value)
    try:
        yield
    finally:
        setattr(_local, name, outer)
