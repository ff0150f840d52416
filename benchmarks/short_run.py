"""A short run of TRL's SFT from an empty cache, planning included, over TRL as it comes.

    python benchmarks/short_run.py auto 50%

The model has SmolLM2-135M's shape and LoRA, and a step has 2 samples of 60 to 250 tokens. Each
budget, and TRL with its own checkpointing, has a new process. They take their steps in turns, so
that a change in the machine's load falls on all. The time is that of `train()`.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from multiprocessing.connection import Connection

import datasets
import peft
import torch
import transformers as hf
import trl
import trl_step

import autoremat

SMOL = {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
    "pad_token_id": 0, "eos_token_id": 1,
}  # fmt: skip


def build_trainer(budget: str | None, steps: int, folder: str) -> hf.Trainer:
    torch.manual_seed(0)
    draws = random.Random(0)
    rows = [draws.choices(range(2, 49152), k=draws.randint(60, 250)) for _ in range(2 * steps)]
    settings = {"per_device_train_batch_size": 2, "bf16": False, "use_cpu": True}
    return trl.SFTTrainer(
        hf.LlamaForCausalLM(hf.LlamaConfig(**SMOL)),
        trl.SFTConfig(folder, max_steps=steps, **trl_step.QUIET | settings),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=trl_step.tokenizer(),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[autoremat.integrations.TrainerCallback(budget)] if budget else [],
    )


class Turns(hf.TrainerCallback):
    """Reports the seconds of each turn, and waits for the next."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._start = pipe, time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self._pipe.send(time.perf_counter() - self._start)
        self._pipe.recv()
        self._start = time.perf_counter()


def train(budget: str | None, steps: int, pipe: Connection) -> None:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOREMAT_CACHE_DIR"] = folder
        trainer = build_trainer(budget, steps, folder)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.add_callback(turns := Turns(pipe))
        turns.on_step_end()
        trainer.train()
        turns.on_step_end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("budgets", nargs="+")
    parser.add_argument("--steps", type=int, default=30)
    args, context, pipes = parser.parse_args(), multiprocessing.get_context("spawn"), {}
    for budget in (None, *args.budgets):
        pipes[budget or "TRL"], theirs = context.Pipe()
        context.Process(target=train, args=(budget, args.steps, theirs)).start()
        theirs.close()
    totals = {name: 0 * pipe.recv() for name, pipe in pipes.items()}
    for turn in (*range(1, args.steps + 1), "the end"):
        print(f"{turn}:", end="")
        for name, pipe in pipes.items():
            pipe.send(None)
            totals[name] += (seconds := pipe.recv())
            print(f" {name} {seconds:.1f} s", end="")
        print(flush=True)
    for name, pipe in pipes.items():
        pipe.send(None)
        print(f"{name}: {totals[name]:.0f} s, {totals[name] / totals['TRL']:.2f} of TRL's")


if __name__ == "__main__":
    main()
