"""Answers for the hardware: bytes, times and generators."""

from __future__ import annotations

import torch

from autoremat.devices.absent import Absent
from autoremat.devices.cpu import Cpu
from autoremat.devices.cuda import Cuda
from autoremat.devices.device import HOST, Device
from autoremat.values.hardware import Hardware

__all__ = ["HOST", "KINDS", "Device", "of", "training_kind"]

KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}


def of(place: torch.device, hardware: Hardware | None = None) -> Device:
    """The device of the tensors at `place`, or the `hardware` that they stand in for."""
    if hardware is not None:
        return Absent(place, hardware)
    return KINDS.get(place.type, Cpu)(place)


def training_kind() -> str:
    """The type of device that a script trains on here."""
    return "cuda" if torch.cuda.is_available() else "cpu"
