"""What the host spends on a step: the tape against checkpointing, on a 16-layer Llama.

    python tests/mock_gpu benchmarks/host_time.py

The mock's kernels do nothing, so the process's CPU time is all the host's. Each selective policy
gives its peak to the tape as a budget. The exit status is 1 if the tape takes longer than one.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import time

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import autoremat

import alternatives
import meter
import mock_gpu
from mock_gpu import kit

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
    """A forward that hands a tensor to NumPy cannot be captured."""

    def peek(*_: object) -> None:
        torch.zeros(1).numpy()

    model.model.register_forward_pre_hook(peek)
    return autoremat.optimize(model, budget, exact=True, time_limit=2)


def cpu_seconds(step: meter.Step) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args(argv)
    if not mock_gpu.is_active():
        parser.error(f"this needs the mock GPU: python tests/mock_gpu {sys.argv[0]}")
    build = functools.partial(kit.llama, args.layers, 1024)
    stepper = functools.partial(kit.text_step, length=2048)
    kit.warm_up()
    steps = {"plain": stepper(build()), "checkpoint": stepper(checkpointed(build(), None))}
    for name, keep in POLICIES.items():
        theirs = steps[f"selective {name}"] = stepper(checkpointed(build(), keep))
        theirs()
        budget = meter.peak(theirs, "cuda")
        steps[f"optimize, as {name}"] = stepper(on_the_tape(build(), budget))
        steps[f"within, as {name}"] = autoremat.within(budget, time_limit=2)(stepper(build()))
    peaks = {name: [meter.peak(step, "cuda") for _ in range(3)][-1] for name, step in steps.items()}
    rounds = [{name: cpu_seconds(s) for name, s in steps.items()} for _ in range(args.rounds)]
    print(f"{'':24}{'MiB':>6}{'launches':>10}{'ms':>7}  over its selective policy")
    worst = 0.0
    for name, step in steps.items():
        seconds, launches = statistics.median(r[name] for r in rounds), kit.count("launches", step)
        row = f"{name:24}{peaks[name] / kit.MIB:6.0f}{launches:10}{1e3 * seconds:7.0f}"
        if policy := name.partition(" as ")[2]:
            ratio = statistics.median(r[name] / r[f"selective {policy}"] for r in rounds)
            row, worst = f"{row}  {ratio:.2f}", max(worst, ratio)
        print(row)
    return int(worst > 1)


if __name__ == "__main__":
    sys.exit(main())
