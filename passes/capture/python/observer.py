"""Watches the Python side of a forward pass: what it can read, and what no graph could repeat."""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import importlib
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from autoremat import compat
from autoremat.compat import patches
from autoremat.passes.capture.python import marks, purity, sources, volatile
from autoremat.passes.capture.python.late_state import BackwardCode
from autoremat.passes.capture.python.outside import held_back
from autoremat.passes.capture.python.state import Reads, Snapshot
from autoremat.values.errors import CaptureError, LeakError, Origin

_OUR_OWN_WORK = frozenset({"autoremat", "mpmath", "sympy"})
_PLUMBING = frozenset(
    {__name__, "autoremat.ir.spec", "autoremat.passes.capture.tracer", patches.__name__}
    | {"autoremat.passes.capture.intercept", "autoremat.passes.capture.backward"}
    | {"autoremat.compat.dtensors", compat.OPERATOR_REGISTRY}
)
"""Modules that run for every operator, and make no native call on the model's behalf."""
_READS_THE_ENVIRONMENT = type(os.environ).__getitem__.__code__


class Observer:
    """Extends `snapshot` to each thing just before the running code first gets to see it."""

    def __init__(self, reads: Reads, snapshot: Snapshot, *, strict: bool = True) -> None:
        """Unless `strict`, impure calls are noted, not refused."""
        self._strict = strict
        self.is_repeatable, self.calls_compiled = True, False
        self.reads, self.snapshot = reads, snapshot
        self.modules: list[str] = [""]
        """The names of the modules whose forward is running, outermost first."""
        self.failure: CaptureError | None = None
        """The first refusal, in case the model catches it."""
        self._seen: set[types.CodeType] = set()
        self._own: set[int] = set()
        """By id, the code in `_seen` that is plumbing."""
        self._thread: int | None = None
        self.follows_code = True
        """May be switched off for code that has been observed, which then runs twice as fast."""
        self.has_symbols = False
        self.backward: BackwardCode | None = None
        """Filled in from the moment that it is given."""

    @property
    def is_active(self) -> bool:
        return self._thread == threading.get_ident()

    def origin(self) -> Origin:
        frame: types.FrameType | None = sys._getframe(1)
        innermost = ""
        while frame is not None and frame.f_code is not Observer.run.__code__:
            if sources.package(frame) != "autoremat":
                place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                if not sources.is_framework(frame):
                    return Origin(self.modules[-1], place, marks.current())
                if not innermost and frame.f_code.co_name == "forward":
                    innermost = place
            frame = frame.f_back
        return Origin(self.modules[-1], innermost, marks.current())

    def origin_of(self, error: BaseException) -> Origin:
        frames = traceback.walk_tb(error.__traceback__)
        own = [
            f"{f.f_code.co_filename}:{line}" for f, line in frames if not sources.is_framework(f)
        ]
        return Origin(self.modules[-1], own[-1] if own else "")

    def refuse(self, reason: str, fix: str, kind: type[CaptureError] = CaptureError) -> NoReturn:
        self.failure = self.failure or kind(reason, fix, self.origin())
        raise self.failure

    def run(self, work: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(patches.uncompiled())
            if self.follows_code:
                for name in ("getattr", "hasattr", "setattr"):
                    stack.enter_context(patches.patched(builtins, name, self._by_name))
                stack.enter_context(patches.patched(builtins, "__import__", self._import))
                stack.enter_context(patches.patched(importlib, "import_module", self._import))
            if self.has_symbols:
                stack.enter_context(patches.patched(torch.SymInt, "__repr__", self._size_as_text))
            else:
                stack.enter_context(held_back(self.snapshot, self._on_impurity))
            profile = self._on_event if self.follows_code else None
            with _Switched(self, threading.get_ident(), profile):
                result = work()
        if self.failure is not None:
            raise self.failure
        return result

    def paused(self) -> contextlib.AbstractContextManager[None]:
        is_active = self._thread == threading.get_ident()
        return _Switched(self, None, None) if is_active else contextlib.nullcontext()

    def switch(self, thread: int | None, profile: Any) -> tuple[int | None, Any]:
        """Observe `thread` through `profile`. Returns the pair from before."""
        before = self._thread, sys.getprofile()
        (sys.setprofile if profile is None else patches.set_profile)(profile)
        self._thread = thread
        return before

    def _by_name(self, access: Any, owner: Any, name: str, /, *rest: Any) -> Any:
        if name not in self.reads.names and self.is_active:
            self.reads.names.add(name)  # First, because pausing looks names up too.
            with self.paused():
                self.snapshot.reveal(name)
        return access(owner, name, *rest)

    def _mention(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.reads.names:
                self.reads.names.add(name)
                self.snapshot.reveal(name)

    def _on_event(self, frame: types.FrameType, event: str, native: Any) -> None:
        if event in ("return", "c_return") and not self.has_symbols:
            return
        if id(frame.f_code) in self._own:
            return
        if event == "call" and self.backward is not None:
            _note_backward_call(self.backward, frame)
        if event == "call" and frame.f_code is _READS_THE_ENVIRONMENT:
            self._watch(*volatile.environment_entry(frame.f_locals["self"], frame.f_locals["key"]))
        elif event == "call" and frame.f_code not in self._seen:
            self._seen.add(frame.f_code)
            thread, self._thread = self._thread, None
            try:
                if sources.package(frame) not in _OUR_OWN_WORK:
                    self._on_new_code(frame)
                if frame.f_globals.get("__name__") in _PLUMBING:
                    self._own.add(id(frame.f_code))
            finally:
                self._thread = thread
        elif event == "c_call":
            try:
                self._on_impurity(purity.of_native_call(frame, native))
            except CaptureError:
                if native.__name__ != "__exit__":  # That has to run. `run` raises the failure.
                    raise
        elif event == "return" and self.has_symbols and purity.asked_about_a_size(frame):
            self.refuse("asks whether a size is an int", "")

    def anticipate(self) -> None:
        """Also follow the user's functions that have not run, as backward hooks have not."""
        self._mention(["backward"])
        functions = [f for f in self.snapshot.objects if type(f) is types.FunctionType]
        for function in (f for f in functions if not sources.is_ours(f)):
            todo = (
                [function.__code__] if sources.is_users_file(function.__code__.co_filename) else []
            )
            while todo:
                code = todo.pop()
                todo += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
                self._follow(code, function.__globals__)

    def _on_new_code(self, frame: types.FrameType) -> None:
        code = frame.f_code
        self.calls_compiled |= compat.is_compiled_call(frame)
        self._follow(code, None if sources.is_framework(frame) else frame.f_globals)
        self._on_impurity(purity.of_function(frame))
        self._on_unguardable(purity.reflection(frame))
        self.reads.asks_types |= bool(purity.asked_about(frame))

    def _follow(self, code: types.CodeType, namespace: dict[str, Any] | None) -> None:
        names, variables = _names_in(code)
        self._mention(names)
        if namespace is not None:
            for name in variables:
                self._watch(namespace, name)

    def _watch(self, namespace: dict[Any, Any], name: Any) -> None:
        if (id(namespace), name) not in self.reads.variables:
            self.reads.variables[id(namespace), name] = namespace
            self.snapshot.add_variable(namespace, name)

    def _on_impurity(self, reason: str | None) -> None:
        if reason is None:
            return
        self.is_repeatable = False
        if self._strict:
            # A library may be setting itself up, which a real run does once and for all.
            may_pass = not sources.is_users(purity.culprit(sources.caller()))
            self.refuse(
                reason, "Do that outside the forward.", LeakError if may_pass else CaptureError
            )

    def _on_unguardable(self, reason: str | None) -> None:
        if reason is not None and self._strict:
            self.refuse(reason, "Name each attribute, or do that outside the forward.")

    def _import(self, load: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A module's own code runs once, for real. Then the module is as good as a global."""
        if not self.is_active:
            return load(*args, **kwargs)
        with self.paused():
            if sources.is_framework(sources.caller()):
                return load(*args, **kwargs)
            with compat.real_tensors():
                module = load(*args, **kwargs)
            self._watch(sys.modules, module.__name__)
        return module

    def _size_as_text(self, show: Any, size: torch.SymInt) -> str:
        # Libraries prepare error messages in this way.
        if self.is_active and sources.is_users(sources.caller()):
            self.refuse("writes a size into a text", "")
        return str(show(size))


class _Switched:
    """Not a generator, whose every step the observer would be told of, for each operator."""

    def __init__(self, observer: Observer, thread: int | None, profile: Any) -> None:
        self._observer, self._state = observer, (thread, profile)

    def __enter__(self) -> None:
        self._state = self._observer.switch(*self._state)

    def __exit__(self, *_: object) -> None:
        self._observer.switch(*self._state)


def _note_backward_call(code: BackwardCode, frame: types.FrameType) -> None:
    if sources.package(frame) in _OUR_OWN_WORK:
        return
    names, variables = _names_in(frame.f_code)
    code.reads.names.update(names)
    if not sources.is_framework(frame):
        code.given += frame.f_locals.values()
        code.cells.update(frame.f_code.co_freevars)
        code.reads.variables |= {(id(frame.f_globals), n): frame.f_globals for n in variables}


@functools.lru_cache(maxsize=8192)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names that `code` may look up on objects, and the globals that it uses."""
    texts = (constant for constant in code.co_consts if isinstance(constant, str))
    variables = (i.argval for i in dis.get_instructions(code) if i.opname.endswith("_GLOBAL"))
    return (*code.co_names, *texts), tuple(dict.fromkeys(variables))
