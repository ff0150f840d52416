"""`compile_step`: forward, loss, backward and update as one callable."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat import _released
from autoremat.compat import process_groups
from autoremat.devices.placement import device_of
from autoremat.engine import patch, updating
from autoremat.ir.spec import leaves
from autoremat.planning import resident
from autoremat.planning.options import (
    DEFAULT_TIME_LIMIT,
    Inputs,
    Options,
    check_model,
    limit_of,
    split_inputs,
)
from autoremat.policies.policy import Policy
from autoremat.policies.targets import check_modules
from autoremat.values.budgets import BudgetLike
from autoremat.values.offload import OffloadLike, offload_of

LossFunction = Callable[..., torch.Tensor]


def compile_step(
    model: nn.Module,
    memory_budget: BudgetLike | None,
    *,
    loss_fn: LossFunction | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    accumulation_steps: int = 1,
    max_grad_norm: float | None = None,
    autocast: torch.dtype | None = None,
    scaler: torch.amp.GradScaler | None = None,
    update_in_backward: bool = False,
    example_inputs: Inputs | None = None,
    exact: bool = False,
    compile: bool = False,
    policy: Policy | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    offload: OffloadLike = False,
) -> Step:
    """A callable that trains on one batch within `memory_budget`, and returns the detached loss.

    The model is not patched, and may be wrapped in DDP or sharded. The arguments that are not
    listed here are those of `optimize`.

    Args:
        loss_fn: Called as `loss_fn(model, *args, **kwargs)`. By default, the model's own loss.
        optimizer: Stepped and then zeroed. Without one, gradients add up in `.grad`.
        accumulation_steps: Update at every so many calls, with the mean of their gradients.
        max_grad_norm: Clip the gradients to this global norm before each update.
        autocast: The type in which to run the forward and the loss under `torch.autocast`.
        scaler: Scales the loss, for `torch.float16`.
        update_in_backward: Update each parameter and free its gradient as soon as that is ready,
            which takes the gradients out of the peak.
    """
    wrapper = model if isinstance(model, nn.parallel.DistributedDataParallel) else None
    model = model if wrapper is None else wrapper.module
    if wrapper is not None and update_in_backward:
        raise ValueError(
            "update_in_backward would update each parameter before DistributedDataParallel has "
            "averaged its gradient. Leave it out."
        )
    check_model(model)
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"loss_fn is called as loss_fn(model, *args, **kwargs), not {loss_fn!r}")
    loop = _Loop(optimizer, accumulation_steps, max_grad_norm, autocast, scaler, update_in_backward)
    options = Options(
        limit=limit_of(memory_budget, policy),
        exact=exact,
        compile=compile,
        policy=policy,
        optimizer=optimizer,
        time_limit=time_limit,
        update=updating.needs(optimizer, update_in_backward) if optimizer else None,
        offload=offload_of(offload),
    )
    check_modules(model, policy)
    forward = _released.Function(_loss, model, loss_fn)
    resident.prepare(model)
    step = Step(patch.PlannedForward(model, options, forward), loop, wrapper)
    if example_inputs is not None:
        args, kwargs = split_inputs(example_inputs)
        with step._alone(), step._casting(args, kwargs):
            step._planned.engine.prepare(args, kwargs)
    return step


@_released.pickled
@dataclass(frozen=True)
class _Loop:
    optimizer: torch.optim.Optimizer | None
    accumulation_steps: int
    max_grad_norm: float | None
    autocast: torch.dtype | None
    scaler: torch.amp.GradScaler | None
    early: bool

    def __post_init__(self) -> None:
        steps, norm = self.accumulation_steps, self.max_grad_norm
        if type(steps) is not int or steps < 1:
            raise ValueError(f"accumulation_steps is a whole number of at least 1, not {steps!r}")
        is_number = isinstance(norm, numbers.Real) and not isinstance(norm, bool)
        if norm is not None and not (is_number and norm > 0):
            raise ValueError(f"max_grad_norm is a number above zero or None, not {norm!r}")
        if self.autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"autocast is torch.bfloat16 or torch.float16, not {self.autocast!r}")
        if self.optimizer is not None and not hasattr(self.optimizer, "param_groups"):
            raise TypeError(f"optimizer= takes an optimizer object, not {self.optimizer!r}")
        if isinstance(self.optimizer, torch.optim.LBFGS):
            raise TypeError("LBFGS runs the step itself. Use optimize, and pass it a closure.")
        if self.optimizer is None and (self.early or self.scaler is not None):
            raise ValueError("update_in_backward and scaler need an optimizer.")
        whole = {"max_grad_norm": norm, "accumulation_steps": steps > 1, "scaler": self.scaler}
        for name in (name for name, is_used in whole.items() if is_used and self.early):
            raise ValueError(
                f"update_in_backward frees each gradient at once, but {name} needs them all "
                "before the update. Leave one of the two out."
            )


@_released.pickled
class Step:
    """Call it with the model's arguments. `autoremat.report(step)` gives its plan."""

    _wrapper: nn.parallel.DistributedDataParallel | None = None
    _trained: list[bool] | None = None

    def __init__(
        self,
        planned: patch.PlannedForward,
        loop: _Loop,
        wrapper: nn.parallel.DistributedDataParallel | None = None,
    ) -> None:
        self._planned, self._loop, self._model = planned, loop, planned.__self__
        self._calls, self._wrapper = 0, wrapper
        self._trained = [parameter.requires_grad for parameter in self._updated()]

    def __call__(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        loop, wrapper, forward = self._loop, self._wrapper, self._planned.__call__
        trained = [parameter.requires_grad for parameter in self._updated()]
        if loop.optimizer is not None and trained != self._trained:
            self._planned.engine.expect(updating.needs(loop.optimizer, loop.early))
            self._trained = trained
        waits: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if wrapper is not None:
            forward = functools.partial(process_groups.through_wrapper, wrapper, forward)
            waits = wrapper.no_sync() if (self._calls + 1) % loop.accumulation_steps else waits
        with self._alone(), waits:
            with self._casting(args, kwargs):
                loss = forward(*args, **kwargs)
            share = loss / loop.accumulation_steps if loop.accumulation_steps > 1 else loss
            if loop.early:
                self._check_early(args, kwargs)
                assert loop.optimizer is not None
                with updating.as_gradients_arrive(loop.optimizer):
                    share.backward()
                return loss.detach()
            (loop.scaler.scale(share) if loop.scaler else share).backward()
        self._calls += 1
        if self._calls % loop.accumulation_steps == 0:
            self._update()
        return loss.detach()

    def _update(self) -> None:
        optimizer, scaler = self._loop.optimizer, self._loop.scaler
        if self._loop.max_grad_norm is not None:
            if scaler and optimizer:
                scaler.unscale_(optimizer)
            parameters = dict.fromkeys((*self._model.parameters(), *self._updated()))
            nn.utils.clip_grad_norm_(list(parameters), self._loop.max_grad_norm)
        if optimizer is None:
            return
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad(set_to_none=True)

    def _updated(self) -> list[torch.Tensor]:
        groups = self._loop.optimizer.param_groups if self._loop.optimizer else ()
        return [parameter for group in groups for parameter in group["params"]]

    def _check_early(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._planned.engine.fallback.reason is not None:
            raise RuntimeError(
                "update_in_backward needs a step that can be traced whole, since Python that runs "
                "again could read an updated parameter. Leave it out for this model."
            )
        updated = set(self._updated())
        given = (("an input", tensor) for tensor in leaves((args, kwargs), torch.Tensor))
        for name, tensor in (*self._model.named_parameters(), *given):
            if tensor.requires_grad and tensor not in updated:
                raise ValueError(
                    f"update_in_backward plans for every gradient to be freed, but {name!r} needs "
                    "one and is not in the optimizer. Add it, or freeze it."
                )

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """If the model has been optimized as well, that plan stands aside."""
        other = patch.find(self._model)
        with torch.enable_grad(), other.suspended() if other else contextlib.nullcontext():
            yield

    def _casting(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> contextlib.AbstractContextManager[Any]:
        if self._loop.autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(device_of(self._model, args, kwargs).type, self._loop.autocast)


def _loss(model: nn.Module, loss_fn: LossFunction | None, /, *args: Any, **kwargs: Any) -> Any:
    loss: Any
    if loss_fn is not None:
        loss = loss_fn(model, *args, **kwargs)
    else:
        loss = model(*args, **kwargs)
        if isinstance(loss, Mapping):
            loss = loss.get("loss")
        elif hasattr(loss, "loss"):
            loss = loss.loss
        elif isinstance(loss, tuple | list) and loss:
            loss = loss[0]
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        source = "The model returned" if loss_fn is None else "loss_fn returned"
        raise ValueError(
            f"{source} no loss, which is a tensor of one element. Pass the labels that the model "
            "needs for its own loss, or a loss_fn(model, *args, **kwargs) that returns one."
        )
    return loss
