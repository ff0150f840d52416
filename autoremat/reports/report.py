"""`PlanReport`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autoremat.planner import files
from autoremat.planner.files import PathLike
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.solver import Solution
from autoremat.reports import details, document, names, summary
from autoremat.reports.ledger import LayerReport, Ledger
from autoremat.reports.listing import Listing
from autoremat.values.costed import CostedGraph
from autoremat.values.text import printable

if TYPE_CHECKING:
    from autoremat.passes.emit.rewrite import Program

Programs = Callable[[], Mapping[str, "Program"]]
"""Gives the code that runs, by the name of the module that it stands for."""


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
    _ledger: Ledger = field(compare=False)
    _programs: Programs | None = field(default=None, compare=False)

    @property
    def layers(self) -> tuple[LayerReport, ...]:
        return self._ledger.layers

    @property
    def host_peak(self) -> int:
        """The most bytes that are offloaded at once."""
        return sum(map(self._ledger.size, self._ledger.offloaded))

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
            titles = [f"forward, {n + 1} of {len(forward)}" for n in range(len(forward))]
            titles = titles if program.stages else ["forward"]
            count = len(program.backward)
            titles += (f"backward, {n + 1} of {count}" for n in range(count))
            for title, segment in zip(titles, (*forward, *program.backward), strict=True):
                heading = printable(f"# {names.shown(name)}: {title}")
                pieces.append(f"{heading}\n{segment.module.code.strip()}\n")
        return "\n".join(pieces)

    def to_json(self) -> str:
        """The whole report as versioned JSON. `save` writes the same text."""
        return document.write(self)

    def to_html(self, path: PathLike, *, time_limit: float = 2.0) -> None:
        """Write one page that works offline. `time_limit` is the seconds spent on its frontier."""
        from autoremat.reports import page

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

    def __getstate__(self) -> dict[str, Any]:
        """Programs belong to one live model, so copies go without."""
        return {**vars(self), "_programs": None}


def describe(
    graph: CostedGraph, solution: Solution, device: str, programs: Programs | None = None
) -> PlanReport:
    """Only the figures are worked out here, since this is on the way to the first step."""
    step = (graph.traced or graph).problem.step_cost
    changed = graph.problem.step_cost - step
    ledger = Ledger(graph, solution.schedule)
    return PlanReport(
        budget=solution.budget,
        predicted_peak=ledger.simulation.peak,
        unplanned_peak=graph.unplanned.peak,
        overhead=(max(changed, 0.0) + ledger.simulation.added_cost) / (step or 1.0),
        lower_bound=(max(changed, 0.0) + solution.lower_bound) / (step or 1.0),
        saving=max(0.0, -changed) / (step or 1.0),
        captures=1,
        solves=1,
        device=device,
        _problem=graph.problem,
        _schedule=solution.schedule,
        _variant=graph.variant,
        _ledger=ledger,
        _programs=programs,
    )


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
