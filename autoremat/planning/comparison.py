"""`pick`: compares the variants of a graph.

Each candidate is a problem of its own, and is judged by the whole step that a quick solve finds for
it within the budget. Changes are tried one after another, each on top of the best so far. A deep
graph's fusions are compared on a few of its layers, and only the winners together on all of it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from autoremat import cache
from autoremat.passes.variants import changes
from autoremat.passes.variants.changes import Change, Fuse, Tile, Variant, with_change
from autoremat.planner.constraints import Cap
from autoremat.planner.problem import Schedule, runs_of
from autoremat.planner.simulator import ScheduleError, simulate
from autoremat.planner.solver import InfeasibleError, Solution, peak_floor, solve
from autoremat.planning.candidates import Candidates, TileSizes
from autoremat.values.budgets import BudgetError

_MARGIN = 0.005
"""The share of the step's time, or of the least peak, that a change has to save."""
MARGIN_WITH_ROOM = 0.05
"""The same when the traced graph fits as it is, since that has PyTorch's own results."""
CROWDING = 1 / 16
"""A span's few wide tensors crowd a plan if one of them takes this share of the budget."""
_CROWDED = 0.25
"""The share of a step that has to be recomputation before its heads and casts are tried."""
MOST_PARTS = 3
_TRIAL_SHARE = 1 / 8
_TRIAL_SECONDS_PER_OP = 4e-4


def pick(candidates: Candidates, budget: int | None) -> Variant:
    """The variant with the fastest step in `budget`, or with None the fastest of the lowest.

    If none fits, it is the one for a budget of 0. That has the least peak and owes nothing to
    measured times, so that a minimum which has been reported works again.
    """
    offers = candidates.tiles(budget or None), candidates.fusions(), candidates.stashes()
    if not (any(offers) or candidates.may_tile):
        return ()
    terms = candidates.candidate(()).problem, budget, candidates.job.options.time_limit
    # The same bytes may have other axes, along which a remembered tile would cut nothing.
    shapes = [value.spec.shape for value in candidates.traced.source.joint.values.values()]
    rules = candidates.sizes_vary, candidates.may_tile, candidates.is_open
    key = repr((terms, shapes, rules, [tiling.sizes for tiling in offers[0]], offers[1:]))
    known = {str(change): change for change in offers[2]}
    remembered = cache.load("variants", key)
    if isinstance(remembered, list):
        return tuple(known.get(str(change), change) for change in changes.parse(remembered))
    best = _Comparison(candidates, budget).run(*offers)
    variant = best.variant if best.fits or not budget else pick(candidates, 0)
    cache.store("variants", key, changes.spelled(variant))
    return variant


@dataclass(frozen=True)
class Trial:
    """What a quick solve has found for a variant. If it does not fit, `peak` is its least."""

    variant: Variant
    peak: float
    seconds: float = math.inf
    added: float = 0.0
    """The part of `seconds` that is recomputation."""
    schedule: Schedule = ()

    @property
    def fits(self) -> bool:
        return self.seconds < math.inf


