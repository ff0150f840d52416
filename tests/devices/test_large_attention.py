import pytest
import torch
from torch import nn
from torch.nn import functional

import autoremat
from autoremat.devices import attention

from helpers import assert_same, outcome, twins


class Attention(nn.Module):
    def __init__(self, heads, kv_heads, size=8, mask=None, on_tape=False):
        super().__init__()
        self.sizes = [heads * size, kv_heads * size, kv_heads * size]
        self.qkv, self.size = nn.Linear(16, sum(self.sizes)), size
        self.mask, self.on_tape = mask, on_tape

    def forward(self, x):
        if self.on_tape:
            torch.zeros(1).data_ptr()
        parts = self.qkv(x).split(self.sizes, -1)
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, self.mask, is_causal=self.mask is None, enable_gqa=True
        )
        return mixed.transpose(1, 2).flatten(2).square().mean()


def query_sizes(work):
    """The elements of the query of each attention kernel, forward and backward."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        work()
    kernels = (e for e in profile.events() if e.name.startswith("aten::_scaled_dot_product"))
    return [torch.Size(event.input_shapes[0]).numel() for event in kernels]


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
@pytest.mark.parametrize("on_tape", [False, True])
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "mask"),
    [
        (1, 8, 2, None),
        (1, 6, 3, (32, 32)),
        (1, 5, 1, (1, 5, 32, 32)),
        (3, 4, 4, (3, 1, 32, 32)),
    ],
)
def test_parts_give_the_gradients_of_the_whole(batch, heads, kv_heads, mask, on_tape, monkeypatch):
    monkeypatch.setattr(attention, "MOST_ELEMENTS", most := 2 * 32 * 8)
    torch.manual_seed(0)
    x, mask = torch.randn(batch, 32, 16), mask and torch.randn(mask)
    model, plain = twins(Attention(heads, kv_heads, 8, mask, on_tape), "64MiB", exact=False)

    def step(each):
        each(x).backward()

    for _ in range(2):
        assert_same(outcome(model, step), outcome(plain, step), rtol=1e-5, atol=1e-7)
    assert 0 < max(query_sizes(lambda: step(model))) <= most < min(query_sizes(lambda: step(plain)))


def test_a_head_that_is_too_large_alone_is_refused(monkeypatch):
    monkeypatch.setattr(attention, "MOST_ELEMENTS", 100)
    with pytest.raises(ValueError, match="One head of attention over 32 tokens"):
        autoremat.optimize(Attention(2, 2), "64MiB")(torch.randn(1, 32, 16))


@pytest.mark.mock_gpu
def test_no_kernel_gets_the_headline_length_whole():
    model = autoremat.optimize(Attention(32, 8, 128).cuda().bfloat16(), "70GiB", time_limit=1)
    x = torch.zeros(1, 524288, 16, device="cuda", dtype=torch.bfloat16)
    model(x).backward()
    assert set(query_sizes(lambda: model(x).backward())) == {2**30}


def test_an_estimate_has_the_parts_too():
    with torch.device("meta"):
        model, x = Attention(32, 8, 128).bfloat16(), torch.empty(1, 524288, 16).bfloat16()
    report = autoremat.plan(model, "100%", x, hardware="h100", time_limit=1)
    assert sum(op.name.endswith("flash_attention") for op in report._problem.ops) == 2
