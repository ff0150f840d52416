"""Callbacks that put a framework's training steps under a budget. Each imports it on first use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoremat.integrations.lightning import LightningCallback
    from autoremat.integrations.trainer import TrainerCallback

__all__ = ["LightningCallback", "TrainerCallback"]

_HOMES = {
    "LightningCallback": ("lightning", "lightning"),
    "TrainerCallback": ("trainer", "transformers"),
}
"""Each one's module, and the extra that installs its framework."""


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, extra = _HOMES[name]
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        if error.name != extra:
            raise
        raise ModuleNotFoundError(
            f'{name} needs {extra}. Install it with: pip install "autoremat[{extra}]"', name=extra
        ) from None


def __dir__() -> list[str]:
    return __all__
