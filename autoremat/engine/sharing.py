"""Shares a step's budget between its pieces, and makes the plan of each.

A piece is planned beside what the earlier ones hold, and leaves room for what followed it in the
last step, so that all of them keep about the same share of their activations. Where that forecast
is missing or wrong, the earlier pieces let go of what they can recompute.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from autoremat.distributed.ranks.rank import Rank
from autoremat.engine.open_step import OpenStep, Part
from autoremat.ir.seeds import Seeds
from autoremat.passes.capture.capture import Capture
from autoremat.passes.capture.captures import Match
from autoremat.passes.emit.rewrite import Program
from autoremat.passes.lowering.reserves import without_outside_loss
from autoremat.planner.simulator import simulate
from autoremat.planning import ranges
from autoremat.planning.job import Allowance, Job, Loss
from autoremat.planning.plan import Plan, make_plan
from autoremat.planning.programs import PerCapture, lowered_at
from autoremat.runtime.program import ProgramRun
from autoremat.values.budgets import BudgetError

_COMPILED_AT = 3
"""Compile for sizes that vary once they have been seen this many times."""
MARGIN = 256
"""One part in so many of the budget is left at a cut, for small things such as metrics."""
_MOST_FORECASTS = 1024
_MOST_MISSES = 8
_FAR_ABOVE = 1.1


class Plain(NamedTuple):
    """A piece's bytes with nothing recomputed."""

    kept: int
    peak: int


class Forecast(NamedTuple):
    """What came between a piece's forward and its backward, the last time."""

    nbytes: int
    """The piece's own size then, by which the others scale."""
    peak: int
    """Of the later pieces, with nothing recomputed."""
    least: int
    """What they are known to need."""
    lasting: int
    """What they leave behind, such as gradients."""


