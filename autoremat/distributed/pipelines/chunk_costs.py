"""The time of a run of layers, and the recomputation it needs to fit with others in flight.

With n micro-batches in flight a chunk holds its gradients, what n - 1 forward passes have kept,
and the peak of one more pass. A few caps on the bytes kept are tried, not all.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat import devices
from autoremat.devices import randomness
from autoremat.devices.placement import device_of
from autoremat.distributed.pipelines.flight import capped, keeping_least
from autoremat.passes.lowering.lower import lower, without_outside_loss
from autoremat.planner.constraints import Move
from autoremat.planner.problem import Problem
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import InfeasibleError, solve
from autoremat.planning.job import History, Job
from autoremat.planning.options import Options
from autoremat.planning.tracing import Tracing
from autoremat.stream.request import Request
from autoremat.values.budgets import Limit

Arguments = tuple[Any, ...]
LossFn = Callable[..., torch.Tensor] | None


@dataclass(frozen=True)
class _Footprint:
    kept: int
    peak: int
    added: float

    def need(self, in_flight: int) -> int:
        return (in_flight - 1) * self.kept + self.peak


class _Chain(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], loss_fn: LossFn) -> None:
        super().__init__()
        self.layers, self.loss_fn = nn.ModuleList(layers), loss_fn

    def forward(self, *values: Any) -> Any:
        for layer in self.layers:
            values = _as_arguments(layer(*values))
        return values if self.loss_fn is None else self.loss_fn(*values)


class ChunkCosts:
    """Runs that consist of the same kinds of layer share one capture and its solves."""

    def __init__(
        self, layers: list[nn.Module], inputs: Arguments, loss_fn: LossFn, time_limit: float
    ) -> None:
        if not isinstance(inputs, tuple):
            raise TypeError("example_inputs must be a tuple of the first layer's arguments.")
        self._layers, self._example, self._loss_fn = layers, inputs, loss_fn
        self._time_limit = time_limit
        self._device = device_of(nn.ModuleList(layers), inputs, {})
        self._inputs: dict[str, Arguments] = {}
        self._problems: dict[str, Problem] = {}
        self._leanest: dict[str, list[_Footprint]] = {}

    def kinds(self, chunk: range) -> str:
        """A letter for each layer. Layers with the same letter cost the same."""
        return self._letters[chunk.start : chunk.stop]

    def seconds(self, layer: int) -> float:
        """A forward and a backward pass with nothing recomputed."""
        return self._problem(range(layer, layer + 1)).step_cost

    def added_seconds(self, chunk: range, budget: int, in_flight: int) -> float:
        """The time spent recomputing, or infinity if no plan was found to fit."""
        problem, room = self._problem(chunk), budget - self._gradient_bytes(chunk)
        plain = _footprint(problem, range(len(problem.ops)))
        if plain.need(in_flight) <= room:
            return 0.0
        found = [self._fit(problem, room, in_flight, plain)]
        if found[0] is None:
            found = [lean for lean in self._lean(chunk) if lean.need(in_flight) <= room]
        # What a plan really needs beyond its kept bytes is a better guess than the first.
        if found and found[0] is not None and in_flight > 1:
            found.append(self._fit(problem, room, in_flight, found[0]))
        return min((plan.added for plan in found if plan is not None), default=math.inf)

    def least_budget(self, chunk: range, in_flight: int) -> int:
        return self._gradient_bytes(chunk) + min(p.need(in_flight) for p in self._lean(chunk))

    @functools.cached_property
    def _letters(self) -> str:
        letters: dict[object, str] = {}
        found, values = "", self._example
        own = devices.of(self._device).generator()
        with randomness.kept(torch.default_generator), randomness.kept(own), torch.enable_grad():
            for index, layer in enumerate(self._layers):
                is_last = index == len(self._layers) - 1
                kind = (_signature(layer), tuple(map(_describe, values)), is_last)
                found += letters.setdefault(kind, chr(len(letters)))
                self._inputs.setdefault(found[-1], values)
                if not is_last:
                    values = _run(layer, values)
        return found

    def _problem(self, chunk: range) -> Problem:
        kinds = self.kinds(chunk)
        if kinds not in self._problems:
            is_last = chunk.stop == len(self._layers)
            chain = _Chain(
                self._layers[chunk.start : chunk.stop], self._loss_fn if is_last else None
            )
            job = Job(chain, Options(limit=Limit("min")), devices.of(self._device), History())
            with torch.enable_grad():
                request = Request(chain, chain.forward, self._inputs[kinds[0]], {})
                capture = Tracing().dry_run(request, job, False).match.capture
                problem = _accumulating(lower(capture.joint(capture.seeds)).problem)
            # Only the last chunk needs the room that is left for a loss outside the model.
            self._problems[kinds] = problem if is_last else without_outside_loss(problem)
        return self._problems[kinds]

    def _gradient_bytes(self, chunk: range) -> int:
        return sum(p.nbytes for i in chunk for p in self._layers[i].parameters() if p.requires_grad)

    def _fit(
        self, problem: Problem, room: int, in_flight: int, like: _Footprint
    ) -> _Footprint | None:
        kept = (room - (like.peak - like.kept)) // in_flight
        peak = room - (in_flight - 1) * kept
        if peak <= 0 or (kept < 0 and in_flight > 1):
            return None
        try:
            limited = capped(problem, kept) if in_flight > 1 else problem
            plan = solve(limited, peak, time_limit=self._time_limit)
        except InfeasibleError:
            return None
        found = _footprint(problem, plan.schedule)
        return found if found.need(in_flight) <= room else None

    def _lean(self, chunk: range) -> list[_Footprint]:
        """The plan that keeps the least, and the one with the lowest peak."""
        kinds, problem = self.kinds(chunk), self._problem(chunk)
        if kinds not in self._leanest:
            self._leanest[kinds] = [
                _footprint(problem, solve(variant, None, time_limit=self._time_limit).schedule)
                for variant in (keeping_least(problem), problem)
            ]
        return self._leanest[kinds]


def _footprint(problem: Problem, schedule: Sequence[int | Move]) -> _Footprint:
    run = simulate(problem, schedule)
    return _Footprint(sum(problem.storages[s].size for s in run.kept), run.peak, run.added_cost)


def _accumulating(problem: Problem) -> Problem:
    """Each new gradient is added to the one from earlier micro-batches, and is then let go."""
    storages = tuple(
        dataclasses.replace(storage, held=False) if op > problem.boundary else storage
        for storage, op in zip(problem.storages, problem.producer, strict=True)
    )
    return dataclasses.replace(problem, storages=storages)


def _run(layer: nn.Module, values: Arguments) -> Arguments:
    """The next layer's arguments. The layer's buffers stay as they were."""
    buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    return tuple(
        value.detach().requires_grad_(value.requires_grad)
        if isinstance(value, torch.Tensor)
        else value
        for value in _as_arguments(torch.func.functional_call(layer, buffers, values))
    )


def _as_arguments(output: Any) -> Arguments:
    return output if isinstance(output, tuple) else (output,)


def _signature(layer: nn.Module) -> object:
    tensors = tuple(map(_describe, layer.parameters()))
    # With no parameters to go by, equal text is too little: it may wrap any function.
    return (type(layer), repr(layer), layer.training, tensors) if tensors else id(layer)


def _describe(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.requires_grad
    return repr(value)
