"""Runs the same steps plainly and under a budget, and compares the gradients."""

import gc

import torch

import autoremat

import meter


def measured(step, *args):
    """The result of `step(*args)`, and its peak."""
    results = []
    gc.collect()  # Garbage that is freed inside the step would lower its peak.
    peak = meter.peak(lambda: results.append(step(*args)))
    return results[0], peak


def copies(tensors):
    return [tensor if tensor is None else tensor.detach().clone() for tensor in tensors]


def assert_close_in_norm(ours, plain, rtol):
    """Each is a list of tensors for every step. With `rtol=0` they must be bit-identical."""
    for number, tensors in enumerate(zip(ours, plain, strict=True)):
        for got, want in zip(*tensors, strict=True):
            if got is None or want is None:
                assert got is want, f"step {number}: one gradient is missing"
                continue
            if rtol and got.is_floating_point():
                is_close = (got - want).norm() <= rtol * want.norm() + 1e-6
            else:
                is_close = torch.equal(got, want)
            assert is_close, f"step {number}: results differ from plain PyTorch's"


def train(make, steps, budget=None, **options):
    """Each step's loss, gradients and buffers, and each step's peak.

    `make()` gives a model and its step. `step(number)` runs both passes and returns the loss.
    """
    torch.manual_seed(0)
    model, step = make()
    if budget is not None:
        autoremat.optimize(model, budget, **options)
    results, peaks = [], []
    for number in range(steps):
        torch.manual_seed(number + 1)
        loss, peak = measured(lambda n: step(n).detach(), number)
        results.append(copies([loss, *(p.grad for p in model.parameters()), *model.buffers()]))
        peaks.append(peak)
        model.zero_grad()
    return results, peaks


def assert_within(peaks, budget):
    assert max(peaks) <= budget, f"peaks are {[round(p / budget, 3) for p in peaks]} of the budget"


def assert_fits(make, share, steps=3, rtol=0.0, **options):
    """Every step, the first included, has plain PyTorch's results in `share` of its peak."""
    plain, plain_peaks = train(make, steps)
    budget = int(share * max(plain_peaks))
    ours, peaks = train(make, steps, budget, exact=not rtol, **options)
    assert_close_in_norm(ours, plain, rtol)
    assert_within(peaks, budget)
