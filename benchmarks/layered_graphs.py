"""Reordering against a fixed order of first runs, on layered random graphs with skip edges.

    python benchmarks/layered_graphs.py [100 250 500] [--seeds 2]

Prints a Markdown table of added time. Budgets are shares of the given order's unplanned peak.
"""

from __future__ import annotations

import argparse
import itertools
import math
import random
import statistics
import time

from autoremat.planner import InfeasibleError, Op, Problem, Storage, simulate, solve

SHARES = (0.9, 0.8)
_DENSITY, _SKIPS = 0.2, 0.14


def layered(count: int, seed: int) -> Problem:
    """Layers of uneven width, each with one size of result. An operator reads a band of the layer
    before, and a seventh of the edges skip layers. Each layer is listed in a random order."""
    rng = random.Random(seed)
    width = count / math.ceil(math.sqrt(count * (1 / rng.uniform(0.25, 0.5) - 1)))
    layers, made = [], 0
    while made < count:
        size = min(rng.randint(math.ceil(width / 4), int(width * 1.75)), count - made)
        layers.append(rng.sample(range(made, made + size), size))
        made += size
    reads: list[set[int]] = [set() for _ in range(count)]
    for pair in itertools.pairwise(layers):
        wide, narrow = sorted(pair, key=len, reverse=True)
        for place, op in enumerate(wide):
            band = int(_DENSITY * len(narrow) + 1 - _DENSITY + rng.random())
            middle = round(place * (len(narrow) - 1) / max(len(wide) - 1, 1))
            first = max(min(middle - band // 2, len(narrow) - band), 0)
            for other in narrow[first : first + band]:
                reads[max(op, other)].add(min(op, other))
    for _ in range(math.ceil(sum(map(len, reads)) * _SKIPS / (1 - _SKIPS))):
        source = rng.randrange(len(layers) - 2)
        early, late = layers[source], layers[rng.randrange(source + 2, len(layers))]
        place = rng.random()
        aside = min(place + 0.2 * rng.random(), 0.999)
        reads[late[int(aside * len(late))]].add(early[int(place * len(early))])
    sizes = [size for layer in layers for size in [rng.randint(100, 1000)] * len(layer)]
    ops = (Op(f"op{n}", rng.uniform(1, 10), tuple(sorted(reads[n])), (n,)) for n in range(count))
    return Problem(tuple(ops), tuple(map(Storage, sizes)))


def added(problem: Problem, budget: int, reorder: bool, time_limit: float) -> tuple[float, float]:
    """The added share of the step's time, and the CPU seconds that it took to find."""
    start = time.process_time()
    try:
        cost = solve(problem, budget, reorder=reorder, time_limit=time_limit).added_cost
    except InfeasibleError:
        cost = math.nan
    return cost / problem.step_cost, time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("counts", nargs="*", type=int, default=(100, 250, 500))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--time-limit", type=float, default=10.0)
    options = parser.parse_args()
    print("| Operators | Edges | Budget | Fixed order | Reordered | Seconds |\n" + "|--:" * 6 + "|")
    pairs = []
    for count, seed in itertools.product(options.counts, range(options.seeds)):
        problem = layered(count, seed)
        peak, edges = simulate(problem, range(count)).peak, sum(len(o.reads) for o in problem.ops)
        for share in SHARES:
            (fixed, _), (free, seconds) = (
                added(problem, int(share * peak), reorder, options.time_limit)
                for reorder in (False, True)
            )
            cells = ["no plan" if math.isnan(cost) else f"{cost:.2%}" for cost in (fixed, free)]
            row = [count, edges, f"{share:.0%}", *cells, f"{seconds:.1f}"]
            print(f"| {' | '.join(map(str, row))} |", flush=True)
            pairs += [(fixed, free)] * (not math.isnan(fixed + free))
    fixed, free = map(statistics.mean, zip(*pairs, strict=True))
    print(f"\nThe mean is {fixed:.2%} in the fixed order and {free:.2%} reordered.")


if __name__ == "__main__":
    main()
