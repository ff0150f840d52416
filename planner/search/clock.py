"""The search's limits of time and of work, and solver calls that Ctrl-C can stop."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

_LOOK = 2000
"""Units of work between two looks at the time. A unit is a few microseconds."""


class Clock:
    """Counts down from `seconds` and from `work`, calling `tick` whenever it is looked at."""

    def __init__(
        self, seconds: float, tick: Callable[[], None] | None = None, work: float = math.inf
    ) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._tick, self._work = tick, work
        self.spent = 0
        self._expiries: list[bool] = []

    @property
    def cut_short(self) -> bool:
        """Whether this clock, or a share of it, has been found out of time."""
        return bool(self._expiries)

    def left(self) -> float:
        if self._tick is not None:
            self._tick()
        return max(self._deadline - time.monotonic(), 0.0)

    def expired(self) -> bool:
        if self.left():
            return self.spent >= self._work
        self._expiries[:] = [True]
        return True

    def spend(self, work: int) -> bool:
        """Count `work`, and say now and then if the clock has expired. For inner loops."""
        self.spent += work
        return self.spent % _LOOK < work and self.expired()

    def untimed(self, work: float = math.inf) -> Clock:
        """A clock that only `work` runs down, so that it stops at the same place on any machine."""
        return Clock(math.inf, self._tick, work)

    def share(self, fraction: float) -> Clock:
        """A clock that runs out after `fraction` of the time left."""
        return self._child(self.left() * fraction)

    def at_least(self, fraction: float) -> Clock:
        """A clock with the time left, or with `fraction` of the whole time if that is more."""
        return self._child(max(self.left(), fraction * self._seconds))

    def _child(self, seconds: float) -> Clock:
        clock = Clock(seconds, self._tick)
        clock._expiries = self._expiries
        return clock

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
