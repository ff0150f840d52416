"""Holds a model's calls without gradients, such as those of an evaluation, to its budget.

Each is a step of its own, in an engine of its own, so that training learns nothing from it. A call
that is known to fit runs as plain PyTorch, which keeps a token of `generate` as quick as it was.
"""

from __future__ import annotations

import contextlib
import weakref
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import nn

from autoremat import compat, devices
from autoremat.compat import live, patches
from autoremat.devices.homes import residents
from autoremat.devices.placement import places_of
from autoremat.distributed.ranks.rank import Rank
from autoremat.engine import streamed, taping
from autoremat.engine.engine import Engine, is_under_a_budget
from autoremat.engine.ledger import Ledger
from autoremat.engine.sharing import MARGIN
from autoremat.ir.spec import leaves
from autoremat.planning.allowance import without_graph
from autoremat.planning.options import Options
from autoremat.runtime.recipes.heads import lazy_heads
from autoremat.stream.request import Request
from autoremat.values.budgets import Limit

_LOCALS = 2
"""Plain Python holds its variables past their last use, which a recorded call does not show."""
_SHARDED = "a sharded model's layers run whole in a call without gradients. Use a smaller batch."


class _Seen(NamedTuple):
    """The largest call of one module so far."""

    size: int
    """The elements of its inputs."""
    peak: int
    """Its bytes as plain PyTorch."""
    place: torch.device

    def scaled(self, size: int) -> float:
        """Memory falls at least in proportion to the inputs, and may grow as their square."""
        ratio = size / self.size
        return self.peak * max(ratio, ratio**2)


class Inference:
    """The calls without gradients that share the budget of one `Engine` for training."""

    def __init__(self, trainer: Engine) -> None:
        self.trainer, self._budget = trainer, 0
        self._engine: Engine | None = None
        self._seen: weakref.WeakKeyDictionary[nn.Module, _Seen] = weakref.WeakKeyDictionary()

    def runs_plainly(self, request: Request) -> bool:
        """Whether it is known to fit, or cannot be held to a budget."""
        return (
            self.trainer.open_step() is None
            and self._device(request, _elements(request), 0) is None
        )

    def run(self, request: Request, is_loss: bool = False) -> Any:
        """`is_loss` if nothing more will be computed from its outputs."""
        if is_under_a_budget():
            return request.run()
        trainer, seen, size = self.trainer, self._seen.get(request.model), _elements(request)
        step = trainer.open_step()
        if step is not None:
            trainer.note_plain_call()
        held = step.ledger.held_bytes() if step else 0
        with trainer.busy():
            device = self._device(request, size, held)
            if device is None:
                returned = request.run()
            else:
                if step is not None:
                    step.ledger.free_up(int(seen.scaled(size)) if seen else self._budget)
                    held = step.ledger.held_bytes()
                engine, rank = self._within(held), Rank(request.model, request.forward)
                if rank.refresh() or trainer.is_sharded:
                    rank = trainer.rank if trainer.rank.is_part else rank
                    returned, peak = self._run_sharded(request, engine, rank, device)
                else:
                    returned, peak = engine.run_alone(request, device, is_loss)
                if size and (seen is None or peak > seen.scaled(size) or size > seen.size):
                    self._seen[request.model] = _Seen(size, peak, device.place)
        results = [each for each in leaves(returned, torch.Tensor) if type(each) is torch.Tensor]
        if step is not None:
            for tensor in results:
                step.ledger.add(tensor)
        elif request.model is trainer.model:
            alive = (each for each in trainer.earlier_results if each() is not None)
            large = (each for each in results if MARGIN * each.nbytes > self._budget)
            trainer.earlier_results = [*alive, *map(weakref.ref, large)]
        return returned

    @patches.confined
    def _run_sharded(
        self, request: Request, engine: Engine, rank: Rank, device: devices.Device
    ) -> tuple[Any, int]:
        """Call by call, so that it has the collectives of a rank that runs it as plain PyTorch."""
        ledger, gatherer = Ledger(device, None), rank.gatherer(device, is_trained=False)
        besides, heads = engine.others + gatherer.nbytes, list[int]()
        with contextlib.ExitStack() as stack:
            if not (engine.options.exact or rank.has_fixed_shapes):
                room = self._budget - besides
                heads = stack.enter_context(lazy_heads(request.model, room, engine.recipes, True))
            for manager in (gatherer.unwatched(), patches.plain_composites(), ledger):
                stack.enter_context(manager)
            returned = request.run()
        peak = ledger.peak + besides
        if peak > self._budget:
            taping.warn_of_excess(peak, self._budget, _SHARDED)
        # Without its recipes it might not have fitted.
        return returned, self._budget if heads else peak - engine.others

    def _device(self, request: Request, size: int, held: int) -> devices.Device | None:
        """Of a call that may not fit, can be recorded, and has a budget that is known in bytes."""
        seen = self._seen.get(request.model)
        if seen is not None:
            weights = residents(seen.place)
            spare = self._budget - held - weights.largest - _LOCALS * seen.scaled(size)
            if spare >= 0:
                weights.trim(spare)
                return None
        is_transformed = compat.in_functorch_transform() or compat.in_forward_mode()
        if is_transformed or compat.in_cuda_graph() or streamed.obstacle():
            return None
        if live.is_in_custom_function() and not torch.is_inference_mode_enabled():
            return None  # A checkpoint, which will make the call again.
        try:
            device = devices.of(places_of(request.model, request.args, request.kwargs)[0])
        except ValueError:  # Its modules are lazy, or it is on a device that has no budget.
            return None
        trainer = self.trainer
        self._budget = without_graph(trainer.job(device), [device]) or trainer.latest_budget
        return device if self._budget > 0 else None

    def _within(self, held: int) -> Engine:
        """An engine for the current budget, of which the open step holds so much."""
        limit, own = Limit("bytes", Fraction(self._budget)), self.trainer.options
        if self._engine is None or self._engine.options.limit != limit:
            options = Options(limit=limit, exact=own.exact, time_limit=own.time_limit)
            self._engine = Engine(nn.Module(), _no_forward, options)
        self._engine.others = held
        return self._engine


def _elements(request: Request) -> int:
    """A mask is left out, as it covers the cached tokens too."""
    named = [value for name, value in request.kwargs.items() if "mask" not in name]
    return sum(tensor.numel() for tensor in leaves((request.args, named), torch.Tensor))


def _no_forward() -> None:
    """The engine has no model of its own."""
