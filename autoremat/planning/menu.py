"""A graph and the changes on offer for it. Each variant goes through the same passes."""

from __future__ import annotations

import dataclasses
from functools import cached_property

from autoremat.ir.graph import JointGraph
from autoremat.passes.emit import inductor
from autoremat.passes.lowering.lower import Lowered, lower
from autoremat.passes.variants.changes import Change, Variant, spelled
from autoremat.passes.variants.fuse import costs as fused_costs
from autoremat.passes.variants.variants import Variants
from autoremat.planning.allowance import allowance
from autoremat.planning.constraints import Candidate, constrain, with_room
from autoremat.planning.job import Job

_NOTABLE_LOGITS = 0.02
"""Logits below this share of the unplanned peak are left alone."""


class Menu:
    def __init__(self, graph: JointGraph, job: Job) -> None:
        self.job, self._graph = job, graph
        self.tick = job.history.progress.stage("comparing variants")
        self.traced = constrain(self._lower(()), job)
        self.room = allowance(self.traced, job)
        probe = fused_costs.for_variants(graph, job.device, self.tick, self.room.step)
        self.variants = Variants(graph, probe, job.setting.stash_finders())
        self._latest: dict[Variant, Candidate[Lowered]] = {}

    def candidate(self, variant: Variant) -> Candidate[Lowered]:
        if variant not in self._latest:
            found = self.traced
            if variant:
                found = constrain(self._lower(variant), self.job, variant)
            found = with_room(found, self.job, self.room)
            if found is not self.traced:
                source = dataclasses.replace(found.source, traced=self.traced.source.graph)
                found = dataclasses.replace(found, source=source)
            self._latest = dict(list(self._latest.items())[-2:]) | {variant: found}
        return self._latest[variant]

    @cached_property
    def is_open(self) -> bool:
        """Policies and marks speak of the model's own operators, so those stay."""
        marked = any(origin.marks for origin in self._graph.origins.values())
        return self.job.options.policy is None and not marked

    @property
    def unplanned_peak(self) -> int:
        return self.traced.source.graph.unplanned.peak

    def tiles(self, room: int | None) -> list[Change]:
        if self.job.options.exact or not self.is_open or not self.variants.heads:
            return []
        logits = sum(head.rows * head.row_bytes for head in self.variants.heads)
        return self.variants.tiles(room) if logits >= _NOTABLE_LOGITS * self.unplanned_peak else []

    def fusions(self) -> list[Change]:
        is_offered = self.is_open and not self.job.options.exact
        return (
            self.variants.fusions()
            if is_offered and fused_costs.has_kernels(self.job.device)
            else []
        )

    def stashes(self) -> list[Change]:
        return [stash.change for stash in self.variants.stashes.values()] if self.is_open else []

    def _lower(self, variant: Variant) -> Lowered:
        lowered = lower(self.variants.graph(variant) if variant else self._graph, self.job.device)
        lowered = dataclasses.replace(lowered, variant=spelled(variant))
        return inductor.with_fused_costs(lowered) if self.job.compiles else lowered
