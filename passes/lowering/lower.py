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
from autoremat.devices import Device, parked
from autoremat.ir import operators
from autoremat.ir.graph import Computation, Head, JointGraph
from autoremat.ir.spec import leaves
from autoremat.passes.lowering import aliasing
from autoremat.passes.lowering.aliasing import Access, Dataflow
from autoremat.planner.constraints import Cap, Reserve, Window
from autoremat.planner.problem import Op, Problem, Storage
from autoremat.planner.simulator import Run, simulate
from autoremat.values.costed import CostedGraph, Label, Pick
from autoremat.values.errors import Origin

_OUTSIDE_LOSS = "a loss outside the model"
RECIPES = "the tiles and gradients of outputs that are recipes"
_WHOLE_VIEWS = (
    *("_unsafe_view", "alias", "detach", "permute", "squeeze", "t", "transpose", "unsqueeze"),
    "view",
)
_TILE_COPIES = 8
"""The wide tensors that a loss is taken to hold at once, forward and backward."""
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
            reserves=self._eager_reserves(),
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

    def _eager_reserves(self) -> tuple[Reserve, ...]:
        """Plain PyTorch makes what a recipe does not, and its loss works on the whole of that."""
        reserves = [reserve for reserve in self.problem.reserves if reserve.cause != RECIPES]
        for head in self.joint.deferred:
            x, turn = self.joint.values[self.joint.outputs[head.output]].spec, self.problem.boundary
            elements = x.numel // head.inner * head.width
            copies = (
                x.nbytes + bool(head.trained_bytes) * head.inner * head.width * x.dtype.itemsize
            )
            size = max(elements * head.itemsize - copies, 0)
            reserves.append(Reserve(size, turn, None, _OUTSIDE_LOSS))
            if head.output in self.joint.tangents:
                more = (_OUTSIDE_LOSS_COPIES + 2) * (4 * elements - x.nbytes)
                reserves.append(Reserve(more, turn, turn, _OUTSIDE_LOSS))
        return tuple(reserves)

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
    pools = _Pools(joint, device)
    storages = tuple(Storage(pools.size(r), n in held, pool=pools.of(r)) for n, r in roots.items())
    ops = tuple(
        _boundary(access, numbers) if access.node is None else _op(joint, access, numbers, pools)
        for access in flow.accesses
    )
    reserves = _reserves(joint, flow, pools)
    problem = Problem(ops, storages, flow.boundary, reserves, pools=pools.names)
    return Lowered(joint, device, flow, problem, tuple(roots))


def _resized(traced: Lowered, joint: JointGraph) -> Lowered:
    """The data flow is the same at all sizes, so only bytes and seconds are taken anew."""
    pools, old, ops = _Pools(joint, traced.device), traced.problem, []
    roots = (root for access in traced.accesses for root in access.makes)
    pairs = zip(roots, old.storages, strict=True)
    storages = tuple(Storage(pools.size(root), s.held, pool=s.pool) for root, s in pairs)
    for op, access in zip(old.ops, traced.accesses, strict=True):
        if access.node is not None:
            computation = joint.computations[access.node]
            reuses = tuple(s for s in op.reuses if storages[s].size == storages[op.makes[0]].size)
            op = _costed(op, computation.outcome.seconds, _workspace(computation, pools), reuses)
        ops.append(op)
    reserves = _reserves(joint, traced.flow, pools)
    problem = old.alike(ops=tuple(ops), storages=storages, reserves=reserves)
    return dataclasses.replace(traced, joint=joint, problem=problem)


def larger_outside_loss(problem: Problem, lasting: int, passing: int) -> list[Reserve]:
    """Room at the turn for `passing` bytes, and from then on for `lasting`."""
    turn = problem.boundary
    reserves = (
        Reserve(passing, turn, turn, _OUTSIDE_LOSS),
        Reserve(lasting, turn, None, _OUTSIDE_LOSS),
    )
    return [reserve for reserve in reserves if reserve.size]


def without_outside_loss(problem: Problem) -> Problem:
    """For outputs whose gradients arrive from elsewhere."""
    reserves = tuple(reserve for reserve in problem.reserves if reserve.cause != _OUTSIDE_LOSS)
    return problem.alike(reserves=reserves)


