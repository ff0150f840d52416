"""Remembers whether a model's steps start on the tape, and why."""

from __future__ import annotations

import warnings

from autoremat.values.errors import CaptureError, LeakError, Origin
from autoremat.values.text import printable

_MOST_DEBT, _REPAID = 8.0, 0.25
"""A step that needs a new graph adds one to a debt, and any other takes a little off."""


class Fallback:
    """Each engine has one. Once it has a `reason`, no stream is opened again."""

    def __init__(self) -> None:
        self.reason: CaptureError | None = None
        self._has_retried, self._debt = False, 0.0

    def note(self, failure: CaptureError | None) -> None:
        """Later steps start on the tape, unless a library may only have been setting itself up."""
        if isinstance(failure, LeakError) and not self._has_retried:
            self._has_retried = True
        elif failure is not None and self.reason is None:
            self.reason = failure
            message = f"{failure} The step runs on the tape, where its calls run one by one."
            warnings.warn(printable(message), stacklevel=1)

    def end_step(self, has_captured: bool) -> None:
        self._debt = max(self._debt + (1 if has_captured else -_REPAID), 0)
        if self._debt > _MOST_DEBT:
            reason = "needs a new graph too often, as its calls or their sizes keep changing"
            self.note(CaptureError(reason, "", Origin()))
