"""The `ranks` and `merged` formats: `torch.save` files whose chunks number their layers from 0."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from autoremat.distributed.checkpoints import contents, manifest, merge, staging
from autoremat.distributed.checkpoints.contents import MASTER, MODEL, Contents, Key, State, Stored
from autoremat.distributed.checkpoints.errors import CheckpointError, listed, quoted
from autoremat.values.layout import PipelineLayout

_MAPPED_BYTES = 64 << 20
_SECTIONS: dict[str, Any] = {
    "model": dict | list,
    "master": dict,
    "optimizer": dict,
    "scheduler": dict,
    "step": int | torch.Tensor,
    "generators": dict,
    "all_generators": dict,
}


class Hints(NamedTuple):
    """The command's options that describe files without a manifest."""

    from_pp: int | None = None
    from_boundaries: Sequence[int] | None = None
    layer_prefix: str | None = None
    tie: Sequence[Sequence[str]] = ()


class MappedFiles:
    """Reads tensors through mappings of their files, and drops the mappings now and then.

    Pages that were touched count as the process's memory for as long as they stay mapped.
    """

    def __init__(self) -> None:
        self._mapped: dict[Path, Any] = {}
        self._touched = 0

    def read(self, path: Path, keys: Sequence[Any]) -> torch.Tensor:
        if path not in self._mapped:
            self._mapped[path] = _sections(path)
        tensor = functools.reduce(operator.getitem, keys, self._mapped[path]).detach()
        self._touched += tensor.nbytes
        if self._touched > _MAPPED_BYTES:
            self._mapped, self._touched = {}, 0
        # torch.save would write the whole storage of a view.
        return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


class RankFile:
    """One rank's file. Its weights and optimizer state are `Stored`, and read one at a time."""

    def __init__(self, path: Path, mapped: MappedFiles) -> None:
        self.path, self._mapped, self.sections = path, mapped, _sections(path)
        self._stored: dict[object, Stored] = {}
        model = self.sections["model"]
        # The optimizer and the master weights put a chunk's position before its names.
        if isinstance(model, list):
            self.chunks = {f"{n}.": self._lazy("model", n) for n in range(len(model))}
        else:
            self.chunks = {"": self._lazy("model")}

    def contents(self, rank: int, layout: PipelineLayout, prefix: str) -> merge.RankContents:
        step, generators = self.sections.get("step"), self.sections.get("generators", {})
        step = None if step is None else int(step)
        found = merge.RankContents(quoted(self.path), rank, step, generators, [])
        names: dict[str, str] = {}
        chunks = []
        for (head, state), layers in zip(self.chunks.items(), layout.chunks(rank), strict=True):
            names |= {head + local: self._global_name(local, layers, prefix) for local in state}
            chunks.append({names[head + local]: value for local, value in state.items()})

        def renamed(name: str) -> str:
            if name not in names:
                raise CheckpointError(
                    f"{quoted(self.path)} has optimizer state or a master weight for {name!r}, "
                    f"which is not in its model. Use the model's names, such as {listed(names, 1)}."
                )
            return names[name]

        masters = self._lazy("master") if "master" in self.sections else {}
        found.add_weights(chunks, [(renamed(name), value) for name, value in masters.items()])
        optimizer, scheduler = self.sections.get("optimizer"), self.sections.get("scheduler")
        if optimizer is not None:
            state = {n: self._lazy("optimizer", "state", n) for n in optimizer["state"]}
            members = [list(map(renamed, group)) for group in self._parameter_names(optimizer)]
            found.add_optimizer(optimizer | {"state": state}, members, scheduler)
            if any(members):
                found.buffers = set(names.values()).difference(*members)
        elif scheduler is not None:
            found.optimizers = [[(contents.Group(None, scheduler), [])]]
        return found

    def _lazy(self, *keys: Any) -> State:
        """The dict at `keys`. Entries that are one tensor in the file get one `Stored`."""
        state = dict(functools.reduce(operator.getitem, keys, self.sections))
        for name, t in state.items():
            if not isinstance(t, torch.Tensor):
                continue
            if type(t.data) is not torch.Tensor or t.is_meta or t.layout != torch.strided:
                raise CheckpointError(
                    f"{name!r} in {quoted(self.path)} is not a plain dense tensor. "
                    "Save sharded models with save_checkpoint."
                )
            read = functools.partial(self._mapped.read, self.path, (*keys, name))
            place = (t.data_ptr(), t.shape, t.stride(), t.dtype) if t.numel() else object()
            state[name] = self._stored.setdefault(place, Stored(tuple(t.shape), t.dtype, read))
        return state

    def _global_name(self, local: str, layers: range, prefix: str) -> str:
        if (contents.layer_of(local, prefix) or 0) >= len(layers):
            raise CheckpointError(
                f"{quoted(self.path)} has {local!r} in a chunk of {len(layers)} layers. Layers "
                "must be numbered from 0 in each chunk, and fit the source's boundaries."
            )
        return contents.shifted(local, prefix, layers.start)

    def _parameter_names(self, optimizer: State) -> list[list[str]]:
        """The file's own names for the parameters in each of the optimizer's groups."""
        groups = optimizer["param_groups"]
        if all(len(group.get("param_names", ())) == len(group["params"]) for group in groups):
            return [group.get("param_names", []) for group in groups]
        # It may be `Optimizer(model.parameters())`, if only one choice of tensors has its shapes.
        weights: dict[int, tuple[str, tuple[int, ...]]] = {}
        for head, state in self.chunks.items():
            for name, value in state.items():
                if isinstance(value, Stored) and value.dtype.is_floating_point:
                    weights.setdefault(id(value), (head + name, value.shape))
        states = [optimizer["state"].get(number, {}).values() for number in groups[0]["params"]]
        shapes = [{t.shape for t in ts if isinstance(t, torch.Tensor) and t.dim()} for ts in states]
        names = _earliest_match(shapes, weights.values())
        latest = _earliest_match(shapes[::-1], reversed(weights.values()))[::-1]
        if len(groups) == 1 and len(names) == len(shapes) and names == latest:
            return [names]
        raise CheckpointError(
            f"The optimizer in {quoted(self.path)} does not name its parameters, and their order "
            "does not show which is which. Build it from named_parameters(), or add a "
            "'param_names' list to each of its 'param_groups'."
        )


