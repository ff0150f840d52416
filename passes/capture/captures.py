"""The captures of pieces that have the same calls, and differ only in their numbers."""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autoremat.compat.patches import collector_paused, confined
from autoremat.ir.spec import Probe
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture.capture import Capture, Ending, Variation
from autoremat.passes.capture.piece import Kind, Piece
from autoremat.values.errors import CaptureError

_log = logging.getLogger("autoremat")

_MOST_CAPTURES = 64
"""The one used longest ago goes first."""
_MOST_LOOKUPS = 128
_SIMILAR = 3
"""Times are scaled from those of a piece whose bytes are within this factor."""


@dataclass(frozen=True)
class Binding:
    """One step's values for a graph's placeholders."""

    tensors: Sequence[torch.Tensor]
    sizes: Sizes
    coefficients: dict[str, float]


@dataclass(frozen=True)
class Match:
    """A capture that holds for a piece, and the piece's values for it."""

    capture: Capture
    binding: Binding

    def without_tensors(self) -> Match:
        return Match(self.capture, Binding((), self.binding.sizes, self.binding.coefficients))


@dataclass(frozen=True)
class _Traced:
    """The numbers of the piece that a capture was made from."""

    numbers: Sequence[int]
    coefficients: dict[int, str]
    nbytes: int
    kinds: Sequence[Kind]
    """Of its inputs."""


