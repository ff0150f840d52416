"""Plans for the ranks of a distributed run, pipeline layouts, and checkpoints for any layout."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from autoremat import _released
from autoremat.distributed.checkpoints.errors import CheckpointError
from autoremat.values.layout import PipelineLayout

if TYPE_CHECKING:
    from autoremat.distributed.checkpoints.load import load_checkpoint
    from autoremat.distributed.checkpoints.save import save_checkpoint

__all__ = ["CheckpointError", "PipelineLayout", "load_checkpoint", "save_checkpoint"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a layout can be had without importing torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _released.load(name)


def __dir__() -> list[str]:
    return list(__all__)
