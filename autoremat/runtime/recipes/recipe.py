"""A tensor that is made when something first needs all of it.

Below autograd it is a plain tensor that is filled late, with a history of its own, so every use
is right by default. Above autograd, a few functions take a shortcut that never fills it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from autoremat import compat
from autoremat.ir import operators
from autoremat.ir.spec import Spec, leaves, substitute, view_specs
from autoremat.passes.variants.tile.rows import contiguous
from autoremat.runtime.recipes.formulas import Formula, Tiling

_RAW = frozenset(
    (
        *("__array__", "__deepcopy__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__"),
        *("apply_", "const_data_ptr", "data_ptr", "is_pinned", "is_shared", "map_", "numpy"),
        *("record_stream", "share_memory_", "storage", "tolist", "untyped_storage"),
    )
)
"""Methods that reach a tensor's memory without the dispatcher."""
_WATCHING = frozenset({"register_hook", "retain_grad"})
_BYPASSED = (
    "This wide output was never made whole, and something has already been computed from it in "
    "tiles, so its own gradient cannot be had. Call retain_grad() or register_hook() on it before "
    "its first use, with the loss outside the model, or pass exact=True."
)


@dataclass(eq=False)
class Store:
    """What a recipe and its views share."""

    tiling: Tiling | None
    spec: Spec
    size: int
    """The rows in a tile."""
    whole: Tensor | None = None
    is_watched: bool = False
    """Whether someone wants to see its gradient, which a shortcut would go around."""
    is_bypassed: bool = False
    hooks: list[dict[int, Any]] = field(default_factory=list)
    """Those of each of its autograd nodes that someone has asked for."""
    earlier: list[list[dict[int, Any]]] = field(default_factory=list)
    """The `hooks` of the recipes that it was computed from."""

    def filled(self) -> Tensor:
        if self.whole is None:
            assert self.tiling is not None
            with compat.no_torch_function(), torch.inference_mode(False):
                self.whole, self.tiling = self.tiling.values(self.spec.shape, self.spec.dtype), None
        return self.whole


class Recipe(Tensor):
    runs_at_once = True
    """A stream does not record the calls on it."""
    store: Store
    formula: Formula | None
    """None for a view whose rows are not rows of its base."""
    classes_last: Recipe | None = None
    """For a view that has the last dimension of a recipe in second place, that recipe."""
    shortcuts: ClassVar[dict[Any, Callable[..., Any]]] = {}
    """By function. Each takes that function and its arguments, and may give `NotImplemented`."""

    @staticmethod
    def over(store: Store, spec: Spec) -> Recipe:
        layout = {"strides": spec.stride, "storage_offset": spec.offset}
        recipe: Recipe = compat.tensor_filled_later(
            Recipe, spec.shape, dtype=spec.dtype, device=spec.device, **layout
        )
        recipe.store, recipe.formula = store, None
        return recipe

    def usable(self) -> Formula | None:
        """Its formula, if running that is the same as reading it, for gradients too."""
        if self.formula is None or self.store.whole is not None:
            return None
        if not (torch.is_grad_enabled() and self.requires_grad):
            return self.formula.detached()
        is_watched = self.store.is_watched or any(self.store.hooks)
        return None if is_watched or self.grad_fn is None else self.formula

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with compat.no_subclass_functions():
            if name in _RAW and isinstance(args[0], Recipe):
                real = _real(args[0]).requires_grad_(args[0].requires_grad)
                return (
                    copy.deepcopy(real)
                    if name == "__deepcopy__"
                    else func(real, *args[1:], **kwargs)
                )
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
            elif func in cls.shortcuts and "out" not in kwargs:
                result = cls.shortcuts[func](func, *args, **kwargs)
                if result is not NotImplemented:
                    return result
            return func(*args, **kwargs)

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
    return _spec(recipe).view_of(recipe.store.filled()).detach()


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
    recipe.store = Store(None, spec, recipe.store.size, whole)
    return None


def bypass(store: Store, result: Tensor) -> None:
    """`result` has been computed from the recipe in tiles, so no gradient passes its nodes."""

    def check(_: object) -> None:
        if any(map(any, (hooks, *earlier))):
            raise RuntimeError(_BYPASSED)

    hooks, earlier, store.is_bypassed = store.hooks, store.earlier, True
    if not isinstance(result, Recipe):
        result.grad_fn.register_prehook(check)  # type: ignore[union-attr]
    else:
        result.store.earlier += (hooks, *store.earlier)


def later(formula: Formula, shape: Sequence[int], size: int) -> Recipe:
    """The formula's result, not yet computed."""
    tiling = Tiling(formula, size)
    with torch.no_grad():
        sample = tiling.sample()
    store = Store(tiling, contiguous(Spec.of(sample), shape), size)
    recipe: Recipe = _Tiled.apply(
        (tiling, lambda: Recipe.over(store, store.spec)), *tiling.tensors()
    )
    recipe.formula = formula
    return recipe


def now(formula: Formula, shape: Sequence[int], size: int) -> Tensor:
    """The formula's result, which is narrow."""
    tiling = Tiling(formula, size)
    with torch.no_grad():
        dtype = tiling.sample().dtype
    return _Tiled.apply((tiling, lambda: tiling.values(shape, dtype)), *tiling.tensors())


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Tiling, Callable[[], Tensor]], *_: Tensor) -> Tensor:
        ctx.tiling, make = how
        return make()

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tiling = ctx.tiling
        if tiling is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Specify retain_graph=True in the earlier call."
            )
        ctx.tiling = tiling if compat.backward_retains_graph() else None
        return None, *tiling.gradients(seed, ctx.needs_input_grad[1:])
