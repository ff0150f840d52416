"""Stock TRL with the callback, and the command line's answers for it."""

import functools
import gc
import json
import subprocess
import sys
import weakref

import pytest
import torch
import transformers as hf

import autoremat

import meter
from mock_gpu import kit

trl, datasets, peft, tokenizers = map(
    pytest.importorskip, ("trl", "datasets", "peft", "tokenizers")
)

pytestmark = pytest.mark.mock_gpu
GIB = 2**30


def qwen(layers=4, quantize=False):
    """With the widths of Qwen2.5-7B."""
    config = hf.Qwen2Config(
        vocab_size=152064, hidden_size=3584, intermediate_size=18944, num_hidden_layers=layers,
        num_attention_heads=28, num_key_value_heads=4, max_position_embeddings=1 << 20,
        pad_token_id=0, eos_token_id=1,
    )  # fmt: skip
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return in_4_bits(model) if quantize else model


def in_4_bits(model):
    bnb = pytest.importorskip("bitsandbytes")
    for parent in list(model.model.modules()):
        for name, old in parent.named_children():
            if type(old) is torch.nn.Linear:
                sizes = old.in_features, old.out_features
                new = bnb.nn.Linear4bit(*sizes, False, torch.bfloat16, device="meta")
                weight = bnb.nn.Params4bit(old.weight.data, quant_type="nf4", module=new)
                new.weight, new.bias = weight.to("cuda"), old.bias
                setattr(parent, name, new)
    model.is_loaded_in_4bit = True
    return model


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1, "w": 2}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def sft(tokens):
    return trl.SFTTrainer, trl.SFTConfig, {"input_ids": [2] * tokens}


def dpo(tokens):
    answer = "w " * (tokens // 2 - 9)  # Each of the two also has the prompt and <eos>.
    row = {"prompt": "w " * 8, "chosen": answer, "rejected": answer}
    return trl.DPOTrainer, trl.DPOConfig, row


def train(model, task, steps, budget, folder, evaluates=False, parks=False):
    """Gives the model with its LoRA, the bytes resident before each step, and the peaks above.

    If it `evaluates`, it does so after each step, and those batches count as steps too.
    """
    kind, config, row = task
    settings = config(
        str(folder), max_steps=steps, per_device_train_batch_size=1, max_length=None, report_to=[],
        save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False,
        train_sampling_strategy="sequential", per_device_eval_batch_size=1,
        eval_strategy="steps" if evaluates else "no", eval_steps=1,
    )  # fmt: skip
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    if parks:
        model, lora = autoremat.park(peft.get_peft_model(model, lora), "cuda"), None
    trainer = kind(
        model,
        args=settings,
        callbacks=[autoremat.integrations.TrainerCallback(budget)],
        peft_config=lora,
        train_dataset=datasets.Dataset.from_list([row] * steps),
        eval_dataset=datasets.Dataset.from_list([row]),
        processing_class=tokenizer(),
    )
    count, resident, peaks = kit.counter("count"), [], []

    def metered(step, model, inputs, *more, **named):
        found = []
        resident.append(torch.cuda.memory_allocated())
        count.value = inputs["input_ids"].numel() - 2  # TRL's head takes the rows with a label.
        try:
            # Not kit.peak, which would collect the garbage that a step leaves.
            peak = meter.peak(lambda: found.append(step(model, inputs, *more, **named)), "cuda")
        finally:
            count.value = 0
        peaks.append(peak)
        return found.pop()

    trainer.training_step = functools.partial(metered, trainer.training_step)
    trainer.prediction_step = functools.partial(metered, trainer.prediction_step)
    trainer.train()
    return trainer.model, resident, peaks


def in_gib(sizes):
    return [round(size / GIB, 2) for size in sizes]


def max_seq(config, architecture, folder, budget, *options):
    """The command line's longest sequence for LoRA."""
    config.save_pretrained(folder)
    path = folder / "config.json"
    stated = {"architectures": [architecture], "dtype": "bfloat16"}
    path.write_text(json.dumps(json.loads(path.read_text()) | stated))
    command = ["max-seq", folder, "--json", "--budget", budget, "--lora", "16", *options]
    command += ["--time-limit", "1"]
    # The sizes within a share of added time would take most of the time.
    script = "from autoremat.cli import main, sizes; sizes._SHARES = (); main()"
    done = subprocess.run(
        [sys.executable, "-c", script, *command], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-300:]
    return json.loads(done.stdout)["seq"]


@pytest.fixture
def _without_the_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("task", [sft, dpo])
def test_every_step_is_within_the_budget_and_nothing_is_opaque(task, tmp_path):
    model, _, peaks = train(qwen(layers=2), task(8192), 3, "2GiB", tmp_path, evaluates=True)
    assert len(peaks) == 6 and max(peaks) <= 2 * GIB, in_gib(peaks)
    assert autoremat.report(model).opaque == ()


@pytest.mark.parametrize("quantize", [False, True], ids=["bf16", "nf4"])
def test_parked_weights_share_the_budget_with_the_step(quantize, tmp_path):
    model = qwen(layers=2, quantize=quantize)
    _, resident, peaks = train(model, sft(4096), 2, "2GiB", tmp_path, evaluates=True, parks=True)
    totals = [before + peak - resident[0] for before, peak in zip(resident, peaks, strict=True)]
    assert resident[0] < GIB / 8 and max(totals) <= 2 * GIB + 32 * kit.MIB, in_gib(totals)  # Adam.


@pytest.mark.usefixtures("_without_the_collector")
def test_nothing_stays_from_one_step_to_the_next(tmp_path):
    """Or a run that fits at its first step runs out of memory a few steps later."""
    _, resident, _ = train(qwen(quantize=True), sft(65536), 6, "17GiB", tmp_path)
    assert max(resident[2:]) - resident[1] < kit.MIB, in_gib(resident)


def test_the_model_goes_with_its_trainer(tmp_path):
    model = qwen(layers=2)
    train(model, sft(8192), 2, "auto", tmp_path)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("quantize", [False, True], ids=["bf16", "nf4"])
def test_the_command_lines_answer_holds_under_trl(quantize, tmp_path):
    model, options = qwen(layers=1, quantize=quantize), ["--quantize", "nf4"] if quantize else []
    tokens = max_seq(model.config, "Qwen2ForCausalLM", tmp_path, "4GiB", *options)
    _, _, peaks = train(model, sft(tokens), 3, "4GiB", tmp_path / "run")
    assert max(peaks) <= 4 * GIB, (tokens, in_gib(peaks))


def test_experts_with_lora_can_be_sized(tmp_path):
    config = hf.Qwen3MoeConfig(
        hidden_size=2048, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8,
        num_hidden_layers=1, max_position_embeddings=1 << 20, dtype="bfloat16",
    )  # fmt: skip
    assert max_seq(config, "Qwen3MoeForCausalLM", tmp_path, "2GiB") > 8192
