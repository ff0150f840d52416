"""What is on the device besides the step, for the budgets that count it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autoremat import devices
from autoremat.compat import dtensors, live
from autoremat.devices import Device, randomness
from autoremat.devices.sampling import Sampler
from autoremat.ir.spec import Probe, leaves
from autoremat.planning.options import Options
from autoremat.values.budgets import BudgetError
from autoremat.values.text import format_bytes

_CROWDED = 2 / 3
_MARGIN = 0.1
"""The share of free memory that "auto" leaves for fragmentation and for the libraries."""
_NEAR = 0.85
"""A plan for this share of what is free is not worth making again."""
_PROBE_SIDE = 64


def gradient_bytes(model: nn.Module, device: Device) -> int:
    """The gradients that earlier micro-batches have left."""
    return _bytes((p.grad for p in model.parameters() if p.grad is not None), device)


def total_bytes(model: nn.Module, optimizer: torch.optim.Optimizer | None, device: Device) -> int:
    """Weights, buffers, gradients and optimizer state, including state yet to be made."""
    state = [] if optimizer is None else leaves(dict(optimizer.state), torch.Tensor)
    present = _bytes((*model.parameters(), *model.buffers(), *_scales(model), *state), device)
    return present + gradient_bytes(model, device) + _future_state(optimizer, device)


def free_bytes(optimizer: torch.optim.Optimizer | None, device: Device, taken: int = 0) -> int:
    """What a step can use, less the margin and the optimizer state yet to be made."""
    return int((device.free_bytes() - taken) * (1 - _MARGIN)) - _future_state(optimizer, device)


def steady_free_bytes(
    optimizer: torch.optim.Optimizer | None, device: Device, earlier: list[int]
) -> int:
    """As `free_bytes`, but one of the `earlier` answers if that is near, or else added to them.

    Other allocations come and go between steps, and each new answer means planning again.
    """
    free, future = device.free_bytes(), _future_state(optimizer, device)
    wanted, most = int(free * (1 - _MARGIN)) - future, free * (1 - _MARGIN / 2) - future
    near = [nbytes for nbytes in earlier if wanted * _NEAR <= nbytes <= most]
    if not near and wanted > 0:
        earlier.append(wanted)
    return max(near, default=wanted)


def check_fits(peak: int, device: Device) -> None:
    """Refuse a step that is bound to run out of memory. The host can swap, and so may try."""
    if device.is_host or device.is_estimate or peak <= (free := device.free_bytes(with_gaps=True)):
        return
    raise BudgetError(
        f"The planned step needs {format_bytes(peak)}, but only {format_bytes(free)} is free on "
        f'{device.name}. Give a budget that is free, such as "auto", or use a smaller batch.',
        peak,
    )


def mind_fragments(nbytes: int, device: Device) -> None:
    """A step that takes most of what is free cannot afford the allocator's gaps."""
    if not device.is_host and nbytes > _CROWDED * device.free_bytes():
        device.stop_fragmenting()


def prepare(model: nn.Module) -> None:
    """Have the libraries of the model's devices allocate now, when no step is charged for it."""
    for place in {weight.device for weight in model.parameters()}:
        devices.of(place).settle()


def tracing_probe(
    model: nn.Module, options: Options, device: Device, tick: Callable[[], None], is_timed: bool
) -> Probe:
    """Measures the traced operators, within the budget. Unless `is_timed`, times may be scaled."""
    if device.is_estimate:
        return device.probe(tick)
    kind, room = options.limit.kind, None
    if kind == "auto":
        device.stop_fragmenting()  # First, as it changes what is charged.
        device.prepare()
        room = free_bytes(None, device)
    elif kind in ("bytes", "total"):
        held = total_bytes(model, options.optimizer, device) if kind == "total" else 0
        mind_fragments(int(options.limit.amount) - held, device)
        room = min(int(options.limit.amount) - held - device.prepare(), free_bytes(None, device))
    return Sampler(device.probe(tick, is_resized=not is_timed), device, room, not options.exact)


def _scales(model: nn.Module) -> Iterator[torch.Tensor]:
    """bitsandbytes keeps those of its quantized weights outside the parameters and buffers."""
    found: list[Any] = [getattr(weight, "quant_state", None) for weight in model.parameters()]
    found += [getattr(state, "state2", None) for state in found if state is not None]
    yield from (state.absmax for state in found if hasattr(state, "absmax"))
    owners = (*model.parameters(), *(vars(module).get("state") for module in model.modules()))
    yield from leaves([getattr(owner, "SCB", None) for owner in owners], torch.Tensor)


def _bytes(tensors: Iterable[torch.Tensor], device: Device) -> int:
    here = (dtensors.local(t) for t in tensors if t.device == device.place or t.is_meta)
    parts = (part for tensor in here for part in _parts(tensor))
    storages = {id(storage): storage for storage in (t.untyped_storage() for t in parts)}
    return sum(device.footprint(storage.nbytes()) for storage in storages.values())


def _parts(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    return (tensor,) if tensor.layout == torch.strided else live.parts(tensor)


def _future_state(optimizer: torch.optim.Optimizer | None, device: Device) -> int:
    if optimizer is None:
        return 0
    optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it
    total = 0
    for group in optimizer.param_groups:
        probes: dict[object, tuple[int, list[torch.Tensor]]] = {}
        for weight in group["params"]:
            if not weight.requires_grad or optimizer.state.get(weight) or not weight.numel():
                continue
            # A weight without data costs nothing whole, and not all state grows in proportion.
            side = max(weight.shape, default=0) if weight.is_meta else _PROBE_SIDE
            key = tuple(min(size, side) for size in weight.shape), weight.dtype
            if key not in probes:
                probes[key] = _state_of_probe(optimizer, group, *key, device, weight.is_meta)
            (numel, state), held = probes[key], dtensors.local(weight).numel()
            for tensor in state:
                nbytes = -(-tensor.nbytes * held // numel) if tensor.dim() else tensor.nbytes
                total += device.footprint(nbytes)
    return total


def _state_of_probe(
    optimizer: torch.optim.Optimizer,
    group: dict[str, Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: Device,
    is_meta: bool = False,
) -> tuple[int, list[torch.Tensor]]:
    """Step a twin of the optimizer on one small weight, and return its size and its state."""
    weight = nn.Parameter(
        torch.ones(shape, dtype=dtype, device="meta" if is_meta else device.place)
    )
    weight.grad = torch.ones_like(weight)
    twin = object.__new__(type(optimizer))
    vars(twin).update(
        {k: type(v)() if k.endswith("hooks") else v for k, v in vars(optimizer).items()}
    )
    twin.state = collections.defaultdict(dict)
    twin.param_groups = [{**group, "params": [weight]}]
    try:
        with randomness.kept(device.generator()), _ReadsOne() if is_meta else nullcontext():
            type(optimizer).step(twin)
    except Exception as error:
        if is_meta:
            small = tuple(min(size, _PROBE_SIDE) for size in shape)
            return _state_of_probe(optimizer, group, small, dtype, device)
        raise ValueError(
            f"Cannot tell how much state {type(optimizer).__name__} will make ({error}). "
            "Give the budget in bytes for the step alone, and leave out optimizer=."
        ) from error
    state = leaves(dict(twin.state), torch.Tensor)
    return weight.numel(), [
        tensor for tensor in state if tensor.device in (device.place, weight.device)
    ]


class _ReadsOne(TorchFunctionMode):
    """Lets an optimizer read a norm of a weight that has no data."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_read = func is torch.Tensor.item and args[0].is_meta
        return 1.0 if is_read else func(*args, **(kwargs or {}))
