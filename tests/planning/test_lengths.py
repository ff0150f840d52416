"""One graph and a few schedules serve every length."""

import dataclasses
import functools
import random

import pytest
import torch

import autoremat
from autoremat.devices import measure
from autoremat.engine import sharing
from autoremat.passes.lowering import lower
from autoremat.passes.variants.changes import Tile
from autoremat.planning import choices, programs

import models
from helpers import assert_same, outcome, peak, train_step, twins


def padded(length):
    batch = models.tokens(4, length)
    mask = torch.ones_like(batch["input_ids"])
    mask[0, length - length % 3 :] = 0
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


def run_all(model, plain, batches):
    for inputs in batches:
        step = lambda m, inputs=inputs: train_step(m, inputs)  # noqa: E731
        assert_same(outcome(model, step), outcome(plain, step))
        measured, report = peak(model, step), autoremat.report(model)
        step(plain)
        plain.zero_grad()
        assert 0.97 * report.predicted_peak <= measured <= report.predicted_peak <= report.budget
    return report


@pytest.mark.parametrize("order", ["rising", "shuffled"])
def test_many_lengths_in_a_byte_budget(order):
    lengths = list(range(20, 140, 16))
    if order == "shuffled":
        random.Random(0).shuffle(lengths)
    model, plain = twins(models.llama(layers=2)[0], 1_700_000, outputs=["loss"])
    report = run_all(model, plain, map(padded, lengths))
    assert report.captures <= 4
    assert report.solves <= 4


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_share_refers_to_the_example(name):
    model, _ = getattr(models, name)()
    model, plain = twins(model, "50%", example_inputs=padded(70), outputs=["loss"], exact=True)
    budget = autoremat.report(model).budget
    report = run_all(model, plain, map(padded, (31, 67, 50, 10)))
    assert (report.budget, report.overhead) == (budget, 0)
    assert report.captures <= 3


def test_batch_and_image_sizes():
    model, plain = twins(models.resnet()[0], "70%")
    sizes = [(8, 64), (6, 48), (5, 56), (7, 40)]
    assert run_all(model, plain, (models.images(*size) for size in sizes)).captures <= 3


def test_a_small_last_batch_gets_the_larger_ones_share():
    model, plain = twins(models.mlp(width=64)[0], "60%")
    run_all(model, plain, [(torch.randn(512, 64),)])
    budget = autoremat.report(model).budget
    for twin in (model, plain):
        train_step(twin, (torch.ones(1, 64),))
    assert autoremat.report(model).budget == budget
    assert torch.equal(model[0][0].weight.grad, plain[0][0].weight.grad)


def test_a_branch_on_the_size_gets_its_own_graphs():
    model = models.Wrapped(lambda m, x: x.sin() if len(x.t()[0].shape) and x.shape[0] > 150 else x)
    model, plain = twins(model, "1MB")
    for count in (100, 110, 120, 160, 170, 130, 1):
        step = lambda m, count=count: train_step(m, models.rows(count))  # noqa: E731
        assert_same(outcome(model, step), outcome(plain, step))
    assert autoremat.report(model).captures == 5


def test_what_symbols_cannot_follow_is_traced_for_each_size():
    model, plain = twins(
        models.Wrapped(lambda m, x: m.part(x)[0], part=torch.nn.GRU(32, 32)), "1MB"
    )
    with pytest.warns(UserWarning, match="again for each new shape"):
        for count in (10, 11, 12):
            step = lambda m, count=count: train_step(m, models.rows(count))  # noqa: E731
            assert_same(outcome(model, step), outcome(plain, step))


def test_a_length_that_cannot_fit_raises_and_the_next_works():
    model, plain = twins(models.llama(layers=2)[0], 900_000, outputs=["loss"])
    run_all(model, plain, map(padded, (30, 33)))
    with pytest.raises(autoremat.BudgetError):
        model(**padded(300))
    run_all(model, plain, [padded(36)])


@pytest.mark.filterwarnings("error:autoremat has to trace")
def test_a_batch_norm_whose_input_needs_no_gradient():
    layers = torch.nn.Sequential(torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 16), torch.nn.GELU())
    model, plain = twins(layers, "1MB")
    for count in (100, 110, 120, 130):
        step = lambda m, count=count: train_step(m, models.rows(count))  # noqa: E731
        assert_same(outcome(model, step), outcome(plain, step))
    assert autoremat.report(model).captures == 2


