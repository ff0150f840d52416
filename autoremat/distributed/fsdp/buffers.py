"""Counts FSDP's gathered weights and its gather and reduce buffers in a problem.

The events of the graph are replayed with FSDP's rules for when it allocates and frees. What it
holds becomes reserves, and the times at which a unit is gathered become windows.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

from autoremat.compat.fsdp import BufferSizes
from autoremat.distributed.fsdp import units
from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.constraints import Reserve, Window

_CAUSE = "FSDP's buffers"
_SHARDED = "while its weights are sharded (fully_shard's reshard_after_forward)"


class _Replay:
    """What FSDP holds as it goes through a graph's events."""

    def __init__(self, sizes: Mapping[int, BufferSizes], copies: bool) -> None:
        """With `copies`, a collective makes a copy of its largest tensor, as gloo's do."""
        self._sizes, self._copies = sizes, copies
        self._held: dict[Hashable, int] = {}
        self._released: list[int] = []
        self._started: set[int] = set()
        self.whole: set[int] = set()
        """The units whose weights are gathered."""
        self.peak = 0

    @property
    def held(self) -> int:
        return sum(self._held.values())

    def step(self, name: str, unit: int) -> None:
        self.peak = self.held
        sizes = self._sizes[unit]
        if name in ("gather", "start"):
            self._gather(unit, is_forward=True)
            for other in sizes.forward_prefetch:
                self._fetch(other)
        elif name == "release":
            self._release(unit)
        elif name in ("turn", "regather"):
            if name == "turn":  # The root's own hooks, between the passes.
                self._release(unit)
            self._held.pop("last fetch", None)
            self._regather(unit)
        elif name in ("reduce", "finish"):
            self._reduce(unit, is_outer=name == "finish")

    def _hold(self, key: Hashable, size: int, scratch: int = 0) -> None:
        self._held[key] = size
        self.peak = max(self.peak, self.held + scratch)

    def _fetch(self, unit: int) -> None:
        sizes = self._sizes[unit]
        if unit not in self.whole and ("fetch", unit) not in self._held:
            scratch = sizes.gather_scratch + sizes.gathered * self._copies
            self._hold(("fetch", unit), sizes.gathered, scratch)

    def _gather(self, unit: int, is_forward: bool) -> None:
        if unit in self.whole:
            return
        self._fetch(unit)
        self._held.pop("last fetch", None)
        sizes = self._sizes[unit]
        self._hold(("weights", unit), sizes.gathered, sizes.gather_scratch)
        self.whole.add(unit)
        fetched = self._held.pop(("fetch", unit))
        self._held["last fetch"] = fetched if is_forward else 0

    def _release(self, unit: int) -> None:
        sizes = self._sizes[unit]
        self._released.append(unit)
        if sizes.frees_after_forward:
            self.peak = max(self.peak, self.held + sizes.after_forward)
            self._held["weights", unit] = sizes.after_forward
            self.whole.discard(unit)

    def _regather(self, unit: int) -> None:
        if unit in self._started:
            return
        self._started.add(unit)
        self._gather(unit, is_forward=False)
        calls = [index for index, other in enumerate(self._released) if other == unit]
        previous = self._released[max(calls[-1] - 1, 0) : calls[-1]] if calls else []
        for index in calls[-1:]:
            self._released[index] = -1
        for other in self._sizes[unit].backward_prefetch or previous:
            if other in self._sizes:
                self._fetch(other)

    def _reduce(self, unit: int, is_outer: bool) -> None:
        sizes = self._sizes[unit]
        self._started.discard(unit)
        # Those of an inner unit are the graph's own storages until the event is over.
        self._hold("gradients", sizes.gradients * is_outer)
        if sizes.frees_after_backward:
            self._held.pop(("weights", unit), None)
            self.whole.discard(unit)
        if not sizes.reduces:
            self._hold(("gradients", unit), sizes.accumulated)
            return
        self._hold("reduce input", sizes.reduce_input, sizes.reduce_scratch)
        self._held["gradients"] = 0
        copy = sizes.reduce_input if self._copies and is_outer else 0
        self._hold(("gradients", unit), sizes.reduced, sizes.reduce_scratch + copy)


