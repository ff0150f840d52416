"""Each fused operator, forward and backward, beside the formula that a model would use.

The formulas share no code with `autoremat.kernels`, and autograd supplies their gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autoremat.kernels import ops

Formula = Callable[..., Sequence[Tensor]]

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""Error allowed against float64, as a share of a result's largest value: for 16 bits, two ulps."""
EPS = 1e-5
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Case:
    formula: Formula
    inputs: tuple[Tensor | None, ...]
    """What the formula is differentiated by."""
    cotangents: tuple[Tensor, ...]
    fused: Callable[[], Sequence[Tensor]]
    """The formula's results and then its gradients, from the fused operators."""
    traffic: int | None
    """Bytes that the fused operators must read and write. None where arithmetic sets the time."""
    builtin: Formula | None = None
    """torch's own fused operator, if this version has one."""

    def eager(self, formula: Formula | None = None, dtype: Any = None) -> list[Tensor]:
        leaves = [t if t is None else t.detach().to(dtype).requires_grad_() for t in self.inputs]
        results = (formula or self.formula)(*leaves)
        wanted = [leaf for leaf in leaves if leaf is not None]
        grads = torch.autograd.grad(results, wanted, self.cotangents) if self.cotangents else ()
        return [*(result.detach() for result in results), *grads]

    def errors(self, *candidates: Callable[[], Sequence[Tensor]]) -> list[float]:
        """The worst error of each candidate against the formula in float64."""
        expected = self.eager(dtype=torch.float64)
        return [worst_error(candidate(), expected) for candidate in candidates]


def worst_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest difference, as a share of its tensor's largest value. NaN if any is."""
    shares = []
    for a, b in zip(got, expected, strict=True):
        if a.shape != b.shape:
            return float("inf")
        shares.append(((a.double() - b).abs().max() / b.abs().max().clamp_min(1e-30)).cpu())
    return float(torch.stack(shares).max())


def loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, chunk: int, one_pass: bool
) -> Case:
    wanted = [True, True, bias is not None]
    # In fp16 a mean's gradients underflow, so training scales the loss.
    upstream = torch.tensor(1024.0 if x.dtype == torch.float16 else 1.0, device=x.device)

    def formula(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        return [F.cross_entropy(_widen(F.linear(x, weight, bias)), labels)]

    def fused() -> list[Tensor]:
        head = x, weight, bias, labels
        if one_pass:
            total, count, *grads = ops.linear_cross_entropy_and_gradients(
                *head, -100, chunk, wanted
            )
            return [total / count, *(grad.mul_(upstream / count) for grad in grads)]
        total, count, lse = ops.linear_cross_entropy(*head, -100, chunk)
        grads = ops.linear_cross_entropy_backward(upstream / count, *head, lse, -100, chunk, wanted)
        return [total / count, *grads]

    def builtin(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        chunked = torch.nn.LinearCrossEntropyOptions()
        return [F.linear_cross_entropy(x, weight, labels, linear_bias=bias, options=chunked)]

    known = hasattr(torch.nn, "LinearCrossEntropyOptions")
    return Case(formula, (x, weight, bias), (upstream,), fused, None, builtin if known else None)


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    centered: bool,
    offset: float = 0.0,
) -> Case:
    cotangents = tuple(torch.randn_like(x) for _ in range(1 if residual is None else 2))

    def formula(x: Tensor, residual: Any, weight: Any, bias: Any) -> list[Tensor]:
        summed = x if residual is None else x + residual
        gain = weight + offset if weight is not None and offset else weight
        if centered:
            y = F.layer_norm(summed, summed.shape[-1:], gain, bias, EPS)
        else:
            wide = _widen(summed)
            y = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(summed.dtype)
            y = y if gain is None else y * gain
        return [y] if residual is None else [y, summed]

    def fused() -> list[Tensor]:
        if centered:
            y, summed, *stats = ops.layer_norm(x, residual, weight, bias, EPS, offset)
            backward, wanted = ops.layer_norm_backward, [weight is not None, bias is not None]
        else:
            y, summed, *stats = ops.rms_norm(x, residual, weight, EPS, offset)
            backward, wanted = ops.rms_norm_backward, [weight is not None]
        extra, source = (None, x) if residual is None else (cotangents[1], summed)
        grad_x, *grads = backward(cotangents[0], extra, source, weight, *stats, offset, *wanted)
        grads = [grad for grad, want in zip(grads, wanted, strict=True) if want]
        return [y, grad_x, *grads] if residual is None else [y, summed, grad_x, grad_x, *grads]

    passes = 5 if residual is None else 8
    return Case(formula, (x, residual, weight, bias), cotangents, fused, passes * x.nbytes)


def gated(gate: Tensor, up: Tensor, activation: str) -> Case:
    grad = torch.randn_like(gate)

    def formula(gate: Tensor, up: Tensor) -> list[Tensor]:
        return [ACTIVATIONS[activation](gate) * up]

    def fused() -> list[Tensor]:
        return [ops.gated(gate, up, activation), *ops.gated_backward(grad, gate, up, activation)]

    return Case(formula, (gate, up), (grad,), fused, 8 * gate.nbytes)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Case:
    grad = torch.randn_like(x)

    def formula(x: Tensor) -> list[Tensor]:
        low, high = x.chunk(2, -1)
        return [x * cos + torch.cat((-high, low), -1) * sin]

    def fused() -> list[Tensor]:
        return [ops.rotary(x, cos, sin, False), ops.rotary(grad, cos, sin, True)]

    return Case(formula, (x,), (grad,), fused, 4 * x.nbytes + 2 * (cos.nbytes + sin.nbytes))


def mask(source: Tensor, positive: bool) -> Case:
    """To bits and back. The formula goes by way of a boolean mask, at eight times the size."""

    def formula(source: Tensor) -> list[Tensor]:
        return [(~(source <= 0) if positive else source != 0).to(source.dtype)]

    def fused() -> list[Tensor]:
        bits = (ops.pack_positive if positive else ops.pack_mask)(source)
        return [ops.unpack_mask(bits, source.shape, source.stride(), source.dtype, 1.0)]

    return Case(formula, (source,), (), fused, 2 * source.nbytes + source.numel() // 4)


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
