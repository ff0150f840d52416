"""What an operator will allocate and cost, asked before it runs.

The probes that price a graph answer here too, but nothing is timed, as a step must not wait for its
device. Results and times are estimated. The first call of a kind is measured on its real operands,
for its workspace, and calls within a factor of two of that one's sizes are scaled from it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from autoremat import compat
from autoremat.compat import OpOverload, live
from autoremat.devices import Device, randomness
from autoremat.devices.estimate import estimate
from autoremat.ir import operators
from autoremat.ir.spec import Call, Operand, Outcome, Result, Spec, leaves, substitute
from autoremat.runtime.tape.notes import dense_parts
from autoremat.values.errors import CaptureError

_MOST_KNOWN = 1 << 16
_GROWING = ("resize_", "resize_as_")
_ONCE = frozenset({"miopen_rnn", "_cudnn_init_dropout_state", "_sparse_mm_reduce_impl"})
"""They change state that their schemas do not mention, or ask which operands need gradients."""
_RECURRENT_COPIES, _RECURRENT_BYTES = 16, 1 << 16
"""A recurrent layer returns its gates and states in a buffer that its meta kernel leaves empty."""
_IN_PLACE = frozenset({"bernoulli_", "copy_", "fill_", "normal_", "uniform_", "zero_"})
"""Like elementwise operators, these have no workspace that is worth a copy of their operand."""
_COMPARISONS = "allclose", "equal"
"""They return no tensor, and make several on the way."""
_IGNORED = frozenset({"record_stream", "is_pinned", "_record_function_exit"})


class Traits(NamedTuple):
    """What the tape has to know of an operator, whatever its arguments."""

    is_free: bool = False
    """It allocates nothing and changes no data."""
    writes: bool = False
    draws: bool = False
    is_repeatable: bool = False
    needs_grad_mode: bool = False
    is_blank: bool = False
    """Its results hold no data yet."""
    exposes: bool = False
    """It may write to any operand, now or later."""
    minds_modes: bool = False
    reshapes: bool = False
    """It changes no data, and yet its operand's version goes up."""
    chooses: bool = False
    is_heavy: bool = False
    """It multiplies matrices, with a kernel that torch's settings choose."""


@functools.cache
def traits(op: Any) -> Traits:
    if not isinstance(op, OpOverload):  # Such as cond, which runs Python of its own.
        return Traits()
    name, is_aten = operators.name(op), op.namespace == "aten"
    resizes = name in (*_GROWING, "set_")
    is_view = operators.is_view(op) or operators.has_tag(op, torch.Tag.inplace_view)
    is_free = (is_view and not resizes and name != "lift_fresh") or name in _IGNORED
    is_shared = operators.is_collective(op) or op.namespace in ("fsdp", "symm_mem")
    return Traits(
        is_free=is_free or op.namespace in ("profiler", "prim"),
        writes=operators.may_write(op) and name != "set_",
        draws=not is_aten or operators.has_tag(op, torch.Tag.nondeterministic_seeded),
        is_repeatable=not (is_shared or resizes or is_view or name in _ONCE),
        needs_grad_mode=operators.needs_grad_mode(op),
        is_blank=is_aten and "empty" in name,
        exposes=resizes or op.namespace == "c10d",
        minds_modes=is_aten and name in operators.MODE_SENSITIVE,
        reshapes=operators.has_tag(op, torch.Tag.inplace_view) and name != "detach_",
        chooses=operators.chooses(op),
        is_heavy=op.overloadpacket in flop_registry or name.startswith("_scaled_dot_product"),
    )


def only_reshapes(op: Any, call: Any, device: Device) -> bool:
    """Whether it is a resize that needs no more memory."""
    return operators.name(op) in _GROWING and from_shapes(op, call, device)[0] == 0


class Demand(NamedTuple):
    """The bytes and the time of one call."""

    made: int
    workspace: int
    seconds: float
    is_guess: bool
    """Whether other values in its operands could make more."""


known: collections.OrderedDict[object, Demand] = collections.OrderedDict()
_tried: dict[object, tuple[list[int], int, int]] = {}


