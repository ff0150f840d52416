"""What a rerun must not change: a choice, and the draws of a generator that threads share."""

import threading
import time

import pytest
import torch
from torch import nn

import autoremat

import models
from helpers import QUICK

pytestmark = pytest.mark.filterwarnings("ignore:autoremat cannot trace")


class OnTheTape(nn.Module):
    def forward(self, x):
        return models.to_the_tape(x)


ON = {"graph": nn.Identity, "tape": OnTheTape}


class Routed(nn.Linear):
    def __init__(self, choose):
        super().__init__(16, 16)
        self.choose = choose

    def forward(self, x):
        x = super().forward(x)
        return (x * x.gather(1, self.choose(x)).sum(1, keepdim=True)).tanh()


@pytest.mark.parametrize("on", ON)
@pytest.mark.parametrize("name", ["topk", "argmax"])
def test_a_choice_is_made_once_a_step(name, on):
    choose = {"topk": lambda x: x.topk(2).indices, "argmax": lambda x: x.argmax(1, True)}[name]
    model = nn.Sequential(ON[on](), *(Routed(choose) for _ in range(8)))
    autoremat.optimize(model, "min", exact=True, time_limit=QUICK)
    for _ in range(3):
        with torch.profiler.profile() as profile:
            model(torch.randn(512, 16)).square().mean().backward()
    events = (event for event in profile.events() if event.name == f"aten::{name}")
    outer = ("PythonDispatchMode", f"aten::{name}")  # Under a mode it is logged again.
    assert sum(not any(child.name in outer for child in e.cpu_children) for e in events) == 8
    assert autoremat.report(model).overhead > 0


@pytest.mark.parametrize("on", ON)
def test_a_thread_that_draws_meanwhile_changes_no_gradient(on):
    """Without biases the net is linear in each weight, so sum(grad * weight) is twice the loss."""
    layers = [m for _ in range(8) for m in (nn.Linear(16, 16, bias=False), nn.Dropout(0.5))]
    model = autoremat.optimize(nn.Sequential(ON[on](), *layers), "min", time_limit=QUICK)
    x, stop, draws = torch.randn(4096, 16), threading.Event(), []
    for _ in range(2):
        model(x).square().sum().backward()

    def augment():
        while not stop.is_set():
            draws.append(int(torch.randint(2**62, (1,))))
            time.sleep(2e-4)

    (thread := threading.Thread(target=augment)).start()
    try:
        for _ in range(10):
            model.zero_grad()
            (loss := model(x).square().sum()).backward()
            for layer in layers[::2]:
                total = (layer.weight.grad * layer.weight.detach()).sum()
                torch.testing.assert_close(total, 2 * loss.detach(), rtol=1e-3, atol=0)
    finally:
        stop.set()
        thread.join()
    assert len(set(draws)) == len(draws) > 0
