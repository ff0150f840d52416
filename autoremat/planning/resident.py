"""What is on the device besides the step, for the budgets that count it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from autoremat import devices
from autoremat.compat import dtensors, live
from autoremat.devices import Device, costs
from autoremat.devices.homes import residents
from autoremat.devices.parked import is_parked
from autoremat.devices.sampling import Sampler
from autoremat.ir.spec import Probe, leaves
from autoremat.planning.optimizers import future_state, unwrapped
from autoremat.planning.options import Options
from autoremat.values.budgets import BudgetError
from autoremat.values.text import format_bytes

_CROWDED = 0.4
"""Above this share of the free memory, a step of large tensors may fail on the gaps it leaves."""
_MARGIN = 0.1
"""The share of free memory that "auto" leaves for fragmentation and for the libraries."""
_PAGES = 320 << 20
"""On a card it leaves up to twice that to reach this. Memory is mapped in pages of 20 MiB."""
_LEAST_PARTS = 8
"""Tiles by heads or samples may bring "min" down to one part in so many of an operator's need."""
_NEAR = 0.85
"""A plan for this share of what is free is not worth making again."""


def gradient_bytes(model: nn.Module, device: Device) -> int:
    """The gradients that earlier micro-batches have left."""
    return _bytes((p.grad for p in model.parameters() if p.grad is not None), device)


def total_bytes(model: nn.Module, optimizer: torch.optim.Optimizer | None, device: Device) -> int:
    """Weights, buffers, gradients and optimizer state, including state yet to be made."""
    state = [] if optimizer is None else leaves(dict(unwrapped(optimizer).state), torch.Tensor)
    present = _bytes((*model.parameters(), *model.buffers(), *_scales(model), *state), device)
    return present + gradient_bytes(model, device) + future_state(optimizer, device)


def free_bytes(optimizer: torch.optim.Optimizer | None, device: Device, taken: int = 0) -> int:
    """What a step can use, less the margin and the optimizer state yet to be made."""
    free = _free(device) - taken
    return free - _margin(free, device) - future_state(optimizer, device)


def steady_free_bytes(
    optimizer: torch.optim.Optimizer | None, device: Device, earlier: list[int]
) -> int:
    """As `free_bytes`, but one of the `earlier` answers if that is near, or else added to them.

    Other allocations come and go between steps, and each new answer means planning again.
    """
    free, future = _free(device), future_state(optimizer, device)
    wanted = free - _margin(free, device) - future
    most = wanted + free * _MARGIN / 2
    near = [nbytes for nbytes in earlier if wanted * _NEAR <= nbytes <= most]
    if not near and wanted > 0:
        earlier.append(wanted)
    return max(near, default=wanted)


def check_fits(peak: int, device: Device) -> None:
    """Refuse a step that is bound to run out of memory. The host can swap, and so may try."""
    if device.is_host or device.is_estimate or peak <= (free := _free(device, with_gaps=True)):
        return
    raise BudgetError(
        f"The planned step needs {format_bytes(peak)}, but only {format_bytes(free)} is free on "
        f'{device.name}. Give a budget that is free, such as "auto", or use a smaller batch.',
        peak,
    )


def advice(model: nn.Module, device: Device, lacking: int) -> list[str]:
    """If the frozen weights take more than is `lacking`."""
    frozen = _bytes((w for w in model.parameters() if not w.requires_grad and w.dim() > 1), device)
    words = f"Frozen weights take {format_bytes(frozen)}, which autoremat.park or --park moves out."
    return [words] if frozen > max(lacking, 0) else []


def _free(device: Device, with_gaps: bool = False) -> int:
    """The parked weights that stay on the device are part of a step's own bytes."""
    return device.free_bytes(with_gaps) + residents(device.place).nbytes


def mind_fragments(nbytes: int, device: Device) -> None:
    """A step that takes most of what is free cannot afford the allocator's gaps."""
    if not device.is_host and nbytes > _CROWDED * device.free_bytes():
        device.stop_fragmenting()


def prepare(model: nn.Module) -> None:
    """Have the libraries of the model's devices allocate now, when no step is charged for it."""
    for place in {weight.device for weight in model.parameters()}:
        devices.of(place).settle()


def tracing_probe(
    model: nn.Module,
    options: Options,
    device: Device,
    tick: Callable[[], None],
    is_timed: bool,
    is_brief: bool,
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
    parts = _LEAST_PARTS if options.limit.kind == "min" and not options.exact else 1
    probe = device.probe(tick, is_resized=not is_timed)
    recall = (lambda _: None) if is_timed else costs.recalling(device)
    return Sampler(probe, device, room, not options.exact, parts, recall, is_brief)


def _margin(free: int, device: Device) -> int:
    return int(min(max(_MARGIN * free, 0 if device.is_host else _PAGES), 2 * _MARGIN * free))


def _scales(model: nn.Module) -> Iterator[torch.Tensor]:
    """bitsandbytes keeps those of its quantized weights outside the parameters and buffers."""
    found: list[Any] = [getattr(weight, "quant_state", None) for weight in model.parameters()]
    found += [getattr(state, "state2", None) for state in found if state is not None]
    yield from (state.absmax for state in found if hasattr(state, "absmax"))
    owners = (*model.parameters(), *(vars(module).get("state") for module in model.modules()))
    yield from leaves([getattr(owner, "SCB", None) for owner in owners], torch.Tensor)


def _bytes(tensors: Iterable[torch.Tensor], device: Device) -> int:
    tensors = (tensor for tensor in tensors if not is_parked(tensor))
    here = (dtensors.local(t) for t in tensors if t.device == device.place or t.is_meta)
    parts = (part for t in here for part in ((t,) if t.layout == torch.strided else live.parts(t)))
    storages = {id(storage): storage for storage in (t.untyped_storage() for t in parts)}
    return sum(device.footprint(storage.nbytes()) for storage in storages.values())
