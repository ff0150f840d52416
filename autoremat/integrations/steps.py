"""Puts the steps of a loop that someone else wrote under one budget, and leaves no patch behind.

Where a framework computes the loss in one function, all of that function is one stream. Otherwise
the first call of a step that needs gradients picks the engine. If it is a whole model's, it runs as
under `optimize`, and every other call until the backward pass is that engine's guest. That is also
the way for a sharded model, whose steps with several calls go on the tape whole.
"""

from __future__ import annotations

import copy
import functools
import gc
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autoremat import compat, devices
from autoremat.api.optimizing import COVERED, optimize
from autoremat.compat import process_groups
from autoremat.compat.gathering import Fsdp1
from autoremat.compat.zero import Zero3
from autoremat.engine import patch
from autoremat.engine.engine import is_under_a_budget
from autoremat.engine.open_step import room_for_constants
from autoremat.engine.patch import PlannedForward
from autoremat.integrations import watching
from autoremat.ir.spec import leaves
from autoremat.planning import live, resident
from autoremat.planning.options import limit_of
from autoremat.reports import PlanReport
from autoremat.stream import checkpointing
from autoremat.stream.pending import storages_of
from autoremat.stream.request import Request
from autoremat.values.budgets import BudgetLike

_log = logging.getLogger("autoremat")
OWN_BUDGET = "The script sets a budget of its own, so that of `autoremat run` is not used."

_OF_THE_MODEL = "example_inputs", "outputs", "plan"
_ATTRIBUTE = "_step_plans"

on_first_step: set[Callable[[], None]] = set()
"""Each is called when a run takes its first step."""


class _OnModule:
    """Holds a patch in its module, so that both are freed together. A copy or pickle has None."""

    def __init__(self, planned: PlannedForward) -> None:
        self.planned = planned

    def __reduce__(self) -> tuple[Any, ...]:
        return {}.get, (None,)


