"""Supervised fine-tuning with TRL and LoRA, within a memory budget.

    pip install trl peft
    python examples/sft.py --budget auto

The model learns to spell numbers out.
"""

import argparse
import random

import datasets
import peft
import torch
import trl

from autoremat.integrations import TrainerCallback

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--budget", default="auto", help='such as "auto", "2GiB" or "50%%"')
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="runs/sft", help="for the adapter and the report")
parser.add_argument("--plain", action="store_true", help="with TRL's checkpointing, to compare")
arguments = parser.parse_args()


def row(digits):
    answer = "".join(f" {DIGITS[digit]}" for digit in digits)
    return {"prompt": f"Spell out {' '.join(map(str, digits))}:", "completion": answer}


random.seed(0)
torch.manual_seed(0)
numbers = [random.choices(range(10), k=random.randint(4, 12)) for _ in range(256)]
settings = trl.SFTConfig(
    output_dir=arguments.output,
    max_steps=arguments.steps,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    bf16=torch.cuda.is_available(),
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
    report_to=[],
)
trainer = trl.SFTTrainer(
    arguments.model,
    args=settings,
    train_dataset=datasets.Dataset.from_list([row(digits) for digits in numbers]),
    peft_config=peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[] if arguments.plain else [TrainerCallback(arguments.budget)],
)
trainer.train()
trainer.save_model()
