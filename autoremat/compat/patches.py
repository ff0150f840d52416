"""Every change that autoremat makes to the whole process.

A patch exists only while a thread that traces or rehearses uses it: the first user puts it in and
the last takes it out. Other threads get the original behaviour from a replaced function.

Ctrl-C can arrive between any two instructions, also in the code that ends a `with` block. So no
block is relied on: `confined` takes out whatever the function that it wraps has left behind.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from autoremat import compat
from autoremat.compat import composites

F = TypeVar("F", bound=Callable[..., Any])
Scope = contextlib.AbstractContextManager[None]


@dataclass(frozen=True)
class _Use:
    number: int
    thread: int
    replacement: Callable[..., Any] | None


@dataclass
class _Patch:
    """Putting it in or taking it out twice does no harm."""

    put_in: Callable[[], object]
    take_out: Callable[[], object]
    uses: tuple[_Use, ...] = ()


_LOCK = threading.RLock()
_PATCHES: dict[Hashable, _Patch] = {}
_NUMBERS = itertools.count()


def confined(function: F) -> F:
    """However `function` ends, it leaves no patch or mode behind."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        thread, first = threading.get_ident(), _NUMBERS.__next__()
        restore_torch, earlier = compat.thread_state(), sys.exc_info()[1]
        with compat.dispatch_keys_kept():
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                # A block that was cut short can make the next one fail, and hide the interrupt.
                if _interrupt(error, earlier) is None:
                    raise
                _end_interrupted_blocks(list(_errors(error, earlier)))
                _release(lambda use: use.thread == thread and use.number > first)
                restore_torch()
                raise _interrupt(error, earlier) from None  # type: ignore[misc]

    return cast(F, run)


def _interrupt(error: BaseException, earlier: BaseException | None) -> BaseException | None:
    """Kept in no variable, where it would make a cycle that holds each frame's tensors."""
    found = _errors(error, earlier)
    return next((e for e in found if isinstance(e, KeyboardInterrupt | SystemExit)), None)


def patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Scope:
    """This thread's calls of `owner.name(...)` become `replacement(the replaced one, ...)`."""
    return _used((id(owner), name), lambda: _function_patch(owner, name), replacement)


class Table:
    """Replacements that go in and out together. Each has to pass other threads' calls on."""

    def __init__(self, replacements: Mapping[tuple[Any, str], Callable[..., Any]]) -> None:
        self._replacements = replacements
        self._known: dict[tuple[Any, str], tuple[Any, Any]] = {}
        self._replaced: list[tuple[Any, str, Any]] = []

    def put_in(self) -> None:
        for (owner, name), replacement in self._replacements.items() if not self._replaced else ():
            own = vars(owner).get(name)
            known = self._known.get((owner, name))
            if known is None or known[0] is not own:
                known = self._known[owner, name] = own, _stand_in(replacement, getattr(owner, name))
            self._replaced.append((owner, name, own))
            _set(owner, name, known[1])

    def take_out(self) -> None:
        while self._replaced:
            owner, name, own = self._replaced[-1]
            if own is not None:
                _set(owner, name, own)
            elif name in vars(owner):
                delattr(owner, name)
            self._replaced.pop()


def _set(owner: Any, name: str, value: Any) -> None:
    if owner is not torch.Generator:
        return setattr(owner, name, value)
    # A native class refuses `setattr`, so this does what that would.
    gc.get_referents(vars(owner))[0][name] = value
    return _TYPE_MODIFIED(owner)


_TYPE_MODIFIED: Callable[[type], None]
_TYPE_MODIFIED = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))


def _stand_in(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: replacement(original, *args, **kwargs)


def patched_together(table: Table) -> Scope:
    """Every thread's calls go to the replacements. It is much quicker than a `patched` for each."""
    return switched(table, (table.put_in, table.take_out))


def switched(key: Hashable, switch: tuple[Callable[[], object], Callable[[], object]]) -> Scope:
    """The first user calls the first function of `switch`, and the last user the second."""
    return _used(key, lambda: _Patch(*switch))


def collector_paused() -> contextlib._GeneratorContextManager[None]:
    """A trace would take a finalizer for part of the forward, and graphs make collections slow."""
    return _used("gc", lambda: _Patch(gc.disable, gc.enable if gc.isenabled() else gc.disable))


def uncompiled() -> Scope:
    """Within it, functions and modules under `torch.compile` run as they are written."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        return contextlib.nullcontext()

    def make() -> _Patch:
        eager, before = frames.DynamoStance("force_eager"), frames._stance
        return _Patch(lambda: frames._set_stance(eager), lambda: frames._set_stance(before))

    return _used("stance", make)


def plain_composites() -> Scope:
    """Some composite operators take another path under any mode. Under ours they keep to theirs."""

    return _used("composites", _composites)


@functools.cache
def _composites() -> _Patch:
    """One library serves every use, since torch leaks a little for each that is made."""
    library: Any = torch.library.Library("aten", "IMPL")
    kernels = [*itertools.product(composites.KERNELS.items(), ("AutogradCPU", "AutogradCUDA"))]
    return _Patch(
        lambda: [library.m.impl(name, key, kernel, False) for (name, kernel), key in kernels],
        library.m.reset,
    )


@contextlib.contextmanager
def _used(
    key: Hashable, make: Callable[[], _Patch], replacement: Callable[..., Any] | None = None
) -> Iterator[None]:
    use = _Use(_NUMBERS.__next__(), threading.get_ident(), replacement)
    try:
        with _LOCK:
            patch = _PATCHES[key] = _PATCHES.get(key) or make()
            patch.uses += (use,)
            if len(patch.uses) == 1:
                patch.put_in()
        yield
    finally:
        _release(lambda other: other is use)


def _release(is_over: Callable[[_Use], bool]) -> None:
    with _LOCK:
        for key, patch in reversed([*_PATCHES.items()]):
            patch.uses = tuple(use for use in patch.uses if not is_over(use))
            if not patch.uses:
                patch.take_out()
                _PATCHES.pop(key, None)


def _function_patch(owner: Any, name: str) -> _Patch:
    own, found = vars(owner).get(name), inspect.getattr_static(owner, name)
    takes_class = isinstance(found, classmethod | types.ClassMethodDescriptorType)

    def on_class(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return found.__get__(None, cls)(*args, **kwargs)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        function, thread = on_class if takes_class else found, threading.get_ident()
        live = its_patch()
        for use in live.uses if live else ():
            if use.thread == thread and use.replacement is not None:
                function = functools.partial(use.replacement, function)
        return function(*args, **kwargs)

    def take_out() -> None:
        if own is not None:
            setattr(owner, name, own)
        elif name in vars(owner):
            delattr(owner, name)

    new: Any = classmethod(stand_in) if takes_class else stand_in
    patch = _Patch(lambda: setattr(owner, name, new), take_out)
    its_patch = weakref.ref(patch)  # A cycle would leave garbage at every step that patches.
    return patch


def _errors(error: BaseException | None, stop: BaseException | None) -> Iterator[BaseException]:
    while error is not None and error is not stop:
        yield error
        error = error.__context__


def _end_interrupted_blocks(errors: list[BaseException]) -> None:
    """The traceback holds their generators, which would otherwise clean up at some later time."""
    for each in reversed(errors):
        for frame, _ in reversed([*traceback.walk_tb(each.__traceback__)]):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in ("autoremat", "contextlib", "torch"):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
    gc.collect()
