"""A step whose forward runs in another order is still the same step."""

import copy

import torch
from torch import nn

import autoremat


class Towers(nn.Module):
    """Widens every branch before it narrows any, with draws, statistics and writes in place."""

    def __init__(self):
        super().__init__()
        self.wide = nn.ModuleList(nn.Linear(8, 256) for _ in range(6))
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        wide = [layer(x) for layer in self.wide]
        early = [each.sin().sum(1) for each in wide]
        scaled = [(each * 2).mul_(3).tanh_() for each in wide]
        narrow = [each.view(len(x), 8, -1).mean(2) for each in scaled]
        mixed = sum(self.norm(nn.functional.dropout(each, 0.3)).square() for each in narrow)
        return mixed.mean() + sum(early).mean()


def step(model, x):
    torch.manual_seed(1)
    loss = model(x)
    loss.backward()
    return [loss, *(p.grad for p in model.parameters()), *model.buffers(), torch.get_rng_state()]


def test_a_reordered_forward_keeps_every_bit():
    eager, x = Towers(), torch.randn(512, 8)
    model = autoremat.optimize(copy.deepcopy(eager), "40%", exact=True, time_limit=2)
    assert all(map(torch.equal, step(model, x), step(eager, x)))
    report = autoremat.report(model)
    forward = list(dict.fromkeys(report._schedule))[: report._problem.boundary]
    assert forward != sorted(forward)
