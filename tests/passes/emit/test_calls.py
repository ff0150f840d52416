import functools

import pytest
import torch
from torch import nn

import autoremat

from helpers import assert_same, outcome, peak, train_step, twins


class Viewing(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.weight, self.view = nn.Parameter(torch.randn(4, 4, 4)), view

    def forward(self, x):
        y = self.view(x * self.weight)
        return (y.sin() * torch.arange(y.numel()).view(y.shape)).cos()


@pytest.mark.parametrize(
    ("view", "left"),
    [
        (lambda y: y.view(16, 4).view(4, 4, 4).transpose(0, -1).transpose(2, 0), 0),
        (lambda y: y.permute(1, 2, 0).transpose(0, 1).permute(0, -1, 1), 1),
        (lambda y: y.view(8, 8).view(2, 32).t().t().view(-1, 16).t(), 2),
        (lambda y: y.transpose(0, 1).view(4, 4, 2, 2).view(4, 4, 1, 4)[1:].transpose(1, 3), 5),
    ],
)
def test_merged_views_read_the_same_elements(view, left):
    torch.manual_seed(0)
    inputs = (torch.randn(4, 4, 4),)
    model, plain = twins(Viewing(view), "100%")

    def step(model):
        return train_step(model, inputs)

    assert_same(outcome(model, step, 0), outcome(plain, step, 0))
    forward = autoremat.report(model).fx_code().split("backward")[0]
    between = forward.partition(".mul(")[2].partition("aten.sin")[0]
    assert between.count("(") - between.count("((") == left


def test_zeros_are_written_over_the_tensor_that_they_are_like():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return (torch.zeros_like(x.sin()).add_(x) * super().forward(x)).mean()

    model, plain = twins(Model(64, 64), "1MB", exact=True)
    step = functools.partial(train_step, inputs=(torch.randn(32, 64),))
    assert_same(outcome(model, step), outcome(plain, step))
    assert "aten.zero_" in autoremat.report(model).fx_code()


def test_a_weight_is_not_copied_to_try_that(empty_cache):
    class Model(nn.Linear):
        def forward(self, x):
            return (super().forward(x) + torch.zeros_like(self.table).mean()).mean()

    model = Model(8, 8)
    model.table = nn.Parameter(torch.ones(1 << 20), requires_grad=False)
    autoremat.optimize(model, 5_000_000)
    assert peak(model, functools.partial(train_step, inputs=(torch.randn(4, 8),))) <= 5_000_000
