"""A model that is traced and solved, here or for other hardware, but never run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoremat import devices, reports
from autoremat.devices.placement import device_of
from autoremat.ir.spec import Probe, substitute
from autoremat.passes.capture.captures import Match, Region
from autoremat.passes.emit.rewrite import Program, rewrite
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import Solution
from autoremat.planning import live
from autoremat.planning.budgeting import Allowance, Budgeter
from autoremat.planning.choices import Menu, tracing_probe
from autoremat.planning.options import Inputs, Options, check_model, split_inputs
from autoremat.progress import Progress
from autoremat.reports import PlanReport
from autoremat.values.costed import CostedGraph


class Study:
    def __init__(self, model: nn.Module, options: Options) -> None:
        check_model(model)
        self._model, self._options = model, options
        self.progress = Progress()
        self.budgeter = Budgeter(model, self._options, self.progress)
        self.device = devices.of(devices.HOST, options.hardware)
        self.menu: Menu
        """Of the latest capture."""

    def capture(self, inputs: Inputs) -> CostedGraph:
        args, kwargs = split_inputs(inputs)
        hardware, tick = self._options.hardware, self.progress.stage("tracing")
        place = device_of(self._model, args, kwargs, meta_ok=hardware is not None)
        device = self.device = devices.of(place, hardware)
        probe = tracing_probe(self._options, device, tick)
        if device.is_estimate:
            args, kwargs = substitute((args, kwargs), torch.Tensor, _readable)
        with torch.enable_grad(), device.tracing():
            capture = self._trace(self._model.forward, (args, kwargs), probe).capture
        if not any(capture.differentiable_outputs):
            raise ValueError(
                "No output of the model needs a gradient, so there is no backward pass to plan. "
                "Unfreeze some parameters."
            )
        tick = self.progress.stage("comparing variants")
        self.menu = Menu(capture.joint(capture.seeds), self._options, self.budgeter, tick)
        return self.menu.traced.graph

    def _trace(self, forward: Callable[..., Any], inputs: Any, probe: Probe) -> Match:
        args, kwargs = inputs
        region = Region(self._model, forward, self._options.outputs)
        return region.capture(args, kwargs, probe, self.device.place)

    def allowance(self, graph: CostedGraph) -> Allowance:
        return self.budgeter.allowance(graph, self.device)

    def solve(self, allowance: Allowance, gap: float = 0.01) -> tuple[CostedGraph, Solution]:
        """The best variant of the latest capture, and its plan."""
        lowered, solution = self.menu.solve(allowance, gap)
        return lowered.graph, solution

    def report(self, graph: CostedGraph, solution: Solution) -> PlanReport:
        device, menu = self.device, self.menu

        def programs() -> dict[str, Program]:
            lowered = menu.lowered(graph.variant)
            return {"": rewrite(lowered, simulate(lowered.problem, solution.schedule), {})}

        report = reports.describe(graph, solution, device.name, programs)
        report = dataclasses.replace(
            report, estimated=device.is_estimate, solves=self.budgeter.solves
        )
        return live.completed(report, self._model, self._options.optimizer)


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """Models read their masks and ids. Those without data are taken as all ones: no padding."""
    if tensor.is_meta and not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.ones_like(tensor, device=devices.HOST)
    return tensor
