"""The fused operators, registered as `torch.ops.autoremat.*`.

All are functional and deterministic, allocate only through torch, and have no autograd formula:
a backward is an operator of its own. Results are contiguous, but for `rotary` (x's order) and
`unpack_mask` (the strides given). What is absent or not wanted comes back as an empty tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoremat.kernels import gates, loss, masks, norms, rope
from autoremat.kernels.dispatch import is_accelerated as is_accelerated
from autoremat.kernels.dispatch import kernel_for, run
from autoremat.kernels.dispatch import unavailable as unavailable
from autoremat.kernels.layout import wide

Function = Callable[..., Any]
_LIBRARY = torch.library.Library("autoremat", "FRAGMENT")
_REFERENCES: dict[Any, Function] = {}
DIRECT: dict[Any, Function] = {}
"""Each operator without the dispatcher, for positional arguments and with gradients off."""


def uses_triton(operator: Any, device: torch.device | str, dtype: torch.dtype) -> bool:
    """Whether `operator` has a working kernel there. Runs the self-check, if it has yet to run.

    `dtype` is that of the first operand that is not a scalar.
    """
    device = torch.device(device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            return False
        device = torch.empty(0, device=device).device
    return kernel_for(_REFERENCES[operator], device, dtype) is not None


def _define(schema: str, reference: Function, fake: Function, adapt: Function | None = None) -> Any:
    """Register an operator. `adapt(function, *args)` fits a shared function to its schema."""
    # Masks are packed in memory order. Inductor's default rule for custom operators holds them
    # to their layout only in graphs that it traced itself.
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_fixed_stride_order,))
    direct = functools.partial(run, reference)
    if adapt is not None:
        direct, fake = functools.partial(adapt, direct), functools.partial(adapt, fake)
    vars(direct).update(__name__=name, __module__=__name__)

    def real(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return direct(*args)
        with torch.no_grad():
            return direct(*args)

    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autoremat::{name}", fake, lib=_LIBRARY)
    operator = getattr(torch.ops.autoremat, name).default
    _REFERENCES[operator], DIRECT[operator] = reference, direct
    return operator


def _fake_loss(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(shape, dtype=wide(x.dtype)) for shape in ((), (), x.shape[:1]))


def _fake_loss_gradients(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Any]:
    return [grad for grad in loss.empty_gradients(x, weight, bias, rest[-1]) if grad is not None]


def _fake_norm(x: Tensor, residual: Tensor | None, *rest: Any) -> Sequence[Tensor]:
    return norms.empty_norm(x, residual, centered=rest[-1])


def _fake_norm_backward(
    _y: Tensor, _summed: Tensor | None, summed: Tensor, weight: Tensor | None, *rest: Any
) -> Sequence[Tensor]:
    return norms.empty_gradients(summed, weight, *rest[-2:])


def _rms(norm: Function, x: Tensor, residual: Any, weight: Any, eps: float, offset: float) -> Any:
    y, summed, _, rstd = norm(x, residual, weight, None, eps, offset, False)
    return y, summed, rstd


def _rms_backward(backward: Function, *args: Any) -> Any:
    *tensors, rstd, offset, weight_wanted = args
    return backward(*tensors, None, rstd, offset, weight_wanted, False)[:2]


linear_cross_entropy = _define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor labels, int ignore_index,"
    " int chunk) -> (Tensor loss_sum, Tensor count, Tensor lse)",
    loss.linear_cross_entropy,
    _fake_loss,
)
linear_cross_entropy_backward = _define(
    "linear_cross_entropy_backward(Tensor scale, Tensor x, Tensor weight, Tensor? bias,"
    " Tensor labels, Tensor lse, int ignore_index, int chunk, bool[3] wanted) -> Tensor[]",
    loss.linear_cross_entropy_backward,
    lambda scale, *args: _fake_loss_gradients(*args),
)
# Its gradients are those of the unscaled sum, which fp16 has too little range for: in fp16, use
# the two operators above, which apply the scale before they round.
linear_cross_entropy_and_gradients = _define(
    "linear_cross_entropy_and_gradients(Tensor x, Tensor weight, Tensor? bias, Tensor labels,"
    " int ignore_index, int chunk, bool[3] wanted) -> Tensor[]",
    loss.linear_cross_entropy_and_gradients,
    lambda *args: [*_fake_loss(*args)[:2], *_fake_loss_gradients(*args)],
)
pack_mask = _define("pack_mask(Tensor mask) -> Tensor", masks.pack_mask, masks.empty_bits)
pack_positive = _define("pack_positive(Tensor x) -> Tensor", masks.pack_positive, masks.empty_bits)
unpack_mask = _define(
    "unpack_mask(Tensor bits, SymInt[] size, SymInt[] stride, ScalarType dtype, float value)"
    " -> Tensor",
    masks.unpack_mask,
    lambda bits, size, stride, dtype, value: bits.new_empty_strided(size, stride, dtype=dtype),
)
rms_norm = _define(
    "rms_norm(Tensor x, Tensor? residual, Tensor? weight, float eps, float offset)"
    " -> (Tensor y, Tensor summed, Tensor rstd)",
    norms.norm,
    _fake_norm,
    _rms,
)
rms_norm_backward = _define(
    "rms_norm_backward(Tensor grad_y, Tensor? grad_summed, Tensor summed, Tensor? weight,"
    " Tensor rstd, float offset, bool weight_wanted) -> (Tensor grad_x, Tensor grad_weight)",
    norms.norm_backward,
    _fake_norm_backward,
    _rms_backward,
)
layer_norm = _define(
    "layer_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, float offset)"
    " -> (Tensor y, Tensor summed, Tensor mean, Tensor rstd)",
    norms.norm,
    _fake_norm,
    lambda norm, *args: norm(*args, True),
)
layer_norm_backward = _define(
    "layer_norm_backward(Tensor grad_y, Tensor? grad_summed, Tensor summed, Tensor? weight,"
    " Tensor mean, Tensor rstd, float offset, bool weight_wanted, bool bias_wanted)"
    " -> (Tensor grad_x, Tensor grad_weight, Tensor grad_bias)",
    norms.norm_backward,
    _fake_norm_backward,
)
gated = _define(
    "gated(Tensor gate, Tensor up, str activation) -> Tensor", gates.gated, gates.empty_gated
)
gated_backward = _define(
    "gated_backward(Tensor grad, Tensor gate, Tensor up, str activation)"
    " -> (Tensor grad_gate, Tensor grad_up)",
    gates.gated_backward,
    lambda grad, *args: gates.empty_gradients(*args),
)
rotary = _define(
    "rotary(Tensor x, Tensor cos, Tensor sin, bool inverse) -> Tensor",
    rope.rotary,
    lambda x, cos, sin, inverse: rope.empty_rotary(x, cos, sin),
)
OPERATORS = tuple(_REFERENCES)
