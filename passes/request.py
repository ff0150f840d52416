"""One call of a module, and the Python state that it can reach."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import nn

from autoremat.passes import compat
from autoremat.passes.state import Reads, Snapshot


@dataclass(frozen=True)
class Request:
    model: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Collection[str | int] | None = None
    name: str = ""
    """The module's place in a larger model, of which this call is one part."""

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    def model_snapshot(self, reads: Reads) -> Snapshot:
        snapshot = Snapshot(reads.names).add(self.model, self.forward, compat.GLOBAL_MODULE_HOOKS)
        for (_, name), namespace in reads.variables.items():
            snapshot.add_variable(namespace, name)
        return snapshot

    def snapshot(self, reads: Reads, model: Snapshot | None = None) -> Snapshot:
        """In two layers, so that the model's can be reused while it is current."""
        model = model or self.model_snapshot(reads)
        return Snapshot(reads.names, model).add(self.args, *self.kwargs, *self.kwargs.values())

    def full_snapshot(self, reads: Reads) -> Snapshot:
        """In one layer, for finding and undoing changes."""
        return self.model_snapshot(reads).add(self.args, self.kwargs)
