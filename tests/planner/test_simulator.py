import dataclasses
import random

import pytest

from autoremat.planner import Op, Problem, Storage, simulate
from autoremat.planner.search import greedy
from autoremat.planner.search.timeline import Tables

from graphs import chain, random_problem


def test_counts_a_chain_by_hand():
    kept = simulate(chain(3), range(7))
    assert [run.during for run in kept.runs] == [100, 200, 300, 400, 500, 400, 300]
    assert (kept.peak, kept.added_cost, kept.kept) == (500, 0, {0, 1, 2})
    again = simulate(chain(3), [0, 1, 2, 3, 4, 5, 0, 6])
    assert (again.peak, again.added_cost, again.kept) == (400, 1, {1, 2})


def test_reuses_memory_only_when_the_input_is_dead():
    ops = (Op("a", 1, (), (0,)), Op("b", 1, (0,), (1,), reuses=(0,)), Op("c", 1, (1,)))
    storages = (Storage(10), Storage(10))
    assert simulate(Problem(ops, storages), range(3)).peak == 10
    still_read = (*ops[:2], Op("c", 1, (0, 1)))
    assert simulate(Problem(still_read, storages), range(3)).peak == 20


def test_a_rerun_makes_a_spare_copy_of_a_held_output():
    ops = (Op("a", 1, (), (0, 1)), Op("b", 1, (1,), workspace=2))
    runs = simulate(Problem(ops, (Storage(10, held=True), Storage(1))), [0, 0, 1]).runs
    assert [run.during for run in runs] == [11, 21, 13]


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ([1, 0, 2, 3, 4], "before its inputs"),
        ([0, 1, 2, 3], "leaves out 1"),
        ([0, 1, 2, 3, 3, 4], "cannot be recomputed"),
        ([0, 1, 2, 3, 9], "does not exist"),
    ],
)
def test_refuses_invalid_schedules(schedule, cause):
    with pytest.raises(ValueError, match=cause):
        simulate(chain(2), schedule)


def test_refuses_reordered_effects_and_kept_dropped_storages():
    effects = Problem((Op("a", 1, ordered=True), Op("b", 1, ordered=True)), ())
    with pytest.raises(ValueError, match="reorders"):
        simulate(effects, [1, 0])
    problem = chain(2)
    storages = (Storage(100, dropped=True), *problem.storages[1:])
    with pytest.raises(ValueError, match="must be recomputed"):
        simulate(dataclasses.replace(problem, storages=storages), range(5))


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_the_searchs_own_count(seed):
    problem, rng = random_problem(seed, 10, 8), random.Random(seed)
    tables = Tables(problem)
    made = [storage for makes in tables.makes[:10] for storage in makes]
    timeline = greedy.from_residents(tables, {p: rng.sample(made, 3) for p in (10, 13, 15)})
    runs = simulate(problem, timeline.schedule).runs
    assert [run.during for run in runs] == timeline.memory.tolist()
