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


def is_ours(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "autoremat"


def is_fixed(owner: type | types.ModuleType) -> bool:
    """Whether a class or module is one whose attributes a training script does not change."""
    name = owner.__module__ if isinstance(owner, type) else owner.__name__
    return str(name).partition(".")[0] in _FIXED_PACKAGES


def package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_framework(frame: types.FrameType) -> bool:
    return package(frame) in ("autoremat", "mpmath", "sympy") or _is_framework_file(
        frame.f_code.co_filename
    )


def is_users_class(kind: type) -> bool:
    return is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def is_users_file(path: str) -> bool:
    return not _is_framework_file(path) and "-packages" not in path


@functools.cache
def _is_framework_file(path: str) -> bool:
    return _is_standard_file(path) or path.startswith(_TORCH)


def _is_standard_file(path: str) -> bool:
    return path.startswith((_PYTHON, "<frozen ")) and "-packages" not in path
