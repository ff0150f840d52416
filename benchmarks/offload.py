"""What offload changes just above a workload's least peak, on the CPU with a folder.

    python benchmarks/offload.py llama gpt2 --rounds 15
    python benchmarks/offload.py --estimate    # Llama-3-8B's shape on an H100, from its data sheet

The budget is 1.09 of the least peak without offload, and both plans have `exact=True`. Figures
are over plain PyTorch's. The exit status is 1 if a bit differs or a step is over budget.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile

import torch

import autoremat

import alternatives
import meter
import shapes
import workloads

_ABOVE = 1.09


def first_step(work: workloads.Workload) -> tuple[list[torch.Tensor], int]:
    torch.manual_seed(1)
    peak = meter.peak(lambda: work.model(**work.batch).loss.backward())
    found = [p.grad for p in work.model.parameters()] + [b.clone() for b in work.model.buffers()]
    work.model.zero_grad()
    return found, peak


def compare(name: str, folder: str, rounds: int) -> bool:
    plain = workloads.build(name)
    options = {"exact": True, "outputs": ["loss"]}
    budget = int(_ABOVE * autoremat.plan(plain.model, "min", plain.batch, **options).budget)
    expected, _ = first_step(plain)
    eager = alternatives.stepper(plain.model, plain.batch)
    base, passed = meter.read(eager), True
    for offload in (False, autoremat.Offload(folder=folder)):
        work = workloads.build(name)
        autoremat.optimize(work.model, budget, offload=offload, **options)
        found, first_peak = first_step(work)
        step, report = alternatives.stepper(work.model, work.batch), autoremat.report(work.model)
        got, is_same = meter.read(step), all(map(torch.equal, found, expected))
        peak = max(got.peak, first_peak)
        passed &= is_same and peak <= budget
        times = meter.race({"eager": eager, "ours": step}, rounds) if rounds else {}
        print(
            f"{name:12} offload {bool(offload)!s:5}  budget {budget / base.peak:.3f}  peak "
            f"{peak / base.peak:.3f}  flops {got.flops / base.flops:.3f}  folder "
            f"{report.host_peak / base.peak:.3f}  predicted time {1 + report.overhead:.2f}  "
            f"{'identical' if is_same else 'DIFFERENT'}"
            + (f"  time {times['ours']:.2f}" if times else ""),
            flush=True,
        )
    return passed


def estimate() -> None:
    model, batch = shapes.llama3()
    options = {"hardware": "h100", "outputs": ["loss"]}
    roomy = autoremat.plan(model, "100%", batch, exact=True, **options)
    rival = roomy._ledger.record.checkpointing
    print(f"checkpointing: {rival.peak / 2**30:.2f} GiB, adds {rival.overhead:.1%}", flush=True)
    for exact in (True, False):
        for offload in (False, True):
            report = autoremat.plan(
                model, rival.peak, batch, exact=exact, offload=offload, **options
            )
            print(
                f"exact {exact!s:5} offload {offload!s:5} adds {report.overhead:.1%}, bound "
                f"{report.lower_bound:.1%}, fusing saves {report.saving:.1%}, host "
                f"{report.host_peak / 2**30:.1f} GiB",
                flush=True,
            )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", default=["llama", "llama_vocab", "gpt2", "vit", "resnet"]
    )
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds; 0 skips timing")
    parser.add_argument("--estimate", action="store_true")
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if args.estimate:
        estimate()
        return 0
    with tempfile.TemporaryDirectory() as folder:
        passed = [compare(name, folder, args.rounds) for name in args.names]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
