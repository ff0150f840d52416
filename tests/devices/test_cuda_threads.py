"""Steps that use autograd's thread, several CUDA streams, or another device than the first."""

import contextlib
import ctypes
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoremat

from mock_gpu import kit

pytestmark = pytest.mark.mock_gpu


class Triple(torch.autograd.Function):
    """Writes through its input's address, so that no version counter moves."""

    @staticmethod
    def forward(ctx, x):
        np.frombuffer((ctypes.c_float * x.numel()).from_address(x.data_ptr()), np.float32)[:] *= 3
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


def test_a_raw_kernel_is_seen_when_a_checkpoint_reruns_it_for_a_cuda_gradient():
    """The values are on the CPU. One CUDA output takes the backward to autograd's thread."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))
    x = torch.randn(512, 32, requires_grad=True)

    def region(h, token):
        for layer in layers:
            h = Triple.apply(layer(h)).sin()
        return h, token.clone()

    def gradients(block):
        layers.zero_grad()
        with block:
            token = torch.zeros(1, device="cuda", requires_grad=True)
            h, token = checkpoint(region, x, token, use_reentrant=True)
            torch.autograd.backward([h.square().mean(), token.sum()])
        return torch.cat([weight.grad.flatten() for weight in layers.parameters()])

    expected = gradients(contextlib.nullcontext())
    assert torch.equal(gradients(autoremat.within("512KiB", exact=True)), expected)


@pytest.mark.mock_gpu(MOCK_GPUS=2)
@pytest.mark.parametrize("offload", [False, "64MiB"])
def test_a_rank_on_the_second_device_makes_no_context_on_the_first(offload, monkeypatch):
    torch.cuda.set_device(1)
    selected, select = set(), torch.cuda.set_stream
    monkeypatch.setattr(
        torch.cuda, "set_stream", lambda s: selected.add(s.device.index) or select(s)
    )
    model = kit.optimize(kit.Net(kit.block() for _ in range(4)).cuda(), "60%", offload=offload)
    for _ in range(2):
        kit.step_of(model, torch.zeros(4096, 256, device="cuda"))()
    assert selected == {1} and not torch.cuda.max_memory_reserved(0)


class Branches(nn.Module):
    """One of the two runs on a side stream."""

    def __init__(self, stream):
        super().__init__()
        self.stream = stream
        self.side, self.main = (
            nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(256, 256), nn.Tanh())))
            for _ in range(2)
        )

    def forward(self, x):
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            aside = self.side(x)
        x.record_stream(self.stream)
        main = self.main(x)
        current.wait_stream(self.stream)
        aside.record_stream(current)
        return main + aside


@pytest.mark.parametrize("offload", [False, "256MiB"])
def test_pytorchs_sanitizer_finds_no_race_in_a_model_with_a_side_stream(offload):
    from torch.cuda import _sanitizer

    races, handler = [], _sanitizer.cuda_sanitizer.dispatch.event_handler
    check = handler._handle_kernel_launch
    handler._handle_kernel_launch = lambda *launch: races.extend(check(*launch))
    _sanitizer.enable_cuda_sanitizer()
    stream = torch.cuda.Stream()
    model = kit.Net(Branches(stream) for _ in range(4)).cuda()
    step = kit.step_of(model, torch.zeros(2048, 256, device="cuda"))
    step()
    kit.optimize(model, 32, exact=True, offload=offload)
    step(), step()
    assert not races
    with torch.cuda.stream(stream):
        written = torch.zeros(8, device="cuda")
    written.sin()
    assert races


def test_a_new_length_builds_no_more_cudnn_plans_than_checkpointing():
    def plans(forward, length):
        x = torch.zeros(8, 64, length, device="cuda")
        return kit.count("plans", lambda: forward(x).backward())

    layers = (nn.Sequential(nn.Conv1d(64, 64, 3, padding=1), nn.GELU()) for _ in range(6))
    model = kit.Net(layers).cuda()
    checkpointed = plans(functools.partial(checkpoint, model, use_reentrant=False), 4000)
    kit.optimize(model, "60%")
    counts = [plans(model, length) for length in (4096, 3072, 3584, 3328, 3840)]
    assert max(counts[3:]) <= checkpointed
