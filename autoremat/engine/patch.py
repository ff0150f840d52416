"""The objects that take the place of `forward` in a model and in its modules."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoremat import _released, compat
from autoremat.compat import wrappers
from autoremat.engine.engine import Engine
from autoremat.engine.inference import Inference
from autoremat.passes.capture import sources
from autoremat.passes.capture.tracer import current_tracer
from autoremat.planning.options import Options, refuse_data_parallel
from autoremat.stream.request import Request

_ATTRIBUTE = "_autoremat"


class _Forward:
    """Looks like a bound method, but unlike one it survives pickling."""

    __name__ = "forward"
    _TRANSIENT: tuple[str, ...] = ()

    def __init__(self, module: nn.Module, inner: Callable[..., Any] | None) -> None:
        """`inner` is the `forward` that the instance had, if it had its own."""
        self.__self__, self.inner = module, inner

    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return _call_class_forward(self.__self__, args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner or _class_forward(self.__self__))

    @property
    def __code__(self) -> types.CodeType:
        """Libraries read the arguments' names from it."""
        return (self.inner or _class_forward(self.__self__)).__code__

    def put_in(self) -> None:
        vars(self.__self__)["forward"] = self

    def take_out(self) -> None:
        attributes = vars(self.__self__)
        if self._stands_in(attributes.get("forward")):
            del attributes["forward"]
            attributes.update({"forward": self.inner} if self.inner else {})

    def _stands_in(self, forward: Any) -> bool:
        is_method = isinstance(forward, types.MethodType)
        return forward is self or (is_method and isinstance(forward.__func__, _Unbound))

    def __reduce__(self) -> tuple[Any, ...]:
        state = {k: v for k, v in vars(self).items() if k not in self._TRANSIENT}
        return _released.reduce(self, state)


class PartForward(_Forward):
    """In a module inside the model. Copied without the model, it does nothing but pass calls on."""

    _TRANSIENT = ("owner",)
    owner: PlannedForward | None = None

    def __init__(self, module: nn.Module, name: str, owner: PlannedForward) -> None:
        super().__init__(module, vars(module).get("forward"))
        self.name, self.owner = name, owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        owner = self.owner
        if owner is None or owner.is_busy or not owner.is_planning():
            return self.original(*args, **kwargs)
        if torch.compiler.is_compiling() and not torch.is_grad_enabled():
            return self.original(*args, **kwargs)  # The model's own call has been let through.
        run = owner.run_part if torch.is_grad_enabled() else owner.run_without_gradients
        return run(Request(self.__self__, self.original, args, kwargs))


class PlannedForward(_Forward):
    """In the model. Copies keep the options and plan again, as a plan is tied to its objects."""

    _TRANSIENT = "engine", "_inference"

    def __init__(
        self, model: nn.Module, options: Options, inner: Callable[..., Any] | None
    ) -> None:
        super().__init__(model, inner)
        self.options, self.is_active = options, True
        self.children: list[PartForward] = []
        """Patched because a training step may call them and not the model. Once the model itself
        has been called, the innermost come off, to keep inference quick."""
        self._is_called = False
        self.conversions: list[Callable[[Any], Any]] = []
        """Applied to the result inside the graph."""
        self.unprepared = vars(model).get(wrappers.UNPREPARED_FORWARD)

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine(self.__self__, self._converted, self.options, self.suspended)

    @functools.cached_property
    def _inference(self) -> Inference:
        return Inference(self.engine)

    def forget_plans(self) -> None:
        for name in self._TRANSIENT:
            vars(self).pop(name, None)

    def _converted(self, /, *args: Any, **kwargs: Any) -> Any:
        returned = self.original(*args, **kwargs)
        for convert in self.conversions:
            returned = convert(returned)
        return returned

    @property
    def __func__(self) -> _Unbound:
        """For libraries that unbind `forward` in order to wrap it."""
        return _Unbound(self.__signature__)

    @property
    def __wrapped__(self) -> _Unbound:
        """accelerate takes mixed precision off by binding the end of this chain to the model."""
        if self.unprepared is None:
            raise AttributeError("__wrapped__")
        return _Unbound(self.__signature__, unprepares=True)

    def unprepare(self) -> None:
        if self.unprepared is not None:
            self.inner, self.unprepared = self.unprepared, None
            self.forget_plans()

    @property
    def is_busy(self) -> bool:
        """Whether a call is under way, of which a module's call is then a part."""
        return "engine" in vars(self) and self.engine.is_busy

    def is_planning(self) -> bool:
        return self.is_active and not in_a_tracer()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_planning():
            return self.original(*args, **kwargs)
        if torch.is_grad_enabled():
            return self._run(args, kwargs)
        if torch.compiler.is_compiling() and (
            compat.compiles_one_graph() or self._runs_plainly(args, kwargs)
        ):
            return self.original(*args, **kwargs)
        return self.run_without_gradients(Request(self.__self__, self.original, args, kwargs))

    @compat.hidden_from_dynamo
    def run_without_gradients(self, request: Request, is_loss: bool = False) -> Any:
        return self._inference.run(request, is_loss)

    @compat.hidden_from_dynamo
    def _runs_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        request = Request(self.__self__, self.original, args, kwargs)
        return self._inference.runs_plainly(request)

    @compat.hidden_from_dynamo
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _check_autograd_modes()
        if not self._is_called:
            self._keep_outermost_children()
        self.conversions[:] = wrappers.conversions_ahead(__name__)
        return self.engine.run(args, kwargs)

    def _keep_outermost_children(self) -> None:
        outermost = set(_callable_children(self.__self__))
        for child in self.children:
            is_innermost = next(child.__self__.children(), None) is None
            if is_innermost and child.__self__ not in outermost:
                child.take_out()
        self._is_called = True

    @compat.hidden_from_dynamo
    def run_part(self, request: Request) -> Any:
        _check_autograd_modes(warn=False)
        return self.engine.run_part(request)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        was_active, self.is_active = self.is_active, False
        try:
            yield
        finally:
            self.is_active = was_active

    def __reduce__(self) -> tuple[Any, ...]:
        make, arguments, state = super().__reduce__()
        if self.options.update is None:  # A copy is not what the optimizer trains.
            state["options"] = dataclasses.replace(self.options, optimizer=None)
        return make, arguments, state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for child in self.children:
            child.owner = self


