"""Trains many public architectures beside plain PyTorch, and prints the support table.

    python benchmarks/sweep.py                     # everything whose library is installed
    python benchmarks/sweep.py --only 'timm|gpt'

Each model is optimized twice, and takes optimizer steps on different batches. With `exact=True` at
the minimum budget, every bit must match. With the default options at 60% of plain PyTorch's
measured peak, on batches of three sizes, results must match to rounding. The exit status is
1 if a result differs, a peak is over its budget, or anything is raised, a `BudgetError` too.
"""

from __future__ import annotations

import argparse
import copy
import gc
import importlib.util
import random
import re
import sys
import traceback
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from architectures import ARCHITECTURES, Architecture, Batch
from torch import nn

import autoremat

import meter

SHARE = 0.6
ROUNDING = 1e-4
"""The error allowed without `exact=True`, over the largest entry of any tensor of its kind."""

Results = dict[str, torch.Tensor | None]


@dataclass(frozen=True)
class Trial:
    """One optimized model against its plain twin."""

    report: autoremat.PlanReport
    peak: int
    over_budget: bool
    error: float
    """The largest relative difference from plain PyTorch, over all steps."""


@dataclass(frozen=True)
class Row:
    name: str
    eager_peak: int
    lowest: Trial
    default: Trial | None
    """None if the share was refused."""

    @property
    def is_right(self) -> bool:
        close = self.default is None or self.default.error <= ROUNDING
        over = any(trial.over_budget for trial in (self.lowest, self.default) if trial)
        return self.lowest.error == 0 and close and not over

    def __str__(self) -> str:
        lowest, default = self.lowest, self.default
        exact = f"DIFFERENT ({lowest.error:.0e})" if lowest.error else "identical"
        fitted = "refused"
        if default is not None:
            fitted = "equal to rounding" if default.error else "identical"
            fitted = fitted if default.error <= ROUNDING else f"DIFFERENT ({default.error:.0e})"
            fitted += ", OVER BUDGET" * default.over_budget
        cells = (
            self.name,
            "tape" if lowest.report.opaque else "graph",
            exact + ", OVER BUDGET" * lowest.over_budget,
            f"{lowest.peak / self.eager_peak:.0%}",
            fitted,
            str(default.report.captures) if default else "",
        )
        return f"| {' | '.join(cells)} |"


def step(model: nn.Module, batch: Batch, seed: int) -> torch.Tensor:
    """Holds the outputs to the end, as a budget assumes."""
    for seeder in (torch.manual_seed, random.seed, np.random.seed):
        seeder(seed)
    output = model(**batch) if isinstance(batch, dict) else model(*batch)
    loss = getattr(output, "loss", None)
    if loss is None:
        prediction = output if isinstance(output, torch.Tensor) else output[0]
        loss = nn.functional.mse_loss(prediction, torch.ones(()).expand_as(prediction))
    loss.backward()
    return loss.detach()


def results(model: nn.Module, batch: Batch, seed: int) -> Results:
    model.zero_grad()
    return _left(model, step(model, batch, seed))


def measured_results(model: nn.Module, batch: Batch, seed: int) -> tuple[Results, int]:
    model.zero_grad()
    losses = []
    measured = meter.peak(lambda: losses.append(step(model, batch, seed)))
    return _left(model, losses[0]), measured


def _left(model: nn.Module, loss: torch.Tensor) -> Results:
    found: Results = {"loss": loss, "generator": torch.get_rng_state()}
    found |= {f"gradient {name}": p.grad for name, p in model.named_parameters()}
    return found | {f"buffer {name}": b.clone() for name, b in model.named_buffers()}


def peak(model: nn.Module, batch: Batch, seed: int) -> int:
    model.zero_grad()
    return meter.peak(lambda: step(model, batch, seed))


def difference(ours: Results, plain: Results) -> float:
    gradients = [t for name, t in plain.items() if t is not None and name.startswith("gradient")]
    gradient_scale = max(float(t.abs().max()) for t in gradients)
    worst = 0.0
    for name, theirs in plain.items():
        mine = ours[name]
        if mine is None or theirs is None or not theirs.is_floating_point():
            same = mine is theirs or (None not in (mine, theirs) and torch.equal(mine, theirs))
            worst = worst if same else np.inf
        elif not torch.equal(mine, theirs):
            scale = gradient_scale if name.startswith("gradient") else float(theirs.abs().max())
            error = (mine - theirs).abs().max() / scale
            worst = max(worst, float(error.nan_to_num(np.inf)))
    return worst


def trial(plain: nn.Module, batches: list[Batch], budget: int | str, **options: Any) -> Trial:
    plain = copy.deepcopy(plain)
    model = autoremat.optimize(copy.deepcopy(plain), budget, **options)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
    highest, error, over = 0, 0.0, False
    for seed, batch in enumerate(batches):
        ours, first = measured_results(model, batch, seed)
        error = max(error, difference(ours, results(plain, batch, seed)))
        # The minimum is that of a plan, which a first step on the tape does not have yet.
        over |= isinstance(budget, int) and first > budget
        measured = peak(model, batch, seed)
        highest, over = max(highest, measured), over or measured > autoremat.report(model).budget
        optimizer.step()
        model.load_state_dict(plain.state_dict())
    return Trial(autoremat.report(model), highest, over, error)


def examine(architecture: Architecture, time_limit: float, quick: bool = False) -> Row:
    """If `quick`, each trial has one batch."""
    torch.manual_seed(0)
    model, draw = architecture.build()
    model.train()
    same, smaller = ([draw(0)], []) if quick else ([draw(0), draw(0)], [draw(1), draw(2)])
    eager = max(peak(model, batch, seed) for seed, batch in enumerate(same))
    model.zero_grad()
    options = {"outputs": architecture.outputs, "time_limit": time_limit}
    lowest = trial(model, same, "min", exact=True, **options)
    try:
        default = trial(model, [same[0], *smaller], int(SHARE * eager), **options)
    except autoremat.BudgetError:
        default = None
    return Row(architecture.name, eager, lowest, default)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="a regular expression for the names to run")
    parser.add_argument("--time-limit", type=float, default=0.5, help="seconds for each solve")
    parser.add_argument("--verbose", action="store_true", help="show warnings")
    arguments = parser.parse_args()
    chosen = [a for name, a in ARCHITECTURES.items() if re.search(arguments.only, name)]
    missing = {a.library for a in chosen if importlib.util.find_spec(a.library) is None}
    chosen = [a for a in chosen if a.library not in missing]
    if missing:
        print(f"Left out, as not installed: {', '.join(sorted(missing))}", file=sys.stderr)
    if not chosen:
        parser.error(f"nothing to run for --only {arguments.only!r}")
    if not arguments.verbose:
        warnings.simplefilter("ignore")
    print(f"| Model | Runs as | `exact=True` | Lowest peak | Defaults, {SHARE:.0%} | Captures |")
    print("|---|---|---|---|---|---|")
    rows = []
    gc.freeze()
    for architecture in chosen:
        try:
            rows.append(examine(architecture, arguments.time_limit))
            print(rows[-1], flush=True)
        except Exception as error:
            traceback.print_exc()
            print(f"| {architecture.name} | FAILED: {type(error).__name__} | | | | |", flush=True)
    right = sum(row.is_right for row in rows)
    fit = sum(row.is_right and row.default is not None for row in rows)
    print(f"\n{right} of {len(chosen)} are right, and {fit} fit in {SHARE:.0%} of the plain peak.")
    return int(fit < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
