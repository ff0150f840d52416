"""Peak and time of llama_vocab's loss head alone, forward and backward, over eager's."""

from __future__ import annotations

import functools

import kernel_cases
import torch

import meter

TOKENS, WIDTH, CLASSES = 2048, 256, 16384


def main() -> None:
    torch.manual_seed(0)
    x, weight = torch.randn(TOKENS, WIDTH), torch.randn(CLASSES, WIDTH) / WIDTH**0.5
    head = functools.partial(kernel_cases.loss, x, weight, None, torch.randint(CLASSES, (TOKENS,)))
    steps = {"eager": head(TOKENS, one_pass=True).eager}
    for chunk in (64, 256, 1024):
        steps[f"one pass, chunk {chunk}"] = head(chunk, one_pass=True).fused
    steps["two passes, chunk 256"] = head(256, one_pass=False).fused
    peaks = {name: meter.peak(step) for name, step in steps.items()}
    for name, time in meter.race(steps).items():
        print(f"{name:24} peak {peaks[name] / 2**20:4.0f} MiB  time {time:.2f}")


if __name__ == "__main__":
    main()
