"""`PlanReport`, and how one is made from a solution or read from a file."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autoremat import _released
from autoremat.planner import files
from autoremat.planner.files import FileError, PathLike
from autoremat.planner.problem import MAX_OPS, Problem, Schedule
from autoremat.planner.simulator import ScheduleError
from autoremat.planner.solver import Solution
from autoremat.reports import details, document, names, page, summary
from autoremat.reports.accounts import Accounts, LayerReport
from autoremat.reports.listing import Listing
from autoremat.reports.record import Record
from autoremat.values.costed import CostedGraph
from autoremat.values.text import format_bytes, printable

if TYPE_CHECKING:
    from autoremat.passes.emit.rewrite import Program

Programs = Callable[[], Mapping[str, "Program"]]
"""Gives the code that runs, by the name of the module that it stands for."""
_MOST_BYTES = 2000 * MAX_OPS
"""No plan file is larger."""


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanReport:
    """Sizes are bytes. `overhead`, `lower_bound` and `saving` are shares of the unplanned step's
    time, none below zero. The planned step takes `1 + overhead - saving` of that time."""

    budget: int
    predicted_peak: int
    unplanned_peak: int
    overhead: float
    lower_bound: float
    captures: int
    solves: int
    device: str
    saving: float = 0.0
    """What fused operators take off the step's time."""
    measured_peak: int | None = None
    """What `verify` measured for this plan, if it has been run."""
    estimated: bool = False
    """Whether the figures come from a model of the device, and not from the device itself."""
    opaque: tuple[tuple[str, str], ...] = ()
    """The name of each module that runs as plain Python, and why it could not be traced."""
    notes: tuple[str, ...] = ()
    _problem: Problem
    _schedule: Schedule
    _variant: tuple[str, ...] = ()
    _model: str = ""
    _weights: int | None = None
    _optimizer: int | None = None
    _ledger: Accounts = field(compare=False)
    _programs: Programs | None = field(default=None, compare=False)

    @property
    def layers(self) -> tuple[LayerReport, ...]:
        return self._ledger.layers

    @property
    def host_peak(self) -> int:
        """The most bytes that are offloaded at once."""
        return self._ledger.size(*self._ledger.offloaded)

    def explain(self, name: str) -> str:
        """Each tensor of the module `name`, what the plan does with it, and what else it could."""
        return Listing.of(details.explanation(self, name))

    def diff(self, other: PlanReport) -> str:
        """How `other` differs from this plan, in its figures and in its decisions."""
        if not isinstance(other, PlanReport):
            raise TypeError(
                f"diff takes another PlanReport, not a {type(other).__name__}. "
                "autoremat.report gives a model's, and autoremat.load_plan a file's."
            )
        return Listing.of(details.difference(self, other))

    def fx_code(self) -> str:
        """The Python source of the rewritten FX graphs: the forward, then the backward's pieces."""
        if self._programs is None and self.opaque:
            raise RuntimeError(
                "This report has no FX code: its step runs on the tape, as Python. Print the "
                "report for the reason, and use explain for what is recomputed."
            )
        if self._programs is None:
            raise RuntimeError(
                "This report has no FX code: a plan that was loaded or copied holds only the "
                "schedule. Pass it to autoremat.optimize(plan=), and ask that model's report."
            )
        pieces = []
        for name, program in self._programs().items():
            forward = [*(segment for _, segment in program.stages), program.forward]
            for phase, segments in (("forward", forward), ("backward", program.backward)):
                for number, segment in enumerate(segments, 1):
                    is_whole = phase == "forward" and not program.stages
                    title = phase if is_whole else f"{phase}, {number} of {len(segments)}"
                    heading = printable(f"# {names.shown(name)}: {title}")
                    pieces.append(f"{heading}\n{segment.module.code.strip()}\n")
        return "\n".join(pieces)

    def to_json(self) -> str:
        """The whole report as versioned JSON. `save` writes the same text."""
        return document.write(self)

    def to_html(self, path: PathLike, *, time_limit: float = 2.0) -> None:
        """Write one page that works offline. `time_limit` is the seconds spent on its frontier."""
        files.write_atomically(destination(path), page.render(self, time_limit))

    def save(self, path: PathLike) -> None:
        """Write the plan as JSON, for `load_plan` and for `optimize(plan=)`."""
        files.write_atomically(destination(path), self.to_json() + "\n")

    def save_graph(self, path: PathLike) -> None:
        """Write the costed graph as JSON, for `autoremat.planner.load_graph`."""
        files.save_graph(self._problem, destination(path))

    def __str__(self) -> str:
        return str(Listing.of(summary.blocks(self)))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return Listing.of(summary.blocks(self))._repr_html_()

    def __copy__(self) -> PlanReport:
        """Programs belong to one live model, so copies go without."""
        return replace(self, _programs=None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _released.reduce(self, self.to_json())

    def __setstate__(self, state: str | dict[str, Any]) -> None:
        """A pickle holds the plan's JSON. Older ones hold the fields."""
        if isinstance(state, str):
            state = vars(_from_json(json.loads(state), "the pickled plan"))
        vars(self).update(state)


def describe(
    graph: CostedGraph, solution: Solution, device: str, programs: Programs | None = None
) -> PlanReport:
    """Only the figures are worked out here, since this is on the way to the first step."""
    step = (graph.traced or graph).problem.step_cost
    changed = graph.problem.step_cost - step
    accounts = Accounts(graph, solution.schedule)
    return PlanReport(
        budget=solution.budget,
        predicted_peak=accounts.simulation.peak,
        unplanned_peak=graph.unplanned.peak,
        overhead=(max(changed, 0.0) + accounts.simulation.added_cost) / (step or 1.0),
        lower_bound=(max(changed, 0.0) + solution.lower_bound) / (step or 1.0),
        saving=max(0.0, -changed) / (step or 1.0),
        captures=1,
        solves=1,
        device=device,
        _problem=graph.problem,
        _schedule=solution.schedule,
        _variant=graph.variant,
        _ledger=accounts,
        _programs=programs,
    )


def load_plan(path: PathLike) -> PlanReport:
    """Read what `PlanReport.save` wrote. The file is JSON, and nothing in it is executed."""
    if (size := Path(path).stat().st_size) > _MOST_BYTES:
        raise FileError(path, f"is too large to be a plan: it has {format_bytes(size)}")
    report = _from_json(files.read_document(path, "plan"), path)
    for name, value in vars(report).items():
        if isinstance(value, int | float) and not 0 <= value < 1 << 63:
            raise FileError(path, f"is invalid: {name.lstrip('_')} cannot be {value}")
    try:
        _ = report._ledger.simulation
    except ScheduleError as error:
        raise FileError(path, f"is damaged: {error}. Save the plan again") from None
    return report


def _from_json(body: dict[str, Any], path: PathLike) -> PlanReport:
    """Keys that are not read are worked out from the graph, or were added by a later release."""
    if not isinstance(memory := body.get("memory"), dict):
        raise FileError(path, "is invalid at memory: an object is required")
    body |= {name: memory.get(name) for name in ("weights", "optimizer_state")}
    fields = {key: key for key in document.FIGURES} | {"optimizer_state": "_optimizer"}
    fields |= {key: f"_{key}" for key in ("variant", "model", "weights")}
    types = {key: PlanReport.__annotations__[name] for key, name in fields.items()}
    schema = dataclasses.make_dataclass("Plan", [*types.items(), ("graph", Record)])
    stored = vars(files.decode(schema, {k: body[k] for k in (*types, "graph") if k in body}, path))
    record, values = stored["graph"], {name: stored[key] for key, name in fields.items()}
    values |= {"_problem": record.problem, "_schedule": record.schedule}
    return PlanReport(**values, _ledger=Accounts(record, record.schedule))


def on_one_scale(reports: Sequence[PlanReport]) -> list[PlanReport]:
    """The same plans, with time added to the fastest variant's, so that `overhead` ranks them."""
    saving = max((report.saving for report in reports), default=0.0)
    return [
        replace(
            report,
            saving=saving,
            overhead=report.overhead + (saving - report.saving),
            lower_bound=report.lower_bound + (saving - report.saving),
        )
        for report in reports
    ]


def destination(path: PathLike) -> Path:
    """The file to replace. Errors name it, and not the temporary file that is written first."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(path)!r}: its folder does not exist.")
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"Cannot write {str(path)!r}: it is a folder or a device. Give a file's name.")
    return target