@pytest.fixture
def plans(monkeypatch):
    made, make_plan = [], sharing.make_plan
    monkeypatch.setattr(sharing, "make_plan", lambda *given: made.append(1) or make_plan(*given))
    return made


def test_a_length_between_two_planned_ones_needs_no_plan(plans):
    model, plain = twins(models.llama(layers=2)[0], 1_700_000, outputs=["loss"])
    run_all(model, plain, map(padded, (99, 126, 120, 123)))
    assert len(plans) == 3
    run_all(model, plain, [padded(129)])
    assert len(plans) == 4


def test_a_length_with_room_to_spare_is_neither_planned_nor_resized(plans, monkeypatch):
    model, plain = twins(models.llama(layers=2)[0], "24MB", outputs=["loss"])
    run_all(model, plain, map(padded, (31, 40, 35)))
    with monkeypatch.context() as patch:
        patch.setattr(programs, "resize", None)
        step = functools.partial(train_step, inputs=padded(70))
        assert_same(outcome(model, step), outcome(plain, step))
    run_all(model, plain, map(padded, (22, 61)))
    assert len(plans) == 3
    run_all(model, plain, [padded(250)])
    assert len(plans) == 4


def test_a_resized_graph_is_lowered_as_if_it_had_been_traced_so(monkeypatch):
    pairs, resized = [], lower._resized

    def both(traced, joint):
        anew = lower.lower(dataclasses.replace(joint, resized_from=None))
        pairs.append((found := resized(traced, joint), anew))
        return found

    monkeypatch.setattr(lower, "_resized", both)
    model, plain = twins(models.llama(layers=2)[0], "70%", outputs=["loss"])
    run_all(model, plain, map(padded, (99, 126, 64, 111)))
    assert pairs and all((a.problem, a.names) == (b.problem, b.names) for a, b in pairs)


def test_a_fused_program_serves_only_the_sizes_between_two_of_its_own(plans, monkeypatch):
    monkeypatch.setattr(choices, "pick", lambda *_: (Tile("head", 16),))
    model, plain = twins(models.llama(layers=1, vocab=2048)[0], "1GiB", outputs=["loss"])
    counts = []
    for size in ((3, 40), (4, 30), (2, 60), (2, 30), (3, 29), (4, 64), (3, 45)):
        step = functools.partial(train_step, inputs=models.tokens(*size))
        assert_same(outcome(model, step), outcome(plain, step))
        counts.append(len(plans))
    assert counts == [1, 2, 3, 4, 5, 6, 6] and "fused" in str(autoremat.report(model))


def test_a_shorter_input_that_needs_more_is_planned(plans):
    def pads(_, x):
        return x + torch.nn.functional.pad(x, (0, 0, 0, 9000 - 30 * len(x))).sin().mean()

    model, plain = twins(models.Wrapped(pads), "1MB")
    run_all(model, plain, [models.rows(count) for count in (200, 210, 190)])
    count = len(plans)
    run_all(model, plain, [models.rows(200 + 5)])
    assert len(plans) == count + 1


def test_a_new_length_runs_no_product_to_learn_its_layout(monkeypatch):
    model, plain = twins(models.llama(layers=1)[0], "1GiB", outputs=["loss"])
    run_all(model, plain, [padded(33)])
    runs, started = [], measure._started
    monkeypatch.setattr(measure, "_started", lambda c, *a: runs.append(c.op) or started(c, *a))
    run_all(model, plain, map(padded, (39, 42)))
    assert runs and torch.ops.aten.mm.default not in runs


def test_a_product_into_a_slice_of_a_buffer_is_not_run_for_a_new_length(monkeypatch):
    class Model(torch.nn.Linear):
        def forward(self, x):
            tile = x.new_empty(len(x), 128)[:, :64]
            torch.mm(x, self.weight.detach().t(), out=tile)
            return (super().forward(x) * tile.copy_(tile * 2)).mean()

    model, plain = twins(Model(16, 64), "1GiB")
    runs, started = [], measure._started
    monkeypatch.setattr(measure, "_started", lambda c, *a: runs.append(c.op) or started(c, *a))
    for count in (50, 60, 70):
        runs.clear()
        step = functools.partial(train_step, inputs=(torch.randn(count, 16),))
        assert_same(outcome(model, step), outcome(plain, step))
    assert not {torch.ops.aten.mm.out, torch.ops.aten.copy_.default}.intersection(runs)


