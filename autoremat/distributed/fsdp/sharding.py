"""The units of a model that FSDP2 has sharded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from autoremat import devices
from autoremat.compat import fsdp, process_groups
from autoremat.distributed.fsdp.units import ShardedForward, Unit
from autoremat.ir import collectives


class Sharding:
    """A model's units, outermost first, and the forward that a stream records for it."""

    def __init__(
        self, model: nn.Module, states: Sequence[Any], forward: Callable[..., Any]
    ) -> None:
        self.states, self._model, self._forward = states, model, forward
        inner = fsdp.modules_inside(states)
        self.units = {id(state): _RealUnit(self, state, inner) for state in states}
        self.numbers = {key: unit.number for key, unit in self.units.items()}
        self.top = self.units[id(states[0])]
        self.anchor = nn.Parameter(torch.empty(0, device=self.top.device))
        self._sink = torch.autograd.graph.get_gradient_edge(self.anchor).node
        self.always_accumulates = False
        """Whether a backward pass that asks only for the inputs' gradients gives the weights'."""
        self._forwards: dict[bool, ShardedForward] = {}

    def switches(self) -> Hashable:
        """The settings that a loop may change from step to step, and that change the memory."""
        return tuple(switch for unit in self.units.values() for switch in unit.switches())

    @contextlib.contextmanager
    def abandoned_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.top.abandon()
            raise

    @property
    def groups(self) -> list[Any]:
        """The process groups that the weights are sharded or replicated over."""
        meshes = {id(mesh): mesh for unit in self.units.values() for mesh in unit.meshes}
        return [group for mesh in meshes.values() for group in mesh.get_all_groups()]

    @property
    def accumulates(self) -> bool:
        """Whether the running backward pass is one that gives the parameters their gradients."""
        return self.always_accumulates or fsdp.will_run(self._sink)

    def forward(self, is_hooked: bool) -> ShardedForward:
        """`is_hooked` says that the model's own hooks run around the forward, and not in it."""
        if is_hooked not in self._forwards:
            units = [*self.units.values()]
            outer = units[0] if is_hooked and self._model in units[0].modules else None
            self._forwards[is_hooked] = ShardedForward(self._forward, units, outer, self.anchor)
        return self._forwards[is_hooked]

    @contextlib.contextmanager
    def traceable(self, forward: ShardedForward) -> Iterator[None]:
        """Put the forward's hooks in the place of FSDP's, and show it the sharded weights."""
        with contextlib.ExitStack() as stack:
            for unit in self.units.values():
                stack.enter_context(unit.hidden(*forward.hooks[unit]))
            yield


class _RealUnit(fsdp.State, Unit):
    """A unit whose events call FSDP's own hooks."""

    def __init__(self, sharding: Sharding, state: Any, inner: set[nn.Module]) -> None:
        fsdp.State.__init__(self, state, inner)
        Unit.__init__(self, self.modules, self.gathered.values(), self.device)
        self._sharding = sharding

    def buffer_sizes(self) -> fsdp.BufferSizes:
        return self.sizes(devices.of(self.device).footprint, self._sharding.numbers)

    def run(self, event: str, *args: Any) -> Any:
        sharding = self._sharding
        # All of them, since an event may prefetch another unit's weights.
        threaded = sharding.units.values() if process_groups.uses_threads(self.device) else ()
        with fsdp.freeing_on_time(threaded, collectives.reduce_in_place):
            if event not in ("accumulate", "reduce"):
                return self.run_hook(event)
            gradients, places = args
            if any(gradient is not None for gradient in gradients) and sharding.accumulates:
                self.accumulate(gradients, self.gradient_places[places])
            return self.reduce() if event == "reduce" else None