@_released.pickled
class _Unbound:
    """A patch as a plain function, which runs whichever model it is given: copies share it."""

    __name__ = "forward"

    def __init__(self, signature: inspect.Signature, unprepares: bool = False) -> None:
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        self.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
        self._unprepares = unprepares

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        patch = find(model)
        if patch is None:
            return _call_class_forward(model, args, kwargs)
        if self._unprepares:
            patch.unprepare()
        return patch(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """On unwrapping, accelerate puts back the earlier `forward` if it finds its equal."""
        return other is self or (isinstance(other, PlannedForward) and not self._unprepares)

    __hash__ = object.__hash__


def find(model: nn.Module) -> PlannedForward | None:
    return vars(model).get(_ATTRIBUTE)


def require(model: object) -> PlannedForward:
    """The patch of `model`, or of the model inside wrappers such as DDP and `torch.compile`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an optimized torch.nn.Module, not a {type(model).__name__}")
    patch = next(filter(None, map(find, model.modules())), None)
    if patch is None:
        raise ValueError("This model is not optimized. Call autoremat.optimize on it first.")
    return patch


@contextlib.contextmanager
def installing(model: nn.Module, options: Options) -> Iterator[PlannedForward]:
    """Patch `model` in place of any patch that it has. If the block fails, nothing has changed."""
    patch = find(model)
    if patch is not None:
        # A library may have wrapped it since, so the object stays and its contents change.
        before = dict(vars(patch))
        patch.options = options
        patch.forget_plans()
    else:
        before = {}
        patch = PlannedForward(model, options, vars(model).get("forward"))
        inside = (named for named in model.named_modules() if named[0] and _is_patchable(named[1]))
        patch.children = [PartForward(module, name, patch) for name, module in inside]
        for forward in (patch, *patch.children):
            forward.put_in()
        refusal = _released.Function(refuse_data_parallel)
        vars(model).update({_ATTRIBUTE: patch, compat.DATA_PARALLEL_HOOK: refusal})
    try:
        yield patch
    except BaseException:
        patch.forget_plans()
        vars(patch).update(before)
        if not before:
            _remove(model)
        raise


def detached(model: nn.Module) -> PlannedForward:
    """Take the patch off and return it, still working, to be `put_in` for single calls."""
    patch: PlannedForward = vars(model).pop(_ATTRIBUTE)
    del vars(model)[compat.DATA_PARALLEL_HOOK]
    for forward in (patch, *reversed(patch.children)):
        forward.take_out()
    patch.children = []
    return patch


def uninstall(model: nn.Module) -> None:
    """Remove the patch of `model` and any inside it, as when PEFT or DDP has wrapped one."""
    for module in model.modules():
        _remove(module)


def _remove(model: nn.Module) -> None:
    if (patch := find(model)) is not None:
        patch.is_active = False
        patch.forget_plans()
        detached(model)


def _is_patchable(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule)


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if _is_patchable(child) else _callable_children(child)


def _class_forward(module: nn.Module) -> Callable[..., Any]:
    forward = _unbound_forward(type(module))
    return forward.__get__(module, type(module)) if hasattr(forward, "__get__") else forward


def _call_class_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Dynamo rebuilds a bound method by looking its name up on the module, where the patch is.
    forward = _unbound_forward(type(module))
    if isinstance(forward, types.FunctionType):
        return forward(module, *args, **kwargs)
    return _class_forward(module)(*args, **kwargs)


def _unbound_forward(kind: type) -> Any:
    for base in kind.__mro__:  # No generator, as each token of `generate` comes here often.
        if "forward" in base.__dict__:
            return base.__dict__["forward"]
    raise AttributeError("forward")


def _check_autograd_modes(warn: bool = True) -> None:
    if compat.in_functorch_transform() or compat.in_forward_mode():
        raise RuntimeError(
            "autoremat does not work under forward-mode differentiation or inside torch.func "
            "transforms such as grad and vmap. Call autoremat.restore(model) first."
        )
    pack = compat.saved_tensor_packer() if warn else None
    if pack is not None and not sources.is_ours(getattr(pack, "func", pack)):
        warnings.warn(
            "The optimized model was called under saved-tensor hooks, such as save_on_cpu or "
            "checkpoint. They do not apply to what its plan keeps.",
            stacklevel=1,
        )


def in_a_tracer() -> bool:
    """Ours, or one that records the model for export, which has to see it as it is written."""
    if torch.compiler.is_compiling():
        return compat.is_exporting()
    return current_tracer() is not None or torch.jit.is_tracing() or compat.in_fx_tracer()
