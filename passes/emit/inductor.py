"""Compiles segments of a schedule with Inductor, without letting them break the budget.

Inductor may reorder and hold what it is given. So each compiled segment is measured at the step's
sizes, and is used only where it is no slower and its real peak fits.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx

from autoremat import compat
from autoremat.compat.compiling import Compiled
from autoremat.ir.spec import Call, Operand, Probe, Spec
from autoremat.passes.emit import layouts, segments
from autoremat.passes.emit.rewrite import Fused
from autoremat.passes.emit.segments import Segment, Shapes, Span
from autoremat.passes.emit.trials import Trial
from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.simulator import Run

_log = logging.getLogger("autoremat")

_WORTH_COMPILING = 0.002
"""The least share of the step's time that a distinct segment's light operators must take."""
_NOISE = 0.25
"""By how much two timings of the same heavy operators may differ."""
_LEAST_SHARE = 0.1
"""Of an operator's time, what it costs at least when it is fused."""


@dataclass(frozen=True)
class Fusion:
    fused: dict[int, Fused]
    peak: int
    segments: int
    """How many were tried, of which `len(fused)` are used."""
    shares: dict[int, float]
    """For each run in a segment, that segment's measured time over its operators'."""


@dataclass(eq=False)
class _Kernel:
    code: Compiled
    share: float | None = None
    """Its time over that of its operators, at the sizes that it was compiled at."""


@dataclass
class Kernels:
    """What has been compiled for one model."""

    known: dict[str, list[_Kernel]] = field(default_factory=dict)
    """By segment. One has several if Inductor's code does not hold for all sizes."""
    refused: set[str] = field(default_factory=set)


def with_fused_costs(lowered: Lowered, probe: Probe) -> Lowered:
    """The problem as it will run. An operator that only feeds fusible ones never writes its result
    to memory for them to read, which saves it the measured time of a copy."""
    ops = list(lowered.problem.ops)
    fusible = [segments.kind(lowered, number, again=False) == "light" for number in range(len(ops))]
    written = {s for op, fuses in zip(ops, fusible, strict=True) if not fuses for s in op.reads}
    written.update(s for s, storage in enumerate(lowered.problem.storages) if storage.held)

    @functools.cache
    def copying(spec: Spec) -> float:
        return probe(Call(torch.ops.aten.clone.default, (Operand(spec, 0, False),), {})).seconds

    for number, op in enumerate(ops):
        roots = lowered.accesses[number].makes
        if fusible[number] and roots and written.isdisjoint(op.makes):
            largest = max((lowered.joint.values[r].spec for r in roots), key=lambda s: s.nbytes)
            cost = max(op.cost - copying(largest), op.cost * _LEAST_SHARE)
            ops[number] = dataclasses.replace(op, cost=cost)
    return dataclasses.replace(lowered, problem=dataclasses.replace(lowered.problem, ops=(*ops,)))


class Cuts:
    """One schedule's segments, which serve all sizes."""

    def __init__(self, lowered: Lowered, runs: Sequence[Run], shapes: Shapes) -> None:
        self.spans = segments.spans(lowered, runs, shapes)
        self.segment: Callable[[Span, frozenset[str] | None], Segment] = functools.cache(
            lambda span, turned: segments.segment(lowered, runs[slice(*span)], shapes, turned)
        )


class _Use(NamedTuple):
    segment: Segment
    kernel: _Kernel
    peak: int


