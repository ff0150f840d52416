"""The captures of one module, and the search for the one that is valid for a call."""

from __future__ import annotations

import collections
import gc
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat import compat
from autoremat.compat.patches import collector_paused, confined
from autoremat.ir.seeds import autocast_state
from autoremat.ir.spec import Probe
from autoremat.ir.symbols import Sizes, Varying
from autoremat.passes.capture import audit
from autoremat.passes.capture.capture import Capture
from autoremat.passes.capture.python import modes
from autoremat.passes.capture.python.state import Reads, Snapshot
from autoremat.passes.capture.request import Request
from autoremat.passes.capture.signature import Binding
from autoremat.values.errors import CaptureError, Origin

_log = logging.getLogger("autoremat")

_MOST_CAPTURES = 64
"""Kept for one module. The one used longest ago goes first."""
_MOST_MISSES_WITH_EFFECTS = 3
"""Calls in a row that may each need a capture, if the forward changes Python state."""
_MOST_DEBT = 8.0
_USES_THAT_PAY = 256
"""A capture and its solve cost about what so many steps gain from running as a graph. Each capture
adds at least one to a debt, and so many uses take one off."""
_FIXED_SHAPE_DEBT = 2.5

Geometry = tuple[tuple[int, ...], ...]
"""The sizes and then the strides of each tensor argument."""


@dataclass(frozen=True)
class Match:
    capture: Capture
    binding: Binding


@dataclass
class _Entry:
    key: object
    geometry: Geometry
    numbers: Sequence[int]
    """Today's number for each object of the snapshot that the capture was made from."""
    uses: int = 1
    was_resized: bool = False


