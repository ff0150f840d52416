"""A large graph starts on a quick plan, and is searched once that could have paid."""

import functools

import pytest
import torch

import autoremat
from autoremat.planning import choices, pace, solves

import models
from helpers import assert_same, outcome, peak, train_step, twins


@pytest.fixture
def searches(monkeypatch, empty_cache):
    """Every graph counts as large, and its search as paid for by four steps."""
    found, fastest = [], choices._fastest
    monkeypatch.setattr(pace, "_LARGE", 1)
    monkeypatch.setattr(pace, "_steps_to_pay", lambda *_: 4)
    monkeypatch.setattr(choices, "_fastest", lambda each: found.append(1) or fastest(each))
    return found


def train(model, plain, lengths, searches):
    """How many searches there have been after each step."""
    counts, results = [], []
    for batch in (models.tokens(4, length) for length in lengths):
        step = functools.partial(train_step, inputs=batch)
        measured = peak(model, lambda m, step=step: results.append(outcome(m, step)))
        assert_same(results.pop(), outcome(plain, step))
        assert measured <= autoremat.report(model).budget
        counts.append(len(searches))
    return counts


def pair(budget=1_700_000, **options):
    return twins(models.llama(layers=2)[0], budget, outputs=["loss"], exact=True, **options)


@pytest.mark.parametrize("lengths", [[128] * 6, [128, 120, 124, 116, 126, 122]])
def test_the_search_waits_and_changes_no_bit(lengths, searches):
    model, plain = pair()
    assert train(model, plain, lengths[:3], searches) == [0, 0, 0]
    quick = autoremat.report(model)
    assert quick.overhead > 0 and "follows step 4" in str(quick)
    assert train(model, plain, lengths[3:], searches) == [0, 1, 1]
    assert "quick plan" not in str(autoremat.report(model))


def test_a_second_run_starts_on_what_the_first_has_found(searches):
    model, plain = pair()
    train(model, plain, [128] * 5, searches)
    again, plain = pair()
    assert train(again, plain, [128], searches) == [2]
    assert autoremat.report(again)._schedule == autoremat.report(model)._schedule


def test_a_second_run_takes_its_quick_plan_from_the_cache(searches, monkeypatch):
    train(*pair(), [128], searches)
    monkeypatch.setattr(solves, "solve", None)
    assert train(*pair(), [128], searches) == [0]


def test_an_example_is_searched_at_once(searches):
    pair(example_inputs=models.tokens(4, 128))
    assert searches


def test_a_search_that_finds_nothing_does_not_end_the_run(searches, monkeypatch):
    def refuse(_):
        searches.append(1)
        raise autoremat.BudgetError("No plan fits.", 1 << 30)

    monkeypatch.setattr(choices, "_fastest", refuse)
    assert train(*pair(), [128] * 6, searches)[-1] == 1


def test_a_quick_plan_has_tiles_where_a_span_crowds_the_budget(searches):
    torch.manual_seed(0)
    model, plain = twins(models.llama(layers=1, vocab=4096)[0], 6_000_000, outputs=["loss"])
    step = lambda m: train_step(m, models.tokens(4, 128))  # noqa: E731
    assert_same(outcome(model, step), outcome(plain, step), rtol=1e-4, atol=1e-6)
    assert peak(model, step) <= 6_000_000 and not searches


@pytest.mark.parametrize(("step", "added", "steps"), [(1, 0, 64), (10, 1, 8), (100, 30, None)])
def test_the_wait_is_what_the_search_costs_over_what_a_step_could_gain(step, added, steps):
    ops = (autoremat.planner.Op("op", step / 2000),) * 2000
    counter = pace.Pace()
    assert counter.put_off(autoremat.planner.Problem(ops, ()), added) == bool(steps)
    assert counter.due == (steps or float("inf"))


def test_each_large_graph_has_its_search_after_the_wait():
    counter = pace.Pace(steps=3, due=4)
    graphs = [autoremat.planner.Problem((autoremat.planner.Op(n, 1.0),) * 2000, ()) for n in "aba"]
    assert not counter.takes_over(graphs[0])
    counter.end_step()
    assert [counter.takes_over(graph) for graph in graphs] == [True, True, False]
