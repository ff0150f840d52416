"""Remembers what each operator call was measured to do, in memory and on disk."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from autoremat import cache, compat
from autoremat.devices import links
from autoremat.devices.measure import measure, measure_workspace
from autoremat.ir import collectives
from autoremat.ir.spec import Call, Outcome, Probe, Result, Spec, substitute

if TYPE_CHECKING:
    from autoremat.devices.device import Device

_OUTCOMES: dict[str, Outcome] = {}
_WORKSPACES: dict[str, int] = {}


def measuring(device: Device, tick: Callable[[], None]) -> Probe:
    """A probe that runs on `device` each call that it has not seen."""
    context = machine(device)
    own: dict[str, Outcome] = {}

    def probe(call: Call) -> Outcome:
        tick()
        if collectives.is_blocking(call.op):
            return links.outcome(call, device)
        key = context + call.signature
        # A custom operator can be redefined with nothing in the key to show for it.
        is_stable = getattr(call.op, "namespace", None) in ("aten", "autoremat")
        known = _OUTCOMES if is_stable else own
        if key not in known:
            stored = cache.load("costs", key) if is_stable else None
            known[key] = measure(call, device) if stored is None else _decode(stored)
            if stored is None and is_stable:
                cache.store("costs", key, _encode(known[key]))
        return known[key]

    return probe


def workspace(device: Device, call: Call) -> int:
    key = machine(device) + call.signature
    if key not in _WORKSPACES:
        _WORKSPACES[key] = measure_workspace(call, device)
    return _WORKSPACES[key]


def machine(device: Device) -> str:
    """Everything besides the call that its time, workspace and layout depend on."""
    software = (
        torch.__version__,
        compat.kernel_settings(),
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    )
    return f"{device.place}{device.identity()}{software}{cache.directory()}"


def _encode(outcome: Outcome) -> dict[str, Any]:
    def result(result: Result) -> dict[str, Any]:
        dtype = str(result.spec.dtype).removeprefix("torch.")
        spec = result.spec._asdict() | {"dtype": dtype, "device": str(result.spec.device)}
        return vars(result) | {"spec": spec}

    returns = substitute(outcome.returns, Result, result)
    return vars(outcome) | {"returns": returns, "tuple": isinstance(returns, tuple)}


def _decode(stored: dict[str, Any]) -> Outcome:
    def returned(item: Any) -> Any:
        if isinstance(item, list):
            return [returned(part) for part in item]
        if not isinstance(item, dict):
            return item
        spec = Spec(**item["spec"])
        spec = spec._replace(
            shape=tuple(spec.shape),
            stride=tuple(spec.stride),
            dtype=getattr(torch, str(spec.dtype)),
            device=torch.device(spec.device),
        )
        return dataclasses.replace(Result(**item), spec=spec)

    is_tuple = stored.pop("tuple")
    outcome = Outcome(**stored)
    returns = returned(outcome.returns)
    return dataclasses.replace(
        outcome, returns=tuple(returns) if is_tuple else returns, reusable=tuple(outcome.reusable)
    )
