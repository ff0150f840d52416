"""Fine-tunes a causal language model on a text file, within a memory budget.

python examples/finetune_lm.py README.md --budget 50% --compile
"""

from __future__ import annotations

import argparse
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import autoremat


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` allocates, read from the allocator itself."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        work()
    events = run.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in changes))


def read_tokens(path: Path, model: str, length: int) -> torch.Tensor:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {str(path)!r} as UTF-8 text: {error}") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < length:
        raise SystemExit(f"{str(path)!r} has {len(tokens)} tokens. Lower --length, now {length}.")
    return tokens


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--budget", default="50%", help='such as "50%%", "600MiB" or "min"')
    parser.add_argument("--compile", action="store_true", help="run through Inductor")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="tokens in each sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    device = torch.device(args.device)
    windows = read_tokens(args.text, args.model, args.length).unfold(0, args.length, 1)
    # On a GPU, transformers would otherwise download kernels from the Hub and run them.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, use_kernels=False)
    model.to(device).train()
    print(f"Training {args.model} on {device}", flush=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    autoremat.optimize(model, args.budget, outputs=["loss"], compile=args.compile)

    def forward_and_backward(ids: torch.Tensor) -> float:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.item()

    def batch() -> torch.Tensor:
        return windows[torch.randint(len(windows), (args.batch,))].to(device)

    for step in range(args.steps):
        start = time.perf_counter()
        loss = forward_and_backward(batch())
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss:.3f} ({time.perf_counter() - start:.1f} s)", flush=True)

    ids = batch()
    peak = peak_bytes(lambda: forward_and_backward(ids), device)
    report = autoremat.report(model)
    print(f"\n{report}\n")
    print(
        f"measured peak {peak / 2**20:.1f} MiB, budget {report.budget / 2**20:.1f} MiB, "
        f"plain PyTorch (predicted) {report.unplanned_peak / 2**20:.1f} MiB"
    )


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        train(arguments())
    except (autoremat.BudgetError, OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
