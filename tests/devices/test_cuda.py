import pytest
import torch
import transformers as hf

import autoremat

import meter
from helpers import assert_same, outcome, peak, train_step, twins

each_mode = pytest.mark.parametrize(
    "options",
    [{"exact": True}, {"exact": False}, {"compile": True}],
    ids=["exact", "fused", "compiled"],
)


def gpt2():
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=8192, n_embd=256, n_layer=2, n_head=4, use_cache=False)
    config.bos_token_id = config.eos_token_id = 0
    config._attn_implementation = "eager"  # The fused attention's backward is not deterministic.
    ids = torch.randint(8192, (16, 512), device="cuda")
    return hf.GPT2LMHeadModel(config).cuda(), {"input_ids": ids, "labels": ids}


def seeded_step(inputs):
    return lambda model: (train_step(model, inputs), torch.cuda.get_rng_state())


@pytest.mark.cuda
@each_mode
def test_draws_and_budget(options):
    model, inputs = gpt2()
    model, plain = twins(model, "50%", outputs=["loss"], **options)
    step = seeded_step(inputs)
    ours, theirs = (outcome(each, step)["result"][1] for each in (model, plain))
    assert torch.equal(ours, theirs)
    report = autoremat.report(model)
    assert peak(model, step) <= report.predicted_peak <= report.budget


@pytest.mark.real_gpu
@each_mode
def test_results(options):
    model, inputs = gpt2()
    model, plain = twins(model, "50%", outputs=["loss"], **options)
    step = seeded_step(inputs)
    tolerance = {} if options.get("exact") else {"rtol": 1e-3, "atol": 1e-5}
    assert_same(outcome(model, step), outcome(plain, step), **tolerance)


def whole_step():
    model, inputs = gpt2()
    options = {"optimizer": torch.optim.AdamW(model.parameters()), "autocast": torch.bfloat16}
    return autoremat.compile_step(model, "40%", time_limit=1, **options), inputs


@pytest.mark.cuda
def test_a_compiled_step_with_the_default_optimizer_fits():
    step, inputs = whole_step()
    step(**inputs)
    assert meter.peak(lambda: step(**inputs), "cuda") <= autoremat.report(step).budget


@pytest.mark.real_gpu
def test_a_compiled_step_learns():
    step, inputs = whole_step()
    first, _, third = (step(**inputs) for _ in range(3))
    assert third < first