def _earliest_match(shapes: Sequence[set[Any]], weights: Iterable[tuple[str, Any]]) -> list[str]:
    names: list[str] = []
    for name, shape in weights:
        if len(names) < len(shapes) and shapes[len(names)] <= {shape}:
            names.append(name)
    return names


def _sections(path: Path) -> State:
    """The file's entries, checked, and without those that are None."""
    saved = staging.read_file(path)
    if isinstance(saved, dict) and all(isinstance(v, torch.Tensor) for v in saved.values()):
        saved = {"model": saved}
    if not isinstance(saved, dict) or saved.get("model") is None:
        raise CheckpointError(
            f"{quoted(path)} is neither a state dict nor a dict that has one under 'model'."
        )
    saved = {section: value for section, value in saved.items() if value is not None}
    for section, value in saved.items():
        if not (isinstance(value, _SECTIONS.get(section, object)) and _is_valid(section, value)):
            raise CheckpointError(
                f"{section!r} in {quoted(path)} is not in the expected form. "
                "Save the model, optimizer and scheduler as their state_dict() returns them."
            )
    return saved


def _is_valid(section: str, value: Any) -> bool:
    if section == "model":
        chunks = value if isinstance(value, list) else [value]
        return all(isinstance(c, dict) and all(isinstance(k, str) for k in c) for c in chunks)
    return section != "optimizer" or {"state", "param_groups"} <= value.keys()


def read(folder: Path, described: manifest.Manifest, thorough: bool) -> Contents:
    """A folder that autoremat wrote."""
    checker, mapped = manifest.Checker(folder, described), MappedFiles()
    for name in described.sizes if thorough else ():
        checker.check_file(name)
    files = [RankFile(folder / f"rank_{rank}.pt", mapped) for rank in range(described.pp)]
    structure = described.structure
    merged = _merged(files, described.layout(), structure.prefix, structure.ties.items())
    generators = files[0].sections.get("all_generators") or merged.generators
    return dataclasses.replace(merged, structure=structure, generators=generators)


