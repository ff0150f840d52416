"""TRL's trainers with their own checkpointing and chunked loss, and with autoremat at that peak.

    python benchmarks/trl_trainers.py sft dpo grpo

Each `training_step` of `train()` is measured, so GRPO's includes its generation and DPO's its
reference model. The exit status is 1 if autoremat has a higher peak in any step, more FLOPs in the
last one, an error above 1e-4 in how the weights have moved, or a step on the tape.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers as hf
import trl

import autoremat

import meter

WORDS = ["<pad>", "<eos>", *(f"w{n}" for n in range(31998))]
STEPS, BATCH = 3, 4
Settings = dict[str, Any]


def llama() -> hf.PreTrainedModel:
    config = hf.LlamaConfig(
        vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None, hidden_size=128,
        intermediate_size=448, num_hidden_layers=8, num_attention_heads=4, num_key_value_heads=1,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config)


def tokenizer() -> hf.PreTrainedTokenizerFast:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def data(**lengths: int) -> dict[str, Any]:
    def texts(length: int) -> list[str]:
        rows = torch.randint(2, len(WORDS), (STEPS * BATCH, length)).tolist()
        return ["".join(f"{WORDS[n]} " for n in row) for row in rows]

    columns = {name: texts(length) for name, length in lengths.items()}
    return {"train_dataset": datasets.Dataset.from_dict(columns), "processing_class": tokenizer()}


def sft(model: hf.PreTrainedModel, settings: Settings) -> hf.Trainer:
    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    return trl.SFTTrainer(model, trl.SFTConfig(**settings), peft_config=lora, **data(text=255))


def dpo(model: hf.PreTrainedModel, settings: Settings) -> hf.Trainer:
    pairs = data(prompt=32, chosen=95, rejected=95)
    return trl.DPOTrainer(model, llama().eval(), trl.DPOConfig(**settings), **pairs)


def grpo(model: hf.PreTrainedModel, settings: Settings) -> hf.Trainer:
    def sevens(completions: list[str], **_: object) -> list[float]:
        return [float(text.count("7")) for text in completions]

    config = trl.GRPOConfig(num_generations=BATCH, max_completion_length=16, **settings)
    return trl.GRPOTrainer(model, sevens, config, **data(prompt=240))


TRAINERS = {make.__name__: make for make in (sft, dpo, grpo)}


def weights_of(model: hf.PreTrainedModel) -> torch.Tensor:
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def train(
    make: Callable[[hf.PreTrainedModel, Settings], hf.Trainer], budget: int | None
) -> tuple[list[int], int, torch.Tensor]:
    """Each step's peak, the last one's FLOPs, and how far each weight has moved."""
    torch.manual_seed(0)
    model, readings = llama(), []
    with tempfile.TemporaryDirectory() as folder:
        settings = dict(  # noqa: C408
            max_steps=STEPS, per_device_train_batch_size=BATCH, learning_rate=1.0,
            output_dir=folder, report_to=[], save_strategy="no", disable_tqdm=True, use_cpu=True,
            bf16=False, gradient_checkpointing=True, optim="sgd",
        )  # fmt: skip
        trainer = make(model, settings)
        trainer.remove_callback(hf.PrinterCallback)
        if budget is not None:
            trainer.add_callback(autoremat.integrations.TrainerCallback(budget))
        training_step, first = trainer.training_step, weights_of(model)

        def metered(*args: Any, **kwargs: Any) -> torch.Tensor:
            losses = []

            def step() -> None:
                losses.append(training_step(*args, **kwargs))

            is_last = len(readings) == STEPS - 1
            readings.append(meter.read(step) if is_last else meter.Reading(meter.peak(step), 0))
            return losses[0]

        trainer.training_step = metered
        trainer.train()
    if budget is not None and (reasons := autoremat.report(trainer.model).opaque):
        raise SystemExit(f"The step ran on the tape: {reasons}")
    return [reading.peak for reading in readings], readings[-1].flops, weights_of(model) - first


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trainers", nargs="+", choices=TRAINERS)
    names, failed = parser.parse_args().trainers, False
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", autoremat.BudgetWarning)
    print("| Trainer | TRL's peak | autoremat's, by step | FLOPs over TRL's | Error |")
    print("|---|--:|--:|--:|---|")
    for name in names:
        their_peaks, their_flops, expected = train(TRAINERS[name], None)
        budget = max(their_peaks)
        peaks, flops, moves = train(TRAINERS[name], budget)
        error = ((moves - expected).norm() / expected.norm()).item()
        shares = ", ".join(f"{peak / budget:.3f}" for peak in peaks)
        print(
            f"| {name} | {budget / 2**20:.0f} MiB | {shares} | {flops / their_flops:.3f} | "
            f"{error:.0e} |",
            flush=True,
        )
        failed |= max(peaks) > budget or flops > their_flops or not error <= 1e-4
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
