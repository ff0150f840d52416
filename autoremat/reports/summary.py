"""The tables of the report that fits on a screen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from autoremat.reports import folding, memory, names
from autoremat.reports.ledger import Choice
from autoremat.reports.listing import Block, Table, byte_column, percent, percent_column
from autoremat.values.text import format_bytes

if TYPE_CHECKING:
    from autoremat.reports.report import PlanReport

_LAYER_ROWS = 8
_PEAK_ROWS = 4
_OPERATORS_WIDTH = 36
_NOTABLE = 0.1
"""Advice is given about what is at least this share of the peak."""
_SHORT_TYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"))


def blocks(report: PlanReport) -> list[Block]:
    tables = (
        figures(report),
        device(report),
        layers(report),
        offloaded(report),
        alive(report),
        choices(report),
    )
    return [title(report), *filter(None, tables), moment(report), *remarks(report)]


def frontier(reports: Sequence[PlanReport]) -> list[Block]:
    rows = [
        (
            format_bytes(report.predicted_peak),
            f"{report.predicted_peak / max(report.unplanned_peak, 1):.0%}",
            percent(report.overhead),
            percent(report.lower_bound),
            step_time(report) if report.saving else "",
        )
        for report in reports
    ]
    table = Table(
        ">>>><", ("peak", "of unplanned", "added time", "lower bound", ""), [*dict.fromkeys(rows)]
    )
    found: list[Block] = [title(reports[0], "frontier"), table]
    if rival := reports[0]._ledger.record.checkpointing:
        peak, time = format_bytes(rival.peak), percent(rival.overhead)
        found.append(f"Block checkpointing would peak at {peak} and add {time}.")
    return found


def title(report: PlanReport, kind: str = "plan") -> str:
    estimate = " (an estimate: nothing was measured on this device)" if report.estimated else ""
    return f"autoremat {kind} for {report.device}{estimate}"


def figures(report: PlanReport) -> Table:
    share = report.predicted_peak / max(report.unplanned_peak, 1)
    rows = [
        ("budget", format_bytes(report.budget), ""),
        ("predicted peak", format_bytes(report.predicted_peak), f"{share:.0%} of unplanned"),
    ]
    if report.measured_peak is not None:
        rows.append(("measured peak", format_bytes(report.measured_peak), measured(report)))
    rows += [
        ("unplanned peak", format_bytes(report.unplanned_peak), ""),
        ("added time", percent(report.overhead), f"lower bound {percent(report.lower_bound)}"),
    ]
    if report.saving:
        rows.append(("saved time", percent(report.saving), step_time(report)))
    if report._problem.link is not None:
        rows.append(("host peak", format_bytes(report.host_peak), link_use(report)))
    if rival := report._ledger.record.checkpointing:
        remark = f"for comparison; would add {percent(rival.overhead)}"
        rows.append(("block checkpointing", format_bytes(rival.peak), remark))
    return Table("<><", None, rows)


def link_use(report: PlanReport) -> str:
    out, back = (percent(report._ledger.link_use(kind)) for kind in ("send", "fetch"))
    return f"link busy {out} out, {back} in"


def offloaded(report: PlanReport, most: int = _PEAK_ROWS) -> Table | None:
    groups = memory.groups(report, sorted(report._ledger.offloaded))
    header = "offloaded", "size", ""
    return _groups(header, groups[:most], report.host_peak) if groups else None


def step_time(report: PlanReport) -> str:
    return f"step time {1 + report.overhead - report.saving:.2f} of plain"


def measured(report: PlanReport) -> str:
    assert report.measured_peak is not None
    over = ", OVER THE BUDGET" if report.measured_peak > report.budget else ""
    return f"{percent(report.measured_peak / max(report.predicted_peak, 1))} of predicted{over}"


def device(report: PlanReport) -> Table:
    parts, ledger = memory.breakdown(report), report._ledger
    storages = report._problem.storages
    final = sum(storages[s].size for s in ledger.record.gradients if storages[s].held)
    later = f"{format_bytes(final)} by the end of the step" if final > parts.gradients else ""
    scratch = "scratch space and gradients of activations"
    if not ledger.record.gradients:
        later = "counted with the activations and workspace"
    rows = [
        ("weights", parts.weights, "with buffers; outside the budget"),
        ("optimizer state", parts.optimizer_state, "outside the budget"),
        ("gradients", parts.gradients, later),
        ("activations", parts.activations, ""),
        ("workspace", parts.workspace, scratch),
    ]
    unknown = {"optimizer state": "not counted: pass optimizer= to include it"}
    *sizes, total = byte_column([size or 0 for _, size, _ in rows])
    cells = [
        (name, "-", unknown.get(name, "not counted")) if size is None else (name, text, remark)
        for (name, size, remark), text in zip(rows, sizes, strict=True)
    ]
    capacity = memory.capacity(report)
    room = (
        f"{parts.total / capacity:.0%} of this GPU's {format_bytes(capacity)}" if capacity else ""
    )
    return Table("<><", ("device at the peak", "size", ""), cells, ("total", total, room))


def layers(report: PlanReport, most: int = _LAYER_ROWS) -> Table:
    rows, rest = folding.fold(report.layers, most)
    labels = [names.folded(layer.name for layer in row.layers) for row in rows]
    if rest is not None:
        alone = names.shown(rest.layers[0].name)
        labels.append(f"{len(rest.layers):,} other modules" if len(rest.layers) > 1 else alone)
        rows.append(rest)
    operators = [_operators(row) for row in rows]
    stalls = report._ledger.share(sum(run.stall for run in report._ledger.simulation.runs))
    changed = report.overhead - stalls - sum(row.overhead for row in rows)
    for label, share in (("(changed operators)", changed), ("(waiting for copies)", stalls)):
        if abs(share) > 1e-9:
            rows.append(folding.Row((), 0, 0, share))
            labels.append(label)
            operators.append("")
    *cells, total = zip(
        [*labels, "total"],
        byte_column([row.kept for row in rows]),
        byte_column([row.dropped for row in rows]),
        percent_column([row.overhead for row in rows], report.overhead),
        [*operators, ""],
        strict=True,
    )
    header = "layer", "kept", "recomputed", "time", "operators run again"
    return Table("<>>><", header, cells, total)


def alive(report: PlanReport, most: int = _PEAK_ROWS) -> Table:
    left = report.predicted_peak
    groups = []
    for group in memory.alive(report)[:most]:
        if group.bytes <= left:
            groups.append(group)
            left -= group.bytes
    return _groups(("alive at the peak", "size", ""), groups, report.predicted_peak)


def _groups(header: tuple[str, ...], groups: Sequence[memory.Group], whole: int) -> Table:
    listed = [group.bytes for group in groups]
    *sizes, rest, total = byte_column([*listed, whole - sum(listed)])
    rows = [
        (
            f"{names.shown(group.module)}{', backward' if group.phase == 'backward' else ''}",
            size,
            f"{group.count} x " * (group.count > 1)
            + f"{_short(group.operator)} {typed_shape(group.shape, group.dtype)}".strip(),
        )
        for group, size in zip(groups, sizes, strict=True)
    ]
    return Table(
        "<><",
        header,
        [*rows, ("everything else", rest, "")],
        ("total", total, ""),
    )


def moment(report: PlanReport) -> str:
    peak = report._ledger.peak
    if peak.op == report._problem.boundary:
        return "The peak is where the backward pass starts."
    operator, module = report._problem.ops[peak.op].name, report._ledger.module(peak.op)
    place = names.shown(module) if module else "the model itself"
    return f"The peak is at {operator}, in the {peak.phase} pass of {place}."


def choices(report: PlanReport) -> Table | None:
    groups: dict[tuple[str, str, int], list[Choice]] = {}
    for choice in report._ledger.choices:
        # Reshards are listed by size. A fused kernel is the same pick at any size.
        size = choice.bytes if choice.kind == "resharded" else 0
        groups.setdefault((choice.kind, choice.detail, size), []).append(choice)
    rows = [
        (
            f"{kind}: {detail}",
            str(sum(choice.runs for choice in members)),
            format_bytes(size) if kind == "resharded" else "",
            names.shown(names.common(choice.module for choice in members)),
        )
        for (kind, detail, size), members in groups.items()
    ]
    sized = "each" if any(row[2] for row in rows) else ""
    return Table("<>><", ("picks", "runs", sized, "in"), rows) if rows else None


def remarks(report: PlanReport) -> list[str]:
    ledger = report._ledger
    found = [f"not traced: {names.shown(name)}, because {why}" for name, why in report.opaque]
    outputs = ledger.record.outputs
    has_loss = any(
        label and not label.shape for label in (ledger.record.labels[s] for s in outputs)
    )
    returned = sum(map(ledger.size, outputs))
    if has_loss and returned >= _NOTABLE * report.predicted_peak:
        advice = 'If you need only the loss, pass outputs=["loss"].'
        found.append(f"The returned outputs hold {format_bytes(returned)}. {advice}")
    capacity, total = memory.capacity(report), memory.breakdown(report).total
    if capacity and total > capacity:
        needs = f"With weights and optimizer state it needs {format_bytes(total)}"
        found.append(f"{needs}, which does NOT FIT one {report.device}.")
    return [*found, *report.notes]


def typed_shape(shape: Sequence[int] | None, dtype: str | None) -> str:
    """Such as "bf16[2, 8192, 4096]"."""
    if shape is None or dtype is None:
        return ""
    short = (new + dtype.removeprefix(old) for old, new in _SHORT_TYPES if dtype.startswith(old))
    return f"{next(short, dtype)}{list(shape)}"


def _short(operator: str) -> str:
    return operator.removeprefix("_scaled_dot_product_")


def _operators(row: folding.Row) -> str:
    """What one layer of the row runs again, or if they differ, what all of them do."""
    reruns = list(row.layers[0].reruns) if row.is_uniform else row.reruns
    shown: list[str] = []
    for op, count in reruns:
        text = _short(op) + f" x{count}" * (count > 1)
        if shown and len(", ".join([*shown, text])) > _OPERATORS_WIDTH - 10:
            shown.append(f"{sum(count for _, count in reruns[len(shown) :])} more")
            break
        shown.append(text)
    scope = "each: " if row.is_uniform else "in all: "
    return (scope if shown and len(row.layers) > 1 else "") + ", ".join(shown)
