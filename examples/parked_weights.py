"""Trains LoRA adapters under TRL on a model whose frozen weights stay in host memory.

    python examples/parked_weights.py README.md
    python examples/parked_weights.py README.md --model meta-llama/Meta-Llama-3-70B --budget auto

Without a GPU the weights wait in a temporary file instead.
"""

import argparse
import tempfile
from pathlib import Path

import datasets
import peft
import torch
import transformers as hf
import trl

import autoremat


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a file to train on, a paragraph at a time")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--budget", default="300MiB", help="for a step, with the weights it fetches"
    )
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if has_gpu else torch.float32
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    # The adapters come first, since it is PEFT that freezes the other weights.
    model = autoremat.park(peft.get_peft_model(model, lora), "cuda" if has_gpu else "cpu")

    paragraphs = args.text.read_text(encoding="utf-8-sig").split("\n\n")
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder, max_steps=args.steps, max_length=args.tokens, per_device_train_batch_size=1,
            bf16=has_gpu, logging_steps=1, save_strategy="no", report_to=[],
        )  # fmt: skip
        trl.SFTTrainer(
            model,
            settings,
            train_dataset=datasets.Dataset.from_dict({"text": paragraphs}),
            callbacks=[autoremat.integrations.TrainerCallback(args.budget)],
        ).train()
    print(autoremat.report(model))


if __name__ == "__main__":
    main()
