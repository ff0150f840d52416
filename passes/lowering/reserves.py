"""Room in the budget for what the training loop and autograd allocate around a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import fx

from autoremat import devices
from autoremat.devices import Device
from autoremat.ir.graph import Head, JointGraph
from autoremat.passes.lowering.aliasing import Dataflow
from autoremat.planner.constraints import Reserve
from autoremat.planner.problem import Problem

_OUTSIDE_LOSS = "a loss outside the model"
RECIPES = "the tiles and gradients of outputs that are recipes"
_TILE_COPIES = 8
"""The wide tensors that a loss is taken to hold at once, forward and backward."""
_LOOSE_SCALARS = 8
"""Room for the scalars that a training loop makes from the loss, such as `loss / steps`."""
_OUTSIDE_LOSS_COPIES = 3
"""Room for a loss computed outside the model, in copies of each output besides its gradient
and the copy that stays. `(output - y).pow(2).mean()` needs all three."""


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


class Pools:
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


def around(joint: JointGraph, flow: Dataflow, pools: Pools) -> tuple[Reserve, ...]:
    """What the training loop and autograd allocate around the graph."""
    numbers = range(len(pools.places))
    return tuple(each for pool in numbers for each in _around_in(pool, joint, flow, pools))


def _around_in(pool: int, joint: JointGraph, flow: Dataflow, pools: Pools) -> list[Reserve]:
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


def in_eager(problem: Problem, joint: JointGraph) -> tuple[Reserve, ...]:
    """Plain PyTorch makes what a recipe does not, and its loss works on the whole of that."""
    reserves = [reserve for reserve in problem.reserves if reserve.cause != RECIPES]
    for head in joint.deferred:
        x, turn = joint.values[joint.outputs[head.output]].spec, problem.boundary
        elements = x.numel // head.inner * head.width
        copies = x.nbytes + bool(head.trained_bytes) * head.inner * head.width * x.dtype.itemsize
        size = max(elements * head.itemsize - copies, 0)
        reserves.append(Reserve(size, turn, None, _OUTSIDE_LOSS))
        if head.output in joint.tangents:
            more = (_OUTSIDE_LOSS_COPIES + 2) * (4 * elements - x.nbytes)
            reserves.append(Reserve(more, turn, turn, _OUTSIDE_LOSS))
    return tuple(reserves)
