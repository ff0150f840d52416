"""RMSNorm as models write it out, and LayerNorm, each alone or with the residual add before it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoremat.ir.edit import Editor, Rewrite
from autoremat.ir.uses import FLOATS, Uses, is_call, is_cast, is_sum
from autoremat.kernels import ops
from autoremat.passes.variants.fuse.site import Site, operands, site
from autoremat.values.costed import Pick

aten = torch.ops.aten


@dataclass(frozen=True)
class _Norm:
    site: Site
    x: fx.Node
    parameters: tuple[fx.Node | None, ...]
    """The weight, and for LayerNorm the bias."""
    eps: float


def rms_norms(uses: Uses, residual: bool) -> Iterator[Rewrite]:
    for rsqrt in uses.calls(aten.rsqrt.default):
        norm = _rms_norm(uses, rsqrt)
        if norm is not None:
            yield functools.partial(_rewrite, norm, residual)


def layer_norms(uses: Uses, residual: bool) -> Iterator[Rewrite]:
    for node in uses.calls(aten.native_layer_norm.default):
        arguments: Any = node.args
        x, shape, weight, bias, eps = arguments
        y, *statistics = uses.users[node]
        alone = not any(uses.forward_users(n) or n in uses.returned for n in statistics)
        if alone and len(shape) == 1 and uses.spec(x).dtype in FLOATS:
            found = site(uses, [node], y, [x, weight, bias], absorb=True)
            if found is not None:
                yield functools.partial(_rewrite, _Norm(found, x, (weight, bias), eps), residual)


def _rms_norm(uses: Uses, rsqrt: fx.Node) -> _Norm | None:
    """`weight * x * rsqrt(mean(x ** 2) + eps)`, with casts before, between or after."""
    shifted: Any = rsqrt.args[0]
    if not operands(shifted, aten.add.Tensor) or not isinstance(shifted.args[1], float):
        return None
    mean, eps = shifted.args
    if not is_call(mean, aten.mean.dim) or mean.kwargs or mean.args[2:] != (True,):
        return None
    square = mean.args[0]
    if not is_call(square, aten.pow.Tensor_Scalar) or square.args[1] != 2:
        return None
    x, inside = square.args[0], [square, mean, shifted, rsqrt]
    shape = uses.spec(x).shape
    if [dim % len(shape) for dim in mean.args[1] or ()] != [len(shape) - 1]:
        return None
    sources = [x]
    if is_cast(uses, x) and uses.spec(x).dtype is torch.float32:
        inside.append(x)
        x = x.args[0]
        sources.append(x)
    y, *more = uses.forward_users(rsqrt) or [rsqrt]
    if more or not any(a is rsqrt and b in sources for a, b in operands(y, aten.mul.Tensor)):
        return None
    weight, dtype = None, uses.spec(x).dtype
    while len(uses.forward_users(y)) == 1 and y not in uses.returned:
        [user] = uses.forward_users(y)
        scales = [b for a, b in operands(user, aten.mul.Tensor) if a is y and uses.is_tensor(b)]
        if weight is None and scales and uses.spec(scales[0]).shape == shape[-1:]:
            weight = scales[0]
        elif not (is_cast(uses, user) and uses.spec(user).dtype is dtype):
            break
        inside.append(y)
        y = user
    if dtype not in FLOATS or uses.spec(y).dtype is not dtype:
        return None
    found = site(uses, [*inside, y], y, [x, weight], absorb=True)
    return _Norm(found, x, (weight,), eps) if found else None


def _can_take_in(uses: Uses, norm: _Norm) -> bool:
    """Whether the norm's input is a residual sum that the kernel can make itself."""
    x = norm.x
    if not is_sum(x) or not all(map(uses.is_tensor, x.args)) or uses.writers[x]:
        return False
    alike = all(uses.spec(term)[:3] == uses.spec(x)[:3] for term in x.all_input_nodes)
    ready = (p is None or p in uses.inputs for p in norm.parameters)
    return alike and all(ready) and all(uses.is_steady(term, x) for term in x.all_input_nodes)


def _rewrite(norm: _Norm, residual: bool, editor: Editor) -> None:
    found, x, uses = norm.site, norm.x, norm.site.uses
    if not found.is_free(editor):
        return
    residual = residual and not editor.is_replaced(x) and _can_take_in(uses, norm)
    is_rms = len(norm.parameters) == 1
    name = ("RMSNorm" if is_rms else "LayerNorm") + (" with residual add" if residual else "")
    call = functools.partial(editor.call, pick=Pick("fused", name))
    made: list[fx.Node] = []

    def run() -> list[fx.Node]:
        terms = x.args if residual else (x, None)
        op = ops.rms_norm if is_rms else ops.layer_norm
        made[:] = made or call(op, *terms, *norm.parameters, norm.eps, 0.0)
        return made

    if residual:
        editor.instead(x, lambda: editor.like(run()[1], uses.spec(x)))
    found.forward(editor, lambda: run()[0])

    other = next(iter(found.sums[0].others), None) if found.sums[0] else None
    if other is not None and uses.position.get(other, -1) > uses.position[found.start]:
        other = None

    def backward(received: fx.Node) -> Sequence[fx.Node]:
        op = ops.rms_norm_backward if is_rms else ops.layer_norm_backward
        return call(op, received, other, x, norm.parameters[0], *made[2:], 0.0, *found.wanted[1:])

    found.backward(editor, backward, other)
