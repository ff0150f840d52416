"""An estimated per-rank plan for Llama-3-70B's shape on 256 H100s, made in this one process.

python benchmarks/cluster_plan.py
"""

from __future__ import annotations

import os
import tempfile
import time

import torch

import autoremat

import shapes


def main() -> None:
    model, batch = shapes.llama3(80, large=True)
    start, work = time.perf_counter(), time.process_time()
    report = autoremat.plan(
        model,
        autoremat.Budget(total="72GiB"),
        batch,
        hardware="h100",
        mesh={"dp": 8, "tp": 8, "pp": 4},
        outputs=["loss"],
        optimizer=torch.optim.AdamW(model.parameters()),
    )
    print(report)
    seconds, work = time.perf_counter() - start, time.process_time() - work
    print(f"\nplanned in {seconds:.0f} s ({work:.0f} s of CPU time), with an empty cache")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOREMAT_CACHE_DIR"] = folder
        main()
