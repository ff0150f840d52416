"""What `torch.utils.checkpoint` around each numbered layer does, as a schedule."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from autoremat.planner.problem import Problem, Runs
from autoremat.planner.simulator import Simulation, simulate
from autoremat.values.costed import CostedGraph
from autoremat.values.layers import layers_of, numbered


def simulated(graph: CostedGraph) -> Simulation | None:
    """On the graph as plain PyTorch runs it."""
    runs = schedule(graph.eager, [origin.module for origin in graph.origins])
    return None if runs is None else simulate(graph.eager, runs)


def with_arguments_held(graph: CostedGraph) -> Simulation | None:
    """As `simulated`, where each module's arguments last until it returns, as they do in Python.

    That counts where the peak is in a block's rerun.
    """
    problem, modules = graph.eager, [origin.module for origin in graph.origins]
    if (runs := schedule(problem, modules)) is None:
        return None
    paths = [module.split(".") for module in modules[: problem.boundary]]
    reads = [dict.fromkeys(op.reads) for op in problem.ops]
    overwritten = {storage for op in problem.ops for storage in op.reuses}
    for op, path in enumerate(paths):
        for storage in set(problem.ops[op].reads) - overwritten:
            maker = paths[problem.producer[storage]]
            depth = next(n for n in itertools.count(1) if n > len(path) or path[:n] != maker[:n])
            for later in range(op + 1, len(paths)) if depth <= len(path) else ():
                if paths[later][:depth] != path[:depth] or storage in reads[later]:
                    break
                reads[later][storage] = None
    ops = (dataclasses.replace(op, reads=(*r,)) for op, r in zip(problem.ops, reads, strict=True))
    return simulate(dataclasses.replace(problem, ops=(*ops,)), runs)


def schedule(problem: Problem, modules: Sequence[str]) -> Runs | None:
    """`modules` is by operator. None if there is no such layer."""
    layers = layers_of(modules)
    calls = itertools.groupby(range(problem.boundary), lambda op: layers[modules[op]])
    blocks = [list(ops) for layer, ops in calls if numbered(layer)]
    if not blocks:
        return None
    block_of = {op: number for number, ops in enumerate(blocks) for op in ops}
    inner = _inner_storages(problem, block_of)
    backward = range(problem.boundary, len(problem.ops))
    saved = {op: [s for s in problem.ops[op].reads if s in inner] for op in backward}
    # A checkpoint stops early, once it has made the last tensor that the backward reads.
    makers = sorted(problem.producer[s] for storages in saved.values() for s in storages)
    stops = {block_of[op]: op for op in makers}
    runs = list(range(problem.boundary))
    for op in backward:
        for block in (inner[storage] for storage in saved[op] if inner[storage] in stops):
            stop = stops.pop(block)
            runs += (n for n in blocks[block] if n <= stop and problem.ops[n].recomputable)
        runs.append(op)
    return tuple(runs)


def _inner_storages(problem: Problem, block_of: dict[int, int]) -> dict[int, int]:
    """The block of each storage that can be dropped and is read only within that block."""
    inner = {
        storage: block_of[op]
        for storage, op in enumerate(problem.producer)
        if op in block_of and problem.ops[op].recomputable and not problem.storages[storage].held
    }
    for op in range(problem.boundary):
        for storage in problem.ops[op].reads:
            if inner.get(storage) != block_of.get(op):
                inner.pop(storage, None)
    return inner
