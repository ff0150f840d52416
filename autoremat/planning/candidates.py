"""A graph and the changes that can be made to it. Each variant goes through the same passes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Probe
from autoremat.passes.emit import inductor
from autoremat.passes.lowering.lower import Lowered, lower
from autoremat.passes.variants.changes import Change, Variant, spelled
from autoremat.passes.variants.fuse import costs as fused_costs
from autoremat.passes.variants.variants import Group, Variants
from autoremat.planner.problem import Problem
from autoremat.planning.allowance import allowance
from autoremat.planning.constraints import Candidate, constrain, left_by_tracing, with_room
from autoremat.planning.job import Job
from autoremat.policies.pins import Pins

_NOTABLE = 0.02
"""A span is left alone if its widest tensor is below this share of the budget, or of the
unplanned peak where that is less. With no budget, the outputs and gradients stand for it."""


@dataclass(frozen=True)
class TileSizes:
    """Some spans to tile together."""

    sizes: tuple[Variant, ...]
    """From the largest tiles to the smallest."""
    narrowest: Group
    tile_bytes: int
    """More than the largest tile holds at once."""

    @classmethod
    def of(cls, groups: Sequence[Group], room: int | None) -> TileSizes:
        each = [group.tiles(room) for group in groups]
        levels = range(max(map(len, each)))
        sizes = tuple(tuple(tiles[min(n, len(tiles) - 1)] for tiles in each) for n in levels)
        pairs = zip(groups, sizes[0], strict=True)
        return cls(sizes, groups[-1], max(g.copies * g.row_bytes * t.rows for g, t in pairs))


class Candidates:
    """Makes the `Candidate` for any variant of one graph, and lists the changes that apply."""

    def __init__(self, graph: JointGraph, job: Job) -> None:
        self.job, self._graph = job, graph
        self.tick = job.history.progress.stage("comparing variants")
        self._probe: Probe | None = None
        self._numbers = left_by_tracing(graph, job)
        self.traced = self._plain = constrain(self._lower(()), job)
        self.room = allowance(self.traced, job)
        probe = fused_costs.for_variants(graph, job.device, self.tick, self.room.step)
        if job.is_compiled:  # Its prices are measured, which has to be within the room.
            self._probe = probe
            self.traced = constrain(self._lower(()), job)
        kept, accesses = (
            self.traced.pins.kept if self.traced.pins else (),
            self.traced.source.accesses,
        )
        once = [node.name for op in kept if (node := accesses[op].node)]
        self.variants = Variants(graph, probe, job.device, job.setting.stash_finders(), once)
        self._latest: dict[Variant, Candidate] = {}

    def for_job(self, job: Job) -> Candidates:
        """`job` may differ only in what `with_room` adds."""
        candidates = copy.copy(self)
        candidates.job, candidates._latest = job, {}
        return candidates

    def candidate(self, variant: Variant) -> Candidate:
        if variant not in self._latest:
            found = self.traced
            if variant:
                found = self._pinned(constrain(self._lower(variant), self.job, variant))
            found = with_room(found, self.job, self.room)
            if found is not self._plain:
                source = dataclasses.replace(found.source, traced=self._plain.source.graph)
                found = dataclasses.replace(found, source=source)
            self._latest = dict(list(self._latest.items())[-2:]) | {variant: found}
        return self._latest[variant]

    @cached_property
    def is_open(self) -> bool:
        """Policies and marks speak of the model's own operators, so only tiles may change those."""
        marked = any(origin.marks for origin in self._graph.origins.values())
        return self.job.options.policy is None and not marked

    @property
    def unplanned_peak(self) -> int:
        return self.traced.source.graph.unplanned.peak

    def groups(self, room: int | None) -> list[Group]:
        """The spans worth tiling in `room` bytes, the widest first, whether `exact` allows it."""
        if self.job.runs_as_written:
            return []
        held = sum(storage.size for storage in self.traced.problem.storages if storage.held)
        least = _NOTABLE * min(room or held, self.unplanned_peak)
        return [group for group in self.variants.groups if group.nbytes >= least]

    def tiles(self, room: int | None) -> list[TileSizes]:
        """The widest span alone, then the two widest, and then all."""
        groups = [] if self.job.options.exact else self.groups(room)
        counts = sorted({min(count, len(groups)) for count in (1, 2, len(groups))} - {0})
        return [TileSizes.of(groups[:count], room) for count in counts]

    def fusions(self) -> list[Change]:
        is_offered = self.is_open and not self.job.options.exact
        return (
            self.variants.fusions()
            if is_offered and fused_costs.has_kernels(self.job.device)
            else []
        )

    def stashes(self) -> list[Change]:
        return [stash.change for stash in self.variants.stashes.values()] if self.is_open else []

    def sampled(self, variant: Variant) -> Problem:
        """The problem of a few layers, for a graph that has `variants.sample`."""
        assert self.variants.sample is not None
        return self._costed(self.variants.sample[0].graph(variant), variant).problem

    def _pinned(self, found: Candidate) -> Candidate:
        """With the pins of the traced graph, on what the variant has of the same names."""
        pins, traced, problem = self.traced.pins, self.traced.source, found.source.problem
        if pins is None:
            return found
        ops = {a.node.name: op for op, a in enumerate(found.source.accesses) if a.node}
        names = {
            node.name: why for op, why in pins.kept.items() if (node := traced.accesses[op].node)
        }
        kept = {ops[name]: why for name, why in names.items() if name in ops}
        kept = {
            op: why
            for op, why in kept.items()
            if not any(problem.storages[storage].dropped for storage in problem.ops[op].makes)
        }
        causes = {traced.names[storage]: why for storage, why in pins.dropped.items()}
        dropped = {
            storage: causes[name]
            for storage, name in enumerate(found.source.names)
            if name in causes and problem.ops[problem.producer[storage]].recomputable
        }
        return dataclasses.replace(found, pins=Pins(kept, dropped))

    def _lower(self, variant: Variant) -> Lowered:
        lowered = self._costed(self.variants.graph(variant) if variant else self._graph, variant)
        return lowered.constrained(self._numbers)

    def _costed(self, graph: JointGraph, variant: Variant) -> Lowered:
        lowered = dataclasses.replace(lower(graph, self.job.device), variant=spelled(variant))
        return inductor.with_fused_costs(lowered, self._probe) if self._probe else lowered
