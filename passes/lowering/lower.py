"""From a joint graph to the costed graph that the planner takes."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import fx

from autoremat import devices
from autoremat.compat import OpOverload
from autoremat.devices import Device
from autoremat.ir import operators
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import leaves
from autoremat.passes.lowering import aliasing
from autoremat.passes.lowering.aliasing import Access, Dataflow
from autoremat.planner.problem import Op, Problem, Storage
from autoremat.planner.simulator import Run
from autoremat.values.costed import CostedGraph, Label, Pick
from autoremat.values.errors import Origin

_LOOSE_SCALARS = 8
"""Room for the scalars that a training loop makes from the loss, such as `loss / steps`."""
_OUTSIDE_LOSS_COPIES = 3
"""Room for a loss computed outside the model, in copies of each output besides its gradient
and the copy that stays. `(output - y).pow(2).mean()` needs all three."""


@dataclass(frozen=True)
class Lowered:
    """A problem, and what its operators and storages stand for."""

    joint: JointGraph
    device: Device
    flow: Dataflow
    problem: Problem
    accesses: tuple[Access, ...]
    """By operator number."""
    names: tuple[str, ...]
    """By storage number."""
    traced: CostedGraph | None = None
    variant: tuple[str, ...] = ()
    early: Mapping[str, fx.Node] = dataclasses.field(default_factory=dict)
    """The gradients that are used up in the backward, each with the parameter that it updates."""

    @cached_property
    def graph(self) -> CostedGraph:
        ops = tuple(
            op if self._in_place_in_eager(number) else dataclasses.replace(op, reuses=())
            for number, op in enumerate(self.problem.ops)
        )
        storages = tuple(Storage(storage.size, storage.held) for storage in self.problem.storages)
        numbers = {name: number for number, name in enumerate(self.names)}
        roots = {name: root for access in self.accesses for root, name in access.makes.items()}
        picks = {number: self._pick(access.node) for number, access in enumerate(self.accesses)}
        inputs = set(self.joint.inputs)
        return CostedGraph(
            self.problem,
            Problem(ops, storages, self.problem.boundary),
            tuple(self.joint.origins[a.node] if a.node else Origin() for a in self.accesses),
            outputs=frozenset(numbers[name] for name in self.flow.outputs.values()),
            gradients=frozenset(numbers[name] for name in self.flow.gradients.values()),
            tensors=tuple(self._label(roots[n]) if n in roots else None for n in self.names),
            inputs=tuple(self._inputs(access.node, inputs) for access in self.accesses),
            picks={number: pick for number, pick in picks.items() if pick is not None},
            traced=self.traced,
            variant=self.variant,
        )

    def resuming_from(self, kept: Collection[str]) -> Lowered:
        """The problem when a forward pass has already run and left only `kept`."""
        problem = self.problem
        storages = tuple(
            dataclasses.replace(storage, dropped=name not in kept)
            if op < problem.boundary and problem.ops[op].recomputable and not storage.held
            else storage
            for storage, name, op in zip(
                problem.storages, self.names, problem.producer, strict=True
            )
        )
        return dataclasses.replace(self, problem=dataclasses.replace(problem, storages=storages))

    def freed(self, run: Run) -> list[str]:
        """What the run lets go of. A gradient goes only once it has been handed over."""
        names = (self.names[storage] for storage in run.frees if storage < len(self.names))
        return [name for name in names if name not in self.early]

    def last_uses(self, schedule: Iterable[int]) -> dict[str, int]:
        """By the name of a storage or an input, the last position that touches it."""
        last: dict[str, int] = {}
        for position, number in enumerate(schedule):
            op, inputs = self.problem.ops[number], self.accesses[number].inputs
            names = [self.names[s] for s in (*op.reads, *op.makes) if s < len(self.names)]
            last.update(dict.fromkeys((*names, *(node.name for node in inputs)), position))
        return last

    def _label(self, root: fx.Node) -> Label:
        spec = self.joint.values[root].spec
        return Label(spec.shape, str(spec.dtype).removeprefix("torch."))

    def _inputs(self, node: fx.Node | None, inputs: set[fx.Node]) -> tuple[Label, ...]:
        values = self.joint.values
        roots = (values[n].root for n in (node.all_input_nodes if node else ()) if n in values)
        return tuple(self._label(root) for root in roots if root in inputs)

    def _pick(self, node: fx.Node | None) -> Pick | None:
        if node is None or not isinstance(node.target, OpOverload):
            return None
        if node not in self.joint.picks and operators.is_collective(node.target):
            return Pick("resharded", operators.name(node.target))
        return self.joint.picks.get(node)

    def _in_place_in_eager(self, op: int) -> bool:
        """Plain PyTorch writes in place only where told to, and to add up gradients."""
        node = self.accesses[op].node
        if node is None or self.joint.computations[node].writes:
            return True
        return op > self.problem.boundary and node.target is torch.ops.aten.add.Tensor


def lower(joint: JointGraph, device: Device | None = None) -> Lowered:
    """`device` is the one to count bytes for, if not the traced one."""
    device = device or devices.of(joint.device)
    flow = aliasing.analyse(joint)
    roots = {name: root for access in flow.accesses for root, name in access.makes.items()}
    numbers = {name: number for number, name in enumerate(roots)}
    held = {*flow.outputs.values(), *flow.gradients.values(), *flow.irreplaceable}
    storages = [Storage(_size(joint, root, device), name in held) for name, root in roots.items()]
    # One more storage, which has no tensor, stands for what the training loop adds.
    storages.append(Storage(loop_scalars(device) + _loss_room(joint, device)[0], held=True))
    ops = tuple(
        _boundary(joint, access, numbers, device)
        if access.node is None
        else _op(joint, access, numbers, device)
        for access in flow.accesses
    )
    problem = Problem(
        (*ops[:-1], _with_sums(ops[-1], joint, device)), tuple(storages), flow.boundary
    )
    return Lowered(joint, device, flow, problem, flow.accesses, (*roots, "loop"))


def loop_scalars(device: Device) -> int:
    return _LOOSE_SCALARS * device.footprint(4)


def loss_room(seeds: Sequence[tuple[int, torch.dtype]]) -> tuple[int, int]:
    """The lasting and the passing bytes of a loss outside the model, beyond the outputs' gradients.

    `seeds` has those gradients' sizes and types. A loss such as `mse_loss` is a view of a tensor as
    large as the output, and keeps it alive. Autocast and most loops take a loss in fp32.
    """
    wide = sum(nbytes * max(1, 4 // dtype.itemsize) for nbytes, dtype in seeds)
    return wide, (_OUTSIDE_LOSS_COPIES + 1) * wide - sum(nbytes for nbytes, _ in seeds)


def _loss_room(joint: JointGraph, device: Device) -> tuple[int, int]:
    specs = {node: joint.values[node].spec for node in joint.tangents.values()}
    return loss_room([(_size(joint, n, device), s.dtype) for n, s in specs.items() if s.shape])


def _size(joint: JointGraph, root: fx.Node, device: Device) -> int:
    value = joint.values[root]
    on_device = value.spec.device == joint.device
    return device.footprint(value.nbytes) if on_device else 0


def reusable_arguments(joint: JointGraph, access: Access) -> dict[str, fx.Node]:
    """The arguments that the kernel's result can be written over, by their versions."""
    assert access.node is not None
    computation = joint.computations[access.node]
    nodes = leaves((access.node.args, access.node.kwargs), fx.Node)
    arguments = [node for node in nodes if node in joint.values]
    values = [joint.values[node] for node in arguments]
    found = {}
    for index in computation.outcome.reusable:
        value = values[index]
        whole = value.nbytes == joint.values[access.node].nbytes and not value.spec.offset
        alone = all(other.root is not value.root or other.spec == value.spec for other in values)
        # A placeholder's memory belongs to the caller.
        if whole and alone and value.root.op != "placeholder":
            found[access.reads[value.root]] = arguments[index]
    return found