class Sharing:
    """The plans of one model's pieces."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._plans, self._plain = rank, PerCapture(1 << 14), PerCapture(1 << 14)
        self._ranges = PerCapture(16)
        self._forecasts: dict[Hashable, Forecast] = {}
        self._least: dict[Hashable, float] = {}
        """For the pieces that have found too little room: their minimum, over their size."""
        self._missed: dict[Hashable, list[tuple[int, int]]] = {}
        """For those that have missed their share: the last few shares, each with the minimum."""

    def plan_alone(self, match: Match, job: Job) -> Plan | None:
        """None for a sharded model in which nothing needs a gradient."""
        capture, sizes = match.capture, match.binding.sizes
        seeds = job.history.seeds_of(capture)
        uses = next(self._plans.get(capture, sizes, lambda: itertools.count(1)))
        compiles = job.options.compile and (not capture.is_symbolic or uses >= _COMPILED_AT)
        job = dataclasses.replace(job, compiles=compiles)
        return self._rank.plan(match, seeds, job, functools.partial(self._plan, match, seeds))

    def plan(
        self,
        key: Hashable,
        match: Match,
        nbytes: int,
        job: Job,
        step: OpenStep,
        is_final: bool,
        coming: int = 0,
    ) -> Plan | None:
        """The plan for the step's next piece. `is_final` if nothing comes before its backward.

        `coming` is what the step will hold outside its plans by the time that the piece ends.
        """
        unit = 1 << max(min(step.ledger.budget or nbytes, nbytes) // MARGIN, 1).bit_length() - 1
        attempt = functools.partial(self._plan_beside, key, match, nbytes, job, step, is_final)
        if unit > 1 and job.is_loss_seen and not is_final:
            # The margin grows with the budget, so a minimum that included it might not work.
            with contextlib.suppress(BudgetError):
                return attempt(coming, unit)
            unit = 1
        return attempt(coming, unit)

    def _plan_beside(
        self,
        key: Hashable,
        match: Match,
        nbytes: int,
        job: Job,
        step: OpenStep,
        is_final: bool,
        coming: int,
        unit: int,
    ) -> Plan | None:
        """What else the step holds is rounded up to `unit`, which is also the margin at a cut."""
        forecast = None if is_final else self._forecasts.get(key)
        margin = unit * (job.is_loss_seen and not is_final)
        if forecast is not None and forecast.peak + forecast.lasting <= margin:
            forecast = None
        if not (step.parts or forecast or step.tape):
            if not _is_in_bytes(job):
                unit, margin = 1, 0
            held = _rounded(max(step.ledger.held_bytes(), coming), unit)
            loss = job.loss._replace(lasting=job.loss.lasting + margin)
            job = dataclasses.replace(job, besides=job.besides + held, loss=loss)
            return self.plan_alone(match, job)
        if job.options.limit.kind == "share" and job.history.declared is None:
            later = forecast.peak * nbytes // forecast.nbytes if forecast else 0
            plain = sum(self.plain(part.match).kept for part in step.parts if part.run())
            plain += max(self.plain(match).peak, self.plain(match).kept + later)
            step.ledger.budget = max(step.ledger.budget or 0, int(job.options.limit.amount * plain))
        if job.options.limit.kind == "min":
            step.ledger.shed()  # A piece may reach its least peak with much kept.
        while True:
            held = _rounded(max(step.ledger.held_bytes(), coming), unit)
            besides = dataclasses.replace(job, besides=job.besides + held)
            shared = self._shared_job(besides, match, nbytes, step, forecast, margin, unit)
            try:
                return self.plan_alone(match, shared)
            except BudgetError as error:
                own = error.minimum - shared.besides - shared.loss.passing
                self._least[key] = max(own / max(nbytes, 1), self._least.get(key, 0))
                if not step.ledger.shed():
                    raise

    def share(self, match: Match, job: Job) -> int:
        """The bytes that a share comes to for this piece alone."""
        seeds = job.history.seeds_of(match.capture)
        return int(job.options.limit.amount * self.plain(match, seeds).peak)

    def note_missed_share(self, key: Hashable, match: Match, job: Job, minimum: int) -> None:
        misses = self._missed.setdefault((key, job.history.seeds_of(match.capture)), [])
        misses[:] = [*misses[1 - _MOST_MISSES :], (self.share(match, job), minimum)]

    def will_miss_share(self, key: Hashable, match: Match, job: Job) -> bool:
        """Whether its minimum at another size shows that a search would be in vain at this one."""
        misses = self._missed.get((key, job.history.seeds_of(match.capture)))
        if not misses:
            return False
        own = self.share(match, job)
        least = max(minimum * min(own / max(share, 1), 1) for share, minimum in misses)
        return least > _FAR_ABOVE * max(own, job.history.largest_share)

    def is_followed(self, key: Hashable) -> bool:
        """Whether anything came between this piece and its backward in the last step."""
        return key in self._forecasts and any(self._forecasts[key][1:])

    def plain(self, match: Match, seeds: Seeds | None = None) -> Plain:
        capture, sizes, seeds = match.capture, match.binding.sizes, seeds or match.capture.seeds

        def simulated() -> Plain:
            problem = without_outside_loss(lowered_at(capture, seeds, sizes).eager)
            run = simulate(problem, range(len(problem.ops)))
            return Plain(sum(problem.storages[storage].size for storage in run.kept), run.peak)

        return self._plain.get(capture, (seeds, sizes), simulated)

    def backward(
        self,
        step: OpenStep,
        part: Part,
        run: ProgramRun,
        seeds: Seeds,
        kept: frozenset[str],
        given: Sequence[Any],
    ) -> Program:
        """The program for a backward pass, within the same budget if the plan did not expect it."""
        step.on_backward()
        plan, (capture, sizes) = part.plan, (part.match.capture, part.match.binding.sizes)
        job, program, solution = plan.job, plan.program(), plan.solution
        seeded = sum(job.device.footprint(g.nbytes) for g in given if g is not None)
        unseen = step.ledger.unseen_bytes(seeded + part.outside) * plan.can_resume
        others = step.ledger.held_bytes(run, given) + unseen
        if not run.has_had_a_backward:
            self._note_forecast(step, part, others)
        others -= 0 if job.is_loss_seen else min(part.guessed[0], max(others - part.held_before, 0))
        unplanned = others + part.outside - job.besides - job.loss.lasting
        is_limited = step.ledger.budget is not None or job.options.limit.kind == "share"
        scratch, slack = step.ledger.scratch_bytes(), solution.budget - solution.peak
        is_tight = is_limited and plan.can_resume and unplanned + scratch > slack
        is_expected = (seeds, kept) == (program.seeds, program.kept) and not is_tight
        votes = job.setting.votes(None if is_expected else (seeds, (*sorted(kept),)))
        if votes is None:
            step.ledger.peak = max(step.ledger.peak, solution.peak + unplanned)
            plan.make_room(unplanned)
            return program
        if job.options.limit.kind == "share" and job.history.declared is None:
            share = int(job.options.limit.amount * self.plain(part.match, seeds).peak)
            granted = 0 if plan.is_last_resort else solution.budget
            step.ledger.budget = max(step.ledger.budget or 0, share, granted)
        scratch += solution.budget // MARGIN if others else 0
        job = dataclasses.replace(
            job,
            compiles=False,
            variant=plan.variant,
            given=None,
            start=None,
            kept=kept - program.turned,
            offloaded=program.offloaded,
            earlier_budget=solution.budget,
            allowance=job.allowance
            if step.ledger.budget is None or job.allowance is None
            else Allowance(step.ledger.budget),
            besides=part.outside + _rounded(others + scratch, 1) * is_limited,
            loss=job.loss._replace(passing=0, lasting=part.reserved),
        )
        resume = functools.partial(_lenient_plan, capture, seeds, sizes, job)
        resumed = self._plans.get(capture, (plan, votes, job.besides, job.allowance), resume)
        if resumed.solution.peak > (step.ledger.budget or math.inf) and step.ledger.shed(but=run):
            return self.backward(step, part, run, seeds, kept, given)
        peak = resumed.solution.peak + (-scratch if is_limited else others)
        step.ledger.peak = max(step.ledger.peak, peak)
        if seeds != program.seeds and not run.has_had_a_backward:
            job.history.seeds[capture] = seeds
            part.resumed = resumed if kept == program.kept else None
        resumed.make_room()
        return resumed.program()

    def _plan(self, match: Match, seeds: Seeds, job: Job, key: Hashable) -> Plan:
        capture, sizes = match.capture, match.binding.sizes
        own = job.compiles, job.allowance, job.is_loss_seen, job.history.pace.is_over
        key = seeds, own, job.options.update, job.hooks_free and job.hooked, key

        def make() -> Plan | BudgetError:
            if not ranges.applies(capture, job):
                return _attempt(capture, seeds, sizes, job)
            known = self._ranges.get(capture, key, ranges.Ranges)
            if (plan := known.find(capture, seeds, sizes, job)) is not None:
                return plan
            if isinstance(made := _attempt(capture, seeds, sizes, job), Plan):
                known.add(made, sizes)
            return made

        found = self._plans.get(capture, (key, sizes, job.besides, job.loss), make)
        if isinstance(found, BudgetError):
            raise BudgetError(str(found), found.minimum)
        return found

    def _shared_job(
        self,
        job: Job,
        match: Match,
        nbytes: int,
        step: OpenStep,
        forecast: Forecast | None,
        margin: int,
        unit: int,
    ) -> Job:
        passing, lasting = 0, margin
        if forecast is not None:
            peak, least, lasting = (n * nbytes // forecast.nbytes for n in forecast[1:])
            room = max((step.ledger.budget or 0) - job.besides, 0)
            passing = min(max(peak * room // (self.plain(match).kept + peak or 1), least), peak)
            lasting = _rounded(lasting + margin, unit)
            passing = _rounded(max(passing - lasting, 0), unit)
        return dataclasses.replace(
            job,
            allowance=job.allowance
            or (Allowance(step.ledger.budget) if step.ledger.budget else None),
            loss=Loss(job.loss.lasting + lasting, passing),
            is_one_of_several=True,
            is_loss_seen=job.is_loss_seen or bool(forecast and forecast.peak > lasting),
        )

    def _note_forecast(self, step: OpenStep, part: Part, others: int) -> None:
        step.note_passing()
        at, lasting = step.parts.index(part), max(others - part.held_before, 0)
        kept, peak = 0, part.passing
        if part is step.parts[-1] and lasting <= part.guessed[0] and peak <= part.guessed[1]:
            lasting = peak = 0  # The room that every plan leaves for a loss has been enough.
        least = peak
        for later in step.parts[at + 1 :]:
            plain = self.plain(later.match)
            own = max(plain.peak + later.reserved, plain.kept + later.passing)
            peak = max(peak, kept + own)
            least = max(least, int(self._least.get(later.key, 0) * later.nbytes))
            kept += plain.kept * later.is_trained
        if len(self._forecasts) > _MOST_FORECASTS:
            self._forecasts.clear()
        self._forecasts[part.key] = Forecast(max(part.nbytes, 1), peak, least, lasting)


def _is_in_bytes(job: Job) -> bool:
    """Other budgets grow with the step, so they need no margin for small things."""
    return job.options.limit.kind in ("bytes", "total", "auto")


def _rounded(nbytes: int, unit: int) -> int:
    """Up, to a multiple of `unit` with few digits, so that it seldom makes for a new plan."""
    unit = max(unit, 1 << max(nbytes.bit_length() - 6, 0))
    return -(-nbytes // unit) * unit


def _attempt(capture: Capture, seeds: Seeds, sizes: Any, job: Job) -> Plan | BudgetError:
    """A piece that has to share is refused once, and not searched for again at every step."""
    try:
        return make_plan(capture, seeds, sizes, job)
    except BudgetError as error:
        if not (job.besides or any(job.loss) or job.is_loss_seen):
            raise
        return BudgetError(str(error), error.minimum)


def _lenient_plan(capture: Capture, seeds: Seeds, sizes: Any, job: Job) -> Plan:
    """A step that has begun is not refused. It goes on with the least that it can, and warns."""
    with contextlib.suppress(BudgetError):
        return make_plan(capture, seeds, sizes, job)
    return make_plan(capture, seeds, sizes, dataclasses.replace(job, allowance=Allowance(None)))
