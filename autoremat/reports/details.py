"""Tensor by tensor: what one plan does in a module, and how two plans differ."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from autoremat.reports import names
from autoremat.reports.accounts import Accounts, Tensor
from autoremat.reports.listing import Block, Table, counted, duration, percent
from autoremat.values.layers import lineage, pattern
from autoremat.values.text import format_bytes, suggestion

if TYPE_CHECKING:
    from autoremat.reports.report import PlanReport

_CHANGES_SHOWN = 16


def explanation(report: PlanReport, name: str) -> list[Block]:
    accounts = report._ledger
    modules = _modules_named(name, accounts)
    tensors = [tensor for tensor in accounts.tensors if tensor.module in modules]
    sums = (
        f"{format_bytes(sum(t.bytes for t in tensors if t.decision == decision))} {decision}"
        for decision in ("kept", "recomputed", *["offloaded"] * bool(accounts.offloaded))
    )
    heading = f"{names.shown(name)}: {counted(len(tensors), 'tensor')}, {', '.join(sums)}"
    rows = [
        (
            f"{'' if t.module == name else t.module.removeprefix(f'{name}.')} {t.name}".strip(),
            names.typed_shape(t.shape, t.dtype),
            format_bytes(t.bytes),
            file_and_line(t.source),
            ", ".join(filter(None, (t.decision, accounts.pick(t)))),
            other_choice(t, accounts),
        )
        for t in tensors
    ]
    header = "tensor", "shape", "size", "source", "decision", "the other choice"
    return [heading, Table("<<><<<", header, rows)] if rows else [heading]


def other_choice(tensor: Tensor, accounts: Accounts) -> str:
    seconds = tensor.seconds_to_switch
    if tensor.decision == "freed":
        return "none: rerun only to make others" if tensor.reruns else "none: not needed again"
    if tensor.decision == "gradient" or tensor.storage in accounts.record.outputs:
        return "none: the step returns it"
    if tensor.decision == "offloaded" and (link := accounts.problem.link):
        return f"keeping saves a copy of {duration(link.seconds(tensor.bytes))} each way"
    if seconds is None:
        return "none: it cannot be recomputed"
    time = f"{duration(seconds)} ({accounts.share(seconds):.2%})"
    if tensor.decision == "kept":
        return f"recomputing adds {time}"
    together = len(accounts.problem.ops[accounts.problem.producer[tensor.storage]].makes)
    return f"keeping {f'all {together} ' * (together > 1)}saves {time}"


def file_and_line(source: str) -> str:
    return re.split(r"[/\\]", source)[-1]


def _modules_named(name: str, accounts: Accounts) -> set[str]:
    """The modules at or under `name`, or under what it matches as a glob."""
    if not isinstance(name, str):
        raise TypeError(f"explain takes a module's name, not a {type(name).__name__}")
    under: dict[str, set[str]] = {}
    for module in accounts.layer_of:
        for outer in lineage(module):
            under.setdefault(outer, set()).add(module)
    wanted = name if name in under else {names.shown(n): n for n in under}.get(name, name)
    matches = [wanted] if wanted in under else [n for n in under if fnmatch.fnmatchcase(n, name)]
    if not matches:
        endings = [n for n in under if n.endswith(f".{name}")]
        hint = f" Did you mean {endings[0]!r}?" if endings else suggestion(name, under)
        raise ValueError(
            f"No operator of this plan is in a module named {name!r}.{hint} "
            "Names are those of model.named_modules(), and may hold *."
        )
    return set().union(*(under[match] for match in matches))


def difference(this: PlanReport, other: PlanReport) -> list[Block]:
    def sizes(read: Callable[[PlanReport], int]) -> tuple[str, str, str]:
        change = read(other) - read(this)
        signed = f"{'+' * (change > 0)}{format_bytes(change)}"
        return format_bytes(read(this)), format_bytes(read(other)), signed if change else ""

    def shares(before: float, after: float) -> tuple[str, str, str]:
        change = "" if percent(before) == percent(after) else percent(after - before, "+")
        return percent(before), percent(after), change

    rows = [
        ("budget", *sizes(lambda plan: plan.budget)),
        ("predicted peak", *sizes(lambda plan: plan.predicted_peak)),
        ("unplanned peak", *sizes(lambda plan: plan.unplanned_peak)),
        ("kept", *sizes(lambda plan: sum(layer.kept for layer in plan.layers))),
        ("recomputed", *sizes(lambda plan: sum(layer.dropped for layer in plan.layers))),
        ("added time", *shares(this.overhead, other.overhead)),
        ("lower bound", *shares(this.lower_bound, other.lower_bound)),
    ]
    if this.saving or other.saving:
        rows.append(("saved by fusing", *shares(this.saving, other.saving)))
    if this.host_peak or other.host_peak:
        rows.append(("offloaded", *sizes(lambda plan: plan.host_peak)))
    if this.device != other.device:
        rows.insert(0, ("device", this.device, other.device, ""))
    figures = Table("<>>>", ("", "this plan", "the other", "change"), rows)
    return [figures, *_changes(this._ledger, other._ledger)]


def _changes(this: Accounts, other: Accounts) -> list[Block]:
    before, after = _states(this), _states(other)
    layer_of = {**other.layer_of, **this.layer_of}
    groups: dict[Any, list[tuple[str, int]]] = {}
    for key, (_, size) in (after | before).items():
        states = tuple(plan.get(key, ("absent",))[0] for plan in (before, after))
        if states[0] != states[1] and set(states) != {"absent", "freed"}:
            module, name = key
            layer = layer_of[module]
            inside = f"{module.removeprefix(layer).removeprefix('.')} {name}".strip()
            groups.setdefault((pattern(layer), inside, *states), []).append((layer, size))
    if not groups:
        return ["Both plans make the same decision for every tensor."]
    ranked = sorted(groups.items(), key=lambda item: -sum(size for _, size in item[1]))
    rows = []
    for (_, tensor, *choices), members in ranked[:_CHANGES_SHOWN]:
        layers, sizes = zip(*members, strict=True)
        rows.append((tensor, *choices, format_bytes(sum(sizes)), names.folded(layers)))
    hidden = sum(len(members) for _, members in ranked[_CHANGES_SHOWN:])
    table = Table("<<<><", ("tensor", "this plan", "the other", "size", "in"), rows)
    return [table, f"Left out: {counted(hidden, 'smaller change')}."] if hidden else [table]


def _states(accounts: Accounts) -> dict[tuple[str, str], tuple[str, int]]:
    """By module and name, what is done with each activation, and its size."""
    states = {}
    for tensor in accounts.tensors:
        if tensor.decision != "gradient":
            times = f" x{tensor.reruns}" * (tensor.reruns > 1 and tensor.decision == "recomputed")
            state = ", ".join(filter(None, (tensor.decision + times, accounts.pick(tensor))))
            states[tensor.module, tensor.name] = state, tensor.bytes
    return states
