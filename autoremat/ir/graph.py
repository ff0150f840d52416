"""The joint graph: forward and backward as ATen operators, in the order that they ran."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from autoremat.ir.seeds import Seeds
from autoremat.ir.spec import Outcome, Resident, Spec
from autoremat.values.costed import Pick
from autoremat.values.errors import Origin

COEFFICIENT = "coefficient"
"""How the placeholders' names begin for numbers that change from step to step and are no sizes."""


def add_node(
    graph: fx.Graph, kind: str, target: Any, args: Any, kwargs: Any = None, name: str | None = None
) -> fx.Node:
    """As `create_node`, which spends most of its time looking through the arguments."""
    node = graph.create_node(kind, target, name=name)
    node.args = args
    if kwargs:
        node.kwargs = kwargs
    return node


@dataclass(frozen=True)
class Value:
    """What is known about a node that is a tensor."""

    spec: Spec
    root: fx.Node
    """The node that owns its storage: itself, unless it is a view."""
    nbytes: int
    """The size of that storage."""
    resident: Resident | None = field(default=None, compare=False)
    """Given for a root that is a weight, so that measuring needs no stand-in for it."""


@dataclass(frozen=True)
class Computation:
    """What is known about a node that runs a kernel."""

    signature: str
    outcome: Outcome
    results: tuple[fx.Node, ...]
    """The roots that it allocates."""
    writes: tuple[fx.Node, ...]
    """The roots that it changes in place. Later nodes that use them see the change."""
    generator: torch.Generator | None
    """What it draws from, if it is random."""
    grad_mode: bool

    def touching(self, results: tuple[fx.Node, ...], writes: tuple[fx.Node, ...]) -> Computation:
        return Computation(
            self.signature, self.outcome, results, writes, self.generator, self.grad_mode
        )


@dataclass(frozen=True)
class Derivative:
    """What autograd did for one of the forward's operators."""

    received: fx.Node | None
    """The gradient of its first result."""
    given: tuple[fx.Node | None, ...]
    """Its part of the gradient of each tensor argument."""


@dataclass(frozen=True)
class Head:
    """A linear layer whose wide result the forward returns, or leaves to a recipe."""

    output: int
    """The position of that result among the outputs, or else of the layer's input."""
    inner: int
    width: int
    itemsize: int
    """Of the result."""
    trained_bytes: int
    """Of the weight's gradient."""

    @staticmethod
    def is_in_the_way(rows: int, inner: int, width: int, budget: int, is_seeded: bool) -> bool:
        """Whether a recipe pays. It holds a copy of the weight, so it needs many more rows than
        that. A loss on the result takes about six copies, and a recipe that is unread is free."""
        least = max(budget // (12 if is_seeded else 32), 1 << 19)
        return rows >= 2 * inner and 4 * rows * width >= least

    def tile_rows(self, rows: int, is_host: bool) -> int:
        """A recipe's tile is about as large as its input. An accelerator needs more to be busy."""
        return min(max(rows * self.inner // (2 * self.width), 32 if is_host else 128), 4096)


@dataclass(frozen=True)
class JointGraph:
    """One forward pass, and one backward pass for a given set of output gradients."""

    device: torch.device
    inputs: tuple[fx.Node, ...]
    forward: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    seeds: Seeds
    tangents: Mapping[int, fx.Node]
    """The placeholder for the gradient of each output that gets one."""
    backward: tuple[fx.Node, ...]
    gradients: Mapping[int, fx.Node]
    """The gradient for each slot that gets one."""
    slot_inputs: tuple[int, ...]
    """For each slot, the position of the input whose gradient it is, or is part of."""
    split: frozenset[int]
    """The slots that stand for one use of an input, and that autograd adds up."""
    values: Mapping[fx.Node, Value]
    computations: Mapping[fx.Node, Computation]
    origins: Mapping[fx.Node, Origin]
    derivatives: Mapping[fx.Node, Derivative] = field(default_factory=dict)
    """Only for operators whose backward is PyTorch's own."""
    picks: Mapping[fx.Node, Pick] = field(default_factory=dict)
    sizes_vary: bool = False
    """Whether it was traced with symbolic sizes, so that its program must serve others too."""
    resized_from: JointGraph | None = None
    """The graph at the sizes that it was traced and timed at, if its own are others."""
    deferred: tuple[Head, ...] = ()
    hooked: tuple[int, ...] = ()
    """The positions of the inputs whose gradients then go through a hook of the user's."""
    arrivals: tuple[int, ...] = ()
    """With other ranks, the slots of the weights in the order that autograd serves them."""
    literals: tuple[int, ...] = ()
    """The positions of the inputs that the step makes before the graph runs."""
    parked: tuple[int, ...] = ()
    """The positions of the inputs that are not on the device."""
    numbers: Mapping[str, int] = field(default_factory=dict)
    """By its placeholder's name, the value of each size that varies."""
    lowerings: dict[object, Any] = field(default_factory=dict, init=False, compare=False)
    """By device. Lowering keeps its result here for the graphs that are resized from this one."""
