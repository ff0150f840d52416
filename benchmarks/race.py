"""Peak, FLOPs and step time of autoremat beside the alternatives, each over plain PyTorch's.

    python benchmarks/race.py llama --exact 50% 25% min --compiled 50% --only checkpoint

    python benchmarks/race.py llama --tape 50% 25% --only 'checkpoint 75' --match tape
    python benchmarks/race.py llama_long --only 'by hand' --match --all-outputs

With --match, autoremat is also given the peak that each alternative reached. --tape is --exact for
a model that cannot be captured, and its row is of the third step. The rows are Markdown.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import autoremat

import alternatives
import meter
import workloads

MODES: dict[str, dict[str, bool]] = {
    "exact": {"exact": True},
    "tape": {"exact": True},
    "default": {},
    "compiled": {"compile": True},
}
HEADER = """\
| Workload | Setting | Peak | FLOPs | Step time | Predicted | Over the row above |
|---|---|--:|--:|---|--:|---|"""


class Race:
    def __init__(self, name: str, device: str, rounds: int, all_outputs: bool = False) -> None:
        self._outputs = None if all_outputs else ["loss"]
        self._name, self._device, self._rounds = name, device, rounds
        work = self._build()
        self._eager = alternatives.stepper(work.model, work.batch)
        self._expected = _results(work)
        self._base = meter.read(self._eager, device)
        self._waiting: dict[str, tuple[meter.Step, dict[str, Any], str | None]] = {}
        _note(f"{name}: {self._base.peak / 2**20:.0f} MiB, {self._base.flops / 1e9:.0f} GFLOP")

    def ours(self, mode: str, budget: str | int) -> tuple[meter.Step, dict[str, Any]]:
        work = self._build()
        if mode == "tape":
            return self._taped(work, budget)
        start = time.perf_counter()
        autoremat.optimize(work.model, budget, outputs=self._outputs, **MODES[mode])
        step = alternatives.stepper(work.model, work.batch)
        results = _results(work)
        first_step = time.perf_counter() - start
        error = _error(results, self._expected)
        report, row = autoremat.report(work.model), self._read(step)
        if row["bytes"] > report.budget:
            raise SystemExit(f"{row['bytes']} bytes were used, over the budget of {report.budget}")
        return step, row | {
            "peak/predicted": row["bytes"] / report.predicted_peak,
            "predicted time": 1 + report.overhead - report.saving,
            "first step s": first_step,
            "error": error,
        }

    def _taped(
        self, work: workloads.Workload, budget: str | int
    ) -> tuple[meter.Step, dict[str, Any]]:
        """A share is given in bytes, so that the first step has a figure to be held to."""
        if isinstance(budget, str) and budget.endswith("%"):
            budget = int(float(budget[:-1]) / 100 * self._base.peak)
        work.blocks[0].register_forward_pre_hook(_peek)
        autoremat.optimize(work.model, budget, outputs=self._outputs, **MODES["tape"])
        plain, peaks, error = self._build(), [], 0.0
        for _ in range(2):  # The first follows the online rule, and the second a plan.
            results = _results(work, lambda step: peaks.append(meter.peak(step, self._device)))
            error = max(error, _error(results, _results(plain)))
        step = alternatives.stepper(work.model, work.batch)
        row, report = self._read(step), autoremat.report(work.model)
        if not report.opaque:
            raise SystemExit("The model was captured.")
        worst = max(*peaks, row["bytes"]) / report.budget
        return step, row | {"worst peak/budget": worst, "error": error}

    def alternative(self, name: str) -> tuple[meter.Step, dict[str, Any]]:
        step = alternatives.SETTINGS[name](self._build())
        step()
        return step, self._read(step)

    def enter(
        self, name: str, step: meter.Step, row: dict[str, Any], rival: str | None = None
    ) -> None:
        _note(f"  {name}: " + ", ".join(f"{key} {value:.3g}" for key, value in row.items()))
        self._waiting[name] = step, row, rival

    def finish(self) -> None:
        """Time all that have entered, in the same rounds as eager."""
        steps = {name: step for name, (step, _, _) in self._waiting.items()}
        seconds = meter.timed({"eager": self._eager, **steps}, self._rounds, self._device)
        for name, (_, row, rival) in self._waiting.items():
            own, over = (
                meter.Ratio.of(seconds[name], seconds[base]) if base and self._rounds else None
                for base in ("eager", rival)
            )
            peak, flops, predicted = (
                format(row[key], spec) if key in row else ""
                for key, spec in (("peak", ".3f"), ("flops", ".2f"), ("predicted time", ".2f"))
            )
            shown = "autoremat " + name.split()[1] + " at that peak" if rival else name
            cells = self._name, shown, peak, flops, own or "", predicted, over or ""
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
        self._waiting.clear()

    def _read(self, step: meter.Step) -> dict[str, Any]:
        got, base = meter.read(step, self._device), self._base
        flops = {"flops": got.flops / base.flops} if base.flops else {}
        return {"bytes": got.peak, "peak": got.peak / base.peak, **flops}

    def _build(self) -> workloads.Workload:
        work = workloads.build(self._name)
        work.model.to(self._device)
        work.batch = {key: tensor.to(self._device) for key, tensor in work.batch.items()}
        return work


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _peek(*_: object) -> None:
    """A forward that asks for a tensor's address runs on the tape."""
    torch.zeros(1).data_ptr()


