import dataclasses
import heapq
import itertools
import math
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
from autoremat.planner.problem import GraphError
from autoremat.planner.search import offloading
from autoremat.planner.simulator import ScheduleError


def chain(costs, sizes, capacity, speed, skips=()):
    """Layer i makes storage i, which its backward reads. Gradients take one byte."""
    n = len(costs)
    forward = [
        Op(f"f{i}", cost, tuple(j for j in range(i) if j == i - 1 or (j, i) in skips), (i,))
        for i, cost in enumerate(costs)
    ]
    seed = Op("seed", 1.0, makes=(n,), recomputable=False)
    backward = [
        Op(f"b{i}", costs[i], (i, n + k), (n + k + 1,), recomputable=False)
        for k, i in enumerate(reversed(range(n)))
    ]
    storages = (*map(Storage, sizes), *[Storage(1)] * (n + 1))
    link = Link(capacity, speed, tuple(range(n)))
    return Problem((*forward, seed, *backward), storages, n, link=link)


THREE = chain([2.0] * 3, [100] * 3, capacity=100, speed=100.0)
SEND, DROP, FETCH = (Move(kind, 0) for kind in ("send", "drop", "fetch"))


def test_copies_hide_behind_operators_and_stall_where_they_cannot():
    hidden = simulate(THREE, (0, SEND, 1, DROP, 2, 3, 4, FETCH, 5, 6))
    assert (hidden.peak, hidden.added_cost, hidden.kept) == (202, 0, {1, 2})
    assert [(copy.start, copy.end) for copy in hidden.copies] == [(2, 3), (9, 10)]
    assert simulate(THREE, (0, 1, SEND, DROP, 2, 3, 4, 5, FETCH, 6)).added_cost == 2


@pytest.mark.parametrize(
    ("schedule", "fault"),
    [
        ((0, SEND, 1, DROP, 2, 3, 4, 5, 6), "not been fetched"),
        ((0, SEND, DROP, 1, 2, 3, FETCH, 4, 5, 6), "not been fetched"),
        ((0, 1, DROP, 2, 3, FETCH, 4, 5, 6), "cannot drop"),
        ((0, SEND, 1, DROP, 2, FETCH, 3, 4, 5, 6), "cannot fetch"),
        ((SEND, 0, 1, 2, 3, 4, 5, 6), "cannot send"),
        ((0, SEND, 1, 2, 3, 4, 5, 6), "still being sent"),
        ((0, SEND, 1, Move("send", 1), 2, 3, 4, 5, 6), "more than the host"),
        ((0, SEND, 1, DROP, 2, 3, FETCH, 1, 0, 4, 5, 6), "both offloaded and recomputed"),
        ((0, 1, 2, 3, 4, 5, 6, SEND), "ends in a move"),
    ],
)
def test_the_simulator_refuses(schedule, fault):
    with pytest.raises(ScheduleError, match=fault):
        simulate(THREE, schedule)


def test_only_activations_can_be_offloaded():
    with pytest.raises(GraphError, match="not an activation"):
        dataclasses.replace(THREE, link=Link(100, 1.0, (5,)))


def test_a_graph_file_keeps_its_link(tmp_path):
    save_graph(THREE, tmp_path / "graph.json")
    assert load_graph(tmp_path / "graph.json") == THREE


def test_a_small_pool_is_made_up_for_by_recomputation():
    def plan(capacity):
        problem = chain([4.0] * 24, [100] * 24, capacity, speed=100.0)
        solution = solve(problem, 610)
        assert simulate(problem, solution.schedule).peak <= 610
        assert solution.lower_bound <= solution.added_cost
        return sum(move.kind == "send" for move in solution.moves), solution.added_cost

    none, some, ample = map(plan, (0, 800, 10_000))
    assert (none[0], some[0], ample) == (0, 8, (18, 0))
    assert none[1] > some[1] == 10 * 4


def test_the_least_peak_falls_to_one_operators_needs():
    assert solve(chain([1.0] * 24, [100] * 24, 10_000, speed=1.0), None).peak == 200


def test_a_slow_link_is_left_alone():
    assert not solve(chain([1.0] * 24, [100] * 24, 10_000, speed=1.0), 1210).moves


