"""Who reads and writes what in a joint graph, for the passes that look for patterns in it."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Spec

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Uses:
    """A joint graph's nodes in order, with the users of each and the writers of each storage."""

    def __init__(self, joint: JointGraph) -> None:
        self.joint = joint
        self.nodes = (*joint.forward, *joint.backward)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.users: dict[fx.Node, list[fx.Node]] = collections.defaultdict(list)
        self.readers: dict[fx.Node, list[fx.Node]] = collections.defaultdict(list)
        """By root, the kernels that take it or a view of it."""
        self.writers: dict[fx.Node, list[fx.Node]] = collections.defaultdict(list)
        """By root."""
        for node in self.nodes:
            for source in node.all_input_nodes:
                self.users[source].append(node)
                if node in joint.computations and source in joint.values:
                    self.readers[self.root(source)].append(node)
            for root in joint.computations[node].writes if node in joint.computations else ():
                self.writers[root].append(node)
        self.inputs = frozenset(joint.inputs)
        self.returned = frozenset((*joint.outputs, *joint.gradients.values()))

    def calls(self, *ops: Any) -> Iterator[fx.Node]:
        """The forward's calls of any of `ops`."""
        return (node for node in self.joint.forward if any(node.target is op for op in ops))

    def spec(self, node: fx.Node) -> Spec:
        return self.joint.values[node].spec

    def kind(self, node: fx.Node) -> object:
        """Equal for tensors that combine with no broadcast and no cast."""
        return self.spec(node).shape, self.spec(node).dtype

    def root(self, node: fx.Node) -> fx.Node:
        return self.joint.values[node].root

    def is_tensor(self, argument: Any) -> bool:
        return isinstance(argument, fx.Node) and argument in self.joint.values

    def in_forward(self, node: fx.Node) -> bool:
        return self.position[node] < len(self.joint.forward)

    def forward_users(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in self.users[node] if self.in_forward(user)]

    def is_steady(self, node: fx.Node, since: fx.Node) -> bool:
        """Whether the tensor keeps its contents from `since` on, in this step and the next."""
        writers = self.writers[self.root(node)]
        if writers and self.root(node) in self.inputs:
            return False
        return all(self.position[writer] < self.position[since] for writer in writers)


def is_sum(node: fx.Node) -> bool:
    """Whether the node adds two different tensors."""
    is_plain = len(node.args) == len(node.all_input_nodes) == 2 and not node.kwargs
    return node.target is torch.ops.aten.add.Tensor and is_plain


def is_call(node: Any, *ops: Any) -> bool:
    return isinstance(node, fx.Node) and any(node.target is op for op in ops)


def is_cast(uses: Uses, node: Any) -> bool:
    """Whether the node only changes a floating type."""
    if not is_call(node, torch.ops.aten._to_copy.default):
        return False
    old, new = uses.spec(node.args[0]), uses.spec(node)
    return old.device == new.device and old.dtype in FLOATS and new.dtype in FLOATS
