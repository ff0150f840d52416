import dataclasses
import itertools
import math
import random
import signal
import subprocess
import sys
import threading

import pytest

from autoremat.planner import InfeasibleError, Op, Problem, Storage, simulate, solve
from autoremat.planner.search import greedy, local
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.ilp import PointProgram
from autoremat.planner.search.timeline import Tables
from autoremat.planner.solver import peak_floor

from graphs import brute_force, chain, random_problem


def budgets(problem):
    low, high = peak_floor(problem), simulate(problem, range(len(problem.ops))).peak
    return sorted({low + (high - low) * k // 3 for k in range(3)})


@pytest.mark.parametrize("seed", range(60))
def test_matches_brute_force_and_never_beats_its_bound(seed):
    problem = random_problem(seed)
    assert brute_force(problem, peak_floor(problem) - 1) is None
    for budget in budgets(problem):
        best, staged = brute_force(problem, budget), brute_force(problem, budget, staged=True)
        try:
            solution = solve(problem, budget, gap=0, reorder=False, time_limit=60)
        except InfeasibleError:
            assert staged is None
            continue
        assert solution.peak == simulate(problem, solution.schedule).peak <= budget
        assert solution.lower_bound <= best <= solution.added_cost <= (staged or math.inf)
        assert solution.added_cost == best or staged != best


@pytest.mark.parametrize("seed", range(30))
def test_the_program_over_every_point_is_a_relaxation(seed):
    problem = random_problem(seed)
    for budget in budgets(problem):
        best = brute_force(problem, budget)
        program = PointProgram(Tables(problem), budget, integral=True)
        proposal = program.solve(range(len(problem.ops)), Clock(60))
        assert best is None or proposal.bound <= best


def test_a_budget_at_the_unplanned_peak_recomputes_nothing():
    solution = solve(chain(20), 2200)
    assert solution.schedule == tuple(range(41))
    assert solution.added_cost == solution.lower_bound == 0


def test_nests_recomputation_below_one_rerun_each():
    solution = solve(chain(12), None)
    assert solution.peak == 300
    assert max(solution.schedule.count(op) for op in range(12)) > 2


def test_reorders_first_runs_where_that_is_free():
    ops = (
        Op("activation", 1, (), (0,), recomputable=False),
        Op("seed", 0, (), (1,), recomputable=False),
        Op("input gradient", 1, (1,), (2,), recomputable=False),
        Op("weight gradient", 1, (0, 1), (3,), recomputable=False),
        Op("earlier layer", 1, (2,), recomputable=False),
    )
    problem = Problem(ops, (Storage(100), Storage(10), Storage(100), Storage(1, held=True)), 1)
    assert solve(problem, None, reorder=False).peak == 211
    assert solve(problem, None).schedule == (0, 1, 3, 2, 4)
    assert solve(problem, None).peak == 111


@pytest.mark.parametrize("seed", range(15))
def test_dropped_storages_are_not_kept(seed):
    problem = random_problem(seed, 14, 12)
    droppable = {s for op in problem.ops if op.recomputable for s in op.makes}
    droppable -= set(problem.ops[problem.boundary].reads)
    storages = tuple(
        dataclasses.replace(storage, dropped=number in droppable and not storage.held)
        for number, storage in enumerate(problem.storages)
    )
    solution = solve(dataclasses.replace(problem, storages=storages), None, time_limit=0.3)
    assert not any(storages[kept].dropped for kept in simulate(problem, solution.schedule).kept)


@pytest.mark.parametrize("seed", [3, 8])
def test_the_same_costs_give_the_same_plan(seed):
    """Wherever in memory the solver's objects come to lie."""
    problem, solutions, clutter = random_problem(seed, 30, 25), [], []
    for turn in range(3):
        clutter.append([bytearray(600 + 37 * n) for n in range(2000)][:: turn + 2])
        solutions.append(solve(problem, budgets(problem)[1], time_limit=100))
    assert solutions[0].finished and solutions[0].added_cost > 0
    assert len(set(solutions)) == 1


def test_an_expired_search_returns_the_plan_that_it_has():
    problem = chain(60)
    start = solve(problem, 2000, gap=math.inf).schedule
    solution = solve(problem, 2000, time_limit=1e-9, start=start)
    assert not solution.finished
    assert simulate(problem, solution.schedule).peak <= 2000


def test_ctrl_c_stops_native_work():
    stopped = threading.Event()

    def work():
        signal.raise_signal(signal.SIGINT)
        stopped.wait(60)

    # A job in the background starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Clock(60).run(work, stopped.set)
    finally:
        signal.signal(signal.SIGINT, before)
    assert stopped.is_set()


def test_runs_on_a_file_without_torch_and_prints_nothing(tmp_path):
    from autoremat.planner import save_graph

    save_graph(chain(12), tmp_path / "graph.json")
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "from autoremat.planner import load_graph, solve\n"
        "print(solve(load_graph(sys.argv[1]), 500).peak)"
    )
    command = [sys.executable, "-c", program, tmp_path / "graph.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("500\n", "")


def test_the_bound_sees_that_everything_runs_again_twice():
    """The loss leaves room to keep nothing, and later there is room for few of the layers."""
    problem = chain(30)
    ops = list(problem.ops)
    ops[30] = dataclasses.replace(ops[30], workspace=900)
    solution = solve(dataclasses.replace(problem, ops=tuple(ops)), 1000, time_limit=2)
    assert 1.5 * 30 < solution.lower_bound <= solution.added_cost


def test_a_spare_schedule_serves_when_there_is_no_time_to_search():
    problem = chain(20)
    spare = solve(problem, 600)
    assert solve(problem, 600, time_limit=0).added_cost > spare.added_cost
    hurried = solve(problem, 600, time_limit=0, spares=lambda: [spare.schedule])
    assert hurried.added_cost == spare.added_cost


@pytest.mark.parametrize("seed", range(12))
def test_local_search_only_gives_valid_and_ever_cheaper_schedules(seed):
    problem = chain(12)
    rng = random.Random(seed)
    ops = [dataclasses.replace(op, cost=rng.uniform(1, 9)) for op in problem.ops]
    dropped = rng.sample(range(12), 3)
    storages = [Storage(rng.randint(50, 150), dropped=s in dropped) for s in range(25)]
    tables = Tables(Problem(tuple(ops), tuple(storages), problem.boundary))
    start = greedy.fit(greedy.start(tables), 500, Clock(60), greedy.PLAIN)
    found = [start, *local.improvements(start, start.peak + 100, Clock(60), seed % 2 == 0)]
    runs = [simulate(tables.problem, timeline.schedule) for timeline in found]
    assert len(runs) > 1 and all(run.peak <= start.peak + 100 for run in runs)
    assert all(a.added_cost > b.added_cost for a, b in itertools.pairwise(runs))


def test_the_minimum_of_a_long_chain_is_far_below_its_peak():
    """Keeping every 26th of 700 storages holds 54, and nested checkpoints far fewer."""
    assert solve(chain(700), None, time_limit=0).peak <= 20 * 100
