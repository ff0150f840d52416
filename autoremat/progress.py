"""A status line for planning that takes a while. It shows on a terminal and nowhere else."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

_DELAY_SECONDS = 2.0


class _Line(tqdm):  # type: ignore[type-arg]
    """A bar without tqdm's background thread, which would outlive planning."""

    monitor_interval = 0


class Progress:
    """One line for all the stages of planning a call, so that their times add up."""

    def __init__(self) -> None:
        self._line: _Line | None = None

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        is_terminal = getattr(sys.stderr, "isatty", bool)()
        if self._line is not None or not is_terminal:
            yield
            return
        layout = "autoremat: {desc} [{elapsed}]"
        with _Line(bar_format=layout, delay=_DELAY_SECONDS, leave=False, miniters=0) as line:
            self._line = line
            try:
                yield
            finally:
                self._line = None

    def stage(self, name: str) -> Callable[[], None]:
        """A function to call now and then while the stage runs."""

        def tick() -> None:
            if self._line is not None:
                self._line.set_description_str(name, refresh=False)
                self._line.update(0)

        return tick