class Buffers:
    """FSDP's events in a graph: each is an operator's number, its name, and its unit's number."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        found = {n: units.unit_of(access.node) for n, access in enumerate(lowered.accesses)}
        self.sizes = {u.number: u.buffer_sizes() for u in set(found.values()) if u is not None}
        ops = lowered.problem.ops
        events = [(n, ops[n].name, unit.number) for n, unit in found.items() if unit is not None]
        outer = [unit for _, name, unit in events if name == "start"]
        self.events = sorted([*events, *((lowered.problem.boundary, "turn", u) for u in outer)])

    def reserves(self) -> Iterator[Reserve]:
        """The bytes that FSDP holds."""
        rises: list[tuple[int, int]] = []
        level = 0
        for number, replay in self._replayed():
            yield Reserve(replay.peak - max(level, replay.held), number, number, _CAUSE)
            # Each rise lasts until the level falls below it again.
            while level > replay.held:
                start, size = rises.pop()
                gone = min(size, level - replay.held)
                yield Reserve(gone, start, number, _CAUSE)
                rises += [(start, size - gone)] if gone < size else []
                level -= gone
            if replay.held > level:
                rises.append((number, replay.held - level))
                level = replay.held
        yield from (Reserve(size, start, None, _CAUSE) for start, size in rises)

    def unit_outputs(self) -> set[int]:
        """The operators whose results leave a unit that frees its weights, and so are kept."""
        problem = self._lowered.problem
        events = {number: (name, unit) for number, name, unit in self.events}
        open_calls: list[int] = []
        calls: list[tuple[int, ...]] = []
        for number in range(problem.boundary):
            name, unit = events.get(number, ("", 0))
            if name == "gather" and self.sizes[unit].frees_after_forward:
                open_calls.append(number)
            elif name == "release" and self.sizes[unit].frees_after_forward:
                open_calls.remove(max(n for n in open_calls if events[n][1] == unit))
            calls.append(tuple(open_calls))
        return {
            maker
            for number in range(problem.boundary)
            for maker in (problem.producer[storage] for storage in problem.ops[number].reads)
            if not set(calls[maker]).issubset(calls[number])
        }

    def windows(self) -> list[Window] | None:
        """When the readers of each unit's weights can run. None if a first run is outside that."""
        problem = self._lowered.problem
        made = ((problem.ops[n].makes, unit) for n, name, unit in self.events if name == "weights")
        owners = {storage: unit for storages, unit in made for storage in storages}
        after = {number: frozenset(replay.whole) for number, replay in self._replayed()}
        readers, turns = collections.defaultdict(list), collections.defaultdict(list)
        whole: frozenset[int] = frozenset()
        for number, op in enumerate(problem.ops):
            for unit in {owners[storage] for storage in op.reads if storage in owners}:
                if unit not in whole:
                    return None
                readers[unit].append(number)
            for unit in whole ^ after.get(number, whole):
                turns[unit].append(number)
            whole = after.get(number, whole)
        return [
            Window(
                (*ops,), (*itertools.zip_longest(turns[unit][::2], turns[unit][1::2]),), _SHARDED
            )
            for unit, ops in readers.items()
        ]

    def _replayed(self) -> Iterator[tuple[int, _Replay]]:
        replay = _Replay(self.sizes, self._lowered.device.is_host)
        for number, name, unit in self.events:
            replay.step(name, unit)
            yield number, replay


def held_on_the_tape(sizes: Sequence[BufferSizes], copies: bool) -> int:
    """The most that FSDP holds at any moment of a step whose order is not known."""
    standing = sum(s.after_forward + s.reduced + s.accumulated * (not s.reduces) for s in sizes)
    freed = max(s.gathered - s.after_forward for s in sizes)
    fetching = max((1 + copies) * s.gathered + s.gather_scratch for s in sizes)
    reducing = max((1 + copies) * s.reduce_input + s.reduce_scratch for s in sizes)
    return standing + freed + fetching + reducing


def held_without_gradients(sizes: Sequence[BufferSizes], copies: bool) -> int:
    """The most that FSDP holds in a call without gradients, other than operators' results."""
    freed = max(s.gathered - s.after_forward for s in sizes)
    return sum(s.after_forward for s in sizes) + freed + copies * max(s.gathered for s in sizes)


def held_in_a_pipeline(sizes: Sequence[BufferSizes], copies: bool) -> tuple[int, int]:
    """The bytes that FSDP holds all through a pipeline's step, and the most it adds at the end.

    A stage keeps its weights gathered and its gradients whole until its last micro-batch is done.
    """
    fetching = max((2 + copies) * s.gathered + s.gather_scratch for s in sizes)
    reducing = max((1 + copies) * s.reduce_input + s.reduce_scratch for s in sizes)
    standing = sum(s.gathered + s.accumulated for s in sizes) + fetching
    return standing, reducing + sum(s.reduced for s in sizes)
