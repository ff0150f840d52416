"""A change to anything that the forward reads gives another plan, never a stale one."""

import copy
import os
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import autoremat

import models
from helpers import assert_same, outcome, train_step, twins

SCALE = 1.0
SETTINGS = {"scale": 1.0}


class Scaled(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.flag, self.gain_0, self.gains = False, 1.0, [1.0]
        self.options = types.SimpleNamespace(inner=types.SimpleNamespace(scale=1.0))
        self.array, self.tensor = np.ones(1), torch.ones(32)
        self.act, self.drop, self.linear = torch.tanh, nn.Dropout(0.1), nn.Linear(32, 32)
        self.register_buffer("mode", torch.tensor(0))

    def forward(self, x):
        scale = self.factor * getattr(self, f"gain_{len(self.gains) - 1}") * self.gains[0]
        scale *= self.options.inner.scale * float(self.array[0]) * SCALE * SETTINGS["scale"]
        x = self.drop(self.act(self.linear(x * scale))) * self.tensor
        return x.sin() if self.flag or self.mode.item() else x


def _hook(module, args, output):
    return output * 2


CHANGES = {
    "flag": lambda m: setattr(m.part, "flag", True),
    "computed name": lambda m: setattr(m.part, "gain_0", 2.0),
    "list item": lambda m: m.part.gains.__setitem__(0, 2.0),
    "nested object": lambda m: setattr(m.part.options.inner, "scale", 2.0),
    "array": lambda m: m.part.array.fill(2),
    "function": lambda m: setattr(m.part, "act", torch.sigmoid),
    "dropout rate": lambda m: setattr(m.part.drop, "p", 0.5),
    "eval": lambda m: m.eval(),
    "hook": lambda m: m.part.linear.register_forward_hook(_hook),
    "backward hook": lambda m: m.part.register_full_backward_hook(lambda _, g, __: (g[0] * 2,)),
    "frozen": lambda m: m.before.requires_grad_(False),
    "new parameter": lambda m: setattr(m.part.linear, "bias", nn.Parameter(torch.ones(32))),
    "new data": lambda m: setattr(m.part.linear.bias, "data", torch.ones(32)),
    "new tensor": lambda m: setattr(m.part, "tensor", torch.full((32,), 2.0)),
    "new module": lambda m: m.after.__setitem__(1, nn.ReLU()),
    "buffer value": lambda m: m.part.mode.fill_(1),
}


def scaled_twins():
    return twins(models.Wrapped(lambda m, x: m.part(x), part=Scaled()), "90%")


def step(model):
    return train_step(model, models.rows())


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model(name):
    model, plain = scaled_twins()
    before = outcome(model, step)
    for twin in (model, plain):
        CHANGES[name](twin)
    after = outcome(plain, step)
    assert_same(outcome(model, step), after)
    assert not autoremat.report(model).opaque
    with pytest.raises((AssertionError, TypeError)):
        assert_same(before, after)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(sys.modules[__name__], "SCALE", 2.0),
        lambda patch: patch.setitem(SETTINGS, "scale", 2.0),
        lambda patch: patch.setattr(Scaled, "factor", 2.0),
        lambda patch: patch.setattr(Scaled, "forward", lambda self, x: x.cos()),
    ],
)
def test_a_change_outside_the_model(change, monkeypatch):
    model, plain = scaled_twins()
    before = outcome(model, step)
    change(monkeypatch)
    after = outcome(plain, step)
    assert after["result"] != before["result"]
    assert_same(outcome(model, step), after)


def test_a_closure():
    scale = 1.0
    model, plain = twins(models.Wrapped(lambda m, x: x * scale), "90%")
    outcome(model, step)
    scale = 3.0
    assert_same(outcome(model, step), outcome(plain, step))


def test_switching_back_and_unread_state_cost_no_capture():
    model, _ = scaled_twins()
    for index in range(8):
        model.train(index % 2 == 0)
        model.steps_so_far = index
        step(model)
    assert autoremat.report(model).captures == 2


