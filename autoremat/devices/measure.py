"""Runs each distinct operator call once on the real device, alone, to learn what it does.

Layouts, workspace and use of the generator are read off the real kernel, because fake kernels
get all three wrong now and then. Only one call's operands exist at a time.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.devices import randomness
from autoremat.ir import operators
from autoremat.ir.spec import Call, Operand, Outcome, Result, describe_results, leaves
from autoremat.values.errors import CaptureError

if TYPE_CHECKING:
    from autoremat.devices.device import Device

_TIMING_SECONDS = 0.015
"""A call is repeated for about this long, and at least once after its warm-up."""
_MOST_REPEATS = 7
_PATTERN = 4099
"""Synthetic operands repeat this many random numbers, as drawing them all would take longer."""


def measure(call: Call, device: Device) -> Outcome:
    """Run `call` on stand-ins for its operands. Workspace is counted on `device`."""
    generator = randomness.generator_of(call)
    with compat.real_tensors(), torch.set_grad_enabled(call.grad_mode), randomness.kept(generator):
        try:
            return _measure(call, device, generator, integers=0)
        except RuntimeError as error:
            # Zero is valid as an index or a length, but not as a divisor.
            if "ZeroDivisionError" not in str(error):
                raise
        return _measure(call, device, generator, integers=1)


def measure_workspace(call: Call, device: Device) -> int:
    """Only the workspace, which on the CPU takes a single run."""
    with (
        compat.real_tensors(),
        torch.set_grad_enabled(call.grad_mode),
        randomness.kept(randomness.generator_of(call)),
    ):
        divides = operators.has_tag(call.op, torch.Tag.pointwise)
        tensors = stand_ins(call.operands, integers=int(divides))
        args, kwargs = call.bind(tensors)
        returns = []

        def run() -> None:
            returns.append(describe_results(call.op(*args, **kwargs), tensors))

        if not device.is_host:
            run()
        return max(device.peak(run) - _made(returns[0], device), 0)


def _made(returns: Any, device: Device) -> int:
    fresh = [r for r in leaves(returns, Result) if r.operand is None and r.sibling is None]
    return sum(device.footprint(r.nbytes) for r in fresh if r.spec.device == device.place)


def _measure(call: Call, device: Device, generator: torch.Generator, integers: int) -> Outcome:
    tensors = stand_ins(call.operands, integers)
    args, kwargs = call.bind(tensors)
    run = functools.partial(call.op, *args, **kwargs)
    state = randomness.fingerprint(generator)
    shapes = [tensor.shape for tensor in tensors]
    returns = describe_results(run(), tensors)
    if shapes != [tensor.shape for tensor in tensors]:
        raise CaptureError(f"calls {call.op}, which resizes one of its inputs")
    random = operators.may_draw(call) or state != randomness.fingerprint(generator)
    made = _made(returns, device)
    seconds, peak = time_and_peak(run, device, call)
    extra = max(peak - made, 0)

    reusable = []
    for index in operators.overwritable(call, returns):
        assert isinstance(call.op, OpOverload)
        if call.operands[index].value is not None:
            tensors[index] = tensors[index].clone()
            args, kwargs = call.bind(tensors)
            run = functools.partial(call.op, *args, **kwargs)
        variant = operators.overwriting(call.op, args, kwargs, tensors[index])
        if variant is None:
            continue
        in_place = functools.partial(variant[0], *args, **variant[1])
        if not torch.equal(run(), in_place()):
            continue
        needed = device.peak(in_place)
        # Some variants only compute the result as usual and then copy it.
        if needed < made:
            reusable.append(index)
            extra = max(extra, needed)
    return Outcome(returns, seconds, extra, random, tuple(reusable))


def time_and_peak(
    run: Callable[[], object], device: Device, call: Call | None = None
) -> tuple[float, int]:
    """The median seconds and the peak bytes of `run`, which has been run before."""
    times: list[float] = []
    peak = device.peak(lambda: times.append(device.seconds(call, run)))
    while sum(times) < _TIMING_SECONDS and len(times) < _MOST_REPEATS:
        times.append(device.seconds(call, run))
    return statistics.median_low(times), peak


def stand_ins(operands: Sequence[Operand], integers: int = 0) -> list[torch.Tensor]:
    """Real tensors for `operands`, sharing memory as they do."""
    extents: dict[tuple[int, torch.dtype], int] = {}
    for operand in operands:
        if operand.value is None:
            key = operand.storage, operand.spec.dtype
            extents[key] = max(extents.get(key, 0), operand.spec.extent)
    flats: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    tensors = []
    for operand in operands:
        spec, key = operand.spec, (operand.storage, operand.spec.dtype)
        if operand.value is not None:
            tensors.append(operand.value())
            continue
        if key not in flats:
            flats[key] = torch.empty(extents[key], dtype=spec.dtype, device=spec.device)
            _fill(flats[key], integers)
        tensors.append(spec.view_of(flats[key]))
    return tensors


def _fill(flat: torch.Tensor, integers: int) -> None:
    if not (flat.is_floating_point() or flat.is_complex()):
        flat.fill_(integers)
        return
    # Values inside (0, 1) are valid as probabilities, logarithms and divisors alike.
    count = min(len(flat), _PATTERN)
    pattern = torch.empty(count, dtype=torch.float32, device="cpu")
    pattern = pattern.uniform_(0.1, 0.9, generator=torch.Generator()).to(flat.device)
    whole = len(flat) - len(flat) % max(count, 1)
    flat[:whole].view(whole // max(count, 1), count).copy_(pattern)
    flat[whole:].copy_(pattern[: len(flat) - whole])
