"""How the CUDA caching allocator rounds, by its settings, and how to stop it from fragmenting."""

from __future__ import annotations

import functools
import logging
import re
from dataclasses import dataclass

import torch

from autoremat.compat import memory

_log = logging.getLogger("autoremat")

_MIB = 1 << 20
_BLOCK = 512
_LARGE_SEGMENT_MIB = 20
_WHOLE_FROM_MIB = 32
"""A little above the segments that middling requests share, which have to stay splittable."""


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
    return Rounding(
        settings["expandable_segments"],
        tuple(
            n
            for _, n in sorted((int(k), n) for k, n in settings["roundup_power2_divisions"].items())
        ),
        settings["max_split_size"] if settings["max_split_size"] > 0 else None,
        max(_LARGE_SEGMENT_MIB, 0, *map(int, slacks)) * _MIB,
    )


def stop_fragmenting(place: torch.device) -> None:
    """Make free memory usable in one piece, so that allocated bytes are all that has to fit."""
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
            with torch.cuda.stream(torch.cuda.Stream(place)):
                torch.empty(1, device=place)
            return True
    except RuntimeError:
        _log.debug("the driver cannot map expandable segments", exc_info=True)
    memory.configure("expandable_segments:False")
    return False


def _values(key: str) -> list[str]:
    text = f"{memory.configured_at_start()},{memory.configured()}".replace(" ", "")
    return re.findall(rf"\b{key}:(\w+)", text)
