"""Finds damage in a checkpoint's files before anything is taken from them.

A file has a SHA-256 for each block, so that a rank hashes little more than the share that it
loads. Files that have none, from version 1 or from `torch.save` alone, are held to the CRC-32s of
their zip archives, which `torch.load` does not check.
"""

from __future__ import annotations

import hashlib
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from autoremat.distributed.checkpoints.errors import RECOVERY, CheckpointError, quoted, unreadable

BLOCK_BYTES = 16 << 20


@dataclass(frozen=True)
class Digests:
    """Of one file."""

    block_bytes: int
    sha256: tuple[str, ...]

    @classmethod
    def of(cls, path: Path) -> Digests:
        with path.open("rb") as file:
            blocks = iter(lambda: file.read(BLOCK_BYTES), b"")
            return cls(BLOCK_BYTES, tuple(hashlib.sha256(block).hexdigest() for block in blocks))


class Checker:
    """Making one checks the files' sizes. After that, each block is hashed at most once."""

    def __init__(self, folder: Path, sizes: dict[str, int], digests: dict[str, Digests]) -> None:
        self._folder, self._sizes, self._digests = folder, sizes, digests
        self._sound: set[tuple[str, int]] = set()
        for name, size in sizes.items():
            path = folder / name
            if not path.is_file():
                raise CheckpointError(f"{quoted(path)} is missing. {RECOVERY}")
            found = path.stat().st_size
            if found != size:
                raise CheckpointError(
                    f"{quoted(path)} is {'truncated' if found < size else 'changed'}: it has "
                    f"{found:,} bytes, and was written with {size:,}. {RECOVERY}"
                )

    def check_file(self, name: str) -> None:
        if name in self._digests:
            self.check_span(name, 0, self._sizes[name])
        elif name.endswith(".pt"):
            check_archive(self._folder / name)

    def check_span(self, name: str, start: int, length: int) -> None:
        path, digests = self._folder / name, self._digests[name]
        size = digests.block_bytes
        for block in range(start // size, -(-(start + length) // size)):
            if (name, block) in self._sound:
                continue
            try:
                with path.open("rb") as file:
                    file.seek(block * size)
                    data = file.read(size)
            except OSError as error:
                raise unreadable(path, error) from None
            if hashlib.sha256(data).hexdigest() != digests.sha256[block]:
                raise CheckpointError(
                    f"{quoted(path)} is damaged: the {len(data):,} bytes from byte "
                    f"{block * size:,} do not match their checksum. {RECOVERY}"
                )
            self._sound.add((name, block))


def check_archive(path: Path, part: IO[bytes] | None = None) -> None:
    """Check what `torch.save` wrote: the file at `path`, or this `part` of it."""
    try:
        with zipfile.ZipFile(part or path) as archive:
            # torch writes zeros for the CRCs under `set_crc32_options(False)`.
            for entry in (entry for entry in archive.infolist() if entry.CRC):
                # torch would take the entry for a folder, and leave its tensor unfilled.
                if entry.external_attr & 0x10:
                    raise zipfile.BadZipFile(f"Bad attributes for file {entry.filename!r}")
                with archive.open(entry) as member:
                    while member.read(BLOCK_BYTES):
                        pass
    except Exception as error:
        raise unreadable(path, error) from None