class _Comparison:
    """Tries changes one after another, and holds the best trial so far."""

    def __init__(self, candidates: Candidates, budget: int | None) -> None:
        self._candidates, self._budget = candidates, budget
        self._best = self._trial(())
        problem = candidates.traced.problem
        self._has_room = self._best.fits and len(runs_of(self._best.schedule)) == len(problem.ops)
        self._worth = MARGIN_WITH_ROOM / 2 * problem.step_cost
        is_content = self._has_room and not candidates.job.is_compiled
        self._margin = problem.step_cost * (MARGIN_WITH_ROOM if is_content else _MARGIN)

    def run(self, tiles: list[TileSizes], fusions: list[Change], stashes: list[Change]) -> Trial:
        start = self._best
        margin, self._margin = self._margin, min(self._margin, _MARGIN * start.seconds)
        self._try_tiles(tiles)
        for change in self._try_by_sample(fusions):
            self._offer(self._trial(with_change(self._best.variant, change)))
        # These are for what the others leave. Where sizes vary, each size has to find them again.
        is_slow = self._best.added > self._worth and not self._candidates.sizes_vary
        if not self._best.fits or self._budget is None or is_slow:
            is_timed = self._best.fits and self._budget is not None
            fused = without_tiles(self._best.variant) if is_timed else (*lean(fusions),)
            self._try_all_tiles(fused)
            self._try_samples(fused)
        if stashes and not (self._has_room and self._budget is not None):
            self._try_stashes(stashes)
        is_slight = self._has_room and self._best.seconds > start.seconds - margin
        return start if is_slight and self._budget is not None else self._best

    def _try_by_sample(self, fusions: list[Change]) -> list[Change]:
        """Settle a deep graph's fusions with one trial. Returns those that are still to try."""
        sample = self._candidates.variants.sample if len(fusions) > 1 else None
        if sample is None:
            return fusions
        repeated = sample[0].fusions()
        is_timed = self._best.fits and self._budget is not None
        # The least peak must not depend on times.
        if chosen := self._paying(repeated, sample[1]) if is_timed else lean(repeated):
            trial = self._trial(functools.reduce(with_change, chosen, self._best.variant))
            if not self._offer(trial) and (is_timed or not self._budget):
                return fusions
        return [change for change in fusions if change not in repeated]

    def _paying(self, fusions: list[Change], repeats: float) -> list[Change]:
        """Those that speed up a few layers which keep as much as they do in the best plan."""
        whole = self._candidates.candidate(self._best.variant).problem
        run = simulate(whole, self._best.schedule)
        saved = run.kept | {c.move.storage for c in run.copies}
        storages = (whole.storages[s] for s in saved - {c.move.storage for c in run.fetches})
        kept = sum(storage.size for storage in storages if not storage.held)

        def seconds(variant: Variant) -> float:
            try:
                problem = self._candidates.sampled((*self._best.variant, *variant))
            except BudgetError:  # One of its operators is too large to measure.
                return math.inf
            held = sum(
                storage.size
                for storage, op in zip(problem.storages, problem.producer, strict=True)
                if storage.held and op < problem.boundary
            )
            cap = Cap(held + int(kept / repeats), problem.boundary)
            ample = cap.size + 2 * simulate(problem, range(len(problem.ops))).peak
            try:
                found = solve(problem.constrained(caps=[cap]), ample, gap=math.inf, reorder=False)
            except InfeasibleError:
                return math.inf
            return repeats * (problem.step_cost + found.added_cost)

        chosen: Variant = ()
        best = seconds(chosen)
        if best == math.inf:
            return fusions
        for change in fusions:
            if (took := seconds(with_change(chosen, change))) < best - self._margin:
                chosen, best = with_change(chosen, change), took
        return list(chosen)

    def _try_tiles(self, tilings: Sequence[TileSizes], others: Variant = ()) -> None:
        """Smaller tiles are slower and need less, so stop at the first that is worse."""
        for tiling in filter(self._could_win, tilings):
            previous = None
            for variant in tiling.sizes:
                if previous is not None and self._is_hopeless(previous, tiling):
                    break
                trial = self._trial((*variant, *others))
                self._offer(trial)
                if previous is not None and not self._beats(trial, previous):
                    break
                if previous is not None and not trial.fits:  # The next would gain less again.
                    lacking = trial.peak - self._budget if self._budget else _MARGIN * trial.peak
                    if previous.peak - trial.peak < lacking:
                        break
                if trial.fits and others and self._budget is not None:
                    break
                previous = trial

    def _try_all_tiles(self, fusions: Variant) -> None:
        """Heads run their attention again, which costs more than almost any recomputation."""
        best = self._best
        if not best.fits or self._budget is None or best.added > _CROWDED * best.seconds:
            tiling = self._candidates.all_tiles(self._budget or None)
            if tiling is not None:
                self._try_tiles([tiling], fusions)

    def _try_samples(self, fusions: Variant) -> None:
        """Stops at the first part that fits with nothing recomputed. Spans nest in the least."""
        candidates = self._candidates
        parts = candidates.sample_tiles(self._budget)[:MOST_PARTS]
        nested = (candidates.inside(tile, self._budget or None) for tile in parts[-1:])
        for tiles in itertools.chain(zip(parts), itertools.chain.from_iterable(nested)):
            self._offer(trial := self._trial((*tiles, *fusions)))
            if self._budget and trial.fits and not trial.added:
                break

    def _is_hopeless(self, trial: Trial, tiling: TileSizes) -> bool:
        """Whether the trial misses the budget by more than any smaller tiles could give back."""
        return trial.peak - (self._budget or math.inf) > tiling.tile_bytes

    def _could_win(self, tiling: TileSizes) -> bool:
        """Where a plan fits, a tile pays only by making room, and by rerunning less than that."""
        best, group = self._best, tiling.narrowest
        if not best.fits or self._budget is None or not group.seconds:
            return True
        return best.added > group.seconds and group.nbytes > CROWDING * self._budget

    def _try_stashes(self, stashes: list[Change]) -> None:
        """Offer them all, and then only those that the plan made use of."""
        base = self._best.variant
        trial = self._trial((*base, *stashes))
        if trial.fits:
            lowered = self._candidates.candidate(trial.variant).source
            run = simulate(dataclasses.replace(lowered.problem, caps=()), trial.schedule)
            kept = {lowered.names[storage] for storage in run.kept}
            known = self._candidates.variants.stashes.values()
            used: list[Change] = [stash.change for stash in known if stash.packed_name in kept]
            if used and used != stashes:
                self._offer(self._trial((*base, *used)))
        self._offer(trial)

    def _offer(self, trial: Trial) -> bool:
        """Where only the peak counts, a tie is taken too: it may let a later change lower that."""
        is_tie = self._budget == 0 and trial.peak == self._best.peak < math.inf
        is_taken = is_tie or self._beats(trial, self._best)
        self._best = trial if is_taken else self._best
        return is_taken

    def _beats(self, trial: Trial, other: Trial) -> bool:
        if not other.fits:
            return trial.fits or trial.peak < other.peak
        if self._budget is None and abs(trial.peak - other.peak) > _MARGIN * other.peak:
            return trial.peak < other.peak
        return trial.seconds < other.seconds - self._margin

    def _trial(self, variant: Variant) -> Trial:
        return try_variant(self._candidates, variant, self._budget)


