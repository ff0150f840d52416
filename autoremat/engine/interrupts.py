"""Python drops an exception that a finalizer raises. During a step, a Ctrl-C is raised again."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any


class _Again:
    """Interrupts the main thread as it is freed, by a native call that cannot be interrupted."""

    __del__ = staticmethod(
        functools.partial(
            ctypes.pythonapi.PyThreadState_SetAsyncExc,
            ctypes.c_ulong(threading.main_thread().ident or 0),
            ctypes.py_object(KeyboardInterrupt),
        )
    )


def _on_unraisable(earlier: Callable[[Any], object], dropped: Any) -> object:
    """Python frees the result once this has returned, so the interrupt comes outside it."""
    return _Again() if issubclass(dropped.exc_type, KeyboardInterrupt) else earlier(dropped)


class Guard:
    """The hook is in place for as long as this lives."""

    _latest: Callable[[], Guard | None] = staticmethod(lambda: None)

    def __init__(self) -> None:
        self._earlier = sys.unraisablehook
        self._hook = sys.unraisablehook = functools.partial(_on_unraisable, self._earlier)

    @classmethod
    def shared(cls) -> Guard:
        guard = cls._latest()
        if guard is None or sys.unraisablehook is not guard._hook:
            cls._latest = weakref.ref(guard := cls())
        return guard

    def __del__(self) -> None:
        if sys.unraisablehook is getattr(self, "_hook", None):
            sys.unraisablehook = self._earlier
