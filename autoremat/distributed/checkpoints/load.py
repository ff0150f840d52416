"""`load_checkpoint`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

from autoremat.distributed.checkpoints import contents, manifest, staging, training_state
from autoremat.distributed.checkpoints.contents import MASTER, MODEL, Contents, Key, Stored
from autoremat.distributed.checkpoints.errors import CheckpointError, cause, listed, quoted
from autoremat.distributed.checkpoints.optimizers import OptimizerLoader
from autoremat.distributed.checkpoints.processes import Processes
from autoremat.distributed.checkpoints.sharded import ShardReader
from autoremat.distributed.checkpoints.training_state import DEFAULT_GENERATORS, TrainingState
from autoremat.values.layout import PipelineLayout

_SAME_MODEL = "Build the model as it was when it was saved."


def load_checkpoint(
    path: str | os.PathLike[str],
    model: training_state.Models,
    layout: PipelineLayout,
    *,
    optimizer: training_state.Optimizers = None,
    scheduler: training_state.Schedulers = None,
    master_weights: training_state.MasterWeights = None,
    generators: Mapping[str, torch.Generator] | None = None,
    rank: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> int:
    """Load this rank's share of a checkpoint saved under any layout, and return its step.

    The arguments are those of `save_checkpoint`, and are filled in place. Every rank of `group`
    must call it. The folder's `.metadata` is a pickle: load only checkpoints that you trust.

    Raises:
        CheckpointError: On every rank. Checksums, names and shapes are checked on all ranks
            before anything is changed on any.
    """
    processes = Processes(group)
    with processes.failing_together():
        place = processes.pipeline_rank(layout, rank)
        reader = _open(Path(path), layout)
        saved, chunks = reader.contents, training_state.chunks_of(model, layout, place)
        prefix = saved.structure.prefix
        live = TrainingState(chunks, prefix, optimizer, scheduler, master_weights, generators)
        targets = _targets(saved, live)
        loaders = [OptimizerLoader(reader, live, *pair) for pair in live.optimizers]
    places = processes.all_gather(place)
    held = processes.gather({saved.structure.stored_name(n) for c in live.weights for n in c})
    with processes.failing_together():
        if processes.rank == 0:
            _check_all_used(saved, set().union(*held), layout, set(places))
        states = _generator_states(saved, live, place, places[: processes.rank].count(place))
        for key, tensor in targets:
            reader.check(key, tensor)
        for loader in loaders:
            loader.check_data()
    with processes.failing_together():
        try:
            for key, tensor in targets:
                reader.read_into(key, tensor)
            _load_modules(saved, live)
            for loader in loaders:
                loader.load()
            for generator, state in states.items():
                generator.set_state(state)
        except Exception as error:
            raise CheckpointError(
                f"{quoted(path)} passed its checks, but then could not be loaded: {cause(error)}. "
                "The model and the optimizer are partly loaded. Load again before using them."
            ) from error
    return saved.step or 0


def _open(path: Path, layout: PipelineLayout) -> ShardReader:
    folder = staging.locate(path)
    described = manifest.read(folder)
    if described.storage != "distributed":
        raise CheckpointError(
            f"{quoted(path)} holds per-rank files. Read them with torch.load, or run "
            "`autoremat checkpoint convert` with --format distributed."
        )
    if described.layers != layout.layers:
        raise CheckpointError(
            f"{quoted(path)} has {described.layers} layers, but the layout has {layout.layers}. "
            f"{_SAME_MODEL}"
        )
    return ShardReader(folder, described)


def _targets(saved: Contents, live: TrainingState) -> list[tuple[Key, torch.Tensor]]:
    """The weights and master weights to fill, once it is checked that the checkpoint has them."""
    stored = saved.structure.stored_name
    wanted = [(Key(MODEL, stored(n)), v) for chunk in live.weights for n, v in chunk.items()]
    wanted += [(Key(MASTER, stored(name)), master) for name, master in live.masters]
    if absent := [key for key, _ in wanted if key not in saved.items]:
        fix = _SAME_MODEL if absent[0].section == MODEL else "Load without master_weights."
        raise CheckpointError(f"The checkpoint has no {listed(map(str, absent))}. {fix}")
    for key, value in wanted:
        there, here = saved.items[key], contents.outline(value)
        if (isinstance(there, Stored) or isinstance(here, Stored)) and there != here:
            raise CheckpointError(
                f"{str(key)!r} is {there} in the checkpoint, but {here} here. {_SAME_MODEL}"
            )
    for names in live.ties:
        if len(apart := set(map(stored, names))) > 1:
            _check_tie(saved, apart)
    return [(key, value.detach()) for key, value in wanted if isinstance(value, torch.Tensor)]


def _check_tie(saved: Contents, names: Collection[str]) -> None:
    """Names that are one tensor here may have been saved apart, by stages that did not say."""
    first: dict[tuple[str, str], tuple[Key, str]] = {}
    for key in (key for key in saved.items if key.name in names):
        found = contents.fingerprint(saved.items[key])
        other, expected = first.setdefault((key.section, key.field), (key, found))
        if found != expected:
            raise CheckpointError(
                f"The model ties {other.name!r} to {key.name!r}, but in the checkpoint "
                f"{str(other)!r} differs from {str(key)!r}. Untie them to load it."
            )


def _check_all_used(
    saved: Contents, held: Collection[str], layout: PipelineLayout, ranks: Collection[int]
) -> None:
    structure = saved.structure
    layers = {layer for rank in ranks for chunk in layout.chunks(rank) for layer in chunk}
    unused = [name for name in structure.anchors if structure.stored_name(name) not in held]
    if len(ranks) < layout.pp:
        unused = [name for name in unused if contents.layer_of(name, structure.prefix) in layers]
    if unused:
        raise CheckpointError(
            f"The checkpoint has {listed(unused)}, which the model lacks. {_SAME_MODEL}"
        )


def _generator_states(
    saved: Contents, live: TrainingState, rank: int, replica: int
) -> dict[torch.Generator, torch.Tensor]:
    if absent := live.generators.keys() - {*saved.generators, *DEFAULT_GENERATORS}:
        raise CheckpointError(
            f"The checkpoint has no generator {listed(sorted(absent))}. Leave it out of generators."
        )
    states = {}
    for name in filter(saved.generators.get, live.generators):
        generator = live.generators[name]
        states[generator] = saved.generator_state(name, rank, replica)
        try:
            torch.Generator(generator.device).set_state(states[generator])
        except RuntimeError as error:
            raise CheckpointError(
                f"The saved generator {name!r} does not fit this one, on {generator.device}: "
                f"{cause(error)}. Make it on the same kind of device, or leave it out of "
                "generators."
            ) from None
    return states


def _load_modules(saved: Contents, live: TrainingState) -> None:
    """The tensors are in place already. This is for extra state and the modules' hooks."""
    for chunk, weights in zip(live.chunks, live.weights, strict=True):
        for local, (name, value) in zip(list(chunk.state), weights.items(), strict=True):
            if not isinstance(value, torch.Tensor):
                chunk.state[local] = saved.weight(name)
        chunk.module.load_state_dict(chunk.state)
