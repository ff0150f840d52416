"""Whose code a file, class or module is: the user's, a library's, or torch's and Python's own."""

from __future__ import annotations

import functools
import os
import sys
import types

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYTHON = os.path.dirname(os.__file__) + os.sep
_FIXED_PACKAGES = frozenset({"autoremat", "numpy", "torch", *sys.stdlib_module_names}) - {
    "__main__"
}

PATCHED_MODULES = (torch, torch.nn.functional, torch.linalg, torch.fft, torch.special)


def is_ours(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "autoremat"


def is_fixed(owner: type | types.ModuleType) -> bool:
    """Whether a class or module is one whose attributes a training script does not change."""
    name = owner.__module__ if isinstance(owner, type) else owner.__name__
    return str(name).partition(".")[0] in _FIXED_PACKAGES


def may_be_patched(owner: type | types.ModuleType) -> bool:
    """Whether a fixed class or module is one in which libraries replace functions all the same."""
    if isinstance(owner, type):
        return issubclass(owner, torch.nn.Module | torch.Tensor)
    return owner in PATCHED_MODULES


def is_foreign(function: object) -> bool:
    """Whether it may have state of its own, as torch's functions and classes do not."""
    if isinstance(function, types.FunctionType):
        return not _is_framework_file(function.__code__.co_filename)
    return isinstance(function, functools.partial) or not is_fixed(type(function))


def package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def caller(*skipped: str) -> types.FrameType:
    """The innermost running frame outside autoremat and the `skipped` packages."""
    frame = sys._getframe(1)
    while frame.f_back is not None and package(frame) in ("autoremat", *skipped):
        frame = frame.f_back
    return frame


def is_framework(frame: types.FrameType) -> bool:
    return package(frame) in ("autoremat", "mpmath", "sympy") or _is_framework_file(
        frame.f_code.co_filename
    )


def is_standard(frame: types.FrameType) -> bool:
    return _is_standard_file(frame.f_code.co_filename)


def is_users(frame: types.FrameType) -> bool:
    return not is_framework(frame) and is_users_file(frame.f_code.co_filename)


def is_users_file(path: str) -> bool:
    return not _is_framework_file(path) and "-packages" not in path


@functools.cache
def _is_framework_file(path: str) -> bool:
    return _is_standard_file(path) or path.startswith(_TORCH)


def _is_standard_file(path: str) -> bool:
    return path.startswith((_PYTHON, "<frozen ")) and "-packages" not in path
