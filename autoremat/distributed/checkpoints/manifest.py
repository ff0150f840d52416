"""`autoremat.json`, which marks a folder as a finished checkpoint, and the checks of its files.

A file has a SHA-256 for each block, so that a rank hashes little more than the share that it
loads. Files that have none, from version 1 or from `torch.save` alone, are held to the CRC-32s of
their zip archives, which `torch.load` does not check.
"""

from __future__ import annotations

import hashlib
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from autoremat.distributed.checkpoints.contents import Contents, Structure
from autoremat.distributed.checkpoints.errors import RECOVERY, CheckpointError, quoted, reading
from autoremat.planner import files
from autoremat.values.layout import PipelineLayout

NAME = "autoremat.json"
BLOCK_BYTES = 16 << 20
_VERSION = 2
Format = Literal["distributed", "ranks"]


@dataclass(frozen=True)
class Digests:
    """The SHA-256 of each block of one file."""

    block_bytes: int
    sha256: tuple[str, ...]

    @classmethod
    def of(cls, path: Path) -> Digests:
        with path.open("rb") as file:
            blocks = iter(lambda: file.read(BLOCK_BYTES), b"")
            return cls(BLOCK_BYTES, tuple(hashlib.sha256(block).hexdigest() for block in blocks))


@dataclass(frozen=True)
class Manifest:
    """The keys of `autoremat.json`."""

    storage: Format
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


def write(folder: Path, format: Format, contents: Contents, known: Mapping[str, Digests]) -> None:
    """Call it last, when every other file is complete. It hashes those that are not `known`."""
    layout, paths = contents.layout, sorted(folder.iterdir())
    manifest = Manifest(
        format,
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
    files.write_document(folder / NAME, "checkpoint", body | {"sha256": _digest(body)}, _VERSION)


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
        has_digest = "sha256" in body or "checksums" in body
        if has_digest and body.pop("sha256", None) != _digest(body):
            raise CheckpointError(
                f"{quoted(path)} is damaged or edited: it does not match its checksum. {RECOVERY}"
            )
        return files.decode(Manifest, body, path)
    except files.FileError as error:
        raise CheckpointError(str(error)) from None


def _digest(body: dict[str, Any]) -> str:
    """Of the values and not the text, whose encoding and line ends a transfer may change."""
    return hashlib.sha256(json.dumps(sorted(body.items())).encode()).hexdigest()


class Checker:
    """Checks a folder against its manifest: the sizes at once, and each block at most once."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._checked: set[tuple[str, int]] = set()
        for name, size in manifest.sizes.items():
            path = folder / name
            if not path.is_file():
                raise CheckpointError(f"{quoted(path)} is missing. {RECOVERY}")
            if (found := path.stat().st_size) != size:
                raise CheckpointError(
                    f"{quoted(path)} is {'truncated' if found < size else 'changed'}: it has "
                    f"{found:,} bytes, and was written with {size:,}. {RECOVERY}"
                )

    def check_file(self, name: str) -> None:
        if name in self._manifest.checksums:
            self.check_span(name, 0, self._manifest.sizes[name])
        elif name.endswith(".pt"):
            check_archive(self._folder / name)

    def check_span(self, name: str, start: int, length: int) -> None:
        path, digests = self._folder / name, self._manifest.checksums[name]
        size = digests.block_bytes
        for block in range(start // size, -(-(start + length) // size)):
            if (name, block) in self._checked:
                continue
            with reading(path), path.open("rb") as file:
                file.seek(block * size)
                data = file.read(size)
            if hashlib.sha256(data).hexdigest() != digests.sha256[block]:
                raise CheckpointError(
                    f"{quoted(path)} is damaged: the {len(data):,} bytes from byte "
                    f"{block * size:,} do not match their checksum. {RECOVERY}"
                )
            self._checked.add((name, block))


def check_archive(path: Path, part: IO[bytes] | None = None) -> None:
    """Check what `torch.save` wrote: the file at `path`, or this `part` of it."""
    with reading(path), zipfile.ZipFile(part or path) as archive:
        # torch writes zeros for the CRCs under `set_crc32_options(False)`.
        for entry in (entry for entry in archive.infolist() if entry.CRC):
            # torch would take the entry for a folder, and leave its tensor unfilled.
            if entry.external_attr & 0x10:
                raise zipfile.BadZipFile(f"Bad attributes for file {entry.filename!r}")
            with archive.open(entry) as member:
                while member.read(BLOCK_BYTES):
                    pass
