"""Remembers what each operator call was measured to do, in memory and on disk."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from autoremat import cache, compat
from autoremat.devices import links
from autoremat.devices.estimate import on_meta
from autoremat.devices.measure import glance, measure
from autoremat.ir import collectives, operators
from autoremat.ir.spec import Call, Layout, Operand, Outcome, Probe, Result, Spec, substitute

if TYPE_CHECKING:
    from autoremat.devices.device import Device

_OUTCOMES: dict[str, Outcome] = {}
_GLANCES: dict[str, Outcome] = {}
_MOST_GLANCES = 1 << 12
_MOST_TIMED = 32
_NEAR = math.log(6)
"""Kernels are taken to behave alike on sizes that are within this factor of each other."""


class _Timed(NamedTuple):
    """A call that has been measured, which stands for others of its family."""

    sizes: tuple[int, ...]
    gaps: list[tuple[int, ...]]
    """The strides of its operands that have gaps."""
    work: float
    outcome: Outcome

    def distance(self, sizes: tuple[int, ...], work: float) -> tuple[int, float]:
        """How many sizes differ, and the logarithm of the largest factor between two."""
        pairs = [*zip(self.sizes, sizes, strict=False), (self.work, work)]
        apart = [abs(math.log(max(own, 1) / max(other, 1))) for own, other in pairs]
        return sum(map(bool, apart)), max(apart)


_FAMILIES: dict[str, collections.deque[_Timed]] = collections.defaultdict(
    lambda: collections.deque(maxlen=_MOST_TIMED)
)
"""By a call's signature without its sizes, the latest first."""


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
        family = _FAMILIES[context_of(runner) + _without_sizes(call)]
        if is_resized and family:
            own[key] = own.get(key) or _scaled(glanced(runner, call), call, _nearest(call, family))
            return own[key]
        # Another process may have tuned its way to another kernel.
        is_lasting = is_stable and not runner.is_tuned(call)
        stored = cache.load("costs", key) if is_lasting else None
        known[key] = measure(call, runner) if stored is None else _decode(stored)
        if stored is None and is_lasting:
            cache.store("costs", key, _encode(known[key]))
        family.appendleft(_Timed(_sizes(call), _gaps(call), work(call), known[key]))
        return known[key]

    return probe


def recalling(device: Device) -> Callable[[Call], Outcome | None]:
    """What a call does, with its time scaled, if that is known without running anything."""
    context_of = functools.cache(machine)

    def recall(call: Call) -> Outcome | None:
        if getattr(call.op, "namespace", None) != "aten":
            return None
        context = context_of(device.running(call))
        if not (family := _FAMILIES.get(context + _without_sizes(call))):
            return None
        timed, outcome = _nearest(call, family), _GLANCES.get(context + call.signature)
        if outcome is None and timed.distance(_sizes(call), work(call))[1] <= _NEAR:
            outcome = _inferred(call, timed)
        return _OUTCOMES.get(context + call.signature) or (
            outcome and _scaled(outcome, call, timed)
        )

    return recall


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
        return substitute(argument, Operand, layout_of)

    def layout_of(operand: Operand) -> object:
        spec, layout = operand.spec, Layout.of(operand.spec)
        traits = layout.order, layout.expanded, layout.strides is None, operand.storage
        return spec._replace(shape=len(spec.shape), stride=traits, offset=0)  # type: ignore[arg-type]

    named = {name: describe(argument) for name, argument in call.kwargs.items()}
    return f"{call.op}{[*map(describe, call.args)]}{named}"


def _sizes(call: Call) -> tuple[int, ...]:
    return tuple(size for operand in call.operands for size in operand.spec.shape)


def _gaps(call: Call) -> list[tuple[int, ...]]:
    return [strides for operand in call.operands if (strides := Layout.of(operand.spec).strides)]


def _nearest(call: Call, family: Iterable[_Timed]) -> _Timed:
    sizes, own = _sizes(call), work(call)
    return min(family, key=lambda timed: timed.distance(sizes, own))


def _scaled(outcome: Outcome, call: Call, timed: _Timed) -> Outcome:
    reusable = set(operators.overwritable(call, outcome.returns)) & {*timed.outcome.reusable}
    return dataclasses.replace(
        outcome,
        seconds=timed.outcome.seconds * work(call) / timed.work,
        reusable=(*sorted(reusable),),
        saved_in_place=timed.outcome.saved_in_place,
    )


def _inferred(call: Call, timed: _Timed) -> Outcome | None:
    """Without running it, if it needs no workspace and its result is laid out as that one's."""
    like = timed.outcome
    if not isinstance(like.returns, Result) or operators.may_use_workspace(call, like):
        return None
    if "mm" in operators.name(call.op) and _gaps(call) != timed.gaps:
        return None  # Whether a product copies such an operand depends on its very strides.
    try:
        found = _result(call, like.returns)
    except Exception:  # The real kernel will say what is wrong, if anything is.
        return None
    if found.operand is None:
        layout = Layout.of(like.returns.spec)
        if Layout.of(found.spec) != layout or found.spec.dtype != like.returns.spec.dtype:
            return None
        spec = found.spec._replace(stride=layout.strides_for(found.spec.shape))
        found = dataclasses.replace(found, spec=spec)
    return dataclasses.replace(like, returns=found)


def _result(call: Call, like: Result) -> Result:
    """By its meta kernel, which for an elementwise call is slow Python.

    Row-major operands give a row-major result. For others its layout may depend on the sizes.
    """
    specs = [operand.spec for operand in call.operands]
    is_row_major = all(spec.stride == spec.contiguous().stride for spec in specs)
    is_new = like.operand is None and "memory_format" not in call.kwargs
    if not (is_new and is_row_major and operators.has_tag(call.op, torch.Tag.pointwise)):
        return on_meta(call, like.spec.device)[2]  # type: ignore[no-any-return]
    spec = like.spec.contiguous(np.broadcast_shapes(*(spec.shape for spec in specs)))
    return Result(spec, spec.nbytes)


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
