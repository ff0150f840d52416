"""Trains a model under a budget and then a plain twin, and compares the two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import autoremat
from autoremat.compat import dtensors
from gpu_checks.common import MIB, Figures

from mock_gpu import kit

Build = Callable[[], nn.Module]
Loss = Callable[[nn.Module], Tensor]
"""One batch's forward pass."""

TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 3e-2}
"""Of a tensor's norm. These checks leave PyTorch its usual kernels, which add in any order, and
cuDNN its TF32. The `training` part has the checks to the bit."""


def seeded(build: Build) -> nn.Module:
    torch.manual_seed(0)
    return build().train()


def text(length: int, rows: int = 4, classes: int = 1024, **extra: Tensor) -> Loss:
    ids = torch.randint(classes, (rows, length), device="cuda")
    return lambda model: model(input_ids=ids, labels=ids, **extra).loss


def tensor(*shape: int) -> Loss:
    x = torch.randn(shape, device="cuda")
    return lambda model: model(x)


def mlps() -> nn.Module:
    return kit.Net(kit.block() for _ in range(8)).cuda()


def results(model: nn.Module, loss: Tensor) -> list[Tensor]:
    """The loss and the gradients, on the host, where they take nothing from a budget."""
    gradients = (dtensors.local(p.grad) for p in model.parameters() if p.grad is not None)
    return [loss.detach().cpu(), *(gradient.cpu() for gradient in gradients)]


def step(model: nn.Module, loss_of: Loss, seed: int, device: int = 0) -> tuple[float, list[Tensor]]:
    """The peak bytes and the results. The gradients stay on the model."""
    losses = []

    def run() -> None:
        losses.append(loss_of(model))
        losses[0].backward()

    model.zero_grad()
    torch.manual_seed(seed)
    return kit.peak(run, device) * MIB, results(model, losses[0])


def agreement(ours: Sequence[Sequence[Tensor]], plain: Sequence[Sequence[Tensor]]) -> Figures:
    shares = []
    for got, expected in zip(ours, plain, strict=True):
        for a, b in zip(got, expected, strict=True):
            a, b = a.cuda().float(), b.cuda().float()
            shares.append((a - b).norm() / b.norm().clamp_min(1e-20))
    error = float(torch.stack(shares).max())  # NaN if any is.
    return {"right": error <= TOLERANCE[plain[0][-1].dtype], "error": error}


def planned(model: nn.Module, losses: Sequence[Loss]) -> tuple[Figures, list[list[Tensor]]]:
    """Every step must be within its budget, those that plan too."""
    shares, found = [], []
    for seed, loss_of in enumerate(losses):
        peak, outcome = step(model, loss_of, seed)
        report = autoremat.report(model)
        shares.append(peak / report.budget)
        found.append(outcome)
    figures = {
        "ok": max(shares) <= 1,
        "worst peak over budget": max(shares),
        "captures": report.captures,
        "untraced": len(report.opaque),
    }
    return figures, found


def plainly(build: Build, losses: Sequence[Loss]) -> list[list[Tensor]]:
    model = seeded(build)
    return [step(model, loss_of, seed)[1] for seed, loss_of in enumerate(losses)]


def compare(build: Build, losses: Sequence[Loss], budget: Any, **options: Any) -> Figures:
    model = autoremat.optimize(seeded(build), budget, **{"time_limit": 1, "exact": True} | options)
    figures, ours = planned(model, losses)
    return figures | {"values": agreement(ours, plainly(build, losses))}


def requiring(figures: Figures, condition: bool) -> Figures:
    return figures | {"ok": figures["ok"] and condition}
