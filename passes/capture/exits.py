"""What a caller can do to a forward's outputs that one graph for the whole pass cannot honour.

In plain PyTorch an output such as a hidden state is also a node on the way from the loss to the
weights. A planned backward passes through it without autograd seeing it.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.passes.capture.backward import functions

_UNSEEN = (
    "{what} on a tensor that the optimized model returned or stored, and which other outputs are "
    "computed from. The planned backward does not stop at that tensor, so it would miss their "
    "gradient. Do that inside the forward or a forward hook, or call autoremat.restore(model)."
)
_ALIASED = (
    "An output of the optimized model was changed in place, and the gradient comes through another "
    "that shares its memory. The planned backward would miss that change. Change a clone."
)


class Exits:
    def __init__(self, outputs: Sequence[torch.Tensor], storages: Sequence[Hashable]) -> None:
        """`outputs` are the traced ones, and `storages` is equal for those that share memory."""
        with compat.no_torch_function():
            wanted = [index for index, output in enumerate(outputs) if not output.is_leaf]
            self._later = _later_outputs(outputs, wanted)
        twins = {i: [j for j in wanted if j != i and storages[j] == storages[i]] for i in wanted}
        self._twins = {index: others for index, others in twins.items() if others}

    def is_inner(self, index: int) -> bool:
        """Whether other outputs are computed from this one."""
        return index in self._later

    def passed_by(self, seeded: Collection[int]) -> set[int]:
        """The outputs that the `seeded` ones are computed from."""
        return {index for index, later in self._later.items() if any(n in seeded for n in later)}

    def watch(self, outputs: Sequence[torch.Tensor], node: Any) -> None:
        """Have `node`, the maker of a step's real `outputs`, raise where eager would differ."""
        watched = {index: _Output(outputs[index]) for index in {*self._later, *self._twins}}
        if watched:
            node.register_prehook(functools.partial(self._check, watched))

    def _check(self, watched: dict[int, _Output], gradients: Sequence[Any]) -> None:
        seeded = {index for index, gradient in enumerate(gradients) if gradient is not None}
        for index, later in self._later.items():
            what = None if seeded.isdisjoint(later) else watched[index].observer()
            if what:
                raise RuntimeError(_UNSEEN.format(what=what))
        for index in seeded.intersection(self._twins):
            if any(watched[other].may_have_been_written() for other in self._twins[index]):
                raise RuntimeError(_ALIASED)


class _Output:
    """Holds no reference to the tensor, which would make a cycle through its graph."""

    def __init__(self, tensor: torch.Tensor) -> None:
        counter, versions = compat.version_holder(tensor), [compat.version(tensor)]
        self._counter, self._versions = counter, versions
        """At first, and when the caller let go of it."""
        self._tensor = weakref.ref(tensor, lambda _: versions.append(compat.version(counter)))
        self._maker = type(tensor.grad_fn)
        tensor.register_hook(lambda _: None).remove()
        self._hooks = compat.tensor_hooks(tensor)

    def observer(self) -> str | None:
        tensor = self._tensor()
        if tensor is not None and tensor.retains_grad and type(tensor.grad_fn) is self._maker:
            return "retain_grad() was called"
        return "A hook was put" if any(map(is_users, (self._hooks or {}).values())) else None

    def may_have_been_written(self) -> bool:
        tensor = self._tensor()
        if tensor is None:
            return self._versions[0] != self._versions[-1]
        has_new_history = type(tensor.grad_fn) is not self._maker
        return has_new_history and compat.version(self._counter) != self._versions[0]


def modified_error(tensor: torch.Tensor, version: int, now: int | None = None) -> RuntimeError:
    """Autograd's own complaint, in words that code written for it will recognise."""
    now = compat.version(tensor) if now is None else now
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{tensor.dtype} {list(tensor.shape)}] is at version {now}; "
        f"expected version {version} instead. Change a clone, or wait until after the backward."
    )


def has_users_hook(tensor: torch.Tensor) -> bool:
    """Whether it is a leaf with a hook that may make a new gradient from the one that it gets."""
    hooks = compat.tensor_hooks(tensor)
    return bool(hooks and tensor.is_leaf and any(map(is_users, hooks.values())))


def is_users(hook: Any) -> bool:
    """Libraries put hooks on all outputs, only to learn that the backward has begun."""
    hook = inspect.unwrap(hook)
    package = str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]
    return package not in ("autoremat", "deepspeed", "torch", "lightning", "lightning_fabric")


def _later_outputs(outputs: Sequence[torch.Tensor], wanted: list[int]) -> dict[int, list[int]]:
    """For each output that others are computed from, those others."""
    starts: dict[Any, int] = {}
    for index in wanted:
        starts[outputs[index].grad_fn] = starts.get(outputs[index].grad_fn, 0) | 1 << index
    nodes = functions([outputs[index] for index in wanted])
    by_edge: dict[tuple[Any, int], int] = {}
    for node in sorted(nodes, key=compat.sequence_number, reverse=True):
        for edge in node.next_functions:
            by_edge[edge] = by_edge.get(edge, 0) | starts.get(node, 0)
            starts[edge[0]] = starts.get(edge[0], 0) | starts.get(node, 0)
    masks = {i: by_edge.get((outputs[i].grad_fn, outputs[i].output_nr), 0) for i in wanted}
    return {i: [j for j in wanted if mask >> j & 1] for i, mask in masks.items() if mask}
