"""The report of a step, from those of its pieces or of its tape."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from autoremat.distributed.ranks.rank import Rank
from autoremat.engine.open_step import Part
from autoremat.engine.sharing import Sharing
from autoremat.passes.capture.reads import python_reads
from autoremat.planning.options import Options
from autoremat.reports import PlanReport
from autoremat.stream.rules import BACKWARD, READS
from autoremat.values.errors import CaptureError, Origin
from autoremat.values.text import format_bytes

_SEVERAL_CALLS = "it is sharded, and the step calls it more than once or calls its modules"


def on_the_tape(report: PlanReport, reason: CaptureError | None, options: Options) -> PlanReport:
    why = "", _SEVERAL_CALLS
    if reason is not None:
        origin = reason.origin or Origin()
        line = f" ({origin.source})" if origin.source else ""
        why = origin.module, f"it {reason.reason}{line}"
    notes = ("Steps on the tape are not compiled.",) * options.compile
    return dataclasses.replace(report, opaque=(why,), notes=(*report.notes, *notes))


def of_parts(parts: Sequence[Part], rank: Rank, sharing: Sharing) -> PlanReport:
    """The tables are those of the largest piece. The figures and the cuts are the step's."""
    largest = max(parts, key=lambda part: (part.is_trained, part.nbytes))
    report = rank.reported(largest.reported)
    reports = [report if part is largest else part.reported.report() for part in parts]
    cuts = []
    for part, own in zip(parts, reports, strict=True):
        cuts += _reads(own) + ([_cut(part, own)] if _is_cut(part, parts) else [])
    report = dataclasses.replace(report, notes=(*report.notes, *cuts))
    if len(parts) == 1:
        return report
    kept = unplanned = 0
    for part in parts:
        plain = sharing.plain(part.match)
        kept *= part.key[0] > 0  # type: ignore[index]
        kept, unplanned = kept + plain.kept * part.is_trained, max(unplanned, kept + plain.peak)
    seconds = [own._ledger.step_seconds for own in reports]

    def mean(name: str) -> float:
        pairs = zip(reports, seconds, strict=True)
        return float(sum(getattr(own, name) * each for own, each in pairs) / (sum(seconds) or 1))

    note = f"The step has {len(parts)} pieces. The tables are those of the largest."
    return dataclasses.replace(
        report,
        budget=max(own.budget for own in reports),
        predicted_peak=(predicted := max(own.predicted_peak for own in reports)),
        unplanned_peak=max(unplanned, predicted),
        overhead=mean("overhead"),
        lower_bound=mean("lower_bound"),
        saving=mean("saving"),
        notes=(*report.notes, note),
    )


def with_peak(report: PlanReport, peak: int, options: Options) -> PlanReport:
    """Calls outside all plans have taken the step to `peak`."""
    peak = max(peak, report.predicted_peak)
    budget = max(peak, report.budget) if options.limit.kind in ("min", "policy") else report.budget
    return dataclasses.replace(report, predicted_peak=peak, budget=budget)


def _is_cut(part: Part, parts: Sequence[Part]) -> bool:
    return part.cut.reason != BACKWARD and (bool(part.cut.reason) or part is not parts[-1])


def _reads(report: PlanReport) -> list[str]:
    """The cuts inside one plan."""
    record, ops, runs = report._ledger.record, report._problem.ops, report._ledger.simulation.runs
    reads = (run for run in runs if ops[run.op].name == python_reads.__name__)
    return [
        f"A cut in {Origin(*record.places[record.op_places[run.op]])}, which {READS}, has "
        f"Python wait there while the plan keeps {format_bytes(run.before)}."
        for run in reads
    ]


def _cut(part: Part, report: PlanReport) -> str:
    problem = report._problem
    held = sum(
        storage.size
        for storage, op in zip(problem.storages, problem.producer, strict=True)
        if storage.held and op < problem.boundary
    )
    cut = part.cut
    place = f"in {cut.origin}, which {cut.reason}" if cut.reason else "where a call returns"
    return f"A cut {place}, keeps {format_bytes(held)} that Python holds there."
