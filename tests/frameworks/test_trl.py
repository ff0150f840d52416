"""TRL's trainers replace `forward`, or call the backbone and a head of their own."""

import pytest
import torch
import transformers as hf

import autoremat
from autoremat.devices.parked import is_parked

import meter
from helpers import assert_same

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))

WORDS = ["<pad>", "<eos>", *(f"w{n}" for n in range(62))]


def llama():
    config = hf.LlamaConfig(
        vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, hidden_size=32,
        intermediate_size=128, num_hidden_layers=6, num_attention_heads=2,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config)


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def texts(length):
    return ["".join(f"{WORDS[n]} " for n in row) for row in torch.randint(2, 64, (8, length))]


def sft(model, settings):
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(**settings),
        train_dataset=datasets.Dataset.from_dict({"text": texts(255)}),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def dpo(model, settings):
    pairs = {"prompt": texts(32), "chosen": texts(95), "rejected": texts(95)}
    return trl.DPOTrainer(
        model,
        ref_model=llama().eval(),
        args=trl.DPOConfig(**settings),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=tokenizer(),
    )


@pytest.mark.parametrize("make", [sft, dpo])
def test_each_training_step_fits_and_learns_the_same(make, tmp_path, monkeypatch):
    # The loss otherwise takes 32,768 floats a token, whatever the vocabulary.
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", len(WORDS), raising=False)
    settings = dict(  # noqa: C408
        max_steps=2, per_device_train_batch_size=4, learning_rate=1e-2, output_dir=str(tmp_path),
        report_to=[], save_strategy="no", disable_tqdm=True, use_cpu=True, bf16=False,
        gradient_checkpointing=False,
    )  # fmt: skip

    def train(budget=None):
        torch.manual_seed(0)
        model = llama()
        if budget is not None:
            autoremat.optimize(model, budget, exact=True, time_limit=1)
        trainer, losses, peaks = make(model, settings), [], []
        step = trainer.training_step

        def metered(*args, **kwargs):
            peaks.append(meter.peak(lambda: losses.append(step(*args, **kwargs))))
            return losses[-1]

        trainer.training_step = metered
        trainer.train()
        return {"losses": losses, **trainer.model.state_dict()}, max(peaks)

    plain, plain_peak = train()
    ours, peak = train(int(0.35 * plain_peak))
    assert_same(ours, plain)
    assert peak <= 0.35 * plain_peak


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_parked_models_train_save_and_resume_as_plain_ones(kind, tmp_path):
    def train(folder, move, **resuming):
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        model = move(peft.get_peft_model(llama(), lora))
        columns = ["text"] if kind == "sft" else ["prompt", "chosen", "rejected"]
        data = datasets.Dataset.from_dict({column: texts(15) for column in columns})
        settings = (trl.SFTConfig if kind == "sft" else trl.DPOConfig)(
            str(tmp_path / folder), max_steps=3, per_device_train_batch_size=2, learning_rate=1e-2,
            report_to=[], save_steps=2, disable_tqdm=True, use_cpu=True, bf16=False,
        )  # fmt: skip
        given = {"train_dataset": data, "processing_class": tokenizer()}
        given |= {"ref_model": move(llama().requires_grad_(False))} if kind == "dpo" else {}
        trainer = (trl.SFTTrainer if kind == "sft" else trl.DPOTrainer)(
            model, args=settings, **given
        )
        if move is parked:
            callback = autoremat.integrations.TrainerCallback("24MiB", exact=True, time_limit=0.2)
            trainer.add_callback(callback)
        trainer.train(**resuming)
        assert (move is parked) == is_parked(model.get_input_embeddings().weight)
        return {name: weight.clone() for name, weight in model.named_parameters()}

    def parked(model):
        return autoremat.park(model, "cpu", folder=tmp_path)

    expected = train("plain", lambda model: model)
    assert_same(train("ours", parked), expected)
    checkpoint = str(tmp_path / "ours" / "checkpoint-2")
    assert_same(train("resumed", parked, resume_from_checkpoint=checkpoint), expected)
