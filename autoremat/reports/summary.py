"""The tables of the report that fits on a screen. The page and the JSON use some of them too."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autoremat.reports import names
from autoremat.reports.accounts import TensorGroup
from autoremat.reports.folding import layer_table
from autoremat.reports.listing import Block, Table, byte_column, percent
from autoremat.values import hardware
from autoremat.values.text import format_bytes

if TYPE_CHECKING:
    from autoremat.reports.report import PlanReport

_PEAK_ROWS = 4
_NOTABLE = 0.1
"""Advice is given about what is at least this share of the peak."""


def blocks(report: PlanReport) -> list[Block]:
    tables = (table(report) for table in (_figures, device, layer_table, offloaded, alive, picks))
    return [_title(report, "plan"), *filter(None, tables), moment(report), *remarks(report)]


def frontier(reports: Sequence[PlanReport]) -> list[Block]:
    rows = dict.fromkeys(
        (
            format_bytes(report.predicted_peak),
            _share_of_unplanned(report),
            percent(report.overhead),
            percent(report.lower_bound),
            step_time(report) if report.saving else "",
        )
        for report in reports
    )
    header = "peak", "of unplanned", "added time", "lower bound", ""
    found: list[Block] = [_title(reports[0], "frontier"), Table(">>>><", header, [*rows])]
    if rival := reports[0]._ledger.record.checkpointing:
        peak, time = format_bytes(rival.peak), percent(rival.overhead)
        found.append(f"Block checkpointing would peak at {peak} and add {time}.")
    return found


def _title(report: PlanReport, kind: str) -> str:
    estimate = " (an estimate: nothing was measured on this device)" if report.estimated else ""
    return f"autoremat {kind} for {report.device}{estimate}"


def _figures(report: PlanReport) -> Table:
    peak = report.predicted_peak
    rows = [
        ("budget", format_bytes(report.budget), ""),
        ("predicted peak", format_bytes(peak), f"{_share_of_unplanned(report)} of unplanned"),
    ]
    if (measured := report.measured_peak) is not None:
        over = ", OVER THE BUDGET" if measured > report.budget else ""
        remark = f"{percent(measured / max(peak, 1))} of predicted{over}"
        rows.append(("measured peak", format_bytes(measured), remark))
    rows.append(("unplanned peak", format_bytes(report.unplanned_peak), ""))
    bound = f"lower bound {percent(report.lower_bound)}"
    rows.append(("added time", percent(report.overhead), bound))
    if report.saving:
        rows.append(("saved time", percent(report.saving), step_time(report)))
    if report._ledger.weights:
        total, staying, fetched = (format_bytes(size) for size in parked(report).values())
        rows.append(("parked weights", total, f"{staying} stay, and a step fetches {fetched}"))
    if report._problem.link is not None:
        held = report.host_peak + parked(report)["bytes"]
        rows.append(("host peak", format_bytes(held), link_use(report)))
    if rival := report._ledger.record.checkpointing:
        remark = f"for comparison; would add {percent(rival.overhead)}"
        rows.append(("block checkpointing", format_bytes(rival.peak), remark))
    return Table("<><", None, rows)


def _share_of_unplanned(report: PlanReport) -> str:
    return f"{report.predicted_peak / max(report.unplanned_peak, 1):.0%}"


def step_time(report: PlanReport) -> str:
    return f"step time {1 + report.overhead - report.saving:.2f} of plain"


def link_use(report: PlanReport) -> str:
    """The shares of the planned step in which the link carries copies each way."""
    busy = collections.defaultdict[str, float](float)
    for copy in (*report._ledger.simulation.copies, *report._ledger.simulation.fetches):
        busy[copy.move.kind] += copy.end - copy.start
    step = math.fsum(report._ledger.curve.seconds) or 1.0
    return f"link busy {percent(busy['send'] / step)} out, {percent(busy['fetch'] / step)} in"


def parked(report: PlanReport) -> dict[str, int]:
    accounts, run = report._ledger, report._ledger.simulation
    return {
        "bytes": accounts.size(*accounts.weights),
        "staying": accounts.size(*run.staying),
        "fetched": accounts.size(*(copy.move.storage for copy in run.fetches)),
    }


def memory(report: PlanReport) -> dict[str, int | None]:
    """The device's bytes at the peak, or None. All but the first two add up to the peak."""
    accounts, peak = report._ledger, report.predicted_peak
    ready = set(accounts.record.gradients).intersection(accounts.alive)
    forward = (s for s in accounts.alive if s in accounts.decisions and s not in ready)
    # Compiled code may peak lower than its schedule, and other micro-batches add to a pipeline's.
    others = max(peak - accounts.simulation.peak, 0)
    gradients = min(accounts.size(*ready), peak)
    activations = min(accounts.size(*forward) + others, peak - gradients)
    weights = accounts.weights.intersection(accounts.alive)
    fetched = min(accounts.size(*weights), peak - gradients - activations)
    return {
        "weights": report._weights,
        "optimizer_state": report._optimizer,
        **({"fetched_weights": fetched} if accounts.weights else {}),
        "gradients": gradients,
        "activations": activations,
        "workspace": peak - gradients - activations - fetched,
    }


