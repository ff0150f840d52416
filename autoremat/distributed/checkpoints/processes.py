"""Steps that all ranks take together, so that a failure on one is raised on all of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from autoremat.compat.process_groups import is_started
from autoremat.distributed.checkpoints.errors import CheckpointError, cause
from autoremat.values.layout import PipelineLayout


class Processes:
    """The processes of a group, or this process alone if there is no group."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.size = dist.get_world_size(group) if is_started() else 1
        self.rank = dist.get_rank(group) if is_started() else 0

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

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """No process leaves the block until all have run it, and all raise if one does."""
        try:
            yield
        except Exception as error:
            self.all_gather(str(error) if isinstance(error, CheckpointError) else cause(error))
            raise
        for rank, failure in enumerate(self.all_gather(None)):
            if failure is not None:
                raise CheckpointError(f"On rank {rank}: {failure}")

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def all_gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and nothing on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values
