"""The budget against the real allocator: while planning, on a full card, and under its settings."""

from __future__ import annotations

import functools
import gc
import weakref

import torch
from torch import nn

import autoremat
from gpu_checks import twins
from gpu_checks.common import MIB, Checks, Figures, Inapplicable, Setup, alone, card_of

from mock_gpu import kit

FORMS = {
    "bytes": "1GiB",
    "a share": "30%",
    "min": "min",
    "a total": autoremat.Budget(total="1.25GiB"),
}
ALLOCATORS = ("roundup_power2_divisions:4", "max_split_size_mb:32", "expandable_segments:True")


def budget_checks(setup: Setup) -> Checks:
    for form in FORMS:
        yield f"planning within {form}", alone(_planning, form)
    yield "auto on a full card", alone(_auto)
    yield "a step that cannot fit", alone(_too_large)
    yield "cuBLAS's workspaces", alone(_cold_start)
    yield "cuDNN's benchmarking", alone(_convolutions)
    for settings in ALLOCATORS:
        yield settings, alone(_allocator, PYTORCH_CUDA_ALLOC_CONF=settings)
    yield "a deleted model is freed", alone(_deleted)
    yield "two devices", alone(_two_devices)


def _planning(form: str) -> Figures:
    """The whole logits are several times the budget, so no measurement may make them."""
    kit.warm_up()
    build = functools.partial(kit.llama, layers=1, vocabulary=65536)
    losses = [twins.text(length, classes=65536) for length in (2048, 1536, 1792)]
    return twins.compare(build, losses, FORMS[form], exact=False, outputs=["loss"])


def _auto() -> Figures:
    """Blocks of many sizes fragment the cache. The rate is zero so that the twin needs no steps."""
    build = functools.partial(kit.llama, layers=4, width=1024, vocabulary=32000)
    losses = [twins.text(length, 8, 32000) for length in (2048, 1800, 2048, 1900)]
    with card_of(9 * 2**30):
        model = twins.seeded(build)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
        kit.optimize(model, "auto", optimizer=optimizer)
        ours, worst = [], 0.0
        for seed, loss_of in enumerate(losses):
            peak, outcome = twins.step(model, loss_of, seed)
            worst = max(worst, peak / autoremat.report(model).budget)
            ours.append(outcome)
            optimizer.step()
    values = twins.agreement(ours, twins.plainly(build, losses))
    return {"ok": worst <= 1, "worst peak over budget": worst, "values": values}


def _too_large() -> Figures:
    """The error is autoremat's and not the allocator's, and the model then trains as before."""
    kit.warm_up()
    model, large, small = twins.seeded(twins.mlps), twins.tensor(2**18, 256), twins.tensor(512, 256)
    with card_of(torch.cuda.memory_allocated() + 512 * MIB):
        try:
            large(kit.optimize(model, "auto", exact=True)).backward()
        except autoremat.BudgetError:
            ours = [twins.step(model, small, 0)[1]]
        else:
            return {"ok": False, "error": "no BudgetError"}
    return {"ok": True, "values": twins.agreement(ours, twins.plainly(twins.mlps, [small]))}


def _cold_start() -> Figures:
    """Nothing has run yet, and each thread's first product allocates a workspace."""
    return twins.compare(twins.mlps, [twins.tensor(4096, 256)] * 2, 176 * MIB)


def _convolutions() -> Figures:
    """The search for an algorithm takes what memory it finds, and each thread searches anew."""
    torch.backends.cudnn.benchmark = True

    def build() -> nn.Module:
        layers = (nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GELU()) for _ in range(8))
        return kit.Net(layers).cuda()

    x = torch.randn(32, 64, 64, 64, device="cuda")
    return twins.compare(build, [lambda model: model(x)] * 2, "70%", example_inputs=(x,))


def _allocator() -> Figures:
    """The sizes are just past a power of two, and the cache holds blocks a little too large."""
    kit.warm_up()
    losses = [twins.tensor(16500, 256)] * 2
    [torch.empty(80 * MIB, dtype=torch.uint8, device="cuda") for _ in range(16)]
    return twins.compare(twins.mlps, losses, 600 * MIB)


def _deleted() -> Figures:
    kit.warm_up()
    model = kit.optimize(twins.mlps(), "60%")
    twins.step(model, twins.tensor(8192, 256), 0)
    weights = [weakref.ref(weight) for weight in model.parameters()]
    del model
    gc.collect()
    alive = sum(weight() is not None for weight in weights)
    return {"ok": not alive, "weights alive": alive}


class _ToSecondDevice(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.to("cuda:1")


def _two_devices() -> Figures:
    if torch.cuda.device_count() < 2:
        raise Inapplicable("there is one device")

    def build() -> nn.Module:
        return kit.Net([twins.mlps().layers, _ToSecondDevice(), twins.mlps().layers.to("cuda:1")])

    losses = [twins.tensor(8192, 256)] * 2
    plain, model = twins.plainly(build, losses), kit.optimize(twins.seeded(build), 400, exact=True)
    peaks, ours = zip(*(twins.step(model, losses[i], i, device=i) for i in (0, 1)), strict=True)
    worst = max(peaks) / (400 * MIB)
    values = twins.agreement(ours, plain)
    return {"ok": worst <= 1, "worst peak over budget": worst, "values": values}
