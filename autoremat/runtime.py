"""Runs a program as part of autograd.

The backward is a chain of small autograd functions over one shared state. Each hands its
gradients over as soon as they are ready, so hooks and DDP's overlap work, and no second copy of
the gradients builds up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from autoremat.passes import compat
from autoremat.passes.capture import Seeds, autocast_state
from autoremat.passes.intercept import modified_error
from autoremat.passes.rewrite import Program, Segment
from autoremat.passes.spec import Spec

Gradient = torch.Tensor | None
Replan = Callable[[Seeds, frozenset[str]], Program]
"""Gives a program whose backward starts from these seeds and needs only these storages."""


class Step:
    """One forward pass, and the backward passes that follow from it."""

    def __init__(self, program: Program, seeds: Seeds, replan: Replan) -> None:
        self._program, self._seeds, self._replan = program, seeds, replan
        self._state: dict[str, Any] = {}
        self._versions: dict[str, int] = {}
        self._base: frozenset[str] = frozenset()
        """The entries of the state that every backward pass needs."""
        self._passes = 0
        self._segments: Iterator[Segment] = iter(())
        self._pending: set[int] = set()
        self._ready: dict[int, torch.Tensor] = {}

    def run(
        self, inputs: Sequence[torch.Tensor], differentiable: Sequence[bool], device: torch.device
    ) -> tuple[torch.Tensor, ...]:
        groups = [segment.gradients for segment in self._program.backward]
        # An input that the expected backward does not reach may be reached by another.
        planned = {position for group in groups for position in group}
        groups[-1] += tuple(p for p, x in enumerate(inputs) if x.requires_grad and p not in planned)
        token = torch.empty(0, device=device)
        for group in reversed(groups):
            last = group is groups[-1]
            token = _Link.apply(self, group, last, token, *(inputs[p] for p in group))
        return _Head.apply(self, list(inputs), differentiable, token)

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        program = self._program
        state = dict(zip(program.inputs, (x.detach() for x in inputs), strict=True))
        self._versions = {name: compat.version(tensor) for name, tensor in state.items()}
        self._state = {**state, **program.generators}
        with compat.no_autocast():
            outputs = program.forward.module.forward(self._state)
        for name in program.lasting | program.written:
            self._versions[name] = compat.version(self._state[name])
        self._base = frozenset(self._state) - program.kept | program.lasting
        # Detached, because autograd forbids changing in place a view that a function returns.
        return tuple(output.detach() for output in outputs)

    def begin_backward(self, gradients: Sequence[Gradient]) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "autoremat does not support double backward (create_graph=True). "
                "Call autoremat.restore(model) around the steps that need it."
            )
        if not self._state and self._base:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Specify retain_graph=True in the earlier call."
            )
        seeds = Seeds(tuple(None if g is None else Spec.of(g) for g in gradients), autocast_state())
        program = self._program
        if self._passes or not seeds.matches(self._seeds):
            program = self._replan(seeds, program.lasting if self._passes else program.kept)
            wanted = self._base | program.kept
            self._state = {name: held for name, held in self._state.items() if name in wanted}
            self._state.update(program.generators)
        for name in program.watched:
            if compat.version(self._state[name]) != self._versions[name]:
                raise modified_error(self._state[name], self._versions[name])
        self._passes += 1
        for index, name in program.tangents.items():
            self._state[name] = gradients[index].detach()  # type: ignore[union-attr]
        self._segments = iter(program.backward)
        self._pending = {p for segment in program.backward for p in segment.gradients}
        self._ready = {}

    def gradients(self, group: Sequence[int], last: bool) -> list[Gradient]:
        with compat.no_autocast():
            while last or not self._pending.isdisjoint(group):
                segment = next(self._segments, None)
                if segment is None:
                    break
                made = segment.module.forward(self._state)
                self._ready.update(zip(segment.gradients, made, strict=True))
                self._pending.difference_update(segment.gradients)
                del made
        if last and not compat.backward_retains_graph():
            self._state = {}
        return [self._ready.pop(position, None) for position in group]


class _Link(torch.autograd.Function):
    """Owns some of the inputs, and runs the backward until their gradients are ready."""

    @staticmethod
    def forward(
        ctx: Any,
        step: Step,
        group: Sequence[int],
        last: bool,
        token: torch.Tensor,
        *_: torch.Tensor,
    ) -> torch.Tensor:
        ctx.step, ctx.group, ctx.last = step, group, last
        return token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: torch.Tensor) -> tuple[Gradient, ...]:  # type: ignore[override]
        return (None, None, None, token, *ctx.step.gradients(ctx.group, ctx.last))


class _Head(torch.autograd.Function):
    """Runs the forward. Its backward only takes the seeds, so that autograd lets go of them."""

    @staticmethod
    def forward(
        ctx: Any,
        step: Step,
        inputs: list[torch.Tensor],
        differentiable: Sequence[bool],
        token: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        outputs = step.forward(inputs)
        ctx.step, ctx.device = step, token.device
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, needed in pairs if not needed))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Gradient) -> tuple[Gradient, ...]:
        ctx.step.begin_backward(gradients)
        return None, None, None, torch.empty(0, device=ctx.device)
