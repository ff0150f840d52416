"""`load_checkpoint`."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from autoremat.distributed.checkpoints import manifest, naming, sharded, staging
from autoremat.distributed.checkpoints.contents import MASTER, MODEL, Contents, Key, generator_state
from autoremat.distributed.checkpoints.errors import CheckpointError, cause, listed, quoted
from autoremat.distributed.checkpoints.optimizers import OptimizerLoad
from autoremat.distributed.checkpoints.stage import (
    DEFAULT_GENERATORS,
    MasterWeights,
    Models,
    Optimizers,
    Schedulers,
    Stage,
    chunks_of,
)
from autoremat.distributed.checkpoints.team import Team
from autoremat.distributed.checkpoints.values import Stored, fingerprint, outline
from autoremat.values.layout import PipelineLayout

_SAME_MODEL = "Build the model as it was when it was saved."


def load_checkpoint(
    path: str | os.PathLike[str],
    model: Models,
    layout: PipelineLayout,
    *,
    optimizer: Optimizers = None,
    scheduler: Schedulers = None,
    master_weights: MasterWeights = None,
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
    team = Team(group)
    place = team.each(lambda: team.pipeline_rank(layout, rank))
    reader = team.each(lambda: _open(Path(path), layout))
    contents = reader.contents

    def build() -> Stage:
        chunks, prefix = chunks_of(model, layout, place), contents.structure.prefix
        return Stage(chunks, prefix, optimizer, scheduler, master_weights, generators)

    stage = team.each(build)
    places = team.share(place)
    check, restore = team.each(
        lambda: _prepare(reader, stage, place, places[: team.rank].count(place))
    )
    held = team.collect({contents.structure.stored_name(name) for name, _ in stage.weights})
    team.first(lambda: _check_all_used(contents, set().union(*held), layout, set(places)))
    team.each(check)
    team.each(restore)
    return contents.step or 0


def _open(path: Path, layout: PipelineLayout) -> sharded.Reader:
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
    return sharded.Reader(folder, described)


def _prepare(
    reader: sharded.Reader, stage: Stage, rank: int, replica: int
) -> tuple[Callable[[], None], Callable[[], None]]:
    """Check that the stage can take the checkpoint. Returns its data's check, and its load."""
    contents = reader.contents
    stored = contents.structure.stored_name
    wanted = [(Key(MODEL, stored(name)), value) for name, value in stage.weights]
    wanted += [(Key(MASTER, stored(name)), master) for name, master in stage.masters]
    _check_wanted(contents, wanted)
    for names in stage.ties:
        _check_tie(contents, list(dict.fromkeys(map(stored, names))))
    optimizers = [OptimizerLoad(contents, stage, *pair) for pair in stage.optimizers]
    if absent := stage.generators.keys() - {*contents.generators, *DEFAULT_GENERATORS}:
        raise CheckpointError(
            f"The checkpoint has no generator {listed(sorted(absent))}. Leave it out of generators."
        )
    states = {
        generator: _fitting(name, generator, generator_state(saved, rank, replica))
        for name, generator in stage.generators.items()
        if (saved := contents.generators.get(name))
    }
    targets = [(key, t.detach()) for key, t in wanted if isinstance(t, torch.Tensor)]

    def check() -> None:
        reader.check([*targets, *(t for o in optimizers for t in o.likenesses())])

    def restore() -> None:
        reader.read_into([*targets, *(t for o in optimizers for t in o.allocate())])
        for chunk, names in zip(stage.chunks, stage.names, strict=True):
            for (local, value), name in zip(list(chunk.state.items()), names, strict=True):
                if not isinstance(value, torch.Tensor):
                    chunk.state[local] = contents.items[Key(MODEL, stored(name))]
            # The tensors are in place already. This is for extra state and the module's hooks.
            chunk.module.load_state_dict(chunk.state)
        for optimizer in optimizers:
            optimizer.apply()
        for generator, state in states.items():
            generator.set_state(state)

    return check, restore


def _fitting(name: str, generator: torch.Generator, state: torch.Tensor) -> torch.Tensor:
    try:
        torch.Generator(generator.device).set_state(state)
    except RuntimeError as error:
        raise CheckpointError(
            f"The saved generator {name!r} does not fit this one, on {generator.device}: "
            f"{cause(error)}. Make it on the same kind of device, or leave it out of generators."
        ) from None
    return state


def _check_wanted(contents: Contents, wanted: Sequence[tuple[Key, Any]]) -> None:
    if absent := [key for key, _ in wanted if key not in contents.items]:
        fix = _SAME_MODEL if absent[0].section == MODEL else "Load without master_weights."
        raise CheckpointError(f"The checkpoint has no {listed(map(str, absent))}. {fix}")
    for key, value in wanted:
        saved, live = contents.items[key], outline(value)
        if (isinstance(saved, Stored) or isinstance(live, Stored)) and saved != live:
            raise CheckpointError(
                f"{str(key)!r} is {saved} in the checkpoint, but {live} here. {_SAME_MODEL}"
            )


def _check_tie(contents: Contents, names: Sequence[str]) -> None:
    """Names that are one tensor here may have been saved apart, by stages that did not say."""
    if len(names) < 2:
        return
    first: dict[tuple[str, str], tuple[Key, str]] = {}
    for key, value in contents.items.items():
        if key.name in names:
            found = fingerprint(value)
            other, expected = first.setdefault((key.section, key.field), (key, found))
            if found != expected:
                raise CheckpointError(
                    f"The model ties {other.name!r} to {key.name!r}, but in the checkpoint "
                    f"{str(other)!r} differs from {str(key)!r}. Untie them to load it."
                )


def _check_all_used(
    contents: Contents, held: Collection[str], layout: PipelineLayout, ranks: Collection[int]
) -> None:
    structure = contents.structure
    layers = {layer for rank in ranks for chunk in layout.chunks(rank) for layer in chunk}
    unused = [
        name
        for name in structure.anchors
        if structure.stored_name(name) not in held
        and (len(ranks) == layout.pp or naming.layer_of(name, structure.prefix) in layers)
    ]
    if unused:
        raise CheckpointError(
            f"The checkpoint has {listed(unused)}, which the model lacks. {_SAME_MODEL}"
        )
