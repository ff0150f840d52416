import pytest
import torch
import transformers as hf

import autoremat

import meter
from helpers import assert_same, outcome, peak, train_step, twins

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def gpt2():
    torch.manual_seed(0)
    config = hf.GPT2Config(vocab_size=8192, n_embd=256, n_layer=6, n_head=4, use_cache=False)
    config.bos_token_id = config.eos_token_id = 0
    config._attn_implementation = "eager"  # The fused attention's backward is not deterministic.
    ids = torch.randint(8192, (16, 512), device="cuda")
    return hf.GPT2LMHeadModel(config).cuda(), {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("options", [{"exact": True}, {"exact": False}, {"compile": True}])
def test_results_draws_and_budget(options):
    model, inputs = gpt2()
    model, plain = twins(model, "50%", outputs=["loss"], **options)

    def step(model):
        return train_step(model, inputs), torch.cuda.get_rng_state()

    tolerance = {} if options.get("exact") else {"rtol": 1e-3, "atol": 1e-5}
    assert_same(outcome(model, step), outcome(plain, step), **tolerance)
    report = autoremat.report(model)
    assert peak(model, step) <= report.predicted_peak <= report.budget


def test_a_compiled_step_with_the_default_optimizer():
    model, inputs = gpt2()
    optimizer = torch.optim.AdamW(model.parameters())
    step = autoremat.compile_step(model, "40%", optimizer=optimizer, autocast=torch.bfloat16)
    first = step(**inputs)
    assert meter.peak(lambda: step(**inputs), "cuda") <= autoremat.report(step).budget
    assert step(**inputs) < first
