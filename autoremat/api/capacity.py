"""The largest size of a step that fits a budget, found from how its memory grows.

At each operator the bytes in use are nearly linear in the batch or the length. So two sizes tell
where the first operator will reach the budget, and few sizes have to be traced.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn

from autoremat.compat import fsdp
from autoremat.distributed.cluster import cluster, offline
from autoremat.distributed.cluster.offline import Example
from autoremat.passes.variants.changes import INSIDE, Tile, Variant, with_change
from autoremat.passes.variants.tile.seeds import HEADS, SAMPLES, is_after_a_product
from autoremat.planner.search.timeline import Tables
from autoremat.planner.simulator import Simulation
from autoremat.planner.solver import peak_floor, solve
from autoremat.planning import comparison, resident
from autoremat.planning.candidates import Candidates
from autoremat.planning.depth import LEFT_OUT, Stack, host_bytes
from autoremat.planning.options import Inputs, Options, check_model
from autoremat.planning.programs import joint_at
from autoremat.reports import PlanReport, blockwise
from autoremat.values.budgets import BudgetError
from autoremat.values.costed import CostedGraph
from autoremat.values.text import format_bytes

Levels = NDArray[np.int64]

_MARGIN = 0.01
"""Left free where blocks are left out: the search for a least peak stops within half of this."""
_GAP, _NEAR, _MOST_PLANS = 0.1, 0.1, 6
_PLANNED_OPS = 14_000
"""The search for one share of added time makes plans of about so many operators in all."""
_TILE_SHARE = 32
_CHUNK_ROWS = 1024
"""For a vocabulary of 128,000, about the logits that TRL's loss holds at once."""
_GROWTH, _MEASURED_GROWTH = 1024, 16
"""The next size is at most so many times one that fits, since inputs and measuring take memory."""


@dataclass(frozen=True)
class Sizes:
    """The sizes that an answer can have."""

    first: int = 1
    most: int = 1 << 24
    bits: int = 24
    """How many of a size's leading binary digits count."""
    unit: int = 1
    """A power of two. A size above it is a multiple of it."""
    least: int = 1
    """No step is smaller, as its images take so many tokens."""

    def below(self, size: float) -> int:
        if size >= self.most:
            return self.most
        whole = max(int(size), 0)
        return whole - whole % self._step(whole)

    def after(self, size: int) -> int:
        return min(size + self._step(size), self.most)

    def _step(self, size: int) -> int:
        return max(1 << max(size.bit_length() - self.bits, 0), self.unit * (size >= self.unit))


