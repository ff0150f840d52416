"""`autoremat max-seq` beside what stock TRL takes at its answers.

    python tests/mock_gpu benchmarks/trl_sizing.py [--shapes dense images] [--layers 4]

The command line sizes a real model's shape with LoRA, in a process of its own. `SFTTrainer` then
trains at that length with the callback, and alone at about the `chunked` length. The exit status is
1 if a step is over the budget or 3% from the prediction, or if `chunked` is 15% from the longest
that TRL fits alone.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import sizing
import torch
import transformers as hf
import trl
import trl_step
from transformers.initialization import no_init_weights

import autoremat

RANK, IMAGES, IMAGE_TOKENS = 16, 4, 256
SIGLIP = {
    "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "patch_size": 14,
    "image_size": 896, "num_hidden_layers": 27, "vision_use_head": False,
}  # fmt: skip
SHAPES: dict[str, tuple[dict[str, Any], int, list[str]]] = {
    "dense": (sizing.SHAPES["llama"]["config"], 32, []),
    "qlora": (sizing.SHAPES["qwen3-qlora"]["config"], 36, ["--quantize=nf4"]),
    "experts": (sizing.SHAPES["qwen3-moe"]["config"], 24, []),
    "images": (sizing.SHAPES["gemma3-lora"]["config"], 34, [f"--images={IMAGES}"]),
}
"""The configuration of the text, its layers and the command line's flags. Qwen3-30B-A3B has half
of its layers, which leaves room for the budget."""


def config_of(shape: str, layers: int | None) -> hf.PreTrainedConfig:
    text, depth, _ = SHAPES[shape]
    text = text | {"num_hidden_layers": layers or depth, "max_position_embeddings": 1 << 21}
    text |= {"pad_token_id": 0, "eos_token_id": 1}
    if shape != "images":
        return hf.AutoConfig.for_model(**text)
    vision = SIGLIP | {"num_hidden_layers": layers or SIGLIP["num_hidden_layers"]}
    return hf.Gemma3Config(text_config=text, vision_config=vision, dtype="bfloat16")


def answer(config: hf.PreTrainedConfig, flags: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(config.to_json_string(use_diff=False))
        command = [sys.executable, "-m", "autoremat", "max-seq", folder, f"--lora={RANK}", "--json"]
        done = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def batch_of(config: hf.PreTrainedConfig, tokens: int) -> dict[str, torch.Tensor]:
    """What TRL's collator for images gives."""
    ids, side = torch.full((1, tokens), 2), config.vision_config.image_size
    ids[0, 1 : 1 + IMAGES * (IMAGE_TOKENS + 1)].view(IMAGES, -1)[:, :-1] = config.image_token_id
    is_image = ids == config.image_token_id
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "token_type_ids": is_image.long(),
        "labels": ids,
        "pixel_values": torch.zeros(IMAGES, 3, side, side),
    }


def peak_under_trl(config: Any, flags: list[str], tokens: int, budget: int | None = None) -> int:
    """The highest of its steps. With a `budget` it has the callback."""
    gc.collect()
    torch.cuda.empty_cache()
    has_images, steps = hasattr(config, "vision_config"), 3 if budget else 1
    with torch.device("cuda"), no_init_weights():
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    if "--quantize=nf4" in flags:
        sizing.quantize(model, "nf4")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = trl.SFTTrainer(
            model,
            args=trl.SFTConfig(output_dir=folder, max_steps=steps, **trl_step.QUIET),
            peft_config=peft.LoraConfig(r=RANK, target_modules="all-linear"),
            train_dataset=datasets.Dataset.from_list([trl_step.example("sft", tokens)] * steps),
            data_collator=(lambda _: batch_of(config, tokens)) if has_images else None,
            processing_class=trl_step.tokenizer(),
            callbacks=[autoremat.integrations.TrainerCallback(budget)] if budget else None,
        )
        return round(max(trl_step.train(trainer, tokens)) * tokens * 1024)


def longest_alone(config: Any, flags: list[str], near: int, budget: int) -> int:
    """By the secant method, to within 1% of the budget."""
    known = [(tokens, peak_under_trl(config, flags, tokens)) for tokens in (near * 7 // 8, near)]
    while abs(known[-1][1] / budget - 1) > 0.01:
        (shorter, less), (longer, more) = known[-2:]
        tokens = longer + (budget - more) * (longer - shorter) // (more - less)
        known.append((tokens, peak_under_trl(config, flags, tokens)))
    return known[-1][0]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--layers", type=int, help="in place of the real model's")
    parser.add_argument("--gib", type=int, default=32, help="the step's budget")
    args, more = parser.parse_known_args()
    # transformers would compare the number of image tokens, which the mock cannot count.
    os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"
    datasets.disable_progress_bars()
    sizing.start_libraries()
    budget, failures = args.gib << 30, 0
    print("| Shape | Length | Added time | Peak over predicted | `chunked` | TRL alone |")
    for shape in args.shapes:
        config, flags = config_of(shape, args.layers), SHAPES[shape][2]
        found = answer(config, [f"--budget={budget}", *flags, *more])
        print(f"{shape}: {found}", file=sys.stderr)
        peak = peak_under_trl(config, flags, found["seq"], budget)
        alone = longest_alone(config, flags, found["chunked"], budget)
        error, chunked = peak / found["predicted_peak"] - 1, found["chunked"]
        failures += peak > budget or abs(error) > 0.03 or abs(chunked / alone - 1) > 0.15
        print(
            f"| {shape} | {found['seq']:,} | {found['overhead']:.0%} | {error:+.1%} | "
            f"{chunked:,} | {alone:,} |{' over the budget' * (peak > budget)}",
            flush=True,
        )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
