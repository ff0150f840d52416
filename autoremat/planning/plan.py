"""`make_plan`: the passes from a capture to a program. Every entry point calls it."""

from __future__ import annotations

import dataclasses
import functools
import gc
import itertools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from autoremat import reports
from autoremat.compat.patches import collector_paused, confined
from autoremat.devices.homes import residents
from autoremat.ir.graph import JointGraph
from autoremat.ir.seeds import Seeds
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture.capture import Capture
from autoremat.passes.emit import layouts
from autoremat.passes.emit.inductor import Fuser, Fusion, seconds_saved
from autoremat.passes.emit.rewrite import Program, rewrite
from autoremat.passes.emit.segments import Shapes
from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.variants.changes import Tile, Variant
from autoremat.passes.variants.fuse.costs import for_variants
from autoremat.planner.problem import Schedule
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import Solution, peak_floor
from autoremat.planning import offload
from autoremat.planning.allowance import check_fits
from autoremat.planning.candidates import Candidates
from autoremat.planning.choices import choose
from autoremat.planning.job import Allowance, Job, Setting, Solved
from autoremat.planning.pace import is_large
from autoremat.planning.programs import joint_at
from autoremat.reports import PlanReport
from autoremat.values.text import format_bytes

_NO_BOUND = "This schedule was solved at other sizes and simulated at these, so it has no bound."


@dataclass(frozen=True, eq=False)
class Plan:
    job: Job
    variant: Variant
    solution: Solution
    program: Callable[[], Program]
    report: Callable[[], PlanReport]
    """Made when asked for, since there may be a plan for each of thousands of lengths."""
    report_at: Callable[[Sizes, Job], PlanReport]
    """Of the same schedule at other sizes."""
    staying: int = 0
    """The bytes of the parked weights that it leaves on the device."""
    workspace: int | None = None
    """Its operators' largest. None if that tells nothing of theirs at other sizes."""

    @property
    def can_resume(self) -> bool:
        """Whether its backward can start from less than its forward has kept."""
        return type(self.job.setting) is Setting and self.job.options.update is None

    @property
    def is_last_resort(self) -> bool:
        """Whether it is the lowest that there is, for a budget that none meets."""
        return self.job.allowance == Allowance(None)

    def make_room(self, unplanned: int = 0) -> None:
        """Before each pass. Other plans' weights stay on the device only if this one has room."""
        spare = self.solution.budget - self.solution.peak - max(unplanned, 0)
        residents(self.job.device.place).allow(max(spare, 0) + self.staying)

    def forward_peak(self) -> int:
        """The step's predicted bytes at their highest, before this piece's backward."""
        curve = self.report()._ledger.curve
        return max(curve.held[: curve.boundary], default=0)


@confined
def make_plan(capture: Capture, seeds: Seeds, sizes: Sizes, job: Job) -> Plan:
    with job.history.progress.shown(), collector_paused():
        graph = joint_at(capture, seeds, sizes)  # resize

        def solve(job: Job) -> Solved:
            candidates = Candidates(graph, job)  # find_changes, alias, lower, constrain, allowance
            solved = choose(candidates, capture.is_symbolic)  # apply_variant to solve, for each
            check_fits(solved)
            return solved if offload.is_reserved(solved) else solve(job)

        solved = job.setting.agree(solve, graph, job)
        fusion = _compile(solved, capture, graph, sizes)
        program = _emit(solved, capture, fusion)
        report, report_at = _describe(solved, capture, sizes, fusion, program)
        # Garbage with a traceback would keep the callers' frames, and so the step's tensors.
        gc.collect(0)
        storages, solution = solved.candidate.problem.storages, solved.solution
        staying = sum(storages[move.storage].size for move in solution.moves if move.kind == "stay")
        own = solved.candidate.variant, solution, program, report, report_at
        return Plan(solved.job, *own, staying, _workspace(solved.candidate.source))


def _workspace(lowered: Lowered) -> int | None:
    """A convolution's may be all that is free, and nothing is known of a custom operator's."""
    targets = {access.node.target for access in lowered.accesses if access.node}
    is_custom = any(getattr(target, "namespace", "aten") != "aten" for target in targets)
    is_open = is_custom or any("convolution" in op.name for op in lowered.problem.ops)
    return None if is_open else max(op.workspace for op in lowered.problem.ops)


