"""The `distributed` format: tensors in `torch.distributed.checkpoint`, the rest in `state.pt`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import MetadataIndex

from autoremat.compat import checkpoints
from autoremat.devices import HOST
from autoremat.distributed.checkpoints import manifest
from autoremat.distributed.checkpoints.checksums import Digests, check_archive
from autoremat.distributed.checkpoints.contents import Contents, Key
from autoremat.distributed.checkpoints.errors import CheckpointError, cause, quoted, unreadable
from autoremat.distributed.checkpoints.groups import Group
from autoremat.distributed.checkpoints.values import Stored, fetch, read_file, write_file

_STATE, _METADATA = "state.pt", ".metadata"
_FILE_BYTES = 64 << 20
"""torch's writer holds a whole file in memory, so a conversion starts a new one at this size."""


class Reader:
    """Checks each file, or each part of one, before it makes use of it."""

    def __init__(self, folder: Path, described: manifest.Manifest) -> None:
        self._folder, self._described = folder, described
        self._checker = described.checker(folder)
        for name in (_STATE, _METADATA):
            self._checker.check_file(name)
        state = read_file(folder / _STATE)
        self._shapes: dict[MetadataIndex, torch.Size] = {}
        with self._blaming(_METADATA):
            self._metadata = dcp.FileSystemReader(folder).read_metadata()
            tensors = {Key(*key): self._stored(str(Key(*key))) for key in state["tensors"]}
            self._unchecked = {i: checkpoints.span_of(self._metadata, i) for i in self._shapes}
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
        for shard in self._shapes:
            self._check(shard)

    def check(self, targets: Sequence[tuple[Key, torch.Tensor]]) -> None:
        """Check all that `read_into` would read for tensors shaped and sharded like these."""
        with self._blaming(_METADATA):
            plans = [
                create_default_local_load_plan({str(k): t}, self._metadata) for k, t in targets
            ]
            for item in (item for plan in plans for item in plan.items):
                self._check(item.storage_index)

    def read_into(self, targets: Sequence[tuple[Key, torch.Tensor]]) -> None:
        """Fill each tensor in place. A DTensor reads only what overlaps its own shard."""
        while targets:
            now: dict[str, torch.Tensor] = {}
            # Tied copies share a key, so they take turns.
            targets = [(key, t) for key, t in targets if now.setdefault(str(key), t) is not t]
            try:
                with checkpoints.alone_on_purpose():
                    dcp.load(now, storage_reader=dcp.FileSystemReader(self._folder), no_dist=True)
            except dcp.CheckpointException as error:
                raise CheckpointError(
                    f"{quoted(self._folder)} passed its checks, but then could not be read: "
                    f"{cause(first_failure(error))}. The model and the optimizer are partly "
                    "loaded. Load again before using them."
                ) from error

    def _check(self, shard: MetadataIndex) -> None:
        span = self._unchecked.get(shard)
        if span is None:
            return
        if self._described.checksums:
            self._checker.check_span(*span)
        else:
            with self._blaming(span.file), checkpoints.opened(self._folder, span) as part:
                # The view cannot seek back from its end, where a zip archive has its index.
                check_archive(self._folder / span.file, io.BytesIO(part.read(span.length)))
            if (shape := self._load(shard).shape) != self._shapes[shard]:
                raise unreadable(
                    self._folder / _METADATA, ValueError(f"{shard.fqn} has a part of {shape}")
                )
        del self._unchecked[shard]

    def _load(self, shard: MetadataIndex) -> torch.Tensor:
        span = checkpoints.span_of(self._metadata, shard)
        with self._blaming(span.file), checkpoints.opened(self._folder, span) as part:
            return torch.load(part, map_location=HOST, weights_only=True)

    def _stored(self, key: str) -> Stored:
        entry = self._metadata.state_dict_metadata[key]
        assert isinstance(entry, dcp.TensorStorageMetadata)
        shards = {MetadataIndex(key, chunk.offsets): chunk.sizes for chunk in entry.chunks}
        self._shapes |= shards
        stored = Stored(tuple(entry.size), entry.properties.dtype)
        return dataclasses.replace(
            stored, reader=functools.partial(self._joined, stored, [*shards])
        )

    def _joined(self, stored: Stored, shards: Sequence[MetadataIndex]) -> torch.Tensor:
        for shard in shards:
            self._check(shard)
        if len(shards) == 1:
            return self._load(shards[0])
        whole = torch.empty(stored.shape, dtype=stored.dtype)
        for shard in (shard for shard in shards if self._shapes[shard].numel()):
            box = zip(shard.offset or (), self._shapes[shard], strict=True)
            whole[tuple(slice(start, start + size) for start, size in box)] = self._load(shard)
        return whole

    @contextlib.contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise unreadable(self._folder / name, error) from None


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
    finish(folder, contents, {})


def finish(folder: Path, contents: Contents, known: Mapping[str, Digests]) -> None:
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
    manifest.write(folder, "distributed", contents, known)


def check_shards(folder: Path) -> None:
    """Ranks that do not share a file system each write their shards where only they see them."""
    metadata = dcp.FileSystemReader(folder).read_metadata()
    paths = {
        folder / checkpoints.span_of(metadata, MetadataIndex(key, chunk.offsets)).file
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
