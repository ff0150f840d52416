"""A study of one rank's model, which this process makes alone and with no communication."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from autoremat.compat import dtensors
from autoremat.devices import links
from autoremat.distributed.fsdp import fsdp
from autoremat.distributed.rank_budget import RankBudgeter, Setting
from autoremat.distributed.ranks import shards
from autoremat.engine.study import Study
from autoremat.ir import collectives
from autoremat.ir.spec import Probe
from autoremat.passes.capture.captures import Match
from autoremat.planning.options import Options


class RankStudy(Study):
    """For any model: one that is not sharded is studied as ever."""

    budgeter: RankBudgeter

    def __init__(self, model: nn.Module, options: Options) -> None:
        super().__init__(model, options)
        self.budgeter = RankBudgeter(model, options, self.progress)
        self._sharding: fsdp.Sharding | None = None

    def _trace(self, forward: Callable[..., Any], inputs: Any, probe: Probe) -> Match:
        states = fsdp.states_in(self._model)
        with contextlib.ExitStack() as stack:
            if states:
                sharding = self._sharding = fsdp.Sharding(self._model, states, forward)
                forward = traced = sharding.forward(is_hooked=True)
                inputs = traced.outer.cast_inputs(inputs, True) if traced.outer else inputs
                stack.enter_context(sharding.traceable(traced))
            match = super()._trace(forward, inputs, probe)
        is_distributed = bool(states) or match.capture.placements.has_collectives
        self.budgeter.setting = Setting(is_distributed, replicas=self._replicas(match))
        return match

    def _is_shard(self, tensor: torch.Tensor) -> bool:
        return dtensors.is_distributed(tensor) and not dtensors.placed(tensor).is_replicated()

    def _replicas(self, match: Match) -> shards.Replicas | None:
        """With no other rank to ask, whatever is not a shard is taken to be the same on all."""
        joint, tensors = match.capture.joint(match.capture.seeds), match.binding.tensors
        calls = (node for node in joint.forward if collectives.is_blocking(node.target))
        groups = {None if n.target is collectives.transfer else str(n.args[-1]) for n in calls}
        name = groups.pop() if len(groups) == 1 else None
        if name is None:
            return None
        recipes = shards.recipes(joint, lambda at: None if self._is_shard(tensors[at]) else "")
        return shards.Replicas(name, links.link_of(name, self.device).size, 0, recipes)
