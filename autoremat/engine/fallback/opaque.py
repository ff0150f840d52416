"""A module that cannot be traced, as one operator that is kept or rerun whole."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from autoremat.engine.rehearsal.rehearsal import Rehearsal
from autoremat.ir.spec import leaves
from autoremat.passes.capture.python.state import Reads
from autoremat.passes.capture.request import Request


@dataclass(frozen=True)
class Profile:
    seconds: float
    saved: int
    """Bytes that it saved for its backward, on the data that it was given."""
    worst: int
    """The most that it can save on other data."""
    is_dynamic: bool
    is_repeatable: bool
    reads: Reads


def profile(request: Request, device: torch.device) -> Profile:
    rehearsal = Rehearsal(request, device)
    pilot = rehearsal.pilot
    worst = math.ceil(pilot.saved_bytes * pilot.growth)
    return Profile(
        rehearsal.seconds,
        pilot.saved_bytes,
        worst,
        pilot.has_dynamic_shapes,
        rehearsal.is_repeatable,
        rehearsal.reads,
    )


def run_twice(
    request: Request, reads: Reads, plainly: Callable[[], contextlib.AbstractContextManager[None]]
) -> Any:
    """Run now without saving anything, and again when the backward needs it.

    The rerun sees the Python state that the first run saw, and what it changes is undone.
    """
    before = request.full_snapshot(reads)
    before.watch_generators()

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), _Reentered(as_before)

    @contextlib.contextmanager
    def as_before() -> Iterator[None]:
        with plainly(), before.rewound():
            yield

    def run(*_: torch.Tensor) -> Any:
        return request.run()

    # Passed so that a change to them is noticed, and their device's generator is replayed.
    tensors = leaves((request.args, request.kwargs), torch.Tensor)
    # Stopping early throws an exception through the module, and TorchScript does not let it out.
    with set_checkpoint_early_stop(False):
        return checkpoint(run, *tensors, use_reentrant=False, context_fn=contexts)


class _Reentered(contextlib.ExitStack):  # type: ignore[type-arg]
    """A retained graph enters its context once for each backward pass."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        super().__init__()
        self._make = make

    def __enter__(self) -> Any:
        return self.enter_context(self._make())
