"""A model that is spread over two GPUs, as `device_map` does it."""

import pytest
import torch
from torch import nn

import autoremat

from mock_gpu import kit

pytestmark = pytest.mark.cuda(MOCK_GPUS=2)


class Move(nn.Module):
    def forward(self, x):
        return x.to("cuda:1")


def spread():
    first, second = ([kit.block().to(place) for _ in range(6)] for place in ("cuda:0", "cuda:1"))
    model = kit.Net([*first, Move(), *second])
    steps = [kit.step_of(model, torch.zeros(n, 256, device="cuda:0")) for n in (8192, 6000, 7000)]
    steps[0]()
    return model, steps


def test_the_budget_holds_on_each_device():
    model, steps = spread()
    limit = 0.6 * min(kit.peak(steps[0], device) for device in (0, 1))
    kit.optimize(model, limit)
    for device in (0, 1):
        assert max(kit.peak(step, device) for step in steps) <= limit
    assert "each of cuda:0, cuda:1" in str(autoremat.report(model))


def test_a_total_leaves_each_device_what_its_own_weights_do_not_take():
    model, steps = spread()
    model.layers[-1].register_buffer("table", torch.zeros(200 * kit.MIB // 4, device="cuda:1"))
    plain = kit.peak(steps[0], 0)
    autoremat.optimize(model, autoremat.Budget(total=int((plain + 60) * kit.MIB)), time_limit=1)
    steps[0]()
    assert kit.peak(steps[0], 1) <= plain + 60 - 200
    again = {layer.name for layer in autoremat.report(model).layers if layer.reruns}
    assert again and all(int(name.split(".")[1]) > 6 for name in again)


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_the_budget_holds_on_each_device_on_the_tape():
    model, steps = spread()
    limit = 0.6 * min(kit.peak(steps[0], device) for device in (0, 1))
    model.layers[0].register_forward_pre_hook(lambda *_: torch.zeros(1).data_ptr() and None)
    kit.optimize(model, limit)
    for device in (0, 1):
        assert max(kit.peak(step, device) for step in steps) <= limit
    report = autoremat.report(model)
    assert report.opaque and report.overhead > 0
