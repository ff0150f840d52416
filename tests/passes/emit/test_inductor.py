import pytest
import torch
import transformers as hf
from torch import nn

import autoremat
from autoremat.devices import measure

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
    from autoremat.passes.emit import inductor

    # Every stretch that fits is used, whatever this machine's timings say.
    def never_slower(run, device):
        return 0.0, measure.time_and_peak(run, device)[1]

    monkeypatch.setattr(inductor, "time_and_peak", never_slower)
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


def test_exact_and_compile_exclude_each_other():
    with pytest.raises(ValueError, match="exclude each other"):
        autoremat.optimize(nn.Linear(2, 2), "50%", exact=True, compile=True)
