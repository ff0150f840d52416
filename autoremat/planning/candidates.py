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
from autoremat.passes.lowering.fetches import with_fetches
from autoremat.passes.lowering.lower import Lowered, lower
from autoremat.passes.variants.changes import Change, Tile, Variant, spelled
from autoremat.passes.variants.fuse import costs as fused_costs
from autoremat.passes.variants.tile.seeds import SAMPLES
from autoremat.passes.variants.variants import Group, Variants
from autoremat.planner.problem import Problem
from autoremat.planning.allowance import allowance
from autoremat.planning.constraints import Candidate, constrain, left_by_tracing, with_room
from autoremat.planning.job import Job
from autoremat.policies.pins import Pins

_NOTABLE = 0.02
"""A span is left alone if its widest tensor is below this share of the budget, or of the
unplanned peak where that is less. With no budget, the outputs and gradients stand for it."""
_MOST_TILES = 32
"""Of samples. More would save little, and each launches all the step's kernels."""
_INNER_SHARE = 4
"""A tile in a tile of samples is sized for one part in so many of the room."""
_HOPE = 1.25
"""A loop frees a tensor sooner than autograd does, so a somewhat larger part may fit."""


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
        return cls(sizes, groups[-1], max(g.copies * g.index_bytes * t.size for g, t in pairs))


class Candidates:
    """Makes the `Candidate` for any variant of one graph, and lists the changes that apply."""

    def __init__(self, graph: JointGraph, job: Job) -> None:
        self.job, self._graph, self.sizes_vary = job, graph, graph.sizes_vary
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
        finders, is_resumed = job.setting.stash_finders(), job.kept is not None
        self.variants = Variants(graph, probe, job.device, finders, once, is_resumed)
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
                source = dataclasses.replace(found.source, traced=self._plain.source)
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
        return self.traced.source.unplanned_peak

    @property
    def may_tile(self) -> bool:
        return not (self.job.options.exact or self.job.runs_as_written) and self.variants.is_large

    def groups(self, room: int | None, narrow: bool = False) -> list[Group]:
        """The spans worth tiling in `room` bytes, the widest first, whether `exact` allows it."""
        if self.job.runs_as_written:
            return []
        held = sum(storage.size for storage in self.traced.problem.storages if storage.held)
        least = _NOTABLE * min(room or held, self.unplanned_peak)
        found = self.variants.narrow_groups if narrow else self.variants.groups
        return [group for group in found if group.nbytes >= least]

    def tiles(self, room: int | None) -> list[TileSizes]:
        """The widest span alone, then the two widest, and then all the wide ones."""
        groups = [] if self.job.options.exact else self.groups(room)
        counts = sorted({min(count, len(groups)) for count in (1, 2, len(groups))} - {0})
        return [TileSizes.of(groups[:count], room) for count in counts]

    def all_tiles(self, room: int | None) -> TileSizes | None:
        """With casts and heads too, if there are any."""
        narrow = self.groups(room, narrow=True) if self.may_tile else []
        return TileSizes.of([*self.groups(room), *narrow], room) if narrow else None

    def sample_tiles(self, room: int | None) -> list[Tile]:
        """Even parts of the batch, from about the largest that `room` could hold."""
        count = self.variants.batch_size if self.is_open and self.may_tile else 1
        held = sum(storage.size for storage in self.traced.problem.storages if storage.held)
        most = count * max((room or 0) - held, 0) / max(self.unplanned_peak - held, 1)
        sizes = {-(-count // parts) for parts in range(2, min(count, _MOST_TILES) + 1)}
        most = max(_HOPE * most, min(sizes, default=0))
        fitting = [size for size in sorted(sizes, reverse=True) if size <= most]
        return [Tile(SAMPLES, size) for size in fitting]

    def inside(self, tile: Tile, room: int | None) -> list[Variant]:
        """Tiles of samples with the widest span tiled inside them, and then with all."""
        parts, wide = -(-self.variants.batch_size // tile.size), self.groups(room)
        every = [*wide, *(g for g in self.groups(room, narrow=True) if not g.is_rows)]
        inner = [g.inside(tile.span, parts).tiles(room and room // _INNER_SHARE) for g in every]
        tiles = [sizes[0 if room else -1] for sizes in inner]
        return [(tile, *tiles[:count]) for count in sorted({1, len(tiles)}) if tiles]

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
        lowered = dataclasses.replace(
            lower(with_fetches(graph), self.job.device), variant=spelled(variant)
        )
        return inductor.with_fused_costs(lowered, self._probe) if self._probe else lowered
