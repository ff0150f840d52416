"""Pins in the same solve as a budget, on every route that a plan can take."""

import re
import warnings

import policy_kit as kit
import pytest
import torch
from policy_kit import planned, reruns

import autoremat
from autoremat import Policy

import helpers

PINS = Policy(keep="*.alpha", recompute="gelu")


def untraceable(verse, x):
    torch.zeros(1).data_ptr()
    return verse(x)


def assert_pinned(found):
    assert found["gelu"] >= 3
    assert not any("alpha" in name for name in found)


@pytest.fixture(autouse=True)
def _quiet():
    warnings.filterwarnings("ignore", "autoremat cannot trace")


@pytest.mark.parametrize("run", [kit.called, untraceable], ids=["graph", "tape"])
def test_the_solver_decides_what_the_pins_leave_open(run):
    plain, inputs = kit.poem(3, run=run, length=64)
    written, least = (planned(plain, PINS, budget) for budget in (None, "min"))
    assert reruns(written, plain, inputs) == {"gelu": 3}
    found = reruns(least, plain, inputs)
    assert_pinned(found)
    assert len(found) > 1
    peak = helpers.assert_trains_alike(least, plain, lambda m: helpers.train_step(m, inputs))
    assert peak < autoremat.report(written).predicted_peak


def test_layers_are_found_on_the_tape():
    plain, inputs = kit.poem(3, run=untraceable)
    policy = Policy(refined_recompute="flash_attn:1,mlp_column_ln:-1", no_recompute_layers=[2])
    model = planned(plain, policy)
    linears = {f"verses.{n}.{name}": 1 for n in (0, 1) for name in ("alpha", "beta")}
    expected = linears | {"attention": 1, "gelu": 2, "layer_norm": 4}
    assert reruns(model, plain, inputs) == expected
    helpers.assert_trains_alike(model, plain, lambda m: helpers.train_step(m, inputs))


@pytest.mark.parametrize("budget", [None, "1GiB", "min"])
def test_pins_hold_at_lengths_that_share_one_trace(budget):
    plain, _ = kit.poem(3)
    model = planned(plain, PINS, budget)
    for length in (40, 24, 56):
        found = reruns(model, plain, (torch.randn(2, length, 4),))
        assert_pinned(found)
        assert budget == "min" or found == {"gelu": 3}
    assert autoremat.report(model).captures == 2


def test_a_second_backward_pass_works_under_a_policy():
    plain, inputs = kit.poem(2)

    def twice(model):
        loss = model(*inputs)
        loss.backward(retain_graph=True)
        loss.backward()
        return loss.detach()

    model = planned(plain, Policy(refined_recompute="flash_attn:-1"))
    helpers.assert_same(helpers.outcome(model, twice), helpers.outcome(plain, twice))


def test_the_pins_that_make_a_budget_impossible_are_named():
    model, inputs = kit.poem(3, length=64)
    policy = Policy(keep=["verses.0", "verses.1"], recompute="verses.2.gamma")
    budget = autoremat.plan(model, "min", inputs, exact=True, time_limit=helpers.QUICK).budget
    with pytest.raises(autoremat.BudgetError, match="the budget can be met") as caught:
        autoremat.plan(model, budget, inputs, policy=policy)
    assert sorted(re.findall(r"\w+='verses[^']*'", str(caught.value))) == [
        "keep='verses.0'",
        "keep='verses.1'",
    ]
    report = autoremat.plan(model, caught.value.minimum, inputs, policy=policy, time_limit=1)
    assert budget < report.predicted_peak <= caught.value.minimum


def test_a_stored_plan_cannot_override_a_policy():
    model, inputs = kit.poem(2)
    full = Policy(recompute_granularity="full")
    stored = autoremat.plan(model, None, inputs, policy=full)
    planned(model, full, plan=stored, example_inputs=inputs)
    with pytest.raises(ValueError, match="stored plan contradicts the policy"):
        planned(model, PINS, "1GiB", plan=stored, example_inputs=inputs)


@pytest.mark.parametrize("time_limit", [1e-6, helpers.QUICK])
def test_compare_never_has_the_solver_slower_or_larger(time_limit):
    model, inputs = kit.poem(3, length=64)
    policies = {"none": Policy(), "full": Policy(recompute_granularity="full"), "pins": PINS}
    rows = autoremat.compare(model, inputs, policies, time_limit=time_limit)
    assert [row.name for row in rows] == list(policies)
    assert rows[0].overhead == 0 < rows[2].overhead < rows[1].overhead
    assert rows[1].peak < rows[2].peak < rows[0].peak
    for row in rows:
        assert row.solver_peak <= row.peak and row.solver_overhead <= row.overhead
        assert f"{row.overhead:.1%}" in str(rows)
    assert time_limit < 0.1 or rows[1].solver_overhead < rows[1].overhead
    # Asked on its own and given no time, the solver still matches a preset at its peak.
    alone = autoremat.plan(model, rows[1].peak, inputs, exact=True, time_limit=time_limit)
    assert alone.overhead <= rows[1].overhead
    assert "forward" not in vars(model)


@pytest.mark.parametrize("policies", [[], ["full"], "full", {"a": None}])
def test_compare_takes_policies(policies):
    model, inputs = kit.poem(1)
    with pytest.raises((TypeError, ValueError), match="olic"):
        autoremat.compare(model, inputs, policies)
