"""`choose`: settles the variant of a graph together with what to recompute.

They come from a stored plan, another rank, other sizes, a quick plan, or else a comparison of
variants. The full solve then runs on its winner, so a plan's bound holds for its variant.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

from autoremat import cache
from autoremat.passes.variants.changes import Stashing, Tile, Variant, with_change
from autoremat.passes.variants.tile.seeds import HEADS, SAMPLES
from autoremat.planner.problem import Problem
from autoremat.planner.simulator import ScheduleError, simulate
from autoremat.planner.solver import Solution
from autoremat.planning import ladder, offload, resident, solves, stored
from autoremat.planning.candidates import Candidates, TileSizes
from autoremat.planning.comparison import (
    CROWDING,
    MARGIN_WITH_ROOM,
    MOST_PARTS,
    lean,
    least_peak,
    pick,
    try_variant,
    without_tiles,
)
from autoremat.planning.constraints import Candidate
from autoremat.planning.job import Setting, Solved
from autoremat.planning.levels import Levels
from autoremat.values.budgets import BudgetError
from autoremat.values.text import format_bytes

_GROWTH = 2
"""Where sizes vary, variants are compared again for a graph that is this many times as large."""


def choose(candidates: Candidates, sizes_vary: bool) -> Solved:
    try:
        return _choose(candidates, sizes_vary)
    except BudgetError as error:
        advice = _advice(candidates, error.minimum) if candidates.job.kept is None else []
        raise BudgetError(" ".join([str(error), *advice]), error.minimum) from None


def _advice(candidates: Candidates, minimum: int) -> list[str]:
    """What the options that are off would reach."""
    job, found, besides = candidates.job, [], candidates.room.resident + candidates.room.libraries
    if groups := candidates.groups(None) if job.options.exact else []:
        least = least_peak(candidates, TileSizes.of(groups, None).sizes[-1]) + besides
        if least < (1 - MARGIN_WITH_ROOM) * minimum:
            found.append(f"Without exact=True, tiles would reach {format_bytes(int(least))}.")
    if job.options.offload is None and job.setting.can_offload:
        variant = pick(candidates, 0) if job.variant is None else job.variant
        least = least_peak(candidates.for_job(offload.without_limit(job)), variant) + besides
        found += offload.advice(least, minimum)
    if job.options.limit.kind in ("auto", "total"):
        found += resident.advice(
            job.model, job.device, minimum - besides - (candidates.room.step or 0)
        )
    return found


def _choose(candidates: Candidates, sizes_vary: bool) -> Solved:
    job, outline = candidates.job, candidates.traced.problem.outline
    history = job.history
    if job.given is not None:
        candidate, solution = _adopted(candidates, job.given)
    elif job.kept is None and history.pace.takes_over(candidates.traced.problem):
        candidate, solution = _after_the_wait(candidates)
    elif sizes_vary or (
        job.is_one_of_several and job.kept is None and history.contests[outline] > 1
    ):
        return _from_a_ladder(candidates)
    elif job.options.plan is not None and not history.picked:
        candidate, solution = stored.restored(candidates, job.options.plan)
    else:
        search = _after_the_wait if history.pace.is_over else _fastest
        candidate, solution = _for_now(candidates) or search(candidates)
    if job.kept is None:
        history.picked[outline] = candidate.variant, candidates.unplanned_peak
        history.contests[outline] += 1
        problem, is_lowest = candidate.problem, candidates.room.step is None
        ladder.of(problem, job).add(problem, solution.schedule, is_lowest)
    return Solved(job, candidate, solution)


def _fastest(candidates: Candidates) -> tuple[Candidate, Solution]:
    job, found = candidates.job, []
    picked = pick(candidates, candidates.room.step) if job.variant is None else job.variant
    starts = {picked: ()} | dict([job.start] if job.start else [])
    for variant, start in starts.items():
        candidate = candidates.candidate(variant)
        found.append((candidate, solves.within_or_more(candidate, candidates.room, job, start)))
    return min(found, key=lambda pair: pair[0].problem.step_cost + pair[1].added_cost)


def _for_now(candidates: Candidates) -> tuple[Candidate, Solution] | None:
    """A quick plan, if the search can wait. An earlier run's search is taken from the cache."""
    job, problem = candidates.job, candidates.traced.problem
    is_free = job.variant is None and job.start is None and job.options.plan is None
    is_free = is_free and candidates.traced.pins is None
    is_own = job.is_waited_for and type(job.setting) is Setting and not job.is_compiled
    if not (is_free and is_own and candidates.room.step and job.history.pace.may_wait(problem)):
        return None
    found = None if cache.load("searched", _search_key(candidates)) else _quick(candidates)
    if found is None or not job.history.pace.put_off(problem, found[1].added_cost):
        return None
    job.history.solves += 1
    return found


