"""One rank's `torch.save` file, read a tensor at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from autoremat.distributed.checkpoints.errors import CheckpointError, quoted
from autoremat.distributed.checkpoints.values import Stored, read_file

ALL_GENERATORS = "all_generators"
"""In rank 0's file: the states of ranks that this layout lacks, so that converting loses none."""

_WINDOW_BYTES = 64 << 20
_SECTIONS: dict[str, Any] = {
    "model": dict | list,
    "master": dict,
    "optimizer": dict,
    "scheduler": dict,
    "step": int | torch.Tensor,
    "generators": dict,
    ALL_GENERATORS: dict,
}


def file_name(rank: int) -> str:
    return f"rank_{rank}.pt"


class Window:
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
        if self._touched > _WINDOW_BYTES:
            self._mapped, self._touched = {}, 0
        # torch.save would write the whole storage of a view.
        return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


class RankFile:
    def __init__(self, path: Path, window: Window) -> None:
        self.path, self._window = path, window
        self._saved = _sections(path)
        model = self._saved["model"]
        self._is_list = isinstance(model, list)
        self.chunks: list[dict[str, Any]] = model if self._is_list else [model]
        self.unknown_keys = [str(key) for key in self._saved if key not in _SECTIONS]

    def get(self, section: str) -> Any:
        return self._saved.get(section)

    def lazy(self, *keys: Any) -> Any:
        value: Any = functools.reduce(operator.getitem, keys, self._saved)
        if not isinstance(value, torch.Tensor):
            return value
        if type(value.data) is not torch.Tensor or value.is_meta or value.layout != torch.strided:
            raise CheckpointError(
                f"{keys[-1]!r} in {quoted(self.path)} is not a plain dense tensor. "
                "Save sharded models with save_checkpoint."
            )
        reader = functools.partial(self._window.read, self.path, keys)
        return Stored(tuple(value.shape), value.dtype, reader)

    def weight(self, position: int, name: str) -> Any:
        return self.lazy("model", position, name) if self._is_list else self.lazy("model", name)

    def qualified(self, position: int, name: str) -> str:
        """What the optimizer and the master weights call `name` of the chunk at `position`."""
        return f"{position}.{name}" if self._is_list else name

    def parameter_names(self) -> list[list[str]]:
        """The qualified names in each of the optimizer's groups."""
        optimizer = self.get("optimizer")
        groups = optimizer["param_groups"] if optimizer else []
        if all(len(group.get("param_names", ())) == len(group["params"]) for group in groups):
            return [group.get("param_names", []) for group in groups]
        if len(groups) == 1 and (names := self._names_by_order(groups[0]["params"])):
            return [names]
        raise CheckpointError(
            f"The optimizer in {quoted(self.path)} does not name its parameters, and their order "
            "does not show which is which. Build it from named_parameters(), or add a "
            "'param_names' list to each of its 'param_groups'."
        )

    def _names_by_order(self, numbers: Sequence[int]) -> list[str] | None:
        """For `Optimizer(model.parameters())`, if only one choice of tensors has those shapes."""
        weights: dict[object, tuple[str, torch.Size]] = {}
        for position, state in enumerate(self.chunks):
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and value.is_floating_point():
                    entry = (self.qualified(position, name), value.shape)
                    weights.setdefault(identity(value), entry)
        states = [self.get("optimizer")["state"].get(number, {}).values() for number in numbers]
        shapes = [{t.shape for t in ts if isinstance(t, torch.Tensor) and t.dim()} for ts in states]
        forwards = _match(shapes, weights.values())
        backwards = _match(shapes[::-1], reversed(weights.values()))
        return forwards if len(forwards) == len(numbers) and forwards == backwards[::-1] else None


def identity(value: Any) -> object:
    """Equal for two entries of a file that are one tensor."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return object()
    return (
        (value.data_ptr(), value.shape, value.stride(), value.dtype) if value.numel() else object()
    )


def _match(
    shapes: Sequence[set[torch.Size]], weights: Iterable[tuple[str, torch.Size]]
) -> list[str]:
    names: list[str] = []
    for name, shape in weights:
        if len(names) < len(shapes) and shapes[len(names)] <= {shape}:
            names.append(name)
    return names


def _sections(path: Path) -> dict[str, Any]:
    saved = read_file(path)
    if isinstance(saved, dict) and all(isinstance(v, torch.Tensor) for v in saved.values()):
        saved = {"model": saved}
    if not isinstance(saved, dict) or saved.get("model") is None:
        raise CheckpointError(
            f"{quoted(path)} is neither a state dict nor a dict that has one under 'model'."
        )
    for section, kind in _SECTIONS.items():
        value = saved.get(section)
        if value is not None and not (isinstance(value, kind) and _is_whole(section, value)):
            raise CheckpointError(
                f"{section!r} in {quoted(path)} is not in the expected form. "
                "Save the model, optimizer and scheduler as their state_dict() returns them."
            )
    return saved


def _is_whole(section: str, value: Any) -> bool:
    if section == "optimizer":
        return {"state", "param_groups"} <= value.keys()
    if section == "model":
        chunks = value if isinstance(value, list) else [value]
        return all(isinstance(c, dict) and all(isinstance(k, str) for k in c) for c in chunks)
    return True
