"""The regions that model code has marked by hand, as seen while it is traced."""

from __future__ import annotations

import threading

Marks = tuple[tuple[str, int], ...]
"""The open regions, outermost first: "recompute" or "keep", and a number that tells them apart."""

_local = threading.local()


def current() -> Marks:
    return getattr(_local, "marks", ())