class Captures:
    """Numbers that differ between two pieces become symbols, and equal ones share a symbol."""

    def __init__(self, ending: Ending) -> None:
        self._ending = ending
        self.is_deferred = False
        """Whether its wide outputs have been in the way, and come back as recipes since."""
        self.fixed_shapes: str | None = None
        """Why one graph cannot serve different sizes, once that has been tried."""
        self._traced: collections.OrderedDict[Capture, _Traced] = collections.OrderedDict()
        self._lookups: collections.OrderedDict[Hashable, list[tuple[Capture, Sizes]]]
        self._lookups = collections.OrderedDict()
        """By a piece's signatures, the captures that hold at its sizes."""

    def find(self, piece: Piece) -> Match | None:
        key = tuple([call.signature for call in piece.calls])
        if key not in self._lookups:
            numbers, kinds = piece.numbers(), piece.input_kinds
            # One made for exactly these sizes has the better plan.
            latest_first = reversed(self._traced)
            captures = sorted(latest_first, key=lambda capture: capture.is_symbolic)
            found = ((capture, self._sizes(capture, numbers, kinds)) for capture in captures)
            self._lookups[key] = [(c, sizes) for c, sizes in found if sizes is not None]
            if len(self._lookups) > _MOST_LOOKUPS:
                self._lookups.popitem(last=False)
        coefficients = _coefficients(piece)
        for capture, sizes in self._lookups[key]:
            if _changed(coefficients, self._traced[capture]) <= capture.coefficients.keys():
                self._traced.move_to_end(capture)
                given = {name: piece.extras[at] for at, name in capture.coefficients.items()}
                return Match(capture, Binding([*piece.inputs, *capture.constants], sizes, given))
        return None

    def has_similar(self, piece: Piece) -> bool:
        """Whether one of about this size has been captured, and so has had its operators timed."""
        nbytes = piece.nbytes
        return any(
            nbytes / _SIMILAR <= t.nbytes <= nbytes * _SIMILAR for t in self._traced.values()
        )

    @confined
    @collector_paused()
    def capture(self, piece: Piece, probe: Probe, device: torch.device) -> Match:
        """Trace `piece`, with inputs for the numbers that earlier ones have shown to vary."""
        traced = _Traced(piece.numbers(), _coefficients(piece), piece.nbytes, piece.input_kinds)
        earlier = self._traced.values()
        changed = {at for other in earlier for at in _changed(traced.coefficients, other)}
        histories = zip(traced.numbers, *(other.numbers for other in earlier), strict=True)
        labels = [past if len(set(past)) > 1 else None for past in histories]
        trace = functools.partial(Capture, piece, self._ending, probe, device)
        concrete, capture = functools.cache(lambda: trace(Variation((), changed))), None
        if any(labels) and self.fixed_shapes is None:
            other = next(c for c, t in self._traced.items() if t.numbers != traced.numbers)
            scripts = {script.extra: script for script in other.scripts(other.seeds)}
            capture = self._generalised(trace, Variation(labels, changed, scripts), concrete)
        capture = capture or concrete()
        self._traced[capture] = traced
        if len(self._traced) > _MOST_CAPTURES:
            self._traced.popitem(last=False)
        self._lookups.clear()
        match = self.find(piece)
        assert match is not None
        return match

    def _generalised(
        self,
        trace: Callable[[Variation], Capture],
        varies: Variation,
        concrete: Callable[[], Capture],
    ) -> Capture | None:
        """The piece traced with symbolic sizes, if that runs the same kernels as `concrete`."""
        try:
            symbolic = trace(varies)
        except Exception as error:
            concrete()  # It raises if the fault has nothing to do with symbols.
            _log.debug("tracing with symbolic sizes failed", exc_info=True)
            text = str(error).partition("\n")[0].rpartition(": ")[2].rstrip(".")
            cause = f"an operator does not take symbolic sizes ({text})"
            self.fixed_shapes = f"it {error.reason}" if isinstance(error, CaptureError) else cause
            return None
        if not symbolic.is_symbolic:
            return None
        if symbolic.symbols.is_pinned():
            self.fixed_shapes = "one of its operators takes the size as a plain number"
        elif not self._repeats_an_earlier(symbolic) and (
            symbolic.outline(symbolic.symbols.traced) != concrete().outline(Sizes())
        ):
            self.fixed_shapes = "it runs other operators when its sizes are symbols"
        return None if self.fixed_shapes else symbolic

    def _repeats_an_earlier(self, symbolic: Capture) -> bool:
        """Whether it runs what a trace without symbols does, at that one's sizes."""
        for capture, traced in self._traced.items():
            sizes = None if capture.is_symbolic else _bound(symbolic, traced.numbers, traced.kinds)
            if sizes is not None:
                return symbolic.outline(sizes) == capture.outline(Sizes())
        return False

    def _sizes(
        self, capture: Capture, numbers: Sequence[int], kinds: Sequence[Kind]
    ) -> Sizes | None:
        if numbers == self._traced[capture].numbers:
            return capture.symbols.traced
        return _bound(capture, numbers, kinds) if capture.is_symbolic else None


def _bound(capture: Capture, numbers: Sequence[int], kinds: Sequence[Kind]) -> Sizes | None:
    """The symbols' values at which the capture has a piece's numbers, if there are any."""
    symbols = capture.symbols
    pairs = zip(capture.numbers, numbers, strict=True)
    seen: dict[int, tuple[Any, int]] = {}
    for own, given in pairs:
        if (own if type(own) is int else seen.setdefault(id(own), (own, given))[1]) != given:
            return None
    sizes = symbols.bind(seen.values())
    # Sizes of 0 and 1 broadcast differently, and the trace has assumed that there are none.
    if any(abs(given) < 2 or sizes.of(own) != given for own, given in seen.values()):
        return None
    layouts = zip(sizes.of(capture.input_specs), kinds, strict=True)
    is_laid_out = all(spec.same_layout(kind.spec) for spec, kind in layouts)
    return sizes if is_laid_out and symbols.allows(sizes) else None


def _coefficients(piece: Piece) -> dict[int, str]:
    return {at: extra.hex() for at, extra in enumerate(piece.extras) if type(extra) is float}


def _changed(coefficients: dict[int, str], traced: _Traced) -> set[int]:
    return {at for at, _ in coefficients.items() ^ traced.coefficients.items()}
