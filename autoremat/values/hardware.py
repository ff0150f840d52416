"""GPUs described by their data-sheet figures."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

from autoremat.values.text import suggestion


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A CUDA device to estimate for. The figures are peaks, as a data sheet gives them."""

    flops: float
    """Dense 16-bit matrix operations per second."""
    bandwidth: float
    """Bytes per second of device memory."""
    fp32_flops: float | None = None
    """Without tensor cores. A sixteenth of `flops` if not given."""
    memory: float | None = None
    """Bytes of device memory. Only the "auto" budget needs it."""
    name: str = "custom GPU"
    link: float = 25e9
    """Bytes per second each way to the host, as copies reach it. The default is PCIe 4's."""
    capability: float = 8.0
    """CUDA's compute capability. Below 8 there is no flash attention, and bfloat16 is slow."""
    interconnect: float | None = None
    """Bytes per second each way to the host's other cards, in collectives. Or else `link`."""

    def __post_init__(self) -> None:
        optional = "fp32_flops", "memory", "interconnect"
        for field in ("flops", "bandwidth", "link", "capability", *optional):
            value = getattr(self, field)
            if value is None and field in optional:
                continue
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not (is_number and 0 < value < math.inf):
                raise ValueError(f"Hardware({field}=) must be a positive number, not {value!r}")


_COLUMNS = "flops", "fp32_flops", "bandwidth", "memory", "link", "capability", "interconnect"
_CARDS: dict[str, tuple[Any, ...]] = {
    "a10": (125e12, 31.2e12, 600e9, 24e9, 25e9, 8.6, None),
    "a100": (312e12, 19.5e12, 2039e9, 80 * 2**30, 25e9, 8.0, 240e9),
    "b200": (2250e12, 75e12, 7700e9, 180 * 2**30, 55e9, 10.0, 720e9),
    "h100": (989e12, 67e12, 3350e9, 80 * 2**30, 55e9, 9.0, 360e9),
    "h200": (989e12, 67e12, 4800e9, 141 * 2**30, 55e9, 9.0, 360e9),
    "l4": (121e12, 30.3e12, 300e9, 24e9, 25e9, 8.9, None),
    "l40s": (362e12, 91.6e12, 864e9, 48e9, 25e9, 8.9, None),
    "rtx4090": (165e12, 82.6e12, 1008e9, 24 * 2**30, 25e9, 8.9, None),
    "rtx5090": (209.5e12, 104.8e12, 1792e9, 32 * 2**30, 55e9, 12.0, None),
    "t4": (65e12, 8.1e12, 320e9, 16e9, 12e9, 7.5, None),
}
"""The interconnect is assumed: four fifths of the data sheet's NVLink figure for one direction."""
KNOWN = {n: Hardware(name=n, **dict(zip(_COLUMNS, row, strict=True))) for n, row in _CARDS.items()}


def like(product_name: str, capability: float) -> Hardware:
    """The known card that a driver's name stands for, or else one of the nearest generation."""
    words = re.findall(r"[a-z]*\d+s?", product_name.lower().replace("rtx ", "rtx"))
    named = next((KNOWN[word] for word in words if word in KNOWN), None)
    return named or min(KNOWN.values(), key=lambda card: abs(card.capability - capability))


def find(hardware: str | Hardware) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    if not isinstance(hardware, str):
        raise TypeError(f"hardware= takes a GPU's name or a Hardware, not {hardware!r}")
    name = "".join(filter(str.isalnum, hardware.lower())).removeprefix("nvidia")
    if name not in KNOWN:
        raise ValueError(
            f"Unknown GPU {hardware!r}.{suggestion(name, KNOWN)} "
            f"The known ones are {', '.join(KNOWN)}. "
            "For another, pass autoremat.Hardware(flops=..., bandwidth=...), or on the command "
            "line the nearest one and --gpu-memory."
        )
    return KNOWN[name]
