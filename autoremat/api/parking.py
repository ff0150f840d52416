"""`park`: moves a model to a device, but for its frozen weights, which stay in host memory."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from autoremat import compat, devices
from autoremat.compat import dtensors, live, wrappers
from autoremat.devices.parked import is_parked, send_home
from autoremat.ir.spec import Spec
from autoremat.values.budgets import BudgetError
from autoremat.values.offload import Offload
from autoremat.values.text import format_bytes

Model = TypeVar("Model", bound=nn.Module)


def park(
    model: Model, device: str | int | torch.device, *, folder: str | os.PathLike[str] | None = None
) -> Model:
    """Use in place of `model.to(device)`, once the weights that are not trained have been frozen.

    Frozen matrices stay in host memory and look as if they had moved. Under a budget, the plan
    decides which of them are on the device when. Without one, each is fetched as it is used.

    Args:
        device: A CUDA device, or the CPU. "meta" is for an estimate with `plan`.
        folder: Where the weights of a model on the CPU are kept, in a file without a name.

    Returns:
        The same model.

    Raises:
        BudgetError: The host or the folder has no room for the weights. Nothing has moved.
        ValueError: The model is sharded, or has frozen weights that cannot be parked.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"park takes a torch.nn.Module, not a {type(model).__name__}.")
    place = torch.empty(0, device=device).device
    weights = _frozen(model, place)
    if place.type == "meta":
        for weight in (*weights, *_scales(weights)):
            vars(weight)["is_parked"] = True
        return model
    if folder is not None and not os.path.isdir(folder):
        raise FileNotFoundError(
            f"Cannot park in {os.fspath(folder)!r}, which is not a folder. Create it, or leave "
            "folder= out to use the temporary one."
        )
    if weights:
        _send_home(weights, place, folder)
    return model.to(place)


def moving_with_park(move: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `move`, a method of modules that can move one to the training device."""
    place, dtype = compat.move_target(move.__name__, *args, **kwargs)
    if place is not None and place.type == devices.training_kind():
        place = torch.empty(0, device=place).device
        if weights := _frozen(move(model, dtype) if dtype else model, place):
            _send_home(weights, place, None)
    return move(model, *args, **kwargs)


def _frozen(model: nn.Module, place: torch.device) -> list[Any]:
    """The weights to park. A vector is not worth a copy, and cuDNN needs an RNN's in one block."""
    is_sharded = any(map(wrappers.gathers_weights, model.modules())) or any(
        dtensors.is_distributed(weight) or hasattr(weight, "ds_id") for weight in model.parameters()
    )
    if is_sharded:
        raise ValueError(
            "park cannot be used with FSDP, ZeRO-3 or tensor parallelism: they keep each rank's "
            "shard of a weight themselves, and gather it for use. Use their own CPU offload, or "
            "park under DDP."
        )
    found, recurrent = [], (m for m in model.modules() if isinstance(m, nn.RNNBase))
    unfit = {id(weight) for module in recurrent for weight in module.parameters()}
    unfit |= _overlapping([*model.parameters(), *model.buffers()])
    for name, weight in model.named_parameters():
        if is_parked(weight) and weight.device != place:
            raise ValueError(
                f"{name!r} is parked for {weight.device}, and cannot be for {place} too."
            )
        if weight.is_meta != (place.type == "meta"):
            raise ValueError(
                f"{name!r} is on {weight.device}. Load the weights on the CPU, or for an estimate "
                'make the model on the meta device and call park(model, "meta").'
            )
        is_small = weight.dim() < 2 or not weight.numel()
        if weight.requires_grad or is_parked(weight) or is_small or id(weight) in unfit:
            continue
        is_known = (
            getattr(weight, "plain", type(weight)) is nn.Parameter
            or type(weight).__name__ == "Params4bit"
        )
        if not (is_known and compat.is_plain(weight) and weight.layout is torch.strided):
            raise ValueError(
                f"{name!r} is a {type(weight).__name__} or is sparse, and cannot be parked. Use "
                "plain weights, or bitsandbytes' 4-bit ones."
            )
        found.append(weight)
    return found


def _overlapping(tensors: list[Any]) -> set[int]:
    """The ids of those that share memory with another, and so have to see its writes."""
    real = (t for t in tensors if not (t.is_meta or is_parked(t)) and live.is_dense(t))
    spans = sorted((t.data_ptr(), Spec.of(t).extent * t.itemsize, id(t)) for t in real)
    found, end, last = set(), 0, 0
    for start, size, key in spans:
        found |= {key, last} if start < end else set()
        end, last = max((end, last), (start + size, key))
    return found


def _scales(weights: list[Any]) -> list[torch.Tensor]:
    """Those of bitsandbytes take up to an eighth as much as their weights."""
    states = (getattr(weight, "quant_state", None) for weight in weights)
    return [state.absmax for state in states if state is not None]


def _send_home(weights: list[Any], place: torch.device, folder: Any) -> None:
    device = devices.of(place)
    folder = os.fspath(folder or tempfile.gettempdir()) if device.is_host else folder
    shelf = device.pool(Offload(folder=folder))
    moving = (
        w for w in (*weights, *_scales(weights)) if device.is_host or w.device != devices.HOST
    )
    if (needed := sum(weight.nbytes for weight in moving)) > shelf.capacity:
        where = f"The folder {folder!r}" if device.is_host else "Host memory"
        raise BudgetError(
            f"{where} has room for {format_bytes(shelf.capacity)}, and the frozen weights take "
            f"{format_bytes(needed)}. Make room there, or quantize them.",
            needed,
        )
    shelf.expect(sum(weight.nbytes for weight in weights) - needed)
    for weight in weights:
        if not getattr(weight, "bnb_quantized", True):
            weight.to(place)  # Which quantizes it.
        for tensor in (t for t in (weight, *_scales([weight])) if not is_parked(t)):
            send_home(tensor, shelf)
        if getattr(weight, "quant_state", None) is not None:
            weight.quant_state.to(place)
