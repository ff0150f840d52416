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
    kinds = dict, collections.OrderedDict, list, set, types.MappingProxyType
    plain, classes, variables, cells, others = ([] for _ in range(5))  # type: ignore[var-annotated]
    for owner, held in saved:
        if type(owner) in kinds:
            plain.append((owner, held))
        elif isinstance(owner, Variable):
            variables.append((owner.namespace, owner.name, held.get(owner.name, _MISSING)))
        elif isinstance(owner, types.CellType) and held:
            cells.append((owner, held["cell_contents"]))
        else:
            (classes if isinstance(owner, type) else others).append((owner, held))
    plain_is_same, classes_are_same = _same_containers(plain), _same_classes(classes)

    def holds() -> bool:
        try:
            return (
                plain_is_same()
                and classes_are_same()
                and all([space.get(name, _MISSING) is held for space, name, held in variables])  # noqa: C419
                and all([cell.cell_contents is held for cell, held in cells])  # noqa: C419
                and all(itertools.starmap(is_same, others))
            )
        except ValueError:  # A cell has been emptied.
            return False

    return holds


def _same_containers(saved: Sequence[tuple[Any, Any]]) -> Callable[[], bool]:
    flat = itertools.chain.from_iterable
    empty = [owner for owner, held in saved if not held]
    filled, lengths = [o for o, held in saved if held], [len(held) for _, held in saved if held]
    items = [*flat(held for _, held in saved)]
    views = [owner.values() for owner, held in saved if held and isinstance(held, dict)]
    values = [*flat(held.values() for _, held in saved if isinstance(held, dict))]
    return lambda: (
        not any(empty)
        and [*map(len, filled)] == lengths
        and all(map(operator.is_, flat(filled), items))
        and all(map(operator.is_, flat(views), values))
    )


def _same_classes(saved: Sequence[tuple[type, Any]]) -> Callable[[], bool]:
    """Whole namespaces are compared, and only if one differs are the names sifted."""
    untouched: Callable[[], bool] = bool

    def holds() -> bool:
        nonlocal untouched
        if untouched():
            return True
        now = _same_containers([(vars(owner), dict(vars(owner))) for owner, _ in saved])
        if not all(itertools.starmap(is_same, saved)):
            return False
        untouched = now
        return True

    return holds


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
