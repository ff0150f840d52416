"""A planner's problem, with the labels that reports and errors need."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from autoremat.planner.problem import Problem
from autoremat.planner.simulator import Simulation, simulate
from autoremat.values.errors import Origin


@dataclass(frozen=True)
class Label:
    """What a tensor looks like."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Pick:
    """What an operator is, if it is more than one of PyTorch's own kernels."""

    kind: Literal["fused", "packed", "resharded"]
    detail: str
    """Such as "linear and cross-entropy, 512 rows at a time"."""


@dataclass(frozen=True)
class CostedGraph:
    """A problem, with each operator's origin and each storage's label. Lowering makes it."""

    problem: Problem
    eager: Problem
    """The same graph, writing in place only where plain PyTorch does."""
    origins: tuple[Origin, ...]
    """By operator number."""
    outputs: frozenset[int]
    gradients: frozenset[int]
    tensors: tuple[Label | None, ...]
    """By storage number. None for a storage that stands for no one tensor."""
    inputs: tuple[tuple[Label, ...], ...]
    """By operator number, the weights, buffers and arguments of the model that it reads."""
    picks: Mapping[int, Pick]
    """By operator number."""
    traced: CostedGraph | None = None
    """The graph as the model runs it, if this one is an alternative to that."""
    variant: tuple[str, ...] = ()
    """The changes that make this graph from `traced`."""

    @cached_property
    def unplanned(self) -> Simulation:
        if self.traced is not None:
            return self.traced.unplanned
        return simulate(self.eager, range(len(self.eager.ops)))
