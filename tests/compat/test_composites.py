"""Operators that PyTorch runs in another way under a dispatch mode run as they do without one."""

import pytest
import torch
from torch import nn

import autoremat

import models
from helpers import assert_same
from whole_steps import fits, run


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle = nn.Linear(24, 24), middle

    def forward(self, x):
        return self.middle(self.first(x), x).square().sum()


def making(middle, on_tape):
    def make():
        model, x = Around(middle), torch.randn(3, 24, 24)
        if on_tape:
            model.first.register_forward_hook(lambda _, __, h: models.to_the_tape(h))
        return model, lambda _: model(x)

    return make


def filled_through_a_view(h, x):
    h[1].masked_fill_(x[1] > 0, h.mean())
    return h


@pytest.mark.filterwarnings("ignore:.*on the tape")
@pytest.mark.parametrize("on_tape", [False, True])
@pytest.mark.parametrize(
    "middle",
    [
        lambda h, x: h * torch.linalg.svdvals(x)[:, None],
        lambda h, x: h * torch.linalg.svdvals(h)[:, None],
        lambda h, x: h * torch.linalg.eigvalsh(x, "U")[:, None],
        lambda h, x: h * torch.linalg.eigvals(x).real[:, None],
        lambda h, x: h * torch.linalg.matrix_norm(x, "nuc", keepdim=True),
        lambda h, x: h.clone().cumprod_(-1),
        filled_through_a_view,
    ],
)
def test_the_bits_are_those_of_plain_pytorch(middle, on_tape):
    model, ours, _ = run(making(middle, on_tape), 2, "1MB")
    assert_same(ours, run(making(middle, on_tape), 2)[1])
    assert autoremat.report(model).opaque or not on_tape


def test_a_frozen_batch_of_one_is_broadcast_and_not_folded():
    left, right = torch.randn(4, 3, 5, requires_grad=True), torch.randn(1, 5, 7)
    with autoremat.within("1MB"):
        product = left @ right
        assert product.grad_fn.next_functions[0][0].name() == "BmmBackward0"
        product.sum().backward()
    assert (left @ right).grad_fn.next_functions[0][0].name() == "BmmBackward0"


@pytest.mark.filterwarnings("ignore:.*on the tape")
def test_a_derivative_that_runs_unwatched_stays_within_the_budget():
    def make():
        layers = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(24)]
        model = Around(lambda h, x: h.relu().cumprod(-1))
        model.first, x = nn.Sequential(*layers), torch.randn(1024, 16)
        return model, lambda _: model(x)

    fits(make, 0.7)
