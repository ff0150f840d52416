"""The functions that do not need a recipe whole. Any other, and any unusual call of these, does.

Elementwise functions and selections of rows give another recipe. A function that narrows the rows
runs at once, a tile at a time.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autoremat import compat
from autoremat.ir.spec import Spec, leaves, substitute
from autoremat.runtime.recipes.formulas import Formula, Leaf
from autoremat.runtime.recipes.recipe import Recipe, bypass, later, now

_NARROW = 4
"""A tensor with no more than this share of a recipe's elements is copied, in case it changes."""
_LOSSES = ("cross_entropy", "nll_loss", "kl_div", "mse_loss")


def _shortcut(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(shortcut: Callable[..., Any]) -> Callable[..., Any]:
        for name in names:
            for owner in (functional,) if name in _LOSSES else (torch, Tensor, functional):
                if hasattr(owner, name):
                    Recipe.shortcuts[getattr(owner, name)] = shortcut
        return shortcut

    return register


def _meta(tensor: Tensor) -> Tensor:
    spec = Spec.of(tensor, int(tensor.storage_offset()))
    return spec.view_of(torch.empty(spec.extent, dtype=spec.dtype, device="meta"))


def _on_meta(func: Any, args: Any, kwargs: Any) -> tuple[Tensor, Any]:
    """A stand-in for the first argument, and what the call returns for it."""
    with compat.real_tensors():
        args, kwargs = substitute((tuple(args), kwargs), Tensor, _meta)
        return args[0], func(*args, **kwargs)


def _rowwise(
    make: Callable[..., Tensor], func: Any, args: Any, kwargs: Any, shape: Sequence[int]
) -> Any:
    """`make`'s tensor for a call that treats rows alone, and whose recipes have the same shape."""
    tensors = list(leaves((args, kwargs), Tensor))
    recipes = [tensor for tensor in tensors if isinstance(tensor, Recipe)]
    formulas, wide = {id(recipe): recipe.usable() for recipe in recipes}, recipes[0]
    if None in formulas.values() or any(recipe.shape != wide.shape for recipe in recipes):
        return NotImplemented
    plain = [tensor for tensor in tensors if not isinstance(tensor, Recipe)]
    is_near = all(x.device == wide.device or not x.dim() for x in plain)
    if not is_near or not all(type(x) in (Tensor, torch.nn.Parameter) for x in plain):
        return NotImplemented
    if not wide.numel() or any(x.layout != torch.strided or x.dim() > wide.dim() for x in plain):
        return NotImplemented

    def part(tensor: Tensor) -> Formula | Leaf | None:
        if isinstance(tensor, Recipe):
            return formulas[id(tensor)]
        tensor = tensor if torch.is_grad_enabled() else tensor.detach()
        tensor = tensor.clone() if _NARROW * tensor.numel() <= wide.numel() else tensor
        has_rows = tensor.dim() > 1
        return Leaf.of(tensor.expand(*wide.shape[:-1], -1) if has_rows else tensor, has_rows)

    formula = Formula(func, *substitute((tuple(args), kwargs), Tensor, part))
    result = make(formula, shape, min(recipe.store.size for recipe in recipes))
    for recipe in recipes if result.requires_grad else ():
        if recipe.requires_grad:
            bypass(recipe.store, result)
    return result


@_shortcut(
    *("abs", "add", "clamp", "clone", "div", "exp", "expm1", "log", "log1p", "masked_fill"),
    *("mul", "neg", "pow", "sigmoid", "square", "sub", "tanh", "true_divide", "where"),
    *("__add__", "__mul__", "__neg__", "__pow__", "__radd__", "__rmul__", "__rsub__"),
    *("__sub__", "__truediv__"),
)
def _elementwise(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    shape = next(leaves((args, kwargs), Recipe)).shape
    shapes = (tensor.shape for tensor in leaves((args, kwargs), Tensor))
    is_search = func is torch.where and len(args) + len(kwargs) < 3
    if is_search or "memory_format" in kwargs or torch.broadcast_shapes(*shapes) != shape:
        return NotImplemented
    return _rowwise(later, func, args, kwargs, shape)


@_shortcut("bfloat16", "contiguous", "double", "float", "half", "to")
def _cast(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    recipe, rest = args[0], [*args[1:], *kwargs.values()]
    places = [torch.device(x) for x in rest if isinstance(x, str | torch.device)]
    is_plain = all(isinstance(x, str | torch.device | torch.dtype) for x in rest)
    if not isinstance(recipe, Recipe) or not is_plain or any(p != recipe.device for p in places):
        return NotImplemented
    if func is Tensor.contiguous:
        return recipe if recipe.is_contiguous() else _elementwise(torch.clone, recipe)
    dtype = func(
        torch.empty(0, dtype=recipe.dtype, device=recipe.device), *args[1:], **kwargs
    ).dtype
    return (
        recipe
        if dtype == recipe.dtype
        else _rowwise(later, Tensor.to, (recipe, dtype), {}, recipe.shape)
    )


def _with_last_dim(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """The arguments for a tile, if they name the last dimension of a recipe that comes first."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    if not args or not isinstance(args[0], Recipe) or type(dim) is not int:
        return None
    if dim not in (-1, args[0].dim() - 1):
        return None
    return ((args[0], -1, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"dim": -1})


@_shortcut("log_softmax", "softmax")
def _along_a_row(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = _with_last_dim(args, kwargs)
    return NotImplemented if call is None else _rowwise(later, func, *call, args[0].shape)


@_shortcut("amax", "amin", "argmax", "argmin", "gather", "logsumexp", "mean", "sum")
def _narrowing(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, call = func.__name__, _with_last_dim(args, kwargs)
    if name in ("mean", "sum") and len(args) == 1 and not kwargs and args[0].is_floating_point():
        each = _narrowing(func, args[0], -1, dtype=_summing(args[0].dtype))
        return each if each is NotImplemented else func(each).to(args[0].dtype)
    others = [*leaves((args[1:], kwargs), Tensor)]
    if call is None or any(x.shape[:-1] != args[0].shape[:-1] for x in others):
        return NotImplemented
    return _rowwise(now, func, *call, _on_meta(func, args, kwargs)[1].shape)


def _summing(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@functools.cache
def _signature(func: Any) -> inspect.Signature:
    return inspect.signature(func)


def _loss_arguments(
    func: Any, args: Any, kwargs: Any
) -> tuple[Any, Any, str, dict[str, Any]] | None:
    given = dict(_signature(func).bind(*args, **kwargs).arguments)
    if any(given.pop(old, None) is not None for old in ("size_average", "reduce")):
        return None
    return given.pop("input"), given.pop("target"), given.pop("reduction", "mean"), given


@_shortcut("cross_entropy", "nll_loss")
def _by_class(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (call := _loss_arguments(func, args, kwargs)) is None:
        return NotImplemented
    scores, target, reduction, options = call
    source = getattr(scores, "classes_last", None)
    if source is not None and target.shape == source.shape[:-1]:
        rows = _reshaping(torch.flatten, source, 0, -2)
        options |= {"reduction": reduction}
        loss = (
            rows if rows is NotImplemented else _by_class(func, rows, target.flatten(), **options)
        )
        if loss is NotImplemented:
            return loss
        return loss.view(target.shape) if reduction == "none" else loss
    is_soft, weight = target.is_floating_point(), options.get("weight")
    if (
        not isinstance(scores, Recipe)
        or scores.dim() != 2
        or reduction not in ("none", "mean", "sum")
    ):
        return NotImplemented
    if target.shape != (scores.shape if is_soft else scores.shape[:1]):
        return NotImplemented

    def each(scores: Tensor, target: Tensor, **options: Any) -> Tensor:
        return func(scores, target if is_soft else target[:, 0], reduction="none", **options)

    given = scores, target if is_soft else target[:, None]
    losses = _rowwise(now, each, given, options, scores.shape[:1])
    if losses is NotImplemented or reduction == "none":
        return losses
    total = losses.sum(dtype=_summing(losses.dtype))
    if reduction == "mean" and is_soft:
        total = total / len(losses)
    elif reduction == "mean":
        live = target.long() != options.get("ignore_index", -100)
        weights = live if weight is None else weight[target.long() * live] * live
        # With every label ignored the loss is NaN, and the gradients are zero.
        total = total / weights.sum(dtype=total.dtype)
    return total.to(losses.dtype)


@_shortcut("kl_div", "mse_loss")
def _by_element(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (call := _loss_arguments(func, args, kwargs)) is None:
        return NotImplemented
    scores, target, reduction, options = call
    ways = ("none", "sum", "batchmean" if func is functional.kl_div else "mean")
    if scores.shape != target.shape or reduction not in ways or options.get("weight") is not None:
        return NotImplemented
    terms = _rowwise(later, func, (scores, target), options | {"reduction": "none"}, scores.shape)
    if terms is NotImplemented or reduction == "none":
        return terms
    total = _narrowing(torch.sum, terms, -1, dtype=_summing(terms.dtype)).sum()
    count = {"sum": 1, "mean": terms.numel(), "batchmean": len(terms)}[reduction]
    return (total / count).to(terms.dtype)


def _viewed(func: Any, args: Any, kwargs: Any, select: Callable[[Tensor], Any]) -> Any:
    """A real view, so that writes and gradients reach its base, which also has a formula."""
    formula, result = args[0].usable(), func(*args, **kwargs)
    if formula is None:
        return result
    chosen = {
        leaf: [*leaves(select(leaf.checked()), Tensor)]
        for leaf in formula.leaves()
        if leaf.has_rows
    }
    for index, view in enumerate(leaves(result, Recipe)):
        if view is not args[0]:
            view.formula = formula.mapped(
                lambda x, at=index: Leaf.of(chosen[x][at], True) if x.has_rows else x  # type: ignore[misc]
            )
    return result


def _copied(recipe: Recipe, select: Callable[[Tensor], Tensor]) -> Any:
    if (formula := recipe.usable()) is None:
        return NotImplemented
    formula = formula.on_rows(select)
    rows = next(leaf for leaf in formula.leaves() if leaf.has_rows).tensor.shape[:-1]
    if not rows or not math.prod(rows):
        return NotImplemented
    result = later(formula, (*rows, recipe.shape[-1]), recipe.store.size)
    if result.requires_grad:
        bypass(recipe.store, result)
    return result


@_shortcut("flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view")
def _reshaping(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or not isinstance(args[0], Recipe) or not args[0].numel():
        return NotImplemented
    recipe, (before, after) = args[0], _on_meta(func, args, kwargs)
    if after.dim() < 2 or (after.shape[-1], after.dtype) != (recipe.shape[-1], recipe.dtype):
        return NotImplemented

    def select(leaf: Tensor) -> Tensor:
        return leaf.reshape(*after.shape[:-1], leaf.shape[-1])

    is_view = after.untyped_storage() is before.untyped_storage()
    return _viewed(func, args, kwargs, select) if is_view else _copied(recipe, select)


@_shortcut("moveaxis", "movedim", "permute", "swapaxes", "transpose")
def _turning(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Losses over sequences take the classes in the second dimension."""
    view = func(*args, **kwargs)
    if args and isinstance(view, Recipe) and view.dim() > 2:
        back = view.movedim(1, -1)
        if (back.shape, back.stride()) == (args[0].shape, args[0].stride()):
            view.classes_last = args[0] if view.requires_grad == args[0].requires_grad else None
    return view


@_shortcut("chunk", "split", "unbind")
def _splitting(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args or not isinstance(args[0], Recipe):
        return NotImplemented
    is_unbind, rank = func.__name__ == "unbind", args[0].dim()
    dim = (*args[1 if is_unbind else 2 :], kwargs.get("dim", 0))[0]
    if type(dim) is not int or dim % rank == rank - 1 or rank - is_unbind < 2:
        return NotImplemented
    return _viewed(func, args, kwargs, lambda leaf: func(leaf, *args[1:], **kwargs))


@_shortcut("detach")
def _detaching(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _viewed(func, args, kwargs, Tensor.detach) if args else NotImplemented


@_shortcut("__getitem__")
def _indexing(func: Any, recipe: Any, index: Any, /) -> Any:
    items = index if type(index) is tuple else (index,)
    if not isinstance(recipe, Recipe) or not all(map(_is_plain_index, items)):
        return NotImplemented
    masks = [x for x in items if isinstance(x, Tensor) and x.dtype is torch.bool]
    taken = sum(x is not None and x is not ... for x in items) + sum(x.dim() - 1 for x in masks)
    reaches_columns = taken >= recipe.dim() or any(x is ... for x in items)
    if reaches_columns and not (isinstance(items[-1], slice) and items[-1] == slice(None)):
        return NotImplemented
    if any(isinstance(x, Tensor) for x in items):
        return _copied(recipe, lambda leaf: leaf[index])
    if recipe.dim() - sum(type(x) is int for x in items) < 2:
        return NotImplemented
    return _viewed(func, (recipe, index), {}, lambda leaf: leaf[index])


def _is_plain_index(item: Any) -> bool:
    if isinstance(item, slice):
        return not isinstance(item.start, Recipe) and not isinstance(item.stop, Recipe)
    if type(item) is Tensor:  # One without dimensions would give a view, as a number does.
        return item.dtype in (torch.bool, torch.int64) and item.dim() > 0
    return item is None or item is ... or type(item) is int
