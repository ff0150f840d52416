"""Which layers of a model each rank of a pipeline holds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class PipelineLayout:
    """A split of `layers` layers into `pp * vpp` chunks. Chunk c lives on rank c mod pp.

    Layouts are equal when they put the same layers in the same places.

    Args:
        layers: How many numbered layers the whole model has.
        pp: The number of pipeline ranks.
        vpp: The number of chunks on each rank.
        method: `"uniform"` counts all layers alike. `"layer"` splits only the `blocks` evenly;
            what precedes them joins the first chunk and what follows joins the last. In both,
            the last chunks take the remainder. A sequence gives the boundaries themselves, from
            0 to `layers`.
        blocks: For `"layer"`: which layers are blocks. By default all but the first and last.
    """

    layers: int
    pp: int
    vpp: int = 1
    method: str | Sequence[int] = field(default="uniform", compare=False)
    blocks: range | None = field(default=None, compare=False)
    boundaries: tuple[int, ...] = field(init=False, repr=False)
    """Chunk c holds the layers from `boundaries[c]` up to `boundaries[c + 1]`."""

    def __post_init__(self) -> None:
        for name in ("layers", "pp", "vpp"):
            check_count(name, getattr(self, name))
        if not isinstance(self.method, str) and isinstance(self.method, Sequence):
            object.__setattr__(self, "method", tuple(self.method))
        if self.blocks is not None and self.method != "layer":
            raise ValueError(f'blocks applies to method="layer" only, not to {self.method!r}.')
        self._check_enough(self.layers, "layers")
        object.__setattr__(self, "boundaries", self._split())

    def chunks(self, rank: int) -> list[range]:
        """The global layer indices in each of the `vpp` chunks of pipeline rank `rank`."""
        if type(rank) is not int or not 0 <= rank < self.pp:
            raise ValueError(f"The pipeline rank must be from 0 to {self.pp - 1}, not {rank!r}.")
        edges = list(itertools.pairwise(self.boundaries))
        return [range(start, stop) for start, stop in edges[rank :: self.pp]]

    @classmethod
    def balanced(
        cls,
        layers: Sequence[torch.nn.Module],
        memory_budget: int | float | str | None,
        example_inputs: tuple[Any, ...],
        *,
        pp: int,
        vpp: int = 1,
        micro_batches: int | None = None,
        loss_fn: Callable[..., torch.Tensor] | None = None,
        time_limit: float = 2.0,
    ) -> PipelineLayout:
        """The split whose slowest chunk is fastest, counting what it must recompute to fit.

        Times are measured, so ranks can disagree: call it on one and share `.boundaries`.

        Args:
            layers: The model's layers in order. Each is called with the previous one's output.
            memory_budget: Bytes for each rank's activations and gradients, or None for no limit.
            example_inputs: The first layer's arguments, for one micro-batch.
            micro_batches: In a step of the 1F1B schedule. By default enough to fill the pipeline.
            loss_fn: Takes the last layer's output and returns the loss.
            time_limit: Seconds for each solve.

        Raises:
            BudgetError: No split fits. Its `minimum` is a budget that does.
        """
        from autoremat.distributed.pipelines.balance import balance
        from autoremat.distributed.pipelines.chunk_costs import ChunkCosts

        even = cls(layers=len(layers), pp=pp, vpp=vpp)
        costs = ChunkCosts(list(layers), example_inputs, loss_fn, time_limit)
        boundaries = balance(costs, even, memory_budget, micro_batches)
        return cls(layers=even.layers, pp=pp, vpp=vpp, method=boundaries)

    def _split(self) -> tuple[int, ...]:
        count = self.pp * self.vpp
        if self.method == "uniform":
            return (0, *_even_cuts(range(self.layers), count), self.layers)
        if self.method == "layer":
            return (0, *_even_cuts(self._blocks(), count), self.layers)
        if not isinstance(self.method, tuple):
            raise ValueError(
                f'The method {self.method!r} is unknown. Use "uniform", "layer" or a sequence of '
                "boundaries, or call PipelineLayout.balanced to have the planner choose."
            )
        edges = self.method
        spans = len(edges) == count + 1 and edges[0] == 0 and edges[-1] == self.layers
        if not spans or any(type(e) is not int for e in edges) or sorted({*edges}) != [*edges]:
            raise ValueError(
                f"The boundaries {edges} do not split {self.layers} layers into {count} chunks. "
                f"Give {count + 1} rising integers that start at 0 and end at {self.layers}."
            )
        return edges

    def _blocks(self) -> range:
        blocks = range(1, self.layers - 1) if self.blocks is None else self.blocks
        is_run = isinstance(blocks, range) and blocks.step == 1
        if not is_run or blocks.start < 0 or blocks.stop > self.layers:
            raise ValueError(f"blocks must be a range within {self.layers} layers, not {blocks!r}.")
        self._check_enough(len(blocks), "blocks")
        return blocks

    def _check_enough(self, count: int, what: str) -> None:
        if self.pp * self.vpp > count:
            raise ValueError(
                f"pp={self.pp} with vpp={self.vpp} makes {self.pp * self.vpp} chunks, more than "
                f"the {count} {what}. Lower pp or vpp."
            )


def check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be an integer of 1 or more, not {value!r}.")


def _even_cuts(layers: range, count: int) -> list[int]:
    size, extra = divmod(len(layers), count)
    return [layers.start + c * size + max(0, c - (count - extra)) for c in range(1, count)]
