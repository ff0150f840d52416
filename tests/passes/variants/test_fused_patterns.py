"""The patterns that CUDA's kernels serve. Here their references stand behind the operators."""

import collections
import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import autoremat
from autoremat.passes.variants import changes
from autoremat.planning import choices

from helpers import QUICK, assert_same, outcome, peak, train_step

ALL = ("gated", "rotary", "rms_norm", "layer_norm")
WITH_RESIDUAL = ("gated", "rotary", "rms_norm:residual", "layer_norm:residual")
SMALL = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False,
}  # fmt: skip
IDS = torch.randint(64, (2, 24), generator=torch.Generator().manual_seed(0))
TOKENS = {"input_ids": IDS, "labels": IDS}


def forced(monkeypatch, variant, model, inputs, budget="70%", **tolerance):
    """Holds the variant to plain PyTorch, and counts its fused operators."""
    monkeypatch.setattr(choices, "pick", lambda menu, budget: changes.parse(variant))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    plain = copy.deepcopy(model)
    autoremat.optimize(model, budget, time_limit=QUICK)
    ours, theirs = (outcome(m, lambda m: train_step(m, inputs)) for m in (model, plain))
    assert_same(ours, theirs, **tolerance or {"rtol": 1e-4, "atol": 1e-5})
    report = autoremat.report(model)
    assert peak(model, lambda m: train_step(m, inputs)) <= report.predicted_peak <= report.budget
    names = collections.Counter(op.name for op in report._problem.ops)
    return {
        name: count for name, count in names.items() if hasattr(torch.ops.autoremat, name)
    }, names


@pytest.mark.parametrize("variant", [ALL, WITH_RESIDUAL])
@pytest.mark.parametrize(("family", "norms"), [("Llama", 5), ("Gemma", 5), ("Qwen3", 9)])
def test_decoders(monkeypatch, variant, family, norms):
    torch.manual_seed(0)
    model = getattr(hf, f"{family}ForCausalLM")(getattr(hf, f"{family}Config")(**SMALL))
    fused, names = forced(monkeypatch, variant, model, TOKENS)
    expected = {"rms_norm": norms, "gated": 2}
    assert fused == {"rotary": 8, **expected, **{f"{k}_backward": n for k, n in expected.items()}}
    assert not {"rsqrt", "silu_backward", "gelu_backward", "neg", "slice_backward"} & {*names}


@pytest.mark.parametrize("variant", [ALL, WITH_RESIDUAL])
def test_layer_norm_with_dropout(monkeypatch, variant):
    torch.manual_seed(0)
    config = hf.GPT2Config(
        vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    fused, names = forced(monkeypatch, variant, hf.GPT2LMHeadModel(config), TOKENS)
    assert fused == {"layer_norm": 5, "layer_norm_backward": 5}
    assert "native_layer_norm" not in names


def test_bf16_with_frozen_norms(monkeypatch):
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)).bfloat16()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" not in name and "embed" not in name)
    fused, _ = forced(monkeypatch, WITH_RESIDUAL, model, TOKENS, rtol=0.05, atol=0.01)
    assert (fused["rms_norm"], fused["rms_norm_backward"]) == (5, 4)


class Lookalike(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.left, self.right, self.body = nn.Linear(8, 8), nn.Linear(8, 8), body

    def forward(self, x):
        return self.body(self.left(x), self.right(x))


def rstd(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def with_hook(x):
    x.register_hook(lambda gradient: gradient * 2)
    return x


@pytest.mark.parametrize(
    "body",
    [
        lambda a, b: a * rstd(a).detach() + b,
        lambda a, b: a.detach() * rstd(a) + b,
        lambda a, b: a * with_hook(rstd(a)) + b,
        lambda a, b: a * rstd(b),
        lambda a, b: a * torch.rsqrt(a.pow(2).mean(0, keepdim=True) + 1e-6) + b,
        lambda a, b: with_hook(functional.silu(a)) * b,
        lambda a, b: functional.silu(a) * a.detach() + b,
        lambda a, b: functional.silu(a).mul_(2) * b,
        lambda a, b: (lambda active: active * b + active)(functional.gelu(a)),
    ],
)
def test_lookalikes_are_left_alone(monkeypatch, body):
    fused, _ = forced(monkeypatch, ALL, Lookalike(body), (torch.randn(8, 8),), "1MiB")
    assert not fused


def test_an_estimate_for_a_gpu_picks_kernels_unless_exact():
    config = hf.LlamaConfig(vocab_size=32000, hidden_size=512, num_hidden_layers=2, use_cache=False)
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config).bfloat16()
        ids = torch.zeros(8, 1024, dtype=torch.long)
    inputs = {"input_ids": ids, "labels": ids}
    options = {"hardware": "h100", "outputs": ["loss"], "time_limit": 2}
    fused = autoremat.plan(model, "30%", inputs, **options)
    exact = autoremat.plan(model, "min", inputs, exact=True, **options)
    assert fused.predicted_peak < exact.predicted_peak
    assert "SwiGLU" in str(fused)
    assert not exact._variant
