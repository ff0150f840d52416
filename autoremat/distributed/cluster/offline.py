"""Captures and plans one call of a model without running it, or talking to other ranks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat import devices
from autoremat.compat import dtensors, fsdp
from autoremat.devices import links
from autoremat.devices.placement import device_of
from autoremat.distributed.fsdp.units import Sharding
from autoremat.distributed.ranks import shards
from autoremat.distributed.ranks.setting import RankSetting
from autoremat.ir import collectives
from autoremat.ir.spec import substitute
from autoremat.passes.capture.captures import Match
from autoremat.planning import live
from autoremat.planning.job import History, Job
from autoremat.planning.options import Inputs, Options, check_model, split_inputs
from autoremat.planning.plan import Plan, make_plan
from autoremat.planning.tracing import Tracing
from autoremat.reports import PlanReport
from autoremat.stream.request import Request


@dataclass(frozen=True)
class Example:
    """One call of a model, captured."""

    match: Match
    job: Job
    forward: Callable[..., Any]
    """What was traced. It keeps the units of a sharded model alive."""

    def plan(self, **changes: Any) -> Plan:
        """`changes` are to the job."""
        capture, job = self.match.capture, dataclasses.replace(self.job, **changes)
        return make_plan(capture, capture.seeds, self.match.binding.sizes, job)


def reported(plan: Plan) -> PlanReport:
    report = dataclasses.replace(plan.report(), solves=plan.job.history.solves)
    return live.completed(report, plan.job.model, plan.job.options.optimizer, plan.job.device.place)


def example(
    model: nn.Module,
    options: Options,
    inputs: Inputs,
    forward: Callable[..., Any] | None = None,
    split: Container[torch.Tensor] | None = None,
) -> Example:
    """A `RankModel` gives its own `forward`, and the weights that it has `split`."""
    check_model(model)
    given, forward, history = split_inputs(inputs), forward or model.forward, History()
    place = device_of(model, *given, meta_ok=options.hardware is not None)
    device, states = devices.of(place, options.hardware), fsdp.states_in(model)
    given = substitute(given, torch.Tensor, _readable) if device.is_estimate else given
    with contextlib.ExitStack() as stack, torch.enable_grad():
        if states:
            sharding = Sharding(model, states, forward)
            given = sharding.cast_inputs(given)
            forward = stack.enter_context(sharding.traceable(is_hooked=True))
        job, request = Job(model, options, device, history), Request(model, forward, *given)
        request.outputs = options.outputs
        match = Tracing().dry_run(request, job, not states and split is None).match
    if not any(match.capture.differentiable_outputs):
        raise ValueError(
            "No output of the model needs a gradient, so there is no backward pass to plan. "
            "Unfreeze some parameters."
        )
    if states or split is not None or match.capture.placements.has_collectives:
        setting = RankSetting(None, True, _replicas(match, device, split or set()))
        job = dataclasses.replace(job, setting=setting)
    return Example(match, job, forward)


def _replicas(
    match: Match, device: devices.Device, split: Container[torch.Tensor]
) -> shards.Replicas | None:
    """With no other rank to ask, whatever is not a shard is taken to be the same on all."""
    joint, tensors = match.capture.joint(match.capture.seeds), match.binding.tensors
    calls = (node for node in joint.forward if collectives.is_blocking(node.target))
    groups = {None if n.target is collectives.transfer else str(n.args[-1]) for n in calls}
    name = groups.pop() if len(groups) == 1 else None
    if name is None:
        return None
    own = {n for n, tensor in enumerate(tensors) if tensor in split or dtensors.is_shard(tensor)}
    derivations = shards.derivations(joint, lambda at: None if at in own else "")
    return shards.Replicas(name, links.link_of(name, device).size, 0, derivations)


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """Models read their masks and ids. Those without data are taken as all ones: no padding."""
    if tensor.is_meta and not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.ones_like(tensor, device=devices.HOST)
    return tensor
