"""The settings that people use without a solver, as schedules that it must not lose to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from autoremat.planner.problem import Schedule
from autoremat.planner.solver import required
from autoremat.policies import pins
from autoremat.policies.policy import REFINED, Policy
from autoremat.policies.targets import Targets
from autoremat.values.costed import CostedGraph

_PRESETS = (
    Policy(recompute_granularity="full"),
    Policy(recompute_granularity="full_attn"),
    Policy(recompute_granularity="core_attn"),
    Policy(refined_recompute="flash_attn:-1"),
    Policy(refined_recompute=dict.fromkeys(REFINED, -1)),
)


def schedules(model: nn.Module, graph: CostedGraph) -> Iterator[Schedule]:
    """One for each preset that applies to the model."""
    targets = Targets(model, graph)
    for preset in _PRESETS:
        with contextlib.suppress(ValueError):
            yield required(pins.resolve_in(targets, preset)[0].on(graph.problem))
