"""How long matrix products, attention and copies take on a card, without running them.

The curves are fitted by benchmarks/fit_prices.py to timings that NVIDIA publishes in
ai-dynamo/aiconfigurator (commit 095f58a, Apache-2.0). Those cover 16-bit products and the forward
of causal attention. The rest is assumed.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from autoremat import compat
from autoremat.values import hardware as cards
from autoremat.values.hardware import Hardware

_LAUNCH_SECONDS = 4e-6
_BACKWARD = 2.5
"""Attention's backward has five products for its forward's two."""


class ProductCurve(NamedTuple):
    """Shares are of the data sheet's peaks."""

    compute: float
    """The share of the FLOPs that a product of a millisecond reaches."""
    throttling: float
    """Its time is its work to this power, since a long one runs at a lower clock."""
    reading: float
    writing: float
    cached_mb: float
    """A much smaller product writes only to the cache."""
    launch_us: float
    loop_us: float
    """What one thread block needs for an inner size of 1,024, and the power of that size."""
    loop_power: float


class AttentionCurve(NamedTuple):
    """The same for attention's forward."""

    compute: float
    """The share of the FLOPs that a long sequence reaches with heads of 128."""
    edge: float
    """Each query costs as much as it would with so many more tokens."""
    head_power: float
    """The time of a smaller head is its size to this power."""
    passes: float
    """Over the keys and values, at the memory's bandwidth."""
    launch_us: float
    loop_ns: float
    """What one thread block needs for each key."""


CURVES: dict[str, tuple[ProductCurve, AttentionCurve]] = {
    "a100": (
        ProductCurve(0.777, 0.981, 0.818, 0.484, 0.817, 0.161, 5.73, 0.136),
        AttentionCurve(0.581, 335, 0.6, 3.65, 23.7, 20),
    ),
    "b200": (
        ProductCurve(0.656, 1.03, 1.01, 0.703, 0.092, 1.78, 1.69, 0.465),
        AttentionCurve(0.585, 748, 0.252, 6.02, 17.7, 10.1),
    ),
    "h100": (
        ProductCurve(0.765, 1.03, 1.05, 0.728, 0.18, 1.47, 2.53, 0.324),
        AttentionCurve(0.692, 810, 0.613, 4.7, 13.4, 9.08),
    ),
    "h200": (
        ProductCurve(0.73, 1.03, 1.07, 0.593, 0.121, 1.33, 2.89, 0.273),
        AttentionCurve(0.685, 801, 0.602, 6.08, 13.2, 9.18),
    ),
    "l40s": (
        ProductCurve(0.561, 1.04, 0.817, 0.607, 53.6, 2.91, 0.216, 0.0188),
        AttentionCurve(0.572, 504, 0.732, 2.4, 6.01, 18.1),
    ),
}


@dataclass(frozen=True)
class Prices:
    """One processor's figures and curves. Each method gives seconds."""

    hardware: Hardware
    products: ProductCurve
    attentions: AttentionCurve
    basis: str = ""
    """A sentence for reports, on where the curves come from."""
    streaming: float = 0.8
    """The share of the bandwidth that other operators reach."""
    overlap: float = 2.0
    """Computing and moving data combine by this norm: 1 adds them up."""
    rows: int = 64
    """A product's rows are padded to a multiple of this."""

    def traffic(self, nbytes: float) -> float:
        """Of an operator that only reads and writes so much."""
        return _LAUNCH_SECONDS + nbytes / (self.hardware.bandwidth * self.streaming)

    def product(self, m: float, n: float, k: float, dtype: torch.dtype, count: int = 1) -> float:
        """Of `count` products of `m` x `k` by `k` x `n` in one kernel."""
        curve, speed = self.products, self.hardware.bandwidth
        flops = 2 * count * math.ceil(m / self.rows) * self.rows * n * k
        computing = 1e-3 * (1e3 * flops / self._peak(dtype)) ** curve.throttling / curve.compute
        read, written = count * (m + n) * k * dtype.itemsize, count * m * n * dtype.itemsize
        written *= (read + written) / max(read + written + 1e6 * curve.cached_mb, 1)
        moving = (read / curve.reading + written / curve.writing) / speed
        fixed = curve.launch_us + curve.loop_us * (k / 1024) ** curve.loop_power
        return float(1e-6 * fixed + self._together(computing, moving))

    def attention(
        self, query: torch.Tensor, key: torch.Tensor, is_causal: bool, is_backward: bool
    ) -> float:
        """Their last two dimensions are the tokens and the head's size."""
        curve, (keys, size) = self.attentions, key.shape[-2:]
        head = (size / 128) ** (curve.head_power if size < 128 else 1)
        queries = query.numel() // max(size, 1)
        flops = 2 * queries * (keys * (2 - is_causal) + curve.edge) * 128 * head
        computing = flops / (self._peak(query.dtype) * curve.compute)
        moving = curve.passes * 2 * key.numel() * key.itemsize / self.hardware.bandwidth
        seconds = math.hypot(computing, 1e-9 * curve.loop_ns * keys * size / 128) + moving
        return 1e-6 * curve.launch_us + seconds * (_BACKWARD if is_backward else 1)

    def other(self, flops: float, nbytes: int, dtype: torch.dtype, kind: str = "matmul") -> float:
        """Of an operator whose products have no plain shape, such as a convolution."""
        computing = flops / (self._peak(dtype, kind) * self.products.compute) if flops else 0
        return _LAUNCH_SECONDS + self._together(computing, self.traffic(nbytes) - _LAUNCH_SECONDS)

    def _together(self, computing: float, moving: float) -> float:
        return float((computing**self.overlap + moving**self.overlap) ** (1 / self.overlap))

    def _peak(self, dtype: torch.dtype, kind: str = "matmul") -> float:
        card = self.hardware
        fp32 = card.fp32_flops or card.flops / 16
        if card.capability < 8 and (dtype.itemsize > 2 or dtype == torch.bfloat16):
            return fp32
        if dtype.itemsize > 2:
            return card.flops / 2 if compat.allows_tf32(kind) else fp32
        return card.flops


@functools.lru_cache(maxsize=64)
def of(hardware: Hardware) -> Prices:
    """With the curves of the nearest card that has been measured.

    That is one with the same kind of tensor cores, and of those the nearest in FLOPs for a byte.
    """

    def distance(name: str) -> tuple[bool, float]:
        other = cards.KNOWN[name]
        ratio = (hardware.flops / hardware.bandwidth) / (other.flops / other.bandwidth)
        return _generation(other) != _generation(hardware), abs(math.log(ratio))

    name = min(CURVES, key=distance)
    nearest = cards.KNOWN[name]
    basis = f"Times are scaled from those of the {name}: this card's have not been measured."
    if (nearest.flops, nearest.bandwidth) == (hardware.flops, hardware.bandwidth):
        basis = ""
    return Prices(hardware, *CURVES[name], basis)


def _generation(hardware: Hardware) -> int:
    """GeForce cards of capability 12 have the matrix instructions of capability 8."""
    major = int(hardware.capability)
    return min(major, 10) if 9 <= major < 12 else 8


HOST = Prices(
    Hardware(flops=1e11, fp32_flops=1e11, bandwidth=1e10, interconnect=1e9, capability=7),
    ProductCurve(0.65, 1, 1, 1, 0, 4, 0, 0),
    AttentionCurve(0.65, 0, 1, 2, 4, 0),
    streaming=1,
    overlap=1,
    rows=1,
)
"""Assumed for the tape, which only compares them. Ranks talk over loopback TCP."""
