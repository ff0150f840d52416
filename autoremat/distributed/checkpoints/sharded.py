"""The `distributed` format: tensors in `torch.distributed.checkpoint`, the rest in `state.pt`."""

from __future__ import annotations

import dataclasses
import functools
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.utils import find_tensor_shard

from autoremat.compat import checkpoints
from autoremat.devices import HOST
from autoremat.distributed.checkpoints import manifest, staging
from autoremat.distributed.checkpoints.contents import Contents, Group, Key, Stored, fetch, size_of
from autoremat.distributed.checkpoints.errors import CheckpointError, cause, quoted, reading
from autoremat.distributed.checkpoints.processes import Processes

_STATE, _METADATA = "state.pt", ".metadata"
_FILE_BYTES = 64 << 20
"""torch's writer holds a whole file in memory, so a conversion starts a new one at this size."""


class ShardReader:
    """Reads a folder in this format. It checks each file, or each part of one, before using it."""

    def __init__(self, folder: Path, described: manifest.Manifest) -> None:
        self._folder, self._has_checksums = folder, bool(described.checksums)
        self._checker = manifest.Checker(folder, described)
        for name in (_STATE, _METADATA):
            self._checker.check_file(name)
        state = staging.read_file(folder / _STATE)
        self._unchecked: dict[MetadataIndex, torch.Size] = {}
        with reading(folder / _METADATA):
            self._metadata = dcp.FileSystemReader(folder).read_metadata()
            tensors = {Key(*key): self._stored(Key(*key)) for key in state["tensors"]}
            self._spans = {s: checkpoints.span_of(self._metadata, s) for s in self._unchecked}
        self.contents = Contents(
            described.layout(),
            described.structure,
            tensors | {Key(*key): value for key, value in state["values"]},
            [Group(*group) for group in state["groups"]],
            state["group_of"],
            state["step"],
            state["generators"],
        )

    def check_all(self) -> None:
        for shard in self._spans:
            self._check(shard)

    def check(self, key: Key, like: torch.Tensor) -> list[dcp.ReadItem]:
        """Check the shards that overlap this rank's part of `like`, and return the overlaps."""
        with reading(self._folder / _METADATA):
            reads = create_default_local_load_plan({str(key): like}, self._metadata).items
            for read in reads:
                self._check(read.storage_index)
        return reads

    def read_into(self, key: Key, tensor: torch.Tensor) -> torch.Tensor:
        for read in self.check(key, tensor):
            source = _box(self._load(read.storage_index), read.storage_offsets, read.lengths)
            target = find_tensor_shard(tensor, read.dest_index)
            _box(target, read.dest_offsets, read.lengths).copy_(source)
        return tensor

    def _stored(self, key: Key) -> Stored:
        entry = self._metadata.state_dict_metadata[str(key)]
        assert isinstance(entry, dcp.TensorStorageMetadata)
        shards = {MetadataIndex(str(key), chunk.offsets): chunk.sizes for chunk in entry.chunks}
        self._unchecked |= shards
        read = functools.partial(self._read_whole, key, [*shards])
        return Stored(tuple(entry.size), entry.properties.dtype, read)

    def _read_whole(self, key: Key, shards: Sequence[MetadataIndex]) -> torch.Tensor:
        if len(shards) == 1:  # Without a second copy.
            self._check(shards[0])
            return self._load(shards[0])
        stored = self.contents.items[key]
        return self.read_into(key, torch.empty(stored.shape, dtype=stored.dtype))

    def _check(self, shard: MetadataIndex) -> None:
        name, start, length = self._spans[shard]
        if self._has_checksums:
            self._checker.check_span(name, start, length)
        elif shard in self._unchecked:
            path = self._folder / name
            with reading(path), checkpoints.opened(path, start, length) as part:
                # The view cannot seek back from its end, where a zip archive has its index.
                manifest.check_archive(path, io.BytesIO(part.read(length)))
            with reading(self._folder / _METADATA):
                if (shape := self._load(shard).shape) != self._unchecked[shard]:
                    raise ValueError(f"{shard.fqn} has a part of {shape}")
            del self._unchecked[shard]

    def _load(self, shard: MetadataIndex) -> torch.Tensor:
        name, start, length = self._spans[shard]
        path = self._folder / name
        with reading(path), checkpoints.opened(path, start, length) as part:
            return torch.load(part, map_location=HOST, weights_only=True)


def _box(tensor: torch.Tensor, starts: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(at, at + n) for at, n in zip(starts, lengths, strict=True))]


def write_shards(
    folder: Path, tensors: dict[str, torch.Tensor], processes: Processes
) -> dict[str, manifest.Digests]:
    """Write every process's live tensors. Returns the checksums of this one's files."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.save(
                tensors,
                storage_writer=dcp.FileSystemWriter(folder),
                planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True),
                process_group=processes.group,
                no_dist=processes.size == 1,
            )
    except dcp.CheckpointException as error:  # It is no `Exception`, and hides the ranks' errors.
        first, _ = error.failures[min(error.failures)]
        raise OSError(None, cause(first)) from error
    own = checkpoints.files_written_by(processes.rank, folder)
    return {path.name: manifest.Digests.of(path) for path in own}


def write(folder: Path, contents: Contents) -> None:
    """Write from one process, holding one file's tensors at a time."""
    tensors = {str(k): value for k, value in contents.items.items() if isinstance(value, Stored)}
    planner = _LazyPlanner(tensors)
    whole = planner.create_local_plan()
    files: list[list[dcp.WriteItem]] = [[]]
    held = 0
    for item in whole.items:
        size = size_of(tensors[item.index.fqn])
        if files[-1] and held + size > _FILE_BYTES:
            files, held = [*files, []], 0
        files[-1].append(item)
        held += size
    plans = [dataclasses.replace(whole, items=items) for items in files]
    plans, metadata = planner.create_global_plan(plans)
    # Copying ahead would start CUDA, which a conversion has no use for.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(True)
    results = [writer.write_data(p, planner).wait() for p in writer.prepare_global_plan(plans)]
    writer.finish(metadata, results)
    finish(folder, contents, {})


class _LazyPlanner(dcp.DefaultSavePlanner):
    """Reads each tensor only when the writer asks for it."""

    def __init__(self, tensors: dict[str, Stored]) -> None:
        super().__init__()
        self._tensors = tensors
        empty = {k: torch.empty(t.shape, dtype=t.dtype, device="meta") for k, t in tensors.items()}
        self.set_up_planner(empty, is_coordinator=True)

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return fetch(self._tensors[write_item.index.fqn])


def finish(folder: Path, contents: Contents, written: Mapping[str, manifest.Digests]) -> None:
    """Add all that is not a tensor. `written` has the files that the ranks have hashed."""
    if unseen := [folder / name for name in sorted(written) if not (folder / name).is_file()]:
        raise CheckpointError(
            f"Rank 0 cannot see {quoted(unseen[0])}. Save to a file system that all ranks share."
        )
    items = [(tuple(key), value) for key, value in sorted(contents.items.items())]
    state = {
        "tensors": [key for key, value in items if isinstance(value, Stored)],
        "values": [(key, value) for key, value in items if not isinstance(value, Stored)],
        "groups": [(group.options, group.scheduler) for group in contents.groups],
        "group_of": contents.group_of,
        "step": contents.step,
        "generators": contents.generators,
    }
    staging.write_file(folder / _STATE, state)
    manifest.write(folder, "distributed", contents, written)
