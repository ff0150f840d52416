"""`save_checkpoint`."""

from __future__ import annotations

import io
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor

from autoremat.compat import checkpoints
from autoremat.distributed.checkpoints import groups, naming, sharded, staging
from autoremat.distributed.checkpoints.checksums import Digests
from autoremat.distributed.checkpoints.contents import MASTER, MODEL, OPTIMIZER, Contents, Key, Part
from autoremat.distributed.checkpoints.errors import CheckpointError
from autoremat.distributed.checkpoints.merge import Copy, copies_differ, merge
from autoremat.distributed.checkpoints.stage import (
    MasterWeights,
    Models,
    Optimizers,
    Schedulers,
    Stage,
    chunks_of,
)
from autoremat.distributed.checkpoints.team import Team
from autoremat.distributed.checkpoints.values import Stored, fingerprint, outline, portable
from autoremat.values.layout import PipelineLayout

Items = list[tuple[Key, Any]]


def save_checkpoint(
    path: str | os.PathLike[str],
    model: Models,
    layout: PipelineLayout,
    *,
    optimizer: Optimizers = None,
    scheduler: Schedulers = None,
    master_weights: MasterWeights = None,
    generators: Mapping[str, torch.Generator] | None = None,
    step: int = 0,
    tied: Sequence[Sequence[str]] = (),
    layer_prefix: str | None = None,
    rank: int | None = None,
    group: dist.ProcessGroup | None = None,
    overwrite: bool = False,
) -> None:
    """Save this rank's training state to the folder `path`. Every rank of `group` must call it.

    Args:
        model: This rank's module, or one for each range of `layout.chunks(rank)`.
        optimizer: One optimizer or several.
        scheduler: One for each optimizer.
        master_weights: The full-precision copy of each parameter that has one.
        generators: Generators to save by name, besides torch's default ones.
        tied: Groups of global names that are one weight, kept as copies on different stages.
        layer_prefix: The container of the numbered layers, if several could be.
        rank: The pipeline rank. Needed when a stage spans several processes.
        overwrite: Replace the checkpoint at `path`, once the new one is complete.

    Raises:
        CheckpointError: On every rank. What was at `path` is then unchanged.
    """
    team = Team(group)
    place = team.each(lambda: team.pipeline_rank(layout, rank))
    chunks = team.each(lambda: chunks_of(model, layout, place))
    candidates = team.each(lambda: [chunk.prefixes(layer_prefix) for chunk in chunks])
    everyone = team.share((layout, place, candidates))
    _check_places([(theirs, place) for theirs, place, _ in everyone])
    prefix = naming.choose_prefix([c for *_, found in everyone for c in found], "layer_prefix=")
    stage = team.each(
        lambda: Stage(chunks, prefix, optimizer, scheduler, master_weights, generators)
    )
    items = team.each(lambda: _items(stage))
    part = team.each(lambda: _part(stage, items, f"rank {team.rank}", place, step, tied))
    parts = team.collect(part)
    merged = team.each(lambda: merge(parts, layout, prefix) if parts else None)
    contents, copies = merged or (None, {})
    sharing = team.first(lambda: _sharing(contents, copies))
    prints = team.collect(team.each(lambda: _fingerprints(items, part, sharing)))
    team.each(lambda: _compare(copies, dict(zip(map(id, parts), prints, strict=True))))
    tensors = {
        str(sharing.stored(key)): value.detach()
        for key, value in reversed(items)
        if isinstance(value, torch.Tensor)
        and sharing.writers.get(sharing.stored(key), place) == place
    }
    _write(team, Path(path), overwrite, tensors, contents)


@dataclass(frozen=True)
class _Sharing:
    ties: dict[str, str]
    writers: dict[Key, int]
    """For each value that several chunks hold, the pipeline rank that writes it."""
    replicated: set[Key]
    """Weights that several processes hold."""

    def stored(self, key: Key) -> Key:
        return key._replace(name=self.ties.get(key.name, key.name))


def _check_places(places: Sequence[tuple[PipelineLayout, int]]) -> None:
    layout = places[0][0]
    for rank, (theirs, _) in enumerate(places):
        if theirs != layout:
            raise CheckpointError(
                f"Rank 0 has {layout}, but rank {rank} has {theirs}. Give all the same layout."
            )
    if absent := sorted(set(range(layout.pp)) - {place for _, place in places}):
        raise CheckpointError(
            f"No process is saving pipeline rank {absent[0]} of {layout.pp}. "
            "All ranks must call save_checkpoint together, each with its own rank."
        )


