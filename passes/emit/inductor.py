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

from autoremat import cache, compat
from autoremat.compat.compiling import Compiled
from autoremat.devices import costs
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
    """The compiled segments that a `Fuser` has picked for one schedule."""

    fused: dict[int, Fused]
    peak: int
    segments: int
    """How many were tried, of which `len(fused)` are used."""
    shares: dict[int, float]
    """For each run in a segment, that segment's measured time over its operators'."""


@dataclass(eq=False)
class _Kernel:
    """One segment's compiled code."""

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


class _Alike(NamedTuple):
    """The places in a schedule that have the same segment, and the runs of the first."""

    segment: Segment
    spans: list[Span]
    runs: Sequence[Run]
    is_large: bool


class _Use(NamedTuple):
    """A compiled segment at one place, and the step's peak while it runs there."""

    segment: Segment
    kernel: _Kernel
    peak: int


@dataclass
class Fuser:
    """Picks the compiled segments of one schedule."""

    lowered: Lowered
    shapes: Shapes
    cuts: Cuts
    runs: Sequence[Run]
    budget: float
    kernels: Kernels
    tick: Callable[[], None]
    may_compile: Callable[[bool], bool]
    """Is told whether a segment is a large one."""

    def __post_init__(self) -> None:
        joint = self.lowered.joint
        self._trial = Trial(
            self.shapes.sizes, {n.name: joint.values[n].resident for n in joint.inputs}
        )
        self._peaks: dict[tuple[_Kernel, tuple[bool, ...]], int | None] = {}
        self._tried: set[Span] = set()

    def prepare(self, channels_last: bool) -> None:
        """Compile the large segments of a schedule that other sizes will use."""
        spans = self._worth_trying(self.cuts.spans)
        turned = layouts.turnable(self.lowered, self.runs, spans) if channels_last else None
        for alike in self._alike(spans, turned):
            self._kernel(alike.segment, may_compile=True, is_large=True)

    def fuse(
        self, common: Callable[[frozenset[int]], frozenset[int]], channels_last: bool
    ) -> Fusion:
        """`common` may leave out some of the segments to use, unless `channels_last`."""

        def agreed(spans: Iterable[Span]) -> dict[Span, _Use]:
            found = self._useful(self._worth_trying(spans))
            starts = common(frozenset(start for start, _ in found))
            return {span: use for span, use in found.items() if span[0] in starts}

        large = self.cuts.spans
        if channels_last:
            used, turned = self._turned(self._worth_trying(large))
        else:
            used, turned = agreed(large), frozenset()
        left = [small for big in large if big not in used for small in large[big]]
        used |= agreed(small for small in left if small not in large)

        during, fused = [run.during for run in self.runs], {}
        shares: dict[int, float] = {}
        for (start, stop), (segment, kernel, peak) in sorted(used.items()):
            during[start:stop] = [peak] * (stop - start)
            takes, gives = (*segment.takes,), (*segment.gives,)
            own = tuple(name for name in gives if name in turned)
            fused[start] = Fused(stop - start, kernel.code, takes, gives, segment.counted, own)
            shares |= dict.fromkeys(range(start, stop), kernel.share or 1.0)
        return Fusion(fused, max(during), len(self._tried), shares)

    def _alike(self, spans: Iterable[Span], turned: frozenset[str] | None) -> list[_Alike]:
        groups: dict[object, _Alike] = {}
        for span in spans:
            segment, runs = self.cuts.segment(span, turned), self.runs[slice(*span)]
            if (key := (segment.key, segment.freed)) not in groups:
                groups[key] = _Alike(segment, [], runs, not all(map(self._is_light, runs)))
            groups[key].spans.append(span)
        return [*groups.values()]

    def _turned(self, spans: Sequence[Span]) -> tuple[dict[Span, _Use], frozenset[str]]:
        """A segment that is not used leaves its neighbours with other layouts to take and give."""
        turned = layouts.turnable(self.lowered, self.runs, spans)
        used = self._useful(spans, turned)
        is_settled = layouts.turnable(self.lowered, self.runs, used) == turned
        return (used, turned) if is_settled else self._turned(list(used))

    def _worth_trying(self, spans: Iterable[Span]) -> list[Span]:
        found, groups = [], self._alike(spans, None)
        least = _WORTH_COMPILING * self.lowered.problem.step_cost
        counts = collections.Counter(alike.segment.key for alike in groups for _ in alike.spans)
        for segment, group, runs, is_large in groups:
            is_worth = counts[segment.key] * self._seconds(filter(self._is_light, runs)) >= least
            # Measuring it must not break the budget either.
            has_room = not is_large or self._most_bytes(segment, runs) <= self.budget
            if has_room and (is_worth or self._kernel(segment, False, is_large)):
                found += group
        return found

    def _useful(
        self, spans: Sequence[Span], turned: frozenset[str] | None = None
    ) -> dict[Span, _Use]:
        lowered, useful = self.lowered, {}
        for segment, group, runs, is_large in self._alike(spans, turned):
            kernel = self._kernel(segment, self.may_compile(is_large), is_large)
            if kernel is None:
                continue
            if kernel.share is None:
                kernel.share = self._share(kernel, segment, self.cuts.segment(group[0], None), runs)
            if (kernel, segment.freed) not in self._peaks:
                self._peaks[kernel, segment.freed] = self._trial.peak(segment, kernel.code)
            more = self._peaks[kernel, segment.freed]
            self._tried.update(group)
            if more is None or kernel.share == math.inf or not _is_faster(kernel, is_large):
                continue
            for span in group:
                own = self.runs[slice(*span)]
                peak = own[0].before + more + max(run.reserved for run in own)
                if lowered.early:
                    peak += lowered.problem.ops[own[-1].op].workspace
                if lowered.problem.pools:
                    peak = max(peak, *(run.during for run in own))
                if peak <= self.budget:
                    useful[span] = _Use(self.cuts.segment(span, turned), kernel, peak)
        return useful

    def _kernel(self, segment: Segment, may_compile: bool, is_large: bool) -> _Kernel | None:
        sizes = dict(self.shapes.sizes.values)
        key = f"{segment.key}{[*sizes]}{compat.kernel_settings()}"
        known = self.kernels.known.setdefault(key, [])
        found = next((kernel for kernel in known if kernel.code.holds_at(sizes)), None)
        if found is not None or not may_compile or key in self.kernels.refused:
            return found
        self.tick()
        takes, gives = [*segment.takes.values()], [*segment.gives.values()]
        try:
            module = fx.GraphModule({}, segment.graph)
            code = Compiled(module, takes, gives, segment.sizes, sizes, segment.channels_last)
        except Exception:
            if not is_large:  # Such as a missing compiler, which the user has to hear of.
                raise
            _log.debug("a large segment did not compile, so its small ones are", exc_info=True)
            self.kernels.refused.add(key)
            return None
        known.append(_Kernel(code))
        return known[-1]

    def _share(
        self, kernel: _Kernel, segment: Segment, plain: Segment, runs: Sequence[Run]
    ) -> float:
        """Kept on disk, or a second run might pick other segments and have to compile those."""
        if not self._trial.has_fresh_results(segment, kernel.code):
            return math.inf
        key = f"{costs.machine(self.lowered.device)}{segment.key}{self.shapes.sizes}"
        if (share := cache.load("segments", key)) is None:
            cache.store("segments", key, share := self._timed_share(kernel, segment, plain, runs))
        return float(share)

    def _timed_share(
        self, kernel: _Kernel, segment: Segment, plain: Segment, runs: Sequence[Run]
    ) -> float:
        """`plain` is timed beside it if there is room, as a machine's speed drifts."""
        trial, storages = self._trial, self.lowered.problem.storages
        # It writes nothing in place.
        more = max((storages[r.reused].size for r in runs if r.reused is not None), default=0)
        has_room = self._most_bytes(plain, runs) + more <= self.budget
        taken = seconds = math.inf
        for _ in range(2):
            seconds = min(seconds, trial.plain_seconds(plain) if has_room else self._seconds(runs))
            taken = min(taken, trial.seconds(segment, kernel.code))
            if taken < seconds:
                break
        return taken / seconds if seconds else max(taken, 1.0)

    def _most_bytes(self, segment: Segment, runs: Sequence[Run]) -> int:
        """While it is timed, nothing that it takes is freed."""
        sizes = {name: self.shapes.sizes.of(spec).nbytes for name, spec in segment.takes.items()}
        takes = sum(nbytes for name, nbytes in sizes.items() if not self._trial.resident.get(name))
        growth = max(run.during - run.reserved for run in runs) - runs[0].before
        return takes + growth + sum(sizes[name] for name in segment.dying)

    def _is_light(self, run: Run) -> bool:
        return segments.kind(self.lowered, run.op, run.again) == "light"

    def _seconds(self, runs: Iterable[Run]) -> float:
        """On PyTorch's own kernels."""
        nodes = (self.lowered.accesses[run.op].node for run in runs)
        return sum(self.lowered.joint.computations[n].outcome.seconds for n in nodes if n)


def seconds_saved(lowered: Lowered, runs: Sequence[Run], fusion: Fusion | None) -> float:
    """How much less the program takes than the planner's prices add up to, by writing in place and
    by what its segments were measured to take."""
    saved, unplanned = 0.0, lowered.eager.ops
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


def _is_faster(kernel: _Kernel, is_large: bool) -> bool:
    return kernel.share is not None and kernel.share < 1 + _NOISE * is_large