def _op(joint: JointGraph, access: Access, numbers: Mapping[str, int], device: Device) -> Op:
    assert access.node is not None and not isinstance(access.node.target, str)
    computation = joint.computations[access.node]
    overwritten = [access.reads[root] for root in access.makes if root in access.reads]
    workspace = computation.outcome.workspace
    if computation.generator is not None:
        workspace += device.replay_bytes
    return Op(
        name=operators.name(access.node.target),
        cost=computation.outcome.seconds,
        reads=tuple(numbers[name] for name in access.reads.values()),
        makes=tuple(numbers[name] for name in access.makes.values()),
        workspace=workspace,
        recomputable=access.recomputable,
        reuses=tuple(
            numbers[name] for name in overwritten[:1] or reusable_arguments(joint, access)
        ),
        ordered=access.ordered,
    )


def _with_sums(last: Op, joint: JointGraph, device: Device) -> Op:
    """Leave room at the end for autograd to add up the parts of an input's gradient."""
    counts = Counter(joint.slot_inputs[slot] for slot in joint.gradients)
    summed = (joint.values[joint.inputs[p]].spec.nbytes for p, count in counts.items() if count > 1)
    room = sum(device.footprint(nbytes) for nbytes in summed)
    return dataclasses.replace(last, workspace=last.workspace + room)


def _boundary(joint: JointGraph, access: Access, numbers: Mapping[str, int], device: Device) -> Op:
    return Op(
        name="output gradients",
        cost=0.0,
        makes=(*(numbers[name] for name in access.makes.values()), len(numbers)),
        workspace=_loss_room(joint, device)[1],
        recomputable=False,
        ordered=True,
    )
