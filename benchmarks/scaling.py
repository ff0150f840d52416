"""Seconds and memory to plan large Llama shapes for an H100, each in a process of its own.

python benchmarks/scaling.py
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time

CASES = ["8B", "70B", "8B:8", "8B:80", "8B:320"]


def plan(case: str, exact: bool, budget: str) -> None:
    import autoremat

    import shapes

    size, _, layers = case.partition(":")
    is_large = size == "70B"
    model, batch = shapes.llama3(int(layers or (80 if is_large else 32)), is_large)
    start = time.perf_counter()
    try:
        options = {"hardware": "h100", "exact": exact, "outputs": ["loss"]}
        report = autoremat.plan(model, budget, batch, **options)
    except autoremat.BudgetError as error:
        print(f"{case:7} exact={exact!s:5} needs {error.minimum / 2**30:.2f} GiB, over the budget")
        return
    seconds = time.perf_counter() - start
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{case:7} exact={exact!s:5} {len(report._problem.ops):6} operators  {seconds:5.1f} s  "
        f"{gigabytes:.2f} GB  estimated added time {report.overhead:.2%}, "
        f"bound {report.lower_bound:.2%}, saved by fusing {report.saving:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="SIZE or SIZE:LAYERS")
    parser.add_argument("--budget", default="40%")
    parser.add_argument("--exact", action="store_true", help="plan without fused variants")
    args = parser.parse_args()
    if len(args.cases) == 1 and "AUTOREMAT_CACHE_DIR" in os.environ:
        plan(args.cases[0], args.exact, args.budget)
        return
    for case in args.cases:
        with tempfile.TemporaryDirectory() as cold:
            options = ["--budget", args.budget, *["--exact"] * args.exact]
            environment = os.environ | {"AUTOREMAT_CACHE_DIR": cold}
            subprocess.run([sys.executable, __file__, case, *options], env=environment, check=True)


if __name__ == "__main__":
    main()
