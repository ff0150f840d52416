"""Every private detail of torch that checkpoints rely on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.utils import _create_file_view

# Retired when schedulers say which parts of their state follow the parameter groups.
PER_GROUP_SCHEDULER_KEYS = frozenset(
    ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
)
INNER_SCHEDULERS_KEY = "_schedulers"

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped_name(name: str) -> str:
    """Without what `torch.compile` and `checkpoint_wrapper` add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def span_of(metadata: Metadata, shard: MetadataIndex) -> tuple[str, int, int]:
    """The file that a shard is in, its first byte there, and its length."""
    place = metadata.storage_data[shard]
    return place.relative_path, place.offset, place.length


def files_written_by(rank: int, folder: Path) -> list[Path]:
    """Retired when `dcp.save` tells each rank which files it wrote."""
    return sorted(folder.glob(f"__{rank}_*.distcp"))


@contextlib.contextmanager
def opened(path: Path, start: int, length: int) -> Iterator[IO[bytes]]:
    """Retired when `FileSystemReader` can hand over a shard without making a second copy."""
    with path.open("rb") as file:
        yield cast(IO[bytes], _create_file_view(file, start, length))
