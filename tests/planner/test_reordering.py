import dataclasses
import math
import random

import pytest

from autoremat.planner import InfeasibleError, Op, Problem, Storage, simulate, solve
from autoremat.planner.search import greedy, order, shifts
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.timeline import Tables, Timeline
from autoremat.planner.simulator import ScheduleError

from graphs import brute_force, chain, constrained


def fan(branches, **fields):
    """Each branch makes 100 bytes and sums them up. The given order makes them all first."""
    ops = [Op("input", 1, (), (0,))]
    ops += [Op(f"wide{n}", 1, (0,), (1 + n,), **fields) for n in range(branches)]
    ops += [Op(f"sum{n}", 1, (1 + n,), (1 + branches + n,)) for n in range(branches)]
    ops.append(Op("join", 1, tuple(range(1 + branches, 1 + 2 * branches))))
    return Problem(tuple(ops), tuple(map(Storage, [1, *[100] * branches, *[1] * branches])))


def branching(seed, count=24):
    """With every kind of operator and storage, and room to reorder."""
    rng, ops, storages = random.Random(seed), [], []
    boundary = count * 2 // 3
    for number in range(count):
        reads = tuple(rng.sample(range(len(storages)), min(len(storages), rng.randint(1, 3))))
        reads = () if number == boundary else reads
        reuses = reads[:1] if rng.random() < 0.25 else ()
        sizes = [storages[reuses[0]].size if reuses else rng.randint(1, 20)]
        sizes += [rng.randint(1, 5)] * (rng.random() < 0.2)
        makes = tuple(range(len(storages), len(storages) + len(sizes)))
        recomputable = number < boundary and rng.random() < 0.9
        for size, luck in ((size, rng.random()) for size in sizes):
            storages.append(Storage(size, held=luck < 0.08, dropped=recomputable and luck > 0.95))
        fields = rng.choice([0, 0, 9]), recomputable, reuses, rng.random() < 0.15
        ops.append(Op(f"op{number}", rng.randint(1, 9), reads, makes, *fields))
    return Problem(tuple(ops), tuple(storages), boundary)


def test_another_order_saves_all_recomputation():
    problem = fan(8)
    assert solve(problem, 250, reorder=False).added_cost == 6
    assert solve(problem, 250).added_cost == 0


@pytest.mark.parametrize("gap", [0.01, math.inf])
def test_another_order_reaches_a_lower_minimum(gap):
    problem = fan(8, recomputable=False)
    assert solve(problem, None, reorder=False).peak > 800
    with pytest.raises(InfeasibleError) as refusal:
        solve(problem, 50, gap=gap)
    assert solve(problem, None, gap=gap).peak == refusal.value.minimum == 108
    assert solve(problem, 108, gap=gap).peak == 108


def test_effects_keep_their_order():
    problem = fan(8, ordered=True)
    solution = solve(problem, 450)
    firsts = list(dict.fromkeys(solution.schedule))
    assert solution.added_cost < solve(problem, 450, reorder=False).added_cost
    assert [op for op in firsts if 1 <= op <= 8] == list(range(1, 9))


@pytest.mark.parametrize("seed", range(40))
def test_shifts_keep_every_rule_and_count_as_the_simulator_does(seed):
    problem = branching(seed)
    if seed % 2:
        problem = dataclasses.replace(constrained(problem, seed), caps=())
    tables = Tables(problem)
    try:
        start = simulate(problem, greedy.start(tables).schedule)
    except ScheduleError:  # A window forbids what a dropped storage calls for.
        problem = dataclasses.replace(problem, windows=())
        tables = Tables(problem)
        start = simulate(problem, greedy.start(tables).schedule)
    reorders, walls, rng = seed % 3 > 0, order.walls(problem), random.Random(seed)
    timeline = greedy.fit(greedy.start(tables), start.peak * 3 // 4, Clock(60), greedy.PLAIN)
    runs = shifts._Runs(timeline, start.peak // 2, reorders)
    for _ in range(30):
        for _ in range(20):
            runs.shift(rng.randrange(len(runs.order)), rng.randint(-9, 9), 30.0)
        shifted = Timeline(tables, timeline.runs[runs.order])
        run = simulate(problem, shifted.schedule)
        assert [each.during for each in run.runs] == runs.levels == shifted.memory.tolist()
        assert run.added_cost == timeline.cost == shifted.cost and shifted.is_allowed
        firsts = list(dict.fromkeys(shifted.schedule))
        assert all(sorted(firsts[: wall + 1]) == [*range(wall + 1)] for wall in walls)
        assert all(firsts[wall] == wall for wall in walls)
        assert reorders or firsts == sorted(firsts)


@pytest.mark.parametrize("seed", range(8))
def test_the_bound_holds_for_the_order_of_the_schedule(seed):
    problem = branching(seed, 9)
    storages = tuple(dataclasses.replace(s, dropped=False) for s in problem.storages)
    problem = dataclasses.replace(problem, storages=storages)
    budget = solve(problem, None, reorder=False).peak
    solution = solve(problem, budget)
    own = order.reordered(problem, tuple(dict.fromkeys(solution.schedule)))
    assert solution.lower_bound <= brute_force(own, budget) <= solution.added_cost
    assert solution.added_cost <= solve(problem, budget, reorder=False).added_cost


def test_annealing_is_repeatable():
    problem = branching(0, 40)
    budget = solve(problem, None, gap=math.inf).peak * 13 // 10
    first, second = (solve(problem, budget, gap=100, time_limit=100) for _ in range(2))
    assert first == second and first.finished
    assert list(dict.fromkeys(first.schedule)) != list(range(40))


def test_a_chain_leaves_no_choice_of_order():
    assert order.width(chain(30)) == 1
    assert order.width(fan(8)) == 18 / 4
