"""From a joint graph to the costed graph that the planner takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import fx

from autoremat import devices
from autoremat.compat import OpOverload
from autoremat.devices import Device, parked
from autoremat.ir import operators
from autoremat.ir.graph import Computation, JointGraph
from autoremat.ir.spec import leaves
from autoremat.passes.lowering import aliasing
from autoremat.passes.lowering.aliasing import Access, Dataflow
from autoremat.passes.lowering.reserves import Pools, around, in_eager
from autoremat.planner.constraints import Cap, Reserve, Window
from autoremat.planner.problem import Op, Problem, Storage
from autoremat.planner.simulator import Run, simulate
from autoremat.values.costed import CostedGraph, Label, Pick
from autoremat.values.errors import Origin

_WHOLE_VIEWS = (
    *("_unsafe_view", "alias", "detach", "permute", "squeeze", "t", "transpose", "unsqueeze"),
    "view",
)


@dataclass(frozen=True)
class Lowered:
    """A problem, and what its operators and storages stand for."""

    joint: JointGraph
    device: Device
    flow: Dataflow
    problem: Problem
    names: tuple[str, ...]
    """By storage number."""
    traced: Lowered | None = None
    """The graph as the model runs it, if this one is an alternative to that."""
    variant: tuple[str, ...] = ()
    early: Mapping[str, fx.Node] = dataclasses.field(default_factory=dict)
    """The gradients that are used up in the backward, each with the parameter that it updates."""
    unmovable: frozenset[int] = frozenset()
    """The storages that must not be offloaded."""

    @property
    def accesses(self) -> tuple[Access, ...]:
        """By operator number."""
        return self.flow.accesses

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(self.joint.origins[a.node] if a.node else Origin() for a in self.accesses)

    @cached_property
    def eager(self) -> Problem:
        """As plain PyTorch runs it."""
        ops = tuple(
            _costed(op, op.cost, op.workspace, ())
            if op.reuses and not self._in_place_in_eager(number)
            else op
            for number, op in enumerate(self.problem.ops)
        )
        storages = tuple(
            dataclasses.replace(s, dropped=False) if s.dropped else s for s in self.problem.storages
        )
        return self.problem.alike(
            ops=ops,
            storages=storages,
            reserves=in_eager(self.problem, self.joint),
            caps=(),
            windows=(),
            link=None,
        )

    @cached_property
    def unplanned_peak(self) -> int:
        return simulate(self.eager, range(len(self.eager.ops))).peak

    @cached_property
    def graph(self) -> CostedGraph:
        numbers = {name: number for number, name in enumerate(self.names)}
        roots = {name: root for access in self.accesses for root, name in access.makes.items()}
        picks = {number: self._pick(access.node) for number, access in enumerate(self.accesses)}
        inputs = set(self.joint.inputs)
        return CostedGraph(
            self.problem,
            self.eager,
            self.origins,
            outputs=frozenset(numbers[name] for name in self.flow.outputs.values()),
            gradients=frozenset(numbers[name] for name in self.flow.gradients.values()),
            tensors=tuple(self._label(roots[n]) if n in roots else None for n in self.names),
            inputs=tuple(self._inputs(access.node, inputs) for access in self.accesses),
            picks={number: pick for number, pick in picks.items() if pick is not None},
            traced=None if self.traced is None else self.traced.graph,
            variant=self.variant,
        )

    @cached_property
    def fetched(self) -> dict[int, fx.Node]:
        """For each storage that is a parked weight's copy, that weight."""
        nodes = ((op, a.node) for op, a in enumerate(self.accesses) if self.joint.parked and a.node)
        fetches = ((op, node) for op, node in nodes if node.target is parked.fetch)
        return {self.problem.ops[op].makes[0]: node.all_input_nodes[0] for op, node in fetches}

    def constrained(
        self,
        reserves: Sequence[Reserve] = (),
        caps: Sequence[Cap] = (),
        windows: Sequence[Window] = (),
    ) -> Lowered:
        if not (reserves or caps or windows):
            return self
        return dataclasses.replace(self, problem=self.problem.constrained(reserves, caps, windows))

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
        names = (self.names[storage] for storage in run.frees)
        return [name for name in names if name not in self.early]

    def last_uses(self, schedule: Iterable[int]) -> dict[str, int]:
        """By the name of a storage or an input, the last position that touches it."""
        last: dict[str, int] = {}
        for position, number in enumerate(schedule):
            op, inputs = self.problem.ops[number], self.accesses[number].inputs
            names = [self.names[s] for s in (*op.reads, *op.makes)]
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
        if node is None or node in self.joint.picks:
            return None if node is None else self.joint.picks[node]
        if isinstance(node.target, OpOverload) and operators.is_collective(node.target):
            return Pick("resharded", operators.name(node.target))
        return None

    def _in_place_in_eager(self, op: int) -> bool:
        """Plain PyTorch writes in place only where told to, and to add up gradients."""
        node = self.accesses[op].node
        if node is None or self.joint.computations[node].writes:
            return True
        if isinstance(node.target, operators.Observed):  # It reuses only what it was seen to.
            return True
        return op > self.problem.boundary and node.target is torch.ops.aten.add.Tensor


