"""Remembers what each operator call was measured to do, in memory and on disk."""

from __future__ import annotations

import dataclasses
import functools
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autoremat import cache, compat
from autoremat.devices.estimate import estimate
from autoremat.devices.measure import measure, workspace
from autoremat.ir import collectives
from autoremat.ir.spec import Call, Outcome, Probe, Result, Spec, substitute
from autoremat.values.hardware import Hardware

_OUTCOMES: dict[str, Outcome] = {}
_WORKSPACES: dict[str, int] = {}


def measuring(device: torch.device, tick: Callable[[], None]) -> Probe:
    """A probe that runs on `device` each call that it has not seen."""
    context = machine(device)
    own: dict[str, Outcome] = {}

    def probe(call: Call) -> Outcome:
        tick()
        if collectives.is_blocking(call.op):
            return collectives.outcome(call, device.type)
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


def workspaces(device: torch.device) -> Callable[[Call], int]:
    """As `measuring`, for when only the workspace is wanted."""
    context = machine(device)

    def probe(call: Call) -> int:
        key = context + call.signature
        if key not in _WORKSPACES:
            _WORKSPACES[key] = workspace(call, device)
        return _WORKSPACES[key]

    return probe


def estimating(hardware: Hardware, device: torch.device, tick: Callable[[], None]) -> Probe:
    """A probe that runs nothing, and estimates each call for `hardware`."""
    known: dict[str, Outcome] = {}

    def probe(call: Call) -> Outcome:
        tick()
        if collectives.is_blocking(call.op):
            return collectives.outcome(call, "cuda")
        key = call.signature
        if key not in known:
            known[key] = estimate(call, hardware, device)
        return known[key]

    return probe


def machine(device: torch.device) -> str:
    """Everything besides the call that its time, workspace and layout depend on."""
    software = (
        torch.__version__,
        compat.kernel_settings(),
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    )
    return f"{device}{device_name(device)}{software}{cache.directory()}"


@functools.cache
def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, cuDNN {torch.backends.cudnn.version()}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {torch.backends.cpu.get_cpu_capability()}"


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
