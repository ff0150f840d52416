"""Hundreds of steps without the garbage collector, not all of which finish."""

import contextlib
import gc

import pytest
import torch
from torch import nn

import meter
import models
from helpers import assert_same, outcome, twins

pytestmark = pytest.mark.filterwarnings("ignore:autoremat cannot trace")

IDS = torch.arange(128) % 8


class Lookup(models.Wrapped):
    """An id that is out of range raises halfway through the forward."""

    def __init__(self, body):
        super().__init__(body, table=nn.Embedding(8, 32), drop=nn.Dropout(0.1))

    def forward(self, x, ids):
        hidden = self.body(self, self.drop(self.before(x)))
        return self.after(hidden * self.table(ids)).square().mean()


def _interrupt(grad):
    raise KeyboardInterrupt


def _whole(model, ids):
    return model(*models.rows(), ids)


def _by_children(model, ids):
    return model.after(model.before(*models.rows()) * model.table(ids)).square().mean()


@pytest.mark.parametrize(
    ("body", "forward"),
    [
        (lambda m, x: x, _whole),
        (lambda m, x: x * x.abs().max().item(), _whole),
        (None, _by_children),
    ],
    ids=["whole graph", "tape", "children only"],
)
def test_many_steps_leak_nothing(body, forward):
    model, plain = twins(Lookup(body), "min")

    def steps(count):
        for index in range(count):
            hook = model.after[0].weight.register_hook(
                _interrupt if index % 5 == 3 else lambda g: g
            )
            with contextlib.suppress(IndexError, KeyboardInterrupt):
                loss = forward(model, IDS + 8 * (index % 5 == 2))
                if index % 5 != 1:
                    loss.backward()
            hook.remove()
            loss = None
            model.zero_grad()

    def live_objects():
        return len(gc.get_objects())

    steps(60)
    gc.disable()
    try:
        start = live_objects()
        steps(150)
        assert live_objects() - start < 100
        assert meter.peak(lambda: steps(40)) == meter.peak(lambda: steps(10))
    finally:
        gc.enable()
    assert_same(*(outcome(m, lambda m: forward(m, IDS).backward()) for m in (model, plain)))
