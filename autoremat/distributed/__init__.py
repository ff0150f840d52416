"""Plans for the ranks of a distributed run, pipeline layouts, and checkpoints for any layout."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from autoremat.distributed.errors import CheckpointError
from autoremat.distributed.layout import PipelineLayout

if TYPE_CHECKING:
    from autoremat.distributed.load import load_checkpoint
    from autoremat.distributed.save import save_checkpoint

__all__ = ["CheckpointError", "PipelineLayout", "load_checkpoint", "save_checkpoint"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a layout can be had without importing torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{name.removesuffix('_checkpoint')}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return list(__all__)