def read_foreign(path: Path, hints: Hints, thorough: bool) -> Contents:
    """A folder of per-rank files, or one file, that a training script wrote itself."""
    if path.is_file() and hints.from_pp not in (None, 1):
        raise CheckpointError(f"{quoted(path)} is one file. Give the folder that has all ranks.")
    paths = [path] if path.is_file() else _find_files(path, hints.from_pp)
    for each in paths if thorough else ():
        manifest.check_archive(each)
    mapped = MappedFiles()
    files = [RankFile(each, mapped) for each in paths]
    vpp = len(files[0].chunks)
    if odd := next((file for file in files if len(file.chunks) != vpp), None):
        raise CheckpointError(
            f"{quoted(odd.path)} has {len(odd.chunks)} chunks, but {quoted(files[0].path)} has "
            f"{vpp}. All files must come from one save."
        )
    if others := sorted({str(key) for file in files for key in file.sections} - _SECTIONS.keys()):
        warnings.warn(f"{quoted(path)} also has {listed(others)}, which is left out.", stacklevel=2)
    chunks = [(file.path, [*file.chunks.values()][n]) for n in range(vpp) for file in files]
    prefix = hints.layer_prefix
    if prefix is None:
        found = [contents.prefixes_in(state) for _, state in chunks if state]
        if not any(found):
            raise CheckpointError(
                f"{quoted(path)} has no numbered layers to split, such as 'layers.0.weight'."
            )
        prefix = contents.choose_prefix(found, "--layer-prefix")
    lengths = (_count_layers(*chunk, prefix) for chunk in chunks)
    edges = hints.from_boundaries or [0, *itertools.accumulate(lengths)]
    layout = PipelineLayout(layers=edges[-1], pp=len(files), vpp=vpp, method=edges)
    return _merged(files, layout, prefix, hints.tie)


def _find_files(folder: Path, pp: int | None) -> list[Path]:
    by_rank: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        numbers = re.findall("[0-9]+", path.stem)
        if path.suffix in (".pt", ".pth", ".bin") and numbers:
            other = by_rank.setdefault(int(numbers[-1]), path)
            if other != path:
                raise CheckpointError(
                    f"Both {quoted(other)} and {quoted(path)} end in the same number, which is "
                    "taken for the rank. Keep one file for each rank in the folder."
                )
    if not by_rank:
        raise CheckpointError(
            f"{quoted(folder)} is not a checkpoint: it has neither {manifest.NAME} nor "
            "per-rank files such as rank_0.pt."
        )
    if pp is None:
        raise CheckpointError(
            f"{quoted(folder)} has no {manifest.NAME}, so a missing rank would go unnoticed. "
            "Say how many ranks wrote it with --from-pp."
        )
    if absent := [rank for rank in range(pp) if rank not in by_rank]:
        raise CheckpointError(
            f"{quoted(folder)} is missing the file of rank {absent[0]}, such as "
            f"rank_{absent[0]}.pt. Copy it again, or correct --from-pp."
        )
    if len(by_rank) > pp:
        raise CheckpointError(f"{quoted(by_rank[max(by_rank)])} is beyond --from-pp {pp}.")
    return [by_rank[rank] for rank in range(pp)]


def _count_layers(path: Path, chunk: State, prefix: str) -> int:
    layers = contents.layers_in(chunk, prefix)
    if 0 not in layers:
        raise CheckpointError(
            f"A chunk in {quoted(path)} has no weights for a layer 0 under {prefix!r}. Layers "
            "must be numbered from 0 in each chunk. If some lack weights, give --from-boundaries."
        )
    return max(layers) + 1


