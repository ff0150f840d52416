"""What a plan does, as figures and as text."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from autoremat.budgets import format_bytes
from autoremat.passes.costed import CostedGraph
from autoremat.planner import files
from autoremat.planner.files import PathLike
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.simulator import Simulation, simulate
from autoremat.planner.solver import Solution

_ESTIMATE = " (an estimate: nothing was measured on this device)"
_OPERATORS_SHOWN = 4
_PARTS_OF_A_LAYER = 6


@dataclass(frozen=True)
class LayerReport:
    name: str
    kept: int
    """Bytes that the layer leaves in memory for the backward pass."""
    dropped: int
    """Bytes that an unplanned step would keep, and this plan makes again."""
    overhead: float
    reruns: tuple[tuple[str, int], ...]
    """The operators that run again and how many times, dearest first."""


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanReport:
    """Sizes are bytes. `overhead` and `lower_bound` are shares of the unplanned step's time."""

    budget: int
    predicted_peak: int
    unplanned_peak: int
    overhead: float
    lower_bound: float
    captures: int
    solves: int
    device: str
    layers: tuple[LayerReport, ...]
    estimated: bool = False
    """Whether the figures come from a model of the device, and not from the device itself."""
    opaque: tuple[tuple[str, str], ...] = ()
    """The name of each module that runs as plain Python, and why it could not be traced."""
    notes: tuple[str, ...] = ()
    _problem: Problem
    _schedule: Schedule

    def save(self, path: PathLike) -> None:
        """Write the plan as JSON, for `load_plan` and for `optimize(plan=)`."""
        fields = {name.lstrip("_"): value for name, value in files.encode(self).items()}
        files.write_document(path, "plan", fields)

    def save_graph(self, path: PathLike) -> None:
        """Write the costed graph as JSON, for `autoremat.planner.load_graph`."""
        files.save_graph(self._problem, path)

    def __repr__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        share = self.predicted_peak / max(self.unplanned_peak, 1)
        summary = [
            ("budget", format_bytes(self.budget), ""),
            ("predicted peak", format_bytes(self.predicted_peak), f"{share:.0%} of unplanned"),
            ("unplanned peak", format_bytes(self.unplanned_peak), ""),
            ("added time", f"{self.overhead:.1%}", f"lower bound {self.lower_bound:.1%}"),
        ]
        rows = [("layer", "kept", "recomputed", "time", "operators run again")]
        rows += [_row(list(run)) for _, run in itertools.groupby(self.layers, _likeness)]
        kept = sum(layer.kept for layer in self.layers)
        dropped = sum(layer.dropped for layer in self.layers)
        rows.append(
            ("total", format_bytes(kept), format_bytes(dropped), f"{self.overhead:.1%}", "")
        )
        parts = [
            f"autoremat plan for {self.device}{_ESTIMATE if self.estimated else ''}",
            *_table(summary),
            "",
            *_table(rows),
        ]
        remarks = [f"not traced: {name or '(model)'}, because {why}" for name, why in self.opaque]
        remarks += self.notes
        return "\n".join(map(printable, (*parts, *([""] if remarks else []), *remarks)))


def printable(text: str) -> str:
    """`text` with the characters that a terminal would act on written out as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def describe(graph: CostedGraph, solution: Solution, device: str) -> PlanReport:
    planned = simulate(graph.problem, solution.schedule)
    step = graph.problem.step_cost or 1.0
    return PlanReport(
        budget=solution.budget,
        predicted_peak=planned.peak,
        unplanned_peak=graph.unplanned.peak,
        overhead=planned.added_cost / step,
        lower_bound=solution.lower_bound / step,
        captures=1,
        solves=1,
        device=device,
        layers=_by_layer(graph, planned),
        _problem=graph.problem,
        _schedule=solution.schedule,
    )


def _by_layer(graph: CostedGraph, planned: Simulation) -> tuple[LayerReport, ...]:
    problem, unplanned = graph.problem, graph.unplanned
    modules = [origin.module for origin in graph.origins]
    blocks = _blocks(set(modules))
    layers = [blocks[module] for module in modules]
    kept: dict[str, int] = collections.Counter()
    dropped: dict[str, int] = collections.Counter()
    for storage in planned.kept | unplanned.kept:
        tally = kept if storage in planned.kept else dropped
        tally[layers[problem.producer[storage]]] += problem.storages[storage].size
    reruns: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    for run in planned.runs:
        if run.again:
            op = problem.ops[run.op]
            reruns[layers[run.op]].setdefault(op.name, []).append(op.cost)
    reports = []
    for name in dict.fromkeys(layers):
        costs = sorted(reruns[name].items(), key=lambda item: -sum(item[1]))
        if kept[name] or dropped[name] or costs:
            overhead = sum(sum(times) for _, times in costs) / (problem.step_cost or 1)
            counts = tuple((op, len(times)) for op, times in costs)
            reports.append(LayerReport(name, kept[name], dropped[name], overhead, counts))
    return tuple(reports)


def _blocks(modules: set[str]) -> dict[str, str]:
    """Each module's layer: its innermost numbered ancestor among those with enough parts.

    That picks a transformer's block, and a ResNet's bottleneck over its stage or its convolution.
    """
    ancestors = {
        m: [m[: x.end()] for x in re.finditer(r"(?<![^.])\d+(?![^.])", m)] for m in modules
    }
    parts = collections.Counter(block for chain in ancestors.values() for block in chain)
    layers = {}
    for module, chain in ancestors.items():
        large = [block for block in chain if parts[block] >= _PARTS_OF_A_LAYER]
        layers[module] = large[-1] if large else chain[0] if chain else module
    return layers


def _likeness(layer: LayerReport) -> object:
    family, _, index = layer.name.rpartition(".")
    return (family if index.isdigit() else [layer.name]), layer.kept, layer.dropped, layer.reruns


def _row(layers: Sequence[LayerReport]) -> tuple[str, str, str, str, str]:
    first = layers[0]
    name = first.name or "(model)"
    if len(layers) > 1:
        name += "-" + layers[-1].name.rpartition(".")[2]
    shown = [f"{op} x{count}" if count > 1 else op for op, count in first.reruns[:_OPERATORS_SHOWN]]
    if len(first.reruns) > _OPERATORS_SHOWN:
        shown.append(f"{sum(count for _, count in first.reruns[_OPERATORS_SHOWN:])} more")
    return (
        name,
        format_bytes(first.kept * len(layers)),
        format_bytes(first.dropped * len(layers)),
        f"{sum(layer.overhead for layer in layers):.1%}",
        ", ".join(shown),
    )


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first and last columns are text, and those between are figures."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), text]).rstrip()
        for name, *figures, text in cells
    ]
