"""Explains a budget that cannot be met: what sets the minimum, and what would lower it."""

from __future__ import annotations

import collections
import dataclasses

from autoremat.planner.problem import Problem
from autoremat.planner.simulator import Run, resident, simulate
from autoremat.planner.solver import InfeasibleError
from autoremat.planning.job import Allowance
from autoremat.policies.pins import Pins
from autoremat.values.budgets import LEAST_BARE_BYTES, BudgetError
from autoremat.values.costed import CostedGraph
from autoremat.values.text import format_bytes, printable

_NOTABLE = 0.1
"""Advice is given about the parts of the minimum that are at least this share of it."""


def budget_error(
    graph: CostedGraph, room: Allowance, failure: InfeasibleError, pins: str = ""
) -> BudgetError:
    """`pins` is from `blame`."""
    problem, besides = graph.problem, room.resident + room.libraries
    runs, position = _peak(problem, failure)
    made = {storage for run in runs[: position + 1] for storage in problem.ops[run.op].makes}
    made = {s for s in made if problem.storages[s].pool == problem.ops[runs[position].op].pool}
    gradients = sum(problem.storages[storage].size for storage in made & graph.gradients)
    outputs = sum(problem.storages[storage].size for storage in made & graph.outputs)
    working = failure.minimum - gradients - outputs
    minimum = max(failure.minimum + besides, LEAST_BARE_BYTES)

    parts = (
        (working, "activations and workspace", "use a smaller batch or shorter inputs"),
        (gradients, "gradients", "train fewer parameters"),
        (outputs, "returned outputs", 'name only the outputs you need, as in outputs=["loss"]'),
        (room.resident, "weights, buffers and optimizer state", "use a lighter optimizer"),
        (room.libraries, "libraries' first use", "call optimize on the step's device and stream"),
    )
    sizes = ", ".join(f"{format_bytes(size)} of {what}" for size, what, _ in parts if size)
    advice = [fix for size, _, fix in parts if size >= _NOTABLE * minimum] or [parts[0][2]]
    op = runs[position].op
    phase = "backward" if op >= problem.boundary else "forward"
    return BudgetError(
        printable(
            f"No plan fits in {format_bytes((room.step or 0) + besides)}. The least that works is "
            f"{format_bytes(minimum)} ({minimum} bytes), set by {problem.ops[op].name} in the "
            f"{phase} pass of {graph.origins[op]}: {sizes}. To lower it, {', or '.join(advice)}."
            f"{pins}"
        ),
        minimum,
    )


def blame(problem: Problem, pins: Pins, failure: InfeasibleError, fits_without: bool) -> str:
    """Names the pins that hold memory at the least peak, or failing that all of them."""
    runs, position = _peak(problem, failure)
    held: collections.Counter[str] = collections.Counter()
    for storage in sorted(resident(problem, runs, position)):
        if problem.producer[storage] in pins.kept and not problem.storages[storage].held:
            held[pins.kept[problem.producer[storage]]] += problem.storages[storage].size
    causes = [f"{cause} keeps {format_bytes(size)} there" for cause, size in held.most_common()]
    causes = causes or list(dict.fromkeys((*pins.kept.values(), *pins.dropped.values())))
    if fits_without:
        return f" Or remove pins, without which the budget can be met: {'; '.join(causes)}."
    return f" The budget is out of reach even without these pins: {'; '.join(causes)}."


def _peak(problem: Problem, failure: InfeasibleError) -> tuple[tuple[Run, ...], int]:
    runs = simulate(dataclasses.replace(problem, caps=()), failure.schedule).runs
    return runs, max(range(len(runs)), key=lambda index: runs[index].during)