def _results(
    work: workloads.Workload, run: Callable[[meter.Step], object] = lambda step: step()
) -> list[torch.Tensor]:
    """The loss, gradients, buffers and generator state of a step."""
    torch.manual_seed(1)
    losses = []

    def step() -> None:
        losses.append(work.model(**work.batch).loss)
        losses[0].backward()

    run(step)
    [loss] = losses
    gradients = [weight.grad for weight in work.model.parameters() if weight.requires_grad]
    work.model.zero_grad()
    buffers = [buffer.clone() for buffer in work.model.buffers()]
    state = torch.cuda.get_rng_state() if loss.is_cuda else torch.get_rng_state()
    return [loss.detach(), state, torch.cat([g.flatten() for g in gradients]), *buffers]


def _error(results: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative difference in norm. Zero only if every bit is the same."""
    pairs = ((a.double(), b.double()) for a, b in zip(results, expected, strict=True))
    return max(0.0 if a.equal(b) else ((a - b).norm() / b.norm()).item() for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    for mode in MODES:
        parser.add_argument(f"--{mode}", nargs="*", default=[], metavar="BUDGET")
    parser.add_argument("--only", default="", help="a regular expression over the alternatives")
    parser.add_argument("--match", nargs="?", const="default", choices=MODES, metavar="MODE")
    parser.add_argument("--times", type=float, default=1.0, help="that peak, for --match")
    parser.add_argument("--all-outputs", action="store_true", help="leave out outputs=['loss']")
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds; 0 skips timing")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    race = Race(args.workload, args.device, args.rounds, args.all_outputs)
    _note(HEADER)
    asked = [(mode, budget) for mode in MODES for budget in getattr(args, mode)]
    if not asked and not args.match:
        asked = [("default", "50%"), ("default", "25%"), ("compiled", "50%")]
    for mode, budget in asked:
        race.enter(f"autoremat {mode} {budget}", *race.ours(mode, budget))
    has_compiled = False
    for name in alternatives.SETTINGS:
        applies = name != "by hand" or args.workload in alternatives.BY_HAND
        applies &= name != "GradCache" or args.workload == "clip"
        if not (applies and re.search(args.only, name)):
            continue
        if "inductor" in name:
            if has_compiled:  # Each discards the code of the one before.
                race.finish()
            has_compiled = True
        step, row = race.alternative(name)
        race.enter(name, step, row)
        if args.match:
            mode = "compiled" if "inductor" in name else args.match
            budget = int(args.times * row["bytes"])
            race.enter(f"autoremat {mode} as {name}", *race.ours(mode, budget), name)
    race.finish()


if __name__ == "__main__":
    main()
