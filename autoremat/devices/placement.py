"""Which device a step runs on."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from autoremat import devices
from autoremat.ir.spec import leaves


def device_of(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], meta_ok: bool = False
) -> torch.device:
    """The device that the budget is for, or the first of several."""
    return places_of(model, args, kwargs, meta_ok)[0]


def in_use() -> list[devices.Device]:
    """The devices that a budget is for, where there is no model to ask."""
    places = [place for kind in devices.KINDS.values() for place in kind.in_use()]
    return [devices.of(place) for place in places or [devices.HOST]]


def places_of(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], meta_ok: bool = False
) -> list[torch.device]:
    for name, module in model.named_modules():
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():  # type: ignore[misc]
            raise ValueError(
                f"The lazy module {name!r} has no weights yet, so its memory cannot be planned. "
                "Call the model once under torch.no_grad() first."
            )
    given = leaves((args, kwargs), torch.Tensor)
    places = {t.device for t in itertools.chain(model.parameters(), model.buffers(), given)}
    if torch.device("meta") in places and not meta_ok:
        raise ValueError(
            "The model or its inputs are on the meta device, where nothing can be run or measured. "
            'Load the weights, or ask for an estimate: autoremat.plan(..., hardware="h100").'
        )
    accelerators = sorted(places - {devices.HOST, torch.device("meta")}, key=str)
    if not accelerators:
        return [devices.HOST]
    if not all(place.type == accelerators[0].type in devices.KINDS for place in accelerators):
        raise ValueError(
            f"A budget covers the CPU or CUDA devices, but this call uses "
            f"{', '.join(map(str, accelerators))}. Move the model and its inputs."
        )
    return accelerators
