"""What the user has decided about recomputation, ahead of the solver."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Constraints on a plan."""
