"""The planner picks tiles, and the budget holds from the first step on."""

import copy
import functools
from collections import Counter

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import autoremat

import meter
from helpers import QUICK, assert_same, outcome, peak, train_step

VOCABULARY = 2048
CLOSE = {"rtol": 1e-4, "atol": 1e-6}


def causal_lm(config=hf.LlamaConfig, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    settings = sizes | heads | {"num_hidden_layers": 1, "use_cache": False} | settings
    return hf.AutoModelForCausalLM.from_config(config(**settings)).train()


@functools.cache
def tokens(length=128, vocabulary=VOCABULARY):
    ids = torch.randint(vocabulary, (4, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "labels": ids}


def own_loss(model, length=128):
    return train_step(model, tokens(length, model.config.vocab_size))


def assert_fits(model, step, share, **options):
    """Returns the changes that were picked."""
    plain = copy.deepcopy(model)
    budget = int(share * peak(plain, step))
    autoremat.optimize(model, budget, time_limit=QUICK, **options)
    assert peak(model, step) <= budget
    assert_same(outcome(model, step), outcome(plain, step), **CLOSE)
    assert peak(model, step) <= autoremat.report(model).predicted_peak <= budget
    return [change.rpartition(":")[0] for change in autoremat.report(model)._variant]


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = causal_lm()

    def forward(self, input_ids, labels):
        logits = self.model(input_ids=input_ids).logits[:, :-1]
        scores = logits.log_softmax(-1)
        picked = scores.gather(-1, labels[:, 1:, None])
        return logits.logsumexp(-1).square().mean() - picked.mean() + (scores.exp() * scores).mean()


def test_a_loss_of_the_models_own_is_tiled_and_named_in_the_report():
    model = Scored()
    assert assert_fits(model, lambda m: train_step(m, tokens()), 0.15) == ["model.lm_head[2048]"]
    assert "model.lm_head[2048] in tiles of " in str(autoremat.report(model))


def test_the_fused_loss_stays_the_choice_where_it_matches():
    assert assert_fits(causal_lm(), own_loss, 0.2, outputs=["loss"]) == ["head"]


def test_exact_says_what_tiles_would_reach():
    model = autoremat.optimize(Scored(), "2MiB", exact=True, time_limit=QUICK)
    with pytest.raises(autoremat.BudgetError, match=r"tiles would reach (\d+\.\d KiB|1\.\d MiB)"):
        train_step(model, tokens())


def with_lora(**options):
    base = causal_lm(vocab_size=32, intermediate_size=512, num_hidden_layers=3)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(base, lora)


def test_repeated_mlps_are_tiled_together_and_run_only_twice():
    model, plain = with_lora(), with_lora()
    [name] = assert_fits(model, own_loss, 0.1)
    assert ".layers.*.mlp." in name
    ours, eager = (meter.read(functools.partial(own_loss, m)).flops for m in (model, plain))
    with torch.no_grad():
        forward = meter.read(lambda: plain(**tokens(128, 32))).flops
    assert ours <= eager + forward


def test_dropout_in_a_span_keeps_its_draws():
    model, plain = with_lora(lora_dropout=0.2), with_lora(lora_dropout=0.2)
    autoremat.optimize(model, "min", time_limit=QUICK)
    assert_same(outcome(model, own_loss), outcome(plain, own_loss), **CLOSE)


def test_a_longer_batch_gets_the_tiles_that_the_first_did_without():
    model, plain = Scored(), Scored()
    autoremat.optimize(model, "3MiB", time_limit=QUICK)
    for length in (6, 100, 133, 7):
        step = functools.partial(train_step, inputs=tokens(length))
        assert_same(outcome(model, step), outcome(plain, step), **CLOSE)
        assert peak(model, step) <= 3 << 20
        assert autoremat.report(model)._variant or length < 100


def test_tiles_work_under_a_policy_and_leave_alone_what_it_keeps():
    full = {"recompute_granularity": "full", "recompute_method": "uniform"}
    policy = autoremat.Policy(**full, recompute_num_layers=1)
    model = Scored()
    assert assert_fits(model, lambda m: train_step(m, tokens()), 0.15, policy=policy)
    report = autoremat.report(model)
    again = (
        report._ledger.module(op) for op, runs in Counter(report._schedule).items() if runs > 1
    )
    assert any(module.endswith("mlp.up_proj") for module in again)
    keeping = autoremat.optimize(Scored(), "3MiB", policy=autoremat.Policy(keep=["*lm_head"]))
    with pytest.raises(autoremat.BudgetError):
        train_step(keeping, tokens())


def test_a_stored_plan_brings_its_tiles_to_another_capture(tmp_path):
    step = functools.partial(train_step, inputs=tokens())
    first = autoremat.optimize(Scored(), "3MiB", time_limit=QUICK)
    want = outcome(first, step)
    autoremat.report(first).save(tmp_path / "plan.json")
    second = autoremat.optimize(Scored(), "3MiB", plan=tmp_path / "plan.json")
    assert_same(outcome(second, step), want)
    assert autoremat.report(second).solves == 0


@pytest.mark.cuda
def test_the_budget_holds_on_a_gpu_under_autocast():
    model = causal_lm(hf.Gemma2Config, vocab_size=32768, intermediate_size=8192).cuda()
    autoremat.optimize(model, "160MiB", outputs=["loss"], time_limit=QUICK)
    ids = tokens(1024)["input_ids"].cuda()

    def step(model):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()

    assert max(peak(model, step) for _ in range(2)) <= 160 << 20
    assert str(autoremat.report(model)).count("in tiles of") == 2


def test_a_plain_mlp_in_a_sequential_is_tiled():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 8))
    x = torch.randn(512, 8)
    loss = functools.partial(functional.mse_loss, target=x)
    assert assert_fits(model, lambda m: loss(m(x)).backward(), 0.2) == ["*[1024]"]
