"""The conditions that a backward pass starts from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from autoremat import compat
from autoremat.ir.spec import Layout, Spec

Autocast = tuple[tuple[str, torch.dtype], ...]


def autocast_state() -> Autocast:
    enabled = (device for device in compat.AUTOCAST_DEVICES if torch.is_autocast_enabled(device))
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


@contextlib.contextmanager
def autocast_as(state: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(compat.no_autocast())
        for device, dtype in state:
            stack.enter_context(torch.autocast(device, dtype))
        yield


@dataclass(frozen=True)
class Seeds:
    """How a backward pass starts. Each of these can change its kernels, and so its bits."""

    layouts: tuple[Layout | None, ...]
    """Of the gradient given for each output, if one is."""
    autocast: Autocast = ()

    @classmethod
    def of(cls, gradients: Sequence[torch.Tensor | None]) -> Seeds:
        layouts = (None if g is None else Layout.of(Spec.of(g)) for g in gradients)
        return cls(tuple(layouts), autocast_state())
