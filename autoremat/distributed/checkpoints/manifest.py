"""`autoremat.json`: the versioned description that marks a folder as a finished checkpoint."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from autoremat.distributed.checkpoints.checksums import Checker, Digests
from autoremat.distributed.checkpoints.contents import Contents, Structure
from autoremat.distributed.checkpoints.errors import RECOVERY, CheckpointError, quoted
from autoremat.planner import files
from autoremat.values.layout import PipelineLayout

NAME = "autoremat.json"
_VERSION = 2
_OWN_DIGEST = "sha256"
Storage = Literal["distributed", "ranks"]


@dataclass(frozen=True)
class Manifest:
    storage: Storage
    layers: int
    pp: int
    vpp: int
    method: str | tuple[int, ...]
    blocks: tuple[int, int] | None
    structure: Structure
    sizes: dict[str, int]
    """Bytes in each of the folder's other files."""
    checksums: dict[str, Digests] = field(default_factory=dict)
    """Of the same files. Version 1 has none."""

    def __post_init__(self) -> None:
        self.layout()

    def layout(self) -> PipelineLayout:
        blocks = None if self.blocks is None else range(*self.blocks)
        return PipelineLayout(
            layers=self.layers, pp=self.pp, vpp=self.vpp, method=self.method, blocks=blocks
        )

    def checker(self, folder: Path) -> Checker:
        return Checker(folder, self.sizes, self.checksums)


def write(folder: Path, storage: Storage, contents: Contents, known: Mapping[str, Digests]) -> None:
    """Call it last, when every other file is complete. It hashes those that are not `known`."""
    layout, paths = contents.layout, sorted(folder.iterdir())
    manifest = Manifest(
        storage,
        layout.layers,
        layout.pp,
        layout.vpp,
        layout.method if isinstance(layout.method, str) else layout.boundaries,
        None if layout.blocks is None else (layout.blocks.start, layout.blocks.stop),
        contents.structure,
        {path.name: path.stat().st_size for path in paths},
        {path.name: known.get(path.name) or Digests.of(path) for path in paths},
    )
    body = files.encode(manifest)
    files.write_document(folder / NAME, "checkpoint", body | {_OWN_DIGEST: _digest(body)}, _VERSION)


def read(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        raise CheckpointError(
            f"{quoted(folder)} is not a finished autoremat checkpoint: it has no {NAME}. "
            "If it was written by torch.save, run `autoremat checkpoint convert` on it first."
        )
    try:
        body = files.read_document(path, "checkpoint", _VERSION)
        # Either key marks version 2, so that damage to one does not pass it off as version 1.
        has_digest = _OWN_DIGEST in body or "checksums" in body
        if has_digest and body.pop(_OWN_DIGEST, None) != _digest(body):
            raise CheckpointError(
                f"{quoted(path)} is damaged or edited: it does not match its checksum. {RECOVERY}"
            )
        return files.decode(Manifest, body, path)
    except files.FileError as error:
        raise CheckpointError(str(error)) from None


def _digest(body: dict[str, Any]) -> str:
    """Of the values and not the text, whose encoding and line ends a transfer may change."""
    return hashlib.sha256(json.dumps(sorted(body.items())).encode()).hexdigest()
