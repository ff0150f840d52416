"""Recompute presets on a long-sequence Llama, and the solver at each one's peak.

    python benchmarks/policies.py --length 8192
    python benchmarks/policies.py --length 8192 --hardware h100

The first measures real steps here. The second estimates Llama-3-8B on that GPU, with no weights.
"""

from __future__ import annotations

import argparse
import copy
import functools
from typing import Any

import torch
import transformers as hf
from torch import nn

import autoremat
from autoremat import Policy

import meter
import shapes

FIVE = "attention_column_ln:-1,attention_row_ln:-1,mlp_column_ln:-1,mlp_row_ln:-1,flash_attn:-1"
PRESETS = {
    "full recompute": Policy(recompute_granularity="full"),
    "flash_attn:-1": Policy(refined_recompute="flash_attn:-1"),
    "all five kept": Policy(refined_recompute=FIVE),
}


def tokens(length: int) -> dict[str, Any]:
    ids = torch.randint(256, (1, length))
    return {"input_ids": ids, "labels": ids}


def small_llama(layers: int, length: int) -> nn.Module:
    config = hf.LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=352, num_hidden_layers=layers,
        num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=length,
        use_cache=False,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config)


def measure(length: int, layers: int, rounds: int, device: str) -> None:
    torch.manual_seed(0)
    plain = small_llama(layers, length).to(device)
    batch = {name: tensor.to(device) for name, tensor in tokens(length).items()}
    rows = autoremat.compare(plain, batch, PRESETS, outputs=["loss"])
    print(rows, end="\n\n", flush=True)
    optimize = functools.partial(
        autoremat.optimize, example_inputs=batch, outputs=["loss"], exact=True
    )
    models = {}
    for row in rows:
        models[row.name] = optimize(copy.deepcopy(plain), None, policy=row.policy)
        models[f"solver at {row.name}"] = optimize(copy.deepcopy(plain), row.peak)
    models["no recomputation"] = plain
    losses = set()

    def step(model: nn.Module) -> None:
        loss = model(**batch).loss
        loss.backward()
        losses.add(loss.item())
        model.zero_grad()

    steps = {name: functools.partial(step, model) for name, model in models.items()}
    peaks = {name: meter.peak(run, device) for name, run in steps.items()}
    times = meter.race(steps, rounds, device)
    print(f"{'measured':28}{'peak MiB':>10}{'time over full recompute':>26}")
    for name in models:
        print(f"{name:28}{peaks[name] / 2**20:10.1f}{times[name]:26.3f}")
    print("losses:", "identical" if len(losses) == 1 else sorted(losses))


def estimate(length: int, hardware: str) -> None:
    model, _ = shapes.llama3()
    rows = autoremat.compare(model, tokens(length), PRESETS, hardware=hardware, outputs=["loss"])
    print(rows)
    gain = (1 + rows[0].overhead) / (1 + rows[1].overhead) - 1
    print(f"{rows[1].name} is an estimated {gain:.1%} faster than {rows[0].name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--hardware", help="estimate for this GPU, and run nothing")
    options = parser.parse_args()
    if options.hardware:
        estimate(options.length, options.hardware)
    else:
        measure(options.length, options.layers, options.rounds, options.device)


if __name__ == "__main__":
    main()