def brute_force(problem, budget):
    """The shortest path over all states, with a speed of one byte a second. It shares no code
    with the planner. A copy is the seconds until it ends."""
    ops, size, link = problem.ops, [s.size for s in problem.storages], problem.link
    empty = frozenset()
    counter, seen = itertools.count(), set()
    todo = [(0, 0, (0, empty, empty, empty, empty, (), ()))]

    def later(copies, seconds):
        return tuple((s, left - seconds) for s, left in copies if left > seconds)

    def queued(copies, s):
        return (*copies, (s, size[s] + (copies[-1][1] if copies else 0)))

    while todo:
        time, _, state = heapq.heappop(todo)
        stage, here, away, sent, remade, out, back = state
        if stage == len(ops):
            return time - problem.step_cost
        if state in seen:
            continue
        seen.add(state)
        steps = []
        for s in here:
            if s not in dict(out) and s not in dict(back):
                steps.append((0, (stage, here - {s}, away, sent, remade, out, back)))
            if s in sent and s not in dict(back):
                wait = dict(out).get(s, 0)
                copies = later(out, wait), later(back, wait)
                steps.append((wait, (stage, here - {s}, away | {s}, sent, remade, *copies)))
            has_room = sum(size[x] for x in (*sent, s)) <= link.capacity
            if s in link.storages and s not in sent | remade and has_room:
                steps.append((0, (stage, here, away, sent | {s}, remade, queued(out, s), back)))
        for s in away if stage > problem.boundary else ():
            if sum(size[x] for x in (*here, s)) <= budget:
                steps.append(
                    (0, (stage, here | {s}, away - {s}, sent, remade, out, queued(back, s)))
                )
        for number, op in enumerate(ops[: stage + 1]):
            is_first, made = number == stage, frozenset(op.makes)
            is_allowed = is_first or (op.recomputable and not made & (sent | here))
            if is_allowed and here >= set(op.reads) and sum(size[s] for s in here | made) <= budget:
                taken = op.cost + max([dict(back).get(s, 0) for s in op.reads], default=0)
                again = remade if is_first else remade | made
                copies = later(out, taken), later(back, taken)
                steps.append((taken, (stage + is_first, here | made, away, sent, again, *copies)))
        for seconds, following in steps:
            heapq.heappush(todo, (time + seconds, next(counter), following))
    return math.inf


@pytest.mark.parametrize("seed", range(9))
def test_the_plan_matches_brute_force_and_the_bound_is_below_it(seed):
    draw = random.Random(seed)
    sizes, costs = [draw.randint(2, 6) for _ in range(4)], [draw.randint(1, 9) for _ in range(4)]
    skips = {draw.choice([(0, 2), (1, 3), (0, 3), ()])}
    problem = chain(costs, sizes, draw.randint(3, 14), 1.0, skips)
    budget = draw.randint(max(map(sum, itertools.pairwise(sizes))), sum(sizes))
    best = brute_force(problem, budget)
    if best == math.inf:
        with pytest.raises(InfeasibleError):
            solve(problem, budget, reorder=False)
        return
    solution = solve(problem, budget, gap=0, reorder=False)
    assert simulate(problem, solution.schedule).peak <= budget
    assert solution.lower_bound <= best == pytest.approx(solution.added_cost)


def test_a_long_chain_gets_a_tight_plan_however_short_the_time():
    problem = chain([1.0] * 1100, [100] * 1100, capacity=10_000, speed=1e4)
    found = solve(problem, 1500, time_limit=0.5, gap=math.inf)
    assert simulate(problem, found.schedule).peak <= 1500
    assert found.added_cost < 1100


def test_a_small_pool_takes_the_dear_results_and_few_checkpoints(monkeypatch):
    """As in long attention. On a real graph, the integer program's proposal may not fit."""
    monkeypatch.setattr(offloading.Offloading, "_rounded", lambda *_: frozenset())
    layers, ops = 24, [Op("embed", 0.01, (), (0,))]
    for x in range(0, 4 * layers, 4):
        ops += [Op("project", 0.01, (x,), (x + 1,)), Op("attend", 1.0, (x + 1,), (x + 2,))]
        ops += [Op("mix", 0.01, (x, x + 2), (x + 3,)), Op("add", 0.01, (x + 3,), (x + 4,))]
    sizes, boundary = [100, *[400, 100, 400, 100] * layers, 100], len(ops)
    ops.append(Op("seed", 0.01, (4 * layers,), (len(sizes) - 1,), recomputable=False))
    for x in reversed(range(0, 4 * layers, 4)):
        reads = len(sizes) - 1, x, x + 1, x + 2, x + 3
        ops.append(Op("backward", 2.5, reads, (len(sizes),), recomputable=False))
        sizes.append(100)
    link = Link(30 * 100, 1e6, (*range(4 * layers + 1),), 0.0)
    problem = Problem((*ops,), (*map(Storage, sizes),), boundary, link=link)
    found = solve(problem, 1600, time_limit=1)
    assert found.peak <= 1600 and found.added_cost < 0.25 * layers
