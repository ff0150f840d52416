"""What an optimizer's update needs in memory, and updating one parameter at a time."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from autoremat import compat, devices
from autoremat.compat import live
from autoremat.engine.ledger import Ledger
from autoremat.passes.capture.exits import is_users
from autoremat.planning import optimizers
from autoremat.values.update import Update

_SAMPLE = (256, 256)
_UNKNOWN_COPIES = 4
"""Assumed for an optimizer from outside `torch.optim`. Adam with weight decay needs as many."""
_SCALARS_EACH = 4
"""For each parameter: its norm when clipping, and the scalars of its update."""


def needs(optimizer: Optimizer, early: bool) -> Update:
    """Measured on small stand-ins, with a new optimizer of the same class and settings."""
    copies, extra = 0.0, 0
    for group in optimizer.param_groups:
        parameters = [p for p in group["params"] if p.requires_grad]
        if not parameters:
            continue
        device = devices.of(parameters[0].device)
        scalars = _SCALARS_EACH * device.footprint(8) * (len(parameters) + 4)
        if not optimizers.is_from_torch(optimizer):
            copies, extra = _UNKNOWN_COPIES, extra + scalars
            continue
        used = functools.partial(_copies_used, type(optimizer), group, parameters[0])
        # An optimizer with `foreach` works on all of a group's parameters at once.
        of_each = 0.0 if early else (used(4) - used(2)) / 2
        copies = max(copies, used(1) if early else used(2) - 2 * of_each)
        total = sum(device.footprint(p.nbytes) for p in parameters)
        extra += scalars + int(of_each * total)
    return Update(copies, extra, early)


def _copies_used(kind: Any, group: dict[str, Any], like: torch.Tensor, count: int) -> float:
    samples = [torch.ones(_SAMPLE, dtype=like.dtype, device=like.device) for _ in range(count)]
    step = optimizers.stepped(kind, group, samples).step
    peak = devices.of(like.device).peak(step, worst_case=False)
    return math.ceil(4 * peak / samples[0].nbytes - 0.5) / 4


@contextlib.contextmanager
def as_gradients_arrive(optimizer: Optimizer) -> Iterator[None]:
    """Within the block, each parameter is updated and loses its gradient as soon as it has one."""

    def update(group: dict[str, Any], parameter: torch.Tensor) -> None:
        groups, alone = optimizer.param_groups, group | {"params": [parameter]}
        settings = dict(alone)
        optimizer.param_groups = [alone]
        try:
            optimizer.step()
        finally:
            optimizer.param_groups = groups
        parameter.grad = None
        if any(settings.get(name) is not value for name, value in alone.items()):
            raise RuntimeError(
                f"{type(optimizer).__name__} keeps state for a whole group, so it cannot update "
                "one parameter at a time. Leave out update_in_backward."
            )

    with contextlib.ExitStack() as hooks:
        for group in optimizer.param_groups:
            for parameter in filter(lambda p: p.requires_grad, group["params"]):
                hook = functools.partial(update, group)
                hooks.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
        yield


def hooked_inputs(inputs: Sequence[torch.Tensor]) -> frozenset[int]:
    """The positions of those with a hook of the user's that runs once they have their gradient."""
    found = enumerate(map(compat.accumulation_hooks, inputs))
    return frozenset(at for at, hooks in found if hooks and any(map(is_users, hooks.values())))


class UpdateHooks:
    """Learns whether a model's hooks free its gradients, as an optimizer in the backward does."""

    def __init__(self) -> None:
        self.free: bool | None = None

    def watch(self, node: Any, weights: Sequence[torch.Tensor], ledger: Ledger, bet: bool) -> None:
        """`node` begins the backward of these `weights`. With `bet`, their plan counts on it."""

        def note() -> None:
            kept = sum(weight.grad.nbytes for weight in weights if weight.grad is not None)
            self.free, ledger.peak = not kept, ledger.peak + kept * bet

        node.register_prehook(lambda _: live.at_end_of_backward(note))
