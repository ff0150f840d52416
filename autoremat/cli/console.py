"""How every command reports warnings and errors, and how it stops."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

import click


@contextlib.contextmanager
def reporting(*expected: type[Exception]) -> Iterator[None]:
    """Show warnings and the `expected` errors as plain messages, with no traceback."""
    expected = (OSError, *expected)
    with warnings.catch_warnings(), _unwinding_on_sigterm():
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        try:
            yield
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has gone.
        except expected as error:
            raise click.ClickException(str(error)) from None


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Job schedulers stop a process with SIGTERM, which by default skips all cleaning up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
