"""DDP and FSDP2 on two ranks, against the same runs without `optimize`."""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parallel_kit import (
    QUICK,
    Transformer,
    assert_alike_within_budget,
    compared,
    language_step,
    mesh_of,
    sharded,
    tokens,
    train,
)
from ranks_kit import Results, raised
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

import autoremat
from autoremat.compat import process_groups
from autoremat.distributed.channel import Peers

import models


def ddp(rank):
    return compared(lambda o: DistributedDataParallel(o(Transformer(3))), language_step(rank))


def ddp_features(rank):
    """Unused parameters, `no_sync`, and lengths that change on one rank only."""
    waiting = []

    def build(optimize):
        model = Transformer(2)
        model.spare = nn.Linear(2, 2)
        wrapper = DistributedDataParallel(
            optimize(model), find_unused_parameters=True, bucket_cap_mb=0.02
        )
        waiting.clear()

        def hook(_, bucket):
            waiting.append(len(late))
            return allreduce_hook(None, bucket)

        wrapper.register_comm_hook(None, hook)
        model.embed.weight.register_hook(lambda _: late.clear())
        return wrapper

    def step(model, number):
        losses = []
        for scope in [model.no_sync] * (1 + rank) + [contextlib.nullcontext]:
            ids = tokens(number + rank, length=64 - 8 * rank * (number % 3))
            late.append(None)
            with scope():
                losses.append(model(ids, ids))
                losses[-1].backward()
        return losses

    late = []
    plain, _ = train(build(lambda model: model), step, 4, 0)
    ours, _ = train(build(lambda model: autoremat.optimize(model, "70%", **QUICK)), step, 4, 0)
    return ours == plain, sum(map(bool, waiting)) / len(waiting)


def too_little(wrap):
    def case(rank):
        model, step = Transformer(1), language_step(rank)
        wrapped = wrap(autoremat.optimize(model, "2KiB" if rank else "1GiB", **QUICK))
        error = raised(lambda: step(wrapped, 0))
        kinds = {type(parameter) for parameter in model.parameters()}
        autoremat.optimize(model, error[2], **QUICK)
        same = train(wrapped, step, 1, 0) == train(wrap(Transformer(1)), step, 1, 0)
        return error, kinds, same

    return case


def fsdp(rank):
    return compared(lambda o: o(sharded(Transformer(3), mesh_of(dp=2))), language_step(rank))


def fsdp_mixed_from_meta(rank):
    """Optimized before it is sharded, and sharded before it has weights."""

    def build(optimize):
        with torch.device("meta"):
            model = optimize(Transformer(3))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        sharded(model, mesh_of(dp=2), mp_policy=policy).to_empty(device="cpu")
        for parameter in model.parameters():
            parameter.detach().to_local().normal_(0, 0.1)
        return model

    found = compared(build, language_step(rank), steps=4)
    found["gathers"] = [
        gathers(build(optimize), language_step(rank))
        for optimize in (lambda m: m, lambda m: autoremat.optimize(m, found["sizes"][3], **QUICK))
    ]
    return found


def gathers(model, step):
    with profile() as run:
        step(model, 0)
    return sum(event.name() == "gloo:all_gather" for event in run.profiler.kineto_results.events())


def fsdp_heavy_weights(rank):
    """Few tokens, so that FSDP's buffers are most of the peak. The loss is computed outside."""
    x = torch.randn(48, 192, generator=torch.Generator().manual_seed(rank))

    def build(optimize):
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(192, 192), nn.Tanh()) for _ in range(4)]
        model = nn.Sequential(*layers, nn.Linear(192, 7))
        for layer in layers:
            fully_shard(layer, mesh=mesh_of(dp=2))
        return optimize(fully_shard(model, mesh=mesh_of(dp=2)))

    def step(model, _):
        loss = model(x).sum()
        loss.backward()
        return [loss]

    return compared(build, step, share=1.25, steps=4)


def fsdp_features(rank):
    """A frozen block, one that runs twice, a group, accumulation, and one rank's own lengths."""

    def build(optimize):
        model, options = Transformer(4), {"mesh": mesh_of(dp=2)}
        model.blocks[0].requires_grad_(False)
        fully_shard(model.blocks[0], **options)
        fully_shard(model.blocks[1], reshard_after_forward=False, **options)
        fully_shard([*model.blocks[2:]], **options)
        model.blocks.append(model.blocks[1])
        return optimize(fully_shard(model, **options))

    def step(model, number):
        losses = []
        for syncs in (False, True):
            ids = tokens(number + rank, length=32 - 8 * rank * number)
            model.set_requires_gradient_sync(syncs)
            losses.append(model(ids, ids))
            losses[-1].backward()
        return losses

    plain, _ = train(build(lambda model: model), step, 3, 0)
    return plain == train(build(lambda m: autoremat.optimize(m, "95%", **QUICK)), step, 3, 0)[0]


def fsdp_examples_and_refusals(rank):
    ids, mesh = tokens(rank), mesh_of(dp=2)
    model = sharded(Transformer(2), mesh)
    planned = autoremat.plan(model, "70%", (ids, ids), **QUICK)
    autoremat.optimize(model, "70%", example_inputs=(ids, ids), **QUICK)
    loss = model(ids, ids)
    report = autoremat.report(model)
    loss.backward(retain_graph=True)
    twice = raised(loss.backward)
    return planned.unplanned_peak == report.unplanned_peak, report.captures, twice


