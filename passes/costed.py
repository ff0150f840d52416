"""A planner's problem, with the labels that reports and errors need."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from autoremat.passes.errors import Origin
from autoremat.planner.problem import Problem
from autoremat.planner.simulator import Simulation, simulate


@dataclass(frozen=True)
class CostedGraph:
    problem: Problem
    eager: Problem
    """The same graph, writing in place only where plain PyTorch does."""
    origins: tuple[Origin, ...]
    """By operator number."""
    outputs: frozenset[int]
    gradients: frozenset[int]

    @cached_property
    def unplanned(self) -> Simulation:
        return simulate(self.eager, range(len(self.eager.ops)))