class Captures:
    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        outputs: Collection[str | int] | None = None,
    ) -> None:
        self.module, self.forward, self._outputs = module, forward, outputs
        self.fixed_shapes: str | None = None
        """Why one graph cannot serve different sizes, once that has been tried."""
        self.defers = False
        self._reads = Reads()
        self._entries: collections.OrderedDict[Capture, _Entry] = collections.OrderedDict()
        self._model_snapshot: Snapshot | None = None
        self._model_key: tuple[object, ...] = ()
        self._misses, self._debt, self._symbols_failed = 0, 0.0, False

    def defer(self) -> None:
        """From now on, leave wide outputs to recipes."""
        self.defers = True
        self._entries.clear()

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Match | None:
        """A capture whose every guard holds for this call. Raises `CaptureError` if, traced again,
        the call turns out to give another graph."""
        request = self._request(args, kwargs)
        key, snapshot = self._key(request)
        # One made for exactly these shapes has the better plan.
        captures = [*self._entries][::-1]
        if not compat.in_cuda_graph():
            captures.sort(key=lambda capture: capture.is_symbolic)
        for capture in captures:
            entry = self._entries[capture]
            if entry.key == key:
                binding = capture.signature.bind(snapshot.renumbered(entry.numbers))
                if binding is not None:
                    self._entries.move_to_end(capture)
                    self._misses, self._debt = 0, max(self._debt - 1 / _USES_THAT_PAY, 0)
                    match = Match(capture, binding)
                    if self._is_audit_due(entry, match):
                        self._audit(request, match)
                        gc.collect(0)  # That trace, even if the loop has the collector off.
                    return match
        return None

    @confined
    @collector_paused()
    def capture(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], probe: Probe, device: torch.device
    ) -> Match:
        """Trace this call, with symbols for the sizes that earlier calls have shown to vary."""
        request = self._request(args, kwargs)
        obstacle = _obstacle() or (
            "is first called like this in a CUDA graph" * compat.in_cuda_graph()
        )
        if obstacle:
            raise CaptureError(obstacle, "", Origin())
        old_key, old = self._key(request)
        tensors = [thing for thing in old.objects if isinstance(thing, torch.Tensor)]
        tensors = [t for t in tensors if t.layout == torch.strided and not t.is_nested]
        geometry = tuple((*t.shape, *t.stride()) for t in tensors)
        alike = {c: entry for c, entry in self._entries.items() if entry.key == old_key}
        varying = _varying(tensors, [geometry, *(entry.geometry for entry in alike.values())])
        is_new_shape = bool(varying) and all(entry.geometry != geometry for entry in alike.values())
        self._misses += bool(self._entries) and not is_new_shape
        self._refuse_to_retrace()
        try:
            capture, traced = self._trace(request, probe, device, None)
            if varying and self.fixed_shapes is None:
                general = self._generalised(capture, request, probe, varying)
                capture, traced = general or (capture, traced)
                self._symbols_failed = not (general or capture.placements.has_collectives)
        finally:
            # A trace finds more names to follow, and so changes the key of the very same state.
            self._model_snapshot = None
            key, snapshot = self._key(request)
            for entry in alike.values():
                entry.key, entry.numbers = key, _renumbering(old, snapshot, entry.numbers)
        numbers = _renumbering(traced, snapshot)
        binding = capture.signature.bind(snapshot.renumbered(numbers))
        if binding is None:
            raise CaptureError("reads values that differ between two runs", "", Origin())
        self._debt += self._debt_for(capture, is_new_shape)
        self._entries[capture] = _Entry(key, geometry, numbers)
        if len(self._entries) > _MOST_CAPTURES:
            self._entries.popitem(last=False)
        return Match(capture, binding)

    def state(self, request: Request) -> Snapshot:
        """The Python state that a call is known to reach."""
        return request.full_snapshot(self._reads)

    def _trace(
        self, request: Request, probe: Probe, device: torch.device, varying: Varying | None
    ) -> tuple[Capture, Snapshot]:
        """A capture, and the snapshot by whose numbers it knows the objects."""
        capture = Capture(request, self._reads, probe, device, varying, is_repeat=bool(varying))
        return capture, request.snapshot(self._reads)

    def _generalised(
        self, concrete: Capture, request: Request, probe: Probe, varying: Varying
    ) -> tuple[Capture, Snapshot] | None:
        """The same call traced with symbolic sizes, if that runs the very same kernels."""
        try:
            symbolic, traced = self._trace(request, probe, concrete.device, varying)
        except Exception as error:
            _log.debug("tracing with symbolic sizes failed", exc_info=True)
            text = str(error).partition("\n")[0].rpartition(": ")[2].rstrip(".")
            cause = f"an operator does not take symbolic sizes ({text})"
            self.fixed_shapes = f"it {error.reason}" if isinstance(error, CaptureError) else cause
            return None
        if not symbolic.is_symbolic:
            return None
        if symbolic.symbols.is_pinned():
            self.fixed_shapes = "it uses the size as a plain number, as range() and int() do"
        elif symbolic.outline(symbolic.symbols.traced) != concrete.outline(Sizes()):
            self.fixed_shapes = "it runs other operators when its sizes are symbols"
        return None if self.fixed_shapes else (symbolic, traced)

    def _is_audit_due(self, entry: _Entry, match: Match) -> bool:
        """At uses 2, 4, 8 and so on, and when a graph first serves other sizes."""
        if compat.in_cuda_graph():
            return False
        entry.uses += 1
        is_resized = match.binding.sizes != match.capture.symbols.traced
        is_due = entry.uses.bit_count() == 1 or (is_resized and not entry.was_resized)
        entry.was_resized |= is_resized
        return is_due

    @confined
    @collector_paused()
    @compat.hidden_from_profiler()
    def _audit(self, request: Request, match: Match) -> None:
        """Trace the call again, with nothing measured, in case the guards have missed something."""
        capture, sizes, reads = match.capture, match.binding.sizes, self._reads.copy()
        try:
            probe = capture.replayed_probe(sizes)
            again = Capture(request, reads, probe, capture.device, is_repeat=True)
            inputs = again.signature.tensors(request.snapshot(reads).__getitem__)
            audit.compare(capture.outline(sizes), again.outline(Sizes()))
            audit.compare_inputs(match.binding.tensors, inputs)
        except Exception as error:
            del self._entries[capture]
            cause = f"it {error.reason}" if isinstance(error, CaptureError) else repr(error)
            raise CaptureError(
                f"gave a different graph when traced again, with every guard intact ({cause})",
                "It reads state that autoremat cannot see. The steps since that state changed "
                "have used its earlier value.",
                Origin(),
            ) from error

    def _refuse_to_retrace(self) -> None:
        latest = next(reversed(self._entries), None)
        if latest is not None and latest.has_effects and self._misses >= _MOST_MISSES_WITH_EFFECTS:
            raise CaptureError(
                "changes Python state at every step", "Keep that state in a buffer.", Origin()
            )
        if self._debt < _MOST_DEBT:
            return
        raise CaptureError(
            "needs a new graph too often, as its Python state, its shapes or values that it reads "
            "from its inputs keep changing",
            "Keep such values in tensors.",
            Origin(),
        )

    def _debt_for(self, capture: Capture, is_new_shape: bool) -> float:
        numbers, earlier = capture.numbers_read, (other.numbers_read for other in self._entries)
        if any(len(others) == len(numbers) and others != numbers for others in earlier):
            return _MOST_DEBT  # Counts and lengths that differ in two batches will in the next.
        if not (is_new_shape and self.fixed_shapes):
            return 1
        # Ranks that share a graph are traced for each shape, however many there are.
        return _FIXED_SHAPE_DEBT if self._symbols_failed else 0

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        return Request(self.module, self.forward, args, kwargs, self._outputs, self.defers)

    def _key(self, request: Request) -> tuple[object, Snapshot]:
        if self._model_snapshot is None or not self._model_snapshot.is_current():
            self._model_snapshot = request.model_snapshot(self._reads)
            key = tuple(self._model_snapshot.key)
            # Reusing an equal key makes later comparisons a test of identity.
            known = (entry.key[-1] for entry in self._entries.values())  # type: ignore[index]
            self._model_key = next((other for other in known if other == key), key)
        snapshot = request.snapshot(self._reads, self._model_snapshot)
        return (ambient_state(), snapshot.key, self._model_key), snapshot


