"""Trains on batches that all differ in length, against checkpointing every block.

    python benchmarks/lengths.py
    python benchmarks/lengths.py --order rising --declare
    python benchmarks/lengths.py --compile 3

The times include all planning, from an empty cache. A second, untimed pass over the same batches
compares every gradient with plain PyTorch's and reads every peak from the outside meter.
--compile instead counts the steps that call Inductor, and races so many of the lengths against a
model that was compiled for that length alone.
"""

from __future__ import annotations

import argparse
import copy
import functools
import os
import random
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._inductor import compile_fx

import autoremat

import meter
import workloads

MOST_CAPTURES = MOST_SOLVES = 4
MOST_COMPILATIONS, MOST_SLOWDOWN = 2, 1.05
ALLOWED_SECONDS = 15.0
"""Over the time that checkpointing takes."""

Batch = dict[str, Any]


def padded(length: int, rows: int, vocabulary: int) -> Batch:
    """As a collator makes it: the longest row sets the length."""
    ids = torch.randint(vocabulary, (rows, length))
    used = torch.randint(length // 2, length + 1, (rows, 1))
    used[0] = length
    mask = torch.arange(length) < used
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def step(model: nn.Module, batch: Batch) -> list[torch.Tensor]:
    torch.manual_seed(batch["input_ids"].shape[1])
    loss = model(**batch).loss
    loss.backward()
    found = [loss.detach(), *(weight.grad for weight in model.parameters())]
    model.zero_grad()
    return found


def timed(model: nn.Module, batch: Batch) -> float:
    start = time.perf_counter()
    step(model, batch)
    return time.perf_counter() - start


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=["llama", "llama_vocab", "gpt2"], default="llama")
    parser.add_argument("--batches", type=int, default=50)
    parser.add_argument("--longest", type=int, default=256)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--share", type=float, default=0.4, help="of the longest batch's peak")
    parser.add_argument("--order", choices=["shuffled", "rising", "falling"], default="shuffled")
    parser.add_argument("--declare", action="store_true", help="pass the longest as example_inputs")
    parser.add_argument("--no-check", action="store_true", help="leave out the untimed pass")
    parser.add_argument("--compile", type=int, metavar="RACES", help="use compile=True")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if not 1 <= arguments.batches <= arguments.longest * 3 // 4:
        parser.error("--batches must be between 1 and three quarters of --longest")
    return arguments


def main() -> int:
    arguments = parse()
    plain = workloads.build(arguments.model).model
    model, checkpointed = copy.deepcopy(plain), copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable()
    shorter = range(arguments.longest // 4, arguments.longest)
    lengths = [*random.Random(0).sample(shorter, arguments.batches - 1), arguments.longest]
    random.Random(1).shuffle(lengths)
    if arguments.order != "shuffled":
        lengths.sort(reverse=arguments.order == "falling")
    batches = [padded(length, arguments.rows, plain.config.vocab_size) for length in lengths]
    longest = batches[lengths.index(arguments.longest)]
    step(checkpointed, longest)
    budget = int(arguments.share * meter.peak(lambda: step(plain, longest)))
    if arguments.compile is not None:
        return int(not compiled(plain, batches, budget, arguments.compile, arguments.rounds))

    start = time.perf_counter()
    example = longest if arguments.declare else None
    autoremat.optimize(model, budget, example_inputs=example, exact=True, outputs=["loss"])
    ours, theirs = time.perf_counter() - start, 0.0
    for batch in batches:  # In turns, so that a change in the machine's load falls on both.
        ours, theirs = ours + timed(model, batch), theirs + timed(checkpointed, batch)
    report = autoremat.report(model)
    print(f"{len(batches)} lengths from {min(lengths)} to {max(lengths)}, {arguments.order}")
    print(f"captures {report.captures}, solves {report.solves}")
    print(f"autoremat {ours:.1f} s, checkpointing every block {theirs:.1f} s")
    passed = report.captures <= MOST_CAPTURES and report.solves <= MOST_SOLVES
    passed &= ours <= theirs + ALLOWED_SECONDS
    return int(not ((arguments.no_check or check(model, plain, batches, budget)) and passed))


def compiled(plain: nn.Module, batches: list[Batch], budget: int, races: int, rounds: int) -> bool:
    def optimized() -> nn.Module:
        return autoremat.optimize(copy.deepcopy(plain), budget, compile=True, outputs=["loss"])

    model, calls, peaks, error = optimized(), [], [], 0.0
    with mock.patch.object(compile_fx, "compile_fx_inner", wraps=compile_fx.compile_fx_inner) as fx:
        for batch in batches:
            fx.reset_mock()
            step(model, batch)
            calls.append(fx.call_count)
            found: list[torch.Tensor] = []
            peaks.append(meter.peak(lambda b=batch, f=found: f.extend(step(model, b))))
            pairs = zip(found, step(plain, batch), strict=True)
            error = max(error, *(((a - b).norm() / b.norm()).item() for a, b in pairs))
    compilations = sum(map(bool, calls))
    print(f"{len(batches)} lengths: {compilations} called Inductor, for {sum(calls)} segments")
    print(f"highest peak {max(peaks) / 2**20:.1f} MiB, budget {budget / 2**20:.1f} MiB")
    print(f"largest relative difference {error:.1e}", flush=True)
    ordered, ratios = sorted(batches, key=lambda batch: -batch["input_ids"].shape[1]), []
    for batch in (
        ordered[number * (len(ordered) - 1) // max(races - 1, 1)] for number in range(races)
    ):
        steps = {
            name: functools.partial(step, m, batch)
            for name, m in (("any", model), ("own", optimized()))
        }
        steps["own"]()
        seconds = meter.timed(steps, rounds)
        ratios.append(meter.Ratio.of(seconds["any"], seconds["own"]))
        print(f"| {batch['input_ids'].shape[1]} | {ratios[-1]} |", flush=True)
    is_fast = all(ratio.median <= MOST_SLOWDOWN for ratio in ratios)
    return is_fast and compilations <= MOST_COMPILATIONS and max(peaks) <= budget


def check(model: nn.Module, plain: nn.Module, batches: list[Batch], budget: int) -> bool:
    identical, peaks = 0, []
    for batch in batches:
        found: list[torch.Tensor] = []
        peaks.append(meter.peak(lambda b=batch, f=found: f.extend(step(model, b))))
        identical += all(map(torch.equal, found, step(plain, batch)))
    print(f"bit-identical {identical} of {len(batches)}")
    print(f"highest peak {max(peaks) / 2**20:.1f} MiB, budget {budget / 2**20:.1f} MiB")
    return identical == len(batches) and max(peaks) <= budget


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOREMAT_CACHE_DIR"] = folder
        sys.exit(main())
