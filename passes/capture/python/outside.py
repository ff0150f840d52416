"""Effects that leave the process's Python objects, and so cannot be undone afterwards.

A trace or a rehearsal is not a step, so what the user's code prints or logs in one is dropped, and
it draws from copies of the model's iterators.
"""

from __future__ import annotations

import builtins
import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from typing import Any

from autoremat.compat.patches import patched
from autoremat.passes.capture.python import sources, volatile
from autoremat.passes.capture.python.state import Snapshot


@contextlib.contextmanager
def held_back(before: Snapshot, notice: Callable[[str], None] = lambda _: None) -> Iterator[None]:
    """`before` has the objects that outlive the run. `notice` hears of each effect."""
    copies: dict[int, Any] = {}

    def quiet_print(show: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_models = not sources.is_framework(sources.caller())
        return notice("calls print()") if is_models else show(*args, **kwargs)

    def quiet_handle(handle: Any, logger: logging.Logger, record: logging.LogRecord) -> Any:
        is_users = sources.is_users(sources.caller("logging"))
        return notice("writes to a log") if is_users else handle(logger, record)

    def next_of_copy(advance: Any, iterator: Any, /, *default: Any) -> Any:
        is_old = before.number(iterator) is not None
        if not (is_old and volatile.is_native_iterator(iterator)):
            return advance(iterator, *default)
        notice("advances an iterator")
        if id(iterator) not in copies:
            copies[id(iterator)] = _copy(iterator)
        return advance(copies[id(iterator)], *default)

    with (
        patched(builtins, "print", quiet_print),
        patched(builtins, "next", next_of_copy),
        patched(logging.Logger, "handle", quiet_handle),
    ):
        yield


def _copy(iterator: Any) -> Any:
    """Deep, since an iterator may draw from another."""
    try:
        return copy.deepcopy(iterator)
    except TypeError:
        raise NotImplementedError(
            f"The model's forward advances a {type(iterator).__name__}, which autoremat cannot put "
            "back after the trial runs that it plans from. Call next() outside the forward, and "
            "pass the value in."
        ) from None
