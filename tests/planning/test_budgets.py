import pickle

import pytest
import torch

import autoremat
from autoremat import Budget, BudgetError
from autoremat.devices import costs
from autoremat.values import budgets

import models
from helpers import QUICK, check, peak, train_step


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (6442450944, 6 << 30),
        (6e9, 6 * 10**9),
        ("6GiB", 6 << 30),
        ("6 GB", 6 * 10**9),
        ("512mib", 512 << 20),
        (" 1.5\N{NO-BREAK SPACE}KiB\n", 1536),
        ("6e9", 6 * 10**9),
        ("900 B", 900),
    ],
)
def test_byte_forms(budget, expected):
    assert budgets.parse(budget) == budgets.Limit("bytes", expected)


@pytest.mark.parametrize(("budget", "share"), [(0.4, 0.4), ("40%", 0.4), ("0.4", 0.4), (1.0, 1)])
def test_share_forms(budget, share):
    limit = budgets.parse(budget)
    assert (limit.kind, float(limit.amount)) == ("share", share)


@pytest.mark.parametrize(
    "budget",
    [0, -1, -0.5, float("nan"), float("inf"), True, None, [1], "1,5GB", "lots", "", "0%", "6G"],
)
def test_unusable_budgets_show_the_forms(budget):
    model, _ = models.mlp()
    with pytest.raises((ValueError, TypeError), match=r'"6GiB".*"40%".*"min", "auto"'):
        autoremat.optimize(model, budget)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("budget", [8, 8.0, "8"])
def test_a_bare_number_asks_about_gib(budget):
    with pytest.raises(ValueError, match=r'Did you mean "8GiB"\?'):
        autoremat.optimize(models.mlp()[0], budget)


@pytest.mark.parametrize("budget", [2**63, 10**5000, 1e300, "1e99GiB", "1e99%"], ids=range(5))
def test_a_huge_budget_is_refused(budget):
    with pytest.raises(ValueError, match=r'too large to count.*"100%"'):
        autoremat.optimize(models.mlp()[0], budget)


def test_a_huge_text_gets_a_short_answer():
    with pytest.raises(ValueError, match=r"^.{,60} cannot be read"):
        budgets.parse("9" * 10**6 + "x")


def test_the_largest_budget_works():
    model, inputs = models.mlp(depth=1)
    train_step(autoremat.optimize(model, 2**60), inputs)
    assert pickle.loads(pickle.dumps(autoremat.report(model))).budget == 2**60


def test_a_total_is_in_bytes():
    with pytest.raises(ValueError, match="takes bytes"):
        Budget(total="40%")


@pytest.mark.parametrize("build", [models.gpt2, models.resnet])
def test_an_impossible_budget_names_a_minimum_that_works(build):
    model, inputs = build()
    autoremat.optimize(model, "1%")
    state, generator = pickle.dumps(model.state_dict()), torch.get_rng_state()
    with pytest.raises(BudgetError, match=r"set by \w+ in the \w+ pass of .*To lower it") as caught:
        model(**inputs)
    torch.testing.assert_close(model.state_dict(), pickle.loads(state), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    minimum = pickle.loads(pickle.dumps(caught.value)).minimum
    report, _ = check(autoremat.restore(model), inputs, minimum, time_limit=2)
    assert report.budget == minimum < report.unplanned_peak / 2


@pytest.mark.parametrize("limits", [(1e-6, 1), (1, 1e-6)])
def test_a_minimum_works_with_an_empty_cache_and_another_time_limit(limits, tmp_path, monkeypatch):
    """Tiles and packed masks are among the choices, and the second plan has other costs."""
    model, inputs = models.gpt2()
    monkeypatch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path / "first"))
    with pytest.raises(BudgetError) as caught:
        autoremat.plan(model, "1%", inputs, time_limit=limits[0])
    monkeypatch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path / "second"))
    monkeypatch.setattr(costs, "_OUTCOMES", {})
    report = autoremat.plan(model, caught.value.minimum, inputs, time_limit=limits[1])
    assert report.predicted_peak <= caught.value.minimum


def test_the_error_points_at_large_outputs():
    model, inputs = models.llama(vocab_size=4096)
    with pytest.raises(BudgetError, match=r'outputs=\["loss"\]'):
        autoremat.optimize(model, "10%", example_inputs=inputs)


def test_a_failed_optimize_leaves_the_earlier_one():
    model, inputs = models.mlp()
    autoremat.optimize(model, "1GiB", example_inputs=inputs)
    with pytest.raises(BudgetError):
        autoremat.optimize(model, "2KiB", example_inputs=inputs)
    assert autoremat.report(model).budget == 1 << 30


@pytest.mark.parametrize("budget", ["100%", "1GiB", "auto"])
def test_a_roomy_budget_recomputes_nothing(budget):
    report, _ = check(*models.gpt2(), budget)
    assert report.overhead == 0
    assert not any(layer.reruns for layer in report.layers)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_a_total_counts_weights_and_state_yet_to_be_made(kind):
    model, inputs = models.llama()
    optimizer = kind(model.parameters(), lr=0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    total = 2_000_000
    autoremat.optimize(model, Budget(total=total), optimizer=optimizer, time_limit=QUICK)
    train_step(model, inputs)
    planned = autoremat.report(model)
    optimizer.step()
    state = [t for entry in optimizer.state.values() for t in entry.values()]
    resident = sum(t.nbytes for t in (*model.parameters(), *model.buffers(), *state))
    assert planned.budget == total - resident
    assert planned.overhead > 0

    train_step(model, inputs)
    gradients = sum(p.grad.nbytes for p in model.parameters())
    assert autoremat.report(model).budget == total - resident - gradients
    assert peak(model, lambda m: train_step(m, inputs)) + resident <= total


def test_the_minimum_of_a_total_is_a_total():
    model, inputs = models.mlp()
    with pytest.raises(BudgetError, match="weights") as caught:
        autoremat.plan(model, Budget(total="4KiB"), inputs)
    report = autoremat.plan(model, Budget(total=caught.value.minimum), inputs, time_limit=2)
    assert report.budget < caught.value.minimum


def test_the_first_step_with_its_planning_fits(empty_cache):
    model, inputs = models.llama()
    autoremat.optimize(model, "40%", time_limit=QUICK)
    assert peak(model, lambda m: train_step(m, inputs)) <= autoremat.report(model).budget
