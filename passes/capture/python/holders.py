"""Objects that hold others: what is in one, whether that has changed, and putting it back."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from autoremat.passes.capture.python import volatile

SEQUENCES = (list, set, collections.deque, bytearray)
_MISSING = object()

T = TypeVar("T")


def contents(owner: Any) -> Mapping[Any, Any] | Collection[Any]:
    """What a mutable object holds, as a mapping or a collection."""
    if isinstance(owner, (dict, types.MappingProxyType, *SEQUENCES)):
        return owner
    if isinstance(owner, contextvars.ContextVar):
        return [owner.get(None)]
    if isinstance(owner, type):
        # Python itself caches things on classes, under special names.
        return {k: v for k, v in vars(owner).items() if not k.startswith("__") or k == "__call__"}
    names = ("cell_contents",) if isinstance(owner, types.CellType) else slots(type(owner))
    held = {}
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):
            held[name] = getattr(owner, name)
    return held


def assign(owner: Any, new: Any, removed: Iterable[Any] = ()) -> None:
    """Give a collection new contents, or a mapping some new entries."""
    if isinstance(owner, SEQUENCES):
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


@dataclass(frozen=True)
class Variable:
    """One entry of a namespace whose other entries are of no interest."""

    namespace: dict[str, Any]
    name: str


def copy_of(owner: Any) -> dict[Any, Any] | list[Any]:
    if isinstance(owner, Variable):
        return {name: owner.namespace[name] for name in (owner.name,) if name in owner.namespace}
    held = contents(owner)
    if isinstance(held, dict):
        return dict(held.items())
    return dict(held) if isinstance(held, Mapping) else list(held)


def same_items(held: Collection[Any], saved: Collection[Any]) -> bool:
    return len(held) == len(saved) and all(map(operator.is_, held, saved))


def is_same(owner: Any, saved: Any) -> bool:
    held: Any = owner if type(owner) in (dict, list, collections.OrderedDict) else copy_of(owner)
    if not same_items(held, saved):
        return False
    return isinstance(saved, list) or all(map(operator.is_, held.values(), saved.values()))


def quick_check(saved: Sequence[tuple[Any, Any]]) -> Callable[[], bool]:
    """`is_same` for them all. It runs at every step, so it avoids Python loops where it can."""
    kinds, flat = (dict, collections.OrderedDict, list, set), itertools.chain.from_iterable
    plain = [entry for entry in saved if type(entry[0]) in kinds]
    others = [entry for entry in saved if type(entry[0]) not in kinds]
    owners, lengths = [owner for owner, _ in plain], [len(held) for _, held in plain]
    filled, items = [owner for owner, held in plain if held], [*flat(held for _, held in plain)]
    views = [owner.values() for owner in filled if isinstance(owner, dict)]
    values = [*flat(held.values() for _, held in plain if isinstance(held, dict))]
    return lambda: (
        [*map(len, owners)] == lengths
        and all(map(operator.is_, flat(filled), items))
        and all(map(operator.is_, flat(views), values))
        and all(itertools.starmap(is_same, others))
    )


def put_back(saved: Iterable[tuple[Any, Any]], watches: Iterable[volatile.Watch]) -> None:
    for owner, contents in saved:
        if not is_same(owner, contents):
            change = difference(owner, copy_of(owner), contents)
            assign(change.owner, change.new, change.removed)
    for watch in watches:
        watch.put_back()


def difference(owner: Any, old: Any, new: Any) -> Change:
    if isinstance(new, list):
        return Change(owner, new)
    entries = {key: value for key, value in new.items() if old.get(key, _MISSING) is not value}
    target = owner.namespace if isinstance(owner, Variable) else owner
    return Change(target, entries, tuple(key for key in old if key not in new))


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.cache(function)


@per_class
def slots(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )
