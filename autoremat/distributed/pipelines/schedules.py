"""What a rank does in a step of one of torch's schedules, and how the step fails on all ranks."""

from __future__ import annotations

import collections
import functools
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from autoremat import devices
from autoremat.compat import pipelining, process_groups
from autoremat.distributed import channel
from autoremat.distributed.pipelines.step_memory import Action, RankSchedule, actions_of_1f1b
from autoremat.values.budgets import BudgetError

_steps: weakref.WeakKeyDictionary[Any, collections.Counter[channel.Ranks]]
_steps = weakref.WeakKeyDictionary()


def schedule_of(call: pipelining.StageCall) -> RankSchedule:
    index, stages, count = call.stage_index, call.stage.num_stages, call.micro_batches
    if isinstance(call.schedule, sys.modules["torch.distributed.pipelining"].Schedule1F1B):
        actions = actions_of_1f1b(index, stages, count)
        return rank_schedule(actions, stages, call.returns_outputs, holds_sends=False)
    most_in_flight = ((index, "F"),) * count + ((index, "B"),) * count
    actions = call.actions() or most_in_flight
    return rank_schedule(actions, stages, call.returns_outputs, holds_sends=True)


@functools.lru_cache(maxsize=64)  # Every micro-batch asks.
def rank_schedule(
    actions: tuple[Action, ...], stages: int, returns_outputs: bool, *, holds_sends: bool
) -> RankSchedule:
    """As the installed torch runs it. Receive buffers that exist before the step are left out."""
    passes = tuple(action for action in actions if not action[1].startswith("RECV"))
    if not pipelining.allocates_receives():
        actions = passes
    elif actions == passes:
        actions = tuple(_with_receives(passes, stages))
    unreleased = (0, 1) if pipelining.releases_sends() else (2, 2)
    return RankSchedule(actions, stages, returns_outputs, holds_sends, unreleased)


def _with_receives(actions: Iterable[Action], stages: int) -> Iterator[Action]:
    for stage, kind in actions:
        if kind == "F" and stage > 0:
            yield stage, "RECV_F"
        elif kind in ("B", "I") and stage < stages - 1:
            yield stage, "RECV_B"
        yield stage, kind


class StepEnd:
    """Ends each step of a schedule, and raises on every rank if one has found no plan.

    The others are waiting for that rank's activations, so it has to finish the step. It first puts
    its error in the store, which is therefore there before any rank can finish.
    """

    def __init__(self, inner: Callable[..., None], stage: Any) -> None:
        self._inner, self._device = inner, torch.device(stage.device)
        self._ranks = channel.ranks_in(stage.group or dist.group.WORLD)
        self._steps = _steps.setdefault(dist.group.WORLD, collections.Counter())
        self.error: BudgetError | None = None

    @classmethod
    def of(cls, call: pipelining.StageCall) -> StepEnd:
        """The schedule's, which is put in at the first call."""
        end = getattr(call.schedule, pipelining.END_OF_STEP)
        if not isinstance(end, cls):
            setattr(call.schedule, pipelining.END_OF_STEP, end := cls(end, call.stage))
        return end

    def fail(self, error: BudgetError) -> None:
        self.error, store = error, process_groups.store()
        store.set(self._key(dist.get_rank()), pickle.dumps(channel.sendable(error)))
        store.add(self._key("any"), 1)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._inner(*args, **kwargs)
        devices.of(self._device).synchronize()
        store, own, self.error = process_groups.store(), self.error, None
        keys = {r: self._key(r) for r in self._ranks} if store.check([self._key("any")]) else {}
        self._steps[self._ranks] += 1
        failures = {r: pickle.loads(store.get(k)) for r, k in keys.items() if store.check([k])}
        channel.raise_failure(failures, own)

    def _key(self, name: object) -> str:
        return f"{channel.key_for(self._ranks)}/step {self._steps[self._ranks]}/{name}"
