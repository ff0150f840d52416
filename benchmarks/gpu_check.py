"""Can autoremat be trusted on this card? Answers in under 10 minutes, with no downloads.

    python benchmarks/gpu_check.py
    python tests/mock_gpu benchmarks/gpu_check.py    # on the mock GPU, which has no values
    python benchmarks/gpu_check.py --device cpu      # the last three parts, at toy size

lengths   changing lengths, padding and packing, under each kind of attention
budgets   the budget while planning, on a full card, and under the allocator's settings
features  kernels that write their inputs, Liger, experts, LSTMs, streams and CUDA graphs
trainers  TRL's SFT with the callback, and DDP and FSDP2 over NCCL on this one card
estimates the estimated times of products, attention and a step, beside measured ones
training  the budget (allocated and reserved), exactness, and generator replay
kernels   each against float64, and timed against eager, Inductor and a plain copy
race      a 1B Llama in bf16, against each alternative at that alternative's peak

The exit status is 1 if a check failed, and 2 if none did but time ran out for some.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import os
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Read as torch is imported.

import torch
from gpu_checks.budgets import budget_checks
from gpu_checks.common import Figures, Inapplicable, Setup, failure
from gpu_checks.estimates import estimate_checks
from gpu_checks.features import feature_checks
from gpu_checks.lengths import length_checks
from gpu_checks.operators import kernel_checks
from gpu_checks.trainers import trainer_checks
from gpu_checks.training import race_checks, training_checks

from autoremat.kernels import dispatch, ops

import mock_gpu

Row = dict[str, Any]
STATUSES = ("ok", "FAILED", "unchecked", "skipped", "no time")
ONLY_ON_CUDA = ("lengths", "budgets", "features", "trainers", "estimates")
PARTS = {
    "lengths": (length_checks, 0.17),
    "budgets": (budget_checks, 0.17),
    "features": (feature_checks, 0.13),
    "trainers": (trainer_checks, 0.12),
    "estimates": (estimate_checks, 0.05),
    "training": (training_checks, 0.12),
    "kernels": (kernel_checks, 0.12),
    "race": (race_checks, 0.12),
}
"""Each with its share of the time. What a part leaves goes to those after it."""


class OutOfTime(BaseException):
    """Not an `Exception`, so that nothing on the way takes it for a failure of its own."""


def attempt(check: Callable[[], Figures], deadline: float) -> tuple[str, Figures]:
    def interrupt(*_: object) -> None:
        raise OutOfTime

    if time.monotonic() >= deadline:
        return "no time", {}
    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", dispatch.KernelWarning)
            figures = check()
    except OutOfTime:
        return "no time", {}
    except Inapplicable as reason:
        return "skipped", {"because": str(reason)}
    except Exception as error:
        figures = failure(error)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return judged(figures)


def judged(figures: Figures) -> tuple[str, Figures]:
    """On the mock a check of values is never "ok", and no value or time is shown."""
    ok, values, times = figures.pop("ok"), figures.pop("values", {}), figures.pop("times", {})
    if not mock_gpu.is_active():
        right = values.pop("right", True)
        return "ok" if ok and right else "FAILED", figures | values | times
    if values:
        return "unchecked" if ok else "FAILED", figures | {"values": "not checked"}
    return "ok" if ok else "FAILED", figures


def run(
    setup: Setup, parts: list[str], seconds: float, progress: Callable[[str], None]
) -> Iterator[Row]:
    deadline, shares = time.monotonic(), sum(PARTS[part][1] for part in parts)
    for part in parts:
        checks, share = PARTS[part]
        deadline += seconds * share / shares
        interpret = part == "kernels" and os.environ.get("TRITON_INTERPRET") == "1"
        with dispatch.interpreted() if interpret else contextlib.nullcontext():
            for name, check in checks(setup):
                progress(f"{part}: {name}")
                status, figures = attempt(check, deadline)
                if setup.device == "cuda":
                    gc.collect()
                yield {"part": part, "check": name, "status": status, **figures}


@contextlib.contextmanager
def warnings_into(file: IO[bytes]) -> Iterator[Callable[[str], None]]:
    """Holds back stderr, so that the answer comes first. Yields a way to show a status line."""

    def progress(text: str) -> None:
        if os.isatty(terminal):
            os.write(terminal, f"\r\033[K{text}".encode())

    terminal = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield progress
    finally:
        progress("")
        os.dup2(terminal, 2)
        os.close(terminal)


def verdict(rows: list[Row], on_a_card: bool) -> str:
    def named(status: str) -> str:
        return "; ".join(row["check"] for row in rows if row["status"] == status)

    if named("FAILED"):
        return f"No. These checks failed: {named('FAILED')}."
    if not on_a_card:
        return "Not known. Nothing failed, but this is no real card."
    left_out = [part for part in PARTS if all(row["part"] != part for row in rows)]
    if missing := "; ".join(filter(None, [*left_out, named("no time")])):
        return f"Not known in full. Nothing failed, but these did not run: {missing}."
    skipped = named("skipped") and f" These do not apply here: {named('skipped')}."
    return f"Yes. Every check passed, values included.{skipped}"


def line(row: Row) -> str:
    apart = ("status", "part", "check", "traceback")
    figures = ((key, value) for key, value in row.items() if key not in apart)
    shown = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in figures)
    return f"{row['status']:10}{row['part']:10}{row['check']:29} {', '.join(shown)}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS)
    parser.add_argument("--minutes", type=float, default=9, help="what is left is not run")
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="use Inductor (default on a card)"
    )
    parser.add_argument("--log", type=Path, help="a file to append the rows to, as JSON lines")
    args = parser.parse_args(argv)
    parts = args.only or [p for p in PARTS if args.device == "cuda" or p not in ONLY_ON_CUDA]
    if args.device == "cpu" and set(parts) & set(ONLY_ON_CUDA):
        parser.error(f"{', '.join(ONLY_ON_CUDA)} need a CUDA device, or the mock of one")
    on_a_card = args.device == "cuda" and not mock_gpu.is_active()
    name, tokens = "CPU", 16
    if args.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no CUDA device. To try this script, pass --device cpu.")
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        name = torch.cuda.get_device_name()
    if on_a_card:
        memory = torch.cuda.get_device_properties(0).total_memory
        tokens = 2048 << sum(memory > gib * 2**30 for gib in (35, 70))
    compile = on_a_card if args.compile is None else args.compile

    setup, rows, start = Setup(args.device, compile, tokens, not on_a_card), [], time.monotonic()
    with tempfile.TemporaryFile() as held, warnings_into(held) as progress:
        for row in run(setup, parts, 60 * args.minutes, progress):
            rows.append(row)
            if args.log is not None:
                with args.log.open("a") as log:
                    print(json.dumps({"device": name, **row}), file=log)
        held.seek(0)
        warned = held.read().decode(errors="replace")
    statuses = [row["status"] for row in rows]
    print(f"Can I trust this card? {verdict(rows, on_a_card)}")
    print(f"{name}, torch {torch.__version__}. {ops.unavailable(args.device) or ''}".strip())
    counts = ", ".join(f"{statuses.count(kind)} {kind}" for kind in STATUSES)
    print(f"{counts}, in {time.monotonic() - start:.0f} s", "", *map(line, rows), sep="\n")
    for row in rows:
        if "traceback" in row:
            print(f"\n{row['check']}: {row['traceback']}", end="")
    sys.stdout.flush()
    print(warned and f"\nWarnings on the way:\n{warned}", end="", file=sys.stderr)
    return 1 if "FAILED" in statuses else 2 * ("no time" in statuses)


if __name__ == "__main__":
    sys.exit(main())
