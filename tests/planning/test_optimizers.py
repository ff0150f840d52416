"""An optimizer's state is counted before it exists, and the optimizer itself is only read."""

import pytest
import torch
from torch import nn

import autoremat
from autoremat import devices
from autoremat.planning import optimizers

from helpers import QUICK

CPU = devices.of(devices.HOST)


def state_bytes(optimizer):
    return sum(t.nbytes for entry in optimizer.state.values() for t in entry.values())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("ASGD", "Adadelta", "Adafactor", "Muon", "NAdam", "Rprop")),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {"fused": True}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
        ("SGD", {"momentum": 0.5}),
    ],
)
def test_the_state_of_torch_s_optimizers_is_known_to_the_byte(name, settings):
    shapes = [(70, 9), (1, 3)] + [(), (5,), (3, 2, 100)] * (name != "Muon")
    weights = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    optimizer = getattr(torch.optim, name)(weights, **settings)
    expected = optimizers.future_state(optimizer, CPU)
    sum(weight.sum() for weight in weights).backward()
    optimizer.step()
    assert expected == state_bytes(optimizer)
    assert optimizers.future_state(optimizer, CPU) == 0


class Counting(torch.optim.SGD):
    """As one that keeps its count in a native library. It has three copies of each weight."""

    events = []  # noqa: RUF012

    def __init__(self, weights):
        super().__init__(weights, lr=0.1, momentum=0.9)
        self.events.append("made")

    def step(self):
        self.events.append("stepped")
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {n: torch.zeros_like(weight) for n in range(3)}


class Wrapper(torch.optim.Optimizer):
    """As accelerate's, it passes writes on."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    param_groups = property(
        lambda self: self.optimizer.param_groups,
        lambda self, groups: setattr(self.optimizer, "param_groups", groups),
    )


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper], ids=["alone", "wrapped"])
def test_another_class_is_never_stepped_and_its_real_state_replaces_the_guess(wrap, monkeypatch):
    monkeypatch.setattr(Counting, "events", [])
    model, total = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)), 1 << 20
    optimizer, weights = Counting(model.parameters()), sum(p.nbytes for p in model.parameters())
    budget = autoremat.Budget(total=total)
    autoremat.optimize(model, budget, optimizer=wrap(optimizer), time_limit=QUICK)
    for copies in (1, 3):
        model(torch.randn(512, 64)).sum().backward()
        assert autoremat.report(model).budget == total - (1 + copies) * weights
        optimizer.step()
        optimizer.zero_grad()
    assert Counting.events == ["made", "stepped", "stepped"]


def test_a_rank_s_share_leaves_a_wrapped_optimizer_as_it_is():
    first, second = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))
    optimizer = Wrapper(torch.optim.SGD([first, second], momentum=0.9))
    part = optimizers.on_rank(optimizer, {second: nn.Parameter(torch.ones(2))})
    assert optimizers.future_state(part, CPU) == 2 * 4
    assert optimizers.future_state(optimizer, CPU) == 16 * 4


def test_an_optimizer_that_cannot_be_sized_says_what_to_do():
    with pytest.raises(ValueError, match="leave out optimizer="):
        optimizers.future_state(torch.optim.LBFGS(nn.Linear(2, 2).parameters()), CPU)


@pytest.mark.cuda
def test_state_is_counted_on_the_device_of_its_weight():
    card = devices.of(torch.device("cuda", 0))
    weights = [nn.Parameter(torch.ones(1024, device=place)) for place in ("cpu", card.place)]
    assert optimizers.future_state(torch.optim.Adam(weights), card) == 2 * 4096
