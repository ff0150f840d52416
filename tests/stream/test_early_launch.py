"""The forward starts while Python is still in it, on a bet that the step repeats the last one."""

import pytest
import torch
from torch import nn

import autoremat
from autoremat.devices import Device
from autoremat.engine.early import EarlyStart

import models
from helpers import assert_same, outcome, peak, train_step, twins
from mock_gpu import kit


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        layers = ((nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.2)) for _ in range(12))
        self.blocks = nn.ModuleList(nn.Sequential(*layer) for layer in layers)
        self.norm, self.late = nn.BatchNorm1d(16), lambda x: x

    def forward(self, x):
        for number, block in enumerate(self.blocks):
            x = x + block(self.late(x) if number == 9 else x)
        return self.norm(x).square().mean()


@pytest.fixture
def launches(monkeypatch):
    """With the CPU taken for an accelerator, so that there are values to compare."""
    monkeypatch.setattr(Device, "runs_apart", True)
    counts, launch = [], EarlyStart.launch
    monkeypatch.setattr(EarlyStart, "launch", lambda *args: counts.append(1) or launch(*args))
    return counts


def step(model):
    return train_step(model, models.rows(512))


def reseeds(x):
    torch.manual_seed(7)
    return x


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
@pytest.mark.parametrize(
    "turn",
    [
        lambda x: x.sin(),
        lambda x: x * 0.5,
        lambda x: x * x.max().item(),
        lambda x: nn.functional.dropout(x, 0.5),
        models.to_the_tape,
        reseeds,
    ],
)
def test_a_step_that_turns_elsewhere_after_the_launch_trains_the_same(turn, launches):
    model, plain = twins(Deep(), "60%")
    for number in range(6):
        model.late = plain.late = turn if number in (2, 5) else lambda x: x * 1.0
        assert_same(outcome(model, step, number), outcome(plain, step, number))
        assert bool(launches) == (number > 0)


def test_an_error_after_the_launch_leaves_the_generator_as_plain_pytorch_does(launches):
    def fails(model):
        with pytest.raises(ZeroDivisionError):
            step(model)

    model, plain = twins(Deep(), "60%")
    for _ in range(2):
        outcome(model, step), outcome(plain, step)
    model.late = plain.late = lambda x: 1 / 0
    assert_same(outcome(model, fails), outcome(plain, fails))
    assert launches


def test_a_step_that_starts_early_keeps_its_budget(launches):
    model, _ = twins(Deep(), "50%")
    step(model)
    assert max(peak(model, step) for _ in range(2)) <= autoremat.report(model).budget
    assert len(launches) > 8


@pytest.mark.mock_gpu
def test_kernels_are_launched_by_the_third_of_sixteen_layers():
    model, counts = kit.optimize(kit.llama(layers=16), "50%", exact=True), []
    note = lambda *_: counts.append(kit.counter("launches").value)  # noqa: E731
    for layer in model.model.layers[0], model.model.layers[2]:
        layer.register_forward_pre_hook(note)
    for _ in range(2):
        kit.text_step(model, 512)()
    assert counts[-1] > counts[-2]
