"""A loss is tiled alike inside the model and on its recipe, however it picks its rows."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import autoremat

from helpers import QUICK, assert_same, outcome, peak

WIDTH = 2048
IDS = torch.randint(WIDTH, (4, 192), generator=torch.Generator().manual_seed(0))
TARGET = torch.zeros(*IDS.shape, WIDTH)


def with_a_metric_first(z, ids):
    some = z[ids % 3 > 0]
    with torch.no_grad():
        right = (some.argmax(-1) == ids[ids % 3 > 0]).sum()
    return some.logsumexp(-1).mean() * (1 + right)


def pairs(z, ids):
    chosen, rejected = z.log_softmax(2).chunk(2)
    return (chosen - rejected).gather(-1, ids[:2, :, None]).mean()


LOSSES = {
    "masked": lambda z, ids: functional.cross_entropy(z[ids % 3 > 0], ids[ids % 3 > 0]),
    "classes second": lambda z, ids: functional.cross_entropy(
        z[:, :-1].transpose(1, 2), ids[:, 1:]
    ),
    "by sample": lambda z, ids: torch.stack([row.logsumexp(-1) for row in z / 2]).mean(),
    "gather": lambda z, ids: z.gather(-1, ids[..., None]).mean(),
    "mse": lambda z, ids: functional.mse_loss(z, TARGET[:, : ids.shape[1]]),
    "metric": with_a_metric_first,
    "pairs": pairs,
}


class Model(nn.Sequential):
    def __init__(self, loss):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH))
        self.loss = loss

    def forward(self, ids):
        logits = super().forward(ids)
        return self.loss(logits, ids) if self.loss else logits


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_are_never_whole(name, is_inside):
    def step(model, ids=IDS):
        loss = model(ids) if is_inside else LOSSES[name](model(ids), ids)
        loss.backward()
        return loss.detach()

    budget, loss = TARGET.nbytes // 2, LOSSES[name] if is_inside else None
    model, plain = autoremat.optimize(Model(loss), budget, time_limit=QUICK), Model(loss)
    assert peak(model, step) <= budget
    for ids in (IDS, IDS // 2, IDS[:, :150].contiguous()):
        other = functools.partial(step, ids=ids)
        assert peak(model, other) <= budget
        assert_same(outcome(model, other), outcome(plain, other), rtol=1e-4, atol=1e-6)
    assert not autoremat.report(model).opaque


def test_a_write_through_a_selection_reaches_the_logits():
    def loss(z, _):
        z[:2].mul_(3)
        return z.logsumexp(-1).mean()

    def step(model):
        model(IDS).backward()

    model = autoremat.optimize(Model(loss), "min", time_limit=QUICK)
    assert_same(outcome(model, step), outcome(Model(loss), step), rtol=1e-4, atol=1e-6)
