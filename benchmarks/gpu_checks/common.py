"""What the parts share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Figures = dict[str, Any]
"""What a check measured. It has failed if its "ok" is false."""
Checks = Iterator[tuple[str, Callable[[], Figures]]]
MIB = 2**20


@dataclass(frozen=True)
class Setup:
    device: str
    compile: bool
    tokens: int
    """In a batch of the 1B Llama. The kernels' sizes follow it."""

    def size(self, real: Any, toy: Any) -> Any:
        return real if self.device == "cuda" else toy
