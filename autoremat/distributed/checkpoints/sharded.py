"""The `distributed` format: tensors in `torch.distributed.checkpoint`, the rest in `state.pt`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

from autoremat.compat import checkpoints
from autoremat.distributed.checkpoints import manifest
from autoremat.distributed.checkpoints.contents import Contents, Key
from autoremat.distributed.checkpoints.errors import CheckpointError, cause, quoted
from autoremat.distributed.checkpoints.groups import Group
from autoremat.distributed.checkpoints.values import (
    Stored,
    fetch,
    read_file,
    unreadable,
    write_file,
)

_STATE = "state.pt"
_FILE_BYTES = 64 << 20
"""torch's writer holds a whole file in memory, so a conversion starts a new one at this size."""


def read(folder: Path, described: manifest.Manifest) -> Contents:
    manifest.check_files(folder, described)
    state = read_file(folder / _STATE)
    try:
        metadata = dcp.FileSystemReader(folder).read_metadata()
        tensors = {Key(*key): _stored(folder, metadata, str(Key(*key))) for key in state["tensors"]}
    except Exception as error:
        raise unreadable(folder / ".metadata", error) from None
    return Contents(
        described.layout(),
        described.structure,
        tensors | {Key(*key): value for key, value in state["values"]},
        [Group(*group) for group in state["groups"]],
        state["group_of"],
        state["step"],
        state["generators"],
    )


def read_into(folder: Path, targets: Sequence[tuple[Key, torch.Tensor]]) -> None:
    """Fill each tensor in place. A DTensor reads only what overlaps its own shard."""
    while targets:
        now: dict[str, torch.Tensor] = {}
        # Tied copies share a key, so they take turns.
        targets = [(key, t) for key, t in targets if now.setdefault(str(key), t) is not t]
        try:
            with checkpoints.alone_on_purpose():
                dcp.load(now, storage_reader=dcp.FileSystemReader(folder), no_dist=True)
        except dcp.CheckpointException as error:
            for key, value in read(folder, manifest.read(folder)).items.items():
                if str(key) in now:
                    fetch(value)  # Unlike torch's reader, this names the file that is damaged.
            reason = cause(first_failure(error))
            raise CheckpointError(f"{quoted(folder)} could not be read: {reason}.") from error


def write(folder: Path, contents: Contents, advance: Callable[[int], object]) -> None:
    """Write from one process, holding one file's tensors at a time."""
    tensors = {str(k): value for k, value in contents.items.items() if isinstance(value, Stored)}
    planner = _LazyPlanner(tensors, advance)
    whole = planner.create_local_plan()
    plans, metadata = planner.create_global_plan(
        [dataclasses.replace(whole, items=items) for items in _files(whole.items, tensors)]
    )
    # Copying ahead would start CUDA, which a conversion has no use for.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(True)
    results = [writer.write_data(p, planner).wait() for p in writer.prepare_global_plan(plans)]
    writer.finish(metadata, results)
    finish(folder, contents)


def finish(folder: Path, contents: Contents) -> None:
    """Add all that is not a tensor to a folder that has the tensors."""
    items = [(tuple(key), value) for key, value in sorted(contents.items.items())]
    state = {
        "tensors": [key for key, value in items if isinstance(value, Stored)],
        "values": [(key, value) for key, value in items if not isinstance(value, Stored)],
        "groups": [(group.options, group.scheduler) for group in contents.groups],
        "group_of": contents.group_of,
        "step": contents.step,
        "generators": contents.generators,
    }
    write_file(folder / _STATE, state)
    manifest.write(folder, "distributed", contents)


def check_shards(folder: Path) -> None:
    """Ranks that do not share a file system each write their shards where only they see them."""
    metadata = dcp.FileSystemReader(folder).read_metadata()
    paths = {
        checkpoints.shard_file(folder, metadata, key, chunk.offsets)
        for key, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
        for chunk in entry.chunks
    }
    for path in sorted(paths):
        if not path.is_file():
            raise CheckpointError(
                f"Rank 0 cannot see {quoted(path)}. Save to a file system that all ranks share."
            )


def first_failure(error: dcp.CheckpointException) -> BaseException:
    return error.failures[min(error.failures)][0]


class _LazyPlanner(dcp.DefaultSavePlanner):
    def __init__(self, tensors: dict[str, Stored], advance: Callable[[int], object]) -> None:
        super().__init__()
        self._tensors, self._advance = tensors, advance
        empty = {k: torch.empty(t.shape, dtype=t.dtype, device="meta") for k, t in tensors.items()}
        self.set_up_planner(empty, is_coordinator=True)

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        stored = self._tensors[write_item.index.fqn]
        self._advance(stored.nbytes)
        return fetch(stored)


def _files(
    items: Sequence[dcp.WriteItem], tensors: dict[str, Stored]
) -> Iterator[list[dcp.WriteItem]]:
    batch: list[dcp.WriteItem] = []
    held = 0
    for item in items:
        size = tensors[item.index.fqn].nbytes
        if batch and held + size > _FILE_BYTES:
            yield batch
            batch, held = [], 0
        batch.append(item)
        held += size
    yield batch


def _stored(folder: Path, metadata: dcp.Metadata, key: str) -> Stored:
    entry = metadata.state_dict_metadata[key]
    assert isinstance(entry, dcp.TensorStorageMetadata)

    def shard(chunk: ChunkStorageMetadata) -> torch.Tensor:
        try:
            return checkpoints.read_shard(folder, metadata, key, chunk.offsets)
        except Exception as error:
            path = checkpoints.shard_file(folder, metadata, key, chunk.offsets)
            raise unreadable(path, error) from None

    reader = functools.partial(_assemble, entry, shard)
    return Stored(tuple(entry.size), entry.properties.dtype, reader)


def _assemble(
    entry: dcp.TensorStorageMetadata, shard: Callable[[ChunkStorageMetadata], torch.Tensor]
) -> torch.Tensor:
    if len(entry.chunks) == 1:
        return shard(entry.chunks[0])
    whole = torch.empty(entry.size, dtype=entry.properties.dtype)
    for chunk in entry.chunks:
        if chunk.sizes.numel():
            box = zip(chunk.offsets, chunk.sizes, strict=True)
            whole[tuple(slice(start, start + size) for start, size in box)] = shard(chunk)
    return whole
