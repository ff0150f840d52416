import dataclasses
import math

import pytest

from autoremat.planner import (
    Cap,
    InfeasibleError,
    Op,
    Problem,
    Reserve,
    Storage,
    Window,
    load_graph,
    save_graph,
    simulate,
    solve,
)
from autoremat.planner.problem import GraphError
from autoremat.planner.search import pools
from autoremat.planner.simulator import ScheduleError
from autoremat.planner.solver import peak_floor, relaxed

from graphs import brute_force, chain, constrained, random_problem


@pytest.mark.parametrize("seed", range(40))
def test_constrained_plans_match_brute_force(seed):
    problem = constrained(random_problem(seed), seed)
    high = simulate(dataclasses.replace(problem, caps=()), range(len(problem.ops))).peak
    for budget in {high, (high + peak_floor(problem)) // 2}:
        best, staged = brute_force(problem, budget), brute_force(problem, budget, staged=True)
        try:
            solution = solve(problem, budget, gap=0, reorder=False, time_limit=60)
        except InfeasibleError:
            assert staged is None
            continue
        assert solution.lower_bound <= best <= solution.added_cost <= (staged or math.inf)
        assert simulate(problem, solve(problem, budget).schedule).peak <= budget


def test_a_reserve_counts_from_its_start_to_its_stop_and_under_the_reruns_between():
    plain, schedule = chain(2), (0, 1, 2, 3, 0, 4)
    problem = dataclasses.replace(plain, reserves=(Reserve(7, 3, 4, "a"), Reserve(1, 0, 0, "b")))
    pairs = zip(simulate(problem, schedule).runs, simulate(plain, schedule).runs, strict=True)
    assert [ours.during - theirs.during for ours, theirs in pairs] == [1, 0, 0, 7, 7, 7]


def test_the_simulator_refuses_a_broken_cap_or_window():
    with pytest.raises(ScheduleError, match="cap"):
        simulate(dataclasses.replace(chain(2), caps=(Cap(199, 2),)), range(5))
    late = dataclasses.replace(chain(2), windows=(Window((0,), ((0, 3),), "too late"),))
    assert simulate(late, (0, 1, 2, 0, 3, 4)).added_cost == 1
    with pytest.raises(ScheduleError, match="too late"):
        simulate(late, (0, 1, 2, 3, 0, 4))


def test_a_large_graph_is_planned_around_its_windows():
    closed = tuple(range(0, 60, 3))
    problem = dataclasses.replace(chain(60), windows=(Window(closed, ((0, 60),), "late"),))
    schedule = solve(problem, 2600, gap=math.inf).schedule
    assert len(schedule) > 121 and all(schedule.count(op) == 1 for op in closed)


def on_two_devices(layers):
    """A chain whose second half, and the backward of that, are in a second pool."""
    plain, half = chain(layers), layers // 2
    ops = [
        dataclasses.replace(
            op, pool=int(half <= n <= 3 * half), recomputable=n < layers and n != half
        )
        for n, op in enumerate(plain.ops)
    ]
    storages = [Storage(100, pool=op.pool) for op in ops]
    return Problem(tuple(ops), tuple(storages), layers, pools=("a", "b"))


def test_the_budget_holds_on_each_pool_and_the_bounds_add_up():
    problem = on_two_devices(10)
    assert solve(problem, 700).added_cost == 0 < solve(chain(10), 700).added_cost
    solution = solve(problem, 400)
    again = {
        problem.ops[run.op].pool for run in simulate(problem, solution.schedule).runs if run.again
    }
    assert again == {0, 1} and solution.peak <= 400
    each = [brute_force(part, 400) for part in pools.split(problem)]
    assert max(each) < solution.lower_bound <= sum(each) <= solution.added_cost
    assert relaxed(problem, solution.schedule, 700) == tuple(range(21))
    with pytest.raises(InfeasibleError) as refusal:
        solve(problem, 100)
    assert solve(problem, refusal.value.minimum).peak == solve(problem, None).peak


@pytest.mark.parametrize(
    "fields",
    [
        {"reserves": (Reserve(1, 3, 2, "backwards"),)},
        {"reserves": (Reserve(1, 0, None, "nowhere", pool=1),)},
        {"windows": (Window((9,), (), "no such operator"),)},
        {"ops": (Op("f", 1, (), (0,), pool=1), *chain(2).ops[1:]), "pools": ("a", "b")},
    ],
)
def test_constraints_that_make_no_sense_are_refused(fields):
    with pytest.raises(GraphError):
        dataclasses.replace(chain(2), **fields)


def test_constraints_survive_a_file(tmp_path):
    for problem in (constrained(random_problem(1), 1), on_two_devices(4)):
        save_graph(problem, tmp_path / "graph.json")
        assert load_graph(tmp_path / "graph.json") == problem