class Capacity:
    """Searches for the largest size of one model's step. Each answer is 0 if no size fits."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        inputs_of: Callable[[int], Inputs],
        sizes: Sizes,
        mesh: Mapping[str, int] | None = None,
    ) -> None:
        check_model(model)
        example: Callable[[Inputs], Example] = functools.partial(offline.example, model, options)
        if mesh is not None:
            model, example = cluster.rank(model, options, inputs_of(sizes.first), mesh)
        self._example_at, self._sizes = lambda size: example(inputs_of(size)), sizes
        # A policy names its blocks, and a sharded model's units have to be there.
        self.stack = stack = None if options.policy or fsdp.states_in(model) else Stack.of(model)
        """If there is one, only its first blocks are traced."""
        self._traced: dict[int, tuple[Example, Candidates]] = {}
        self._reports: dict[int, PlanReport | None] = {}
        self._variants: dict[int, Variant] = {}
        self._with_all_blocks = functools.lru_cache(1)(self._example_at)
        if stack is not None and not self._is_a_chain(stack):
            self.stack, self._traced = None, {}
        first = self._candidates(sizes.first)
        self._room, self._device = first.room.step or 0, first.job.device
        self._gradients = sum(w.nbytes for w in first.job.model.parameters() if w.requires_grad)
        self._growing = max(self._room - self._gradients, 1)
        """The room for what grows with the size."""

    def by_plans(self) -> int:
        """A plan of the whole model fits at this size, and none is found at the next."""
        room = self._room * (1 - _MARGIN if self.stack else 1)
        size = self._largest(lambda size: self._least(size, _frugal(self._candidates(size))), room)
        variant = comparison.pick(self._candidates(size or 1), None)
        size = self._largest(lambda size: self._least(size, variant), room, size or 1) or 1
        sizes, low, high, stride = self._sizes, 0, None, 1
        while low < sizes.most and (high is None or sizes.after(low) < high):
            try:
                self._variants[size] = self._whole(size).plan(gap=math.inf).variant
                low = size
            except BudgetError:
                if size == 1:
                    raise
                high = size
            reach, stride = stride * (sizes.after(size) - size), 2 * stride
            aim = low + reach if high is None else max(high - reach, (low + high) // 2)
            size = max(sizes.below(aim), sizes.after(low))
        return low

    def by_least_peak(self) -> int:
        """Quicker for a deep model: one usual variant's least peak fits, with a margin."""
        room, fixed, best = self._room * (1 - _MARGIN), self._gradients, 0
        size, most = self._largest(self._floors, room) or 1, self._sizes.most
        for attempt in itertools.count():
            if size <= best:
                break
            variant = _usual_variants(self._candidates(size))[-1]
            least = comparison.least_peak(_candidates_of(self._whole(size)), variant)
            if least <= room:
                best, self._variants[size] = size, variant
            if best and (attempt >= _MOST_PLANS // 2 or room * (1 - _MARGIN) <= least <= room):
                break
            most = most if least <= room else size - 1
            share = max((room * (1 - _MARGIN / 4) - fixed) / max(least - fixed, 1), 0.25)
            size = self._sizes.below(min(size * share, most))
        return best

    def has_tiles_of_heads(self, size: int) -> bool:
        """Whether a size that has been found to fit needs them, along the whole batch."""
        spans = (each.span for each in self._variants.get(size, ()) if isinstance(each, Tile))
        return any(span.endswith(HEADS) and INSIDE not in span for span in spans)

    def with_room_for(self, nbytes: int, size: int) -> int:
        """Below a `size` that fits, one with room for something that takes `nbytes` there."""
        share = self._growing / (self._growing + nbytes)
        smaller = self._sizes.below(size * share) if nbytes else size
        if size in self._variants:
            self._variants[smaller] = self._variants[size]
        return smaller

    def plan(self, size: int) -> PlanReport | None:
        """For the whole model, with a known or a usual variant. None if that does not fit."""
        if size not in self._reports:
            variant = self._variants.get(size)
            if variant is None:
                candidates = self._candidates(size)
                rooms = {v: self._room_for(candidates, v) for v in _usual_variants(candidates)}
                variant = comparison.best_of(candidates, rooms)
            self._reports[size] = None
            with contextlib.suppress(BudgetError):
                self._reports[size] = self._whole(size).plan(gap=_GAP, variant=variant).report()
        return self._reports[size]

    def within(self, overhead: float, plain: int, most: int) -> int:
        """About the largest size whose plan adds at most that share of time.

        It lies between `plain`, which adds none, and `most`. Only sizes that have been planned are
        given: the share may fall again with the length, as attention comes to dominate the step.
        """

        def added(size: int) -> float:
            report = self.plan(size)
            return math.inf if report is None else report.overhead

        operators = len(report._ledger.problem.ops) if (report := self.plan(most)) else 1
        for left in reversed(range(min(max(_PLANNED_OPS // operators, 2), _MOST_PLANS) + 1)):
            known = {plain: 0.0} | {size: added(size) for size in self._reports if size <= most}
            low = max(size for size in known if known[size] <= overhead)
            high = min((size for size in known if size > low), default=low)
            is_near = high <= max(low * (1 + _NEAR), self._sizes.after(low))
            if is_near or not left or known[low] >= overhead * (1 - _NEAR):
                break
            share = (overhead * (1 - _NEAR / 2) - known[low]) / (known[high] - known[low])
            aim = max(low, 1) * (high / max(low, 1)) ** min(max(share, 0.25), 0.75)
            added(max(self._sizes.below(aim), self._sizes.after(low)))
        return low

    def plain(self) -> int:
        return self._largest(functools.partial(self._levels, lambda g: g.unplanned), self._room)

    def checkpointed(self) -> int | None:
        """With every block checkpointed. None if the model has no blocks."""
        if blockwise.simulated(self._graph(self._sizes.first)) is None:
            return None
        return self._largest(functools.partial(self._levels, blockwise.simulated), self._room)

    def chunked(self) -> int | None:
        """As `checkpointed`, with the logits made in chunks. None if the model has no such head."""
        size = self.checkpointed()
        groups = self._candidates(max(size or 0, self._sizes.first)).variants.groups
        heads = [g.name for g in groups if "*" not in g.name and is_after_a_product(g.kind)]
        if size is None or not heads:
            return None
        variant = (Tile(heads[0], _CHUNK_ROWS),)
        levels = functools.partial(self._levels, blockwise.with_arguments_held, variant=variant)
        return max(self._largest(levels, self._room), size)

    def with_inputs_kept(self, size: int) -> int | None:
        """Roughly where the blocks' inputs stop fitting beside the least peak, or on the host."""
        stack = self.stack
        run = blockwise.simulated(self._graph(size)) if stack and size else None
        if stack is None or run is None or size == self._sizes.most:
            return None
        inputs = stack.saved_bytes(self._graph(size), run) / len(stack.likes) * len(stack.blocks)
        room = self._growing + host_bytes(self._traced[size][0].job)
        return self._sizes.below(size * min(room / (self._growing + inputs), 1))

    def is_unrolled(self) -> bool:
        """Whether the model loops over the size in Python, so that its graph grows with it."""
        sizes = (min(n * self._sizes.first, self._sizes.most) for n in (1, 2, 3))
        counts = (len(self._candidates(size).traced.problem.ops) for size in sizes)
        return all(fewer < more for fewer, more in itertools.pairwise(counts))

    def shortfall(self, smallest: str) -> BudgetError:
        """For when not even the `smallest` size fits."""
        candidates = self._candidates(1)
        least = int(self._least(1, comparison.pick(candidates, None)).max() / (1 - _MARGIN))
        held, gradients = candidates.room.resident, min(self._gradients, least)
        parts = (
            (held, "weights, buffers and optimizer state"),
            (gradients, "gradients"),
            (least - gradients, "activations and workspace"),
        )
        listed = ", ".join(f"{format_bytes(size)} of {what}" for size, what in parts if size)
        job, lacking = candidates.job, least - self._room
        counts_weights = job.options.limit.kind in ("auto", "total")
        advice = "".join(
            f" {each}" for each in resident.advice(job.model, job.device, lacking) if counts_weights
        )
        return BudgetError(
            f"No plan fits in {format_bytes(self._room + held)}, even for {smallest}. The least "
            f"that works is about {format_bytes(least + held)}: {listed}.{advice}",
            least + held,
        )

    def _room_for(self, candidates: Candidates, variant: Variant) -> int:
        """The traced blocks get their share of what the variant's largest operator leaves."""
        if self.stack is None:
            return self._room
        least = self._room
        with contextlib.suppress(BudgetError):  # One operator is too large to measure.
            least = min(peak_floor(candidates.candidate(variant).problem), least)
        return least + (self._room - least) * self.stack.kept // len(self.stack.blocks)

    def _is_a_chain(self, stack: Stack) -> bool:
        try:
            return stack.is_a_chain(self._graph(self._sizes.first))
        except Exception:  # It may count its blocks. Any other fault comes again when it is whole.
            return False

    def _example(self, size: int) -> tuple[Example, Candidates]:
        if size not in self._traced:
            with self.stack.shortened() if self.stack else contextlib.nullcontext():
                example = self._example_at(size)
            job = self.stack.job_for(example.job) if self.stack else example.job
            self._traced[size] = example, _candidates_of(dataclasses.replace(example, job=job))
        return self._traced[size]

    def _whole(self, size: int) -> Example:
        return self._with_all_blocks(size) if self.stack else self._example(size)[0]

    def _candidates(self, size: int) -> Candidates:
        return self._example(size)[1]

    def _graph(self, size: int, variant: Variant = ()) -> CostedGraph:
        """As plain PyTorch runs it, with what other ranks add."""
        candidates = self._candidates(size)
        graph = (candidates.candidate(variant) if variant else candidates.traced).source.graph
        reserves = tuple(r for r in graph.eager.reserves if r.cause != LEFT_OUT)
        return dataclasses.replace(graph, eager=dataclasses.replace(graph.eager, reserves=reserves))

    def _levels(
        self, run_of: Callable[[CostedGraph], Simulation | None], size: int, variant: Variant = ()
    ) -> Levels:
        graph = self._graph(size, variant)
        run = run_of(graph) or graph.unplanned
        if self.stack is not None:
            return self.stack.levels(graph, run, self._device)
        return np.array([each.during for each in run.runs])

    def _least(self, size: int, variant: Variant) -> Levels:
        """Each operator's floor, raised so that the highest is the variant's least peak."""
        candidates = self._candidates(size)
        if any(isinstance(change, Tile) and change.span == SAMPLES for change in variant):
            variant = with_change(variant, *candidates.sample_tiles(None))  # Of this batch.
        problem = candidates.candidate(variant).problem
        found = solve(problem, None, time_limit=candidates.job.options.time_limit, gap=math.inf)
        floors = Tables(problem).floors
        return floors + (found.peak - floors.max())

    def _floors(self, size: int) -> Levels:
        """What each operator needs in any plan, with every fusion and the smallest tiles."""
        candidates = self._candidates(size)
        problem = candidates.candidate(_frugal(candidates)).problem
        floors = Tables(problem).floors
        return floors + (peak_floor(problem) - floors.max())

    def _largest(self, levels_at: Callable[[int], Levels], room: float, start: int = 0) -> int:
        sizes, known, widths = self._sizes, {}, []
        low, high, size = 0, sizes.most + 1, max(start or sizes.first, sizes.least)
        while True:
            try:
                known[size] = levels_at(size)
            except BudgetError:  # One operator is too large to measure.
                high = size
            else:
                low, high = (size, high) if known[size].max() <= room else (low, size)
            if low == sizes.most or max(sizes.after(low), sizes.least) >= high:
                return low
            traced = [each for each in self._traced if each not in known and each != size]
            if len(known) == 1 and traced:
                other = min(traced, key=lambda each: abs(math.log(each / size)))
                known[other] = levels_at(other)
            # Levels jump where a tile changes its size, and a line through them may get nowhere.
            widths += [high - low] if high <= sizes.most else []
            is_linear = size in known and (len(widths) < 3 or 2 * widths[-1] <= widths[-3])
            aim = sizes.below(_reaching(known, room, size) if is_linear else (low + high) / 2)
            if aim == low and size == low and len(known) > 1:
                return low
            growth = _GROWTH if self._device.is_estimate else _MEASURED_GROWTH
            size = sizes.below(min(max(aim, sizes.after(low)), high - 1, growth * (low or size)))
            size = max(size, sizes.least)


def _reaching(known: dict[int, Levels], room: float, near: int) -> float:
    """The size at which the first level reaches `room`, by the two sizes nearest to `near`."""
    if len(known) == 1:
        return near * min(max(room / max(known[near].max(), 1), 0.25), 4) + 1
    small, large = sorted(sorted(known, key=lambda size: abs(size - near))[:2])
    before, after = known[small], known[large]
    if len(before) != len(after):
        before, after = before.max(keepdims=True), after.max(keepdims=True)
    slopes = np.maximum((after - before) / (large - small), 1e-9)
    return float(large + ((room - after) / slopes).min())


def _candidates_of(example: Example) -> Candidates:
    capture, sizes = example.match.capture, example.match.binding.sizes
    return Candidates(joint_at(capture, capture.seeds, sizes), example.job)


def _frugal(candidates: Candidates) -> Variant:
    """Every tile at its smallest and every fusion, which is near the least peak's variant."""
    return _with_fusions(candidates, None, -1)[-1]


def _usual_variants(candidates: Candidates) -> list[Variant]:
    """Every fusion, with more and more of the spans in large tiles."""
    return _with_fusions(candidates, (candidates.room.step or 0) // _TILE_SHARE, 0)


def _with_fusions(candidates: Candidates, room: int | None, level: int) -> list[Variant]:
    fusions, every = candidates.fusions(), candidates.all_tiles(room)
    tilings = [offer.sizes[level] for offer in candidates.tiles(room)] or [()]
    found = [with_change((), *tiles, *fusions) for tiles in tilings]
    return [*found, (*every.sizes[level], *comparison.lean(fusions))] if every else found
