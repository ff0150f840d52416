"""Writes and reads files, and makes a checkpoint appear whole or not at all.

It is written beside its destination under a hidden name, flushed, and renamed. A folder cannot
be renamed over another, so one that is being replaced first steps aside to `.<name>.previous`,
where readers find it if the writer dies between the two renames.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from autoremat.devices import HOST
from autoremat.distributed.checkpoints import manifest
from autoremat.distributed.checkpoints.errors import CheckpointError, cause, listed, quoted, reading

_UNFINISHED = ".partial"


def write_file(path: Path, value: Any) -> None:
    # Through a Python file, a full disk is an OSError that says so.
    with path.open("wb") as file:
        torch.save(value, file)


def read_file(path: Path) -> Any:
    """Load a `torch.save` file without running code from it. Tensors are mapped, not read."""
    with reading(path):
        try:
            return torch.load(path, map_location=HOST, weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise CheckpointError(
                f"{quoted(path)} holds {repr(found[1]) if found else 'an object'}, which "
                "torch.load refuses with weights_only=True. Save only tensors and plain Python "
                "values."
            ) from None


@contextlib.contextmanager
def draft_of(destination: Path, overwrite: bool, is_folder: bool = True) -> Iterator[Path]:
    """The path to write to. It becomes `destination` if the block succeeds, and else is removed."""
    destination = destination.resolve()
    if destination.name.endswith(_UNFINISHED):
        raise CheckpointError(
            f"{quoted(destination)} ends in {_UNFINISHED}, which marks unfinished checkpoints. "
            "Choose another name."
        )
    _restore_previous(destination)
    _check_replaceable(destination, overwrite, is_folder)
    destination.parent.mkdir(parents=True, exist_ok=True)
    draft = destination.with_name(f".{destination.name}.{uuid.uuid4().hex}{_UNFINISHED}")
    try:
        if is_folder:
            draft.mkdir()
        yield draft
        for path in [*(draft.iterdir() if is_folder else ()), draft]:
            _flush(path)
        _check_replaceable(destination, overwrite, is_folder)
        if destination.is_dir():
            _remove(_previous(destination))
            destination.rename(_previous(destination))
        draft.replace(destination)
        _flush(destination.parent)
        _remove(_previous(destination))
    finally:
        _remove(draft)
        _restore_previous(destination)


@contextlib.contextmanager
def writing_to(destination: Path) -> Iterator[None]:
    """Turns the failure of a write into an error that names the checkpoint."""
    try:
        yield
    except CheckpointError:
        raise
    except (OSError, RuntimeError) as error:
        raise CheckpointError(
            f"{quoted(destination)} could not be written: {cause(error)}. What was there is "
            "unchanged. Check the free space and the permissions, and try again."
        ) from error


def locate(path: Path) -> Path:
    """Where the finished checkpoint called `path` is."""
    resolved = path.resolve()
    if resolved.name.endswith(_UNFINISHED):
        raise CheckpointError(f"{quoted(path)} is left from an interrupted write. Delete it.")
    if path.exists():
        return path
    previous = _previous(resolved)
    if not (previous / manifest.NAME).is_file():
        raise CheckpointError(f"{quoted(path)} does not exist.")
    note = f"Replacing {quoted(path)} was interrupted. Reading the one before: {quoted(previous)}"
    warnings.warn(note, stacklevel=2)
    return previous


def _check_replaceable(destination: Path, overwrite: bool, is_folder: bool) -> None:
    if not destination.exists():
        return
    if not (destination.is_dir() if is_folder else destination.is_file()):
        kind = "folder" if is_folder else "file"
        raise CheckpointError(f"{quoted(destination)} exists and is no {kind}. Use another path.")
    present = {path.name for path in destination.iterdir()} if is_folder else set()
    if is_folder and not present:
        return
    if not overwrite:
        raise CheckpointError(
            f"{quoted(destination)} already exists. Use another path, or ask for it to be "
            "replaced with overwrite=True or --overwrite."
        )
    if manifest.NAME in present:
        present -= {manifest.NAME, *manifest.read(destination).sizes}
    if present:
        raise CheckpointError(
            f"Replacing {quoted(destination)} would delete {listed(sorted(present))}, which "
            "autoremat did not write. Move that away, or use another path."
        )


def _previous(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}.previous")


def _restore_previous(destination: Path) -> None:
    if not destination.exists() and _previous(destination).is_dir():
        _previous(destination).rename(destination)


def _remove(path: Path) -> None:
    # The manifest goes first, so that a half-removed folder does not look finished.
    with contextlib.suppress(OSError):
        (path / manifest.NAME if path.is_dir() else path).unlink()
    shutil.rmtree(path, ignore_errors=True)


def _flush(path: Path) -> None:
    if not path.is_dir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    # Windows and some network file systems cannot flush a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
