"""Runs each distinct operator call once on the real device, alone, to learn what it does.

Layouts, workspace and use of the generator are read off the real kernel, because fake kernels
get all three wrong now and then. Only one call's operands exist at a time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.devices import beside, randomness, stand_ins
from autoremat.ir import operators
from autoremat.ir.spec import Call, Outcome, Result, describe_results, leaves
from autoremat.values.budgets import BudgetError, parse
from autoremat.values.errors import CaptureError
from autoremat.values.text import format_bytes

if TYPE_CHECKING:
    from autoremat.devices.device import Device

_TIMINGS = ((3, 0.1), (7, 0.015))
"""A call is timed until, for each pair, it has run so many times or for so many seconds."""
_FOR_FINDERS = ' A batch-size finder takes this for "CUDA out of memory."'


class OutOfMemoryBudgetError(BudgetError, torch.OutOfMemoryError):
    """A smaller batch may fit. Batch-size finders know that by its type, or by words in it."""

    def __init__(self, message: str, minimum: int) -> None:
        super().__init__(message.replace(_FOR_FINDERS, "") + _FOR_FINDERS, minimum)


OutOfMemoryBudgetError.__name__ = BudgetError.__name__  # The one name that users know it by.


def glance(call: Call, device: Device) -> Outcome:
    """Run `call` once on stand-ins for its operands, without waiting for it or timing it."""
    with _alone(call, device):
        return _started(call, device)[1]


def measure(call: Call, device: Device) -> Outcome:
    """As `glance`, with the time and the operands that the result can be written over."""
    with _alone(call, device):
        tensors, outcome = _started(call, device)
        seconds = least_seconds(_bound(call, tensors), device, call)
        in_place = {
            index: _in_place(call, device, tensors, index)
            for index in operators.overwritable(call, outcome.returns)
        }
    # A variant that needs as much as the result saves nothing.
    made = sum(device.footprint(result.nbytes) for result in leaves(outcome.returns, Result))
    reusable = {index: need for index, (need, _) in in_place.items() if need < made}
    workspace = int(max([outcome.workspace, *reusable.values()]))
    least = min([seconds, *(in_place[index][1] for index in reusable)])
    return dataclasses.replace(
        outcome,
        seconds=seconds,
        workspace=workspace,
        reusable=(*reusable,),
        saved_in_place=1 - least / seconds if seconds else 0.0,
    )


@contextlib.contextmanager
def _alone(call: Call, device: Device) -> Iterator[None]:
    generator = randomness.generator_of(call)
    with compat.real_tensors(), torch.set_grad_enabled(call.grad_mode):
        saved = randomness.save(generator)
        try:
            yield
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # They hold the stand-ins.
            raise _full(call, device, error) from error
        finally:
            if randomness.has_moved(generator, saved):
                generator.set_state(saved.get_state())


def _full(call: Call, device: Device, error: Exception) -> OutOfMemoryBudgetError:
    operands, free = stand_ins.allocated_bytes(call), device.free_bytes()
    asked = re.search(r"Tried to allocate ([\d.]+ [KMG]iB)", str(error))
    needed = max(operands, int(parse(asked[1]).amount) if asked else 0, free + 1)
    return OutOfMemoryBudgetError(
        f"The step cannot fit on {device.name}: {operators.name(call.op)} alone needs at least "
        f"{format_bytes(needed)}, and {format_bytes(free)} is free. Use a smaller batch or shorter "
        "inputs, or free other tensors.",
        needed,
    )


def _bound(call: Call, tensors: Sequence[torch.Tensor]) -> Callable[[], Any]:
    args, kwargs = call.bind(tensors)
    return functools.partial(call.op, *args, **kwargs)


def _started(
    call: Call, device: Device, divides: bool = False
) -> tuple[list[torch.Tensor], Outcome]:
    tensors = stand_ins.of_call(call, divides)
    try:
        outcome = _first_run(call, device, tensors)
        results = leaves(outcome.returns, Result)
        made = sum(r.nbytes for r in results if r.operand is None and r.sibling is None)
        beside.current().took(stand_ins.peak(call, made + outcome.workspace))
        return tensors, outcome
    except RuntimeError as error:
        if divides or "ZeroDivisionError" not in str(error):
            raise
    del tensors
    return _started(call, device, divides=True)  # A custom operator, whose name did not say so.


def _first_run(call: Call, device: Device, tensors: Sequence[torch.Tensor]) -> Outcome:
    generator, run = randomness.generator_of(call), _bound(call, tensors)
    saved, shapes = randomness.save(generator), [tensor.shape for tensor in tensors]
    returns = []

    def described() -> object:
        returned = run()
        returns.append(describe_results(returned, tensors))
        return returned

    def after_tuning() -> int:
        run()
        return device.scratch(described)

    if device.is_tuned(call):
        # A rerun happens on the backward's thread, which must not search in the middle of a step.
        workspace = max(device.on_both_threads(after_tuning))
    else:
        workspace = device.on_thread_of(call, lambda: device.scratch(described))
    if shapes != [tensor.shape for tensor in tensors]:
        raise CaptureError(f"calls {call.op}, which resizes one of its inputs")
    random = operators.may_draw(call) or randomness.has_moved(generator, saved)
    return Outcome(returns[0], workspace=workspace, random=random)


def _in_place(
    call: Call, device: Device, tensors: list[torch.Tensor], index: int
) -> tuple[float, float]:
    """The bytes and seconds of writing the result over an operand; infinite if the bits differ."""
    assert isinstance(call.op, OpOverload)
    variant = operators.overwriting(call.op, *call.bind(tensors), tensors[index])
    # One that torch has generated computes the result as usual, and then copies it.
    if variant is None or operators.has_tag(variant[0], torch.Tag.generated):
        return math.inf, math.inf
    if call.operands[index].value is not None or call.operands[index].resident is not None:
        tensors[index] = tensors[index].clone()
    args, kwargs = call.bind(tensors)
    variant = operators.overwriting(call.op, args, kwargs, tensors[index])
    assert variant is not None
    in_place = functools.partial(variant[0], *args, **variant[1])
    if not torch.equal(call.op(*args, **kwargs), in_place()):
        return math.inf, math.inf
    need = device.scratch(in_place)
    if not tensors[index].is_floating_point():  # Integers could drift to a zero divisor.
        return need, math.inf
    # Once only, since each run moves the values further towards slow ones, such as subnormals.
    return need, device.seconds(call, in_place)


def least_seconds(run: Callable[[], object], device: Device, call: Call | None = None) -> float:
    """`run` has been run before. The least time counts: other work on the machine only ever adds,
    and one bad timing would stand for every layer, and stay in the cache."""
    times = [device.seconds(call, run)]
    while any(len(times) < count and sum(times) < seconds for count, seconds in _TIMINGS):
        times.append(device.seconds(call, run))
    return min(times)