def _merged(
    files: Sequence[RankFile], layout: PipelineLayout, prefix: str, tied: Iterable[Sequence[str]]
) -> Contents:
    parts = [file.contents(rank, layout, prefix) for rank, file in enumerate(files)]
    parts[0].ties += tied
    for section in ("optimizer", "scheduler"):
        lacking = [f for f in files if section not in f.sections and any(f.chunks.values())]
        if lacking and any(section in file.sections for file in files):
            raise CheckpointError(
                f"{quoted(lacking[0].path)} has no {section!r}, though other ranks' files do. "
                "All files must come from one save."
            )
    merged, copies = merge.merge(parts, layout, prefix)
    merge.check_copies(copies, lambda copy: contents.fingerprint(copy.value))
    return merged


def write(folder: Path, whole: Contents) -> None:
    for rank in range(whole.layout.pp):
        # No variable holds the rank's tensors, so they are freed before the next rank's are read.
        staging.write_file(folder / f"rank_{rank}.pt", _rank_file(whole, rank))
    manifest.write(folder, "ranks", whole, {})


def write_merged(path: Path, whole: Contents) -> None:
    read, stored = _reader(whole), whole.structure.stored_name
    staging.write_file(path, {n: read(Key(MODEL, stored(n))) for n in whole.structure.anchors})


def _reader(whole: Contents) -> Callable[[Key], Any]:
    """Reads each value once, so that tied names in a file share their storage."""
    return functools.cache(lambda key: contents.fetch(whole.items[key]))


def _rank_file(whole: Contents, rank: int) -> State:
    structure, is_list, read = whole.structure, whole.layout.vpp > 1, _reader(whole)
    chunks: list[State] = []
    # Each chunk has its own copy of a tied weight, under the first of its names there.
    parameters: dict[tuple[int, str], str] = {}
    for position, layers in enumerate(whole.layout.chunks(rank)):
        chunks.append({})
        for name in structure.names_in(layers):
            local = contents.shifted(name, structure.prefix, -layers.start)
            stored = structure.stored_name(name)
            chunks[-1][local] = read(Key(MODEL, stored))
            parameters.setdefault((position, stored), f"{position}.{local}" if is_list else local)
    stored_as = {name: stored for (_, stored), name in parameters.items()}
    taken: set[Key] = set()

    def read_own(key: Key) -> Any:
        # An optimizer keeps the tensors that it loads, and would step a shared one twice.
        value = copy.deepcopy(read(key)) if key in taken else read(key)
        taken.add(key)
        return value

    saved: State = {"model": chunks if is_list else chunks[0]}
    keys = {name: Key(MASTER, stored) for name, stored in stored_as.items()}
    if masters := {name: read_own(key) for name, key in keys.items() if key in whole.items}:
        saved["master"] = masters
    saved |= _optimizer(whole, stored_as, read_own)
    if whole.step is not None:
        saved["step"] = whole.step
    if whole.generators:
        saved["generators"] = {name: whole.generator_state(name, rank) for name in whole.generators}
        if rank == 0:  # With the ranks that this layout lacks, so that converting loses none.
            saved["all_generators"] = whole.generators
    return saved


def _optimizer(whole: Contents, stored_as: dict[str, str], read: Callable[[Key], Any]) -> State:
    """The optimizer's and scheduler's state dicts, with parameters in the model's order."""
    state, param_groups, schedulers = {}, [], []
    count = 0
    for index, group in enumerate(whole.groups):
        names = [name for name, stored in stored_as.items() if whole.group_of.get(stored) == index]
        if not names and group.options is not None and not whole.structure.keeps_empty_groups:
            continue
        numbers = list(range(count, count + len(names)))
        count += len(names)
        for number, name in zip(numbers, names, strict=True):
            if keys := whole.optimizer_keys.get(stored_as[name]):
                state[number] = {key.field: read(key) for key in keys}
        if group.options is not None:
            param_groups.append(group.options | {"params": numbers, "param_names": names})
        if group.scheduler is not None:
            schedulers.append(group.scheduler)
    saved: State = {}
    if param_groups:
        saved["optimizer"] = {"state": state, "param_groups": param_groups}
    if schedulers:
        saved["scheduler"] = contents.join_schedulers(schedulers, schedulers)
    return saved
