"""Makes a checkpoint appear whole or not at all.

It is written beside its destination under a hidden name, flushed, and renamed. A folder cannot
be renamed over another, so one that is being replaced first steps aside to `.<name>.previous`,
where readers find it if the writer dies between the two renames.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from autoremat.distributed.checkpoints import manifest
from autoremat.distributed.checkpoints.errors import CheckpointError, cause, listed, quoted

_UNFINISHED = ".partial"


@dataclass(frozen=True)
class Draft:
    path: Path
    """Where to write."""
    destination: Path
    overwrite: bool
    is_folder: bool

    def publish(self) -> None:
        for path in [*(self.path.iterdir() if self.is_folder else ()), self.path]:
            _flush(path)
        _check_replaceable(self.destination, self.overwrite, self.is_folder)
        previous = _previous(self.destination)
        if self.destination.is_dir():
            _remove(previous)
            self.destination.rename(previous)
        self.path.replace(self.destination)
        _flush(self.destination.parent)
        _remove(previous)

    def discard(self) -> None:
        _remove(self.path)
        _step_back(self.destination)


def begin(destination: Path, overwrite: bool, is_folder: bool = True) -> Draft:
    destination = destination.resolve()
    if destination.name.endswith(_UNFINISHED):
        raise CheckpointError(
            f"{quoted(destination)} ends in {_UNFINISHED}, which marks unfinished checkpoints. "
            "Choose another name."
        )
    _step_back(destination)
    _check_replaceable(destination, overwrite, is_folder)
    destination.parent.mkdir(parents=True, exist_ok=True)
    path = destination.with_name(f".{destination.name}.{uuid.uuid4().hex}{_UNFINISHED}")
    if is_folder:
        path.mkdir()
    return Draft(path, destination, overwrite, is_folder)


@contextlib.contextmanager
def writing_to(destination: Path) -> Iterator[None]:
    """Turns the failure of a write into an error that names the checkpoint."""
    try:
        yield
    except CheckpointError:
        raise
    except (OSError, RuntimeError) as error:
        raise write_failed(destination, error) from error


def write_failed(destination: Path, error: BaseException) -> CheckpointError:
    return CheckpointError(
        f"{quoted(destination)} could not be written: {cause(error)}. What was there is "
        "unchanged. Check the free space and the permissions, and try again."
    )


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
    message = (
        f"Replacing {quoted(path)} was interrupted. Reading the one before: {quoted(previous)}"
    )
    warnings.warn(message, stacklevel=2)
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


def _step_back(destination: Path) -> None:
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
