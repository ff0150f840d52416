"""Logits that are too large for the budget, returned by a model, under any loss."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import autoremat

from helpers import QUICK, assert_same, outcome, peak

VOCABULARY = 4096
IDS = torch.randint(VOCABULARY, (4, 128), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-6}


def causal_lm(config=hf.LlamaConfig, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = config(vocab_size=VOCABULARY, use_cache=False, **sizes, **heads, **settings)
    return hf.AutoModelForCausalLM.from_config(config).train()


def step_of(loss_of):
    def step(model):
        loss = loss_of(model)
        loss.backward()
        return loss.detach()

    return step


def assert_fits(model, loss_of, share=0.25):
    plain, step = copy.deepcopy(model), step_of(loss_of)
    budget = int(share * peak(plain, step))
    autoremat.optimize(model, budget, time_limit=QUICK)
    assert peak(model, step) <= budget
    assert_same(outcome(model, step), outcome(plain, step), **CLOSE)
    assert peak(model, step) <= budget


def own_loss(model):
    return model(input_ids=IDS, labels=IDS).loss


def next_token(model):
    return model(input_ids=IDS).logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()


def smoothed(model):
    return functional.cross_entropy(*next_token(model), label_smoothing=0.1)


def z_loss(model):
    logits, labels = next_token(model)
    return functional.cross_entropy(logits, labels) + 1e-2 * logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize("loss_of", [own_loss, smoothed, z_loss])
def test_a_causal_lm_fits_without_naming_its_outputs(loss_of):
    assert_fits(causal_lm(tie_word_embeddings=loss_of is z_loss), loss_of)


def test_soft_capped_logits_fit():
    assert_fits(causal_lm(hf.Gemma2Config, final_logit_softcapping=0.5), own_loss)


def test_scaled_logits_fit():
    assert_fits(causal_lm(hf.GraniteConfig, logits_scaling=4.0), own_loss)


def test_distillation_from_a_frozen_head_fits():
    model, features = causal_lm(), 2 * torch.randn(*IDS.shape, 16)
    model.teacher_head = nn.Linear(16, VOCABULARY, bias=False).requires_grad_(False)

    def loss_of(model):
        both = model(input_ids=IDS).logits, model.teacher_head(features)
        student, teacher = (functional.log_softmax(z.flatten(0, 1) / 2, -1) for z in both)
        return functional.kl_div(student, teacher, reduction="batchmean", log_target=True)

    assert_fits(model, loss_of)


def test_two_forwards_with_one_loss_fit_on_the_tape():
    def loss_of(model):
        first, second = (model(input_ids=ids).logits for ids in (IDS, IDS.flip(1)))
        picked = [z.log_softmax(-1).gather(-1, IDS[..., None]).mean() for z in (first, second)]
        return functional.softplus(picked[0] - picked[1])

    assert_fits(causal_lm(), loss_of)


def test_logits_first_read_after_the_update_are_those_of_the_forward():
    def train(model):
        optimizer, read = torch.optim.SGD(model.parameters(), lr=1.0), []
        for _ in range(2):
            output = model(input_ids=IDS, labels=IDS)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            read.append(output.logits.detach() + 0)
        return read, type(output.logits).__name__

    ours, kind = train(autoremat.optimize(causal_lm(), "min", time_limit=QUICK))
    assert kind == "Recipe"
    torch.testing.assert_close(ours, train(causal_lm())[0], **CLOSE)


def test_logits_are_whole_where_there_is_room_and_under_exact():
    for options in ({"memory_budget": "1GiB"}, {"memory_budget": "min", "exact": True}):
        model = autoremat.optimize(causal_lm(), time_limit=QUICK, **options)
        assert type(model(input_ids=IDS).logits).__name__ != "Recipe"


def test_a_share_and_a_stored_plan_mean_what_they_would_with_whole_logits(tmp_path):
    whole = autoremat.plan(causal_lm(), "min", {"input_ids": IDS}, exact=True, time_limit=QUICK)
    report = autoremat.plan(causal_lm(), "20%", {"input_ids": IDS}, time_limit=QUICK)
    assert report.unplanned_peak == pytest.approx(whole.unplanned_peak, rel=0.02)
    report.save(tmp_path / "plan.json")
    model = autoremat.optimize(causal_lm(), "20%", plan=tmp_path / "plan.json")
    assert peak(model, step_of(smoothed)) <= report.budget


def test_every_length_and_autocast_give_plain_results():
    model, plain = autoremat.optimize(causal_lm(), "6MiB", time_limit=QUICK), causal_lm()
    for length in (128, 100, 9):

        def loss_of(model, ids=IDS[:, :length]):
            with torch.autocast("cpu"):
                logits = model(input_ids=ids).logits
                return functional.cross_entropy(logits.flatten(0, 1), ids.flatten())

        ours, theirs = (outcome(m, step_of(loss_of)) for m in (model, plain))
        assert_same(ours, theirs, rtol=0.02, atol=1e-3)


def test_a_head_whose_result_is_hooked_or_edited_is_returned_whole():
    def hook(module, args, logits):
        logits.register_hook(lambda gradient: 2 * gradient)

    def edit(module, args, logits):
        logits.mul_(2)

    for change in (hook, edit):
        model, plain = causal_lm(), causal_lm()
        for each in (model, plain):
            each.lm_head.register_forward_hook(change)
        autoremat.optimize(model, "min", time_limit=QUICK)
        assert_same(*(outcome(m, step_of(smoothed)) for m in (model, plain)), **CLOSE)
