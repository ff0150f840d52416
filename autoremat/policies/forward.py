"""The forward pass of a costed graph, as a graph of operators to walk."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from autoremat.values.costed import CostedGraph
from autoremat.values.layers import lineage

Ops = frozenset[int]
Edges = Sequence[Sequence[int]]

_STEPS_OF_A_MASK = 4
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm"})
_SIGNS_OF_A_PRODUCT = ("_mm", "matmul", "gemm", "linear_", "_linear")


class Forward:
    """Each operator's name, module and neighbours, by the operator's number."""

    def __init__(self, graph: CostedGraph) -> None:
        problem = graph.problem
        self.graph, self.count = graph, problem.boundary
        ops = problem.ops[: self.count]
        self.names = [op.name for op in ops]
        self.modules = [origin.module for origin in graph.origins[: self.count]]
        self.sources = [sorted({problem.producer[s] for s in op.reads}) for op in ops]
        """For each operator, those whose results it reads."""
        self.readers: list[list[int]] = [[] for _ in ops]
        self.inside: dict[str, list[int]] = collections.defaultdict(list)
        """For each module's name, the operators of it and of the modules in it, in order."""
        for number, sources in enumerate(self.sources):
            for source in sources:
                self.readers[source].append(number)
            for module in lineage(self.modules[number]):
                self.inside[module].append(number)
        self.products = self.named(
            lambda name: name in _PRODUCTS or any(sign in name for sign in _SIGNS_OF_A_PRODUCT)
        )
        """The matrix products."""

    def named(self, is_wanted: Callable[[str], bool]) -> Ops:
        return frozenset(op for op, name in enumerate(self.names) if is_wanted(name))

    def is_floating(self, op: int) -> bool:
        labels = (self.graph.tensors[storage] for storage in self.graph.problem.ops[op].makes)
        return any(label is None or "float" in label.dtype for label in labels)

    def calls(self, module: str) -> list[Ops]:
        """The operators of each call of `module`. A shared module begins each in the same way."""
        ops, origins = self.inside.get(module, []), self.graph.origins
        places = [(self.names[op], origins[op].module, origins[op].source) for op in ops]
        heavy = [index for index, op in enumerate(ops) if op in self.products]
        for first in (0, *heavy[:1]) if ops else ():
            starts = [index - first for index, place in enumerate(places) if place == places[first]]
            cuts = itertools.pairwise((*starts, len(ops)))
            pieces = [frozenset(ops[start:stop]) for start, stop in cuts]
            shapes = {
                (frozenset(self.modules[op] for op in piece), len(piece & self.products))
                for piece in pieces
            }
            if len(pieces) > 1 and len(shapes) == 1:
                return pieces
        return [frozenset(ops)]

    def between(self, first: Collection[int], last: Collection[int]) -> Ops:
        """The operators on the paths from `first` to `last`, with both ends and their masks."""
        if not first or not last:
            return frozenset((*first, *last))
        low, high = min(first), max(last)
        below = walk(first, self.readers, lambda op: op <= high)
        above = walk(last, self.sources, lambda op: op >= low)
        return self.with_masks((below & above).union(first, last))

    def with_masks(self, ops: Collection[int]) -> Ops:
        """`ops`, and the operators that make something out of nothing for them alone."""

        def is_mask(op: int, steps: int = _STEPS_OF_A_MASK) -> bool:
            sources = self.sources[op]
            if op in self.products or not steps:
                return False
            is_blank = self.names[op].endswith("_like") or not sources
            return is_blank or (len(sources) == 1 and is_mask(sources[0], steps - 1))

        def is_private(op: int) -> bool:
            return len(self.readers[op]) == 1 and not self.graph.inputs[op] and is_mask(op)

        return walk(ops, self.sources, is_private).union(ops)


def walk(start: Iterable[int], edges: Edges, allowed: Callable[[int], bool]) -> Ops:
    """The operators reached from `start` by way of `allowed` ones only."""
    found: set[int] = set()
    todo = list(start)
    while todo:
        for op in edges[todo.pop()]:
            if op not in found and allowed(op):
                found.add(op)
                todo.append(op)
    return frozenset(found)


def nearest(
    start: Collection[int], edges: Edges, wanted: Collection[int], allowed: Callable[[int], bool]
) -> Ops:
    """The first `wanted` operators on each path from `start` by way of `allowed` ones."""
    passed = walk(start, edges, lambda op: op not in wanted and allowed(op))
    return frozenset(op for near in (*start, *passed) for op in edges[near] if op in wanted)


def union(sets: Iterable[Iterable[int]]) -> Ops:
    return frozenset(itertools.chain.from_iterable(sets))