def best_of(candidates: Candidates, budgets: Mapping[Variant, int]) -> Variant:
    """The fastest within its budget, or else the lowest."""
    trials = (try_variant(candidates, variant, budget) for variant, budget in budgets.items())
    return min(trials, key=lambda trial: (trial.seconds, trial.peak)).variant


def least_peak(candidates: Candidates, variant: Variant) -> float:
    """By a brief search. A full one reaches at least that."""
    return try_variant(candidates, variant, 0).peak


def try_variant(
    candidates: Candidates,
    variant: Variant,
    budget: int | None,
    search: Callable[..., Solution] = solve,
) -> Trial:
    problem = None
    with contextlib.suppress(BudgetError):
        problem = candidates.candidate(variant).problem
    if problem is None:
        return Trial(variant, math.inf)
    if budget and (floor := peak_floor(problem)) > 1.25 * budget:
        # Another order of the backward can lower the floor, but not by that much.
        return Trial(variant, floor)
    if not budget:
        problem = dataclasses.replace(problem, caps=())
    limit = candidates.job.options.time_limit
    limit = min(limit, max(limit * _TRIAL_SHARE, len(problem.ops) * _TRIAL_SECONDS_PER_OP))
    try:
        found = search(
            problem, budget, time_limit=limit, gap=math.inf, is_brief=True, tick=candidates.tick
        )
    except InfeasibleError as failure:
        return Trial(variant, failure.minimum)
    except ScheduleError:  # A pin cannot be met. The full solve says so, if nothing else wins.
        return Trial(variant, math.inf)
    seconds = problem.step_cost + found.added_cost
    return Trial(variant, found.peak, seconds, found.added_cost, found.schedule)


def lean(fusions: list[Change]) -> list[Change]:
    """A norm that takes in the residual sum makes two results, of which neither can go alone."""
    return [change for change in fusions if not (isinstance(change, Fuse) and change.residual)]


def without_tiles(variant: Variant) -> Variant:
    return tuple(change for change in variant if not isinstance(change, Tile))
