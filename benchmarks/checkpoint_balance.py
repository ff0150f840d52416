"""The planner's pipeline split against the even ones, for a model with a large vocabulary.

    python benchmarks/checkpoint_balance.py

Each stage's forward and backward pass of one micro-batch is timed alone, with no communication.
It exits non-zero unless the balanced split's slowest stage is the fastest.
"""

from __future__ import annotations

import itertools
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

from autoremat.distributed import PipelineLayout

VOCABULARY, WIDTH, BLOCKS, TOKENS = 32000, 256, 30, 512
PP, ROUNDS = 4, 7

torch.manual_seed(0)
IDS = torch.randint(VOCABULARY, (1, TOKENS))
LAYERS = [
    nn.Embedding(VOCABULARY, WIDTH),
    *(
        nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, "gelu", batch_first=True)
        for _ in range(BLOCKS)
    ),
    nn.Linear(WIDTH, VOCABULARY, bias=False),
]


def loss_fn(logits: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), IDS.flatten())


def chunks(layout: PipelineLayout) -> list[range]:
    return [layout.chunks(rank)[0] for rank in range(PP)]


def stage(chunk: range) -> Callable[[], float]:
    module = nn.Sequential(*LAYERS[chunk.start : chunk.stop])
    given = torch.randn(1, TOKENS, WIDTH, requires_grad=True) if chunk.start else IDS
    gradient = torch.randn(1, TOKENS, WIDTH)

    def seconds() -> float:
        module.zero_grad()
        start = time.perf_counter()
        if chunk.stop == len(LAYERS):
            loss_fn(module(given)).backward()
        else:
            module(given).backward(gradient)
        return time.perf_counter() - start

    return seconds


def show(name: str, layout: PipelineLayout, seconds: list[float]) -> float:
    times = " ".join(f"{1e3 * each:4.0f}" for each in seconds)
    print(f"{name:9} {layout.boundaries!s:22} {times}   slowest {1e3 * max(seconds):4.0f} ms")
    return max(seconds)


def main() -> int:
    layouts = {m: PipelineLayout(layers=len(LAYERS), pp=PP, method=m) for m in ("uniform", "layer")}
    start = time.perf_counter()
    layouts["balanced"] = PipelineLayout.balanced(LAYERS, None, (IDS,), pp=PP, loss_fn=loss_fn)
    print(f"Balancing took {time.perf_counter() - start:.1f} s. Measured milliseconds by stage:")
    stages = {c: stage(c) for c in itertools.chain(*map(chunks, layouts.values()))}
    rounds = [{chunk: run() for chunk, run in stages.items()} for _ in range(ROUNDS + 1)][1:]
    slowest = {
        name: show(name, layout, [statistics.median(r[c] for r in rounds) for c in chunks(layout)])
        for name, layout in layouts.items()
    }

    return int(slowest["balanced"] >= min(slowest["uniform"], slowest["layer"]))


if __name__ == "__main__":
    sys.exit(main())
