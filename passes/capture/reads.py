"""The read of a value as an operator of the graph, which makes it a constraint on the plan."""

from __future__ import annotations

import functools

import torch

from autoremat.ir.spec import Outcome
from autoremat.passes.capture.piece import TENSOR, Kind, Settings, Signature
from autoremat.passes.capture.proxy import Proxy


def python_reads(*tensors: torch.Tensor) -> None:
    """Computes nothing. Its operands have to exist here, and a stage of the program ends."""
    if isinstance(tensors[0], Proxy):
        tensors[0].tracer.record(python_reads, tensors, Outcome(None))


@functools.lru_cache(maxsize=1024)
def signature(kinds: tuple[Kind, ...]) -> Signature:
    return Signature(python_reads, Settings(False), ((TENSOR,) * len(kinds), {}), kinds)
