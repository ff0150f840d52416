"""Random training loops beside plain PyTorch. benchmarks/random_steps.py runs many more."""

import dataclasses

import pytest
import random_steps
from random_steps import Case

from autoremat.devices import randomness
from autoremat.engine import sharing, taping

DROPOUTS = Case(
    body=(
        *["h = F.dropout(m.a(h), 0.3).tanh()"] * 4,
        "aux = h.square().mean()",
    ),
    budget="min",
    exact=True,
    turns="0",
)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_loop_does_what_plain_pytorch_does(seed):
    case = random_steps.generate(seed)
    fault = random_steps.check(case)
    assert fault is None, f"{fault}\n{case}"


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(78, id="a comparison's temporaries"),
        pytest.param(193, id="garbage from planning that holds the step's frames"),
        pytest.param(289, id="the logits measured again for a new coefficient"),
        pytest.param(361, id="what a loss on a recipe keeps"),
        pytest.param(496, id="a forward that goes over and has no backward"),
        pytest.param(592, id="a plan that runs ahead of logits that have become a recipe"),
        pytest.param(814, id="one piece that has parts of two losses"),
        pytest.param(1533, id="a step on the tape in which Python keeps one more result"),
        pytest.param(1812, id="a share, with a tensor that was made beside the piece"),
        pytest.param(1933, id="a recipe that is made whole late in the backward pass"),
        pytest.param(1375, id="a call without gradients that only just fits when recorded"),
    ],
)
def test_a_loop_of_a_rare_kind(seed, empty_cache):
    assert random_steps.check(random_steps.generate(seed)) is None


@pytest.mark.parametrize("seed", [7, 20, 102])
def test_a_loop_in_tiles(seed):
    assert random_steps.check(random_steps.with_tiles(seed)) is None


def test_plain_pytorch_can_run_nearly_all_loops():
    """The others pass without testing anything."""
    cases = (dataclasses.replace(random_steps.generate(seed), turns="0") for seed in range(25))
    assert sum(random_steps.run_plainly(case) is not None for case in cases) >= 23


def test_a_rerun_that_draws_anew_is_found_and_shrunk(monkeypatch):
    assert random_steps.check(DROPOUTS) is None
    monkeypatch.setattr(randomness, "replay", lambda _, __, op, *args, **named: op(*args, **named))
    cases = (random_steps.generate(seed) for seed in range(25))
    drawing = (case for case in cases if set(case.body) & set(random_steps.DRAWS))
    assert any((fault := random_steps.check(case)) and fault.kind == "wrong" for case in drawing)
    longer = dataclasses.replace(DROPOUTS, body=("seen(x.sum().item())", *DROPOUTS.body))
    shrunk, fault = random_steps.shrink(longer, random_steps.check(longer))
    assert fault.kind == "wrong"
    assert set(shrunk.body) == set(DROPOUTS.body)


def test_a_plan_for_too_large_a_budget_is_found(monkeypatch):
    case, make_plan = dataclasses.replace(DROPOUTS, budget=70), sharing.make_plan
    assert random_steps.check(case) is None

    def with_more_room(capture, seeds, sizes, job):
        limit = dataclasses.replace(job.options.limit, amount=2 * job.options.limit.amount)
        options = dataclasses.replace(job.options, limit=limit)
        return make_plan(capture, seeds, sizes, dataclasses.replace(job, options=options))

    monkeypatch.setattr(sharing, "make_plan", with_more_room)
    monkeypatch.setattr(taping, "warn_of_excess", lambda *_: None)
    assert random_steps.check(case).kind == "overrun"
