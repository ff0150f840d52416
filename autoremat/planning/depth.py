"""Lets the first few of a model's repeated blocks stand for them all, as far as memory goes.

The blocks that are left out count as if they came just before the last one that is kept. Until
that one's backward pass ends they hold what they have saved, and from then on their gradients.
Between those two states memory changes evenly, so the peak is at one of the blocks that are kept.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn

from autoremat.devices import Device
from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.variants.stash import StashFinder
from autoremat.planner.constraints import Reserve
from autoremat.planner.problem import Problem
from autoremat.planner.simulator import Simulation
from autoremat.planning.job import Job, Setting
from autoremat.planning.offload import pool_of
from autoremat.values.costed import CostedGraph
from autoremat.values.layers import largest_stack, parent

LEFT_OUT = "the blocks that are left out"
_NUMBER = re.compile("idx|index|_id$|number")
_LEAST_SAVING = 2
"""Blocks are left out only of a model that has more than so many times those that are kept."""


@dataclass(frozen=True)
class Stack:
    """A model's list of blocks, of which the first `kept` are traced."""

    blocks: nn.ModuleList
    block_of: dict[str, int]
    """By module name."""
    kept: int
    likes: tuple[int, ...]
    """For each block that is left out, the one like it that is kept."""

    @classmethod
    def of(cls, model: nn.Module) -> Stack | None:
        """The largest list of blocks, if a few of them have every kind of block among them."""
        modules = dict(model.named_modules())
        sizes = {n: sum(p.numel() for p in m.parameters(recurse=False)) for n, m in modules.items()}
        name, block_of = largest_stack(sizes)
        if not isinstance(blocks := modules[name], nn.ModuleList):
            return None
        owned = [id(weight) for block in blocks for weight in block.parameters()]
        # A configuration may tell blocks apart that look the same, by the mask that each is given.
        config = getattr(modules[parent(name)], "config", None)
        named = getattr(config, "layer_types", None) or ()
        kinds = [(_kind(block, n), *named[n : n + 1]) for n, block in enumerate(blocks)]
        # The first block has no block before it, and so stands for no other.
        likes = [kinds.index(kind, 1) for kind in kinds[1:]]
        kept = max(likes, default=0) + 2
        if len(blocks) <= _LEAST_SAVING * kept or len(set(owned)) < len(owned):
            return None
        return cls(blocks, block_of, kept, tuple(likes[kept - 1 :]))

    @contextlib.contextmanager
    def shortened(self) -> Iterator[None]:
        rest = list(self.blocks)[self.kept :]
        del self.blocks[self.kept :]
        try:
            yield
        finally:
            self.blocks.extend(rest)

    def job_for(self, job: Job) -> Job:
        """That of the shortened model, which has its blocks' share of the host's memory."""
        options, host = job.options, host_bytes(job)
        own = -(-host * self.kept // len(self.blocks))
        if options.offload is not None:
            offload = dataclasses.replace(options.offload, host=max(own, 1))
            options = dataclasses.replace(options, offload=offload)
        setting = _Deep(stack=self, inner=job.setting, offloadable=host - own)
        history = dataclasses.replace(job.history, pools={})
        return dataclasses.replace(job, options=options, setting=setting, history=history)

    def numbers(self, graph: CostedGraph) -> list[int | None]:
        """The block of each operator. A block also has what follows it, such as a residual sum."""
        numbers = [self.block_of.get(origin.module) for origin in graph.origins]
        turn, between = graph.problem.boundary, 0
        inside = [op for op in range(turn) if numbers[op] is not None]
        for op, following in itertools.pairwise(inside):
            between = following - op if numbers[op] != numbers[following] else between
            numbers[op:following] = [numbers[op]] * (following - op)
        for op in range(inside[-1], min(inside[-1] + between, turn)) if inside else ():
            numbers[op] = numbers[inside[-1]]
        return numbers

    def is_a_chain(self, graph: CostedGraph) -> bool:
        """Whether each block is run once, with a backward pass, and feeds only the next."""
        problem, numbers = graph.problem, self.numbers(graph)
        for op, reader in zip(problem.ops[: problem.boundary], numbers, strict=False):
            for maker in (numbers[problem.producer[storage]] for storage in op.reads):
                if maker is not None and (self.kept if reader is None else reader) - maker > 1:
                    return False
        forward = [number for number in numbers[: problem.boundary] if number is not None]
        backward = set(numbers[problem.boundary :])
        return forward == sorted(forward) and backward >= set(range(self.kept))

    def gradient_bytes(self, device: Device) -> int:
        weights = self.blocks[self.kept :].parameters()
        return sum(device.footprint(weight.nbytes) for weight in weights if weight.requires_grad)

    def saved_bytes(self, graph: CostedGraph, run: Simulation) -> int:
        """What the blocks that are left out would hold for the backward pass under a schedule."""
        problem, numbers = graph.problem, self.numbers(graph)
        saved: dict[int, set[int]] = {like: set() for like in self.likes}
        for each in run.runs[problem.boundary :]:
            if (block := numbers[each.op]) in saved:
                reads = run.kept.intersection(problem.ops[each.op].reads)
                own = (s for s in reads if numbers[problem.producer[s]] in (block - 1, block))
                saved[block].update(own)
        return sum(problem.storages[s].size for like in self.likes for s in saved[like])

    def levels(self, graph: CostedGraph, run: Simulation, device: Device) -> NDArray[np.int64]:
        """The bytes at each run of a schedule, in the whole model."""
        numbers = self.numbers(graph)
        last = [n for n, each in enumerate(run.runs) if numbers[each.op] == self.kept - 1]
        levels = np.array([each.during for each in run.runs])
        levels[last[0] : last[-1] + 1] += self.saved_bytes(graph, run)
        levels[last[-1] + 1 :] += self.gradient_bytes(device)
        return levels


def host_bytes(job: Job) -> int:
    pool = pool_of(job)
    return 0 if pool is None else pool.capacity


@dataclass(frozen=True, kw_only=True)
class _Deep(Setting):
    """Reserves the least that the blocks which are left out can hold."""

    stack: Stack
    inner: Setting
    offloadable: int
    """The bytes that they can offload."""

    @property
    def can_offload(self) -> bool:
        return self.inner.can_offload

    def stash_finders(self) -> Sequence[StashFinder]:
        return self.inner.stash_finders()

    def constrain(self, lowered: Lowered) -> Lowered:
        stack, numbers = self.stack, self.stack.numbers(lowered.graph)
        lowered = self.inner.constrain(lowered)
        last = [op for op, block in enumerate(numbers) if block == stack.kept - 1]
        lasting = [_lasting_bytes(lowered.problem, numbers, like) for like in range(stack.kept)]
        saved = sum(lasting[like] for like in stack.likes) - self.offloadable
        reserves = (
            Reserve(saved, last[0], last[-1], LEFT_OUT),
            Reserve(stack.gradient_bytes(lowered.device), last[-1] + 1, None, LEFT_OUT),
        )
        return lowered.constrained(reserves=[reserve for reserve in reserves if reserve.size > 0])


def _lasting_bytes(problem: Problem, numbers: list[int | None], block: int) -> int:
    """Of a block's results that cannot be made again."""
    ops = zip(problem.ops[: problem.boundary], numbers, strict=False)
    once = (op for op, number in ops if number == block and not op.recomputable)
    return sum(problem.storages[storage].size for op in once for storage in op.makes)


def _kind(block: nn.Module, index: int) -> object:
    """Equal for blocks that differ only in their weights' values and their own number."""

    def settings(module: nn.Module) -> object:
        plain = (item for item in vars(module).items() if isinstance(item[1], int | str | None))
        return tuple((k, v) for k, v in plain if not (v == index and _NUMBER.search(k)))

    weights = tuple((p.shape, p.dtype, p.requires_grad) for p in block.parameters())
    return weights, tuple((type(module), settings(module)) for module in block.modules())
