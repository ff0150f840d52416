"""Hands the outermost module calls of this thread to whoever is in charge of its training steps.

The patch is off during such a call, so the modules inside run, and are traced, as they are.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoremat import compat
from autoremat.compat import live, wrappers
from autoremat.compat.patches import patched
from autoremat.engine.patch import in_a_tracer
from autoremat.runtime.program import is_a_program
from autoremat.stream.request import Request

Listener = Callable[[Request], Any]
"""Runs the call and returns its result."""


class _Thread(threading.local):
    """A thread's listeners, of which the last is in charge, and its patch of module calls."""

    def __init__(self) -> None:
        self.listeners: list[Listener | None] = []
        self.patch: contextlib.ExitStack | None = None


_thread = _Thread()


@contextlib.contextmanager
def calls_go_to(listener: Listener | None) -> Iterator[None]:
    """With None, calls simply run."""
    _thread.listeners.append(listener)
    try:
        _settle()
        yield
    finally:
        _thread.listeners.pop()
        _settle()


def other_calls_go_to(listener: Listener) -> None:
    """From now on, `listener` gets the calls that are made outside any `calls_go_to`."""
    _thread.listeners.insert(0, listener)
    torch.autograd.set_multithreading_enabled(False)  # Or a backward hook's calls are not seen.
    _settle()


def _settle() -> None:
    is_wanted = bool(_thread.listeners and _thread.listeners[-1])
    if is_wanted and _thread.patch is None:
        _thread.patch = contextlib.ExitStack()
        _thread.patch.enter_context(patched(*compat.MODULE_CALL, _on_call))
    elif not is_wanted and _thread.patch is not None:
        patch, _thread.patch = _thread.patch, None
        patch.close()


@compat.hidden_from_dynamo
def _on_call(call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    listener, inner = _thread.listeners[-1], wrappers.without_compile(module)
    if inner is not module and torch.is_grad_enabled():
        return inner(*args, **kwargs)
    has_weights = next(module.parameters(), None) is not None
    if not has_weights or wrappers.only_calls_another(module):
        return call(module, *args, **kwargs)
    with calls_go_to(None):
        if listener is None or _is_recomputing() or in_a_tracer():
            return call(module, *args, **kwargs)
        return listener(Request(module, functools.partial(_called, module), args, kwargs))


def _is_recomputing() -> bool:
    """Whether a checkpoint makes the call in a backward pass, and not a hook of the user's."""
    if live.backward_number() < 0:
        return False
    node = live.running_node()
    is_reentrant = live.function_of(node) is not None and not is_a_program(node)
    return is_reentrant or compat.saved_tensor_packer() is not None


def _called(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call the module afresh, so that the call goes through what the tape has patched since."""
    return getattr(module, compat.MODULE_CALL[1])(*args, **kwargs)


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile the one object's method is `wrapper(the method, ...)`."""
    own, method = vars(owner).get(name), getattr(owner, name)
    new = functools.update_wrapper(functools.partial(wrapper, method), method, updated=())
    setattr(owner, name, new)
    try:
        yield
    finally:
        if vars(owner).get(name) is new:
            delattr(owner, name)
            vars(owner).update({name: own} if own else {})
