"""Tells the code that measures operators about the step whose budget it shares."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Step(NamedTuple):
    """A step that is under way, as measuring sees it."""

    held: Callable[[], int] = int
    """Gives its bytes."""
    free_up: Callable[[int], object] = id
    """Hears what an operator that has to be measured whole is about to take."""
    took: Callable[[int], object] = id
    """Hears what an operator that has really run did take."""
    budget: int | None = None


_step = contextvars.ContextVar("step", default=Step())  # noqa: B039
current = _step.get


@contextlib.contextmanager
def step(under_way: Step) -> Iterator[None]:
    token = _step.set(under_way)
    try:
        yield
    finally:
        _step.reset(token)