class Steps:
    """One run of training.

    A callback gives the `root`, which has all that is trained, its optimizers and the run's other
    models. A script's own loop has no root: its optimizers are found, and no model is kept alive.
    """

    def __init__(
        self,
        budget: BudgetLike | None,
        options: Mapping[str, Any],
        root: nn.Module | None = None,
        optimizers: Sequence[Any] = (),
        others: Iterable[nn.Module] = (),
    ) -> None:
        self._budget, self._options, self._root = budget, dict(options), root
        self._optimizers, self._others = [*map(_innermost, optimizers)], [*others]
        self._kind = limit_of(budget, options.get("policy")).kind
        self._found = weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[Any]]]()
        """Without a root, each model's optimizers."""
        self._patches: dict[nn.Module, PlannedForward] = {}
        self._latest: Callable[[], PlannedForward | None] = lambda: None
        self._idle: PlannedForward | None = None
        """Holds the budget for the calls before the first step."""
        self._report: PlanReport | None = None
        self._constants: dict[int, int] = {}
        """By model, the room for what it has returned without gradients since the last step."""
        self._given: set[torch.UntypedStorage] | None = None
        """Those of the arguments of the open `loop`."""
        self._batch = 0
        """The bytes of the loss's arguments that it has made, as by moving the batch."""
        self.count, self._calls, self._has_logged = 0, 0, False
        self.is_whole = False
        """Whether the function given to `loss` goes on the tape as one call."""
        self._is_guess = self.is_first_rank = True
        if root is not None:
            _start_libraries(root)
            alive = weakref.ref(self)
            COVERED[root] = lambda: None if (steps := alive()) is None else steps.report()

    def loss(self, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the function that makes a step's calls and returns its loss."""
        assert self._root is not None
        if is_under_a_budget():
            return compute(*args, **kwargs)
        if not torch.is_grad_enabled():
            with watching.calls_go_to(None):
                return self._without_gradients(Request(self._root, compute, args, kwargs), True)
        self._calls = 0
        self._constants.clear()
        made = () if self._given is None else _storages((args, kwargs)) - self._given
        self._batch = sum(devices.of(s.device).footprint(s.nbytes()) for s in made)
        if not self._needs_the_models_call():
            return self._as_one_call(Request(self._root, compute, args, kwargs), is_loss=True)
        if self.is_whole:
            counting = functools.partial(self._count_calls, compute)
            returned = self._as_one_call(Request(self._root, counting, args, kwargs), is_loss=False)
        else:
            with watching.calls_go_to(self.call):
                returned = compute(*args, **kwargs)
        if self._calls > 1 or self._is_guess:
            self.is_whole, self._is_guess = self._calls != 1, False
        return returned

    def loop(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function that has backward passes of its own, and so may be several steps."""
        # A backward hook may call the model, which is seen only on this thread.
        with watching.calls_go_to(self.call), torch.autograd.set_multithreading_enabled(False):
            before, self._given = self._given, _storages((args, kwargs))
            try:
                return step(*args, **kwargs)
            finally:
                self._given = before

    def call(self, request: Request) -> Any:
        """Run an outermost call of a module that has weights."""
        module, planned = request.model, self._open_step()
        self._calls += 1
        if is_under_a_budget():
            return request.run()
        if planned is None and not _needs_gradients(request):
            return self._before_a_step(request)
        if self._runs_outside_the_budget(module):
            return request.run()
        with checkpointing.replaced(self._log_takeover):
            if planned is None:
                is_model = self._is_model(module)
                planned = self._begin(module if is_model or self._root is None else self._root)
            else:
                is_model = planned.__self__ is module and torch.is_grad_enabled()
            if not is_model or planned.__self__ is not module:
                self._calls += 1  # One part of a model is not all of a step.
                return planned.engine.run_guest(request)
            planned.put_in()
            try:
                return request.run()
            finally:
                planned.take_out()

    def report(self) -> PlanReport | None:
        planned = self._latest()
        found = None if planned is None else planned.engine.report()
        if planned is not None and found is not None:
            found = live.completed(found, planned.__self__, planned.options.optimizer)
            self._report = copy.copy(found)  # Which does not hold the model.
        return found or self._report

    def metrics(self) -> dict[str, float]:
        planned = self._latest()
        found = planned and planned.engine.report()
        if not found:
            return {}
        return {
            "autoremat_peak_gib": (found.measured_peak or found.predicted_peak) / 2**30,
            "autoremat_added_time": found.overhead - found.saving,
        }

    def finish(self, folder: str | os.PathLike[str] | None) -> None:
        """Let go of the models, and write the report into `folder`."""
        found = self.report()
        if self._root is not None:
            COVERED[self._root] = functools.partial(copy.copy, self._report)
        self._patches, self._latest, self._root = {}, lambda: None, None
        self._optimizers, self._others, self._idle = [], [], None
        if found is not None and folder is not None:
            try:
                Path(folder).mkdir(parents=True, exist_ok=True)
                Path(folder, "autoremat_report.txt").write_text(f"{found}\n", encoding="utf-8")
                found.save(Path(folder, "autoremat_report.json"))
            except OSError as error:  # The script has yet to save its model.
                warnings.warn(f"autoremat could not write its report: {error}", stacklevel=1)

    def _as_one_call(self, request: Request, is_loss: bool) -> Any:
        with watching.calls_go_to(None), checkpointing.replaced(self._log_takeover):
            planned = self._open_step() or self._begin(request.model)
            return planned.engine.run_guest(request, is_loss)

    def _needs_the_models_call(self) -> bool:
        """Some options speak of the model's arguments or results, and ranks meet at its call."""
        has_options = any(self._options.get(name) is not None for name in _OF_THE_MODEL)
        return has_options or process_groups.is_started()

    def _open_step(self) -> PlannedForward | None:
        planned = self._latest()
        return planned if planned is not None and planned.engine.open_step() else None

    def _before_a_step(self, request: Request) -> Any:
        """Evaluation, generation, or a teacher whose outputs the coming step will hold."""
        returned = self._without_gradients(request)
        if self._patch_of(request.model) is None and request.model is not self._root:
            self._constants[id(request.model)] = 3 * room_for_constants(returned) // 2
        return returned

    def _without_gradients(self, request: Request, is_loss: bool = False) -> Any:
        planned = self._latest() or self._idle
        if planned is None:  # No step has been taken, so only a budget in bytes is known.
            if self._kind not in ("bytes", "total", "auto") or is_optimized(request.model):
                return request.run()
            options = {k: v for k, v in self._options.items() if k in ("exact", "time_limit")}
            model = nn.Module() if self._root is None else nn.Sequential(self._root)
            planned = self._idle = patch.detached(optimize(model, self._budget, **options))
        return planned.run_without_gradients(request, is_loss)

    def _runs_outside_the_budget(self, module: nn.Module) -> bool:
        if getattr(compat.saved_tensor_packer(), "__module__", "") == "torch.utils.checkpoint":
            warnings.warn(
                "A model is called inside torch.utils.checkpoint, and so runs outside the budget. "
                "Call it directly, and autoremat decides what to recompute.",
                stacklevel=1,
            )
            return True
        has_own = self._root is None and self._patch_of(module) is None and is_optimized(module)
        if has_own:
            warnings.warn(OWN_BUDGET, stacklevel=1)
        return has_own

    def _is_model(self, module: nn.Module) -> bool:
        """Whether it has all that is trained, so that its call may be all of the step."""
        if isinstance(module, torch.jit.ScriptModule):
            return False
        if self._root is None:
            trained = [weight for each in self._optimizers_of(module) for weight in _weights(each)]
        elif self._options.get("policy") is None:
            trained = [*self._root.parameters()]
        else:
            return module is self._root  # A policy's names start there.
        return {weight for weight in trained if weight.requires_grad} <= set(module.parameters())

    def _begin(self, module: nn.Module) -> PlannedForward:
        if self._root is None and self.count.bit_count() == 1:
            self.report()  # The model may be gone by the time that the script ends.
        planned, libraries = self._patch_of(module), 0
        if planned is None or _has_another_forward(planned):
            libraries, planned = _start_libraries(module), self._new_patch(module)
        in_bytes = self._kind in ("bytes", "total", "auto")
        others = sum(self._constants.values()) + libraries + self._batch + self._gathered_bytes
        others *= in_bytes
        planned.engine.others = others + self._resident_bytes(module, planned)
        self._constants.clear()
        self._latest, self.count = weakref.ref(planned), self.count + 1
        if self.count == 1:
            self.is_first_rank = not (process_groups.is_started() and torch.distributed.get_rank())
            for listener in on_first_step:
                listener()
        return planned

    @functools.cached_property
    def _gathered_bytes(self) -> int:
        """The most that ZeRO-3 or FSDP1 holds of the other models' weights."""
        found = (Fsdp1.of(other) or Zero3.of(other) for other in self._others)
        return sum(gatherer.nbytes for gatherer in found if gatherer is not None)

    def _new_patch(self, module: nn.Module) -> PlannedForward:
        own = set(module.parameters())
        found = sorted(self._optimizers_of(module), key=lambda o: own.isdisjoint(_weights(o)))
        given = self._options.get("optimizer")
        options: dict[str, Any] = self._options | {"optimizer": given or next(iter(found), None)}
        model = nn.Sequential(module) if isinstance(module, torch.jit.ScriptModule) else module
        planned = patch.detached(optimize(model, self._budget, **options))
        if self._root is None:
            vars(module)[_ATTRIBUTE] = _OnModule(planned)
        else:
            self._patches[module] = planned
        return planned

    def _patch_of(self, module: nn.Module) -> PlannedForward | None:
        if self._root is not None:
            return self._patches.get(module)
        planned = getattr(vars(module).get(_ATTRIBUTE), "planned", None)
        is_own = planned is not None and module in (planned.__self__, *planned.__self__.children())
        return planned if is_own else None  # A shallow copy has the original's.

    def _optimizers_of(self, module: nn.Module) -> Sequence[Any]:
        if self._root is not None:
            return self._optimizers
        if module not in self._found:
            own = set(module.parameters())
            alive = (o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer))
            inner = (o for o in alive if "param_groups" in vars(o))
            self._found[module] = [weakref.ref(o) for o in inner if own.intersection(_weights(o))]
        return [found for reference in self._found[module] if (found := reference()) is not None]

    def _resident_bytes(self, module: nn.Module, planned: PlannedForward) -> int:
        """What a total has to count besides the engine's own model and optimizer."""
        if self._kind != "total" or self._root is None:
            return 0
        device = devices.of(next(module.parameters()).device)
        models = nn.ModuleList([module, self._root, *self._others])
        rest = [o for o in self._optimizers if o is not planned.options.optimizer]
        state = sum(resident.total_bytes(nn.Module(), optimizer, device) for optimizer in rest)
        every, own = (resident.total_bytes(each, None, device) for each in (models, module))
        return state + every - own

    def _count_calls(self, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Whether the guess was right that the step has several calls."""
        if not self._is_guess:
            return compute(*args, **kwargs)

        def counted(request: Request) -> Any:
            self._calls += 1 if self._is_model(request.model) else 2
            return request.run()

        with watching.calls_go_to(counted):
            return compute(*args, **kwargs)

    def _log_takeover(self) -> None:
        if not self._has_logged and self.is_first_rank:
            _log.warning("autoremat takes over from the model's activation checkpointing.")
        self._has_logged = True


def is_optimized(model: nn.Module) -> bool:
    return any(map(patch.find, model.modules()))


def _weights(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    """Also in the mappings that collators return, which are no dictionaries."""
    trees = [dict(each) for each in leaves(tree, Mapping)]
    return storages_of([*leaves((tree, trees), torch.Tensor)])


def _innermost(optimizer: Any) -> Any:
    """accelerate, Lightning and DeepSpeed each wrap it."""
    while hasattr(getattr(optimizer, "optimizer", None), "param_groups"):
        optimizer = optimizer.optimizer
    return optimizer


def _has_another_forward(planned: PlannedForward) -> bool:
    """Libraries replace it, or put the class's own on the instance, at any time."""
    model = planned.__self__
    usual = type(model).forward.__get__(model)
    return bool((planned.inner or usual) != vars(model).get("forward", usual))


def _needs_gradients(request: Request) -> bool:
    if not torch.is_grad_enabled():
        return False
    given = leaves((request.args, request.kwargs), torch.Tensor)
    return any(t.requires_grad for each in (given, request.model.parameters()) for t in each)


def _start_libraries(module: nn.Module) -> int:
    """The bytes that cuBLAS and its like take now, which a step would otherwise have to count."""
    places = {weight.device for weight in module.parameters() if not weight.is_meta}
    return max((devices.of(place).settle() for place in places), default=0)
