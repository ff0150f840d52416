"""The captures of one module, and the search for the one that is valid for a call."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat.passes import compat
from autoremat.passes.capture import Capture, Request, autocast_state
from autoremat.passes.errors import CaptureError, Origin
from autoremat.passes.spec import Probe, leaves
from autoremat.passes.state import Reads, Snapshot

_MOST_CAPTURES = 64
"""Kept for one module. The one used longest ago goes first."""


@dataclass(frozen=True)
class Match:
    capture: Capture
    inputs: list[torch.Tensor]
    snapshot: Snapshot


class Region:
    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        outputs: Collection[str | int] | None = None,
    ) -> None:
        self.module, self.forward, self._outputs = module, forward, outputs
        self._reads = Reads()
        self._captures: collections.OrderedDict[Capture, object] = collections.OrderedDict()
        self._model_snapshot: Snapshot | None = None
        self._model_key: tuple[object, ...] = ()

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Match | None:
        """A capture whose every guard holds for this call."""
        key, snapshot = self._key(self._request(args, kwargs))
        for capture, captured_key in reversed(self._captures.items()):
            inputs = capture.inputs(snapshot) if captured_key == key else None
            if inputs is not None:
                self._captures.move_to_end(capture)
                return Match(capture, inputs, snapshot)
        return None

    def capture(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], probe: Probe, device: torch.device
    ) -> Match:
        request = self._request(args, kwargs)
        self._model_snapshot = None
        capture = Capture(request, self._reads, probe, device)
        key, snapshot = self._key(request)
        inputs = capture.inputs(snapshot)
        if inputs is None:
            raise CaptureError("reads values that differ between two runs", "", Origin())
        self._captures[capture] = key
        if len(self._captures) > _MOST_CAPTURES:
            self._captures.popitem(last=False)
        return Match(capture, inputs, snapshot)

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        return Request(self.module, self.forward, args, kwargs, self._outputs)

    def _key(self, request: Request) -> tuple[object, Snapshot]:
        if self._model_snapshot is None or not self._model_snapshot.is_current():
            self._model_snapshot = request.model_snapshot(self._reads)
            key = tuple(self._model_snapshot.key)
            # Reusing an equal key makes later comparisons a test of identity.
            self._model_key = self._model_key if key == self._model_key else key
        snapshot = request.snapshot(self._reads, self._model_snapshot)
        return (_ambient_state(), snapshot.key, self._model_key), snapshot


def device_of(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], meta_ok: bool = False
) -> torch.device:
    """The device that the budget is for."""
    given = leaves((args, kwargs), torch.Tensor)
    devices = {t.device for t in itertools.chain(model.parameters(), model.buffers(), given)}
    if torch.device("meta") in devices and not meta_ok:
        raise ValueError(
            "The model or its inputs are on the meta device, where nothing can be run or measured. "
            'Load the weights, or ask for an estimate: autoremat.plan(..., hardware="h100").'
        )
    accelerators = sorted(devices - {torch.device("cpu"), torch.device("meta")}, key=str)
    if not accelerators:
        return torch.device("cpu")
    if len(accelerators) > 1 or accelerators[0].type != "cuda":
        raise ValueError(
            f"A budget covers the CPU or one CUDA device, but this call uses "
            f"{', '.join(map(str, accelerators))}. Optimize each device's part of the model."
        )
    return accelerators[0]


def _ambient_state() -> tuple[object, ...]:
    return (
        autocast_state(),
        torch.is_autocast_cache_enabled(),
        torch.get_default_device(),
        compat.kernel_settings(),
        compat.attention_settings(),
    )
