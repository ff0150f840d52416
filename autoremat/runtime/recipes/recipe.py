"""A wide tensor that is still pending when the call that returns it is over.

Below autograd it is a plain tensor that is filled late, with a history of its own, so every use
is right by default. Above autograd, a call with a wide result waits too, and one with a narrow
result is planned together with those that it has waited for.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoremat import compat
from autoremat.compat import live, streaming
from autoremat.ir import operators
from autoremat.ir.spec import Spec, leaves, substitute, view_specs
from autoremat.passes.capture.rows import ROW_WISE
from autoremat.runtime.recipes.formulas import Formula, Leaf, Runner

_NARROW = 4
"""A tensor with no more than this share of a recipe's elements is narrow."""
_MOST_PARTS = 256
"""A longer formula, such as a running average's, is made whole and so starts again."""
_WAITING = ROW_WISE | {
    *("amax", "amin", "argmax", "argmin", "gather", "logsumexp", "max", "mean", "min", "sum"),
    *("cross_entropy", "huber_loss", "kl_div", "mse_loss", "nll_loss", "smooth_l1_loss", "topk"),
}
"""The functions that tiles can follow."""
_RAW = {
    *("__array__", "__deepcopy__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__"),
    *("apply_", "const_data_ptr", "data_ptr", "is_pinned", "is_shared", "map_", "numpy"),
    *("record_stream", "share_memory_", "storage", "tolist", "untyped_storage"),
}
"""Methods that reach a tensor's memory without the dispatcher."""
_WATCHING = frozenset({"register_hook", "retain_grad"})
_BYPASSED = (
    "This wide output was never made whole, and something has already been computed from it in "
    "tiles, so its own gradient cannot be had. Call retain_grad() or register_hook() on it before "
    "its first use, with the loss outside the model, or pass exact=True."
)


@dataclass(eq=False)
class RecipeStore:
    """What a recipe and its views share."""

    formula: Formula | None
    """Until it is `whole`."""
    spec: Spec
    runner: Runner
    whole: Tensor | None = None
    is_watched: bool = False
    """Whether someone wants to see its gradient, which tiles would go around."""
    is_bypassed: bool = False
    hooks: list[dict[int, Any]] = field(default_factory=list)
    """Those of each of its autograd nodes that someone has asked for."""
    earlier: list[list[dict[int, Any]]] = field(default_factory=list)
    """The `hooks` of the recipes that it was computed from."""

    def fill(self) -> None:
        if self.whole is None:
            assert self.formula is not None
            with compat.no_torch_function(), torch.inference_mode(False), torch.no_grad():
                self.whole, self.formula = self.formula.run(self.formula.tensors()), None


