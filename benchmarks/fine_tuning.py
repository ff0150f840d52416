"""Ordinary training runs on CUDA, with random weights: do they stay within their budgets?

    python benchmarks/fine_tuning.py                      # on a card
    python tests/mock_gpu benchmarks/fine_tuning.py       # on the mock GPU
    python tests/mock_gpu benchmarks/fine_tuning.py llama --cards 24

llama              Llama-3-8B's shape with LoRA in bf16, on padded batches of changing lengths,
                   under the budget "auto", once for each size of card
moe, vit, resnet   four layers of Qwen3-30B-A3B, ViT-B/16 and ResNet-50, at half their peaks

The exit status is 1 if a run fails, goes over its budget, or is captured more than three times.
"""

from __future__ import annotations

import argparse
import functools
import gc
import random
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers as hf
from gpu_checks.common import MIB, card_of
from torch import nn

import autoremat
from autoremat.kernels.dispatch import KernelWarning

from mock_gpu import kit

Batch = dict[str, Any]
MOST_CAPTURES = 3


@dataclass(frozen=True)
class Run:
    steps: int
    captures: int
    solves: int
    worst: float
    """The highest of each step's peak over its budget. Steps that plan count too."""
    variants: tuple[str, ...]
    untraced: int

    @property
    def passed(self) -> bool:
        return self.worst <= 1 and self.captures <= MOST_CAPTURES

    def __str__(self) -> str:
        return (
            f"{self.steps} steps, {self.captures} captures, {self.solves} solves, "
            f"worst peak {self.worst:.3f} of its budget, {self.untraced} untraced modules, "
            f"variants: {', '.join(self.variants) or 'none'}"
        )


def llama(tiny: bool) -> nn.Module:
    classes, width, inner, layers = (8192, 256, 896, 2) if tiny else (128256, 4096, 14336, 32)
    heads = width // 128
    config = hf.LlamaConfig(
        vocab_size=classes, hidden_size=width, intermediate_size=inner, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=max(heads // 4, 1),
        max_position_embeddings=8192, use_cache=False,
    )  # fmt: skip
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))


