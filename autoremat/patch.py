"""The object that takes the place of a model's `forward`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoremat.engine import Engine
from autoremat.options import Options, refuse_data_parallel
from autoremat.passes import compat
from autoremat.passes.capture import is_tracing

_ATTRIBUTE = "_autoremat"


class PlannedForward:
    """Looks like a bound method, but unlike one it survives pickling.

    It has no `__wrapped__`, because accelerate strips whatever does. Copies and pickles keep the
    options and plan again, since a plan refers to the very objects that it was captured from.
    """

    def __init__(
        self, model: nn.Module, options: Options, inner: Callable[..., Any] | None
    ) -> None:
        self.__self__, self.options, self.inner = model, options, inner
        self.is_active = True

    __name__ = "forward"

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine(self.__self__, self.original, self.options)

    @functools.cached_property
    def original(self) -> Callable[..., Any]:
        return self.inner or type(self.__self__).forward.__get__(self.__self__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)

    @property
    def __func__(self) -> Callable[..., Any]:
        """For libraries that unbind `forward` in order to wrap it."""

        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            patch = find(model)
            return (patch or type(model).forward.__get__(model))(*args, **kwargs)

        signature = self.__signature__
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [first, *signature.parameters.values()]
        forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return forward

    @compat.hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.is_active and torch.is_grad_enabled()) or is_tracing():
            return self.original(*args, **kwargs)
        if compat.in_functorch_transform():
            raise RuntimeError(
                "autoremat does not work inside torch.func transforms such as grad and vmap. "
                "Call autoremat.restore(model) first."
            )
        return self.engine.run(args, kwargs)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self.is_active = False
        try:
            yield
        finally:
            self.is_active = True

    def __reduce__(self) -> tuple[Any, ...]:
        state = {k: v for k, v in vars(self).items() if k not in ("engine", "original")}
        return object.__new__, (type(self),), state


def find(model: nn.Module) -> PlannedForward | None:
    return vars(model).get(_ATTRIBUTE)


def require(model: object) -> PlannedForward:
    """The patch of `model`, or of the model inside wrappers such as DDP and `torch.compile`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an optimized torch.nn.Module, not a {type(model).__name__}")
    patch = next(filter(None, map(find, model.modules())), None)
    if patch is None:
        raise ValueError(
            "This model is not optimized. Call autoremat.optimize(model, budget) first."
        )
    return patch


def prepare(model: nn.Module, options: Options) -> PlannedForward:
    """A patch for `model`, in place of any that it has. The model is not changed."""
    old = find(model)
    return PlannedForward(model, options, old.inner if old else vars(model).get("forward"))


def install(patch: PlannedForward) -> None:
    model = patch.__self__
    old = find(model)
    if old is not None and vars(model).get("forward") is not old:
        # A library has wrapped the old patch, so that one has to stay in place.
        vars(old).clear()
        vars(old).update(vars(patch))
        return
    vars(model).update({_ATTRIBUTE: patch, "forward": patch})
    vars(model)[compat.DATA_PARALLEL_HOOK] = refuse_data_parallel


def uninstall(model: nn.Module) -> None:
    patch = vars(model).pop(_ATTRIBUTE, None)
    if patch is None:
        return
    patch.is_active = False
    vars(patch).pop("engine", None)
    vars(model).pop(compat.DATA_PARALLEL_HOOK, None)
    if vars(model).get("forward") is patch:
        del model.forward
        if patch.inner is not None:
            model.forward = patch.inner
