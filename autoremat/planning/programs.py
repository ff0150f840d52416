"""Costed graphs and programs of captures, each made once."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from autoremat import devices
from autoremat.ir.graph import JointGraph
from autoremat.ir.seeds import Seeds
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture.capture import Capture
from autoremat.passes.emit.inductor import Cuts, Kernels
from autoremat.passes.emit.rewrite import Fused, Program, rewrite
from autoremat.passes.emit.segments import Shapes
from autoremat.passes.lowering.lower import Lowered, lower
from autoremat.passes.resize import resize
from autoremat.planner.problem import Schedule
from autoremat.planner.simulator import simulate

T = TypeVar("T")


class PerCapture:
    """A cache whose entries go with their capture, and of which only the latest are kept."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._entries: weakref.WeakKeyDictionary[Capture, collections.OrderedDict[Hashable, Any]]
        self._entries = weakref.WeakKeyDictionary()

    def get(self, capture: Capture, key: Hashable, make: Callable[[], T]) -> T:
        entries = self._entries.setdefault(capture, collections.OrderedDict())
        if key not in entries:
            entries[key] = make()
            if len(entries) > self._most:
                entries.popitem(last=False)
        entries.move_to_end(key)
        return entries[key]


_latest = PerCapture(2)
"""A new size's graph is asked for several times in a row."""


def lowered_at(capture: Capture, seeds: Seeds, sizes: Sizes) -> Lowered:
    return lower(joint_at(capture, seeds, sizes))


def joint_at(capture: Capture, seeds: Seeds, sizes: Sizes) -> JointGraph:
    joint = capture.joint(seeds)
    if not capture.symbols.allows(sizes):
        raise RuntimeError(
            "This backward pass starts from other outputs than the earlier ones, and does not "
            "hold for this batch's sizes. Run the step again: it will be traced anew."
        )
    resized = functools.partial(resize, joint, capture.symbols, sizes, devices.of(capture.device))
    return _latest.get(capture, (seeds, sizes), resized)


class Programs:
    """Generated code does not depend on sizes, so one program serves them all."""

    def __init__(self) -> None:
        self._cache, self._cuts, self.kernels = PerCapture(64), PerCapture(64), Kernels()
        self.plans = PerCapture(1)
        """Counts each capture's compiled plans."""
        self.layouts = PerCapture(1)
        """Whether each capture's convolutions run in channels-last."""

    def get(
        self, capture: Capture, lowered: Lowered, schedule: Schedule, fused: Mapping[int, Fused]
    ) -> Program:
        key = _key(lowered, schedule), *fused.items()
        return self._cache.get(
            capture, key, lambda: rewrite(lowered, simulate(lowered.problem, schedule), fused)
        )

    def cuts(self, capture: Capture, lowered: Lowered, schedule: Schedule, shapes: Shapes) -> Cuts:
        def make() -> Cuts:
            return Cuts(lowered, simulate(lowered.problem, schedule).runs, shapes)

        return self._cuts.get(capture, _key(lowered, schedule), make)


def _key(lowered: Lowered, schedule: Schedule) -> Hashable:
    # The operators that a variant adds may have sizes among their arguments.
    nodes = (*lowered.joint.forward, *lowered.joint.backward) if lowered.variant else ()
    arguments = repr([(node, node.target, node.args, node.kwargs) for node in nodes])
    return lowered.joint.seeds, lowered.problem.outline, schedule, lowered.variant, arguments