class Recipe(Tensor):
    """The wide result of a head, or of calls on one. `pending_recipe` makes it."""

    runs_at_once = True
    """A stream does not record the calls on it."""
    store: RecipeStore
    formula: Formula | None
    """None once something has changed it, or for a view that has been taken unseen."""

    @staticmethod
    def over(store: RecipeStore, spec: Spec) -> Recipe:
        layout = {"strides": spec.stride, "storage_offset": spec.offset}
        recipe: Recipe = compat.tensor_filled_later(
            Recipe, spec.shape, dtype=spec.dtype, device=spec.device, **layout
        )
        recipe.store, recipe.formula = store, None
        return recipe

    @property
    def can_wait(self) -> bool:
        """Whether running its formula is the same as reading it, for gradients too."""
        if self.formula is None or self.store.whole is not None:
            return False
        if not (torch.is_grad_enabled() and self.requires_grad):
            return True
        # A custom function that returns it has given it another backward.
        is_own = self.grad_fn is not None and live.function_of(self.grad_fn) in (None, _History)
        return is_own and not (self.store.is_watched or any(self.store.hooks))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with compat.no_subclass_functions():
            if name in _RAW and isinstance(args[0], Recipe):
                args[0].store.runner.counted(args[0].store.fill, (), {})
                real = _real(args[0]).requires_grad_(args[0].requires_grad)
                if name == "__deepcopy__":
                    return copy.deepcopy(real)
                return func(real, *args[1:], **kwargs)
            if name in _WATCHING:
                _watch(args[0])
            elif func == Tensor.grad_fn.__get__ and (node := func(*args)) is not None:  # type: ignore[union-attr]
                for register in (node.register_prehook, node.register_hook):
                    with register(id) as handle:
                        args[0].store.hooks.append(handle.hooks_dict_ref())
            elif func is torch.autograd.grad:
                _watch(args[1])
            elif name == "backward":
                _watch(kwargs.get("inputs"))
            elif name in ("__set__", "detach_", "requires_grad_") and isinstance(args[0], Recipe):
                return _changed(func, args, kwargs)
            waits = name.strip("_") in _WAITING
            if waits and (result := _without_filling(func, args, kwargs)) is not None:
                return result
            if (first := next(leaves((args, kwargs), Recipe), None)) is None:
                return func(*args, **kwargs)
            return first.store.runner.counted(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        changes_shape = operators.has_tag(func, torch.Tag.inplace_view)
        view = operators.out_of_place(func) if changes_shape else func
        if isinstance(first, Recipe) and view is not None and operators.is_view(view):
            specs = view_specs(view, _spec(first), args[1:], kwargs)
            if changes_shape:
                assert isinstance(specs, Spec)
                compat.set_geometry(first, specs.shape, specs.stride, specs.offset)
                first.formula = None
                return first
            if all(spec.dtype == first.dtype for spec in leaves(specs, Spec)):
                return substitute(specs, Spec, lambda spec: Recipe.over(first.store, spec))
        if changes_shape and isinstance(first, Recipe):
            raise NotImplementedError(f"{func} cannot change a wide output. Apply it to a clone.")
        recipes: dict[int, Recipe] = {}

        def real(recipe: Recipe) -> Tensor:
            tensor = _real(recipe)
            recipes[id(tensor)] = recipe
            return tensor

        args, kwargs = substitute((tuple(args), kwargs), Recipe, real)
        return substitute(func(*args, **kwargs), Tensor, lambda x: recipes.get(id(x), x))


def _spec(recipe: Recipe) -> Spec:
    with compat.no_torch_function():
        return Spec.of(recipe, int(recipe.storage_offset()))


def _real(recipe: Recipe) -> Tensor:
    recipe.store.fill()
    assert recipe.store.whole is not None
    return _spec(recipe).view_of(recipe.store.whole).detach()


def _watch(tensors: Any) -> None:
    for recipe in leaves(tensors, Recipe):
        if recipe.store.is_bypassed:
            raise RuntimeError(_BYPASSED)
        recipe.store.is_watched = True


def _changed(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """After a change to its data or its history, the formula no longer says all about it."""
    recipe = args[0]
    recipe.formula = None
    if getattr(getattr(func, "__self__", None), "__name__", "") != "data":
        return func(*args, **kwargs)
    value = args[1].detach()
    if (value.shape, value.dtype, value.device) != (recipe.shape, recipe.dtype, recipe.device):
        raise NotImplementedError("A wide output's data can only be set to a tensor like it.")
    whole = _real(value) if isinstance(value, Recipe) else value
    spec = _spec(recipe)
    if not (spec.same_layout(Spec.of(whole)) and spec.offset == whole.storage_offset()):
        whole = spec.view_of(whole.new_empty(spec.extent)).copy_(whole)
    recipe.store = RecipeStore(None, spec, recipe.store.runner, whole)
    return None


def _without_filling(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The call's result, or None if its recipes have to be made whole for it."""
    recipes = [*leaves((args, kwargs), Recipe)]
    if not (recipes and all(recipe.can_wait and recipe.numel() for recipe in recipes)):
        return None
    wide, runner = max(recipes, key=Tensor.numel), recipes[0].store.runner
    signature = runner.describe(func, args, kwargs)
    if signature is None or {kind.spec.device for kind in signature.results} != {wide.device}:
        return None

    def part(given: Any) -> Any:
        """What the formula keeps of an argument, which the caller may go on to change."""
        if isinstance(given, Recipe):
            return given.formula
        if isinstance(given, slice):
            bounds = given.start, given.stop, given.step
            return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
        if isinstance(given, np.ndarray):
            return given.copy()
        is_narrow = _NARROW * given.numel() <= wide.numel()
        return Leaf(given.clone() if is_narrow or streaming.has_foreign_memory(given) else given)

    formula = Formula(func, *substitute((tuple(args), kwargs), Tensor | slice | np.ndarray, part))
    if len(formula.order()) > _MOST_PARTS:
        return None
    if any(alias is not None for alias in signature.aliases):
        # A real view, so that writes and gradients reach its base.
        result = func(*args, **kwargs)
        for n, view in enumerate(leaves(result, Recipe)):
            own = formula if view is result else Formula(operator.getitem, (formula, n))
            if not any(view is recipe for recipe in recipes):
                view.formula = own
        return result
    first, *others = (kind.spec for kind in signature.results)
    is_wide = _NARROW * first.numel > wide.numel() or first.shape[-1:] == wide.shape[-1:]
    if is_wide and len(first.shape) > 1 and first.numel and not others:
        result = pending_recipe(formula, first, signature.results[0].requires_grad, runner)
    else:
        result = runner.run(formula, formula.tensors())
    for recipe in (recipe for recipe in recipes if recipe.requires_grad):
        for tensor in (x for x in leaves(result, Tensor) if x.requires_grad):
            _bypass(recipe.store, tensor)
    return result


def _bypass(store: RecipeStore, result: Tensor) -> None:
    """`result` has been computed from the recipe's formula, so no gradient passes its nodes."""

    def check(_: object) -> None:
        if any(map(any, (hooks, *earlier))):
            raise RuntimeError(_BYPASSED)

    hooks, earlier, store.is_bypassed = store.hooks, store.earlier, True
    if not isinstance(result, Recipe):
        result.grad_fn.register_prehook(check)  # type: ignore[union-attr]
    else:
        result.store.earlier += (hooks, *store.earlier)


def pending_recipe(formula: Formula, spec: Spec, requires_grad: bool, runner: Runner) -> Recipe:
    """The formula's result, not yet computed."""
    make = functools.partial(Recipe.over, RecipeStore(formula, spec, runner), spec)
    with torch.set_grad_enabled(requires_grad):
        recipe: Recipe = _History.apply((formula, runner, make), *formula.tensors())
    recipe.formula = formula
    return recipe


class _History(torch.autograd.Function):
    """The history of a recipe, which a gradient passes only if the recipe was used whole."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Formula, Runner, Any], *_: Tensor) -> Tensor:
        ctx.formula, ctx.runner, make = how
        return make()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        formula, nests = ctx.formula, torch.is_grad_enabled()
        if formula is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Specify retain_graph=True in the earlier call."
            )
        ctx.formula = formula if compat.backward_retains_graph() else None
        pairs = zip(formula.tensors(), ctx.needs_input_grad[1:], strict=True)
        with torch.enable_grad():
            given = [x.view_as(x) if nests else x.detach().requires_grad_(n) for x, n in pairs]
            product = Formula(_product, (formula, Leaf(seed)), autocast=())
            if nests:  # A graph of the backward pass would keep every tile anyway.
                total = ctx.runner.counted(product.run, ([*given, seed],), {})
            else:
                total = ctx.runner.run(product, [*given, seed])
        wanted = [x for x in given if x.requires_grad]
        found = iter(torch.autograd.grad(total, wanted, create_graph=nests, allow_unused=True))
        return None, *(next(found) if x.requires_grad else None for x in given)


def _product(wide: Tensor, seed: Tensor) -> Tensor:
    """Its gradient for `wide` is `seed`."""
    return (wide * seed).sum()