class Fuser:
    """Picks the compiled segments of one plan."""

    def __init__(
        self,
        lowered: Lowered,
        shapes: Shapes,
        kernels: Kernels,
        tick: Callable[[], None],
        may_compile: Callable[[bool], bool],
    ) -> None:
        """`may_compile` is told whether a segment is a large one."""
        self._lowered, self._shapes, self._kernels = lowered, shapes, kernels
        self._tick, self._may_compile = tick, may_compile
        self._sizes = dict(shapes.sizes.values)
        self._peaks: dict[tuple[_Kernel, tuple[bool, ...]], int | None] = {}
        self._resident = {n.name: lowered.joint.values[n].resident for n in lowered.joint.inputs}
        self._trial = Trial(shapes.sizes, self._resident)
        self._tried: set[Span] = set()

    def prepare(self, cuts: Cuts, runs: Sequence[Run], channels_last: bool) -> None:
        """Compile the large segments of a schedule that other sizes will use."""
        spans = self._worth_trying(cuts, cuts.spans, runs, math.inf)
        turned = layouts.turnable(self._lowered, runs, spans) if channels_last else None
        for segment, _ in _alike(cuts, spans, turned):
            self._kernel(segment, may_compile=True, is_large=True)

    def fuse(
        self,
        cuts: Cuts,
        runs: Sequence[Run],
        budget: int,
        common: Callable[[frozenset[int]], frozenset[int]],
        channels_last: bool,
    ) -> Fusion:
        """`common` may leave out some of the segments to use, unless `channels_last`."""

        def agreed(found: dict[Span, _Use]) -> dict[Span, _Use]:
            starts = common(frozenset(start for start, _ in found))
            return {span: use for span, use in found.items() if span[0] in starts}

        spans = self._worth_trying(cuts, cuts.spans, runs, budget)
        if channels_last:
            used, turned = self._turned(cuts, spans, runs, budget)
        else:
            used, turned = agreed(self._useful(cuts, spans, runs, budget)), frozenset()
        left = [small for big in cuts.spans if big not in used for small in cuts.spans[big]]
        spans = self._worth_trying(cuts, (s for s in left if s not in cuts.spans), runs, budget)
        used |= agreed(self._useful(cuts, spans, runs, budget))

        during, fused = [run.during for run in runs], {}
        shares: dict[int, float] = {}
        for (start, stop), (segment, kernel, peak) in sorted(used.items()):
            during[start:stop] = [peak] * (stop - start)
            takes, gives = (*segment.takes,), (*segment.gives,)
            own = tuple(name for name in gives if name in turned)
            fused[start] = Fused(stop - start, kernel.code, takes, gives, segment.counted, own)
            shares |= dict.fromkeys(range(start, stop), kernel.share or 1.0)
        return Fusion(fused, max(during), len(self._tried), shares)

    def _turned(
        self, cuts: Cuts, spans: Sequence[Span], runs: Sequence[Run], budget: int
    ) -> tuple[dict[Span, _Use], frozenset[str]]:
        """A segment that is not used leaves its neighbours with other layouts to take and give."""
        turned = layouts.turnable(self._lowered, runs, spans)
        used = self._useful(cuts, spans, runs, budget, turned)
        if layouts.turnable(self._lowered, runs, used) == turned:
            return used, turned
        return self._turned(cuts, list(used), runs, budget)

    def _worth_trying(
        self, cuts: Cuts, spans: Iterable[Span], runs: Sequence[Run], budget: float
    ) -> list[Span]:
        found, alike = [], _alike(cuts, spans, None)
        least = _WORTH_COMPILING * self._lowered.problem.step_cost
        counts = collections.Counter(segment.key for segment, group in alike for _ in group)
        for segment, group in alike:
            first = runs[slice(*group[0])]
            light = self._seconds(r for r in first if self._is_light(r))
            is_worth = counts[segment.key] * light >= least
            is_large = not all(map(self._is_light, first))
            # Measuring it must not break the budget either.
            has_room = not is_large or self._most_bytes(segment, first) <= budget
            if has_room and (is_worth or self._kernel(segment, False, is_large)):
                found += group
        return found

    def _useful(
        self,
        cuts: Cuts,
        spans: Sequence[Span],
        runs: Sequence[Run],
        budget: int,
        turned: frozenset[str] | None = None,
    ) -> dict[Span, _Use]:
        lowered, useful = self._lowered, {}
        for segment, group in _alike(cuts, spans, turned):
            first = runs[slice(*group[0])]
            is_large = not all(map(self._is_light, first))
            kernel = self._kernel(segment, self._may_compile(is_large), is_large)
            if kernel is None:
                continue
            if kernel.share is None:
                plain = cuts.segment(group[0], None)
                kernel.share = self._share(kernel, segment, plain, first, budget)
            more = self._peak(kernel, segment)
            self._tried.update(group)
            if more is None or kernel.share == math.inf or not _is_faster(kernel, is_large):
                continue
            for span in group:
                own = runs[slice(*span)]
                peak = own[0].before + more + max(run.reserved for run in own)
                if lowered.early:
                    peak += lowered.problem.ops[own[-1].op].workspace
                if lowered.problem.pools:
                    peak = max(peak, *(run.during for run in own))
                if peak <= budget:
                    useful[span] = _Use(cuts.segment(span, turned), kernel, peak)
        return useful

    def _kernel(self, segment: Segment, may_compile: bool, is_large: bool) -> _Kernel | None:
        key = f"{segment.key}{[*self._sizes]}{compat.kernel_settings()}"
        known = self._kernels.known.setdefault(key, [])
        found = next((kernel for kernel in known if kernel.code.holds_at(self._sizes)), None)
        if found is not None or not may_compile or key in self._kernels.refused:
            return found
        self._tick()
        takes, gives = [*segment.takes.values()], [*segment.gives.values()]
        try:
            module = fx.GraphModule({}, segment.graph)
            code = Compiled(module, takes, gives, segment.sizes, self._sizes, segment.channels_last)
        except Exception:
            if not is_large:  # Such as a missing compiler, which the user has to hear of.
                raise
            _log.debug("a large segment did not compile, so its small ones are", exc_info=True)
            self._kernels.refused.add(key)
            return None
        known.append(_Kernel(code))
        return known[-1]

    def _share(
        self, kernel: _Kernel, segment: Segment, plain: Segment, runs: Sequence[Run], budget: int
    ) -> float:
        """`plain` is timed beside it if there is room, as a machine's speed drifts."""
        trial, storages = self._trial, self._lowered.problem.storages
        # It writes nothing in place.
        more = max((storages[r.reused].size for r in runs if r.reused is not None), default=0)
        has_room = self._most_bytes(plain, runs) + more <= budget
        taken = seconds = math.inf
        for _ in range(2):
            seconds = min(seconds, trial.plain_seconds(plain) if has_room else self._seconds(runs))
            taken = min(taken, trial.seconds(segment, kernel.code))
            if taken < seconds:
                break
        return taken / seconds if seconds else max(taken, 1.0)

    def _peak(self, kernel: _Kernel, segment: Segment) -> int | None:
        key = kernel, segment.freed
        if key not in self._peaks:
            self._peaks[key] = self._trial.peak(segment, kernel.code)
        return self._peaks[key]

    def _most_bytes(self, segment: Segment, runs: Sequence[Run]) -> int:
        """While it is timed, nothing that it takes is freed."""
        sizes = {name: self._shapes.sizes.of(spec).nbytes for name, spec in segment.takes.items()}
        takes = sum(nbytes for name, nbytes in sizes.items() if not self._resident.get(name))
        growth = max(run.during - run.reserved for run in runs) - runs[0].before
        return takes + growth + sum(sizes[name] for name in segment.dying)

    def _is_light(self, run: Run) -> bool:
        return segments.kind(self._lowered, run.op, run.again) == "light"

    def _seconds(self, runs: Iterable[Run]) -> float:
        """On PyTorch's own kernels."""
        nodes = (self._lowered.accesses[run.op].node for run in runs)
        return sum(self._lowered.joint.computations[n].outcome.seconds for n in nodes if n)