class _Pools:
    """The devices that the budget covers. Beside an accelerator, the host's tensors take none."""

    def __init__(self, joint: JointGraph, device: Device) -> None:
        self._values, self.device = joint.values, device
        others = {value.spec.device for value in joint.values.values()} - {devices.HOST}
        self.places = [joint.device, *sorted(others - {joint.device}, key=str)]
        self.names = tuple(map(str, self.places)) if len(self.places) > 1 else ()

    def of(self, node: fx.Node) -> int:
        place = self._values[node].spec.device
        return self.places.index(place) if self.names and place in self.places else 0

    def size(self, root: fx.Node) -> int:
        value = self._values[root]
        return self.device.footprint(value.nbytes) if value.spec.device in self.places else 0


def _reserves(joint: JointGraph, flow: Dataflow, pools: _Pools) -> tuple[Reserve, ...]:
    """What the training loop and autograd allocate around the graph."""
    numbers = range(len(pools.places))
    return tuple(each for pool in numbers for each in _reserves_in(pool, joint, flow, pools))


def _reserves_in(pool: int, joint: JointGraph, flow: Dataflow, pools: _Pools) -> list[Reserve]:
    seeds = {n: joint.values[n].spec for n in joint.tangents.values() if pools.of(n) == pool}
    lasting, passing = loss_room([(pools.size(n), s.dtype) for n, s in seeds.items() if s.shape])
    counts = Counter(joint.inputs[joint.slot_inputs[slot]] for slot in joint.gradients)
    summed = (
        joint.values[n].spec for n, count in counts.items() if count > 1 and pools.of(n) == pool
    )
    sums = sum(pools.device.footprint(spec.nbytes) for spec in summed)
    # A hook makes a new gradient, and perhaps one temporary on the way.
    hooked = (joint.inputs[position] for position in joint.hooked)
    hooks = 2 * max((pools.size(node) for node in hooked if pools.of(node) == pool), default=0)
    literals = (joint.inputs[position] for position in joint.literals)
    made = sum(pools.size(node) for node in literals if pools.of(node) == pool)
    turn, last = flow.boundary, len(flow.accesses) - 1
    reserves: tuple[Reserve, ...] = (
        Reserve(made, 0, None, "tensors made from Python's values", pool),
        Reserve(loop_scalars(pools.device), turn, None, "the loop's scalars", pool),
        Reserve(lasting, turn, None, _OUTSIDE_LOSS, pool),
        Reserve(passing, turn, turn, _OUTSIDE_LOSS, pool),
        Reserve(hooks, turn, None, "hooks on parameters", pool),
        Reserve(sums, last, None, "adding up an input's gradients", pool),
    )
    for head in joint.deferred:
        x = joint.outputs[head.output]
        if pools.of(x) == pool:
            rows, is_seeded = (
                joint.values[x].spec.numel // head.inner,
                head.output in joint.tangents,
            )
            lasting, passing = recipe_room(head, rows, is_seeded, pools.device)
            reserves += (
                Reserve(lasting, turn, None, RECIPES, pool),
                Reserve(passing, turn, turn, RECIPES, pool),
                Reserve(lasting, last, None, RECIPES, pool),  # A tied weight has two to add up.
            )
    return [reserve for reserve in reserves if reserve.size]


def recipe_room(head: Head, rows: int, is_seeded: bool, device: Device) -> tuple[int, int]:
    """The lasting and the passing bytes of what is computed from a recipe."""
    tile = device.footprint(4 * head.width * min(head.tile_rows(rows, device.is_host), rows))
    if not is_seeded:  # Perhaps a metric.
        return 0, _TILE_COPIES // 2 * tile
    # A tile's part of the weight's gradient, their sum, and that of the loss's earlier terms.
    sums = 3 * device.footprint(4 * head.inner * head.width) * bool(head.trained_bytes)
    return device.footprint(head.trained_bytes), _TILE_COPIES * tile + sums


def loop_scalars(device: Device) -> int:
    return _LOOSE_SCALARS * device.footprint(4)


def loss_room(seeds: Sequence[tuple[int, torch.dtype]]) -> tuple[int, int]:
    """The lasting and the passing bytes of a loss outside the model, beyond the outputs' gradients.

    `seeds` has those gradients' sizes and types. A loss such as `mse_loss` is a view of a tensor as
    large as the output, and keeps it alive. Autocast and most loops take a loss in fp32.
    """
    wide = sum(nbytes * max(1, 4 // dtype.itemsize) for nbytes, dtype in seeds)
    return wide, (_OUTSIDE_LOSS_COPIES + 1) * wide - sum(nbytes for nbytes, _ in seeds)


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


def _op(joint: JointGraph, access: Access, numbers: Mapping[str, int], pools: _Pools) -> Op:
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


def _workspace(computation: Computation, pools: _Pools) -> int:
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
