"""`within`: a block of code, with any number of models, under one budget."""

import functools

import pytest
import torch
from torch import nn

import autoremat

import meter
from helpers import QUICK, assert_same, outcome
from whole_steps import block

X = torch.randn(512, 32, generator=torch.Generator().manual_seed(0))


def pair():
    torch.manual_seed(0)
    names = "student", "teacher"
    chains = (nn.Sequential(*(block() for _ in range(4)), nn.Dropout(0.1)) for _ in names)
    return nn.ModuleDict(dict(zip(names, chains, strict=True)))


def step(models):
    loss = (models.student(X) - models.teacher(X)).square().mean()
    loss.backward()
    return loss.detach()


@functools.cache
def plain_peak():
    return meter.peak(functools.partial(step, pair()))


def assert_fits(limited, budget):
    models, plain, peaks = pair(), pair(), []

    def metered(models):
        losses = []
        peaks.append(meter.peak(lambda: losses.append(limited(models))))
        return losses[0]

    for seed in range(3):
        assert_same(outcome(models, metered, seed), outcome(plain, step, seed))
    assert max(peaks) <= budget
    return peaks[-1]


def test_a_with_statement_is_planned_once_and_has_a_report():
    budget, blocks = int(0.4 * plain_peak()), []

    def limited(models):
        with autoremat.within(budget, time_limit=QUICK) as running:
            blocks.append(running)
            return step(models)

    peak, report = assert_fits(limited, budget), autoremat.report(blocks[0])
    assert (report.captures, report.solves, report.budget) == (1, 1, budget)
    assert peak <= report.predicted_peak <= budget
    assert report.unplanned_peak == pytest.approx(plain_peak(), rel=0.02)
    assert 0 < report.lower_bound <= report.overhead
    assert not report.opaque


def test_each_decorated_function_has_a_plan_of_its_own():
    budget = int(0.5 * plain_peak())
    decorator = autoremat.within(budget, time_limit=QUICK)
    first, second = decorator(step), decorator(step)
    assert_fits(first, budget)
    assert first.__name__ == "step" and autoremat.report(first).solves == 1
    with pytest.raises(RuntimeError, match="no plan yet"):
        autoremat.report(second)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_optimized_model_inside_shares_the_blocks_budget():
    budget = int(0.4 * plain_peak())
    limited = autoremat.within(budget, time_limit=QUICK)(step)
    models, plain = pair(), pair()
    autoremat.optimize(models.student, "1GiB")
    assert meter.peak(lambda: limited(models)) <= budget
    models.zero_grad()
    assert_same(outcome(models, limited), outcome(plain, step))


def test_blocks_do_not_nest_and_the_outer_one_is_usable_afterwards():
    budget, nests = int(0.5 * plain_peak()), [True]

    @autoremat.within(budget, time_limit=QUICK)
    def outer(models):
        return autoremat.within(budget)(step)(models) if nests else step(models)

    with pytest.raises(RuntimeError, match="already under a budget"):
        outer(pair())
    nests.clear()
    assert_fits(outer, budget)


def test_a_block_that_cannot_fit_finishes_and_warns():
    limited = autoremat.within("100KiB", time_limit=QUICK)(step)
    for _ in range(2):
        with pytest.warns(autoremat.BudgetWarning, match="above its budget of 100"):
            assert_same(outcome(pair(), limited), outcome(pair(), step), rtol=1e-4, atol=1e-6)


def test_a_total_is_refused():
    with pytest.raises(ValueError, match="which weights"):
        autoremat.within(autoremat.Budget(total="1GiB"))
