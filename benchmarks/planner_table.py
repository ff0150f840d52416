"""The planner on full-size graphs with estimated H100 costs, from 90% of the peak to the minimum.

    python benchmarks/planner_table.py [llama gpt2 resnet50 unet] [--graphs FOLDER]

Prints a Markdown table. Greedy, ILP and bound are added time as shares of the unplanned step.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from autoremat.planner import Problem, Solution, load_graph, solve

GRAPHS = ("llama", "gpt2", "resnet50", "unet")
SHARES = (0.9, 0.7, 0.5, 0.4, 0.3, 0.2, 0.1)
COLUMNS = ("Graph", "Budget", "Greedy", "ILP", "Bound", "Gap", "Most reruns", "Seconds")


def graph(name: str, folder: Path) -> tuple[Problem, int]:
    """The costed graph and its unplanned peak, traced only if `folder` does not have them."""
    path, peak = folder / f"{name}.json", folder / f"{name}.peak.json"
    if not peak.exists():
        import autoremat

        import shapes

        model, batch = getattr(shapes, "llama3" if name == "llama" else name)()
        report = autoremat.plan(model, "100%", batch, hardware="h100", exact=True, outputs=["loss"])
        report.save_graph(path)
        peak.write_text(json.dumps(report.unplanned_peak))
    return load_graph(path), json.loads(peak.read_text())


def solutions(
    problem: Problem, peak: int, time_limit: float
) -> Iterator[tuple[str, Solution, float]]:
    """Each budget is solved on its own. The seconds are CPU time, which is one core's."""

    def timed(budget: int | None) -> tuple[Solution, float]:
        start = time.process_time()
        return solve(problem, budget, time_limit=time_limit), time.process_time() - start

    least, seconds = timed(None)
    for share in SHARES:
        if share * peak > least.budget:
            yield f"{share:.0%}", *timed(int(share * peak))
    yield f"min, {least.budget / peak:.1%}", least, seconds


def row(problem: Problem, solution: Solution, seconds: float) -> list[str]:
    costs = solution.greedy_cost, solution.added_cost, solution.lower_bound
    gap = solution.added_cost / solution.lower_bound - 1 if solution.lower_bound else 0.0
    return [
        *(f"{cost / problem.step_cost:.2%}" for cost in costs),
        f"{gap:.1%}" if solution.lower_bound or not solution.added_cost else "no bound",
        str(max(collections.Counter(solution.schedule).values()) - 1),
        f"{seconds:.1f}{'' if solution.finished else ' (cut short)'}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=GRAPHS, help=", ".join(GRAPHS))
    parser.add_argument("--graphs", type=Path, help="a folder to keep the traced graphs in")
    parser.add_argument("--time-limit", type=float, default=60.0)
    options = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n|---|---|{'--:|' * (len(COLUMNS) - 2)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.graphs or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.names:
            problem, peak = graph(name, folder)
            added = []
            for budget, solution, seconds in solutions(problem, peak, options.time_limit):
                print(
                    f"| {' | '.join([name, budget, *row(problem, solution, seconds)])} |",
                    flush=True,
                )
                added.append(solution.added_cost)
            if any(roomy > tight for roomy, tight in itertools.pairwise(added)):
                print(f"{name}: a larger budget cost more time")


if __name__ == "__main__":
    main()
