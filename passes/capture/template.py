"""Rebuilds, around a step's real tensors, what the traced forward returned and stored."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from autoremat.ir.spec import leaves
from autoremat.ir.symbols import SYMBOLIC, Sizes
from autoremat.passes.capture.ghost import Ghost
from autoremat.passes.capture.python.holders import Change, assign
from autoremat.passes.capture.python.state import Lookup, Snapshot
from autoremat.values.errors import CaptureError


class _StandIn:
    """Takes the place of an object that existed before the forward."""


class Template:
    """The return value and the changes to Python state, with holes for tensors and old objects."""

    def __init__(self, returned: Any, changes: Sequence[Change], before: Snapshot) -> None:
        owners = [before.number(change.owner) for change in changes]
        body = (returned, [(change.new, change.removed) for change in changes])
        found = Snapshot(None, before).add(body)
        self.ghosts = [thing for thing in found.objects if isinstance(thing, Ghost)]
        self._sizes = [thing for thing in found.objects if isinstance(thing, SYMBOLIC)]
        if not all(isinstance(size, torch.SymInt) for size in self._sizes):
            raise CaptureError("returns or stores a fraction of a size that varies")
        self._owners = [number for number in owners if number is not None]
        if len(self._owners) != len(owners):
            raise AssertionError("a changed object is missing from the snapshot")
        self._constants = [t for t in found.objects if _is_real_tensor(t)]
        self._old = {
            number: before[number] if _is_atomic(before[number]) else _StandIn()
            for number in found.key
            if isinstance(number, int) and before.number(found[number]) is not None
        }
        memo = {id(thing): thing for thing in (*self.ghosts, *self._constants, *self._sizes)}
        memo.update((id(before[number]), stand_in) for number, stand_in in self._old.items())
        try:
            self._body = copy.deepcopy(body, memo)
        except Exception as error:
            raise CaptureError(
                f"returns or stores an object that cannot be copied ({error})",
                "Return tensors, or containers of them.",
            ) from error

    def plain_values(self, sizes: Sizes) -> list[str]:
        """The numbers and texts in the return value."""
        found, todo, seen = [], [self._body[0]], set()
        while todo:
            thing = todo.pop()
            if isinstance(thing, torch.SymInt | int | float | str | None):
                found.append(repr(sizes.of(thing)))
            elif id(thing) not in seen and not (isinstance(thing, torch.Tensor) or callable(thing)):
                seen.add(id(thing))
                todo += (fields(thing) or getattr(thing, "__dict__", {})).values()
        return found

    def build(self, tensors: Sequence[torch.Tensor], sizes: Sizes, now: Lookup) -> Any:
        """Make the forward's changes to Python state, and return its result."""
        memo: dict[int, Any] = {id(g): t for g, t in zip(self.ghosts, tensors, strict=True)}
        memo.update((id(size), sizes.of(size)) for size in self._sizes)
        memo.update((id(constant), constant) for constant in self._constants)
        memo.update((id(stand_in), now(number)) for number, stand_in in self._old.items())
        returned, changes = copy.deepcopy(self._body, memo)
        for number, (new, removed) in zip(self._owners, changes, strict=True):
            assign(now(number), new, removed)
        return returned


def _is_real_tensor(thing: Any) -> bool:
    return isinstance(thing, torch.Tensor) and not isinstance(thing, Ghost)


def _is_atomic(thing: Any) -> bool:
    return isinstance(thing, type) or (callable(thing) and not isinstance(thing, torch.nn.Module))


def fields(returned: Any) -> dict[str | int, Any]:
    """The parts of a model's output by name or position; empty if it has no parts."""
    if isinstance(returned, Mapping):
        return dict(returned)
    if dataclasses.is_dataclass(returned):
        return {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    if isinstance(returned, tuple | list):
        return dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    return {}


def likely_roots(returned: Any) -> list[torch.Tensor]:
    """The outputs that a training loop will probably differentiate."""
    parts = fields(returned)
    loss = parts.get("loss")
    if isinstance(loss, torch.Tensor) and loss.requires_grad:
        return [loss]
    tensors = [t for t in leaves(parts or returned, torch.Tensor) if t.requires_grad]
    return [tensor for tensor in tensors if not tensor.dim()] or tensors


def select(returned: Any, wanted: Collection[str | int]) -> Any:
    """`returned` with None for every part that is not wanted."""
    parts = fields(returned)
    names = {
        list(parts)[w] if isinstance(w, int) and w not in parts and w < len(parts) else w
        for w in wanted
    }
    unknown = [name for name in names if name not in parts]
    if unknown:
        has = f"has {list(parts)}" if parts else f"is a single {type(returned).__name__}"
        hint = " Did the call leave out the labels?" if "loss" in unknown and parts else ""
        raise ValueError(f"outputs= names {unknown}, but the model's output {has}.{hint}")
    kept = {name: part if name in names else None for name, part in parts.items()}
    if isinstance(returned, tuple | list):
        build = getattr(returned, "_make", type(returned))
        return build(kept.values())
    if dataclasses.is_dataclass(returned) and isinstance(returned, Mapping):
        return type(returned)(**{str(name): part for name, part in kept.items()})
    selected = copy.copy(returned)
    for name, part in kept.items():
        if isinstance(selected, Mapping):
            selected[name] = part  # type: ignore[index]
        else:
            object.__setattr__(selected, str(name), part)
    return selected