def on_the_tape(wrap):
    def case(rank):
        def build(optimize):
            model = Transformer(3)
            model.blocks[0].up.register_forward_hook(lambda _, __, y: models.to_the_tape(y))
            return wrap(optimize(model))

        return compared(build, language_step(rank), steps=4)

    return case


def runs_ahead(wrap):
    """Rank 1 begins a step only once rank 0 is past autoremat's part in its own."""

    def case(rank):
        model, store = autoremat.optimize(Transformer(1), "70%", **QUICK), process_groups.store()
        wrapped, step, key = wrap(model), language_step(rank), f"ahead/{wrap.__name__}"
        step(wrapped, 0), step(wrapped, 1)
        with mock.patch.object(Peers, "share", side_effect=AssertionError("the ranks talked")):
            if rank and wrap is DistributedDataParallel:
                store.wait([key])
            loss = wrapped(tokens(0, length=48 - 8 * rank), tokens(0, length=48 - 8 * rank))
            store.set(key, "1")
            loss.backward()
        return True

    return case


def too_long_later(rank):
    """The other rank is already in its step, so it cannot be called off."""

    def step(model, number):
        ids = tokens(rank, length=256 if number and rank else 16)
        (loss := model(ids, ids)).backward()
        return [loss]

    plain = train(DistributedDataParallel(Transformer(1)), step, 2, 0)
    model = DistributedDataParallel(autoremat.optimize(Transformer(1), "300KiB", **QUICK))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", autoremat.BudgetWarning)
        same = train(model, step, 2, 0) == plain
    return same, [w.category for w in caught].count(autoremat.BudgetWarning)


def in_shards(model):
    return sharded(model, mesh_of(dp=2))


def one_dies(rank):
    model = DistributedDataParallel(autoremat.optimize(Transformer(1), "70%", **QUICK))
    dist.barrier()
    if rank:
        mock.patch("autoremat.engine.engine.make_plan", lambda *_: os._exit(1)).start()
    return raised(lambda: language_step(rank)(model, 0))


CASES = {
    "ddp": ddp,
    "ddp_features": ddp_features,
    "ddp_too_little": too_little(DistributedDataParallel),
    "fsdp": fsdp,
    "fsdp_mixed_from_meta": fsdp_mixed_from_meta,
    "fsdp_heavy_weights": fsdp_heavy_weights,
    "fsdp_features": fsdp_features,
    "fsdp_too_little": too_little(in_shards),
    "fsdp_examples_and_refusals": fsdp_examples_and_refusals,
    "ddp_on_the_tape": on_the_tape(DistributedDataParallel),
    "fsdp_on_the_tape": on_the_tape(in_shards),
    "ddp_runs_ahead": runs_ahead(DistributedDataParallel),
    "fsdp_runs_ahead": runs_ahead(in_shards),
    "too_long_later": too_long_later,
    "one_dies": one_dies,
}


@pytest.fixture(scope="module")
def results():
    return Results(__name__, 2)


@pytest.mark.parametrize("case", ["ddp", "fsdp", "fsdp_mixed_from_meta", "fsdp_heavy_weights"])
def test_training_is_the_same_and_within_the_budget(results, case):
    assert_alike_within_budget(results[case])


def test_ddp_keeps_no_sync_unused_parameters_and_its_overlap(results):
    for same, reduced_early in results["ddp_features"]:
        assert same and reduced_early >= 0.5


def test_fsdp_gathers_no_more_often_and_is_traced_once(results):
    for found in results["fsdp_mixed_from_meta"]:
        assert found["gathers"] == [7, 7] and found["counts"] == (1, 1)


def test_fsdp_buffers_are_counted_closely(results):
    for found in results["fsdp_heavy_weights"]:
        assert found["sizes"][1] < 1.25 * found["sizes"][0]


def test_fsdp_with_frozen_shared_and_grouped_blocks_and_accumulation(results):
    assert results["fsdp_features"] == [True, True]


@pytest.mark.parametrize(
    ("case", "kind"), [("ddp_too_little", nn.Parameter), ("fsdp_too_little", DTensor)]
)
def test_a_budget_error_on_one_rank_raises_on_all_and_its_minimum_works(results, case, kind):
    (first, *rest), (second, *other) = results[case]
    assert first == ("BudgetError", f"On rank 1: {second[1]}", second[2])
    assert second[0] == "BudgetError" and rest == other == [{kind}, True]


def test_fsdp_plans_ahead_and_refuses_what_it_cannot_do(results):
    for same, captures, twice in results["fsdp_examples_and_refusals"]:
        assert same and captures == 1
        assert twice[0] == "NotImplementedError" and "retain_graph" in twice[1]


@pytest.mark.parametrize("case", ["ddp_on_the_tape", "fsdp_on_the_tape"])
def test_a_model_that_cannot_be_traced_trains_the_same_within_the_budget(results, case):
    for found in results[case]:
        peak, *_, budget = found["sizes"]
        assert all(found["same"]) and peak <= budget
        assert "not traced: blocks.0.up" in found["text"]


def test_replicas_do_not_wait_for_each_other_after_the_first_step(results):
    assert results["ddp_runs_ahead"] == results["fsdp_runs_ahead"] == [True, True]


def test_a_later_batch_that_does_not_fit_on_one_rank_is_finished_with_a_warning(results):
    assert results["too_long_later"] == [(True, 0), (True, 1)]


def test_a_rank_that_dies_while_planning_ends_the_others(results):
    kind, message, _ = results.of_rank("one_dies", 0)
    assert kind == "RuntimeError" and "lost contact" in message