def test_a_layout_that_turns_with_the_length_is_followed():
    """Windows have two equal strides, so their sizes decide the order of an elementwise result."""

    class Model(torch.nn.Linear):
        def forward(self, x):
            windows = (x * self.bias).unfold(1, 16, 1).sin()
            doubled = windows.contiguous().mul_(2)
            return (windows * doubled).mean()

    model, plain = twins(Model(1, 1), "8MB", exact=True)
    for length in (40, 44, 25, 26):
        step = functools.partial(train_step, inputs=(torch.randn(3, length),))
        assert_same(outcome(model, step), outcome(plain, step))


def test_the_buffer_of_a_transposed_copy_counts_from_the_size_that_needs_one():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return (x.t().contiguous() * self.bias).mean()

    model = autoremat.optimize(Model(1, 1), "min")
    for count in (40, 50, 70):  # ATen takes a buffer for 3,600 elements or more.
        step = functools.partial(train_step, inputs=(torch.randn(count, 60),))
        step(model)
        assert peak(model, step) <= autoremat.report(model).predicted_peak


def test_a_share_that_is_missed_by_far_is_not_searched_for_at_each_length(monkeypatch):
    class Model(torch.nn.Linear):
        def forward(self, x):
            loss = super().forward(x).cumsum(0).cumsum(1).square().mean()
            self.seen = loss.item()
            return loss

    refusals, advice = [], choices._advice
    monkeypatch.setattr(choices, "_advice", lambda *a: refusals.append(1) or advice(*a))
    model, plain = twins(Model(8, 512), "20%")
    for count in (400, 300, 440, 350, 420):
        step = functools.partial(train_step, inputs=(torch.randn(count, 8),))
        with pytest.warns(autoremat.BudgetWarning, match="no plan for it fits"):
            assert_same(outcome(model, step), outcome(plain, step))
    assert len(refusals) <= 2


@pytest.mark.parametrize("budget", ["1MB", "64MB"])
def test_no_result_is_written_over_a_view_that_is_whole_only_at_some_sizes(budget):
    class Model(torch.nn.Linear):
        def forward(self, x, count):
            wide = super().forward(x)
            return (wide[:count] + wide[-count:]).tanh().sum(1).square().mean()

    model, plain = twins(Model(16, 64), budget, exact=True)
    for rows, count in ((60, 20), (900, 900), (960, 960), (950, 920)):
        step = functools.partial(train_step, inputs=(torch.randn(rows, 16), count))
        assert_same(outcome(model, step), outcome(plain, step))


@pytest.mark.filterwarnings("ignore:.*measured whole:autoremat.BudgetWarning")
def test_a_product_that_copies_its_operand_is_not_taken_for_one_that_does_not():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return (x[:, :256] @ self.weight + x[:, ::2] @ self.weight).square().mean()

    model, plain = twins(Model(3, 256, bias=False), "1MB")
    for count in (500, 600, 700):
        step = functools.partial(train_step, inputs=(torch.randn(count, 512),))
        assert_same(outcome(model, step), outcome(plain, step))
        assert peak(model, step) <= autoremat.report(model).predicted_peak


@torch.library.custom_op("tests::mix_rows", mutates_args=())
def mix_rows(x: torch.Tensor) -> torch.Tensor:
    return (x @ x.t()).softmax(-1) @ x


mix_rows.register_fake(torch.empty_like)
mix_rows.register_autograd(lambda _, gradient: gradient)


@pytest.mark.filterwarnings("ignore::autoremat.BudgetWarning")
def test_a_custom_operator_is_measured_whatever_room_there_seems_to_be():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return mix_rows(super().forward(x)).square().mean()

    model = autoremat.optimize(Model(8, 8), "16MB")
    for count in (100, 110, 120):
        model(torch.randn(count, 8)).backward()
    with pytest.raises(autoremat.BudgetError):
        model(torch.randn(2000, 8))
