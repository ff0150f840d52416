"""Objects whose state is not made of Python objects: arrays, generators and iterators."""

from __future__ import annotations

import array
import contextlib
import ctypes
import hashlib
import itertools
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_UNKNOWABLE = itertools.count()
_C_DATA: Any = ctypes.c_int.__mro__[-2]
"""The base of every class of ctypes, in which processes share counters."""


class Watch:
    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._read, self._write = read, write
        self._saved = read()
        self.digest = _digest(self._saved)

    def again(self) -> Watch:
        return Watch(self._read, self._write)

    def is_same(self) -> bool:
        return _digest(self._read()) == self.digest

    def put_back(self) -> None:
        if not self.is_same():
            self._write(self._saved)


class _ArrayWatch(Watch):
    """A table may be large, and comparing its bytes is many times as fast as hashing them."""

    def __init__(self, target: np.ndarray) -> None:
        self._target, self._bytes = target, bytearray(target.tobytes())
        self._layout = target.shape, target.dtype
        super().__init__(self._recorded, lambda saved: np.copyto(target, saved))

    def _recorded(self) -> np.ndarray:
        return np.ndarray(*self._layout, buffer=self._bytes)

    def again(self) -> Watch:
        return _ArrayWatch(self._target)

    def is_same(self) -> bool:
        if (self._target.shape, self._target.dtype) != self._layout:
            return False
        return self._bytes == np.ascontiguousarray(self._target).reshape(-1).view(np.uint8).data


def watch(target: Any) -> Watch | None:
    """None if `target` is not such an object."""
    if type(target) in (np.ndarray, np.memmap) and not target.dtype.hasobject and target.nbytes:
        return _ArrayWatch(target)
    if isinstance(target, np.ndarray) and not target.dtype.hasobject:
        return Watch(target.copy, lambda saved: np.copyto(target, saved))
    if isinstance(target, array.array):
        return Watch(target.__copy__, lambda saved: target.__setitem__(slice(None), saved))
    if isinstance(target, _C_DATA):
        return Watch(lambda: bytes(target), lambda saved: _write_bytes(target, saved))
    if isinstance(target, random.Random) and not isinstance(target, random.SystemRandom):
        return Watch(target.getstate, target.setstate)
    if isinstance(target, np.random.Generator):
        bits = target.bit_generator
        return Watch(lambda: bits.state, lambda saved: setattr(bits, "state", saved))
    if isinstance(target, np.random.RandomState):
        return Watch(target.get_state, target.set_state)
    if isinstance(target, random.SystemRandom) or is_native_iterator(target):
        # Its state cannot be read, so it never counts as unchanged.
        return Watch(_UNKNOWABLE.__next__, contextlib.nullcontext)
    return None


def global_generators() -> list[Watch]:
    return [
        Watch(random.getstate, random.setstate),
        Watch(np.random.get_state, np.random.set_state),
    ]


def environment_entry(environment: Any, name: object) -> tuple[dict[Any, Any], Any]:
    """The dict behind `os.environ`, and the key in it for a variable."""
    return environment._data, environment.encodekey(name) if isinstance(name, str) else name


def is_native_iterator(target: Any) -> bool:
    return isinstance(target, Iterator) and not hasattr(target, "__dict__")


def _write_bytes(target: Any, data: bytes) -> None:
    ctypes.memmove(ctypes.addressof(target), data, len(data))


def _digest(state: Any) -> bytes:
    return hashlib.sha1(pickle.dumps(state), usedforsecurity=False).digest()
