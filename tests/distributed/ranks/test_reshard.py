"""Every transition of `reshard` on four ranks, against the plain tensor in one process."""

import itertools

import pytest
import torch
from ranks_kit import Results, raised
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import autoremat

KINDS = (Shard(0), Shard(1), Replicate(), Partial())
WHOLE = torch.arange(15.0).view(5, 3) * 4
WEIGHTS = torch.arange(15.0).view(5, 3).flip(0) + 1


def part(whole, mesh, placements):
    """This rank's local tensor, cut with `torch.chunk`. The terms of a sum all differ."""
    if mesh.get_coordinate() is None:
        return whole.new_empty(0)
    for placement, index, count in zip(placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if placement.is_shard():
            pieces = [*whole.chunk(count, placement.dim), *[whole.narrow(placement.dim, 0, 0)] * 4]
            whole = pieces[index]
        elif placement.is_partial():
            whole = whole * (index + 1) if index else whole * (2 - count * (count + 1) // 2)
    return whole.contiguous()


def distributed(whole, mesh, placements):
    local = part(whole, mesh, placements)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def holds(tensor, whole, mesh, placements):
    if tensor.device_mesh != mesh or tensor.placements != tuple(placements):
        return False
    if mesh.get_coordinate() is None:
        return tensor.shape == whole.shape and tensor.to_local().numel() == 0
    summed = complete(placements)
    return torch.equal(tensor.redistribute(mesh, summed).to_local(), part(whole, mesh, summed))


def complete(placements):
    return [Replicate() if placement.is_partial() else placement for placement in placements]


def transitions(*pairs):
    def case(rank):
        wrong, count = [], 0
        for ranks in pairs:
            source, target = (DeviceMesh("cpu", layout) for layout in ranks)
            target = source if ranks[0] == ranks[1] else target
            layouts = (itertools.product(KINDS, repeat=mesh.ndim) for mesh in (source, target))
            for old, new in itertools.product(*layouts):
                x = distributed(WHOLE, source, old).requires_grad_()
                y = autoremat.reshard(x, target, new)
                y.backward(distributed(WEIGHTS, target, new if count % 2 else complete(new)))
                checks = holds(y, WHOLE, target, new), holds(x.grad, WEIGHTS, source, complete(old))
                wrong += [] if all(checks) else [f"{ranks}: {old} to {new}: {checks}"]
                count += 1
        return wrong, count

    return case


def other_inputs(rank):
    left, right = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])
    plain = WHOLE.clone().requires_grad_()
    sharded = autoremat.reshard(plain, DeviceMesh("cpu", [0, 1, 2, 3]), [Shard(-2)])
    (sharded.full_tensor() * WEIGHTS).sum().backward()
    found = {"plain": torch.equal(plain.grad, WEIGHTS)}

    # The receiving ranks know neither the shape nor that a gradient is wanted.
    local = WHOLE.clone().requires_grad_() if rank < 2 else torch.empty(0)
    moved = autoremat.reshard(DTensor.from_local(local, left), right, [Shard(0)])
    (moved.to_local() * part(WEIGHTS, right, [Shard(0)])).sum().backward()
    found["placeholder"] = rank >= 2 or torch.equal(local.grad, WEIGHTS)

    for reduction in ("avg", "max", "min"):
        x = autoremat.reshard(distributed(WHOLE, left, [Shard(1)]), right, [Partial(reduction)])
        found[reduction] = holds(x, WHOLE, right, [Partial(reduction)])
    scalar = autoremat.reshard(DTensor.from_local(torch.tensor(7), left), right, [Replicate()])
    found["scalar"] = rank < 2 or scalar.to_local().item() == 7
    return found


def faults(rank):
    mesh = DeviceMesh("cpu", [0, 1, 2, 3])

    def attempt(tensor, placements):
        return raised(lambda: autoremat.reshard(DTensor.from_local(tensor, mesh), mesh, placements))

    odd = rank == 2
    return {
        "does not fit": attempt(WHOLE, [Shard(2 if odd else 0)]),
        "one entry for each": attempt(WHOLE, [Shard(0)] * (1 + odd)),
        "is not a Shard": attempt(WHOLE, ["shard" if odd else Shard(0)]),
        "disagree on the shape": attempt(WHOLE[odd:], [Shard(0)]),
        "disagree on the dtype": attempt(WHOLE.double() if odd else WHOLE, [Shard(0)]),
        "disagree on the target": attempt(WHOLE, [Shard(int(odd))]),
        "disagree on the requires_grad": attempt(WHOLE.clone().requires_grad_(odd), [Shard(0)]),
    }


LINE, SQUARE = [0, 1, 2, 3], [[0, 1], [2, 3]]
MOVES = {
    "one_dimension": ([(LINE, LINE), ([0, 1], [0, 1])], 32),
    "two_dimensions": ([(SQUARE, SQUARE)], 256),
    "disjoint": ([([0, 1], [2, 3]), ([0], [1, 2, 3]), ([0, 1, 2], [3])], 48),
    "overlapping": ([([0, 1], [1, 2, 3]), ([0, 1, 2], [2, 3])], 32),
    "sub_meshes": ([(SQUARE, [1, 3]), ([0, 1], SQUARE), (LINE, SQUARE)], 192),
}
CASES = {name: transitions(*pairs) for name, (pairs, _) in MOVES.items()}
CASES |= {"other_inputs": other_inputs, "faults": faults}


@pytest.fixture(scope="module")
def results():
    return Results(__name__, 4)


@pytest.mark.parametrize("name", MOVES)
def test_values_and_gradients_match_the_plain_tensor(results, name):
    assert results[name] == [([], MOVES[name][1])] * 4


def test_plain_tensors_placeholders_scalars_and_other_reductions(results):
    for found in results["other_inputs"]:
        assert found == dict.fromkeys(found, True)


def test_a_fault_on_one_rank_raises_on_all(results):
    for found in results["faults"]:
        for expected, (kind, message, _) in found.items():
            assert kind == "ValueError" and expected in message
