"""Problems whose weights have to be fetched."""

import dataclasses
import random

import pytest

from autoremat.planner import (
    InfeasibleError,
    Link,
    Move,
    Op,
    Problem,
    Storage,
    load_graph,
    save_graph,
    simulate,
    solve,
)
from autoremat.planner.simulator import ScheduleError


def chain(weights, activations, speed, capacity=0):
    """Layer i fetches storage 2i and makes 2i + 1. Its backward reads both, and takes 2 seconds."""
    n, ops, storages = len(weights), [], []
    for i, sizes in enumerate(zip(weights, activations, strict=True)):
        ops += (
            Op("fetch", 0.0, makes=(2 * i,)),
            Op("f", 1.0, (2 * i, 2 * i - 1)[: i + 1], (2 * i + 1,)),
        )
        storages += map(Storage, sizes)
    ops.append(Op("seed", 0.0, makes=(2 * n,), recomputable=False))
    for k, i in enumerate(reversed(range(n))):
        ops.append(
            Op("b", 2.0, (2 * i, 2 * i + 1, 2 * n + k), (2 * n + k + 1,), recomputable=False)
        )
    offloaded = tuple(range(1, 2 * n, 2)) * bool(capacity)
    link = Link(capacity, speed, offloaded, weights=tuple(range(0, 2 * n, 2)))
    return Problem(tuple(ops), (*storages, *[Storage(1)] * (n + 1)), 2 * n, link=link)


TWO = chain([100, 100], [10, 10], speed=100.0)


def test_a_fetch_stalls_its_reader_unless_it_starts_early_or_the_weight_stays():
    late, early = simulate(TWO, range(7)), simulate(TWO, (0, 2, 1, 3, 4, 5, 6))
    assert (late.added_cost, early.added_cost, late.peak) == (2, 1, 222)
    again = simulate(TWO, (Move("stay", 2), 0, 1, 2, 3, 4, 5, 0, 6))
    assert [run.during for run in again.runs][::3] == [200, 120, 211]
    assert [copy.move.storage for copy in again.fetches] == [0, 0] and again.added_cost == 2
    with pytest.raises(ScheduleError, match="no parked weight"):
        simulate(TWO, (Move("stay", 1), *range(7)))


def test_all_weights_stay_where_they_fit():
    found = solve(TWO, 222)
    assert found.added_cost == 0 and not simulate(TWO, found.schedule).fetches


def test_fetches_hide_behind_operators_in_a_third_of_the_weights():
    problem = chain([100] * 24, [10] * 24, speed=200.0)
    assert solve(problem, 800, time_limit=1).added_cost <= 0.02 * problem.step_cost


@pytest.mark.parametrize("seed", range(12))
def test_any_budget_from_the_minimum_up_is_met(seed):
    rng = random.Random(seed)
    sizes = ([rng.randint(1, most) for _ in range(9)] for most in (100, 60))
    problem = chain(*sizes, speed=rng.choice([5.0, 500.0]), capacity=seed % 2 * 150)
    with pytest.raises(InfeasibleError) as refusal:
        solve(problem, 1)
    least = refusal.value.minimum
    for budget in (least, least + rng.randint(1, 100), least + rng.randint(100, 500)):
        found = solve(problem, budget, time_limit=0.05)
        assert simulate(problem, found.schedule).peak <= budget
        assert found.lower_bound <= found.added_cost


def test_only_a_graph_with_weights_needs_the_newest_version(tmp_path):
    without = dataclasses.replace(TWO, link=dataclasses.replace(TWO.link, weights=()))
    for problem, version in ((TWO, 4), (without, 3)):
        save_graph(problem, path := tmp_path / "graph.json")
        assert load_graph(path) == problem and f'"version": {version}' in path.read_text()
        assert ("weights" in path.read_text()) == (version == 4)
