"""Training steps that call the model's children, and never its own `forward`.

Such a step has no single call to survey. So the first one runs each call on the least memory it
can and is recorded, and the record is then replayed as if it were the model's forward.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from autoremat.devices.placement import device_of
from autoremat.engine.fallback.context import Context
from autoremat.engine.fallback.cover import Cover, CoverPlan
from autoremat.engine.fallback.parts import Pass
from autoremat.ir.seeds import Autocast, autocast_as, autocast_state
from autoremat.ir.spec import leaves
from autoremat.passes.capture.request import Request, exchanged, new_branch

_GLUE_COPIES = 2
"""What the step's own code is taken to hold for each tensor that it computes between two calls."""


@dataclass(eq=False)
class _Output:
    """Stands for a tensor that an earlier call returned."""

    call: _Call
    index: int


@dataclass(eq=False)
class _Call:
    prefix: tuple[str, int]
    module: nn.Module
    forward: Callable[..., Any]
    arguments: Any
    autocast: Autocast
    glue: int
    is_over: bool = False
    """Whether a backward pass has ended the step that it belongs to."""


class LooseCalls:
    def __init__(self, context: Context, cover: Cover) -> None:
        self._context, self._cover = context, cover
        # A call lives as long as its autograd graph, so one that is never differentiated goes.
        self._waiting: list[weakref.ref[_Call]] = []
        self._outputs = WeakIdKeyDictionary()
        self._recorded: list[_Call] = []
        self._plan: CoverPlan | None = None

    def call(self, request: Request) -> Any:
        self.settle()
        waiting = [call for ref in self._waiting if (call := ref()) and not call.is_over]
        if not waiting:
            self._plan = self._cover.find(request)
        prefix = request.name, sum(call.module is request.model for call in waiting)
        device = device_of(self._context.model, request.args, request.kwargs)
        current = self._plan.start(prefix) if self._plan else Pass(device, {}, prefix=prefix)
        with self._cover.parts.running(current):
            returned = self._cover.parts.call(
                request.model, request.forward, request.args, request.kwargs
            )
        call = self._record(request, prefix)
        for index, output in enumerate(_tensors(returned)):
            self._outputs[output] = weakref.ref(call), index
            if output.grad_fn is not None:
                output.register_hook(lambda _: self._on_backward(call))
        self._waiting = [weakref.ref(other) for other in (*waiting, call)]
        return returned

    def settle(self) -> None:
        """Plan for the step that was recorded, if one is waiting."""
        calls, self._recorded = self._recorded, []
        if not calls:
            return
        parts, first = self._cover.parts, calls[0]
        inputs = tuple(leaves([call.arguments for call in calls], torch.Tensor))
        ids = list(map(id, inputs))

        def replay(run: Callable[[_Call, Any, Any], Any]) -> list[torch.Tensor]:
            outputs: dict[_Call, list[torch.Tensor]] = {}
            for call in calls:
                links = {id(o): outputs[o.call][o.index] for o in leaves(call.arguments, _Output)}
                # A rehearsal puts stand-ins in the request.
                given = exchanged(call.arguments, links | dict(zip(ids, whole.args, strict=True)))
                with autocast_as(call.autocast):
                    outputs[call] = _tensors(run(call, *given))
            used = {(o.call, o.index) for o in leaves([c.arguments for c in calls], _Output)}
            ends = (t for c in calls for i, t in enumerate(outputs[c]) if (c, i) not in used)
            return list(ends)

        def drive(start: Callable[[Hashable], Pass]) -> Any:
            def run(call: _Call, args: Any, kwargs: Any) -> Any:
                with parts.running(start(call.prefix)):
                    return parts.call(call.module, call.forward, args, kwargs)

            return replay(run)

        def plainly(*_: torch.Tensor) -> Any:
            return replay(lambda call, args, kwargs: call.forward(*args, **kwargs))

        args, kwargs = first.arguments
        key = Request(first.module, first.forward, args, kwargs, name=first.prefix[0])
        whole = Request(self._context.model, plainly, inputs, {})
        with autocast_as(first.autocast), torch.enable_grad():
            self._cover.survey(whole, drive, sum(call.glue for call in calls), key)

    def _record(self, request: Request, prefix: tuple[str, int]) -> _Call:
        glue = 0

        def stand_in(tensor: torch.Tensor) -> Any:
            nonlocal glue
            source, index = self._outputs.get(tensor, (lambda: None, 0))
            call = source()
            if call is not None and not call.is_over:
                return _Output(call, index)
            if tensor.grad_fn is None:
                return tensor.detach().requires_grad_(tensor.requires_grad)
            glue += _GLUE_COPIES * tensor.nbytes
            return new_branch(tensor)

        given = request.args, request.kwargs
        arguments = exchanged(given, {id(t): stand_in(t) for t in leaves(given, torch.Tensor)})
        return _Call(prefix, request.model, request.forward, arguments, autocast_state(), glue)

    def _on_backward(self, call: _Call) -> None:
        if call.is_over:
            return
        calls = [other for ref in self._waiting if (other := ref()) and not other.is_over]
        for other in calls:
            other.is_over = True
        if self._plan is None or self._plan.is_stale:
            self._recorded = calls


def _tensors(returned: Any) -> list[torch.Tensor]:
    return list(leaves(returned, torch.Tensor))
