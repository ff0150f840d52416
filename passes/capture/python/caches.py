"""Functions under `functools.cache` and `lru_cache`, whose contents only the collector can list."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterable
from typing import Any

import torch

from autoremat.ir.spec import leaves
from autoremat.passes.capture.python import sources

FunctionCache: Any = type(functools.cache(len))
_INERT = (type(None), int, float, str, bytes, tuple, frozenset, torch.Tensor)


def guarded(cache: Any) -> list[Any]:
    """What a forward may get from `cache`, in an order that a look-up does not change.

    A library's caches fill up as other models run, so only its objects that can change count.
    """
    code = getattr(vars(cache).get("__wrapped__"), "__code__", None)
    is_users = code is not None and sources.is_users_file(code.co_filename)
    held = {id(x): x for x in _contents(cache) if is_users or not isinstance(x, _INERT)}
    return [held[key] for key in sorted(held)]


def clear_those_holding(kind: type, known: Iterable[Any], search: bool) -> None:
    """Empty each cache that has a `kind` in it. `search` looks beyond the `known` objects."""
    for things in (known, gc.get_objects() if search else ()):
        for cache in (thing for thing in things if type(thing) is FunctionCache):
            held = _contents(cache)
            inside = [vars(x) for x in held if type(x).__dictoffset__ and not callable(x)]
            if any(True for _ in leaves((held, inside), kind)):
                cache.cache_clear()


def _contents(cache: Any) -> list[Any]:
    """The results, and some of the arguments."""
    own = vars(cache)
    parts = [x for x in gc.get_referents(cache) if x is not own and x is not own.get("__wrapped__")]
    parts = [x for x in parts if not isinstance(x, type) and type(x) is not object]
    *entries, table = parts
    is_bounded = cache.cache_info().maxsize is not None
    return entries if is_bounded else list(table.values())
