"""Check autoremat on a CUDA machine, in under 8 minutes and with no downloads.

    python benchmarks/gpu_check.py
    python benchmarks/gpu_check.py --device cpu      # the same steps at toy size

kernels   each against float64, and timed against eager, Inductor and a plain copy
training  the budget (allocated and reserved), exactness, and generator replay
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
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Read as torch is imported.

import torch
from gpu_checks.common import Figures, Setup
from gpu_checks.operators import kernel_checks
from gpu_checks.training import race_checks, training_checks

from autoremat.kernels import dispatch, ops

PARTS = {
    "kernels": (kernel_checks, 0.3),
    "training": (training_checks, 0.25),
    "race": (race_checks, 0.45),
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
    except Exception as error:
        traceback.print_exc()
        return "FAILED", {"error": f"{type(error).__name__}: {str(error)[:300]}"}
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return "ok" if figures.pop("ok") else "FAILED", figures


def run(setup: Setup, parts: list[str], seconds: float) -> Iterator[dict[str, Any]]:
    deadline, shares = time.monotonic(), sum(PARTS[part][1] for part in parts)
    for part in parts:
        checks, share = PARTS[part]
        deadline += seconds * share / shares
        interpret = part == "kernels" and os.environ.get("TRITON_INTERPRET") == "1"
        with dispatch.interpreted() if interpret else contextlib.nullcontext():
            for name, check in checks(setup):
                status, figures = attempt(check, deadline)
                if setup.device == "cuda":
                    gc.collect()
                yield {"part": part, "check": name, "status": status, **figures}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--minutes", type=float, default=7.5, help="what is left is not run")
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, help="use Inductor (default on CUDA)"
    )
    parser.add_argument("--log", type=Path, help="a file to append the rows to, as JSON lines")
    args = parser.parse_args(argv)
    name, tokens = "CPU, toy sizes", 16
    if args.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no CUDA device. To try this script, pass --device cpu.")
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        gpu = torch.cuda.get_device_properties(0)
        name, tokens = gpu.name, 2048 << sum(gpu.total_memory > n * 2**30 for n in (35, 70))
    compile = args.device == "cuda" if args.compile is None else args.compile
    print(f"{name}, torch {torch.__version__}. {ops.unavailable(args.device) or ''}")

    statuses = []
    for row in run(
        Setup(args.device, compile, tokens, args.device == "cpu"), args.only, 60 * args.minutes
    ):
        if args.log is not None:
            with args.log.open("a") as log:
                print(json.dumps({"device": name, **row}), file=log)
        statuses.append(row.pop("status"))
        title = f"{statuses[-1]:8}{row.pop('part'):9}{row.pop('check'):27}"
        shown = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items())
        print(title, ", ".join(shown), flush=True)
    print(", ".join(f"{statuses.count(kind)} {kind}" for kind in ("ok", "FAILED", "no time")))
    return 1 if "FAILED" in statuses else 2 * ("no time" in statuses)


if __name__ == "__main__":
    sys.exit(main())
