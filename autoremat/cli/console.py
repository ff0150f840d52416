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
    """Show warnings and the `expected` errors as plain messages, with no traceback.

    A command that loads a model expects any `Exception`, since the model's own code runs.
    """
    expected = (OSError, *expected)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), _unwinding_on_sigterm():
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        try:
            yield
        except (click.ClickException, BrokenPipeError):
            raise  # click shows its own errors, and ends quietly when a reader has gone.
        except expected as error:
            is_worded = isinstance(error, OSError | ValueError | RuntimeError) and str(error)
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