def seconds_saved(lowered: Lowered, runs: Sequence[Run], fusion: Fusion | None) -> float:
    """How much less the program takes than the planner's prices add up to, by writing in place and
    by what its segments were measured to take."""
    saved, unplanned = 0.0, lowered.graph.eager.ops
    for position, run in enumerate(runs):
        node, price = lowered.accesses[run.op].node, lowered.problem.ops[run.op].cost
        if node is None:
            continue
        outcome = lowered.joint.computations[node].outcome
        if fusion is not None and position in fusion.shares:
            saved += price - outcome.seconds * fusion.shares[position]
            continue
        if fusion is not None and segments.kind(lowered, run.op, again=False) == "light":
            saved += price - outcome.seconds
        if run.reused is not None and not unplanned[run.op].reuses:
            saved += outcome.seconds * outcome.saved_in_place
    return saved


def _alike(
    cuts: Cuts, spans: Iterable[Span], turned: frozenset[str] | None
) -> list[tuple[Segment, list[Span]]]:
    groups = collections.defaultdict(list)
    for span in spans:
        segment = cuts.segment(span, turned)
        groups[segment.key, segment.freed].append(span)
    return [(cuts.segment(group[0], turned), group) for group in groups.values()]


def _is_faster(kernel: _Kernel, is_large: bool) -> bool:
    return kernel.share is not None and kernel.share < 1 + _NOISE * is_large
