"""Remembers what each operator call was measured to do, in memory and on disk."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from autoremat import cache, compat
from autoremat.devices import links
from autoremat.devices.measure import glance, measure
from autoremat.ir import collectives, operators
from autoremat.ir.spec import Call, Layout, Operand, Outcome, Probe, Result, Spec, substitute

if TYPE_CHECKING:
    from autoremat.devices.device import Device

_OUTCOMES: dict[str, Outcome] = {}
_GLANCES: dict[str, Outcome] = {}
_MOST_GLANCES = 1 << 12
_LIKE: dict[str, tuple[float, Outcome]] = {}
"""By a call's signature without its sizes, the work and the outcome of the latest one timed."""


def measuring(device: Device, tick: Callable[[], None], is_resized: bool) -> Probe:
    """A probe that runs on `device` each call that it has not seen."""
    context_of = functools.cache(machine)
    own: dict[str, Outcome] = {}

    def probe(call: Call) -> Outcome:
        tick()
        if collectives.is_blocking(call.op):
            return links.outcome(call, device)
        runner = device.running(call)
        key = context_of(runner) + call.signature
        # A custom operator can be redefined with nothing in the key to show for it.
        is_stable = getattr(call.op, "namespace", None) in ("aten", "autoremat")
        known = _OUTCOMES if is_stable else own
        if key in known:
            return known[key]
        family = context_of(runner) + _without_sizes(call)
        if is_resized and family in _LIKE:
            own[key] = own.get(key) or _scaled(glanced(runner, call), call, *_LIKE[family])
            return own[key]
        # Another process may have tuned its way to another kernel.
        is_lasting = is_stable and not runner.is_tuned(call)
        stored = cache.load("costs", key) if is_lasting else None
        known[key] = measure(call, runner) if stored is None else _decode(stored)
        if stored is None and is_lasting:
            cache.store("costs", key, _encode(known[key]))
        _LIKE[family] = work(call), known[key]
        return known[key]

    return probe


def glanced(device: Device, call: Call) -> Outcome:
    runner = device.running(call)
    key = machine(runner) + call.signature
    if key not in _GLANCES:
        if len(_GLANCES) >= _MOST_GLANCES:
            del _GLANCES[next(iter(_GLANCES))]
        _GLANCES[key] = glance(call, runner)
    return _GLANCES[key]


def work(call: Call) -> float:
    """A number that the call's time is about proportional to, as the batch's sizes change."""
    name, specs = operators.name(call.op), [operand.spec for operand in call.operands]
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        return max(specs[-2].numel * specs[-1].shape[-1], 1)
    if "attention" in name and len(specs) > 2 and len(specs[2].shape) > 2:
        return max(specs[0].numel * specs[2].shape[-2], 1)
    specs = [operand.spec for operand in call.operands if operand.resident is None]
    if "cross_entropy" in name:
        specs = [spec for spec in specs if not spec.dtype.is_floating_point]
    made = (math.prod(sizes) for sizes in call.args if not specs and _is_sizes(sizes))
    return max(sum(spec.numel for spec in specs) + sum(made), 1)


def _is_sizes(argument: object) -> bool:
    return isinstance(argument, list | tuple) and all(type(size) is int for size in argument)


def _without_sizes(call: Call) -> str:
    """The chunk of a fused loss head is kept: it is a plain number, and not one of ATen's."""
    is_aten = getattr(call.op, "namespace", None) == "aten"

    def describe(argument: object) -> object:
        if _is_sizes(argument) or (is_aten and type(argument) is int):
            return "size"
        return substitute(argument, Operand, lambda o: (o.spec.dtype, Layout.of(o.spec).order))

    return f"{call.op}{[*map(describe, call.args)]}{call.kwargs}"


def _scaled(outcome: Outcome, call: Call, timed_work: float, timed: Outcome) -> Outcome:
    reusable = set(operators.overwritable(call, outcome.returns)).intersection(timed.reusable)
    seconds = timed.seconds * work(call) / timed_work
    return dataclasses.replace(
        outcome, seconds=seconds, reusable=(*sorted(reusable),), saved_in_place=timed.saved_in_place
    )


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
