"""Steps that all ranks take together, so that a failure on one is raised on all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from autoremat.distributed.checkpoints.errors import CheckpointError, cause
from autoremat.values.layout import PipelineLayout

T = TypeVar("T")


class Team:
    """The processes of a group, or this process alone if there is no group."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        started = dist.is_available() and dist.is_initialized()
        self.group = group
        self.size = dist.get_world_size(group) if started else 1
        self.rank = dist.get_rank(group) if started else 0

    def pipeline_rank(self, layout: PipelineLayout, given: int | None) -> int:
        if not isinstance(layout, PipelineLayout):
            raise TypeError(f"layout must be a PipelineLayout, not a {type(layout).__name__}.")
        if given is not None:
            return given
        if layout.pp not in (1, self.size):
            raise ValueError(
                f"The layout has pp={layout.pp} and the number of processes is {self.size}. "
                "Pass this process's pipeline rank as rank=."
            )
        return self.rank % layout.pp

    def each(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, and return this rank's result once all have succeeded."""
        try:
            result = work()
        except Exception as error:
            self.share(str(error) if isinstance(error, CheckpointError) else cause(error))
            raise
        for rank, failure in enumerate(self.share(None)):
            if failure is not None:
                raise CheckpointError(f"On rank {rank}: {failure}")
        return result

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and return its result everywhere."""
        box: list[Any] = [self.each(lambda: work() if self.rank == 0 else None)]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def share(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values
