"""`load_checkpoint`: check that the saved state suits the live one, and then copy it in."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from autoremat.devices import HOST
from autoremat.distributed.checkpoints import contents, manifest, staging, training_state
from autoremat.distributed.checkpoints.contents import MASTER, MODEL, Contents, Group, Key, Stored
from autoremat.distributed.checkpoints.errors import CheckpointError, cause, listed, quoted
from autoremat.distributed.checkpoints.processes import Processes
from autoremat.distributed.checkpoints.sharded import ShardReader
from autoremat.distributed.checkpoints.training_state import DEFAULT_GENERATORS, TrainingState
from autoremat.values.layout import PipelineLayout

_SAME_MODEL = "Build the model as it was when it was saved."
_ADDED_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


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
        loaders = [_OptimizerLoader(reader, live, *pair) for pair in live.optimizers]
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


class _OptimizerLoader:
    """Loads one optimizer and its scheduler. Making it checks that the checkpoint suits them."""

    def __init__(
        self, reader: ShardReader, live: TrainingState, optimizer: Optimizer, scheduler: Any
    ) -> None:
        self._reader, self._optimizer, self._scheduler = reader, optimizer, scheduler
        stored, items = reader.contents.structure.stored_name, reader.contents.items
        groups = [list(map(stored, names)) for names in live.names_in(optimizer)]
        names = [name for group in groups for name in group]
        given = {stored(name) for name, _ in live.masters}
        if lost := [n for n in names if Key(MASTER, n) in items and n not in given]:
            raise CheckpointError(
                f"The checkpoint has master weights for {listed(lost)}, and training on without "
                "them would lose precision. Pass master_weights, or load without the optimizer."
            )
        self._saved = list(map(self._saved_group, groups))
        self._scheduler_state = None if scheduler is None else self._joined_scheduler()
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        self._entries = [
            (parameter, key, items[key])
            for parameter, name in zip(parameters, names, strict=True)
            for key in reader.contents.optimizer_keys.get(name, ())
        ]

    def check_data(self) -> None:
        for parameter, key, saved in self._entries:
            if isinstance(saved, Stored):
                is_alike = _is_elementwise(parameter, saved, key)
                like = parameter.detach() if is_alike else torch.empty(saved.shape, device="meta")
                self._reader.check(key, like)

    def load(self) -> None:
        optimizer = self._optimizer
        # The old state goes first, so that the device never holds both.
        optimizer.state.clear()
        states: dict[torch.Tensor, contents.State] = {}
        for parameter, key, saved in self._entries:
            states.setdefault(parameter, {})[key.field] = self._read(parameter.detach(), key, saved)
        packed = optimizer.state_dict()
        groups = zip(optimizer.param_groups, packed["param_groups"], self._saved, strict=True)
        for live, group, settings in groups:
            for option, value in ((settings and settings.options) or {}).items():
                now = live.get(option)
                if isinstance(now, torch.Tensor) and isinstance(value, torch.Tensor):
                    value = value.to(now.device, copy=True)
                group[option] = value
            for parameter, number in zip(live["params"], group["params"], strict=True):
                if parameter in states:
                    packed["state"][number] = dict(states[parameter])
        optimizer.load_state_dict(packed)
        # torch casts state to its parameter's type, which would round fp32 moments to bf16.
        for parameter, key, saved in self._entries:
            cast = optimizer.state[parameter].get(key.field)
            if isinstance(cast, torch.Tensor) and isinstance(saved, Stored):
                optimizer.state[parameter][key.field] = states[parameter][key.field].to(cast.device)
        if self._scheduler is not None:
            self._scheduler.load_state_dict(copy.deepcopy(self._scheduler_state))

    def _read(self, parameter: torch.Tensor, key: Key, saved: Any) -> Any:
        """One field of a parameter's state, placed and sharded as the parameter is."""
        if not isinstance(saved, Stored):
            return copy.deepcopy(saved)
        if _is_elementwise(parameter, saved, key):
            empty = torch.empty_like(parameter, dtype=saved.dtype)
        elif saved.shape:
            empty = parameter.new_empty(saved.shape, dtype=saved.dtype)
        else:
            empty = torch.empty((), dtype=saved.dtype, device=HOST)
        return self._reader.read_into(key, empty)

    def _saved_group(self, names: list[str]) -> Group | None:
        groups, group_of = self._reader.contents.groups, self._reader.contents.group_of
        if absent := [name for name in names if name not in group_of]:
            raise CheckpointError(
                f"The checkpoint has no optimizer state for {listed(absent)}. Load without the "
                "optimizer, or add those parameters to it after loading."
            )
        if not names:
            return None
        first = groups[group_of[names[0]]]
        for name in names:
            other = groups[group_of[name]]
            if other.identity != first.identity:
                raise CheckpointError(
                    f"{names[0]!r} and {name!r} are in one parameter group here, but were saved "
                    f"with different {_difference(first, other)}. Put them in separate groups."
                )
        saved, own = set(first.options or ()) - _ADDED_BY_SCHEDULERS, set(self._optimizer.defaults)
        # Options come and go between releases of torch, but not in both directions at once.
        if own - saved and saved - own - {k for g in self._optimizer.param_groups for k in g}:
            raise CheckpointError(
                f"{names[0]!r} was saved by an optimizer with the options "
                f"{listed(sorted(saved - own))}, which {type(self._optimizer).__name__} lacks. "
                "Use the same kind of optimizer, or load without it."
            )
        return first

    def _joined_scheduler(self) -> contents.State:
        live = self._scheduler.state_dict()
        own = contents.split_groups(self._optimizer.param_groups, live)
        saved = [group.scheduler for group in self._saved if group is not None]
        # An optimizer with no parameters on this stage still has to keep count.
        saved = saved or [group.scheduler for group in self._reader.contents.groups[:1]]
        present = [state for state in saved if state is not None]
        if not present or len(present) < len(saved):
            raise CheckpointError("The checkpoint has no scheduler. Load without scheduler.")
        if live.keys() - present[0].keys() and present[0].keys() - live.keys():
            raise CheckpointError(
                f"The saved scheduler has {listed(sorted(present[0].keys() - live.keys()))}, which "
                f"{type(self._scheduler).__name__} lacks. Use the same kind, or load without it."
            )
        slices = [
            (found or mine).scheduler or {} for found, mine in zip(self._saved, own, strict=True)
        ]
        return contents.join_schedulers(slices, present)


def _is_elementwise(parameter: torch.Tensor, saved: Stored, key: Key) -> bool:
    return saved.shape == tuple(parameter.shape) and key.field != "step"


def _difference(first: Group, other: Group) -> str:
    mine, theirs, digest = first.options or {}, other.options or {}, contents.fingerprint
    options = [k for k in mine | theirs if digest(mine.get(k)) != digest(theirs.get(k))]
    return listed(options) or "schedulers"
