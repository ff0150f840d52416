"""Compare a Triton kernel with its reference on a few small, odd-sized calls.

The calls take under 2 MiB, and draw from a generator of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autoremat.kernels import gates, loss, masks, norms, rope

Function = Callable[..., Any]
Calls = Iterator[tuple[Any, ...]]

# As shares of the largest value expected. The references round 16-bit values more often.
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_TF32_TOLERANCE = 1e-3
"""For results of a matrix product, which may round its operands to ten bits."""


def mismatch(
    kernel: Function, reference: Function, device: torch.device, dtype: torch.dtype
) -> str | None:
    """How `kernel` differs from `reference`, if it does."""
    family = reference.__module__
    tolerance = 0.0 if family == masks.__name__ else _TOLERANCE[dtype]
    if family == loss.__name__:
        tolerance = max(tolerance, _TF32_TOLERANCE)
    with torch.no_grad():
        for args in calls(reference, device, dtype):
            pairs = zip(_listed(kernel(*args)), _listed(reference(*args)), strict=True)
            for index, (got, expected) in enumerate(pairs):
                if difference := _difference(got, expected, tolerance):
                    return f"result {index} {difference}"
    return None


def calls(reference: Function, device: torch.device, dtype: torch.dtype) -> Calls:
    """The arguments that `reference` and its kernel are compared on."""
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        return (values if dtype.is_floating_point else values > 0).to(device, dtype)

    match reference:
        case loss.linear_cross_entropy:
            yield *_head(draw), -100, 4
        case loss.linear_cross_entropy_and_gradients:
            yield *_head(draw), -100, 4, [True] * 3
        case loss.linear_cross_entropy_backward:
            head = _head(draw)
            _, count, lse = loss.linear_cross_entropy(*head, -100, 4)
            yield 1 / count, *head, lse, -100, 4, [True] * 3
        case masks.pack_mask | masks.pack_positive:
            values = draw(67, 71)
            values[::3] = 0
            yield (values.T,)
        case masks.unpack_mask:
            values = draw(67, 71).T
            for kind in (torch.float32, torch.bfloat16, torch.bool):  # Only the width matters.
                yield masks.pack_positive(values), values.shape, values.stride(), kind, 1 / 0.9
        case norms.norm:
            yield from _norms(draw)
        case norms.norm_backward:
            for x, residual, weight, bias, eps, offset, centered in _norms(draw):
                _, _, mean, rstd = norms.norm(x, None, weight, bias, eps, offset, centered)
                given = residual, x, weight, mean if centered else None, rstd
                yield draw(*x.shape), *given, offset, True, centered
        case gates.gated | gates.gated_backward:
            for activation in gates.ACTIVATIONS:
                gate, up = (3 * draw(3, 2 * 1031)).chunk(2, -1)
                gradient = [draw(*gate.shape)] if reference is gates.gated_backward else []
                yield *gradient, gate, up, activation
        case rope.rotary:
            for inverse in (False, True):
                yield draw(2, 7, 3, 12).transpose(1, 2), draw(2, 1, 7, 12), draw(7, 12), inverse
        case _:
            raise NotImplementedError(f"{reference.__name__} has no calls to be checked on")


def _listed(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _difference(got: Tensor, expected: Tensor, tolerance: float) -> str | None:
    if (got.dtype, got.shape, got.stride()) != (expected.dtype, expected.shape, expected.stride()):
        return "has another dtype, shape or strides"
    if not got.numel():
        return None
    got, expected = got.cpu().float(), expected.cpu().float()
    error, allowed = float((got - expected).abs().max()), tolerance * float(expected.abs().max())
    return None if error <= allowed else f"is off by {error:.3g}, where {allowed:.3g} is allowed"


def _head(draw: Function) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, classes = draw(5, 8), 4133
    labels = torch.tensor([0, classes - 1, -100, 4096, 17], device=x.device)
    return x, draw(classes, 8), draw(classes), labels


def _norms(draw: Function) -> Calls:
    x = draw(37, 150)
    yield x, draw(37, 300)[:, ::2], draw(150), draw(150), 1e-2, 0.0, True
    yield x, None, draw(150), None, 1e-2, 1.0, False
