"""The data of the HTML page. templates/page.js draws it."""

from __future__ import annotations

import collections
import math
from typing import TYPE_CHECKING, Any

from autoremat.reports import details, names, summary, tradeoff
from autoremat.reports.accounts import Accounts
from autoremat.reports.listing import percent, templates
from autoremat.reports.record import Curve
from autoremat.values.layers import INDEX, numbered, pattern
from autoremat.values.text import format_bytes, printable

if TYPE_CHECKING:
    from autoremat.reports.report import PlanReport

_STEPS = 1000
"""A curve is drawn with about this many steps, each at the most that is held within it."""


def render(report: PlanReport, seconds: float) -> str:
    accounts, texts = report._ledger, _Texts()
    rival = accounts.record.checkpointing
    data = {
        "budget": report.budget,
        "planned": _steps(accounts.curve, accounts, texts),
        "unplanned": _steps(accounts.record.unplanned, None, texts),
        "copies": _copies(accounts, texts),
        "plan": vars(tradeoff.own_point(report)),
        "checkpointing": rival and vars(rival),
        "frontier": [vars(point) for point in tradeoff.frontier(report, seconds)],
        "maps": _maps(accounts, texts),
        "tensors": _tensors(accounts, texts),
        "texts": [printable(text) for text in texts],
    }
    page = templates().get_template("page.html")
    return page.render(report=report, headline=_headline(report), data=data, summary=summary)


def _headline(report: PlanReport) -> str:
    budget, (needed, capacity) = format_bytes(report.budget), summary.gpu_use(report)
    if max(report.measured_peak or 0, report.predicted_peak) > report.budget:
        return f"The peak is over the budget of {budget}"
    if 0 < capacity < needed:
        return f"Needs {format_bytes(needed)} in all, more than one {report.device} has"
    net = report.overhead - report.saving
    if percent(net) == percent(0):
        return f"Fits in {budget} at the same speed"
    change = "more" if net > 0 else "less"
    return f"Fits in {budget} and takes {percent(abs(net))} {change} time"


class _Texts(dict[str, int]):
    """Numbers each text as it is first looked up. Layers repeat, so this keeps the page small."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def _steps(curve: Curve, accounts: Accounts | None, texts: _Texts) -> dict[str, Any]:
    """Each step is its end in seconds and its bytes, and with `accounts` what was running."""
    width = math.fsum(curve.seconds) / _STEPS
    steps: list[list[float]] = []
    now, start, highest = 0.0, 0.0, 0
    for position, seconds in enumerate(curve.seconds):
        now += seconds
        highest = position if curve.held[position] > curve.held[highest] else highest
        if now - start > width or position == len(curve.seconds) - 1:
            steps.append([float(f"{now:.5g}"), curve.held[highest]])
            if accounts is not None:
                run = accounts.simulation.runs[highest]
                name = accounts.problem.ops[run.op].name + " (run again)" * run.again
                steps[-1] += texts[name], texts[names.shown(accounts.module(run.op))]
            start, highest = now, position + 1
    return {"steps": steps, "boundary": math.fsum(curve.seconds[: curve.boundary])}


def _copies(accounts: Accounts, texts: _Texts) -> list[tuple[Any, ...]]:
    rows = []
    for copy in (*accounts.simulation.copies, *accounts.simulation.fetches):
        kind, storage = copy.move
        module = names.shown(accounts.module(accounts.problem.producer[storage]))
        rows.append((kind, copy.start, copy.end, accounts.size(storage), texts[module]))
    return rows


def _maps(accounts: Accounts, texts: _Texts) -> list[dict[str, Any]]:
    """A grid for each family of layers, and one for the modules that are in none."""
    problem, picks = accounts.problem, accounts.record.picks
    grids: dict[str | None, tuple[dict[str, int], dict[tuple[str, str], list[list[int]]]]] = {}
    for number in range(len(problem.ops)):
        decision, size = _state(accounts, number)
        pick = picks.get(number)
        # A fused or packed operator's backward goes without saying.
        is_notable = pick and (number < problem.boundary or pick.kind == "resharded")
        if decision == "freed" and not is_notable:
            continue
        module = accounts.module(number)
        layer = accounts.layer_of[module] if numbered(accounts.layer_of[module]) else ""
        columns, rows = grids.setdefault(pattern(layer) or None, ({}, {}))
        inside = module.removeprefix(layer).removeprefix(".")
        phase = " (backward)" * (number >= problem.boundary)
        words = decision, pick.kind if pick else "", pick.detail if pick else ""
        cell = [columns.setdefault(layer, len(columns)), *(texts[word] for word in words), size]
        row = rows.setdefault((inside, accounts.op_names[number] + phase), [])
        row.append([*cell, texts[names.shown(module)]])
    return [
        {
            "title": None if family is None else texts[family],
            "columns": [[texts[layer], ".".join(INDEX.findall(layer))] for layer in columns],
            "rows": [[texts[part], texts[op], cells] for (part, op), cells in rows.items()],
        }
        for family, (columns, rows) in sorted(grids.items(), key=lambda item: item[0] is None)
    ]


def _state(accounts: Accounts, op: int) -> tuple[str, int]:
    """One word for all of an operator's outputs, and the bytes that it applies to."""
    makes = accounts.problem.ops[op].makes
    sizes = collections.Counter[str]()
    for storage in filter(accounts.is_tensor, makes):
        if storage in accounts.decisions:
            sizes[accounts.decisions[storage]] += accounts.size(storage)
    for decision in ("offloaded", "recomputed"):
        if decision in sizes:
            return decision, sizes[decision]
    if accounts.reruns[op] and sizes["freed"] > sizes["kept"]:
        return "rerun", sizes["freed"]
    return ("kept", sizes["kept"]) if "kept" in sizes else ("freed", accounts.size(*makes))


def _tensors(accounts: Accounts, texts: _Texts) -> list[list[float]]:
    return [
        [
            texts[names.shown(tensor.module)],
            texts[tensor.name],
            texts[names.typed_shape(tensor.shape, tensor.dtype)],
            tensor.bytes,
            texts[tensor.decision],
            texts[accounts.pick(tensor)],
            texts[details.other_choice(tensor, accounts)],
            -1 if tensor.seconds_to_switch is None else float(f"{tensor.seconds_to_switch:.3g}"),
            texts[details.file_and_line(tensor.source)],
            texts[tensor.source],
        ]
        for tensor in accounts.tensors
    ]
