"""How every command reports warnings and errors, and how it stops."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import click

from autoremat.values.text import printable


def require(package: str, user: str) -> Any:
    """An optional package that sizing needs."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        wanted = "transformers" if package == "huggingface_hub" else package
        raise ValueError(
            f'{user} needs {error.name}: pip install "autoremat[sizing]", or pip install {wanted}'
        ) from error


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
def answering() -> Iterator[None]:
    """A model's own code can raise anything, and each error becomes one message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with reporting():
        try:
            yield
        except (click.ClickException, OSError):
            raise
        except Exception as error:
            is_worded = isinstance(error, ValueError | RuntimeError) and str(error)
            message = str(error) if is_worded else f"{type(error).__name__}: {error}"
            raise click.ClickException(printable(message.replace("\n", " "))) from None


def echo_json(kind: str, **body: Any) -> None:
    click.echo(json.dumps({"format": f"autoremat-{kind}", "version": 1, **body}, indent=1))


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