def test_padding_that_comes_and_goes():
    model, plain = twins(models.llama(layers=2)[0], "60%")
    batch = models.tokens(4)
    for padded in (0, 9, 0, 20):
        mask = torch.ones(4, 64, dtype=torch.long)
        mask[1, 64 - padded :] = 0
        inputs = batch | {"attention_mask": mask}
        assert_same(*(outcome(m, lambda m, x=inputs: train_step(m, x)) for m in (model, plain)))
    assert autoremat.report(model).captures == 2


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.net, self.read = models.mlp()[0], read

    def forward(self, x, picks):
        return self.read(self.net(x), picks).square().sum()


@pytest.mark.parametrize(
    "read",
    [
        lambda y, picks: y[: sum(picks.tolist())],
        lambda y, picks: y * float(picks.numpy().sum()),
        lambda y, picks: y[picks.nonzero()[:, 0]],
        lambda y, picks: y[:4][picks.bool()],
        lambda y, picks: y * torch.tensor([picks[0], picks[1]]),
        lambda y, picks: y[:4].repeat_interleave(picks, 0),
        lambda y, picks: y * len(picks.unique()),
        lambda y, picks: y.sin() if picks.clone().sub_(1).any() else y,
    ],
)
def test_values_read_from_inputs(read):
    model, plain = twins(Reader(read), "80%")
    x = torch.randn(256, 32)
    for picks in ([1, 1, 1, 1], [1, 0, 2, 0], [0, 1, 1, 1], [1, 1, 1, 1]):
        inputs = x, torch.tensor(picks)
        assert_same(*(outcome(m, lambda m, x=inputs: train_step(m, x)) for m in (model, plain)))


def test_an_argument_given_twice_is_not_assumed_to_be_again():
    model, plain = twins(models.llama(layers=2)[0], "60%")
    same = models.tokens(4)
    other = same | {"labels": same["labels"].flip(0)}
    for inputs in (same, other):
        assert_same(*(outcome(m, lambda m, x=inputs: train_step(m, x)) for m in (model, plain)))


def test_a_change_of_dtype():
    model, inputs = models.mlp()
    model, plain = twins(model, "70%")
    train_step(model, inputs)
    model.zero_grad()
    doubles = (inputs[0].double(),)
    assert_same(*(outcome(m.double(), lambda m: train_step(m, doubles)) for m in (model, plain)))


def test_planning_changes_nothing():
    model, inputs = models.resnet()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    autoremat.optimize(model, "60%", example_inputs=inputs, time_limit=0.4)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_an_environment_variable(monkeypatch):
    model, plain = twins(models.Wrapped(lambda m, x: x * float(os.getenv("GAIN", "1"))), "90%")
    for gain in (None, "2", "3"):
        monkeypatch.setenv("GAIN", gain) if gain else monkeypatch.delenv("GAIN", raising=False)
        assert_same(outcome(model, step), outcome(plain, step))


def test_a_custom_operator_is_one_node():
    @torch.library.custom_op("autoremat_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_autograd(lambda _, grad: grad * 2)
    model, plain = twins(models.Wrapped(lambda m, x: twice(x)), "90%")
    assert_same(outcome(model, step), outcome(plain, step))
    assert not autoremat.report(model).opaque


def test_a_lazy_module_is_refused_until_it_has_weights():
    model = autoremat.optimize(
        models.Wrapped(lambda m, x: m.part(x), part=nn.LazyLinear(32)), "1MB"
    )
    with pytest.raises(ValueError, match="lazy module 'part'"):
        step(model)
    with torch.no_grad():
        model(*models.rows())
    assert_same(outcome(model, step), outcome(autoremat.restore(copy.deepcopy(model)), step))


def test_the_examples_plan_serves_the_first_step():
    model, _ = twins(models.Wrapped(lambda m, x: x), "90%", example_inputs=models.rows())
    step(model)
    assert (autoremat.report(model).captures, autoremat.report(model).solves) == (1, 1)
