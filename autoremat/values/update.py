"""Room in a plan for the optimizer's update."""

from __future__ import annotations

from dataclasses import dataclass

from autoremat import _released


@_released.pickled
@dataclass(frozen=True)
class Update:
    """What the optimizer's update needs of a compiled step's budget."""

    copies: float
    """Its workspace for one parameter, in copies of that parameter."""
    extra: int
    """The bytes that it needs besides."""
    early: bool
    """Whether each parameter is updated, and its gradient freed, as soon as that is ready."""
