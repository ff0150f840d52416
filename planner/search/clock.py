"""A deadline for the search, and solver calls that Ctrl-C can stop."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


class Clock:
    """Counts down from `seconds`, calling `tick` whenever it is looked at."""

    def __init__(self, seconds: float, tick: Callable[[], None] | None = None) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self.limit = seconds
        """Those of the whole search, also in a share of it."""
        self._tick = tick
        self._expiries: list[bool] = []

    @property
    def cut_short(self) -> bool:
        """Whether this clock, or a share of it, has been found expired."""
        return bool(self._expiries)

    def left(self) -> float:
        if self._tick is not None:
            self._tick()
        return max(self._deadline - time.monotonic(), 0.0)

    def expired(self) -> bool:
        if self.left():
            return False
        self._expiries[:] = [True]
        return True

    def share(self, fraction: float) -> Clock:
        """A clock that runs out after `fraction` of the time left."""
        return self._child(self.left() * fraction)

    def at_least(self, fraction: float) -> Clock:
        """A clock with the time left, or with `fraction` of the whole time if that is more."""
        return self._child(max(self.left(), fraction * self._seconds))

    def _child(self, seconds: float) -> Clock:
        clock = Clock(seconds, self._tick)
        clock.limit, clock._expiries = self.limit, self._expiries
        return clock

    def paced(self, steps: int) -> Iterator[float]:
        """Shares from 0 to 1 in `steps` steps, or in fewer if time runs out at that pace.

        The first third of the time is grace, so that a slow start alone changes nothing.
        """
        hurry = self.left() * 2 / 3
        for step in range(steps):
            if self.expired():
                return
            late = 1 - self.left() / hurry
            if late > step / steps:
                self._expiries[:] = [True]
            yield max(step / steps, late)

    def run(self, work: Callable[[], T], stop: Callable[[], object]) -> T:
        """Do native `work` on another thread, where it cannot hold up a signal or the deadline."""
        future: Future[T] = Future()

        def carry() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

        try:
            threading.Thread(target=carry).start()  # A signal may come before this returns.
            while not wait([future], 0.05).done and not self.expired():
                pass
        except BaseException:
            future.cancel()
            raise
        finally:
            while not future.done():
                stop()
                wait([future], 0.01)
        return future.result()
