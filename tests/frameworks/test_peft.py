"""LoRA, put on before or after `optimize`, over full-precision and 4-bit weights."""

import pytest
import torch

import autoremat

import models
from helpers import QUICK, assert_same, assert_trains_alike, outcome, train_step, twins

peft = pytest.importorskip("peft")

BATCH = models.llama(layers=1)[1]


def step(model):
    return train_step(model, BATCH)


def settings(**options):
    return peft.LoraConfig(
        r=4,
        target_modules="all-linear",
        lora_dropout=0.1,
        init_lora_weights=False,
        task_type="CAUSAL_LM",
        **options,
    )


def adapted(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, settings(**options)).train()


def base():
    return models.llama(layers=2)[0]


@pytest.mark.parametrize("order", ["before", "after a step", "both"])
def test_either_order_of_wrapping(order):
    def optimized(model):
        return autoremat.optimize(model, "60%", exact=True, time_limit=QUICK)

    model = base() if order == "before" else optimized(base())
    if order == "after a step":
        outcome(model, step)
    model = adapted(model, modules_to_save=["lm_head"])
    if order in ("before", "both"):
        optimized(model)
    plain = adapted(base(), modules_to_save=["lm_head"])
    assert_trains_alike(model, plain, step)
    assert not autoremat.report(model).opaque
    assert_same(*map(peft.get_peft_model_state_dict, (model, plain)))
    autoremat.restore(model)
    with pytest.raises(ValueError, match="not optimized"):
        autoremat.report(model)


def test_switching_disabling_and_merging_adapters():
    model, plain = twins(adapted(base()), "70%")
    losses = []

    def compare(step=step):
        assert_same(outcome(model, step), theirs := outcome(plain, step))
        losses.append(float(theirs["result"]))

    def without_adapters(model):
        embedded = model.get_input_embeddings().weight[BATCH["input_ids"]].requires_grad_()
        with model.disable_adapter():
            return train_step(model, {"inputs_embeds": embedded, "labels": BATCH["labels"]})

    compare()
    for twin in (model, plain):
        torch.manual_seed(1)
        twin.add_adapter("other", settings(use_dora=True))
        twin.set_adapter("other")
    compare()
    compare(without_adapters)
    assert len(set(losses)) == 3
    assert torch.equal(*(twin.merge_and_unload()(**BATCH).logits for twin in (model, plain)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_that_was_left_on(reentrant):
    def prepared():
        model = base()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return adapted(model)

    model = autoremat.optimize(prepared(), "60%", exact=True, time_limit=QUICK)
    with pytest.warns(UserWarning, match="takes it over"):
        assert_trains_alike(model, prepared(), step)
    assert not autoremat.report(model).opaque


@pytest.mark.parametrize("exact", [True, False])
def test_four_bit_weights(exact, tmp_path):
    pytest.importorskip("bitsandbytes")
    import transformers as hf

    models.llama(layers=2, hidden_size=64, intermediate_size=128)[0].save_pretrained(tmp_path)

    def quantized():
        config = hf.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        model = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map="cpu"
        )
        return adapted(peft.prepare_model_for_kbit_training(model))

    model, plain = (
        autoremat.optimize(quantized(), "60%", exact=exact, time_limit=QUICK),
        quantized(),
    )
    assert any(type(weight).__name__ == "Params4bit" for weight in model.parameters())
    tolerance = {} if exact else {"rtol": 1e-4, "atol": 1e-6}
    with pytest.warns(UserWarning, match="takes it over"):
        assert_same(outcome(model, step), outcome(plain, step), **tolerance)
    if exact:
        assert_trains_alike(model, plain, step)
    assert not autoremat.report(model).opaque
