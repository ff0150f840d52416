"""Plans that come back from a file."""

from __future__ import annotations

import dataclasses

from autoremat.planner import files
from autoremat.planner.files import FileError, PathLike
from autoremat.planner.simulator import ScheduleError
from autoremat.reports.document import PUBLIC, Stored
from autoremat.reports.ledger import Ledger
from autoremat.reports.report import PlanReport


def load_plan(path: PathLike) -> PlanReport:
    """Read what `PlanReport.save` wrote. The file is JSON, and nothing in it is executed."""
    body = files.read_document(path, "plan")
    if not isinstance(memory := body.get("memory"), dict):
        raise FileError(path, "is invalid at memory: an object is required")
    body |= {name: memory.get(name) for name in ("weights", "optimizer_state")}
    # Other keys are derived from the graph, or were added by a later release of this version.
    known = {field.name for field in dataclasses.fields(Stored)}
    stored = files.decode(Stored, {key: body[key] for key in known & body.keys()}, path)
    record = stored.graph
    ledger = Ledger(record, record.schedule)
    try:
        _ = ledger.simulation
    except ScheduleError as error:
        raise FileError(path, f"is damaged: {error}. Save the plan again") from None
    return PlanReport(
        **{name: getattr(stored, name) for name in PUBLIC},
        _problem=record.problem,
        _schedule=record.schedule,
        _variant=stored.variant,
        _model=stored.model,
        _weights=stored.weights,
        _optimizer=stored.optimizer_state,
        _ledger=ledger,
    )
