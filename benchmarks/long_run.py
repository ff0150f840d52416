"""Trains for many steps on changing lengths, and prints the memory that stays between them.

    python benchmarks/long_run.py
    python tests/mock_gpu benchmarks/long_run.py --device cuda

The exit status is 1 if, after the first tenth of the steps, the host's resident memory grows by
more than `--slack`, or the device's allocated memory grows at all.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import random
import sys

import psutil
import torch
import transformers as hf

import autoremat

MIB = 2**20


def host_bytes() -> int:
    """Resident, once the heap's free pages have been given back."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--longest", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--slack", type=float, default=4, help="in MiB")
    options = parser.parse_args()
    config = hf.LlamaConfig(
        vocab_size=128, hidden_size=32, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=2, use_cache=False,
    )  # fmt: skip
    model, rng = hf.LlamaForCausalLM(config).to(options.device), random.Random(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def batch(length: int) -> dict[str, torch.Tensor]:
        ids = torch.randint(128, (1, length), device=options.device)
        return {"input_ids": ids, "labels": ids}

    autoremat.optimize(model, "60%", example_inputs=batch(options.longest), time_limit=1)
    readings = []
    print("| Steps | Host, MiB | Device, MiB | Solves |\n|--:|--:|--:|--:|")
    for step in range(1, options.steps + 1):
        is_read = step % (options.steps // 10) == 0  # At one length, so that readings compare.
        length = options.longest if is_read else rng.randint(16, options.longest)
        model(**batch(length)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_read:
            solves, on_host = autoremat.report(model).solves, host_bytes()
            on_device = torch.cuda.memory_allocated() if options.device == "cuda" else 0
            readings.append((on_host / MIB, on_device / MIB))
            print(
                f"| {step} | {readings[-1][0]:.1f} | {readings[-1][1]:.3f} | {solves} |", flush=True
            )
    host, device = (max(column) - column[0] for column in zip(*readings, strict=True))
    return int(host > options.slack or device > 0)


if __name__ == "__main__":
    sys.exit(main())
