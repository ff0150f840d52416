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
import operator
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from autoremat import compat
from autoremat.compat import dtensors
from autoremat.passes.capture.python import sources, volatile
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
_SEQUENCES = (list, set, collections.deque, bytearray)
_MISSING = object()

T = TypeVar("T")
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


@dataclass(frozen=True, eq=False)
class Identity:
    """Part of a key that is equal only for the same object, which it keeps alive."""

    target: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.target is other.target

    def __hash__(self) -> int:
        return id(self.target)


def contents(owner: Any) -> Mapping[Any, Any] | Collection[Any]:
    """What a mutable object holds, as a mapping or a collection."""
    if isinstance(owner, (dict, types.MappingProxyType, *_SEQUENCES)):
        return owner
    if isinstance(owner, contextvars.ContextVar):
        return [owner.get(None)]
    if isinstance(owner, type):
        # Python itself caches things on classes, under special names.
        return {k: v for k, v in vars(owner).items() if not k.startswith("__") or k == "__call__"}
    names = ("cell_contents",) if isinstance(owner, types.CellType) else _slots(type(owner))
    held = {}
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):
            held[name] = getattr(owner, name)
    return held


def assign(owner: Any, new: Any, removed: Iterable[Any] = ()) -> None:
    """Give a collection new contents, or a mapping some new entries."""
    if isinstance(owner, _SEQUENCES):
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(new)
        return
    if isinstance(owner, contextvars.ContextVar):
        owner.set(*new)
        return
    is_dict = isinstance(owner, dict)
    for key in removed:
        (operator.delitem if is_dict else delattr)(owner, key)
    for key, value in new.items():
        (operator.setitem if is_dict else setattr)(owner, key, value)


@dataclass(frozen=True)
class Change:
    owner: Any
    new: Any
    removed: tuple[Any, ...] = ()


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
        self._unnamed: dict[str, list[Any]] = collections.defaultdict(list)
        self._checks: tuple[list[Any], list[tuple[Any, Any]]] | None = None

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
        variable = _Variable(namespace, name)
        self._watch(namespace, only=variable)
        self.add(namespace.get(name))

    def reveal(self, name: str) -> None:
        """Follow the attributes called `name`, which has just been added to the names."""
        if name in self._unnamed:
            self.add(*self._unnamed.pop(name))

    def is_current(self) -> bool:
        """Whether nothing has changed. This runs at every step, so it avoids Python loops."""
        if self._checks is None:
            empty = [o for o, saved in self._saved if not saved and isinstance(o, dict | list)]
            ids = set(map(id, empty))
            self._checks = empty, [entry for entry in self._saved if id(entry[0]) not in ids]
        empty, others = self._checks
        return (
            not any(empty)
            and all(_same(*entry) for entry in others)
            and all(watch.is_same() for watch in self._volatile)
        )

    def drifted(self) -> bool:
        """Whether an array, an iterator or a generator of Python's or NumPy's has changed."""
        return any(not watch.is_same() for watch in (*self._volatile, *self._global_generators))

    def changes(self) -> list[Change]:
        return [_difference(o, saved, _now(o)) for o, saved in self._saved if not _same(o, saved)]

    def checkpoint(self) -> Callable[[], bool]:
        """A test of whether anything changes from now on."""
        count = len(self._saved)
        now = [(owner, _now(owner)) for owner, _ in self._saved]
        return lambda: all(_same(*entry) for entry in (*now, *self._saved[count:]))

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
            _put_back(self._saved, (*self._volatile, *self._global_generators))

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Go back to the state that was recorded, and on exit return to the present one."""
        watches = (*self._volatile, *self._global_generators)
        present = [(owner, _now(owner)) for owner, _ in self._saved], [w.again() for w in watches]
        try:
            _put_back(self._saved, watches)
            yield
        finally:
            _put_back(*present)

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
        if sources.is_ours(kind):
            # The forward that a patch stands for, and what it does to the result.
            queue.extend(getattr(target, name, None) for name in ("inner", "conversions"))
            return Identity(target)
        if isinstance(target, _BY_IDENTITY) or _belongs_to_fsdp(kind):
            return Identity(target)
        if isinstance(target, type | types.ModuleType):
            if not sources.is_fixed(target):
                queue.extend(getattr(target, "__bases__", ()))
                return Identity(target), self._follow(target, queue)
            return Identity(target)
        if kind is types.FunctionType:
            queue.extend((*(target.__closure__ or ()), target.__defaults__, target.__kwdefaults__))
            return Identity(target.__code__), self._follow(target, queue)
        parts = self._parts(target)
        if parts is not None:
            queue.extend(parts)
        elif not hasattr(target, "__dict__") and not _slots(kind):
            return Identity(target)
        queue.append(kind)
        return kind, len(parts or ()), self._follow(target, queue)

    def _parts(self, target: Any) -> list[Any] | None:
        """What an object holds other than in attributes; None if it is of no kind known here."""
        if isinstance(target, dict):
            self._watch(target)
            return [*dict.keys(target), *dict.values(target)]
        if isinstance(target, _SEQUENCES):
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
        if isinstance(target, type) or _slots(type(target)):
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

    def _watch(self, owner: Any, only: _Variable | None = None) -> Any:
        if only is not None and id(owner) not in self._numbers:
            self._numbers[id(owner)] = self._first + len(self.objects)
            self.objects.append(owner)
        saved = _now(only or owner)
        self._saved.append((only or owner, saved))
        return saved


@dataclass(frozen=True)
class _Variable:
    """One entry of a namespace whose other entries are of no interest."""

    namespace: dict[str, Any]
    name: str


def _now(owner: Any) -> dict[Any, Any] | list[Any]:
    if isinstance(owner, _Variable):
        return {name: owner.namespace[name] for name in (owner.name,) if name in owner.namespace}
    held = contents(owner)
    if isinstance(held, dict):
        return dict(held.items())
    return dict(held) if isinstance(held, Mapping) else list(held)


def _same(owner: Any, saved: Any) -> bool:
    held: Any = owner if type(owner) in (dict, list, collections.OrderedDict) else _now(owner)
    if len(held) != len(saved) or not all(map(operator.is_, held, saved)):
        return False
    return isinstance(saved, list) or all(map(operator.is_, held.values(), saved.values()))


def _put_back(saved: Iterable[tuple[Any, Any]], watches: Iterable[volatile.Watch]) -> None:
    for owner, contents in saved:
        if not _same(owner, contents):
            change = _difference(owner, _now(owner), contents)
            assign(change.owner, change.new, change.removed)
    for watch in watches:
        watch.put_back()


def _difference(owner: Any, old: Any, new: Any) -> Change:
    if isinstance(new, list):
        return Change(owner, new)
    entries = {key: value for key, value in new.items() if old.get(key, _MISSING) is not value}
    target = owner.namespace if isinstance(owner, _Variable) else owner
    return Change(target, entries, tuple(key for key in old if key not in new))


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.cache(function)


@_per_class
def _slots(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )


@_per_class
def _renames_attributes(kind: type) -> bool:
    """Whether an instance may answer to names that it does not store, as configurations do."""
    hooks = (getattr(kind, hook, None) for hook in ("__getattribute__", "__getattr__"))
    custom = any(isinstance(hook, types.FunctionType) for hook in hooks)
    return custom and not issubclass(kind, torch.nn.Module | types.ModuleType)


@_per_class
def _belongs_to_fsdp(kind: type) -> bool:
    """Its state goes with that of the other ranks, so it must never be put back."""
    is_module = issubclass(kind, torch.nn.Module)
    return str(kind.__module__).startswith("torch.distributed.fsdp") and not is_module
