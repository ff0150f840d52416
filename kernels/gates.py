"""SwiGLU and GeGLU: `activation(gate) * up`, whose backward recomputes the activation."""

from __future__ import annotations

import torch
from torch import Tensor

from autoremat.kernels.layout import promoted

aten = torch.ops.aten
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    y = empty_gated(gate, up, activation)
    return _activate(gate.to(y.dtype), activation, y).mul_(up)


def gated_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = empty_gated(gate, up, activation), empty_gated(gate, up, activation)
    source = gate.to(grad_gate.dtype)
    _activate(source, activation, grad_up).mul_(grad)
    torch.mul(grad, up, out=grad_gate)
    if activation == "silu":
        aten.silu_backward.grad_input(grad_gate, source, grad_input=grad_gate)
    else:
        form = _APPROXIMATIONS[activation]
        aten.gelu_backward.grad_input(grad_gate, source, approximate=form, grad_input=grad_gate)
    return grad_gate.to(gate.dtype), grad_up.to(up.dtype)


def empty_gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    _validate(gate, up, activation)
    return gate.new_empty(gate.shape, dtype=promoted(gate, up))


def empty_gradients(gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    _validate(gate, up, activation)
    return gate.new_empty(gate.shape), up.new_empty(up.shape)


def _validate(gate: Tensor, up: Tensor, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}.")
    if gate.shape != up.shape:
        raise ValueError(
            f"gate and up must have one shape, not {list(gate.shape)} and {list(up.shape)}."
        )


def _activate(gate: Tensor, activation: str, out: Tensor) -> Tensor:
    if activation == "silu":
        return aten.silu.out(gate, out=out)
    return aten.gelu.out(gate, approximate=_APPROXIMATIONS[activation], out=out)
