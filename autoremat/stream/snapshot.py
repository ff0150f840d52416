"""Puts Python state back after a trial run, such as those of `plan` and `verify`."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from autoremat.passes.capture import sources

_MISSING = object()
_COLLECTIONS = list, set, collections.deque
_LARGEST_ARRAY = 1 << 24


class Snapshot:
    """The contents of what can be reached from `roots`, up to `most` objects.

    It follows containers, attributes, closures, and the globals that the user's functions name. It
    stops at the objects of torch and the standard library, whose state other threads may share.
    """

    def __init__(self, roots: Iterable[object], most: int = 200_000) -> None:
        self._undo: list[Callable[[], object]] = []
        seen: dict[int, object] = {}
        todo = collections.deque(roots)
        if todo:
            todo += random, np.random
        while todo and len(seen) < most:
            target = todo.popleft()
            if not isinstance(target, int | float | str | None) and id(target) not in seen:
                seen[id(target)] = target
                todo += self._note(target)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _note(self, target: Any) -> Iterable[object]:
        """Remember what it holds, and give the objects to go on to."""
        kind, found = type(target), []
        if isinstance(target, dict):
            self._undo.append(functools.partial(_restore_dict, target, dict(target.items())))
            found = [*dict.values(target)]
        elif isinstance(target, _COLLECTIONS):
            self._undo.append(functools.partial(_restore_collection, target, found := [*target]))
        elif isinstance(target, tuple | frozenset):
            return target
        elif kind is types.FunctionType:
            return self._note_function(target)
        elif kind is types.CellType:
            return self._note_attributes(target, ["cell_contents"])
        elif isinstance(target, type):
            if sources.is_fixed(target) or not sources.is_users_class(target):
                return ()
            names = [name for name in vars(target) if not name.startswith("__")]
            return *self._note_attributes(target, names), *target.__bases__
        elif kind in _WRAPPERS:
            return [getattr(target, name, None) for name in _WRAPPERS[kind]]
        elif self._note_native(target):
            return ()
        elif sources.is_ours(kind):
            return [getattr(target, "inner", None), getattr(target, "__self__", None)]
        is_open = isinstance(target, torch.nn.Module | types.SimpleNamespace)
        if is_open or not sources.is_fixed(kind):
            slots = [n for base in kind.__mro__ for n in vars(base).get("__slots__", ())]
            slots = [name for name in slots if not name.startswith("__")]
            found += kind, getattr(target, "__dict__", None), *self._note_attributes(target, slots)
        return found

    def _note_function(self, function: types.FunctionType) -> Iterable[object]:
        found: list[object] = [*(function.__closure__ or ()), function.__defaults__]
        if sources.is_users_file(function.__code__.co_filename):
            space = function.__globals__
            held = {name: space[name] for name in function.__code__.co_names if name in space}
            self._undo.append(functools.partial(space.update, held))
            found += held.values()
        return found

    def _note_attributes(self, owner: Any, names: list[str]) -> Iterable[object]:
        held = {name: _attribute(owner, name) for name in names}
        self._undo.append(functools.partial(_restore_attributes, owner, held))
        return held.values()

    def _note_native(self, target: Any) -> bool:
        """Arrays and random generators."""
        if target is random or type(target) is random.Random:
            self._undo.append(functools.partial(target.setstate, target.getstate()))
        elif isinstance(target, torch.Generator):  # Its state as a tensor would count in the peak.
            saved = target.clone_state()
            self._undo.append(lambda: target.set_state(saved.get_state()))
        elif target is np.random or isinstance(target, np.random.RandomState):
            self._undo.append(functools.partial(target.set_state, target.get_state()))
        elif isinstance(target, np.random.Generator):
            bits = target.bit_generator
            self._undo.append(functools.partial(setattr, bits, "state", bits.state))
        elif type(target) is np.ndarray and target.flags.writeable:
            if target.nbytes <= _LARGEST_ARRAY:
                self._undo.append(functools.partial(np.copyto, target, target.copy()))
        else:
            return False
        return True


_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _is_same(now: Iterable[object], then: Iterable[object]) -> bool:
    now, then = [*now], [*then]
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _restore_dict(target: dict[Any, Any], held: dict[Any, Any]) -> None:
    for key in [key for key in target if key not in held]:
        del target[key]
    for key, value in held.items():
        if dict.get(target, key, _MISSING) is not value:
            target[key] = value


def _restore_collection(target: Any, held: list[object]) -> None:
    if not _is_same(target, held):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(held)


def _attribute(owner: Any, name: str) -> object:
    if isinstance(owner, type):
        return vars(owner).get(name, _MISSING)
    with contextlib.suppress(AttributeError, ValueError):
        return getattr(owner, name)
    return _MISSING


def _restore_attributes(owner: Any, held: dict[str, object]) -> None:
    for name, value in held.items():
        if _attribute(owner, name) is not value:
            delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
