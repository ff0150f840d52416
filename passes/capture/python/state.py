"""The Python state that a forward pass can see: a key for guarding it, and a record for undoing it.

A snapshot walks from the model, the arguments and the globals of the code that ran. It follows
an attribute only if that code mentions its name, which keeps a trainer or a data loader that
hangs off the model out of the key.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import enum
import functools
import logging
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from autoremat import compat
from autoremat.compat import dtensors, patches
from autoremat.passes.capture.python import caches, holders, sources, volatile
from autoremat.values.errors import CaptureError

_MOST_OBJECTS = 1_000_000
_PLAIN = (
    type(None),
    bool,
    int,
    str,
    bytes,
    range,
    type(...),
    torch.dtype,
    torch.device,
)
_BY_TEXT = (float, complex, np.generic, slice, torch.layout, torch.memory_format)
_BY_IDENTITY = (
    torch.SymInt,
    torch.SymFloat,
    torch.SymBool,
    enum.Enum,
    logging.Logger,
    types.CodeType,
    types.BuiltinFunctionType,
    *compat.OPERATOR_TYPES,
)
_ALWAYS_CALLED = ("__call__", "__getattr__")

Lookup = Callable[[int], Any]
"""Gives a snapshot's object by its number."""


@dataclass
class Reads:
    """What the traced code can name."""

    names: set[str] = field(default_factory=lambda: {"forward"})
    variables: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)
    """The namespace of each global, by that namespace's id and the global's name."""
    in_backward: bool = False
    """Whether any of that code runs in the backward pass."""
    asks_types: bool = False
    """Whether any of it may ask if a size is an int."""

    def copy(self) -> Reads:
        return replace(self, names=set(self.names), variables=dict(self.variables))


@dataclass(frozen=True, eq=False)
class Identity:
    """Part of a key that is equal only for the same object, which it keeps alive."""

    target: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.target is other.target

    def __hash__(self) -> int:
        return id(self.target)


