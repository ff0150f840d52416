"""Runs a segment alone, on stand-ins for what it takes, for its time and its peak."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoremat import compat, devices
from autoremat.compat.compiling import Compiled
from autoremat.devices import stand_ins
from autoremat.devices.measure import least_seconds
from autoremat.ir.spec import Operand, Resident, Spec
from autoremat.ir.symbols import Sizes
from autoremat.passes.emit.segments import Segment


@contextlib.contextmanager
def _for_real() -> Iterator[None]:
    with compat.real_tensors(), torch.no_grad():
        yield


@dataclass(frozen=True)
class Trial:
    """What the stand-ins of one step's segments are made from."""

    sizes: Sizes
    resident: Mapping[str, Resident | None]
    """By name, how to borrow each of the step's inputs that is there anyway."""

    @_for_real()
    def has_fresh_results(self, segment: Segment, code: Compiled) -> bool:
        """This is the code's first run, in which Triton tunes its kernels."""
        given = self._given(segment)
        return _are_apart([*given[: len(segment.takes)], *code([*given])])

    @_for_real()
    def seconds(self, segment: Segment, code: Compiled) -> float:
        given = self._given(segment)
        return least_seconds(lambda: code([*given]), self._device(segment))

    @_for_real()
    def plain_seconds(self, segment: Segment) -> float:
        """On PyTorch's own kernels."""
        module, tensors = fx.GraphModule({}, segment.graph), self._stand_ins(segment)
        given = *tensors, *(int(self.sizes.evaluate(size)) for size in segment.sizes)
        return least_seconds(lambda: module.forward(*given), self._device(segment))

    @_for_real()
    def peak(self, segment: Segment, code: Compiled) -> int | None:
        """Above what is held as it starts. None unless its results are as traced."""
        given: list[Any] = []
        is_sound: list[bool] = []

        def setup() -> object:
            """Returns what is to outlast the segment, which frees the rest as it goes."""
            given.extend(self._given(segment))
            named = zip(segment.takes, given, strict=False)
            return [tensor for name, tensor in named if name not in segment.dying]

        def work() -> object:
            made = code(given)
            is_sound.extend(map(_is_as_traced, made, self.sizes.of([*segment.gives.values()])))
            return made

        peak = self._device(segment).peak(work, setup=setup)
        return peak if all(is_sound) else None

    def _given(self, segment: Segment) -> list[Any]:
        return [*self._stand_ins(segment), *(value for _, value in self.sizes.values)]

    def _stand_ins(self, segment: Segment) -> list[torch.Tensor]:
        operands = [
            Operand(spec, index, name in segment.written, resident=self.resident.get(name))
            for index, (name, spec) in enumerate(self.sizes.of(segment.takes).items())
        ]
        return stand_ins.of(operands, integers=1)

    def _device(self, segment: Segment) -> devices.Device:
        return devices.of([*segment.takes.values(), *segment.gives.values()][0].device)


def _are_apart(tensors: Sequence[torch.Tensor]) -> bool:
    return len({id(tensor.untyped_storage()) for tensor in tensors}) == len(tensors)


def _is_as_traced(result: torch.Tensor, spec: Spec) -> bool:
    return (
        spec.same_layout(Spec.of(result))
        and result.dtype == spec.dtype
        and not result.storage_offset()
        and result.untyped_storage().nbytes() <= spec.extent * spec.dtype.itemsize
    )