@compat.real_tensors()
@torch.no_grad()
def demand(
    op: Any, call: Any, key: object, device: Device, make_room: Callable[[int], None]
) -> Demand:
    """Work it out, and keep it in `known` under `key`, which has all of the call but its data.

    `call` is the arguments and the keywords. `make_room` hears what a trial might take.
    """
    dense = dense_parts(call)
    sizes = [_extent(tensor) for tensor in dense]
    made, seconds = from_shapes(op, call, device)
    guess = 2 * sum(sizes) if made is None else made
    family = op, device, compat.kernel_settings(), repr(substitute(call, object, _size_class))
    can_try = traits(op).is_repeatable and op.namespace == "aten" and not traits(op).is_blank
    state = device.replay_bytes * traits(op).draws
    compares = operators.name(op) in _COMPARISONS
    if family not in _tried and can_try and (made != 0 or traits(op).writes or compares):
        is_light = operators.has_tag(op, torch.Tag.pointwise) and len({t.dtype for t in dense}) < 2
        is_light |= operators.name(op) in _IN_PLACE
        is_recurrent = operators.name(op) in ("mkldnn_rnn_layer", "_cudnn_rnn")
        hidden = (_RECURRENT_COPIES * guess + _RECURRENT_BYTES) * is_recurrent
        make_room((guess if is_light else 2 * (guess + sum(sizes))) + hidden + state)
        _tried[family] = [*sizes, guess], *_measured(op, call, device, made)
    then, made_then, workspace = _tried.get(family, ([*sizes, guess], guess, 0))
    scale = max(now / max(old, 1) for now, old in zip([*sizes, guess], then, strict=True))
    is_guess = made is None
    if made is None or made_then > then[-1]:  # The meta kernel left something out.
        made = max(made or 0, math.ceil(made_then * scale))
    workspace = max(math.ceil(workspace * scale), state)
    if operators.name(op) == "nonzero":  # Its next data may have no zero.
        made, workspace = 0, workspace + torch.int64.itemsize * dense[0].numel() * dense[0].dim()
    seconds = seconds or device.prices.traffic(sum(sizes) + made)
    found = known[key] = Demand(made, workspace, seconds, is_guess)
    if len(known) > _MOST_KNOWN:
        known.popitem(last=False)
    return found


def from_shapes(op: Any, call: Any, device: Device) -> tuple[int | None, float]:
    """The bytes of its new results, and its seconds, if shapes tell them."""
    if not traits(op).is_repeatable and operators.name(op) not in _GROWING:
        return None if operators.name(op) in _ONCE else 0, 0
    if not compat.schema(op).returns or operators.has_tag(op, torch.Tag.data_dependent_output):
        return 0, 0
    args, kwargs = substitute(call, torch.Generator, lambda _: None)
    args = substitute(args, torch.device, lambda _: "meta")
    try:
        described = _described(op, args, kwargs)
        if not described.operands:
            described = _described(op, args, kwargs | {"device": device.place})
        outcome = estimate(described, device.prices, device.place)
    except Exception:  # No meta kernel, no dense operands, or what the real kernel will refuse too.
        return None, 0
    return _made(described, outcome, device), outcome.seconds


def _measured(op: Any, call: Any, device: Device, expected: int | None) -> tuple[int, int]:
    """The bytes of its results and of its workspace. Nothing that it does lasts."""
    if traits(op).writes:
        if operators.has_tag(op, torch.Tag.pointwise) or operators.name(op) in _IN_PLACE:
            return 0, 0
        targets = leaves(operators.written(op, *call), torch.Tensor)
        twins = {id(target): target.clone() for target in targets}
        call = substitute(call, torch.Tensor, lambda t: twins.get(id(t), t))
    args, kwargs = call
    # A probe copies the generator's state, which a CUDA graph forbids, and for which a call with
    # smaller results has no room.
    if expected is not None and expected >= device.replay_bytes and not compat.in_cuda_graph():
        with contextlib.suppress(CaptureError):  # It resizes an operand, or a result is sparse.
            outcome = device.glance(described := _described(op, args, kwargs))
            return _made(described, outcome, device), outcome.workspace
    made: list[int] = []

    def run() -> object:
        with torch.set_grad_enabled(traits(op).needs_grad_mode):
            returned = op(*args, **kwargs)
        made.extend(device.footprint(s.nbytes()) for s in _storages(returned) - _storages(call))
        return returned

    generator = next(leaves(call, torch.Generator), None) or device.generator()
    with contextlib.ExitStack() as stack:
        for source in (generator, torch.default_generator) if traits(op).draws else ():
            stack.enter_context(randomness.kept(source))
        workspace = device.scratch(run)
    return sum(made), workspace


def _described(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """With its real operands, so that a probe allocates no stand-ins for them."""
    numbers: dict[torch.UntypedStorage, int] = {}

    def operand(tensor: torch.Tensor) -> Operand:
        spec = Spec.of(tensor)
        number = numbers.setdefault(tensor.untyped_storage(), len(numbers))
        return Operand(spec, number, written=False, value=lambda: tensor)

    args, kwargs = substitute((tuple(args), kwargs), torch.Tensor, operand)
    return Call(op, tuple(args), kwargs, traits(op).needs_grad_mode)


def _made(call: Call, outcome: Outcome, device: Device) -> int:
    """The bytes of the new storages, and of the operands that have grown, as with `out=`."""
    extents = [operand.spec.extent for operand in call.operands]
    return sum(
        device.footprint(result.nbytes)
        for result in leaves(outcome.returns, Result)
        if result.sibling is None
        and (
            result.operand is None
            or result.spec.extent - result.spec.offset > extents[result.operand]
        )
    )


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {part.untyped_storage() for part in dense_parts(tree)}


def _extent(tensor: torch.Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def _size_class(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        is_plain = isinstance(leaf, bool | str | torch.dtype | torch.memory_format)
        return leaf.bit_length() if type(leaf) is int else leaf if is_plain else type(leaf)
    if not live.is_dense(leaf):
        return leaf.layout, [_size_class(part) for part in live.parts(leaf)]
    order = sorted(range(leaf.dim()), key=leaf.stride)
    return leaf.dtype, [size.bit_length() for size in leaf.shape], order, leaf.is_contiguous()