class Snapshot:
    """With `names` None it follows every attribute. It stops at what `base` has seen."""

    def __init__(self, names: Collection[str] | None, base: Snapshot | None = None) -> None:
        self.key: list[object] = []
        self.objects: list[Any] = []
        self._names, self._base = names, base
        self._first: int = 0 if base is None else base._first + len(base.objects)
        self._numbers: dict[int, int] = {}
        self._saved: list[tuple[Any, Any]] = []
        self._volatile: list[volatile.Watch] = []
        self._global_generators: list[volatile.Watch] = []
        self._looked_at: list[tuple[Callable[[], Collection[Any]], list[Any]]] = []
        """What is guarded but never put back: how to read it, and what it held."""
        self._unnamed: dict[str, list[Any]] = collections.defaultdict(list)
        self._is_unchanged: Callable[[], bool] | None = None

    def number(self, target: object) -> int | None:
        """The same for corresponding objects of two snapshots with equal keys."""
        found = self._numbers.get(id(target))
        return self._base.number(target) if found is None and self._base else found

    def __getitem__(self, number: int) -> Any:
        if self._base and number < self._first:
            return self._base[number]
        return self.objects[number - self._first]

    def renumbered(self, numbers: Sequence[int]) -> Lookup:
        """The objects by the numbers of an earlier snapshot, which `numbers` translates."""
        return lambda number: self[numbers[number]]

    def all_objects(self) -> list[Any]:
        return [*(self._base.all_objects() if self._base else ()), *self.objects]

    def add(self, *roots: object) -> Snapshot:
        queue = collections.deque(roots)
        with compat.no_torch_function():
            while queue:
                self.key.append(self._visit(queue.popleft(), queue))
        if len(self.objects) > _MOST_OBJECTS:
            raise CaptureError(
                f"can reach more than {_MOST_OBJECTS:,} objects, too many to check each step",
                "Keep data sets and vocabularies off the model.",
            )
        return self

    def add_variable(self, namespace: dict[str, Any], name: str) -> None:
        variable = holders.Variable(namespace, name)
        self._watch(namespace, only=variable)
        self.add(namespace.get(name))

    def reveal(self, name: str) -> None:
        """Follow the attributes called `name`, which has just been added to the names."""
        if name in self._unnamed:
            self.add(*self._unnamed.pop(name))

    def is_current(self) -> bool:
        """Whether nothing has changed."""
        self._is_unchanged = self._is_unchanged or holders.quick_check(self._saved)
        return (
            self._is_unchanged()
            and all(watch.is_same() for watch in self._volatile)
            and all(holders.same_items(read(), held) for read, held in self._looked_at)
        )

    def drifted(self) -> bool:
        """Whether an array, an iterator or a generator of Python's or NumPy's has changed."""
        return any(not watch.is_same() for watch in (*self._volatile, *self._global_generators))

    def changes(self) -> list[holders.Change]:
        return [
            holders.difference(o, saved, holders.copy_of(o))
            for o, saved in self._saved
            if not holders.is_same(o, saved)
        ]

    def checkpoint(self) -> Callable[[], bool]:
        """A test of whether anything changes from now on."""
        count = len(self._saved)
        now = [(owner, holders.copy_of(owner)) for owner, _ in self._saved]
        return lambda: all(holders.is_same(*entry) for entry in (*now, *self._saved[count:]))

    def watch_generators(self) -> None:
        """From now on the global generators of Python and NumPy count as part of the state."""
        self._global_generators = volatile.global_generators()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Put everything back on exit."""
        self.watch_generators()
        try:
            yield
        finally:
            holders.put_back(self._saved, (*self._volatile, *self._global_generators))

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Go back to the state that was recorded, and on exit return to the present one."""
        watches = (*self._volatile, *self._global_generators)
        present = (
            [(owner, holders.copy_of(owner)) for owner, _ in self._saved],
            [w.again() for w in watches],
        )
        try:
            holders.put_back(self._saved, watches)
            yield
        finally:
            holders.put_back(*present)

    def _visit(self, target: Any, queue: collections.deque[Any]) -> object:
        kind = type(target)
        if kind in _PLAIN:
            return kind, target
        if isinstance(target, _BY_TEXT):
            return kind, repr(target)
        if kind in (tuple, torch.Size):
            queue.extend(target)
            return kind, len(target)
        number = self.number(target)
        if number is not None:
            return number
        self._numbers[id(target)] = self._first + len(self.objects)
        self.objects.append(target)
        distributed = dtensors.describe(target)
        if distributed is not None:
            queue.extend(distributed[1])
            return distributed[0]
        if sources.is_ours(kind) and not issubclass(kind, tuple):
            # The forward that a patch stands for, and what it does to the result.
            queue.extend(getattr(target, name, None) for name in ("inner", "conversions"))
            return Identity(target)
        if _belongs_to_fsdp(kind) or (
            isinstance(target, _BY_IDENTITY) and not _is_containers_method(target)
        ):
            return Identity(target)
        if isinstance(target, type | types.ModuleType):
            if not sources.is_fixed(target):
                queue.extend(getattr(target, "__bases__", ()))
                return Identity(target), self._follow(target, queue)
            if sources.may_be_patched(target):
                queue.extend(getattr(target, "__bases__", ()))
                return Identity(target), self._follow_functions(target, queue)
            return Identity(target)
        if kind is types.FunctionType:
            queue.extend((*(target.__closure__ or ()), target.__defaults__, target.__kwdefaults__))
            return Identity(target.__code__), self._follow(target, queue)
        parts = self._parts(target)
        if parts is not None:
            queue.extend(parts)
        elif not hasattr(target, "__dict__") and not holders.slots(kind):
            return Identity(target)
        queue.append(kind)
        return kind, len(parts or ()), self._follow(target, queue)

    def _parts(self, target: Any) -> list[Any] | None:
        """What an object holds other than in attributes; None if it is of no kind known here."""
        if isinstance(target, dict):
            self._watch(target)
            return [*dict.keys(target), *dict.values(target)]
        if isinstance(target, holders.SEQUENCES):
            self._watch(target)
            return list(target)
        if isinstance(target, types.CellType):
            return list(self._watch(target).values())
        if isinstance(target, tuple | frozenset):
            return list(target)
        if isinstance(target, types.MappingProxyType):
            return list(self._watch(target).values())
        if isinstance(target, types.MethodType):
            return [target.__func__, target.__self__]
        if isinstance(target, types.BuiltinMethodType):
            return [target.__name__, target.__self__]
        if isinstance(target, caches.FunctionCache):
            return self._look_at(functools.partial(caches.guarded, target))
        if isinstance(target, staticmethod | classmethod):
            return [target.__func__]
        if isinstance(target, functools.partial):
            return [target.func, target.args, target.keywords]
        if isinstance(target, weakref.ref):
            return [target()]
        if isinstance(target, contextvars.ContextVar):
            return list(self._watch(target))
        watch = volatile.watch(target)
        if watch is not None:
            self._volatile.append(watch)
            return [watch.digest]
        return None

    def _follow(self, target: Any, queue: collections.deque[Any]) -> tuple[str, ...]:
        """Queue the attributes of `target` that the code can name, and return those names."""
        attributes: dict[str, Any] = {}
        if isinstance(target, type) or holders.slots(type(target)):
            attributes.update(self._watch(target))
        if not isinstance(target, type) and type(getattr(target, "__dict__", None)) is dict:
            namespace = vars(target)
            if id(namespace) not in self._numbers:
                self._numbers[id(namespace)] = self._first + len(self.objects)
                self.objects.append(namespace)
            attributes.update(self._watch(namespace))
        names = None if _renames_attributes(type(target)) else self._names
        followed = []
        for name, value in attributes.items():
            if name.startswith("__") and name != "__call__":
                continue
            if name == "forward" and getattr(value, "is_transparent", False) is True:
                continue
            if names is None or name in names:
                followed.append(name)
                queue.append(value)
            elif type(value) not in _PLAIN:
                self._unnamed[name].append(value)
        return tuple(followed)

    def _follow_functions(self, owner: Any, queue: collections.deque[Any]) -> tuple[Any, ...]:
        """For a module or class of torch's, in which a script may replace a function."""
        if self._names is None:
            return ()
        self._look_at(vars(owner).values)
        followed: list[Any] = []
        for name, held in [*vars(owner).items()]:
            if (name in self._names or name in _ALWAYS_CALLED) and callable(held):
                function = patches.unpatched(held)
                is_foreign = sources.is_foreign(function)
                followed += [(name, is_foreign or Identity(function))] if function else []
                queue.extend([function] if is_foreign else [])
            elif callable(held) and sources.is_foreign(held):
                self._unnamed[name].append(held)
        return tuple(followed)

    def _look_at(self, read: Callable[[], Collection[Any]]) -> list[Any]:
        self._looked_at.append((read, list(read())))
        return self._looked_at[-1][1]

    def _watch(self, owner: Any, only: holders.Variable | None = None) -> Any:
        if only is not None and id(owner) not in self._numbers:
            self._numbers[id(owner)] = self._first + len(self.objects)
            self.objects.append(owner)
        saved = holders.copy_of(only or owner)
        self._saved.append((only or owner, saved))
        return saved


def _is_containers_method(target: Any) -> bool:
    """Such as `seen.append`, given as a callback."""
    is_method = isinstance(target, types.BuiltinMethodType)
    return is_method and isinstance(target.__self__, (dict, *holders.SEQUENCES))


@holders.per_class
def _renames_attributes(kind: type) -> bool:
    """Whether an instance may answer to names that it does not store, as configurations do."""
    hooks = (getattr(kind, hook, None) for hook in ("__getattribute__", "__getattr__"))
    custom = any(isinstance(hook, types.FunctionType) for hook in hooks)
    return custom and not issubclass(kind, torch.nn.Module | types.ModuleType)


@holders.per_class
def _belongs_to_fsdp(kind: type) -> bool:
    """Its state goes with that of the other ranks, so it must never be put back."""
    is_module = issubclass(kind, torch.nn.Module)
    return str(kind.__module__).startswith("torch.distributed.fsdp") and not is_module
