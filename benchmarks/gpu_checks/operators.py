"""Each fused operator against float64, eager, Inductor and a plain copy."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import kernel_cases as cases
import torch

from autoremat.kernels import ops
from gpu_checks.common import MIB, Checks, Figures, Setup

import meter


def milliseconds(run: Callable[[], object], setup: Setup) -> float:
    """The median over rounds of calls made back to back, after a warm-up."""
    repeats, times = setup.size(5, 1), []
    wait = torch.cuda.synchronize if setup.device == "cuda" else lambda: None
    run()
    for _ in range(setup.size(3, 1)):
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        wait()
        times.append((time.perf_counter() - start) / repeats)
    return 1e3 * statistics.median(times)


def kernel_checks(setup: Setup) -> Checks:
    dtypes = torch.bfloat16, torch.float16, torch.float32
    # Triton takes seconds to compile for each, which a toy run can do without.
    for dtype in dtypes[:1] if setup.toy and setup.device == "cuda" else dtypes:
        label = str(dtype).removeprefix("torch.")
        if ops.is_accelerated(setup.device) or setup.device == "cuda":
            yield f"self-checks {label}", functools.partial(_self_checks, setup, dtype)
        for name, build in _cases(setup, dtype).items():
            yield f"{name} {label}", functools.partial(_kernel, setup, dtype, build)


def _self_checks(setup: Setup, dtype: torch.dtype) -> Figures:
    failed = [str(op) for op in ops.OPERATORS if not ops.uses_triton(op, setup.device, dtype)]
    return {"ok": True, "values": {"right": not failed, "fell back": failed}}


def _cases(setup: Setup, dtype: torch.dtype) -> dict[str, Callable[[], cases.Case]]:
    draw = functools.partial(torch.randn, device=setup.device, dtype=dtype)
    tokens, width, classes = setup.tokens, setup.size(2048, 10), setup.size(128256, 101)

    def loss(one_pass: bool) -> cases.Case:
        labels = torch.randint(classes, (tokens // 2,), device=setup.device)
        labels[::7] = -100
        x, weight = draw(tokens // 2, width), draw(classes, width) / width**0.5
        return cases.loss(x, weight, None, labels, tokens // 4, one_pass)

    def norm(centered: bool) -> cases.Case:
        gain, bias = draw(2 * width), draw(2 * width) if centered else None
        return cases.norm(*draw(2, 2 * tokens, 2 * width), gain, bias, centered)

    def gated(activation: str) -> cases.Case:
        return cases.gated(*draw(2, tokens, 4 * width), activation)

    def rotary() -> cases.Case:
        heads, size = setup.size((32, 128), (2, 6))
        return cases.rotary(draw(2, tokens, heads, size).transpose(1, 2), *draw(2, tokens, size))

    found = {
        "loss, two passes": functools.partial(loss, False),
        "loss, one pass": functools.partial(loss, True),
        "rms_norm": functools.partial(norm, False),
        "layer_norm": functools.partial(norm, True),
        **{f"gated {name}": functools.partial(gated, name) for name in cases.ACTIVATIONS},
        "rotary": rotary,
        "dropout mask": lambda: cases.mask(draw(2 * tokens, 4 * width).relu_(), positive=False),
        "relu mask": lambda: cases.mask(draw(2 * tokens, 4 * width), positive=True),
    }
    if dtype == torch.float16:
        del found["loss, one pass"]  # The planner does not offer it in fp16.
    return found


def _kernel(setup: Setup, dtype: torch.dtype, build: Callable[[], cases.Case]) -> Figures:
    torch.manual_seed(0)
    case = build()
    error, eager_error = case.errors(case.fused, case.eager)
    ours = milliseconds(case.fused, setup)
    rivals = {"eager": case.eager}
    if setup.compile and dtype == torch.bfloat16:
        torch.compiler.reset()
        rivals["inductor"] = functools.partial(case.eager, torch.compile(case.formula))
    if case.builtin is not None:
        rivals["F.linear_cross_entropy"] = functools.partial(case.eager, case.builtin)
    right = error <= max(cases.TOLERANCE[dtype], 2 * eager_error)
    times = {"ms": ours, **{f"{name} ms": milliseconds(run, setup) for name, run in rivals.items()}}
    values = {"right": right, "error": error, "eager error": eager_error}
    figures: Figures = {"ok": True, "values": values, "times": times}
    if case.traffic is not None:
        source, target = torch.empty(2, case.traffic // 8, device=setup.device)
        times["GB/s"] = case.traffic / ours / 1e6
        times["of a copy's speed"] = milliseconds(lambda: target.copy_(source), setup) / ours
    else:
        for name, run in {"our": case.fused, **rivals}.items():
            figures[f"{name} MiB"] = meter.peak(run, setup.device) / MIB
    return figures
