"""Where recipes come from: a head that a graph has left out, or one that runs as Python."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoremat import compat, devices
from autoremat.compat import live, patches
from autoremat.ir.graph import Head
from autoremat.passes.capture import sources
from autoremat.passes.lowering.lower import loss_room, recipe_room
from autoremat.runtime.recipes import shortcuts as _  # noqa: F401
from autoremat.runtime.recipes.formulas import Formula, Leaf
from autoremat.runtime.recipes.recipe import Recipe, later
from autoremat.stream.heads import Deferred

_WIDENING = 8
"""Python gives no sight of what follows a layer, so only its shape tells a head from an MLP."""


def lazy_heads(model: nn.Module, budget: int) -> contextlib.AbstractContextManager[None]:
    """Within it, each head whose result would crowd `budget` gives a recipe."""
    widest = max((len(p) for p in model.parameters() if p.dim() == 2), default=0)

    def linear(plainly: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        x, given = input, (input, weight, bias)
        if weight.dim() != 2 or len(weight) != widest or not _is_head(x, weight, bias, budget):
            return plainly(*given)
        dtype = plainly(x.detach()[:0], weight.detach()[:0]).dtype  # As autocast has it.
        with compat.no_autocast():
            x = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
            values = weight.detach().to(dtype, copy=weight.requires_grad)
            return _linear(x, weight, values, None if bias is None else bias.to(dtype, copy=True))

    return patches.patched(functional, "linear", linear)


def _is_head(x: Tensor, weight: Tensor, bias: Tensor | None, budget: int) -> bool:
    given = [tensor for tensor in (x, weight, bias) if tensor is not None]
    if not all(
        type(tensor) in (Tensor, nn.Parameter) and live.is_dense(tensor) for tensor in given
    ):
        return False
    width, inner = weight.shape
    if x.dim() < 2 or x.shape[-1] != inner or (bias is not None and bias.shape != (width,)):
        return False
    # The user's own checkpoint would run it again as it is written, and find other tensors saved.
    packer = compat.saved_tensor_packer()
    if not torch.is_grad_enabled() or (
        packer is not None and not sources.is_ours(getattr(packer, "func", packer))
    ):
        return False
    rows = math.prod(x.shape[:-1])
    is_wide = width >= _WIDENING * inner > 0 and x.is_floating_point()
    return is_wide and Head.is_in_the_way(rows, inner, width, budget, is_seeded=True)


def room_for(tensors: Sequence[Tensor], device: devices.Device) -> tuple[int, int]:
    """The lasting and the passing bytes of a loss on the recipes among `tensors`."""
    lasting = passing = 0
    for recipe in tensors:
        if isinstance(recipe, Recipe) and recipe.formula is not None:
            parts = [leaf.tensor for leaf in recipe.formula.leaves() if leaf.tensor.requires_grad]
            inner, width = recipe.formula.leaves()[0].tensor.shape[-1], recipe.shape[-1]
            trained = 4 * inner * width * any(x.shape == (width, inner) for x in parts)
            rows = recipe.numel() // width
            own = recipe_room(Head(0, inner, width, 0, trained), rows, True, device)
            seeds = loss_room([(device.footprint(4 * rows * inner), torch.float32)])
            lasting, passing = lasting + own[0] + seeds[0], passing + own[1] + seeds[1]
    return lasting, passing


def recipe_of(head: Deferred) -> Tensor:
    with compat.no_autocast():
        result = _linear(head.x, head.weight, head.values, head.bias)
        for name, args, kwargs in head.methods:
            result = getattr(result, name)(*args, **kwargs)
    if isinstance(result, Recipe):
        result.store.is_bypassed = head.has_readers
    return result


def _linear(x: Tensor, weight: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """Only `values` may be shared with other code."""
    if weight.requires_grad:
        values = _Snapshot.apply(weight, [values])
    shape: Sequence[int] = (*x.shape[:-1], len(values))
    linear = patches.unpatched(functional.linear)
    if not x.numel():
        return linear(x, values, bias)
    parts = Leaf.of(x, True), Leaf.of(values, False), None if bias is None else Leaf.of(bias, False)
    rows = math.prod(x.shape[:-1])
    size = Head(0, x.shape[-1], len(values), 0, 0).tile_rows(rows, devices.of(x.device).is_host)
    return later(Formula(linear, parts, autocast=()), shape, size)


class _Snapshot(torch.autograd.Function):
    """A weight's values as they were in the forward pass, with the weight's own gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None
