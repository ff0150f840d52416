"""Finds the tensors that compiled segments may pass to each other in channels-last.

Nothing else ever sees one. PyTorch's own operators would give other layouts than were traced, and
its batch norm on the CPU rounds three times as badly in that layout, which Inductor's does not.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Call, Layout, Operand, Probe, Spec
from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.simulator import Run
from autoremat.values.budgets import BudgetError

aten = torch.ops.aten

_IMAGES: dict[Any, int] = {aten.convolution.default: 1, aten.convolution_backward.default: 2}
"""How many of the first arguments are images."""
_CHANNELS_LAST = Layout.of(Spec((2, 2, 2, 2), (8, 1, 4, 2), torch.float32, torch.device("meta")))


def turned(spec: Spec) -> Spec:
    return spec._replace(stride=_CHANNELS_LAST.strides_for(spec.shape))


def is_convolution(node: fx.Node | None, joint: JointGraph) -> bool:
    """One over two dimensions."""
    if node is None or node.target not in _IMAGES:
        return False
    return len(joint.values[node.all_input_nodes[0]].spec.shape) == 4


def pays(lowered: Lowered, probe: Probe) -> bool:
    """Whether the step's convolutions are measured to be faster in channels-last. Each is timed in
    both layouts in turn, since a machine's speed drifts by more than they differ."""
    joint = lowered.joint
    nodes = [a.node for a in lowered.accesses if a.node and is_convolution(a.node, joint)]

    def seconds(node: fx.Node, is_turned: bool) -> float:
        return probe(_call(node, joint, is_turned)).seconds

    try:
        return sum(seconds(node, False) - seconds(node, True) for node in nodes) > 0
    except BudgetError:
        return False


def turnable(
    lowered: Lowered, runs: Sequence[Run], spans: Iterable[tuple[int, int]]
) -> frozenset[str]:
    """The images that only the runs in `spans` touch."""
    joint, problem = lowered.joint, lowered.problem
    shapes = {
        joint.values[image].spec.shape
        for access in lowered.accesses
        if access.node and is_convolution(access.node, joint)
        for image in access.node.all_input_nodes[: _IMAGES[access.node.target]]
    }
    inside = {position for span in spans for position in range(*span)}
    others = (problem.ops[run.op] for at, run in enumerate(runs) if at not in inside)
    seen = {storage for op in others for storage in (*op.reads, *op.makes)}
    seen.update(move.storage for run in runs for move in run.moves)
    seen.update(number for number, storage in enumerate(problem.storages) if storage.held)
    # A backward pass that nothing expected makes the others again, from the irreplaceable ones.
    fixed = {*lowered.flow.gradients.values(), *lowered.flow.irreplaceable}
    fixed.update(lowered.names[storage] for storage in seen)
    return frozenset(
        name
        for access in lowered.accesses
        for root, name in access.makes.items()
        if joint.values[root].spec.shape in shapes and name not in fixed
    )


def _call(node: Any, joint: JointGraph, is_turned: bool) -> Call:
    images = node.args[: _IMAGES[node.target]] if is_turned else ()
    operands = node.all_input_nodes

    def operand(source: fx.Node) -> Any:
        value = joint.values[source]
        spec = turned(value.spec)._replace(offset=0) if source in images else value.spec
        resident = None if source in images else joint.values[value.root].resident
        return Operand(spec, operands.index(source), False, resident=resident)

    return Call(node.target, tuple(fx.map_arg(node.args, operand)), {}, occasion="layouts")
