"""What `time_limit` may change and what it may not. Nothing here depends on real time."""

import dataclasses
import math
import types

import pytest

from autoremat.planner import Cap, InfeasibleError, Link, Op, Problem, Storage, simulate, solve
from autoremat.planner.search import clock, evict, ilp, shifts

from graphs import chain, constrained, random_problem


def linked(problem):
    made = (storage for op in problem.ops[: problem.boundary] for storage in op.makes)
    movable = tuple(storage for storage in made if not problem.storages[storage].held)
    return dataclasses.replace(problem, link=Link(40, 1.0, movable))


KINDS = {
    "plain": lambda seed: random_problem(seed, 30, 25),
    "small": random_problem,
    "constrained": lambda seed: constrained(random_problem(seed, 16, 12), seed),
    "linked": lambda seed: linked(random_problem(seed, 16, 12)),
}


def minimum(problem, **options):
    with pytest.raises(InfeasibleError) as refusal:
        solve(problem, 1, **options)
    return refusal.value.minimum


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_the_minimum_is_the_least_budget_that_works_with_any_time_and_costs(kind, seed):
    problem = KINDS[kind](seed)
    ops = tuple(dataclasses.replace(op, cost=10 - op.cost) for op in problem.ops)
    remeasured, least = dataclasses.replace(problem, ops=ops), minimum(problem, time_limit=1000)
    assert minimum(remeasured, time_limit=0) == least
    assert simulate(problem, solve(remeasured, least, time_limit=0).schedule).peak <= least
    if not problem.caps:
        with pytest.raises(InfeasibleError):
            solve(problem, least - 1, time_limit=1000)
        assert solve(remeasured, None, time_limit=0).budget == least


def test_a_minimum_works_under_a_cap_that_only_a_larger_budget_brings_into_play():
    problem = chain(12)
    ops = (*problem.ops[:-1], dataclasses.replace(problem.ops[-1], workspace=700))
    capped = dataclasses.replace(problem, ops=ops, caps=(Cap(100, problem.boundary),))
    solution = solve(capped, minimum(capped), time_limit=0)
    assert len(simulate(capped, solution.schedule).kept) <= 1


def recurrence(turns):
    """x = tanh(linear(x)) + x / 2. The backward reads each x and each tanh."""
    ops = [Op("input", 1.0, makes=(0,))]

    def add(name, *reads, **fields):
        ops.append(Op(name, 1.0, reads, (len(ops),), **fields))
        return len(ops) - 1

    x, saved = 0, []
    for _ in range(turns):
        saved.append((x, add("tanh", add("linear", x))))
        x = add("add", saved[-1][1], add("half", x))
    boundary = grad = add("seed", recomputable=False)
    for x, tanh in reversed(saved):
        inner = add("tanh backward", grad, tanh, recomputable=False)
        grad = add("linear backward", grad, inner, x, recomputable=False)
    return Problem(tuple(ops), (Storage(100),) * len(ops), boundary)


@pytest.fixture
def work(monkeypatch):
    """Counts the calls in the search's inner loops. To the search, each takes 10 microseconds."""
    done = types.SimpleNamespace(calls=0)

    def counted(method):
        def call(*args):
            done.calls += 1
            return method(*args)

        return call

    loops = (evict.Evictor, "_events_of"), (ilp.PointProgram, "_at_least"), (shifts._Runs, "_swap")
    for owner, name in loops:
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(monotonic=lambda: done.calls * 1e-5))
    return done


@pytest.mark.parametrize(("turns", "seconds"), [(2000, 2), (200, 2), (30, 1)])
def test_every_phase_keeps_to_the_limit(work, turns, seconds):
    problem, budget = recurrence(turns), 100 * int(4 * math.sqrt(turns))
    solution = solve(problem, budget, time_limit=seconds)
    assert work.calls * 1e-5 <= 1.1 * seconds
    assert solution.peak <= budget and solution.added_cost <= problem.boundary


def test_a_refusal_takes_bounded_work(work):
    """One round of evictions alone would take a multiple of the square of the 12,002 operators."""
    assert minimum(recurrence(2000), time_limit=0) <= 40 * 100
    assert work.calls <= 300 * 12_002


def test_a_program_is_not_built_on_once_the_time_is_over(work):
    problem = recurrence(300)
    program = ilp.PointProgram(ilp.Tables(problem), 5000, integral=False)
    assert program.solve(range(problem.boundary, len(problem.ops), 5), clock.Clock(0.1)) is None
    assert work.calls * 1e-5 <= 0.2
