"""Finds a graph's inputs in a later call, and checks that the graph is valid for them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autoremat import compat
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture.exits import has_users_hook
from autoremat.passes.capture.python.state import Lookup, Snapshot
from autoremat.passes.capture.tracer import Tracer
from autoremat.values.errors import CaptureError


@dataclass(frozen=True)
class Binding:
    """One call's values for a graph's placeholders."""

    tensors: Sequence[torch.Tensor]
    sizes: Sizes
    objects: Lookup


class Signature:
    def __init__(self, tracer: Tracer, before: Snapshot) -> None:
        """`before` is the state that the traced call started from."""
        self._symbols = symbols = tracer.symbols
        self._names = [node.name for node in tracer.inputs]
        tensors = list(tracer.inputs.values())
        numbers = map(before.number, tensors)
        # A tensor that the snapshot does not reach, such as a literal, is a constant.
        self._sources = [t if n is None else n for t, n in zip(tensors, numbers, strict=True)]
        self._specs = {
            p: symbols.specs[n] for p, n in enumerate(tracer.inputs) if n in symbols.specs
        }
        self._traits = self._traits_of(tensors)
        self._guards_hold = tracer.slicer.checker(tracer.expected)
        self._reads_data = not tracer.slicer.needed(tracer.expected).isdisjoint(tracer.inputs)
        self._verdicts: dict[Sizes, bool] = {}
        """Of guards on tensors made from sizes alone, for which a step need not wait again."""
        self._allows = functools.cache(symbols.allows)
        _check_generators(tracer, before)

    def bind(self, now: Lookup) -> Binding | None:
        """None if a guard trips. `now` must have the key that the traced call had."""
        tensors = self.tensors(now)
        if self._traits_of(tensors) != self._traits:
            return None
        sizes = self._symbols.bind([*self._specs.values()], [tensors[p] for p in self._specs])
        if sizes is None or not self._allows(sizes):
            return None
        holds = self._verdicts.get(sizes)
        if holds is None:
            given = dict(zip(self._names, tensors, strict=True))
            holds = self._guards_hold(given | self._symbols.arguments(sizes))
            if not (self._reads_data or compat.in_cuda_graph()):
                self._verdicts[sizes] = holds
        return Binding(tensors, sizes, now) if holds else None

    def tensors(self, now: Lookup) -> list[torch.Tensor]:
        return [now(source) if isinstance(source, int) else source for source in self._sources]

    def forget_checks(self) -> None:
        """A new backward pass may have added guards on the sizes."""
        self._allows.cache_clear()

    def _traits_of(self, tensors: Sequence[torch.Tensor]) -> list[tuple[Any, ...]]:
        return [
            (
                tensor.layout != torch.strided or position in self._specs or tensor.stride(),
                position in self._specs or tensor.shape,
                tensor.layout,
                tensor.dtype,
                tensor.device,
                tensor.requires_grad,
                tensor.is_leaf,
                compat.grad_dtype(tensor),
                tensor.is_conj(),
                tensor.is_neg(),
                has_users_hook(tensor),
            )
            for position, tensor in enumerate(tensors)
        ]


def _check_generators(tracer: Tracer, before: Snapshot) -> None:
    known = [thing for thing in before.all_objects() if isinstance(thing, torch.Generator)]
    ids = set(map(compat.generator_id, (*known, torch.default_generator)))
    for node, generator in tracer.generators.items():
        if compat.generator_id(generator) not in ids:
            raise CaptureError(
                "draws from a generator that it makes itself",
                "Make the generator outside the forward.",
                tracer.origins[next(iter(node.users))],
            )
