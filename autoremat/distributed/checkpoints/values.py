"""Comparing and storing the values in a checkpoint, tensors or not."""

from __future__ import annotations

import hashlib
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autoremat.devices import HOST
from autoremat.distributed.checkpoints.errors import CheckpointError, quoted, unreadable


@dataclass(frozen=True)
class Stored:
    """A tensor that is not in memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    reader: Callable[[], torch.Tensor] | None = field(default=None, compare=False)
    """None when the tensor is on another rank."""

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def outline(value: Any) -> Any:
    """A tensor's shape and type without its data; any other value as it will be stored."""
    if isinstance(value, torch.Tensor):
        return Stored(tuple(value.shape), value.dtype)
    return portable(value)


def fetch(value: Any) -> Any:
    if not isinstance(value, Stored):
        return value
    assert value.reader is not None
    return value.reader()


def size_of(value: Any) -> int:
    return value.nbytes if isinstance(value, Stored) else 0


def portable(value: Any) -> Any:
    """With tensors on the CPU, and NumPy's scalars, which `weights_only` refuses, as Python's."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(HOST)
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: portable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(portable, value))
    return value


def fingerprint(value: Any) -> str:
    """Equal only for values that are equal bit for bit: NaN matches NaN, and 0.0 is not -0.0."""
    value = fetch(value)
    if isinstance(value, torch.Tensor):
        flat = value.detach().to(HOST).contiguous()
        data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
        return f"{outline(value)}{hashlib.sha256(data.data).hexdigest()}"
    if isinstance(value, dict):
        return repr(sorted((repr(key), fingerprint(item)) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return repr([fingerprint(item) for item in value])
    return repr(value)


def write_file(path: Path, value: Any) -> None:
    # Through a Python file, a full disk is an OSError that says so.
    with path.open("wb") as file:
        torch.save(value, file)


def read_file(path: Path) -> Any:
    """Load a `torch.save` file without running code from it. Tensors are mapped, not read."""
    try:
        return torch.load(path, map_location=HOST, weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise CheckpointError(
            f"{quoted(path)} holds {repr(found[1]) if found else 'an object'}, which torch.load "
            "refuses with weights_only=True. Save only tensors and plain Python values."
        ) from None
    except Exception as error:
        raise unreadable(path, error) from None
