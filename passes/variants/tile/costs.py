"""What a loop costs, from a run of a tile without data in which each call is probed.

A tile's calls are the same at every length and in every layer, so they are measured only once.
"""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.devices import Device
from autoremat.ir import operators
from autoremat.ir.spec import Call, Operand, Outcome, Probe, Result, Spec, leaves, substitute
from autoremat.passes.variants.tile.body import Space
from autoremat.passes.variants.tile.layout import Selection
from autoremat.passes.variants.tile.loops import Loop, Tile, on_meta

_META = torch.device("meta")
PYTHON_SECONDS = 5e-6
"""Assumed for each call that a loop makes, views included, beyond what the probe times."""


def with_loops(probe: Probe, device: Device) -> Probe:
    known: dict[str, Outcome] = {}

    def run(call: Call) -> Outcome:
        if not isinstance(call.op, Loop):
            return probe(call)
        if call.signature not in known:
            known[call.signature] = _price(call.op, call, probe, device)
        return known[call.signature]

    return run


def _price(loop: Loop, call: Call, probe: Probe, device: Device) -> Outcome:
    size, spaces = min(loop.size, loop.body.count), [space for space in loop.body.spaces if space]
    dry, more = DryRun(probe, device, loop.place), [0.0]
    alike = collections.defaultdict(list)
    for tile in loop.tiles():
        alike[tuple(bool(tile.indices(space)) for space in spaces)].append(tile)

    def one_of_each() -> Iterator[Tile]:
        for tiles in alike.values():
            before = dry.seconds
            yield _Fullest(size, tiles[0], dry)
            more[0] += (dry.seconds - before) * (sum(t.stop - t.start for t in tiles) / size - 1)

    with compat.real_tensors(), torch.no_grad():
        inputs = call.bind([dry.stand_in(operand) for operand in call.operands])[0]
        with dry:
            loop.run(inputs, one_of_each(), on_meta)
    returns = [Result(made.spec, made.spec.nbytes) for made in loop.body.outputs]
    made = sum(device.footprint(result.nbytes) for result in returns)
    return Outcome(returns, dry.seconds + more[0], dry.peak - made)


class _Fullest(Tile):
    """Takes at least what any real tile does that has indices in the same spaces as `like`."""

    def __init__(self, size: int, like: Tile, dry: DryRun) -> None:
        super().__init__(0, size, _META)
        self._like, self._dry = like, dry

    def run(self, program: Any, tensors: Sequence[torch.Tensor]) -> None:
        self._dry.add(program.peak, program.seconds)

    def indices(self, space: Space) -> range:
        chosen = (selection.groups * selection.count for selection in space)
        return range(min([self.stop, *chosen]) if self._like.indices(space) else 0)

    def positions(self, space: Space, selection: Selection | None) -> slice | torch.Tensor:
        if selection is None:
            return slice(None)
        chosen = self.indices((*space, selection))
        return self.scattered(chosen, selection, 0) if selection.groups > 1 else slice(len(chosen))


class DryRun(compat.TorchDispatchMode):
    """Meta tensors stand for those on `place`."""

    def __init__(self, probe: Probe, device: Device, place: torch.device) -> None:
        super().__init__()
        self._probe, self._device, self.place = probe, device, place
        self._given: dict[int, Operand] = {}
        self._held = self.peak = 0
        self.seconds = 0.0

    def stand_in(self, operand: Operand) -> torch.Tensor:
        spec = operand.spec
        tensor = spec.view_of(torch.empty(spec.extent, dtype=spec.dtype, device=_META))
        self._given[id(tensor.untyped_storage())] = operand
        return tensor

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.seconds += PYTHON_SECONDS
        args, kwargs = tuple(args), kwargs or {}
        if operators.is_view(func):
            return func(*args, **kwargs)
        if func is torch.ops.aten.empty.memory_format or func is torch.ops.aten.zeros.default:
            # An output. It needs no measuring, which would be new work at each length.
            tensor = func(*args, **kwargs)
            return self._hold(tensor, tensor.nbytes)
        return self.probed(func, args, kwargs)[2]

    def add(self, nbytes: int, seconds: float) -> None:
        """Count something that holds so many bytes for so long."""
        self.peak, self.seconds = max(self.peak, self._held + nbytes), self.seconds + seconds

    def probed(
        self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, Outcome, Any]:
        """The call's signature, its outcome, and what it returns."""
        tensors = list(leaves((args, kwargs), torch.Tensor))
        outcome = self._probe(call := self._call(func, args, kwargs))

        def result(made: Result) -> torch.Tensor:
            if made.operand is not None:
                return tensors[made.operand]
            spec = made.spec
            tensor = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=_META)
            return self._hold(tensor, made.nbytes)

        returned = substitute(outcome.returns, Result, result)
        self.add(outcome.workspace, outcome.seconds)
        return call.signature, outcome, returned

    def _call(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        written = {id(x) for x in leaves(operators.written(op, args, kwargs), torch.Tensor)}
        storages: dict[int, int] = {}

        def argument(leaf: torch.Tensor | torch.device) -> Any:
            if isinstance(leaf, torch.device):
                return self.place
            key = id(leaf.untyped_storage())
            spec = Spec.of(leaf, int(leaf.storage_offset()))._replace(device=self.place)
            return dataclasses.replace(
                self._given.get(key, Operand(spec, 0, False)),
                spec=spec,
                storage=storages.setdefault(key, len(storages)),
                written=id(leaf) in written,
            )

        return Call(op, *substitute((args, kwargs), torch.Tensor | torch.device, argument))

    def _hold(self, tensor: torch.Tensor, nbytes: int) -> torch.Tensor:
        charged = self._device.footprint(nbytes)
        self._held += charged
        self.peak = max(self.peak, self._held)
        weakref.finalize(tensor.untyped_storage(), self._free, charged)
        return tensor

    def _free(self, charged: int) -> None:
        self._held -= charged
