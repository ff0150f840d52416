"""Explains a budget that cannot be met: what sets the minimum, and what would lower it."""

from __future__ import annotations

from autoremat.budgets import LEAST_BARE_BYTES, BudgetError, format_bytes
from autoremat.passes.costed import CostedGraph
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import InfeasibleError
from autoremat.reports import printable

_NOTABLE = 0.1
"""Advice is given about the parts of the minimum that are at least this share of it."""


def budget_error(
    graph: CostedGraph, budget: int, failure: InfeasibleError, resident: int = 0
) -> BudgetError:
    """`resident` is what a total budget has to cover besides the step."""
    problem = graph.problem
    runs = simulate(problem, failure.schedule).runs
    position = max(range(len(runs)), key=lambda index: runs[index].during)
    made = {storage for run in runs[: position + 1] for storage in problem.ops[run.op].makes}
    gradients = sum(problem.storages[storage].size for storage in made & graph.gradients)
    outputs = sum(problem.storages[storage].size for storage in made & graph.outputs)
    working = failure.minimum - gradients - outputs
    minimum = max(failure.minimum + resident, LEAST_BARE_BYTES)

    parts = (
        (working, "activations and workspace", "use a smaller batch or shorter inputs"),
        (gradients, "gradients", "train fewer parameters"),
        (outputs, "returned outputs", 'name only the outputs you need, as in outputs=["loss"]'),
        (resident, "weights, buffers and optimizer state", "use a lighter optimizer"),
    )
    sizes = ", ".join(f"{format_bytes(size)} of {what}" for size, what, _ in parts if size)
    advice = [fix for size, _, fix in parts if size >= _NOTABLE * minimum] or [parts[0][2]]
    advice += [] if failure.finished else ["raise time_limit, which cut the search short"]
    op = runs[position].op
    phase = "backward" if op >= problem.boundary else "forward"
    return BudgetError(
        printable(
            f"No plan fits in {format_bytes(budget + resident)}. The least that works is "
            f"{format_bytes(minimum)} ({minimum} bytes), set by {problem.ops[op].name} in the "
            f"{phase} pass of {graph.origins[op]}: {sizes}. To lower it, {', or '.join(advice)}."
        ),
        minimum,
    )
