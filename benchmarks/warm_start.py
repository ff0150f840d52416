"""What a warm cache leaves of the first step: its seconds beyond tracing and an ordinary step.

python benchmarks/warm_start.py llama
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_step(name: str, budget: str, compiles: bool, label: str) -> None:
    import autoremat
    from autoremat.passes.capture.captures import Captures

    import alternatives
    import workloads

    captures, capture = [], Captures.capture

    def timed_capture(*args: Any) -> Any:
        start = time.perf_counter()
        match = capture(*args)
        captures.append(time.perf_counter() - start)
        return match

    Captures.capture = timed_capture
    work = workloads.build(name)
    autoremat.optimize(work.model, budget, outputs=["loss"], compile=compiles)
    step = alternatives.stepper(work.model, work.batch)
    first, ordinary = timed(step), timed(step)
    print(
        f"{name} {label}: first step {first:.1f} s, of which capture {sum(captures):.1f} s, "
        f"the step itself {ordinary:.1f} s, the rest {first - sum(captures) - ordinary:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--budget", default="50%")
    parser.add_argument("--compile", action="store_true", help="use compile=True")
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as os.environ["AUTOREMAT_CACHE_DIR"]:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["AUTOREMAT_CACHE_DIR"]
            for label in ("cold", "warm"):
                context = multiprocessing.get_context("spawn")
                given = name, args.budget, args.compile, label
                process = context.Process(target=first_step, args=given)
                process.start()
                process.join()


if __name__ == "__main__":
    main()
