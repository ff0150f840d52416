"""A step on the tape is lowered, constrained and priced as other graphs are."""

import pytest
import torch
from torch import nn

import autoremat
from autoremat.devices.cpu import Cpu

import meter
import models
from helpers import train_step

pytestmark = pytest.mark.filterwarnings("ignore:autoremat cannot trace")


class Taped(nn.Sequential):
    def __init__(self, width):
        super().__init__(*(m for _ in range(4) for m in (nn.Linear(width, width), nn.GELU())))

    def forward(self, x):
        return super().forward(models.to_the_tape(x)).square().mean()


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_the_plan_has_room_for_the_update(accumulation_steps):
    model, x = Taped(256), torch.randn(8, 256)
    optimizer = torch.optim.Adam(model.parameters())
    step = autoremat.compile_step(
        model, "64MiB", optimizer=optimizer, accumulation_steps=accumulation_steps, time_limit=0.2
    )
    for _ in range(2):
        step(x)
    report = autoremat.report(step)
    assert report.opaque
    assert meter.peak(lambda: [step(x) for _ in range(2)]) <= report.predicted_peak
    assert report.unplanned_peak < report.predicted_peak


def test_nothing_is_timed_and_nearby_sizes_are_not_measured_again(monkeypatch):
    model = autoremat.optimize(Taped(24), "60%", time_limit=0.2)
    for _ in range(2):
        train_step(model, (torch.randn(500, 24),))
    monkeypatch.setattr(Cpu, "seconds", lambda *_: pytest.fail("an operator was timed"))
    train_step(model, (torch.randn(2000, 24),))
    monkeypatch.setattr(Cpu, "scratch", lambda *_: pytest.fail("an operator was measured"))
    for rows in (1900, 1800):
        train_step(model, (torch.randn(rows, 24),))
    assert autoremat.report(model).opaque
