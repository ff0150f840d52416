"""The time of a run of layers, and the recomputation it needs to fit with others in flight."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from autoremat import devices
from autoremat.devices import randomness
from autoremat.devices.placement import device_of
from autoremat.distributed.pipelines import pipeline, step_memory
from autoremat.passes.lowering.lower import lower
from autoremat.planner.simulator import simulate
from autoremat.planning.job import History, Job
from autoremat.planning.options import Options
from autoremat.planning.tracing import Tracing
from autoremat.stream.request import Request
from autoremat.values.budgets import Limit

Arguments = tuple[Any, ...]
LossFn = Callable[..., torch.Tensor] | None


class _Chain(nn.Module):
    """Layers that each take the previous one's output, and then the loss."""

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
        solve = functools.partial(pipeline.try_solve, tick=lambda: None, time_limit=time_limit)
        self._solve: step_memory.Solve = solve
        self._device = device_of(nn.ModuleList(layers), inputs, {})
        self._inputs: dict[str, Arguments] = {}
        self._traced: dict[str, step_memory.TracedChunk] = {}

    def kinds(self, chunk: range) -> str:
        """A letter for each layer. Layers with the same letter cost the same."""
        return self._letters[chunk.start : chunk.stop]

    def seconds(self, layer: int) -> float:
        """A forward and a backward pass with nothing recomputed."""
        return self._trace(range(layer, layer + 1)).problem.step_cost

    def added_seconds(self, chunk: range, budget: int, in_flight: int) -> float:
        """The time spent recomputing, or infinity if no plan was found to fit."""
        memory = self._memory(chunk, in_flight)
        if memory.unplanned <= budget:
            return 0.0
        if found := memory.search(budget, self._solve):
            return found[0]
        least, schedules = memory.leanest(self._solve)
        added = simulate(self._trace(chunk).problem, schedules[0]).added_cost
        return added if least <= budget else math.inf

    def least_budget(self, chunk: range, in_flight: int) -> int:
        return self._memory(chunk, in_flight).leanest(self._solve)[0]

    def _memory(self, chunk: range, in_flight: int) -> step_memory.StepMemory:
        """As the first stage of a pipeline that holds on to nothing that it sends."""
        actions = step_memory.actions_of_1f1b(0, in_flight, in_flight + 1)
        schedule = step_memory.RankSchedule(actions, 2, False, False, unreleased=(0, 0))
        return step_memory.StepMemory(schedule, {0: self._trace(chunk)})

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

    def _trace(self, chunk: range) -> step_memory.TracedChunk:
        kinds, layers = self.kinds(chunk), self._layers[chunk.start : chunk.stop]
        if kinds not in self._traced:
            is_last = chunk.stop == len(self._layers)
            chain = _Chain(layers, self._loss_fn if is_last else None)
            job = Job(chain, Options(limit=Limit("min")), devices.of(self._device), History())
            with torch.enable_grad():
                request = Request(chain, chain.forward, self._inputs[kinds[0]], {})
                match = Tracing().dry_run(request, job, False).match
                lowered = lower(match.capture.joint(match.capture.seeds))
            parameters = pipeline.parameter_positions(match.binding.tensors)
            traced = pipeline.chunk_of(lowered, parameters, is_last)
            # One module may stand for several layers, each of which will have its own gradients.
            size = sum(p.nbytes for layer in layers for p in layer.parameters() if p.requires_grad)
            self._traced[kinds] = dataclasses.replace(traced, gradients=size)
        return self._traced[kinds]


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
