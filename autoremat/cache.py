"""A disk cache that many processes can share. A damaged or stale entry is simply a miss."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

import platformdirs

import autoremat
from autoremat.planner.files import write_atomically

_FORMAT = 3


def directory() -> Path:
    return Path(os.environ.get("AUTOREMAT_CACHE_DIR") or platformdirs.user_cache_dir("autoremat"))


def load(kind: str, key: str) -> Any:
    """The value stored under `key`, or None."""
    try:
        entry = json.loads(_path(kind, key).read_bytes())
        return entry["value"] if entry["checksum"] == _checksum(key, entry["value"]) else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def store(kind: str, key: str, value: Any) -> None:
    path = _path(kind, key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"checksum": _checksum(key, value), "value": value}))
    except OSError as error:
        warnings.warn(
            f"autoremat cannot write its cache in {directory()} ({error.strerror}), so every "
            "process will measure and plan anew. Set AUTOREMAT_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )


def _path(kind: str, key: str) -> Path:
    return directory() / kind / f"{_checksum(key, None)}.json"


def _checksum(key: str, value: Any) -> str:
    text = json.dumps([_FORMAT, autoremat.__version__, key, value])
    return hashlib.sha256(text.encode()).hexdigest()[:32]
