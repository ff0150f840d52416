import copy
import json
import random

import pytest
import torch
from torch import nn

import autoremat

import helpers
import models


def optimized(model, budget="70%", **options):
    options = {"exact": True, "time_limit": helpers.QUICK} | options
    return autoremat.optimize(model, budget, **options)


@pytest.mark.parametrize("build", [models.gpt2, models.resnet])
def test_it_agrees_with_the_meter_and_leaves_no_trace(build):
    model, inputs = build()
    helpers.train_step(optimized(model), inputs)
    assert autoremat.report(model).measured_peak is None

    def state():
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        return copy.deepcopy([model.state_dict(), gradients, torch.get_rng_state(), inputs])

    before, attributes, draws = state(), set(vars(model)), random.getstate()
    result = autoremat.verify(model, inputs)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert set(vars(model)) == attributes and random.getstate() == draws
    assert result and result.identical and str(result).startswith("ok: results are bit-identical")

    metered = helpers.peak(model, lambda m: (output := m(**inputs), output.loss.backward()))
    assert result.measured_peak == pytest.approx(metered, rel=0.01)
    report = autoremat.report(model)
    assert report.measured_peak == json.loads(report.to_json())["measured_peak"]
    assert report.measured_peak == result.measured_peak <= report.predicted_peak
    assert "measured peak" in str(report)


def test_a_measurement_belongs_to_one_plan():
    model, (rows,) = models.mlp()
    with torch.no_grad():
        assert autoremat.verify(optimized(model), rows)
    assert all(weight.grad is None for weight in model.parameters())
    helpers.train_step(model, (rows[:100],))
    assert autoremat.report(model).measured_peak is None
    helpers.train_step(model, (rows,))
    assert autoremat.report(model).measured_peak is not None


def test_a_compiled_step_is_verified_without_its_update():
    model, inputs = models.mlp()
    optimizer, before = torch.optim.SGD(model.parameters(), 1), copy.deepcopy(model.state_dict())
    options = {"loss_fn": lambda m, x: m(x).sum(), "optimizer": optimizer, "time_limit": 0.3}
    step = autoremat.compile_step(model, "80%", exact=True, **options)
    result = autoremat.verify(step, inputs)
    assert result and result.identical
    assert autoremat.report(step).measured_peak == result.measured_peak
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="update_in_backward"):
        autoremat.verify(
            autoremat.compile_step(model, "80%", update_in_backward=True, **options), inputs
        )


def with_kernel(name, kernel):
    """A model with an operator that claims to be pure, which capture has to take on trust."""
    schema = "(Tensor x) -> Tensor"
    op = torch.library.custom_op(f"verify_test::{name}", kernel, mutates_args=(), schema=schema)
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda _, gradient: gradient)
    model, inputs = models.mlp(depth=3)
    model[1].forward = lambda x: getattr(torch.ops.verify_test, name)(x)
    return model, inputs


@pytest.mark.parametrize(
    ("error", "exact", "ok"), [(0.1, False, False), (1e-6, True, False), (1e-6, False, True)]
)
def test_it_finds_results_that_differ(error, exact, ok):
    name = f"skewed_{exact}_{ok}".lower()
    model, inputs = with_kernel(name, lambda x: x + error * model.forward.is_active)
    result = autoremat.verify(optimized(model, "100%", exact=exact), inputs)
    assert bool(result) is ok and not result.identical
    assert ("gradient of 2.0.weight" in result.mismatches) is not ok
    assert str(result).startswith("ok: results are equal to rounding" if ok else "FAILED")


def test_a_kernel_that_differs_from_itself_is_held_to_rounding():
    noise = iter(range(10**6))
    model, inputs = with_kernel("noisy", lambda x: x + next(noise) % 7 * 1e-7)
    result = autoremat.verify(optimized(model, "100%"), inputs)
    assert result and not result.identical


def test_it_finds_a_peak_over_the_budget():
    scratch = [0]
    model, inputs = with_kernel("greedy", lambda x: x + torch.zeros(scratch[0]).sum())
    helpers.train_step(optimized(model, "100%"), inputs)
    scratch[0] = 1 << 20
    result = autoremat.verify(model, inputs)
    assert not result and result.identical and result.measured_peak > 4 << 20
    assert "OVER THE BUDGET" in str(autoremat.report(model))


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_sparse_gradients():
    model = nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Linear(8, 2))
    assert autoremat.verify(optimized(model, "1MiB"), torch.arange(20)).identical
    model(torch.arange(20)).sum().backward()
    assert model[0].weight.grad.is_sparse and "weights" in str(autoremat.report(model))


def test_it_refuses_when_there_is_nothing_to_compare():
    model, inputs = models.mlp(depth=1)
    with pytest.raises(ValueError, match="not optimized"):
        autoremat.verify(model, inputs)
    helpers.train_step(optimized(model, "100%"), inputs)
    with pytest.raises(ValueError, match="nothing to verify"):
        autoremat.verify(model.requires_grad_(False), inputs)
