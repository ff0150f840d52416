"""FSDP1, DeepSpeed's ZeRO and collectives inside a forward, on two real ranks."""

import functools
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parallel_kit import BATCH, LENGTH, QUICK, VOCABULARY, Block, Transformer
from ranks_kit import Results
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.nn import functional as differentiable
from torch.nn.modules._functions import SyncBatchNorm

import autoremat
from autoremat import compat

import meter

SHARE = 0.5


def batches(rank, tokens=LENGTH):
    """The ranks' lengths differ, and so does what each recomputes."""
    torch.manual_seed(rank)
    return torch.randint(VOCABULARY, (3, BATCH, tokens - rank * tokens // 4))


def trained(model, data):
    """The losses, the peaks, and the weights and buffers after a few steps."""
    is_engine = hasattr(model, "backward")
    optimizer = model if is_engine else torch.optim.SGD(model.parameters(), 0.1)
    losses, peaks = [], []

    def step(x):
        losses.append(model(x, x))
        model.backward(losses[-1]) if is_engine else losses[-1].backward()

    for x in data:
        peaks.append(meter.peak(functools.partial(step, x)))
        optimizer.step()
        optimizer.zero_grad()
    state = [getattr(t, "ds_tensor", t).detach() for t in (*model.parameters(), *model.buffers())]
    return [*(loss.detach() for loss in losses), *state], max(peaks)


def compared(make, wrap=lambda model: model, is_inside=False, tokens=LENGTH):
    def on_rank(rank):
        expected, plain_peak = trained(wrap(make()), batches(rank, tokens))
        budget = int(SHARE * plain_peak)
        optimize = functools.partial(autoremat.optimize, memory_budget=budget, **QUICK)
        model = wrap(optimize(make())) if is_inside else optimize(wrap(make()))
        found, peak = trained(model, batches(rank, tokens))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        return peak, budget, str(autoremat.report(model).opaque)

    return on_rank


def fsdp1(**options):
    policy, place = ModuleWrapPolicy({Block}), torch.device("cpu")
    wrap = fsdp.FullyShardedDataParallel
    return functools.partial(wrap, auto_wrap_policy=policy, device_id=place, **options)


def zero(stage, bucket=4096):
    def wrap(model):
        os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
        import deepspeed

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It takes minutes.
        settings = {
            "stage": stage, "reduce_bucket_size": bucket, "stage3_prefetch_bucket_size": 4096,
            "stage3_param_persistence_threshold": 64, "stage3_max_reuse_distance": 0,
            "stage3_max_live_parameters": 8192,
        }  # fmt: skip
        config = {"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": settings}
        optimizer = torch.optim.Adam(model.parameters())
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    return wrap


def zero3_holds_no_more_than_a_block(rank):
    """With few tokens, weights that the tape held on to would be most of the peak."""
    model = autoremat.optimize(Transformer(6), "min", **QUICK)
    weights = sum(weight.nbytes for weight in model.parameters())
    return trained(zero(3)(model), batches(rank, 4)[:2])[1], weights


class Talks(nn.Module):
    def forward(self, x):
        mean = x.detach().mean((0, 1)).tanh()
        before = x * mean.exp()
        work = dist.all_reduce(mean, async_op=True)
        scale = differentiable.all_reduce(x.square().mean()).rsqrt()
        work.wait()
        return before * scale + mean.exp()


class Normalized(nn.SyncBatchNorm):
    """The module refuses the CPU, for which `_statistics_on_the_cpu` has the kernels."""

    def forward(self, x):
        state = self.weight, self.bias, self.running_mean, self.running_var
        rows = SyncBatchNorm.apply(x.flatten(0, 1), *state, self.eps, 0.1, dist.group.WORLD, 2)
        return rows.view_as(x)


@functools.cache
def _statistics_on_the_cpu():
    def gathered(x, means, scales, running_mean, running_var, momentum, eps, counts):
        shares = (counts / counts.sum())[:, None]
        mean = (shares * means).sum(0)
        variance = (shares * (scales**-2 - eps + (means - mean) ** 2)).sum(0)
        running_mean.data.lerp_(mean, momentum), running_var.data.lerp_(variance, momentum)
        return mean, (variance + eps).rsqrt()

    def reduced(g, x, mean, scale, *_):
        product = (g * (x - mean)).sum(0)
        return g.sum(0), product, product * scale, g.sum(0)

    def backward(g, x, mean, scale, weight, total, product, counts):
        return (g - (total + (x - mean) * scale**2 * product) / counts.sum()) * scale * weight

    kernels = {
        "stats": lambda x, eps: (x.mean(0), (x.var(0, correction=0) + eps).rsqrt()),
        "gather_stats_with_counts": gathered,
        "elemt": lambda x, weight, bias, mean, scale, eps: (x - mean) * scale * weight + bias,
        "backward_reduce": reduced,
        "backward_elemt": backward,
    }
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        library.impl(f"batch_norm_{name}", kernel, "CPU")
    return library


def with_after_each_block(make):
    _statistics_on_the_cpu()
    model = Transformer()
    model.blocks = nn.ModuleList(nn.Sequential(block, make()) for block in model.blocks)
    return model


@mock.patch.object(nn.functional, "linear", compat.LINEAR)  # ZeRO-3 leaves its own behind.
def arrival_of_gradients(rank):
    """ZeRO fills its buckets in that order, so it must not depend on a rank's plan."""
    layers = nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 8), nn.LayerNorm(8), nn.Linear(8, 1024)
    engine, order = zero(2)(nn.Sequential(*layers, nn.GELU(), nn.Linear(1024, 8))), []
    reduce = engine.optimizer.reduce_ready_partitions_and_remove_grads
    names = {weight: name for name, weight in engine.named_parameters()}
    noted = lambda weight, *rest: (order.append(names[weight]), reduce(weight, *rest))  # noqa: E731
    engine.optimizer.reduce_ready_partitions_and_remove_grads = noted
    engine.backward(engine(torch.randn(16, 8)).sum())
    engine.step()
    autoremat.optimize(engine, "2MiB", time_limit=0.3)
    engine.backward(engine(torch.randn((16, 1024)[rank], 8)).sum())
    return order


HALF = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
CASES = {
    "collectives": compared(lambda: with_after_each_block(Talks)),
    "sync_batch_norm": compared(lambda: with_after_each_block(lambda: Normalized(32))),
    "fsdp1": compared(Transformer, fsdp1(), tokens=128),
    "fsdp1_inside": compared(
        Transformer, fsdp1(use_orig_params=True, mixed_precision=HALF), True, tokens=256
    ),
}
ZERO = {f"zero{n}": compared(Transformer, zero(n), n != 1, tokens=128) for n in (1, 2, 3)}
CASES |= {
    **ZERO,
    "zero3_weights": zero3_holds_no_more_than_a_block,
    "arrival": arrival_of_gradients,
}


@pytest.fixture(scope="module")
def results():
    return Results(__name__, 2)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("collectives", "runs the collective"),
        ("sync_batch_norm", "()"),
        ("fsdp1", "FullyShardedDataParallel"),
        ("fsdp1_inside", "FullyShardedDataParallel"),
        ("zero1", "()"),
        ("zero2", "()"),
        ("zero3", "ZeRO-3"),
    ],
)
def test_the_same_training_within_the_budget(results, case, reason):
    for peak, budget, why in results[case]:
        assert peak <= budget and reason in why


def test_zero3_gets_its_weights_back(results):
    assert all(peak < weights for peak, weights in results["zero3_weights"])


def test_ranks_with_different_plans_reduce_their_gradients_in_one_order(results):
    first, second = results["arrival"]
    assert first and first == second == 2 * first[: len(first) // 2]
