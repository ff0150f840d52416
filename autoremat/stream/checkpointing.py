"""Takes over `torch.utils.checkpoint`: the checkpointed function simply runs."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from autoremat import compat
from autoremat.compat import streaming
from autoremat.compat.patches import patched

_tell: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar("tell")


def _warn() -> None:
    warnings.warn(
        "The model uses activation checkpointing. autoremat takes it over and decides what to "
        "recompute, so it can be switched off.",
        stacklevel=1,
    )


@contextlib.contextmanager
def replaced(tell: Callable[[], None]) -> Iterator[None]:
    """Take over every call, on the tape too, and have `tell` say so in place of the warning."""
    token = _tell.set(tell)
    try:
        with taken_over():
            yield
    finally:
        _tell.reset(token)


@contextlib.contextmanager
def taken_over() -> Iterator[None]:
    seen = []

    def steps(_: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        seen.append(True)
        contexts = streaming.checkpoint_contexts(args, kwargs)
        first = contexts()[0]
        with contextlib.nullcontext() if streaming.is_checkpoint_context(first) else first:
            yield

    def run(_: Any, cls: type, function: Any, keeps_generator: bool, *inputs: Any) -> Any:
        seen.append(True)
        # The reentrant kind gives no gradients at all unless an input needs one.
        needed = any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
        with torch.set_grad_enabled(needed and torch.is_grad_enabled()):
            return function(*inputs)

    with patched(*compat.CHECKPOINT_STEPS, steps), patched(CheckpointFunction, "apply", run):
        yield
    if seen:
        _tell.get(_warn)()
