"""The data of the HTML page. templates/page.js draws it."""

from __future__ import annotations

import collections
import math
from typing import TYPE_CHECKING, Any

from autoremat.reports import details, memory, names, summary, tradeoff
from autoremat.reports.ledger import Ledger
from autoremat.reports.listing import percent, templates
from autoremat.reports.record import Curve
from autoremat.values.text import format_bytes, printable

if TYPE_CHECKING:
    from autoremat.reports.report import PlanReport

_STEPS = 1000
"""A curve is drawn with about this many steps, each at the most that is held within it."""
_LAYER_ROWS = 16
_PEAK_ROWS = 7


def render(report: PlanReport, seconds: float) -> str:
    ledger = report._ledger
    texts = _Texts()
    rival = ledger.record.checkpointing
    data = {
        "budget": report.budget,
        "planned": _steps(ledger.curve, ledger, texts),
        "unplanned": _steps(ledger.record.unplanned, None, texts),
        "copies": [
            [
                c.move.kind,
                c.start,
                c.end,
                ledger.size(c.move.storage),
                texts[names.shown(ledger.module(ledger.problem.producer[c.move.storage]))],
            ]
            for c in ledger.simulation.copies
        ],
        "plan": vars(tradeoff.own_point(report)),
        "checkpointing": rival and vars(rival),
        "frontier": [vars(point) for point in tradeoff.frontier(report, seconds)],
        "maps": _maps(ledger, texts),
        "tensors": _tensors(ledger, texts),
        "texts": [printable(text) for text in texts],
    }
    context = {
        "report": report,
        "headline": _headline(report),
        "rival": rival,
        "step_time": summary.step_time(report),
        "parts": vars(memory.breakdown(report)),
        "device": summary.device(report),
        "alive": summary.alive(report, _PEAK_ROWS),
        "offloaded": summary.offloaded(report, _PEAK_ROWS),
        "link_use": summary.link_use(report),
        "moment": summary.moment(report),
        "layers": summary.layers(report, _LAYER_ROWS),
        "choices": summary.choices(report),
        "remarks": summary.remarks(report),
    }
    return templates().get_template("page.html").render(data=data, **context)


def _headline(report: PlanReport) -> str:
    budget, total = format_bytes(report.budget), memory.breakdown(report).total
    if max(report.measured_peak or 0, report.predicted_peak) > report.budget:
        return f"The peak is over the budget of {budget}"
    if total > (memory.capacity(report) or total):
        return f"Needs {format_bytes(total)} in all, more than one {report.device} has"
    net = report.overhead - report.saving
    if percent(net) == percent(0):
        return f"Fits in {budget} at the same speed"
    change = "more" if net > 0 else "less"
    return f"Fits in {budget} and takes {percent(abs(net))} {change} time"


class _Texts(dict[str, int]):
    """Numbers each text as it is first looked up. Layers repeat, so this keeps the page small."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def _steps(curve: Curve, ledger: Ledger | None, texts: _Texts) -> dict[str, Any]:
    """Each step is its end in seconds and its bytes, and with a `ledger` what was running."""
    width = math.fsum(curve.seconds) / _STEPS
    steps: list[list[float]] = []
    now, start, highest = 0.0, 0.0, 0
    for position, seconds in enumerate(curve.seconds):
        now += seconds
        highest = position if curve.held[position] > curve.held[highest] else highest
        if now - start > width or position == len(curve.seconds) - 1:
            steps.append([float(f"{now:.5g}"), curve.held[highest]])
            if ledger is not None:
                run = ledger.simulation.runs[highest]
                name, module = ledger.problem.ops[run.op].name, names.shown(ledger.module(run.op))
                steps[-1] += texts[name + " (run again)" * run.again], texts[module]
            start, highest = now, position + 1
    return {"steps": steps, "boundary": math.fsum(curve.seconds[: curve.boundary])}


def _maps(ledger: Ledger, texts: _Texts) -> list[dict[str, Any]]:
    """A grid for each family of layers, and one for the modules that are in none."""
    problem, picks = ledger.problem, ledger.record.picks
    grids: dict[str | None, tuple[dict[str, int], dict[tuple[str, str], list[list[int]]]]] = {}
    for number in range(len(problem.ops)):
        decision, size = _state(ledger, number)
        pick = picks.get(number)
        # A fused or packed operator's backward goes without saying.
        is_notable = pick and (number < problem.boundary or pick.kind == "resharded")
        if decision == "freed" and not is_notable:
            continue
        module = ledger.module(number)
        layer = ledger.layer_of[module] if names.numbered(ledger.layer_of[module]) else ""
        columns, rows = grids.setdefault(names.pattern(layer) or None, ({}, {}))
        inside = module.removeprefix(layer).removeprefix(".")
        phase = " (backward)" * (number >= problem.boundary)
        rows.setdefault((inside, ledger.op_names[number] + phase), []).append(
            [
                columns.setdefault(layer, len(columns)),
                texts[decision],
                texts[pick.kind if pick else ""],
                texts[pick.detail if pick else ""],
                size,
                texts[names.shown(module)],
            ]
        )
    return [
        {
            "title": None if family is None else texts[family],
            "columns": [[texts[layer], names.indices(layer)] for layer in columns],
            "rows": [[texts[part], texts[op], cells] for (part, op), cells in rows.items()],
        }
        for family, (columns, rows) in sorted(grids.items(), key=lambda item: item[0] is None)
    ]


def _state(ledger: Ledger, op: int) -> tuple[str, int]:
    """One word for all of an operator's outputs, and the bytes that it applies to."""
    makes = ledger.problem.ops[op].makes
    sizes = collections.Counter[str]()
    for storage in filter(ledger.is_tensor, makes):
        if storage in ledger.decisions:
            sizes[ledger.decisions[storage]] += ledger.size(storage)
    for decision in ("offloaded", "recomputed"):
        if decision in sizes:
            return decision, sizes[decision]
    if ledger.reruns[op] and sizes["freed"] > sizes["kept"]:
        return "rerun", sizes["freed"]
    return ("kept", sizes["kept"]) if "kept" in sizes else ("freed", sum(map(ledger.size, makes)))


def _tensors(ledger: Ledger, texts: _Texts) -> list[list[float]]:
    rows = []
    for tensor in ledger.tensors:
        pick = ledger.record.picks.get(ledger.problem.producer[tensor.storage])
        seconds = tensor.seconds_to_switch
        rows.append(
            [
                texts[names.shown(tensor.module)],
                texts[tensor.name],
                texts[summary.typed_shape(tensor.shape, tensor.dtype)],
                tensor.bytes,
                texts[tensor.decision],
                texts[pick.kind if pick else ""],
                texts[details.other_choice(tensor, ledger)],
                -1 if seconds is None else float(f"{seconds:.3g}"),
                texts[details.file_and_line(tensor.source)],
                texts[tensor.source],
            ]
        )
    return rows
