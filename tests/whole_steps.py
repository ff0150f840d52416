"""Trains a model twice, plainly and under a budget, with a step that may do anything."""

import torch
from torch import nn

import autoremat

import meter
from helpers import assert_same, results_of


def block(width=32, activation=nn.GELU):
    return nn.Sequential(nn.Linear(width, 4 * width), activation(), nn.Linear(4 * width, width))


def run(make, steps, budget=None, **options):
    """`make()` gives a model and `loss(step's number)`. Returns the model, results and peaks."""
    torch.manual_seed(0)
    model, loss_of = make()
    if budget is not None:
        autoremat.optimize(model, budget, **{"time_limit": 1} | options)
    results, peaks = {}, []

    def step():
        loss = loss_of(len(peaks))
        loss.backward()
        results[f"loss {len(peaks)}"] = loss.detach()

    for number in range(steps):
        torch.manual_seed(number + 1)
        peaks.append(meter.peak(step))
        results |= {f"{name} {number}": p.grad for name, p in model.named_parameters()}
        results |= {f"{name} {number}": b.clone() for name, b in model.named_buffers()}
        model.zero_grad()
    return model, results_of(model, results), peaks


def fits(make, share, steps=3, **options):
    """Every step has the plain results, within `share` of the plain peak. Returns the report."""
    _, plain, plain_peaks = run(make, steps)
    budget = int(share * max(plain_peaks))
    model, ours, peaks = run(make, steps, budget, **options)
    assert_same(ours, plain)
    assert max(peaks) <= budget, [round(peak / budget, 3) for peak in peaks]
    return autoremat.report(model)
