"""`autoremat.json`: the versioned description that marks a folder as a finished checkpoint."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autoremat.distributed.checkpoints.contents import Contents, Structure
from autoremat.distributed.checkpoints.errors import CheckpointError, quoted
from autoremat.planner import files
from autoremat.values.layout import PipelineLayout

NAME = "autoremat.json"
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

    def __post_init__(self) -> None:
        self.layout()

    def layout(self) -> PipelineLayout:
        blocks = None if self.blocks is None else range(*self.blocks)
        return PipelineLayout(
            layers=self.layers, pp=self.pp, vpp=self.vpp, method=self.method, blocks=blocks
        )


def write(folder: Path, storage: Storage, contents: Contents) -> None:
    """Call it last, when every other file is complete."""
    layout = contents.layout
    manifest = Manifest(
        storage,
        layout.layers,
        layout.pp,
        layout.vpp,
        layout.method if isinstance(layout.method, str) else layout.boundaries,
        None if layout.blocks is None else (layout.blocks.start, layout.blocks.stop),
        contents.structure,
        {path.name: path.stat().st_size for path in sorted(folder.iterdir())},
    )
    files.write_document(folder / NAME, "checkpoint", files.encode(manifest))


def read(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        raise CheckpointError(
            f"{quoted(folder)} is not a finished autoremat checkpoint: it has no {NAME}. "
            "If it was written by torch.save, run `autoremat checkpoint convert` on it first."
        )
    try:
        return files.decode(Manifest, files.read_document(path, "checkpoint"), path)
    except files.FileError as error:
        raise CheckpointError(str(error)) from None


def check_files(folder: Path, manifest: Manifest) -> None:
    fix = "Copy it again, or use an earlier checkpoint."
    for name, size in manifest.sizes.items():
        path = folder / name
        if not path.is_file():
            raise CheckpointError(f"{quoted(path)} is missing. {fix}")
        found = path.stat().st_size
        if found != size:
            raise CheckpointError(
                f"{quoted(path)} is {'truncated' if found < size else 'changed'}: it has "
                f"{found:,} bytes, and was written with {size:,}. {fix}"
            )
