"""Tensor and sequence parallelism on two ranks, against the same runs without `optimize`."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parallel_kit import (
    QUICK,
    Transformer,
    assert_alike_within_budget,
    bits,
    compared,
    language_step,
    mesh_of,
    sharded,
    tensor_parallel,
    tokens,
    train,
)
from ranks_kit import Results, raised
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import profile

import autoremat
from autoremat.planning import choices


def split(blocks, sequence=False):
    return tensor_parallel(Transformer(blocks), mesh_of(tp=2), sequence)


def alike(build, step, budget, steps=3, **options):
    """Whether the runs with and without `optimize` agree, and the report."""
    model = autoremat.optimize(build(), budget, **QUICK | options)
    return train(model, step, steps, 0) == train(build(), step, steps, 0), autoremat.report(model)


def tensor(rank):
    return compared(lambda optimize: optimize(split(2)), language_step(0))


def sequence(rank):
    return compared(lambda optimize: optimize(split(2, sequence=True)), language_step(0))


def own_padding(rank):
    """From the second step on, rank 1 takes another branch every other step."""

    def step(model, number):
        ids, mask = tokens(number), torch.ones(4, 64, dtype=torch.bool)
        mask[0, -1] = not (rank and number % 2)
        loss = model(ids, ids, mask)
        loss.backward()
        return [loss]

    same, report = alike(lambda: split(1), step, "85%", 4)
    return same, report.captures, report.notes


def faults(rank):
    model, ids = autoremat.optimize(split(1), "2KiB" if rank else "1GiB", **QUICK), tokens(0)
    budget = raised(lambda: model(ids, ids))
    autoremat.optimize(model, budget[2] if rank else "1GiB", **QUICK)(ids, ids).backward()
    report, own = autoremat.report(model), ids[:, rank * 8 :].clone()
    return budget, (report.solves, report.predicted_peak), raised(lambda: model(own, own))


def stack(depth=10):
    """Narrow layers, so that what is replicated is most of what is kept."""
    torch.manual_seed(0)
    pairs = ([nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 64)] for _ in range(depth))
    model = nn.Sequential(*(Residual(*layers) for layers in pairs))
    for block in model:
        parallelize_module(block, mesh_of(tp=2), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def vector_step(different=()):
    batches = [torch.randn(512, 64, generator=torch.Generator().manual_seed(n)) for n in range(4)]
    for number in different:
        batches[number] += dist.get_rank()

    def step(model, number):
        loss = model(batches[number]).sum()
        loss.backward()
        return [loss]

    return step


# Which is cheaper on loopback, a gather or a rerun, varies from run to run.
@mock.patch.object(choices, "pick", lambda menu, budget: tuple(menu.stashes()))
def shards(rank):
    found = compared(lambda optimize: optimize(stack()), vector_step(), share=0.8, steps=3)
    found["diverging"] = alike(stack, vector_step(different=[1]), "85%")[0]
    return found


class Mover(nn.Module):
    """Takes and returns DTensors, and reshards them."""

    def __init__(self, first, second):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = first, second
        self.weight = nn.Parameter(distribute_tensor(torch.randn(6, 6), first, [Shard(1)]))

    def forward(self, x):
        y = autoremat.reshard((x @ self.weight).tanh(), self.first, [Partial()])
        y = autoremat.reshard(y, self.first, [Shard(0)]).sin()
        return autoremat.reshard(y, self.second, [Shard(1)])


def reshards(rank):
    both = mesh_of(tp=2)

    def step(model, number):
        local = torch.randn(5, 6, requires_grad=True)
        output = model(DTensor.from_local(local.exp(), both, [Replicate()]))
        output.to_local().pow(2).sum().backward()
        return [output, local.grad]

    targets = both, DeviceMesh("cpu", [1])
    found = [alike(functools.partial(Mover, both, mesh), step, "200%") for mesh in targets]
    return [(same, str(report)) for same, report in found]


def refined(rank):
    """All-reduces in a step, when each block is recomputed but for the operators named."""
    counts, step = [], language_step(0)
    for kept in (None, "", "attention_row_ln:-1,mlp_row_ln:-1"):
        model = split(2)
        if kept is not None:
            policy = autoremat.Policy(recompute_granularity="full", refined_recompute=kept)
            autoremat.optimize(model, None, policy=policy, **QUICK)
        history = train(model, step, 1, 0)
        with profile() as run:
            step(model, 0)
        events = run.profiler.kineto_results.events()
        counts.append((history, sum(e.name() == "_c10d_functional::all_reduce" for e in events)))
    return [(history == counts[0][0], count) for history, count in counts]


def whole_step(rank):
    """`compile_step` traces the model's own hooks too, FSDP's among them."""
    found, ids = [], tokens(0)
    builders = lambda: split(1), lambda: sharded(Transformer(1), mesh_of(tp=2))
    for build, early in zip(builders, (True, False), strict=True):
        ours, plain = build(), build()
        first, second = (torch.optim.SGD(m.parameters(), 0.1, foreach=False) for m in (ours, plain))
        step = autoremat.compile_step(
            ours, "90%", optimizer=first, update_in_backward=early, **QUICK
        )
        for number in range(2):
            torch.manual_seed(number)
            step(ids, ids)
            torch.manual_seed(number)
            plain(ids, ids).backward()
            second.step()
            second.zero_grad()
        found.append([*map(bits, ours.parameters())] == [*map(bits, plain.parameters())])
    early = autoremat.compile_step(ours, "90%", optimizer=first, update_in_backward=True)
    return found, raised(lambda: early(ids, ids))[0]


CASES = {
    case.__name__: case
    for case in (tensor, sequence, own_padding, faults, shards, reshards, refined, whole_step)
}


@pytest.fixture(scope="module")
def results():
    return Results(__name__, 2)


@pytest.mark.parametrize("case", ["tensor", "sequence", "shards"])
def test_training_is_the_same_and_within_the_budget(results, case):
    assert_alike_within_budget(results[case])


def test_a_group_solves_once_and_its_report_lists_each_reshard_with_its_bytes(results):
    assert sorted(found["counts"] for found in results["sequence"]) == [(1, 0), (1, 1)]
    rows = [line for line in results["sequence"][1]["text"].splitlines() if "resharded" in line]
    assert any("all_gather" in row and "32.0 KiB" in row for row in rows)
    assert any("reduce_scatter" in row and "16.0 KiB" in row for row in rows)


def test_a_guard_that_trips_on_one_rank_hangs_none(results):
    assert [found[:2] for found in results["own_padding"]] == [(True, 1), (True, 2)]
    assert all("No collective is rerun" in found[2][-1] for found in results["own_padding"])


def test_the_tightest_rank_solves_and_faults_raise_on_all(results):
    (first, loose, shapes), (second, tight, other_shapes) = results["faults"]
    assert first[::2] == second[::2] and first[0] == "BudgetError"
    assert (loose[0], tight[0]) == (0, 1) and loose[1] == tight[1] <= first[2]
    assert shapes == other_shapes and shapes[0] == "ValueError" and "disagree" in shapes[1]


def test_replicated_activations_are_kept_as_shards_only_while_they_are_replicated(results):
    for found in results["shards"]:
        assert "gathered from 1/2" in found["text"] and found["diverging"]


def test_reshard_is_a_graph_node_within_a_mesh_and_between_meshes(results):
    for (same, within), (moved, between) in results["reshards"]:
        assert same and moved and "reduce_scatter" in within and "transfer" in between


def test_refined_row_operators_skip_their_collective(results):
    for (_, plain), (full_same, full), (refined_same, refined) in results["refined"]:
        assert full_same and refined_same and plain == refined < full


def test_compile_step_takes_sharded_models(results):
    assert results["whole_step"] == [([True, True], "NotImplementedError")] * 2
