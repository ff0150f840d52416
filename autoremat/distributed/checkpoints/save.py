"""`save_checkpoint`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from autoremat.compat import dtensors
from autoremat.distributed.checkpoints import contents, merge, sharded, staging, training_state
from autoremat.distributed.checkpoints.contents import MODEL, Contents, Key
from autoremat.distributed.checkpoints.errors import CheckpointError
from autoremat.distributed.checkpoints.processes import Processes
from autoremat.values.layout import PipelineLayout


def save_checkpoint(
    path: str | os.PathLike[str],
    model: training_state.Models,
    layout: PipelineLayout,
    *,
    optimizer: training_state.Optimizers = None,
    scheduler: training_state.Schedulers = None,
    master_weights: training_state.MasterWeights = None,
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
    processes = Processes(group)
    with processes.failing_together():
        place = processes.pipeline_rank(layout, rank)
        chunks = training_state.chunks_of(model, layout, place)
        prefixes = [chunk.offsets(layer_prefix) for chunk in chunks]
    layouts, places, found = zip(*processes.all_gather((layout, place, prefixes)), strict=True)
    _check_places(layouts, places)
    prefix = contents.choose_prefix([each for some in found for each in some], "layer_prefix=")
    with processes.failing_together():
        live = training_state.TrainingState(
            chunks, prefix, optimizer, scheduler, master_weights, generators
        )
        own = _rank_contents(live, f"rank {processes.rank}", place, step, tied)
        outline = _outline(own)
    parts = processes.gather(outline)
    with processes.failing_together():
        merged, copies = merge.merge(parts, layout, prefix) if parts else (None, {})
    ties, writers = processes.broadcast(merged and (merged.structure.ties, _writers(copies)))
    stored = [key._replace(name=ties.get(key.name, key.name)) for key, _ in own.items]
    with processes.failing_together():
        replicas = [number for number, other in enumerate(places) if other == place]
        is_shared = [key in writers for key in stored]
        prints = _fingerprints(own, is_shared, len(replicas) > 1, replicas[0] == processes.rank)
    everyone = dict(processes.gather((own.origin, prints)))
    with processes.failing_together():
        merge.check_copies(copies, lambda copy: everyone[copy.origin].get(copy.position))
    tensors = {  # Of two copies on this rank, the first is written.
        str(key): value.detach()
        for key, (_, value) in reversed(list(zip(stored, own.items, strict=True)))
        if isinstance(value, torch.Tensor) and writers.get(key, place) == place
    }
    _write(processes, Path(path), overwrite, tensors, merged)


def _check_places(layouts: Sequence[PipelineLayout], places: Sequence[int]) -> None:
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise CheckpointError(
                f"Rank 0 has {layouts[0]}, but rank {rank} has {layout}. Give all the same layout."
            )
    if absent := sorted(set(range(layouts[0].pp)) - set(places)):
        raise CheckpointError(
            f"No process is saving pipeline rank {absent[0]} of {layouts[0].pp}. "
            "All ranks must call save_checkpoint together, each with its own rank."
        )


def _rank_contents(
    live: training_state.TrainingState, origin: str, rank: int, step: int, tied: Sequence[Any]
) -> merge.RankContents:
    if any(isinstance(names, str) for names in tied):
        raise TypeError('tied takes groups of names: [("embed.weight", "head.weight")].')
    states = {name: generator.get_state() for name, generator in live.generators.items()}
    own = merge.RankContents(origin, rank, operator.index(step), states, [*map(list, tied)])
    own.add_weights(live.weights, live.masters)
    own.buffers = {n for c in live.weights for n, v in c.items() if not isinstance(v, nn.Parameter)}
    for optimizer, scheduler in live.optimizers:
        state = None if scheduler is None else scheduler.state_dict()
        own.add_optimizer(optimizer.state_dict(), live.names_in(optimizer), state)
    return own


def _outline(own: merge.RankContents) -> merge.RankContents:
    """What rank 0 is sent: all but the tensors' data."""
    for groups in own.optimizers:
        _check_loadable("The optimizer's settings", [group.options for group, _ in groups])
        _check_loadable("The scheduler's state", [group.scheduler for group, _ in groups])
    items = [(key, contents.outline(value)) for key, value in own.items]
    for key, value in items:
        if not isinstance(value, contents.Stored):
            _check_loadable(repr(str(key)), value)
    return dataclasses.replace(own, items=items)


def _check_loadable(what: str, value: Any) -> None:
    """Find out now, and not on the day of resuming, that a value will not load."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception as error:
        raise CheckpointError(
            f"{what} would not load with weights_only=True. "
            "Keep only tensors and plain Python values in it."
        ) from error


def _writers(copies: merge.Copies) -> dict[Key, int]:
    """For each value that several chunks hold, the pipeline rank that writes it."""
    return {
        key: held[0].rank
        for key, held in copies.items()
        if len({copy.rank for copy in held}) > 1 or len({copy.origin for copy in held}) < len(held)
    }


@torch.no_grad()
def _fingerprints(
    own: merge.RankContents, is_shared: Sequence[bool], has_replicas: bool, is_first_replica: bool
) -> dict[int, str]:
    """By position, of what other chunks hold too, and of the weights that replicas do."""
    prints = {}
    for position, (key, value) in enumerate(own.items):
        is_sharded, is_buffer = dtensors.is_distributed(value), key.name in own.buffers
        if is_shared[position]:
            value = value.full_tensor() if is_sharded else value
            # Replicas' buffers drift apart in ordinary training. The first replica's are saved.
            is_compared = is_first_replica or not is_buffer
        else:
            is_compared = has_replicas and key.section == MODEL and not (is_sharded or is_buffer)
        if is_compared:
            prints[position] = contents.fingerprint(contents.portable(value))
    return prints


def _write(
    processes: Processes,
    path: Path,
    overwrite: bool,
    tensors: dict[str, torch.Tensor],
    merged: Contents | None,
) -> None:
    """Every rank writes its tensors. Rank 0, which alone has `merged`, does the rest."""
    with processes.failing_together(), staging.writing_to(path), contextlib.ExitStack() as stack:
        with processes.failing_together(), staging.writing_to(path):
            draft = merged and stack.enter_context(staging.draft_of(path, overwrite))
        folder = processes.broadcast(draft)
        with processes.failing_together(), staging.writing_to(path):
            digests = sharded.write_shards(folder, tensors, processes)
        hashed = processes.gather(digests)
        if merged is not None:
            sharded.finish(folder, merged, {name: d for own in hashed for name, d in own.items()})
