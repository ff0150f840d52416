"""Pipelines and combinations of parallelism, against the same runs without `optimize`."""

import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from parallel_kit import (
    QUICK,
    Line,
    Transformer,
    assert_alike_within_budget,
    compared,
    each_chunk,
    language_step,
    mesh_of,
    sharded,
    tensor_parallel,
    train,
)
from ranks_kit import Results, raised
from torch.distributed import pipelining
from torch.utils.checkpoint import checkpoint

import autoremat

import meter

HAS_LONE_PIPELINES = torch.__version__ >= "2.13"


def scheduled(kind, together=each_chunk, steps=10, **options):
    def build(optimize):
        return Line(together(optimize), kind, dist.group.WORLD, micro_batches=4, **options)

    return lambda rank: compared(build, Line.step, steps=steps)


def too_little(rank):
    def line(optimize):
        return Line(each_chunk(optimize), pipelining.Schedule1F1B, dist.group.WORLD, 1, 1, 2)

    ours = line(lambda model: autoremat.optimize(model, "1GiB" if rank else "2KiB", **QUICK))
    error = raised(lambda: ours.step(0))
    ours.modules.zero_grad()
    if not rank:
        autoremat.optimize(ours.modules[0], error[2], **QUICK)
    history, peak = train(ours, Line.step, 2, 1)
    plain = line(lambda model: model)
    plain.step(0)  # On torch 2.11 a first step infers shapes, which draws random numbers.
    plain.modules.zero_grad()
    return error, history == train(plain, Line.step, 2, 0)[0], peak


def misuse(rank):
    """Both ranks hold two chunks of a pipeline of their own."""
    if not HAS_LONE_PIPELINES:
        return None
    own = [dist.new_group([number]) for number in range(2)][rank]

    def attempt(*budgets):
        def optimize(modules):
            for module, budget in zip(modules, budgets, strict=False):
                autoremat.optimize(module, budget, **QUICK)

        line = Line(optimize, pipelining.ScheduleInterleaved1F1B, own, 2, 1, 2)
        try:
            line.step(0)
        except Exception as error:
            return f"{error} {error.__cause__}"
        return ""

    return attempt("1GiB"), attempt("1GiB", "2GiB")


def dropped(rank):
    optimize = each_chunk(lambda model: autoremat.optimize(model, "1GiB", **QUICK))
    line = Line(optimize, pipelining.Schedule1F1B, dist.group.WORLD, 1, 1, 2)
    line.step(0)
    module = weakref.ref(line.modules[0])
    del line
    gc.collect()
    return module() is None


def two_dimensions(rank):
    mesh = mesh_of(dp=2, tp=2)

    def build(optimize):
        return optimize(sharded(tensor_parallel(Transformer(2), mesh["tp"], True), mesh["dp"]))

    return compared(build, language_step(rank // 2))


def pipeline_and(split, steps, share):
    def case(rank):
        mesh = mesh_of(pp=2, inner=2)
        options = {"micro_batches": 4, "split": functools.partial(split, mesh=mesh["inner"])}

        def build(optimize):
            group = mesh.get_group("pp")
            return Line(each_chunk(optimize), pipelining.Schedule1F1B, group, **options)

        return compared(build, Line.step, share, steps)

    return case


def checkpointed(model):
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def one_budget(rank):
    """Operations are counted by the outside meter. The budget is what stage 2 needs, and a bit."""

    def reading(optimize):
        line = Line(each_chunk(optimize), pipelining.Schedule1F1B, dist.group.WORLD, 1, 1, 4)
        train(line, Line.step, 1, 0)
        return line, meter.read(lambda: line.step(1))

    plain, peaks = reading(lambda model: model)[1], [0] * 4
    dist.all_gather_object(peaks, plain.peak)
    budget = int(1.05 * peaks[2])
    line, ours = reading(lambda model: autoremat.optimize(model, budget, **QUICK))
    added = [found.flops - plain.flops for found in (ours, reading(checkpointed)[1])]
    return ours.peak <= budget, plain.peak <= budget, autoremat.report(line.modules).overhead, added


TWO = {
    "gpipe": scheduled(pipelining.ScheduleGPipe, blocks=1),
    "interleaved": scheduled(pipelining.ScheduleInterleaved1F1B, chunks=2, blocks=1),
    # The chunks are optimized as one list.
    "zero_bubble": scheduled(
        pipelining.ScheduleInterleavedZeroBubble, lambda optimize: optimize, chunks=2, blocks=1
    ),
    "too_little": too_little,
    "misuse": misuse,
    "dropped": dropped,
}
FOUR = {
    "two_dimensions": two_dimensions,
    "tensor_and_pipeline": pipeline_and(tensor_parallel, 10, 0.6),
    "fsdp_and_pipeline": pipeline_and(sharded, 3, 0.9),
    "one_budget": one_budget,
}
CASES = TWO | FOUR


@pytest.fixture(scope="module")
def two():
    return Results(__name__, 2)


@pytest.fixture(scope="module")
def four():
    return Results(__name__, 4)


@pytest.mark.parametrize("case", ["gpipe", "interleaved", "zero_bubble"])
def test_each_schedule_trains_the_same_within_the_ranks_budget(two, case):
    assert_alike_within_budget(two[case])


@pytest.mark.parametrize("case", ["two_dimensions", "tensor_and_pipeline", "fsdp_and_pipeline"])
def test_two_kinds_of_parallelism_train_the_same_within_the_budget(four, case):
    assert_alike_within_budget(four[case])


def test_early_stages_recompute_more_and_those_that_fit_recompute_nothing(four):
    within, fits, overheads, added = zip(*four["one_budget"], strict=True)
    assert all(within) and fits == (False, False, True, True)
    assert overheads[0] > overheads[1] > 0 and overheads[2:] == (0, 0)
    ours, every_block = zip(*added, strict=True)
    assert ours[2:] == (0, 0) and sum(ours) < sum(every_block)


def test_a_budget_error_on_one_stage_raises_on_all_and_its_minimum_works(two):
    (first, same, peak), (second, other_same, _) = two["too_little"]
    assert first[0] == "BudgetError" and "in flight" in first[1]
    assert second == ("BudgetError", f"On rank 0: {first[1]}", first[2])
    assert same and other_same and peak <= first[2]


def test_a_pipeline_that_is_dropped_frees_its_modules(two):
    assert two["dropped"] == [True, True]


@pytest.mark.skipif(not HAS_LONE_PIPELINES, reason="a rank would send to itself")
def test_a_ranks_chunks_must_all_be_optimized_with_one_budget(two):
    for missing, different in two["misuse"]:
        assert "stage 1 is not optimized" in missing and "share one budget" in different
