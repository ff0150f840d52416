"""How the CUDA caching allocator rounds, by its settings, and how to stop it from fragmenting."""

from __future__ import annotations

import functools
import logging
import re
from dataclasses import dataclass

import torch

from autoremat.compat import memory
from autoremat.devices.cuda_streams import on_stream

_log = logging.getLogger("autoremat")

_MIB = 1 << 20
_BLOCK = 512
_LARGE_SEGMENT_MIB = 20
_WHOLE_FROM_MIB = 32
"""A little above the segments that middling requests share, which have to stay splittable."""
_PAGES = 2 * _LARGE_SEGMENT_MIB * _MIB
"""What an expandable segment may map beyond a request."""

_own_limits: dict[torch.device, float] = {}
"""The memory fractions that have been set here, and not by the user."""
_without_pools: dict[torch.device, dict[str, int]] = {}


@dataclass(frozen=True)
class Rounding:
    """The allocator's settings that decide what a request is charged."""

    splits_exactly: bool = False
    """With expandable segments a block is always cut down to its request, whatever its age."""
    divisions: tuple[int, ...] = (0,)
    """The sizes that each doubling is divided into, from 1 MiB up. The ends extend."""
    whole_from: int | None = None
    """A request this large gets a whole block, which may be `whole_slack` larger."""
    whole_slack: int = _LARGE_SEGMENT_MIB * _MIB

    def footprint(self, nbytes: int) -> int:
        power = max(nbytes.bit_length() - 1, 0)
        divisions = self.divisions[min(max(power - 20, 0), len(self.divisions) - 1)]
        step = (1 << power) // divisions if 1 < divisions < nbytes / _BLOCK else _BLOCK
        rounded = -(-nbytes // step) * step
        return rounded + self.slack(rounded)

    def slack(self, rounded: int) -> int:
        """How much larger a cached block may be and still be handed out, and charged, whole."""
        if self.splits_exactly or rounded <= _MIB:
            return 0
        return self.whole_slack if self.whole_from and rounded >= self.whole_from else _MIB


def is_native() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def rounding() -> Rounding:
    return _rounding(memory.configured()) if is_native() else Rounding(splits_exactly=True)


@functools.lru_cache(maxsize=1)
def _rounding(_: str) -> Rounding:
    settings = memory.settings()
    # torch reports neither of these two, and they outlast the text that set them.
    slacks = _values("max_non_split_rounding_mb") + _values("large_segment_size_mb")
    divisions = settings["roundup_power2_divisions"]
    return Rounding(
        settings["expandable_segments"],
        tuple(divisions[size] for size in sorted(divisions, key=int)),
        settings["max_split_size"] if settings["max_split_size"] > 0 else None,
        max([_LARGE_SEGMENT_MIB, *map(int, slacks)]) * _MIB,
    )


def unused_in_private_pools(place: torch.device, reserved: dict[str, int]) -> tuple[int, int]:
    """The free bytes that only a `MemPool` or a CUDA graph can use, and the gaps among them.

    A snapshot takes milliseconds. Where it has shown no such pool, none can have memory before the
    statistics of the `reserved` bytes have changed.
    """
    if not is_native() or _without_pools.get(place) == reserved:
        return 0, 0
    segments = torch.cuda.memory_snapshot(include_traces=False)  # type: ignore[no-untyped-call]
    own = [s for s in segments if s["device"] == place.index and any(s["segment_pool_id"])]
    if not own:
        _without_pools[place] = reserved
    unused = [(s["total_size"] - s["allocated_size"], s) for s in own]
    gaps = (size for size, s in unused if s["allocated_size"] and not s["is_expandable"])
    return sum(size for size, _ in unused), sum(gaps)


def most_reserved(place: torch.device, possible: int, total: int) -> int:
    """What the allocator may reserve, of the bytes that the driver would let it have in all.

    On a crowded card its limit follows those. It then gives back cached memory before it asks for
    more, and not after the driver has refused, which it would print each time.
    """
    share = torch.cuda.get_per_process_memory_fraction(place)
    if share not in (1, _own_limits.get(place)):
        return min(possible, int(total * share))
    if place in _own_limits:
        share = max(possible - _PAGES, 0) / total if possible <= total else 1.0
        torch.cuda.set_per_process_memory_fraction(share, place)
        _own_limits[place] = torch.cuda.get_per_process_memory_fraction(place)
    return possible


def is_crowded(place: torch.device) -> bool:
    return place in _own_limits


def lift_limit(place: torch.device) -> None:
    """After a step, so that other code can have what other processes free."""
    own = _own_limits.get(place, 1)
    if own < 1 and torch.cuda.get_per_process_memory_fraction(place) == own:
        torch.cuda.set_per_process_memory_fraction(1.0, place)


def stop_fragmenting(place: torch.device) -> None:
    """Make free memory usable in one piece, so that allocated bytes are all that has to fit."""
    if is_native():
        _own_limits.setdefault(place, 1.0)
    now = rounding()
    if now.splits_exactly or now.whole_from:
        return
    torch.cuda.empty_cache()  # Or these blocks would be split, and could then not be returned.
    if "False" not in _values("expandable_segments") and _expands(place):
        _log.warning(
            "autoremat has turned on expandable segments, so that a nearly full card "
            "does not fragment. To forbid that, set PYTORCH_ALLOC_CONF=expandable_segments:False."
        )
        return
    whole_from = _WHOLE_FROM_MIB + max([0, *map(int, _values("large_segment_size_mb"))])
    memory.configure(f"max_split_size_mb:{whole_from}")
    _log.warning(
        "autoremat has set max_split_size_mb:%d, so that a nearly full card does not "
        "fragment. Expandable segments would waste less, but they are off or unsupported.",
        whole_from,
    )


def _expands(place: torch.device) -> bool:
    """Turn expandable segments on, if the platform and the driver turn out to have them."""
    memory.configure("expandable_segments:True")
    try:
        if rounding().splits_exactly:
            # A new stream has no cached block, so this has to map one.
            with on_stream(torch.cuda.Stream(place)):
                torch.empty(1, device=place)
            return True
    except RuntimeError:
        _log.debug("the driver cannot map expandable segments", exc_info=True)
    memory.configure("expandable_segments:False")
    return False


def _values(key: str) -> list[str]:
    text = f"{memory.configured_at_start()},{memory.configured()}".replace(" ", "")
    return re.findall(rf"\b{key}:(\w+)", text)
