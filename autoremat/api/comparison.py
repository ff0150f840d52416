"""`compare`: what each policy costs, and what the solver does with the same memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from torch import nn

from autoremat.api.estimates import options_of
from autoremat.distributed.cluster import offline
from autoremat.planning.job import Allowance
from autoremat.planning.options import DEFAULT_TIME_LIMIT, Inputs, Outputs, check_model
from autoremat.policies.policy import Policy, items, settings
from autoremat.policies.targets import check_modules
from autoremat.reports import PlanReport
from autoremat.reports.listing import Listing, Table
from autoremat.values.budgets import Limit
from autoremat.values.hardware import Hardware
from autoremat.values.text import format_bytes


@dataclass(frozen=True, repr=False)
class Row:
    """One policy's plans. Peaks are bytes, and overheads shares of the unplanned step's time."""

    name: str
    policy: Policy
    plan: PlanReport
    """The policy as written."""
    solver_plan: PlanReport
    """The solver's plan with `peak` as its budget."""
    peak = property(attrgetter("plan.predicted_peak"))
    overhead = property(attrgetter("plan.overhead"))
    solver_peak = property(attrgetter("solver_plan.predicted_peak"))
    solver_overhead = property(attrgetter("solver_plan.overhead"))

    def __repr__(self) -> str:
        return repr(Comparison([self]))


class Comparison(tuple[Row, ...]):
    """A row for each policy, in the order given. It prints as a table."""

    def __repr__(self) -> str:
        plan = self[0].plan
        basis = "estimated" if plan.estimated else "predicted from measured operators"
        rows = [("policy", "peak", "added time", "solver's peak", "solver's added time")]
        for row in self:
            own = format_bytes(row.peak), f"{row.overhead:.1%}"
            solver = format_bytes(row.solver_peak), f"{row.solver_overhead:.1%}"
            rows.append((row.name, *own, *solver))
        peak = format_bytes(plan.unplanned_peak)
        title = f"policies on {plan.device} ({basis}); unplanned peak {peak}"
        return str(Listing.of([title, Table("<>>>>", None, rows)]))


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
    options = options_of(Limit("min"), hardware, True, outputs, time_limit)
    check_model(model)
    for _, policy in named:
        check_modules(model, policy)
    rows, example = [], offline.example(model, options, example_inputs)
    with example.job.history.progress.shown():
        for name, policy in named:
            written = dataclasses.replace(options, limit=Limit("policy"), policy=policy)
            own = example.plan(options=written)
            room, start = Allowance(own.solution.peak), ((), own.solution.schedule)
            best = example.plan(allowance=room, variant=(), start=start)
            rows.append(Row(name, policy, offline.reported(own), offline.reported(best)))
    return Comparison(rows)


def _named(policies: object) -> list[tuple[str, Policy]]:
    if isinstance(policies, Mapping):
        pairs = [(str(name), policy) for name, policy in policies.items()]
    else:
        pairs = [("", policy) for policy in items(policies)]
    if not pairs:
        raise ValueError("compare needs at least one policy.")
    for _, policy in pairs:
        if not isinstance(policy, Policy):
            raise TypeError(
                f"compare takes a list or dict of autoremat.Policy objects, not {policy!r}. For no "
                "recomputation, pass Policy()."
            )
    return [(name or ", ".join(settings(p).values()) or "no recomputation", p) for name, p in pairs]
