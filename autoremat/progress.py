"""Says what a wait for planning is for: in a status line on a terminal, and else in the log."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

_log = logging.getLogger(__name__)

_DELAY_SECONDS = 2.0
_LOG_SECONDS = 5.0
"""Lines in a log or a notebook stay there, so they come later and at least this far apart."""


class _Line(tqdm):  # type: ignore[type-arg]
    """A bar without tqdm's background thread, which would outlive planning."""

    monitor_interval = 0


class Progress:
    """One line for all the stages of planning a call, so that their times add up."""

    def __init__(self) -> None:
        self._show: Callable[[str], None] | None = None

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        if self._show is not None:
            yield
            return
        is_terminal = getattr(sys.stderr, "isatty", bool)()
        with _on_a_line() if is_terminal else contextlib.nullcontext(_Log().show) as self._show:
            try:
                yield
            finally:
                self._show = None

    def stage(self, name: str) -> Callable[[], None]:
        """A function to call now and then while the stage runs."""

        def tick() -> None:
            if self._show is not None:
                self._show(name)

        return tick


@contextlib.contextmanager
def _on_a_line() -> Iterator[Callable[[str], None]]:
    layout = "autoremat: {desc} [{elapsed}]"
    with _Line(bar_format=layout, delay=_DELAY_SECONDS, leave=False, miniters=0) as line:

        def show(stage: str) -> None:
            line.set_description_str(stage, refresh=False)
            line.update(0)

        yield show


class _Log:
    """Names each stage of one wait once."""

    def __init__(self) -> None:
        self._start = self._latest = time.monotonic()
        self._named: set[str] = set()

    def show(self, stage: str) -> None:
        if stage not in self._named and (now := time.monotonic()) >= self._latest + _LOG_SECONDS:
            self._latest = now
            self._named.add(stage)
            _log.warning("autoremat is planning the step: %s (%d s).", stage, now - self._start)
