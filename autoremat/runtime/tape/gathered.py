"""Weights that a library takes back after a unit's forward, and that its recomputation needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoremat.compat import live
from autoremat.compat.gathering import FreedWeight
from autoremat.ir.spec import leaves
from autoremat.passes.capture import outputs as model_outputs
from autoremat.runtime.tape.notes import Storage
from autoremat.runtime.tape.versions import Versions


def give_back(versions: Versions, freed: Sequence[FreedWeight], returned: Any) -> None:
    """Have the tape hold none of the weights until the backward pass reaches what was `returned`.

    Each rank then gathers them all, since the ranks need not recompute the same operators.
    """
    found = leaves(model_outputs.fields(returned) or returned, torch.Tensor) if freed else ()
    with versions.lock, live.no_function(), live.no_dispatch():
        outputs = [output for output in found if output.grad_fn is not None]
        refills: list[Callable[[], None]] = []
        for storage, refill in freed if outputs else ():
            versions.let_go(storage, empty := Storage(device=storage.device))
            refills.append(functools.partial(refill, empty))
        for output in outputs:
            output.register_hook(functools.partial(_refill, refills))


def _refill(refills: list[Callable[[], None]], _: torch.Tensor) -> None:
    while refills:
        refills.pop()()
