"""Computes a value that Python reads before the rest of its step is known, and so before any plan.

The calls so far run one by one and save nothing for a backward pass. Only what Python holds is
kept, for the next read to start from. The step's plan then runs them all again.
"""

from __future__ import annotations

import collections
from typing import Any

import torch

from autoremat.devices import Device
from autoremat.passes.capture.piece import Ref, TorchCall, replay
from autoremat.stream.pending import OpenPiece


class Preview:
    """The values of one open piece's tensors, as of its latest read."""

    def __init__(self) -> None:
        self.values: dict[Ref, torch.Tensor] = {}
        self._done = 0

    def need(self, piece: OpenPiece, device: Device) -> int | None:
        """The most bytes that `run` would add. None if the calls must not run twice."""
        calls = piece.calls[self._done :]
        is_once = any(call.signature.is_shared or call.signature.chooses for call in calls)
        is_repeatable = not is_once and min(piece.written(), default=0) >= 0
        return plain_peak(piece, device, self._done) if is_repeatable else None

    def run(self, piece: OpenPiece) -> None:
        calls, self._done = piece.calls[self._done :], len(piece.calls)
        used, held = {ref for call in calls for ref in call.operands}, piece.held().keys()
        values = {ref: x for ref, x in self.values.items() if ref in used or ref in held}
        values, self.values = values | piece.input_values(), {}
        generators = {generator for call in calls for generator in call.signature.generators}
        # Gradients stay on, since some functions pick their kernels by that.
        nothing_saved = torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing)
        with piece.running_ahead(generators), nothing_saved:
            self.values = replay(calls, values, piece.extras, held, make=_without_cached_casts)


def plain_peak(piece: OpenPiece, device: Device, start: int = 0) -> int:
    """The most bytes that the calls from `start` on add, if they save nothing for a backward."""
    calls, owners = piece.calls[start:], piece.storages()
    last = {owners.get(r, r): n for n, c in enumerate(calls) for r in (*c.results, *c.operands)}
    last |= {owners.get(ref, ref): len(calls) for ref in piece.held()}
    peak = alive = 0
    freed: collections.Counter[int] = collections.Counter()
    for n, call in enumerate(calls):
        made = {r: piece.kinds[r].spec.nbytes for r in call.results if r not in owners}
        passing = max(call.signature.nbytes - sum(made.values()), 0)
        for ref, nbytes in made.items():
            alive += device.footprint(nbytes)
            freed[last[ref]] += device.footprint(nbytes)
        peak = max(peak, alive + device.footprint(passing))
        alive -= freed[n]
    return peak


def _nothing(_: Any) -> Any:
    return None


def _without_cached_casts(call: TorchCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return call.signature.func(*args, **kwargs)
    finally:
        torch.clear_autocast_cache()
