"""What capture must catch above the dispatcher, before autograd sees it.

The model itself is never edited. Its real tensors are exchanged for ghosts on their way into
each torch function and each custom autograd function.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autoremat import compat
from autoremat.compat import recurrent
from autoremat.compat.patches import patched
from autoremat.ir.spec import leaves, substitute
from autoremat.passes.capture import checkpointing
from autoremat.passes.capture.deferral import Heads
from autoremat.passes.capture.ghost import Ghost
from autoremat.passes.capture.tracer import Tracer

_OVERRIDDEN = frozenset(
    {"tolist", "numpy", "data_ptr", "const_data_ptr", "__dlpack__", "__repr__", "__deepcopy__"}
)
_LITERALS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_CHANGE_A_REAL_TENSOR = frozenset(
    {"__set__", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "detach_"}
)
_NEED_NO_LIFT = frozenset({Ghost, int, float, bool, type(None), torch.dtype})
_OUTSIDE_A_GRAPH = frozenset({"retain_grad", "backward", "grad", "storage", "untyped_storage"})


class Interceptor(TorchFunctionMode):
    def __init__(self, tracer: Tracer, names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self._tracer, self._names = tracer, names
        self.heads = Heads(tracer)
        self.holders: list[Any] = []
        """Parts of the autograd graph that may hold ghosts without that being a leak."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        observer = self._tracer.observer

        def call(call_module: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not observer.is_active:
                return call_module(module, *args, **kwargs)
            observer.modules.append(self._names.get(module, observer.modules[-1]))
            try:
                return call_module(module, *args, **kwargs)
            except Exception as error:
                self._explain(error)
                raise
            finally:
                observer.modules.pop()

        def apply(plainly: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not observer.is_active:
                return plainly(*args, **kwargs)
            return self._apply(plainly, *self._lifted((args, kwargs)))

        # Autograd keeps the hook where the collector cannot see it, so it must not hold the model.
        pack = functools.partial(Interceptor._pack, weakref.proxy(self))
        with (
            patched(*compat.MODULE_CALL, call),
            patched(*compat.FUNCTION_APPLY, apply),
            checkpointing.taken_over(lambda: observer.is_active),
            torch.autograd.graph.saved_tensors_hooks(pack, _unpack),
            self,
        ):
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tracer, name = self._tracer, getattr(func, "__name__", "")
        if not tracer.observer.is_active:
            return func(*args, **(kwargs or {}))
        args, kwargs = self._lifted((tuple(args), kwargs or {}))
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if name in _OUTSIDE_A_GRAPH or (name == "__get__" and attribute in ("grad", "_version")):
            tracer.refuse(f"uses {attribute or name} of a tensor", "Do that outside the forward.")
        if name in _CHANGE_A_REAL_TENSOR or (name == "__get__" and attribute == "grad_fn"):
            self.heads.forget(args[0])
        if name in _CHANGE_A_REAL_TENSOR:
            is_real = any(args[0] is ghost for ghost in tracer.lifted.values())
            if (is_real and not _changes_nothing(name, args, kwargs)) or attribute == "data":
                tracer.refuse(
                    f"changes a tensor through {attribute or name}", "Do that outside the forward."
                )
            self.holders.extend(args)
        if recurrent.uses_cudnn(name, args):
            return recurrent.run(name, args)
        if name in _OVERRIDDEN:
            return getattr(args[0], name)(*args[1:], **kwargs)
        if name in _LITERALS and args and isinstance(args[-1], list | tuple):
            args = (*args[:-1], substitute(args[-1], Ghost, Ghost.tolist))
        result = func(*args, **kwargs)
        self.heads.note(func, args, kwargs, result)
        return result

    def _lifted(self, call: tuple[tuple[Any, ...], dict[str, Any]]) -> Any:
        for argument in (*call[0], *call[1].values()):
            if type(argument) not in _NEED_NO_LIFT:
                break
        else:
            return call
        if all(isinstance(tensor, Ghost) for tensor in leaves(call, torch.Tensor)):
            return call
        return substitute(call, torch.Tensor, self._tracer.lift)

    def _apply(self, apply: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = apply(*args, **kwargs)
        contexts = (ghost.grad_fn for ghost in leaves(result, Ghost))
        self.holders.extend(getattr(context, "__dict__", None) for context in contexts)
        return result

    def _pack(self, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
        with self._tracer.paused(), compat.no_torch_function():
            alias = tensor.detach()
            self.holders.append(alias)
            return alias, compat.version(alias)

    def _explain(self, error: Exception) -> None:
        """Note the innermost module that `error` passed through."""
        vars(error).setdefault("autoremat_origin", self._tracer.observer.origin_of(error))
        if "a view of a leaf Variable" in str(error):
            self._tracer.refuse("writes in place to an input that needs a gradient", "Clone it.")
        signs = ("data pointer", "data is not allocated", "tensor subclasses")
        if any(sign in str(error) for sign in signs):
            self._tracer.refuse(
                "runs native code that reads a tensor's memory directly",
                "Register the kernel with torch.library.custom_op.",
            )


def _changes_nothing(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    return name == "requires_grad_" and wanted == args[0].requires_grad


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    tensor, version = packed
    if compat.version(tensor) != version:
        raise modified_error(tensor, version)
    return tensor


def modified_error(tensor: torch.Tensor, version: int, now: int | None = None) -> RuntimeError:
    """Autograd's own complaint, in words that code written for it will recognise."""
    now = compat.version(tensor) if now is None else now
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{tensor.dtype} {list(tensor.shape)}] is at version {now}; "
        f"expected version {version} instead. Change a clone, or wait until after the backward."
    )
