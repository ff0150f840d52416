"""Peak memory of `autoremat checkpoint convert` on a 2 GB checkpoint.

    python benchmarks/checkpoint_memory.py

The peak is the whole process's resident set, with the interpreter, torch and mapped files. It
needs 7 GB of temporary space, and exits non-zero if a peak passes the largest output file by
more than 500 MB. Use a CPU build of torch: a CUDA build takes about that much to import.
"""

from __future__ import annotations

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ALLOWANCE = 500e6
CONVERSIONS = [
    ("saved", "distributed", "--pp 4 --vpp 2"),
    ("saved", "other ranks", "--pp 3 --format ranks"),
    ("saved", "ranks", "--pp 4 --format ranks"),
    ("ranks", "other ranks", "--pp 6 --vpp 2"),
    ("ranks", "distributed", "--pp 2 --format distributed"),
    ("ranks", "merged", "--format merged"),
]


def save(path: Path) -> None:
    """171M fp32 parameters with a tied embedding, and their AdamW state."""
    # A child process starts from its parent's peak, so the parent must not import torch.
    import torch
    from torch import nn

    from autoremat.distributed import PipelineLayout, save_checkpoint

    blocks = (nn.TransformerEncoderLayer(1024, 8, 4096) for _ in range(11))
    model = nn.Sequential(nn.Embedding(32000, 1024), *blocks, nn.Linear(1024, 32000, bias=False))
    model[-1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    save_checkpoint(path, model, PipelineLayout(layers=len(model), pp=1), optimizer=optimizer)


def peak_of(arguments: list[str]) -> int:
    command = [sys.executable, "-m", "autoremat", "checkpoint", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def sizes(path: Path) -> list[int]:
    return [file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])]


def main() -> int:
    worst = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        saver = multiprocessing.get_context("spawn").Process(target=save, args=(folder / "saved",))
        saver.start()
        saver.join()
        idle = peak_of(["inspect", str(folder / "saved")])
        print(
            f"{sum(sizes(folder / 'saved')) / 1e6:.0f} MB; inspecting it holds {idle / 1e6:.0f} MB"
        )
        print(f"{'from':6} {'options':28} {'largest file':>12} {'peak':>8} {'over':>8} {'time':>6}")
        for source, name, options in CONVERSIONS:
            output, start = folder / name, time.perf_counter()
            peak = peak_of(["convert", str(folder / source), str(output), *options.split()])
            seconds, largest = time.perf_counter() - start, max(sizes(output))
            worst = max(worst, peak - largest)
            print(
                f"{source:6} {options:28} {largest / 1e6:9.0f} MB {peak / 1e6:5.0f} MB "
                f"{(peak - largest) / 1e6:5.0f} MB {seconds:4.0f} s"
            )
            if name != "ranks" and output.is_dir():
                shutil.rmtree(output)
    return int(worst > ALLOWANCE)


if __name__ == "__main__":
    sys.exit(main())