def _items(stage: Stage) -> Items:
    items: Items = [
        (Key(MODEL, name), value)
        for name, value in stage.weights
        if not isinstance(value, torch.Tensor) or stage.name_of(value) == name
    ]
    items += [(Key(MASTER, name), master) for name, master in stage.masters]
    for optimizer, _ in stage.optimizers:
        saved = optimizer.state_dict()
        for live, packed in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for parameter, number in zip(live["params"], packed["params"], strict=True):
                name, state = stage.name_of(parameter), saved["state"].get(number, {})
                items += [(Key(OPTIMIZER, name, field), value) for field, value in state.items()]
    return items


def _part(
    stage: Stage, items: Items, origin: str, rank: int, step: int, tied: Sequence[Sequence[str]]
) -> Part:
    if any(isinstance(names, str) for names in tied):
        raise TypeError('tied takes groups of names: [("embed.weight", "head.weight")].')
    optimizers = []
    for optimizer, scheduler in stage.optimizers:
        state = None if scheduler is None else scheduler.state_dict()
        found = groups.split(optimizer.param_groups, state)
        _check_plain("The optimizer's settings", [group.options for group in found])
        _check_plain("The scheduler's state", [group.scheduler for group in found])
        names = [[stage.name_of(p) for p in group["params"]] for group in optimizer.param_groups]
        optimizers.append(list(zip(found, names, strict=True)))
    outlines = [(key, outline(value)) for key, value in items]
    for key, value in outlines:
        if not isinstance(value, Stored):
            _check_plain(repr(str(key)), value)
    return Part(
        origin,
        rank,
        stage.names,
        {name for name, value in stage.weights if not isinstance(value, nn.Parameter)},
        [*stage.ties, *map(list, tied)],
        outlines,
        optimizers,
        operator.index(step),
        {name: generator.get_state() for name, generator in stage.generators.items()},
    )


def _check_plain(what: str, value: Any) -> None:
    """Find out now, and not on the day of resuming, that a value will not load."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, weights_only=True)
    except Exception as error:
        raise CheckpointError(
            f"{what} would not load with weights_only=True. "
            "Keep only tensors and plain Python values in it."
        ) from error


def _sharing(contents: Contents | None, copies: Mapping[Key, Sequence[Copy]]) -> _Sharing:
    assert contents is not None
    writers = {
        key: held[0].part.rank
        for key, held in copies.items()
        if len({c.part.rank for c in held}) > 1 or len({id(c.part) for c in held}) < len(held)
    }
    return _Sharing(contents.structure.ties, writers, {k for k in copies if k.section == MODEL})


def _fingerprints(items: Items, part: Part, sharing: _Sharing) -> dict[int, str]:
    prints = {}
    for position, (key, value) in enumerate(items):
        stored = sharing.stored(key)
        if isinstance(value, DTensor):
            if stored in sharing.writers:
                with torch.no_grad():
                    prints[position] = fingerprint(value.full_tensor())
        elif stored in sharing.writers or (
            stored in sharing.replicated and key.name not in part.buffers
        ):
            prints[position] = fingerprint(portable(value))
    return prints


def _compare(copies: Mapping[Key, Sequence[Copy]], prints: Mapping[int, dict[int, str]]) -> None:
    for held in copies.values():
        leaders = {copy.part.rank: copy.part for copy in reversed(held)}
        # Replicas' buffers drift apart in ordinary training. The first replica's are saved.
        checked = [
            (copy, prints[id(copy.part)][copy.position])
            for copy in held
            if copy.position in prints[id(copy.part)]
            and (copy.key.name not in copy.part.buffers or copy.part is leaders[copy.part.rank])
        ]
        for copy, found in checked[1:]:
            if found != checked[0][1]:
                raise copies_differ(checked[0][0], copy)


def _write(
    team: Team,
    path: Path,
    overwrite: bool,
    tensors: dict[str, torch.Tensor],
    contents: Contents | None,
) -> None:
    def begin() -> staging.Draft:
        with staging.writing_to(path):
            return staging.begin(path, overwrite)

    def hash_own_files() -> dict[str, Digests]:
        with staging.writing_to(path):
            own = checkpoints.files_written_by(team.rank, draft.path)
            return {file.name: Digests.of(file) for file in own}

    def publish() -> None:
        assert contents is not None
        with staging.writing_to(path):
            sharded.check_shards(draft.path)
            sharded.finish(draft.path, contents, {n: d for own in hashed for n, d in own.items()})
            draft.publish()

    draft = team.first(begin)
    try:
        with checkpoints.alone_on_purpose():
            dcp.save(
                tensors,
                storage_writer=dcp.FileSystemWriter(draft.path),
                planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True),
                process_group=team.group,
                no_dist=team.size == 1,
            )
        hashed = team.collect(team.each(hash_own_files))
        team.first(publish)
    except dcp.CheckpointException as error:
        raise staging.write_failed(path, sharded.first_failure(error)) from error
    finally:
        if team.rank == 0:
            draft.discard()