def gpu_use(report: PlanReport) -> tuple[int, int]:
    """The bytes needed in all, and those of the GPU that an estimate is for, or 0 if unknown."""
    card = hardware.KNOWN.get(report.device) if report.estimated else None
    return sum(filter(None, memory(report).values())), int(card.memory or 0) if card else 0


def device(report: PlanReport) -> Table:
    parts, storages = memory(report), report._problem.storages
    gradients = report._ledger.record.gradients
    final = sum(storages[s].size for s in gradients if storages[s].held)
    later = f"{format_bytes(final)} by the end of the step" * (final > (parts["gradients"] or 0))
    remarks = {
        "weights": "with buffers; outside the budget",
        "optimizer_state": "outside the budget",
        "gradients": later if gradients else "counted with the activations and workspace",
        "workspace": "scratch space and gradients of activations",
    }
    *sizes, total = byte_column([size or 0 for size in parts.values()])
    rows = []
    for name, size in zip(parts, sizes, strict=True):
        unknown = "not counted" + ": pass optimizer= to include it" * (name == "optimizer_state")
        cells = ("-", unknown) if parts[name] is None else (size, remarks.get(name, ""))
        rows.append((name.replace("_", " "), *cells))
    needed, capacity = gpu_use(report)
    room = f"{needed / capacity:.0%} of this GPU's {format_bytes(capacity)}" if capacity else ""
    return Table("<><", ("device at the peak", "size", ""), rows, ("total", total, room))


def offloaded(report: PlanReport, most: int = _PEAK_ROWS) -> Table | None:
    groups = report._ledger.groups(sorted(report._ledger.offloaded))
    return _group_table("offloaded", groups[:most], report.host_peak) if groups else None


def alive(report: PlanReport, most: int = _PEAK_ROWS) -> Table:
    groups, left = [], report.predicted_peak
    for group in report._ledger.groups(report._ledger.alive)[:most]:
        if group.bytes <= left:
            groups.append(group)
            left -= group.bytes
    return _group_table("alive at the peak", groups, report.predicted_peak)


def _group_table(title: str, groups: Sequence[TensorGroup], whole: int) -> Table:
    listed = [group.bytes for group in groups]
    *sizes, rest, total = byte_column([*listed, whole - sum(listed)])
    rows = []
    for group, size in zip(groups, sizes, strict=True):
        module = names.shown(group.module) + ", backward" * (group.phase == "backward")
        tensor = f"{names.operator(group.operator)} {names.typed_shape(group.shape, group.dtype)}"
        rows.append((module, size, f"{group.count} x " * (group.count > 1) + tensor.strip()))
    rows.append(("everything else", rest, ""))
    return Table("<><", (title, "size", ""), rows, ("total", total, ""))


def peak(report: PlanReport) -> dict[str, str]:
    """The operator, module and phase of the peak."""
    accounts = report._ledger
    op = accounts.simulation.runs[accounts.peak_run].op
    phase = "forward" if accounts.peak_run < accounts.curve.boundary else "backward"
    return {"operator": report._problem.ops[op].name, "module": accounts.module(op), "phase": phase}


def moment(report: PlanReport) -> str:
    if report._ledger.peak_run == report._ledger.curve.boundary:
        return "The peak is where the backward pass starts."
    operator, module, phase = peak(report).values()
    place = names.shown(module) if module else "the model itself"
    return f"The peak is at {operator}, in the {phase} pass of {place}."


def picks(report: PlanReport) -> Table | None:
    accounts, groups = report._ledger, collections.defaultdict(list)
    for op, pick in sorted(accounts.record.picks.items()):
        # Reshards are listed by size. A fused kernel is the same pick at any size.
        groups[pick, accounts.picked_bytes(op) if pick.kind == "resharded" else None].append(op)
    rows = [
        (
            f"{pick.kind}: {pick.detail}",
            str(sum(1 + accounts.reruns[op] for op in ops)),
            "" if size is None else format_bytes(size),
            names.shown(names.common(map(accounts.module, ops))),
        )
        for (pick, size), ops in groups.items()
    ]
    sized = "each" if any(row[2] for row in rows) else ""
    return Table("<>><", ("picks", "runs", sized, "in"), rows) if rows else None


def remarks(report: PlanReport) -> list[str]:
    record = report._ledger.record
    found = [f"not traced: {names.shown(name)}, because {why}" for name, why in report.opaque]
    has_loss = any((label := record.labels[s]) and not label.shape for s in record.outputs)
    returned = report._ledger.size(*record.outputs)
    if has_loss and returned >= _NOTABLE * report.predicted_peak:
        advice = 'If you need only the loss, pass outputs=["loss"].'
        found.append(f"The returned outputs hold {format_bytes(returned)}. {advice}")
    needed, capacity = gpu_use(report)
    if 0 < capacity < needed:
        needs = f"With weights and optimizer state it needs {format_bytes(needed)}"
        found.append(f"{needs}, which does NOT FIT one {report.device}.")
    return [*found, *report.notes]
