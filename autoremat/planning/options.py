"""The arguments that the entry points share, checked once."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat import _released
from autoremat.policies.policy import Policy
from autoremat.reports import PlanReport
from autoremat.values.budgets import Limit, parse
from autoremat.values.hardware import Hardware
from autoremat.values.offload import Offload
from autoremat.values.update import Update

DEFAULT_TIME_LIMIT = 10.0

Inputs = tuple[Any, ...] | Mapping[str, Any] | torch.Tensor
Outputs = Iterable[str | int] | None


@_released.pickled
@dataclass(frozen=True, kw_only=True)
class Options:
    limit: Limit
    exact: bool = False
    compile: bool = False
    outputs: tuple[str | int, ...] | None = None
    policy: Policy | None = None
    optimizer: torch.optim.Optimizer | None = None
    time_limit: float = DEFAULT_TIME_LIMIT
    hardware: Hardware | None = None
    plan: PlanReport | None = None
    update: Update | None = None
    """What a compiled step does with the gradients, which its budget covers too."""
    offload: Offload | None = None

    def __post_init__(self) -> None:
        if self.exact and self.compile:
            raise ValueError(
                "exact=True and compile=True exclude each other: Inductor's kernels round "
                "differently from PyTorch's. Leave one of them out."
            )
        seconds = self.time_limit
        if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
            raise TypeError(f"time_limit is a number of seconds, not {seconds!r}")
        if math.isnan(seconds) or seconds <= 0:
            raise ValueError(f"time_limit must be more than zero seconds, not {seconds!r}")
        if self.optimizer is not None and not hasattr(self.optimizer, "param_groups"):
            raise TypeError(f"optimizer= takes an optimizer object, not {self.optimizer!r}")
        if self.policy is not None and not isinstance(self.policy, Policy):
            raise TypeError(f"policy= takes an autoremat.Policy, not {self.policy!r}")


def limit_of(memory_budget: object, policy: Policy | None) -> Limit:
    """With a policy and no budget, the policy runs as written."""
    return Limit("policy") if memory_budget is None and policy is not None else parse(memory_budget)


def output_names(outputs: Outputs) -> tuple[str | int, ...] | None:
    if outputs is None:
        return None
    names = tuple(outputs) if isinstance(outputs, Iterable) else ()
    names = (outputs,) if isinstance(outputs, str) else names
    if not names or not all(type(name) in (str, int) for name in names):
        raise ValueError(f'outputs= takes names or positions, such as ["loss"], not {outputs!r}')
    return names


def split_inputs(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, torch.Tensor):
        return (inputs,), {}
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    raise TypeError(
        f"inputs are a tuple of arguments or a dict of keywords, not a {type(inputs).__name__}"
    )


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.DataParallel):
        refuse_data_parallel()
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("Pass the model itself, before wrapping it or as `model.module`, not DDP.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("TorchScript modules cannot be optimized. Pass the original module.")


def refuse_data_parallel() -> None:
    raise TypeError(
        "autoremat does not work with nn.DataParallel, which copies the model at every step. "
        "Use DistributedDataParallel, or make one GPU visible with CUDA_VISIBLE_DEVICES."
    )
