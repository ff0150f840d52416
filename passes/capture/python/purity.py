"""Which calls a graph can stand for. Each function here gives the reason why not, or None.

Native code is opaque, so only that of listed modules is trusted: any other may read a clock or a
file, keep state, or write through a tensor's pointer.
"""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import types
from typing import Any

import torch

from autoremat import compat
from autoremat.ir.symbols import is_symbolic
from autoremat.passes.capture.python import sources

_PURE_MODULES = frozenset(
    "abc array bisect builtins cmath codecs collections contextvars functools hashlib heapq "  # noqa: SIM905
    "itertools json math numpy opcode operator random re sre string struct sys thread torch types "
    "typing unicodedata warnings weakref".split()
)
_HOUSEKEEPING = frozenset({"importlib", "inspect", "linecache", "logging", "traceback", "warnings"})
"""They read clocks and files, which has no bearing on what the model computes."""
_CONCURRENT = frozenset({"asyncio", "concurrent", "multiprocessing", "queue", "subprocess"})
_THREAD_SIGNALS = frozenset({"acquire", "join", "notify", "set", "start", "wait"})
_GENERATOR_METHODS = frozenset({"get_state", "manual_seed", "seed", "set_offset", "set_state"})
_REFLECTION = frozenset({"__dict__", "attrgetter", "globals", "methodcaller", "vars"})
_NATIVE_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType)
_LOADS = frozenset({"LOAD_ATTR", "LOAD_GLOBAL", "LOAD_METHOD"})
_INTEGERS = frozenset({"int", "Integral", "Number"})
_SIZES = frozenset({"numel", "shape", "size", "stride"})


def of_native_call(frame: types.FrameType, native: Any) -> str | None:
    name, owner = native.__name__, native.__self__
    if name in _GENERATOR_METHODS and isinstance(owner, torch.Generator):
        return None if sources.package(frame) == "autoremat" else "seeds or saves a generator"
    if name in compat.SETTING_CHANGERS:
        return "switches a backend setting"
    if name in compat.STREAM_FUNCTIONS or isinstance(owner, torch.Stream | torch.Event):
        return "uses a stream or an event"
    if name in compat.DEVICE_QUERIES:
        return "asks how much memory is in use"
    if sources.package(frame) in ("torch", "autoremat"):
        return None
    kind = owner if isinstance(owner, type) else type(owner)
    module = native.__module__ or _defining_module(kind, name)
    resumes = name == "send" and isinstance(owner, types.GeneratorType)
    is_pure = module.partition(".")[0].lstrip("_") in _PURE_MODULES and not resumes
    if is_pure and name not in ("input", "print", "seed", "start_new_thread"):
        return None
    return None if sources.is_framework(culprit(frame)) else f"calls {name}()"


def of_function(frame: types.FrameType) -> str | None:
    package, name = sources.package(frame), frame.f_code.co_name
    if package in _CONCURRENT or (package == "threading" and name in _THREAD_SIGNALS):
        return None if sources.is_framework(culprit(frame)) else "uses another thread or process"
    if name == "cached" and frame.f_globals is vars(torch.nn.utils.parametrize):
        return "calls parametrize.cached()"
    return None


def culprit(frame: types.FrameType) -> types.FrameType:
    """The frame on whose behalf the standard library is running."""
    while (
        frame.f_back and sources.is_standard(frame) and sources.package(frame) not in _HOUSEKEEPING
    ):
        frame = frame.f_back
    return frame


def reflection(frame: types.FrameType) -> str | None:
    """Guards follow attributes by their names, which such code does not spell out."""
    if _REFLECTION.isdisjoint(frame.f_code.co_names) or not sources.is_users(frame):
        return None
    steps = (s for s in dis.get_instructions(frame.f_code) if s.opname in _LOADS)
    # An object may well have an attribute called `vars` or `globals`.
    names = (s.argval for s in steps if s.opname == "LOAD_GLOBAL" or s.argval not in vars(builtins))
    used = _REFLECTION.intersection(names)
    return f"reads attributes through {min(used)}" if used else None


def asked_about(frame: types.FrameType) -> frozenset[str]:
    """The names in what the user's code may test for being an int, which a symbol is not."""
    names = _tested_names(frame.f_code)
    return names if names and sources.is_users(frame) else frozenset()


def asked_about_a_size(frame: types.FrameType) -> bool:
    """For a frame that is about to return."""
    names = asked_about(frame)
    return bool(names & _SIZES) or any(is_symbolic(frame.f_locals.get(name)) for name in names)


@functools.lru_cache(maxsize=8192)
def _tested_names(code: types.CodeType) -> frozenset[str]:
    if _INTEGERS.isdisjoint(code.co_names) or {"isinstance", "type"}.isdisjoint(code.co_names):
        return frozenset()
    steps, names = list(dis.get_instructions(code)), set()
    for start in (n for n, step in enumerate(steps) if step.argval in ("isinstance", "type")):
        arguments = itertools.takewhile(lambda s: "CALL" not in s.opname, steps[start + 1 :])
        names |= {step.argval for step in arguments if isinstance(step.argval, str)}
    return frozenset(names)


@functools.lru_cache(maxsize=1024)
def _defining_module(kind: type, method: str) -> str:
    """That of the native class which has the method, as a subclass of `dict` has `items`."""
    natives = (k for k in kind.__mro__ if type(vars(k).get(method)) in _NATIVE_METHODS)
    return str(next(natives, object).__module__)