def _compile(solved: Solved, capture: Capture, graph: JointGraph, sizes: Sizes) -> Fusion | None:
    job, lowered, solution = solved.job, solved.candidate.source, solved.solution
    if not job.is_compiled:
        return None
    programs, shapes = job.history.programs, Shapes(graph, capture.symbols, sizes)
    is_first = next(programs.plans.get(capture, None, itertools.count)) == 0
    tick = job.history.progress.stage("compiling")
    probe = for_variants(graph, job.device, tick, solution.budget)
    channels_last = type(job.setting) is Setting and programs.layouts.get(
        capture, None, lambda: layouts.pays(lowered, probe)
    )

    def may_compile(is_long: bool) -> bool:
        return is_first or (job.compiles and (is_long or solved.levels is None))

    def fuser(schedule: Schedule, budget: float) -> Fuser:
        cuts = programs.cuts(capture, lowered, schedule, shapes)
        runs = simulate(lowered.problem, schedule).runs
        return Fuser(lowered, shapes, cuts, runs, budget, programs.kernels, tick, may_compile)

    for schedule in solved.levels.even(lowered) if solved.levels and is_first else ():
        fuser(schedule, math.inf).prepare(channels_last)
    # Ranks that share a graph must round alike, or what they each hold a copy of would drift.
    return fuser(solution.schedule, solution.budget).fuse(job.setting.common, channels_last)


def _emit(solved: Solved, capture: Capture, fusion: Fusion | None) -> Callable[[], Program]:
    lowered, schedule = solved.candidate.source, solved.solution.schedule
    fused = {} if fusion is None else fusion.fused
    if capture.is_symbolic:
        program = solved.job.history.programs.get(capture, lowered, schedule, fused)
        return lambda: program
    return functools.cache(lambda: rewrite(lowered, simulate(lowered.problem, schedule), fused))


def _describe(
    solved: Solved,
    capture: Capture,
    sizes: Sizes,
    fusion: Fusion | None,
    program: Callable[[], Program],
) -> tuple[Callable[[], PlanReport], Callable[[Sizes, Job], PlanReport]]:
    job, variant, solution = solved.job, solved.candidate.variant, solved.solution
    notes, seeds, is_shared = [], solved.candidate.source.joint.seeds, capture.is_symbolic
    if (
        is_large(solved.candidate.problem)
        and job.history.pace.steps < job.history.pace.due < math.inf
    ):
        notes += [
            "This is a quick plan. The search for a faster one follows step "
            f"{job.history.pace.due}, by when it could have paid for itself."
        ]
    if fusion is not None:
        notes += [
            f"Inductor runs {len(fusion.fused)} of the {fusion.segments} segments that it "
            "compiled; the rest were slower or did not fit."
        ]
    if job.device.is_estimate and job.device.prices.basis:
        notes += [job.device.prices.basis]
    if pools := solved.candidate.problem.pools:
        notes += [f"The budget holds on each of {', '.join(pools)}. Peaks are the fullest one's."]

    def report(lowered: Lowered, solution: Solution) -> PlanReport:
        is_unbounded = is_shared and solution.added_cost and not solution.lower_bound
        found = reports.describe(lowered.graph, solution, job.device.name, lambda: {"": program()})
        peak = found.predicted_peak if fusion is None else fusion.peak
        saved = found._ledger.share(seconds_saved(lowered, found._ledger.simulation.runs, fusion))
        return dataclasses.replace(
            found,
            predicted_peak=peak,
            saving=max(found.saving + saved, 0.0),
            estimated=job.device.is_estimate,
            notes=(
                *[_NO_BOUND] * bool(is_unbounded),
                *notes,
                *_why_tiles(lowered, solution, variant),
            ),
        )

    # Its graph is made again, to save memory. A strong reference would keep its cache entry alive.
    captured = weakref.ref(capture)

    def report_at(other: Sizes, job: Job) -> PlanReport:
        alive = captured()
        assert alive is not None, "a step's parts hold their captures"
        candidate = Candidates(joint_at(alive, seeds, other), job).candidate(variant)
        if other == sizes:
            return report(candidate.source, solution)
        simulated = Solution.of(candidate.problem, solution.schedule, solution.budget)
        return report(candidate.source, simulated)

    if is_shared:
        return functools.partial(report_at, sizes, job), report_at
    return functools.cache(functools.partial(report, solved.candidate.source, solution)), report_at


def _why_tiles(lowered: Lowered, solution: Solution, variant: Variant) -> list[str]:
    if lowered.traced is None or not any(isinstance(change, Tile) for change in variant):
        return []
    if (floor := peak_floor(lowered.traced.problem)) > solution.budget:
        return [
            f"The step is in tiles because one of its operators would need {format_bytes(floor)}."
        ]
    return ["The step is in tiles because the search found no plan as good without them."]