def _quick(candidates: Candidates) -> tuple[Candidate, Solution] | None:
    """The first of the usual variants that fits, with the schedule of a brief search."""
    budget = candidates.room.step or 0

    def variants() -> Iterator[Variant]:
        yield from [()] * (candidates.unplanned_peak <= budget)
        fusions, least = with_change((), *lean(candidates.fusions())), CROWDING * budget
        is_crowded = 2 * _widest_product(candidates.traced.problem) > least  # It may be cast.
        tilings = candidates.tiles(budget) if is_crowded else []
        wide = [tiling.sizes[0] for tiling in tilings if tiling.narrowest.nbytes > least]
        yield (*(wide[-1] if wide else ()), *fusions)

    for trial in (
        try_variant(candidates, each, budget, solves.cached_solve) for each in variants()
    ):
        if trial.fits:
            candidate = candidates.candidate(trial.variant)
            return candidate, Solution.of(candidate.problem, trial.schedule, budget)
    return None


def _widest_product(problem: Problem) -> int:
    """The largest storage at a product or an attention, where a span could start."""
    ops = (op for op in problem.ops if "mm" in op.name or "attention" in op.name)
    storages = (storage for op in ops if not op.reuses for storage in (*op.reads, *op.makes))
    return max((problem.storages[storage].size for storage in storages), default=0)


def _after_the_wait(candidates: Candidates) -> tuple[Candidate, Solution]:
    """A budget that the quick plan has met must not be refused now."""
    try:
        found = _fastest(candidates)
    except BudgetError:
        if (quick := _quick(candidates)) is None:
            raise
        return quick
    cache.store("searched", _search_key(candidates), True)
    return found


def _search_key(candidates: Candidates) -> str:
    return repr((candidates.candidate(()).problem, candidates.room.step))


def _adopted(candidates: Candidates, given: Solution) -> tuple[Candidate, Solution]:
    """Raises `ScheduleError` if another rank's solution does not hold here."""
    candidate, budget = candidates.candidate(candidates.job.variant or ()), candidates.room.step
    peak = simulate(candidate.problem, given.schedule).peak
    if peak > (budget or peak):
        raise ScheduleError("the schedule is above this rank's budget")
    return candidate, dataclasses.replace(given, budget=budget or peak, peak=peak)


def _from_a_ladder(candidates: Candidates) -> Solved:
    """A variant and a schedule that other sizes have used, with smaller tiles if it must be."""
    job, budget = candidates.job, candidates.room.step
    picked, outline = job.history.picked, candidates.traced.problem.outline
    latest = next(reversed(picked.values()), ((), 0)) if not job.is_one_of_several else ((), 0)
    variant, peak = picked.get(outline, latest)
    is_outgrown = candidates.unplanned_peak > _GROWTH * peak
    if job.variant is None and (is_outgrown or (outline not in picked and _splits_much(variant))):
        quick = _for_now(candidates)
        variant = quick[0].variant if quick else pick(candidates, budget)
        picked[outline] = variant, candidates.unplanned_peak
    variant = _without_stashes(variant)
    if _splits_much(variant) and candidates.unplanned_peak <= (budget or 0):
        variant = without_tiles(variant)

    def smaller() -> Iterator[Variant]:
        whole = without_tiles(variant) if _splits_much(variant) else variant
        for tiling in candidates.tiles(budget):
            yield from (with_change(whole, *tiles) for tiles in tiling.sizes)
        fusions, every = without_tiles(variant), candidates.all_tiles(budget)
        yield from ((tile, *fusions) for tile in candidates.sample_tiles(budget)[:MOST_PARTS])
        yield from ((*tiles, *fusions) for tiles in (every.sizes if every else ()))

    def solved_for(variant: Variant, has_others: bool = False) -> Solved:
        candidate = candidates.candidate(variant)
        solved = _from_levels(candidates, candidate) if job.is_compiled else None
        choose = ladder.of(candidate.problem, job).choose
        return solved or Solved(job, candidate, choose(candidate, candidates.room, job, has_others))

    if job.variant is not None:
        return solved_for(job.variant)
    for each in itertools.chain([variant], smaller()):
        with contextlib.suppress(BudgetError):
            return solved_for(each, has_others=True)
    # A refusal's minimum has to work whatever earlier sizes have picked.
    return solved_for(_without_stashes(pick(candidates, 0)))


def _without_stashes(variant: Variant) -> Variant:
    """A stash is for one storage, whose name belongs to the capture that it was found in."""
    return tuple(change for change in variant if not isinstance(change, Stashing))


def _splits_much(variant: Variant) -> bool:
    spans = (change.span for change in variant if isinstance(change, Tile))
    return any(span == SAMPLES or span.endswith(HEADS) for span in spans)


def _from_levels(candidates: Candidates, candidate: Candidate) -> Solved | None:
    job, budget, problem = candidates.job, candidates.room.step, candidate.problem
    has_rules = candidate.pins or problem.link or problem.caps or problem.windows or problem.pools
    if budget is None or has_rules or job.runs_as_written:
        return None
    known, outline = job.history.levels, candidates.traced.problem.outline
    if outline not in known:
        known[outline] = Levels(candidate.source)
    solution = known[outline].fitting(candidate.source, budget)
    return Solved(job, candidate, solution, known[outline]) if solution else None
