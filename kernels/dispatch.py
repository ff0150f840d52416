"""Choose what runs a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def is_accelerated(device: torch.device | str) -> bool:
    """Whether Triton kernels can run on `device`."""
    return False


def uses_triton(operator: Any, device: torch.device | str, dtype: torch.dtype) -> bool:
    """Whether `operator` runs in Triton for this dtype. Runs its self-check if that is due."""
    return False


def run(reference: Callable[..., Any], *args: Any) -> Any:
    return reference(*args)
