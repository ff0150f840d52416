"""What the host spends on a step, in CPU time.

    python tests/mock_gpu benchmarks/host_time.py graph   # a 16-layer Llama at half its peak
    python tests/mock_gpu benchmarks/host_time.py tape    # the tape against checkpointing
    python benchmarks/host_time.py tiny                   # on the CPU, where kernels hardly count

The mock's kernels do nothing, so the process's CPU time is all the host's. Each selective policy
gives its peak to the tape as a budget. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers as hf
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import autoremat

import alternatives
import meter

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import mock_gpu
from mock_gpu import kit

Build = Callable[[], torch.nn.Module]
Stepper = Callable[[torch.nn.Module], meter.Step]

POLICIES = {"attention": alternatives.ATTENTION, "heavy": alternatives.HEAVY}


def checkpointed(model: torch.nn.Module, keep: list[object] | None) -> torch.nn.Module:
    contexts = functools.partial(create_selective_checkpoint_contexts, keep)
    for layer in model.model.layers:
        layer.forward = functools.partial(
            checkpoint,
            layer.forward,
            use_reentrant=False,
            context_fn=contexts if keep else noop_context_fn,
        )
    return model


def on_the_tape(model: torch.nn.Module, budget: int) -> torch.nn.Module:
    """A forward that asks for a tensor's address runs on the tape."""

    def peek(*_: object) -> None:
        torch.zeros(1).data_ptr()

    model.model.register_forward_pre_hook(peek)
    return autoremat.optimize(model, budget, exact=True, time_limit=2)


def against_plain(build: Build, stepper: Stepper, rounds: int) -> float:
    """The highest of autoremat's ratios."""
    steps = {
        "plain": stepper(build()),
        "checkpoint": stepper(checkpointed(build(), None)),
        "exact=True": stepper(autoremat.optimize(build(), "50%", exact=True, time_limit=2)),
        "default": stepper(autoremat.optimize(build(), "50%", time_limit=2)),
    }
    meter.timed(steps, 3, clock=time.process_time)
    seconds = meter.timed(steps, rounds, clock=time.process_time)
    ratios = {name: meter.Ratio.of(own, seconds["plain"]) for name, own in seconds.items()}
    print(f"{'':12}{'ms':>7}  over plain")
    for name, own in seconds.items():
        print(f"{name:12}{1e3 * statistics.median(own):7.1f}  {ratios[name]}")
    return max(ratios[name].median for name in ("exact=True", "default"))


def first_launch(build: Build, stepper: Stepper, rounds: int) -> float:
    """The share of the forward's Python that has passed when a module first finds a launch."""
    model, launches = autoremat.optimize(build(), "50%", time_limit=2), kit.counter("launches")
    marks: list[tuple[float, int]] = []

    def mark(*_: object) -> None:
        marks.append((time.process_time(), launches.value))

    for module in model.model.modules():
        module.register_forward_pre_hook(mark)
    model.lm_head.register_forward_hook(mark)
    step, shares = stepper(model), []
    for _ in range(rounds + 2):
        marks.clear()
        step()
        (start, before), end = marks[0], marks[-1][0]
        first = next((at for at, count in marks if count > before), end)
        shares.append((first - start) / (end - start))
    share = statistics.median(shares[2:])
    print(f"The first kernel is launched after {share:.0%} of the forward's Python.")
    return share


def tiny_llama() -> torch.nn.Module:
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(**sizes, **heads, num_hidden_layers=4, use_cache=False)
    return hf.LlamaForCausalLM(config)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", nargs="?", choices=["graph", "tape", "tiny"], default="tape")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args(argv)
    if args.what == "tiny":
        batch = dict.fromkeys(("input_ids", "labels"), torch.randint(128, (4, 32)))
        on_batch = functools.partial(alternatives.stepper, batch=batch)
        return int(against_plain(tiny_llama, on_batch, args.rounds) > 1.4)
    if not mock_gpu.is_active():
        parser.error(f"this needs the mock GPU: python tests/mock_gpu {sys.argv[0]}")
    build = functools.partial(kit.llama, args.layers, 1024)
    stepper = functools.partial(kit.text_step, length=2048)
    kit.warm_up()
    if args.what == "graph":
        ratio = against_plain(build, stepper, args.rounds)
        return int(first_launch(build, stepper, args.rounds) > 0.2 or ratio > 1.4)
    return int(against_checkpointing(build, stepper, args.rounds) > 1)


def against_checkpointing(build: Build, stepper: Stepper, rounds: int) -> float:
    steps = {"plain": stepper(build()), "checkpoint": stepper(checkpointed(build(), None))}
    for name, keep in POLICIES.items():
        theirs = steps[f"selective {name}"] = stepper(checkpointed(build(), keep))
        theirs()
        budget = meter.peak(theirs, "cuda")
        steps[f"optimize, as {name}"] = stepper(on_the_tape(build(), budget))
    peaks = {name: [meter.peak(step, "cuda") for _ in range(3)][-1] for name, step in steps.items()}
    times = meter.timed(steps, rounds, clock=time.process_time)
    print(f"{'':24}{'MiB':>6}{'launches':>10}{'ms':>7}  over its selective policy")
    worst = 0.0
    for name, step in steps.items():
        seconds, launches = statistics.median(times[name]), kit.count("launches", step)
        row = f"{name:24}{peaks[name] / kit.MIB:6.0f}{launches:10}{1e3 * seconds:7.0f}"
        if policy := name.partition(" as ")[2]:
            ratio = meter.Ratio.of(times[name], times[f"selective {policy}"])
            row, worst = f"{row}  {ratio}", max(worst, ratio.median)
        print(row)
    return worst


if __name__ == "__main__":
    sys.exit(main())
