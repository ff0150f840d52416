import pytest
import torch
from torch import nn

import autoremat
from autoremat.planning import choices

from helpers import assert_trains_alike, train_step, twins


class Masked(nn.Module):
    """Layers whose backward needs little but a mask."""

    def __init__(self, act):
        super().__init__()
        self.scale, self.act = nn.Parameter(torch.rand(257) + 0.5), act

    def forward(self, x):
        x = x * self.scale
        for _ in range(12):
            x = self.act(x) + 0.25
        return x.sum()


ACTIVATIONS = {
    "dropout": nn.Dropout(0.3),
    "transposed dropout": lambda x: nn.functional.dropout(x.t(), 0.1).t(),
    "native dropout": lambda x: torch.native_dropout(x, 0.2, True)[0],
    "relu": lambda x: (x - 0.3).relu(),
    "relu in place": lambda x: (x - 0.3).relu_(),
    "where": lambda x: torch.where(x > 0.3, x, -x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_packing_changes_no_bit(monkeypatch, name, dtype):
    monkeypatch.setattr(choices, "pick", lambda menu, budget: tuple(menu.stashes()))
    model, plain = twins(Masked(ACTIVATIONS[name]).to(dtype), "90%")
    inputs = (torch.randn(33, 257, dtype=dtype),)
    assert_trains_alike(model, plain, lambda m: train_step(m, inputs))
    assert sum(op.name == "unpack_mask" for op in autoremat.report(model)._problem.ops) == 12


def test_the_solver_packs_dropout_masks_and_does_not_draw_again():
    model, plain = twins(Masked(nn.Dropout(0.3)), "40%")
    inputs = (torch.randn(512, 257),)
    assert_trains_alike(model, plain, lambda m: train_step(m, inputs))
    report = autoremat.report(model)
    assert "dropout mask" in str(report)
    assert sum(report._problem.ops[op].name == "bernoulli_" for op in report._schedule) == 12
