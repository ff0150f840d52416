"""The times that autoremat estimates for this card, beside those that it takes."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

import autoremat
from autoremat import devices
from autoremat.devices.prices import Prices
from gpu_checks import training
from gpu_checks.common import Checks, Figures, Inapplicable, Setup

import alternatives
import meter

PRODUCTS = (512, 4096, 4096), (8192, 32, 4096), (8192, 14336, 4096), (1024, 128256, 4096)
"""As m, n and k: a small batch, an adapter, an MLP and a chunk of a head."""
ATTENTIONS = (8, 1024, 64), (1, 8192, 128), (1, 32768, 128)
"""The batch, the tokens and the size of each of 32 heads."""
FACTOR, POINTS = 2, 0.15
"""How far off a kernel's time may be, and a step's added time."""


def estimate_checks(setup: Setup) -> Checks:
    for shape in PRODUCTS:
        yield "product {} x {} x {}".format(*shape), functools.partial(_product, *shape)
    for shape in ATTENTIONS:
        for name in ("attention", "its backward"):
            check = functools.partial(_attention, *shape, is_backward=name != "attention")
            yield "{} {} x {} x {}".format(name, *shape), check
    yield "a step's added time", functools.partial(_step, setup)


def _prices() -> Prices:
    prices = devices.of(torch.device("cuda", 0)).prices
    if prices.hardware.name not in torch.cuda.get_device_name().lower().replace(" ", ""):
        raise Inapplicable("autoremat has no figures for this card")
    return prices


def _beside(estimated: float, run: Callable[[], object]) -> Figures:
    card = devices.of(torch.device("cuda", 0))
    measured = min(card.seconds(None, run) for _ in range(4))
    is_near = 1 / FACTOR <= estimated / measured <= FACTOR
    values = {"right": is_near, "measured ms": 1e3 * measured}
    return {"ok": True, "estimated ms": 1e3 * estimated, "values": values}


def _product(m: int, n: int, k: int) -> Figures:
    x, weight = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
    return _beside(_prices().product(m, n, k, x.dtype), lambda: x @ weight.T)


def _attention(batch: int, tokens: int, size: int, is_backward: bool) -> Figures:
    settings = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
    given = [torch.randn(batch, 32, tokens, size, **settings) for _ in range(3)]
    run = functools.partial(scaled_dot_product_attention, *given, is_causal=True)
    if is_backward:
        result = run()
        run = functools.partial(torch.autograd.grad, result, given, result, retain_graph=True)
    return _beside(_prices().attention(*given[:2], True, is_backward), run)


def _step(setup: Setup) -> Figures:
    """Near the least peak of the race's Llama, which the CLI would plan for with no card."""
    plain, work = (training.llama(setup, large=True) for _ in range(2))
    options = {"exact": True, "outputs": ["loss"], "time_limit": setup.size(3, 0.1)}
    card = _prices().hardware
    least = autoremat.plan(work.model, "min", work.batch, hardware=card, **options).predicted_peak
    budget = least * 5 // 4
    estimated = autoremat.plan(work.model, budget, work.batch, hardware=card, **options).overhead
    autoremat.optimize(work.model, budget, **options)
    steps = {"eager": plain, "our": work}
    steps = {name: alternatives.stepper(each.model, each.batch) for name, each in steps.items()}
    for step in steps.values():
        step()
    measured = meter.race(steps, setup.size(5, 1), setup.device)["our"] - 1
    values = {"right": abs(measured - estimated) <= POINTS, "measured": measured}
    return {"ok": True, "estimated": estimated, "values": values}
