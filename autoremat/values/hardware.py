"""GPUs described by their data-sheet figures."""

from __future__ import annotations

import difflib
import math
from dataclasses import dataclass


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

    def __post_init__(self) -> None:
        for field in ("flops", "bandwidth", "fp32_flops", "memory", "link"):
            value = getattr(self, field)
            if value is None and field in ("fp32_flops", "memory"):
                continue
            if (
                isinstance(value, bool)
                or not isinstance(value, int | float)
                or not 0 < value < math.inf
            ):
                raise ValueError(f"Hardware({field}=) must be a positive number, not {value!r}")


_KNOWN = {
    name: Hardware(
        name=name, flops=flops, fp32_flops=fp32, bandwidth=bandwidth, memory=memory, link=link
    )
    for name, flops, fp32, bandwidth, memory, link in (
        ("a100", 312e12, 19.5e12, 2039e9, 80 * 2**30, 25e9),
        ("h100", 989e12, 67e12, 3350e9, 80 * 2**30, 55e9),
        ("h200", 989e12, 67e12, 4800e9, 141 * 2**30, 55e9),
        ("l4", 121e12, 30.3e12, 300e9, 24e9, 25e9),
        ("rtx4090", 165e12, 82.6e12, 1008e9, 24 * 2**30, 25e9),
    )
}


def find(hardware: str | Hardware) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    if not isinstance(hardware, str):
        raise TypeError(f"hardware= takes a GPU's name or a Hardware, not {hardware!r}")
    name = "".join(filter(str.isalnum, hardware.lower())).removeprefix("nvidia")
    if name not in _KNOWN:
        near = "".join(f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, _KNOWN, 1))
        raise ValueError(
            f"Unknown GPU {hardware!r}.{near} The known ones are {', '.join(_KNOWN)}. "
            "For another, pass autoremat.Hardware(flops=..., bandwidth=...)."
        )
    return _KNOWN[name]
