"""Forwards that change a weight or a buffer by ways that autograd does not see."""

import pytest
import torch
from torch import nn
from torch.ao import quantization

import autoremat

from helpers import QUICK, assert_same, outcome, train_step

pytestmark = pytest.mark.filterwarnings("ignore:autoremat cannot trace")


def stack():
    return nn.Sequential(*(m for _ in range(5) for m in (nn.Linear(32, 32), nn.GELU(), nn.Tanh())))


class Model(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.middle = stack(), stack(), middle
        self.scale, self.conv = nn.Parameter(torch.ones(32)), nn.Conv1d(32, 32, 1)
        self.observer = quantization.default_fused_per_channel_wt_fake_quant()

    def forward(self, x):
        return self.last(self.middle(self, self.first(x))).square().mean()


def assigns_data(model, x):
    model.scale.data = model.scale.data * 0.9
    return x * model.scale


def swaps_data_around_a_child(model, x):
    weight = model.conv.weight
    full, weight.data = weight.data, weight.data.sign() / 32
    x = model.conv(x.T).T
    weight.data = full
    return x


def overwrites_an_earlier_weight(model, x):
    model.first[0].weight.data.mul_(0.9 + 0 * x.sum().item())
    return x


def overwrites_an_earlier_bias(model, x):
    with torch.no_grad():
        model.first[0].bias.add_(0.1 + 0 * x.sum().item())
    return x


def adds_a_hook(model, x):
    model.scale.register_hook(lambda gradient: gradient * 2)
    return x * model.scale


def switches_requires_grad(model, x):
    return x * model.scale.requires_grad_(not model.scale.requires_grad)


def resizes_buffers_in_a_kernel(model, x):
    return x + model.conv._conv_forward(x.T, model.observer(model.conv.weight), None).T


@pytest.mark.parametrize(
    "middle",
    [
        assigns_data,
        swaps_data_around_a_child,
        overwrites_an_earlier_weight,
        overwrites_an_earlier_bias,
        adds_a_hook,
        switches_requires_grad,
        resizes_buffers_in_a_kernel,
    ],
)
def test_each_happens_once_a_step_and_no_rerun_sees_it(middle):
    model, plain = Model(middle), Model(middle)
    autoremat.optimize(model, "85%", exact=True, time_limit=QUICK)
    step = lambda m: train_step(m, (torch.randn(256, 32),))  # noqa: E731
    for seed in range(3):
        assert_same(outcome(model, step, seed), outcome(plain, step, seed))
        assert_same(model.state_dict(), plain.state_dict())
    assert autoremat.report(model).overhead > 0
