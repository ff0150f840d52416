"""Runs a program as part of autograd.

The backward is a chain of small autograd functions over one shared state. Each hands its
gradients over as soon as they are ready, so hooks and DDP's overlap work, and no second copy of
the gradients builds up.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import dtensors
from autoremat.devices import sampling
from autoremat.devices.pool import Pool
from autoremat.ir.seeds import Seeds
from autoremat.ir.spec import Layout, Spec, leaves
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture.capture import Capture
from autoremat.passes.capture.intercept import modified_error
from autoremat.passes.capture.signature import Binding
from autoremat.passes.emit.rewrite import POOL, SYMBOLS, Program, Segment, parcel_of
from autoremat.runtime.second_order import Encore

Gradient = torch.Tensor | None
Replan = Callable[[Seeds, frozenset[str]], Program]
"""Gives a program whose backward starts from these seeds and needs only these storages. It is
asked at every backward pass, since another rank may have started an unexpected one."""


def run_program(
    capture: Capture,
    binding: Binding,
    program: Program,
    replan: Replan,
    started: Callable[[Run], None],
    encore: Encore,
    accumulated: Collection[int] | None = None,
    pool: Pool | None = None,
) -> Any:
    """Do what the captured forward does. `started` is given the run, once that has ended.

    `accumulated` is for a split backward, which asks for the inputs' gradients first and keeps the
    graph for the weights'. That first call then does all the work, and adds to the `grad` of the
    inputs at these positions, which autograd is not shown.
    """
    step = Run(capture, binding.sizes, program, replan, encore)
    step.pool = pool
    groups = [sorted(segment.gradients) for segment in program.backward]
    # A slot that the expected backward does not reach may be reached by another.
    earlier = {slot for group in groups[:-1] for slot in group}
    groups[-1] = [slot for slot in range(len(program.slot_inputs)) if slot not in earlier]
    if accumulated is not None:
        slots = dict(enumerate(program.slot_inputs))
        step.owners = {slot: binding.tensors[at] for slot, at in slots.items() if at in accumulated}
        groups = [[slot for slot in slots if slot not in step.owners]]
    token = torch.empty(0, device=capture.device)
    for group in reversed(groups):
        inputs = (binding.tensors[program.slot_inputs[slot]] for slot in group)
        token = _Link.apply(step, group, group is groups[-1], token, *inputs)
    *outputs, _ = _Head.apply(step, list(binding.tensors), capture.differentiable_outputs, token)
    places = capture.placements.outputs
    if places:
        pairs = zip(outputs, capture.joint(program.seeds).outputs, strict=True)
        outputs = [
            dtensors.wrap_differentiably(x, places[n]) if n in places else x for x, n in pairs
        ]
    returned = capture.result(binding, outputs)
    step.check_python_state = capture.late_guard(binding)
    started(step)
    return returned


class Run:
    """One forward pass, and the backward passes that follow from it."""

    def __init__(
        self,
        capture: Capture,
        sizes: Sizes,
        program: Program,
        replan: Replan,
        encore: Encore,
    ) -> None:
        self._encore: Encore | None = encore
        self._outputs: list[Gradient] = []
        self._symbols, self._sizes = capture.symbols, sizes
        self._program, self._replan = program, replan
        self.on_backward: Callable[[], None] = lambda: None
        self.pool: Pool | None = None
        self._places = capture.placements.gradients
        self.check_python_state: Callable[[], None] | None = None
        self.owners: dict[int, torch.Tensor] | None = None
        """In a split backward, the parameter that each slot's gradient is added to."""
        self._state: dict[str, Any] = {}
        self._wrappers: dict[str, torch.Tensor] = {}
        """The DTensors among the inputs, which count the writes to their local tensors."""
        self._versions: dict[str, int] = {}
        self._base: frozenset[str] = frozenset()
        """The entries of the state that every backward pass needs."""
        self._passes = 0
        self._segments: Iterator[Segment] = iter(())
        self._pending: set[int] = set()
        self._ready: dict[int, torch.Tensor] = {}

    def forward(
        self, inputs: Sequence[torch.Tensor], differentiable: Sequence[bool]
    ) -> tuple[torch.Tensor, ...]:
        program = self._program
        given = dict(zip(program.inputs, inputs, strict=True))
        state = {name: dtensors.local(x).detach() for name, x in given.items()}
        self._wrappers = {name: x for name, x in given.items() if dtensors.is_distributed(x)}
        self._versions = {name: compat.version(x) for name, x in (state | self._wrappers).items()}
        self._state = {**state, **program.generators, **self._symbols.arguments(self._sizes)}
        self._state[POOL] = self.pool
        self._state[SYMBOLS] = [value for _, value in self._sizes.values]
        with compat.no_autocast():
            outputs = program.forward.module.forward(self._state)
        for name in program.lasting | program.written:
            self._versions[name] = compat.version(self._versioned(name))
        self._base = frozenset(self._state) - program.kept | program.lasting
        pairs = zip(outputs, differentiable, strict=True)
        self._outputs = [output if is_needed else None for output, is_needed in pairs]
        # Detached, because autograd forbids changing in place a view that a function returns.
        return tuple(output.detach() for output in outputs)

    def begin_backward(
        self, gradients: Sequence[Gradient], anchor: Callable[[], torch.Tensor]
    ) -> None:
        if not self._state and self._base:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Specify retain_graph=True in the earlier call."
            )
        if self.check_python_state is not None:
            self.check_python_state()
        if self._encore is not None and (torch.is_grad_enabled() or self._encore.has_run):
            return self._begin_second_order(self._encore, gradients, anchor)
        self.on_backward()
        gradients = [None if g is None else dtensors.local(g) for g in gradients]
        if self._symbols.specs:
            gradients = [_without_gaps(gradient) for gradient in gradients]
        kept = self._program.lasting if self._passes else self._program.kept
        with sampling.beside(lambda: self.held_bytes(gradients)):
            program = self._replan(Seeds.of(gradients), kept)
        if self._passes or program is not self._program:
            self._end_copies()
            wanted = self._base | program.kept
            self._state = {name: held for name, held in self._state.items() if name in wanted}
            self._state.update(dict(program.generators) | self._symbols.arguments(self._sizes))
        for name in program.watched:
            if compat.version(self._versioned(name)) != self._versions[name]:
                raise modified_error(self._versioned(name), self._versions[name])
        self._passes += 1
        for index, name in program.tangents.items():
            self._state[name] = gradients[index].detach()  # type: ignore[union-attr]
        self._segments = iter(program.backward)
        self._pending = {p for segment in program.backward for p in segment.gradients}
        self._ready = {}
        return None

    def _begin_second_order(
        self, encore: Encore, gradients: Sequence[Gradient], anchor: Callable[[], torch.Tensor]
    ) -> None:
        if not encore.has_run:
            self.shed()
            encore.run(self._outputs)
        found = dict(enumerate(encore.differentiate(gradients, anchor)))
        totals = {slot: found.pop(at, None) for slot, at in enumerate(self._program.slot_inputs)}
        self._ready = {slot: total for slot, total in totals.items() if total is not None}
        self._segments, self._pending = iter(()), set()

    def gradients(self, group: Sequence[int], last: bool) -> list[Gradient]:
        with compat.no_autocast():
            while last or not self._pending.isdisjoint(group):
                segment = next(self._segments, None)
                if segment is None:
                    break
                self._take(segment.gradients, segment.module.forward(self._state))
        if last and (self.owners is not None or not compat.backward_retains_graph()):
            self._state, self._outputs, self.check_python_state, self._encore = {}, [], None, None
        return [self._ready.pop(slot, None) for slot in group]

    def _take(self, slots: Sequence[int], made: Sequence[torch.Tensor]) -> None:
        self._pending.difference_update(slots)
        for slot, gradient in zip(slots, made, strict=True):
            place = self._places.get(self._program.slot_inputs[slot])
            gradient = gradient if place is None else dtensors.wrap(gradient, place)
            owner = self.owners.get(slot) if self.owners else None
            if owner is None:
                self._ready[slot] = gradient
            elif owner.grad is None:
                owner.grad = gradient
            else:
                owner.grad += gradient

    def shed(self) -> int:
        """Let go of all that the backward can recompute, and say how many bytes that is."""
        held = self.held_bytes()
        if not self._passes:
            self._end_copies()
            self._state = {name: self._state[name] for name in self._base}
            self._passes = 1
        return held - self.held_bytes()

    def held_bytes(self, gradients: Sequence[Gradient] = ()) -> int:
        inputs = set(self._program.inputs)
        own = [held for name, held in self._state.items() if name not in inputs]
        storages = (tensor.untyped_storage() for tensor in leaves([own, gradients], torch.Tensor))
        return sum({id(storage): storage.nbytes() for storage in storages}.values())

    def _end_copies(self) -> None:
        """Whatever was offloaded stays so, for any backward pass to fetch."""
        for name in self._program.parked:
            self._state[parcel_of(name)].drop()

    def _versioned(self, name: str) -> torch.Tensor:
        return self._wrappers[name] if name in self._wrappers else self._state[name]


def _without_gaps(gradient: Gradient) -> Gradient:
    """The gaps in a slice of a larger gradient would differ at every size, so they are closed."""
    has_gaps = gradient is not None and Layout.of(Spec.of(gradient)).strides is not None
    return gradient.clone() if gradient is not None and has_gaps else gradient


class _Link(torch.autograd.Function):
    """Owns some of the inputs, and runs the backward until their gradients are ready."""

    @staticmethod
    def forward(
        ctx: Any,
        step: Run,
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
        step: Run,
        inputs: list[torch.Tensor],
        differentiable: Sequence[bool],
        token: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        outputs, anchor = step.forward(inputs, differentiable), token.new_empty(0)
        ctx.save_for_backward(anchor)
        ctx.step, ctx.device = step, token.device
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, needed in pairs if not needed))
        return *outputs, anchor

    @staticmethod
    def backward(ctx: Any, *gradients: Gradient) -> tuple[Gradient, ...]:
        ctx.step.begin_backward(gradients[:-1], lambda: ctx.saved_tensors[0])
        return None, None, None, torch.empty(0, device=ctx.device)