def lower(joint: JointGraph, device: Device | None = None) -> Lowered:
    """`device` is the one to count bytes for, if not the traced one."""
    device = device or devices.of(joint.device)
    if (traced := joint.resized_from) is not None and traced.forward is joint.forward:
        if device not in traced.lowerings:
            traced.lowerings[device] = lower(traced, device)
        return _resized(traced.lowerings[device], joint)
    flow = aliasing.analyse(joint)
    roots = {name: root for access in flow.accesses for root, name in access.makes.items()}
    numbers = {name: number for number, name in enumerate(roots)}
    held = {*flow.outputs.values(), *flow.gradients.values(), *flow.irreplaceable}
    pools = Pools(joint, device)
    storages = tuple(Storage(pools.size(r), n in held, pool=pools.of(r)) for n, r in roots.items())
    ops = tuple(
        _boundary(access, numbers) if access.node is None else _op(joint, access, numbers, pools)
        for access in flow.accesses
    )
    reserves = around(joint, flow, pools)
    problem = Problem(ops, storages, flow.boundary, reserves, pools=pools.names)
    return Lowered(joint, device, flow, problem, tuple(roots))


def _resized(traced: Lowered, joint: JointGraph) -> Lowered:
    """The data flow is the same at all sizes, so only bytes and seconds are taken anew."""
    pools, old, ops = Pools(joint, traced.device), traced.problem, []
    roots = (root for access in traced.accesses for root in access.makes)
    pairs = zip(roots, old.storages, strict=True)
    storages = tuple(Storage(pools.size(root), s.held, pool=s.pool) for root, s in pairs)
    for op, access in zip(old.ops, traced.accesses, strict=True):
        if access.node is not None:
            computation = joint.computations[access.node]
            reuses = tuple(s for s in op.reuses if storages[s].size == storages[op.makes[0]].size)
            op = _costed(op, computation.outcome.seconds, _workspace(computation, pools), reuses)
        ops.append(op)
    reserves = around(joint, traced.flow, pools)
    problem = old.alike(ops=tuple(ops), storages=storages, reserves=reserves)
    return dataclasses.replace(traced, joint=joint, problem=problem)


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
        result = joint.values[computation.results[0]]
        whole = value.nbytes == result.nbytes and not value.spec.offset
        alone = all(other.root is not value.root or other.spec == value.spec for other in values)
        if joint.sizes_vary:  # Another view may be all of its storage at these sizes alone.
            pairs = zip(arguments, values, strict=True)
            whole &= all(_is_whole(joint, n) for n, other in pairs if other.root is value.root)
        # A placeholder's memory belongs to the caller.
        if whole and alone and value.root.op != "placeholder":
            found[access.reads[value.root]] = arguments[index]
    return found


def _is_whole(joint: JointGraph, node: fx.Node) -> bool:
    """Whether it has each element of its storage once, at any sizes."""
    if joint.values[node].root is node:
        return True
    name = operators.name(node.target) if isinstance(node.target, OpOverload) else None
    return name in _WHOLE_VIEWS and _is_whole(joint, node.all_input_nodes[0])


def _op(joint: JointGraph, access: Access, numbers: Mapping[str, int], pools: Pools) -> Op:
    assert access.node is not None and not isinstance(access.node.target, str)
    computation = joint.computations[access.node]
    touched = [pools.of(root) for root in (*access.makes, *access.reads)]
    return Op(
        name=operators.name(access.node.target),
        cost=computation.outcome.seconds,
        reads=tuple(numbers[name] for name in access.reads.values()),
        makes=tuple(numbers[name] for name in access.makes.values()),
        workspace=_workspace(computation, pools),
        recomputable=access.recomputable and len(set(touched)) == 1,
        reuses=tuple(numbers[name] for name in _reused(joint, access)),
        ordered=access.ordered,
        pool=next(iter(touched), 0),
    )


def _workspace(computation: Computation, pools: Pools) -> int:
    is_random = computation.generator is not None
    return computation.outcome.workspace + (pools.device.replay_bytes if is_random else 0)


def _reused(joint: JointGraph, access: Access) -> Collection[str]:
    overwritten = [access.reads[root] for root in access.makes if root in access.reads]
    return overwritten[:1] or reusable_arguments(joint, access)


def _costed(op: Op, cost: float, workspace: int, reuses: tuple[int, ...]) -> Op:
    """As `dataclasses.replace`, which would take most of a new length's time."""
    rest = op.recomputable, reuses, op.ordered, op.pool
    return Op(op.name, cost, op.reads, op.makes, workspace, *rest)


def _boundary(access: Access, numbers: Mapping[str, int]) -> Op:
    makes = tuple(numbers[name] for name in access.makes.values())
    return Op("output gradients", 0.0, makes=makes, recomputable=False, ordered=True)
