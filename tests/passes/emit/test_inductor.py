import re

import pytest
import torch
import transformers as hf
from torch import nn

import autoremat
from autoremat.passes.emit import inductor

from helpers import assert_same, outcome, peak, train_step, twins


def llama():
    config = hf.LlamaConfig(
        vocab_size=128, hidden_size=32, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=2, use_cache=False,
    )  # fmt: skip
    ids = torch.randint(128, (4, 128))
    return hf.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def convolutions():
    blocks = [
        (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.Dropout(0.2))
        for _ in "1234"
    ]
    return nn.Sequential(*(part for block in blocks for part in block)), (
        torch.randn(8, 8, 32, 32),
    )


@pytest.mark.parametrize("build", [llama, convolutions])
def test_compiled_steps_are_close_draw_alike_and_fit(monkeypatch, build):
    # Every segment that fits is used, whatever this machine's timings say.
    monkeypatch.setattr(inductor, "_is_faster", lambda kernel, segment: True)
    monkeypatch.setattr(inductor, "_WORTH_COMPILING", 0.02)
    torch.manual_seed(0)
    model, inputs = build()
    model, plain = twins(model, "70%", compile=True)

    def step(model):
        return train_step(model, inputs)

    for seed in range(2):
        assert_same(outcome(model, step, seed), outcome(plain, step, seed), rtol=1e-4, atol=1e-5)
    report = autoremat.report(model)
    assert peak(model, step) <= report.predicted_peak <= report.budget
    assert "run_fused" in report.fx_code()


class Waves(nn.Module):
    """All of its time is in light operators, so some are worth compiling on any machine."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(256))

    def forward(self, x):
        return (x * self.scale).sin().exp().tanh()


def test_a_compiled_step_is_close_and_fits_whichever_segments_prove_faster():
    torch.manual_seed(0)
    inputs = (torch.randn(512, 256),)
    model, plain = twins(nn.Sequential(Waves(), Waves(), Waves()), "90%", compile=True)

    def step(model):
        return train_step(model, inputs)

    assert_same(outcome(model, step, 0), outcome(plain, step, 0), rtol=1e-4, atol=1e-5)
    report = autoremat.report(model)
    assert peak(model, step) <= report.predicted_peak <= report.budget < report.unplanned_peak
    used, compiled = map(int, re.search(r"runs (\d+) of the (\d+)", str(report.notes)).groups())
    assert compiled > 0 and ("run_fused" in report.fx_code()) == (used > 0)


def test_exact_and_compile_exclude_each_other():
    with pytest.raises(ValueError, match="exclude each other"):
        autoremat.optimize(nn.Linear(2, 2), "50%", exact=True, compile=True)