def padded_batches(count: int, rows: int, longest: int, classes: int) -> Iterator[Batch]:
    """The longest batch comes halfway, when plans for shorter ones are in place."""
    draw = random.Random(0)
    for index in range(count):
        length = longest if index == count // 2 else draw.randint(longest // 16, longest)
        ends = [length, *(draw.randrange(length // 4, length) for _ in range(rows - 1))]
        mask = (torch.arange(length) < torch.tensor(ends)[:, None]).cuda()
        ids = torch.randint(classes, mask.shape, device="cuda")
        labels = ids.masked_fill(~mask, -100)
        yield {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def moe(tiny: bool) -> tuple[nn.Module, Batch]:
    classes, width, layers, experts = (8192, 256, 1, 8) if tiny else (151936, 2048, 4, 128)
    config = hf.Qwen3MoeConfig(
        vocab_size=classes, hidden_size=width, num_hidden_layers=layers, head_dim=128,
        num_attention_heads=width // 64, num_key_value_heads=4, num_experts=experts,
        num_experts_per_tok=2 if tiny else 8, moe_intermediate_size=3 * width // 8, use_cache=False,
    )  # fmt: skip
    ids = torch.randint(classes, (2, 4096))
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, {"input_ids": ids, "labels": ids}


def vit(tiny: bool) -> tuple[nn.Module, Batch]:
    config = hf.ViTConfig(num_hidden_layers=4 if tiny else 12, num_labels=1000)
    with torch.device("cpu"):  # The mock cannot draw its truncated normal.
        model = hf.ViTForImageClassification(config)
    return model.cuda(), _images()


def resnet(tiny: bool) -> tuple[nn.Module, Batch]:
    config = hf.ResNetConfig(depths=[2, 1, 1, 1] if tiny else [3, 4, 6, 3], num_labels=1000)
    return hf.ResNetForImageClassification(config), _images()


def _images() -> Batch:
    return {"pixel_values": torch.randn(128, 3, 224, 224), "labels": torch.randint(1000, (128,))}


HALVED = {build.__name__: build for build in (moe, vit, resnet)}


def step_peak(model: nn.Module, batch: Batch) -> float:
    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()

    return kit.peak(step) * MIB


def train(model: nn.Module, batches: Iterable[Batch], verbose: bool = False) -> Run:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    shares, variants = [], set()
    for batch in batches:
        start, peak = time.perf_counter(), step_peak(model, batch)
        report = autoremat.report(model)
        optimizer.step()
        optimizer.zero_grad()
        shares.append(peak / report.budget)
        variants.update(report._variant)
        if verbose:
            print(
                f"  {[*next(iter(batch.values())).shape]}: {peak / MIB:.0f} of "
                f"{report.budget / MIB:.0f} MiB, {report.captures} captures, {report.solves} "
                f"solves, {time.perf_counter() - start:.1f} s",
                flush=True,
            )
    counts = len(shares), report.captures, report.solves
    return Run(*counts, max(shares), tuple(sorted(variants)), len(report.opaque))


def fine_tune(gib: float, args: argparse.Namespace) -> Run:
    with card_of(int(gib * 2**30)), kit.masks_have_padding():
        model = llama(args.tiny).train()
        autoremat.optimize(model, "auto", outputs=["loss"], **_options(args))
        batches = padded_batches(args.batches, args.rows, args.longest, model.config.vocab_size)
        return train(model, batches, args.verbose)


def halve(name: str, args: argparse.Namespace) -> Run:
    with torch.device("cuda"), kit.masks_have_padding():
        model, batch = HALVED[name](args.tiny)
    model.train()
    for _ in range(2):  # The first step also allocates the libraries' workspaces.
        plain = step_peak(model, batch)
        model.zero_grad()
    autoremat.optimize(model, int(plain / 2), outputs=["loss"], **_options(args))
    return train(model, [batch] * 3, args.verbose)


def _options(args: argparse.Namespace) -> dict[str, float]:
    return {} if args.time_limit is None else {"time_limit": args.time_limit}


def arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", help="llama, moe, vit or resnet (default: all)")
    parser.add_argument("--cards", type=float, nargs="+", default=[24, 80], metavar="GIB")
    parser.add_argument("--batches", type=int, default=50)
    parser.add_argument("--rows", type=int, default=2, help="sequences in a batch")
    parser.add_argument("--longest", type=int, default=8192, help="tokens in a sequence")
    parser.add_argument("--time-limit", type=float, help="seconds for each solve")
    parser.add_argument("--tiny", action="store_true", help="few layers, and narrow ones")
    parser.add_argument("--verbose", action="store_true", help="print each step")
    args = parser.parse_args(argv)
    if unknown := set(args.models) - {"llama", *HALVED}:
        parser.error(f"no model is called {unknown.pop()!r}")
    if min(args.batches, args.rows) < 1 or args.longest < 64:
        parser.error("there must be a batch and a row, and --longest must be 64 or more")
    if not torch.cuda.is_available():
        parser.error(f"torch finds no CUDA device. Try: python tests/mock_gpu {sys.argv[0]}")
    return args


def runs(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], Run]]]:
    for name in args.models or ["llama", *HALVED]:
        if name == "llama":
            for gib in args.cards:
                yield f"llama on {gib:g} GiB", functools.partial(fine_tune, gib, args)
        else:
            yield f"{name} at half its peak", functools.partial(halve, name, args)


def main(argv: list[str] | None = None) -> int:
    args, failed = arguments(argv), False
    warnings.simplefilter("error", KernelWarning)  # A reference must not stand in for a kernel.
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for title, run in runs(args):
        torch.manual_seed(0)
        try:
            found = run()
            passed, text = found.passed, str(found)
        except Exception as error:
            traceback.print_exc()
            passed, text = False, type(error).__name__
        print(f"{'ok' if passed else 'FAILED':8}{title}: {text}", flush=True)
        failed |= not passed
        gc.collect()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
