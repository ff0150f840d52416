"""What the parts share."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch

import mock_gpu

Figures = dict[str, Any]
"""What a check measured. It has failed if its "ok" or its "right" is false.

"right" is the verdict on values, which the mock GPU cannot give. "ok" covers the rest."""
Checks = Iterator[tuple[str, Callable[[], Figures]]]
MIB = 2**20


class Inapplicable(Exception):
    """This machine lacks what the check is about."""


@dataclass(frozen=True)
class Setup:
    device: str
    compile: bool
    tokens: int
    """In a batch of the 1B Llama. The kernels' sizes follow it."""
    toy: bool

    def size(self, real: Any, toy: Any) -> Any:
        return toy if self.toy else real


@contextlib.contextmanager
def card_of(nbytes: int) -> Iterator[None]:
    """Allocations fail once the process holds `nbytes` on the device."""
    gc.collect()
    torch.cuda.empty_cache()
    if mock_gpu.is_active():
        with patch.dict(os.environ, MOCK_MIB=str(nbytes // MIB)):
            yield
        return
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(nbytes / total, 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Plain PyTorch does not repeat its own attention and convolution gradients without this."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
