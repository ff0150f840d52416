"""Tensor parallelism within one budget, with and without the solver's own reshard nodes.

torchrun --standalone --nproc-per-node 4 benchmarks/reshard_nodes.py
"""

from __future__ import annotations

import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import profile

import autoremat
from autoremat.distributed.ranks.setting import RankSetting

import meter

WIDTH, TOKENS, BLOCKS, BUDGET = 128, 2048, 12, "9MiB"


class Block(nn.Sequential):
    def __init__(self) -> None:
        layers = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        super().__init__(nn.LayerNorm(WIDTH), *layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Stack(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).pow(2).mean()


def build(mesh: DeviceMesh) -> nn.Module:
    torch.manual_seed(0)
    styles = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    return Stack(*(parallelize_module(Block(), mesh, styles) for _ in range(BLOCKS)))


def step(model: nn.Module, x: torch.Tensor) -> None:
    model(x).backward()
    model.zero_grad()


def collectives(run: meter.Step) -> str:
    with profile() as recorded:
        run()
    names = [event.name() for event in recorded.profiler.kineto_results.events()]
    sums = names.count("_c10d_functional::all_reduce")
    return f"{sums} all-reduces, {names.count('_c10d_functional::all_gather_into_tensor')} gathers"


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    x = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(0))
    optimize = functools.partial(autoremat.optimize, exact=True, time_limit=3)
    models = {"plain": build(mesh), "with reshard nodes": optimize(build(mesh), BUDGET)}
    with mock.patch.object(RankSetting, "stash_finders", return_value=[]):
        models["without"] = optimize(build(mesh), BUDGET)
        step(models["without"], x)
    steps = {name: functools.partial(step, model, x) for name, model in models.items()}
    for run in steps.values():
        run()
    peaks = {name: meter.peak(run) for name, run in steps.items()}
    calls = {name: collectives(run) for name, run in steps.items()}
    times = meter.race(steps, rounds=3)
    for name, model in models.items() if dist.get_rank() == 0 else ():
        predicted = 0 if name == "plain" else autoremat.report(model).overhead
        print(
            f"{name:20} peak {peaks[name] / 2**20:6.1f} MiB, {calls[name]}, "
            f"added time {times[name] - 1:+.0%} (predicted {predicted:+.0%})"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
