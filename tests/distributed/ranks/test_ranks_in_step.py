"""Two real ranks decide together, and neither goes over its budget in silence."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from ranks_kit import Results, raised
from test_other_libraries import zero
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import autoremat

import meter

MIB = 2**20


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))


class Net(nn.Module):
    def __init__(self, tail=lambda h: h):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.tail = nn.Sequential(*(Block() for _ in range(4))), tail

    def forward(self, x):
        return self.tail(self.blocks(x)).square().mean()


def silent_peaks(model, step, budget, steps):
    """Those above the budget that came with no warning, up to a step that is refused."""
    found = []
    with contextlib.suppress(autoremat.BudgetError):
        for _ in range(steps):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                peak = meter.peak(step)
            has_warned = any(each.category is autoremat.BudgetWarning for each in caught)
            found += [peak] * (peak > budget and not has_warned)
            model.zero_grad()
    return found


def updates_of_a_sharded_optimizer(rank):
    model, updates = nn.parallel.DistributedDataParallel(Net()), []
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    optimizer.optim.register_step_post_hook(lambda *_: updates.append(1))
    autoremat.optimize(model, autoremat.Budget(total="8MiB"), optimizer=optimizer, time_limit=1)
    for _ in range(2):
        model(torch.randn(256, 32)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return len(updates)


def large_buckets(stage):
    def on_rank(rank):
        engine, x = zero(stage, bucket=2**19)(Net()), torch.randn(256, 32)
        autoremat.optimize(engine, MIB, time_limit=1)
        return silent_peaks(engine, lambda: engine.backward(engine(x)), MIB, 1)

    return on_rank


def loss_outside_tensor_parallelism(rank):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(Block() for _ in range(8))), torch.randn(1024, 32)
    mesh = init_device_mesh("cpu", (2,))
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    def step():
        h = model(x)
        nn.functional.cross_entropy(h[:192] @ h.T, torch.arange(192)).backward()

    autoremat.optimize(model, 4 * MIB, time_limit=1)
    return silent_peaks(model, step, 4 * MIB, 3)


def only_rank_0(action):
    def tail(h):
        if dist.get_rank() == 0:
            action(h)
        return h

    def gradients(rank, budget):
        model, mesh = Net(tail), init_device_mesh("cpu", (2,))
        for module in (*model.blocks, model):
            fsdp.fully_shard(module, mesh=mesh)
        x = torch.randn(256, 32, generator=torch.Generator().manual_seed(rank))
        if budget:
            autoremat.optimize(model, budget, example_inputs=(x,), exact=True, time_limit=1)
        for _ in range(2):
            model(x).backward()
        return [weight.grad.to_local() for weight in model.parameters()]

    return lambda rank: all(map(torch.equal, gradients(rank, None), gradients(rank, "8MiB")))


def fsdp1(model):
    policy, place = ModuleWrapPolicy({Block}), torch.device("cpu")
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=place)


def only_rank_1_is_too_large(wrap):
    def train(rank):
        model = autoremat.optimize(wrap(Net()), MIB, exact=True, time_limit=1)
        for _ in range(3):
            loss = model(torch.randn((16, 4096)[rank], 32))
            getattr(model, "backward", torch.Tensor.backward)(loss)

    return lambda rank: raised(lambda: train(rank))[0]


class LanguageModel(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 4096)

    def forward(self, x):
        logits = self.head(self.blocks(x))
        return nn.functional.cross_entropy(logits, torch.arange(len(x)))


def fsdp2(model):
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def tensor_parallel(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.blocks:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def evaluation(wrap, rows=(16, 1024)):
    """Only rank 1 has a batch whose logits, of 16 MiB, do not fit."""

    def on_rank(rank):
        model = autoremat.optimize(wrap(LanguageModel()), 14 * MIB, time_limit=1)
        x, losses, peaks = torch.randn(rows[rank], 32), [], []
        with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            peaks += [meter.peak(lambda: losses.append(model(x))) for _ in range(3)]
            torch.testing.assert_close(losses, [LanguageModel()(x)] * 3)
        return max(peaks) <= 14 * MIB, sum(w.category is autoremat.BudgetWarning for w in caught)

    return on_rank


CASES = {
    "evaluation fsdp1": evaluation(fsdp1),
    "evaluation fsdp2": evaluation(fsdp2),
    "evaluation zero3": evaluation(zero(3)),
    "evaluation tensor parallelism": evaluation(tensor_parallel, (1024, 1024)),
    "updates": updates_of_a_sharded_optimizer,
    "silent zero1": large_buckets(1),
    "silent zero2": large_buckets(2),
    "silent tensor parallelism": loss_outside_tensor_parallelism,
    "counts": only_rank_0(len),
    "reads": only_rank_0(lambda h: bool(h.isnan().any())),
    "fsdp1": only_rank_1_is_too_large(fsdp1),
    "zero2": only_rank_1_is_too_large(zero(2)),
    "zero3": only_rank_1_is_too_large(zero(3)),
}


@pytest.fixture(scope="module")
def results():
    return Results(__name__, 2, timeout=40)


def test_only_the_user_steps_a_sharded_optimizer(results):
    assert results["updates"] == [2, 2]


@pytest.mark.parametrize("case", ["zero1", "zero2", "tensor parallelism"])
def test_no_step_is_over_in_silence(results, case):
    assert results[f"silent {case}"] == [[], []]


@pytest.mark.parametrize("case", ["counts", "reads"])
def test_an_example_with_code_that_only_rank_0_runs(results, case):
    assert results[case] == [True, True]


@pytest.mark.parametrize(
    ("case", "error"), [("fsdp1", None), ("zero2", "BudgetError"), ("zero3", None)]
)
def test_ranks_end_alike_when_one_does_not_fit(results, case, error):
    assert results[case] == [error, error]


@pytest.mark.parametrize("case", ["fsdp1", "fsdp2", "zero3"])
def test_a_sharded_models_evaluation_fits(results, case):
    assert results[f"evaluation {case}"] == [(True, 0)] * 2


def test_a_tensor_parallel_evaluation_that_cannot_fit_warns(results):
    assert results["evaluation tensor parallelism"] == [(False, 3)] * 2
