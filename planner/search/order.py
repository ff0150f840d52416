"""Orders of first runs: what they have to respect, and a problem renumbered to one."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from autoremat.planner.constraints import Window
from autoremat.planner.problem import Op, Problem, Runs

_LOOKAHEAD = 8
"""How far an operator may move up. Further would stretch the lives of what it reads or makes."""
_WIDE = 2.5
"""Transformers and convolutional networks stay below this width."""
_SMALL = 60


def of(schedule: Runs) -> Runs:
    return tuple(dict.fromkeys(schedule))


def predecessors(problem: Problem) -> list[set[int]]:
    """For each operator, those whose first runs must come before its own."""
    producer = problem.producer
    earlier = [{producer[storage] for storage in op.reads} for op in problem.ops]
    for first, then in itertools.pairwise(n for n, op in enumerate(problem.ops) if op.ordered):
        earlier[then].add(first)
    for reserve in problem.reserves:
        if reserve.stop is not None and reserve.stop != reserve.start:
            earlier[reserve.stop].add(reserve.start)
    return earlier


def walls(problem: Problem) -> set[int]:
    """The boundary and the operators at which a constraint starts or stops."""
    named = {problem.boundary, *(cap.op for cap in problem.caps)}
    spans = [(reserve.start, reserve.stop) for reserve in problem.reserves]
    spans += [span for window in problem.windows for span in window.spans]
    return named.union(op for span in spans for op in span if op is not None)


def width(problem: Problem) -> float:
    """The forward's operators over their longest chain: 1 if it allows no other order."""
    depths: list[int] = []
    fixed, floor, deepest = walls(problem), 0, 0
    for number, earlier in enumerate(predecessors(problem)[: problem.boundary or None]):
        depth = 1 + (deepest if number in fixed else max([floor, *(depths[n] for n in earlier)]))
        depths.append(depth)
        floor, deepest = depth if number in fixed else floor, max(deepest, depth)
    return len(depths) / deepest


def has_choice(problem: Problem) -> bool:
    """Whether to seek a wholly new order. A model whose layers form a chain gains little from one.

    Any freedom counts where trying is cheap, or the graph is not a forward and a backward.
    """
    found = width(problem)
    return found >= _WIDE or (found > 1 and (len(problem.ops) <= _SMALL or not problem.boundary))


def freeing_first(problem: Problem) -> Runs:
    """First runs in their order, except that one which frees more than it makes goes early.

    Autograd computes a layer's input gradient before its weight gradient, and so holds the layer's
    input and that input's gradient at once. The other way round, the input is gone first.
    """
    start, earlier = problem.boundary + 1, predecessors(problem)
    waiting = {n: sum(p >= start for p in earlier[n]) for n in range(start, len(problem.ops))}
    later = collections.defaultdict(list)
    for number in waiting:
        for first in earlier[number]:
            later[first].append(number)
    readers = collections.Counter(storage for op in problem.ops[start:] for storage in op.reads)

    def growth(number: int) -> int:
        op, storages = problem.ops[number], problem.storages
        freed = (s for s in op.reads if readers[s] == 1 and not storages[s].held)
        return sum(storages[s].size for s in op.makes) - sum(storages[s].size for s in freed)

    order = list(range(start))
    upcoming = list(reversed(waiting))
    while upcoming:
        ready = [number for number in upcoming[: -_LOOKAHEAD - 1 : -1] if not waiting[number]]
        chosen = next((number for number in ready if growth(number) <= 0), ready[0])
        del upcoming[upcoming.index(chosen, max(len(upcoming) - _LOOKAHEAD, 0))]
        order.append(chosen)
        readers.subtract(problem.ops[chosen].reads)
        for successor in later[chosen]:
            waiting[successor] -= 1
    return tuple(order)


def reordered(problem: Problem, order: Runs) -> Problem:
    """`problem` with operator `order[i]` as its operator i."""
    if order == tuple(range(len(order))):
        return problem
    ops = [problem.ops[number] for number in order]
    return renumbered(problem, ops, {old: number for number, old in enumerate(order)})


def renumbered(
    problem: Problem, ops: Sequence[Op], numbers: Mapping[int, int], **changes: Any
) -> Problem:
    """`problem` with these `ops`, among which each of its own has the number in `numbers`."""
    new: dict[int | None, Any] = {None: None, **numbers}  # type: ignore[dict-item]
    replace = dataclasses.replace
    return replace(
        problem,
        **changes,
        ops=tuple(ops),
        boundary=new[problem.boundary],
        reserves=tuple(replace(r, start=new[r.start], stop=new[r.stop]) for r in problem.reserves),
        caps=tuple(replace(cap, op=new[cap.op]) for cap in problem.caps),
        windows=tuple(
            Window(
                tuple(new[op] for op in w.ops), tuple((new[a], new[b]) for a, b in w.spans), w.cause
            )
            for w in problem.windows
        ),
    )
