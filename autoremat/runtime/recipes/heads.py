"""Where recipes come from: a head that a graph has left out, or one that runs as Python."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoremat import compat
from autoremat.compat import live, patches
from autoremat.ir.graph import Head
from autoremat.ir.spec import Spec, leaves, substitute
from autoremat.passes.capture import sources
from autoremat.passes.capture.piece import Slot
from autoremat.passes.lowering.reserves import loss_room
from autoremat.runtime.recipes.formulas import Formula, Leaf, Runner
from autoremat.runtime.recipes.recipe import Recipe, pending_recipe
from autoremat.stream.heads import Deferred

_WIDENING = 8
"""Python gives no sight of what follows a layer, so only its shape tells a head from an MLP."""


@contextlib.contextmanager
def lazy_heads(
    model: nn.Module, budget: int, runner: Runner, is_evaluation: bool = False
) -> Iterator[list[int]]:
    """Within it, each head whose result would crowd `budget` gives a recipe. Lists their widths.

    `is_evaluation` is for a sharded model's call without gradients, whose weights do not last.
    """
    widths = [m.out_features for m in model.modules() if isinstance(m, nn.Linear)]
    widest = max([0, *widths, *(len(p) for p in model.parameters() if p.dim() == 2)])
    made: list[int] = []

    def linear(original: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        x, given = input, (input, weight, bias)
        is_widest = weight.dim() == 2 and len(weight) == widest
        if not (is_widest and (is_evaluation or _is_final()) and _is_head(*given, budget)):
            return original(*given)
        made.append(widest)
        dtype = original(x.detach()[:0], weight.detach()[:0]).dtype  # As autocast has it.
        with compat.no_autocast():
            x = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
            values = weight.detach().to(dtype, copy=weight.requires_grad or is_evaluation)
            bias = None if bias is None else bias.to(dtype, copy=True)
            return _linear(Deferred(x, values if is_evaluation else weight, values, bias), runner)

    with patches.patched(functional, "linear", linear):
        yield made


def _is_final() -> bool:
    """The user's own checkpoint would run a call again as written, and find other tensors saved."""
    packer = compat.saved_tensor_packer()
    is_ours = packer is None or sources.is_ours(getattr(packer, "func", packer))
    return torch.is_grad_enabled() and is_ours


def _is_head(x: Tensor, weight: Tensor, bias: Tensor | None, budget: int) -> bool:
    given = leaves((x, weight, bias), Tensor)
    if not all(type(each) in (Tensor, nn.Parameter) and live.is_dense(each) for each in given):
        return False
    width, inner = weight.shape
    if x.dim() < 2 or x.shape[-1] != inner or (bias is not None and bias.shape != (width,)):
        return False
    rows = math.prod(x.shape[:-1])
    is_wide = width >= _WIDENING * inner > 0 and x.is_floating_point()
    return is_wide and Head.is_in_the_way(rows, inner, width, budget, is_seeded=True)


def room_for(tensors: Sequence[Tensor]) -> tuple[int, int]:
    """The lasting and the passing bytes of a loss on the recipes among `tensors`."""
    lasting = passing = 0
    for own in (formula.room(True) for formula in _formulas(tensors)):
        seeds = loss_room([(own[2], torch.float32)])
        lasting, passing = lasting + own[0] + seeds[0], passing + own[1] + seeds[1]
    return lasting, passing


def sources_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Where a backward pass arrives that goes around the recipes among `tensors`."""
    return [source for formula in _formulas(tensors) for source in formula.tensors()]


def _formulas(tensors: Sequence[Tensor]) -> list[Formula]:
    return [recipe.formula for recipe in leaves(tensors, Recipe) if recipe.formula is not None]


def recipes_of(heads: Sequence[Deferred], runner: Runner) -> list[Tensor]:
    """A call that several of them come from is made once, so that views share their memory."""
    made: dict[object, Tensor] = {}
    results = []
    for head in heads:
        with compat.no_autocast():
            if (key := ("head", id(head.x))) not in made:
                made[key] = _linear(head, runner)
            result = made[key]
            for ref, function, *given in head.methods:
                if ref not in made:
                    args, kwargs = substitute(given, Slot, lambda _, x=result: x)  # type: ignore[misc]
                    made[ref] = function(*args, **kwargs)
                result = made[ref]
        if isinstance(result, Recipe):
            result.store.is_bypassed |= head.has_readers
        results.append(result)
    return results


def _linear(head: Deferred, runner: Runner) -> Tensor:
    """Only the head's `values` may be shared with other code."""
    x, weight, values, bias = head[:4]
    if weight.requires_grad:
        values = _Snapshot.apply(weight, [values])
    width, inner = values.shape
    sizes = Head(0, inner, width, x.element_size(), weight.nbytes * weight.requires_grad)
    parts = Leaf(x), Leaf(values), None if bias is None else Leaf(bias)
    formula = Formula(compat.LINEAR, parts, autocast=(), head=sizes)
    requires_grad = any(tensor.requires_grad for tensor in formula.tensors())
    spec = Spec.of(x).contiguous((*x.shape[:-1], width))
    return pending_recipe(formula, spec, requires_grad and torch.is_grad_enabled(), runner)


class _Snapshot(torch.autograd.Function):
    """A weight's values as they were in the forward pass, with the weight's own gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None
