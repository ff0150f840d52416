"""Python state that is read in the backward pass, and so can change after the forward."""

import pytest
import torch
from torch import nn

import autoremat

from helpers import assert_same, outcome, twins

SETTINGS = {"factor": 1.0}


class ScaledBy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, read):
        ctx.read = read
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.read(), None


def function_reads_the_module(model, x):
    return ScaledBy.apply(x, lambda: model.factor)


def function_reads_a_global(model, x):
    return ScaledBy.apply(x, lambda: SETTINGS["factor"])


def hook_reads_the_module(model, x):
    x.register_hook(lambda gradient: gradient * model.factor)
    return x


def function_is_given_the_value(model, x):
    factor = model.factor
    return ScaledBy.apply(x, lambda: factor)


class Model(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(8, 8), nn.Linear(8, 1), middle
        self.factor, self.steps = 1.0, 0

    def forward(self, x):
        return self.last(self.middle(self, self.first(x).tanh())).mean()


def step_with(before, after, rows=4):
    def step(model):
        model.factor = SETTINGS["factor"] = before
        loss = model(torch.randn(rows, 8))
        model.factor = SETTINGS["factor"] = after
        model.steps += 1
        loss.backward()
        return loss.detach()

    return step


@pytest.mark.parametrize(
    "middle", [function_reads_the_module, function_reads_a_global, hook_reads_the_module]
)
def test_a_change_before_or_between_the_passes_is_followed(middle):
    model, plain = twins(Model(middle), "1GiB")
    for factor, rows in [(1.0, 4), (2.0, 4), (2.0, 6), (2.0, 9)]:
        step = step_with(factor, factor, rows)
        assert_same(outcome(model, step), outcome(plain, step))
        step = step_with(factor, -1.0, rows)
        assert_same(outcome(model, step), outcome(plain, step))
    assert not autoremat.report(model).opaque


def test_a_value_that_the_forward_has_copied_may_change():
    model, plain = twins(Model(function_is_given_the_value), "1GiB")
    step = step_with(2.0, -1.0)
    assert_same(outcome(model, step), outcome(plain, step))