def _renumbering(old: Snapshot, new: Snapshot, earlier: Sequence[int] | None = None) -> list[int]:
    """Both are of the same state, and `new` has followed at least the names that `old` has."""
    numbers = [new.number(thing) or 0 for thing in old.all_objects()]
    return numbers if earlier is None else [numbers[number] for number in earlier]


def _varying(tensors: Sequence[torch.Tensor], history: Sequence[Geometry]) -> Varying:
    """Sizes that have always been equal get the same label, and those that never changed none."""
    varying = {}
    for tensor, seen in zip(tensors, zip(*history, strict=True), strict=True):
        same_rank = [geometry for geometry in seen if len(geometry) == len(seen[0])]
        labels = [past if len(set(past)) > 1 else None for past in zip(*same_rank, strict=True)]
        if any(labels[: tensor.dim()]):
            varying[id(tensor)] = labels
    return varying


def ambient_state() -> tuple[object, ...]:
    """The settings outside the model that decide which operators a call runs."""
    return (
        autocast_state(),
        torch.is_autocast_cache_enabled(),
        torch.get_default_device(),
        compat.kernel_settings(),
        compat.attention_settings(),
        _obstacle(),
    )


def _obstacle() -> str | None:
    """What is switched on around a call, if anything, that would not do to a graph what it does to
    the model's own code."""
    if compat.caches_parametrizations():
        return "runs under parametrize.cached()"
    for mode in (*compat.function_modes(), *compat.dispatch_modes()):
        if not modes.only_watches(mode):
            return f"runs under {type(mode).__name__}, a mode that may change results"
    return None
