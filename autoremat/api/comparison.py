"""`compare`: what each policy costs, and what the solver does with the same memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import nn

from autoremat.distributed.cluster import offline
from autoremat.planning.job import Allowance
from autoremat.planning.options import (
    DEFAULT_TIME_LIMIT,
    Inputs,
    Options,
    Outputs,
    check_model,
    output_names,
)
from autoremat.policies.policy import Policy, settings
from autoremat.policies.targets import check_modules
from autoremat.reports import PlanReport
from autoremat.values import hardware as gpus
from autoremat.values.budgets import Limit
from autoremat.values.hardware import Hardware
from autoremat.values.text import format_bytes, printable


@dataclass(frozen=True, kw_only=True)
class Row:
    """Peaks are bytes, and overheads are shares of the unplanned step's time."""

    name: str
    policy: Policy
    peak: int
    overhead: float
    solver_peak: int
    solver_overhead: float
    plan: PlanReport = dataclasses.field(repr=False)
    """The policy as written."""
    solver_plan: PlanReport = dataclasses.field(repr=False)
    """The solver's plan with `peak` as its budget."""


class Comparison(tuple[Row, ...]):
    """A row for each policy, in the order given. It prints as a table."""

    def __repr__(self) -> str:
        plan = self[0].plan
        table = [("policy", "peak", "added time", "solver's peak", "solver's added time")]
        table += [
            (
                printable(row.name),
                format_bytes(row.peak),
                f"{row.overhead:.1%}",
                format_bytes(row.solver_peak),
                f"{row.solver_overhead:.1%}",
            )
            for row in self
        ]
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = (
            "  ".join(["", name.ljust(first), *map(str.rjust, figures, widths)])
            for name, *figures in table
        )
        basis = "estimated" if plan.estimated else "predicted from measured operators"
        title = f"policies on {plan.device} ({basis}); unplanned peak "
        return "\n".join([printable(title) + format_bytes(plan.unplanned_peak), *lines])


def compare(
    model: nn.Module,
    example_inputs: Inputs,
    policies: Policy | Iterable[Policy] | Mapping[str, Policy],
    *,
    hardware: str | Hardware | None = None,
    outputs: Outputs = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
) -> Comparison:
    """Each policy's peak and added time, next to the solver's plan at that same peak.

    The model is traced once, and is neither run nor changed. Both plans of a row are exact, and the
    solver's is never the slower. `policies` may be a dict, whose keys then name the rows. The
    other arguments are those of `plan`.
    """
    named = _named(policies)
    options = Options(
        limit=Limit("min"),
        exact=True,
        outputs=output_names(outputs),
        time_limit=time_limit,
        hardware=None if hardware is None else gpus.find(hardware),
    )
    check_model(model)
    for _, policy in named:
        check_modules(model, policy)
    rows, example = [], offline.example(model, options, example_inputs)
    with example.job.history.progress.shown():
        written = [
            example.plan(options=dataclasses.replace(options, limit=Limit("policy"), policy=policy))
            for _, policy in named
        ]
        for (name, policy), own in zip(named, written, strict=True):
            room, start = Allowance(own.solution.peak), ((), own.solution.schedule)
            best = example.plan(allowance=room, variant=(), start=start)
            plan, solver_plan = offline.reported(own), offline.reported(best)
            rows.append(
                Row(
                    name=name,
                    policy=policy,
                    peak=plan.predicted_peak,
                    overhead=plan.overhead,
                    solver_peak=solver_plan.predicted_peak,
                    solver_overhead=solver_plan.overhead,
                    plan=plan,
                    solver_plan=solver_plan,
                )
            )
    return Comparison(rows)


def _named(policies: object) -> list[tuple[str, Policy]]:
    if isinstance(policies, Mapping):
        pairs = [(str(name), policy) for name, policy in policies.items()]
    else:
        several = isinstance(policies, Iterable) and not isinstance(policies, str)
        pairs = [("", policy) for policy in (policies if several else [policies])]  # type: ignore[attr-defined]
    if not pairs:
        raise ValueError("compare needs at least one policy.")
    for _, policy in pairs:
        if not isinstance(policy, Policy):
            raise TypeError(
                f"compare takes a list or dict of autoremat.Policy objects, not {policy!r}. For no "
                "recomputation, pass Policy()."
            )
    return [(name or ", ".join(settings(p).values()) or "no recomputation", p) for name, p in pairs]
