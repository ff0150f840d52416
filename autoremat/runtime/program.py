"""Runs a program as part of autograd.

The backward is a chain of small autograd functions over one shared state. Each hands its
gradients over as soon as they are ready, so hooks and DDP's overlap work, and no second copy of
the gradients builds up.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import dtensors, live
from autoremat.devices import beside
from autoremat.devices.pool import Pool
from autoremat.ir.seeds import Seeds
from autoremat.ir.spec import Layout, Spec, leaves
from autoremat.passes.capture.captures import Match
from autoremat.passes.capture.exits import is_users, modified_error
from autoremat.passes.emit.rewrite import POOL, SYMBOLS, Program, Segment, parcel_of
from autoremat.runtime.second_order import Replay
from autoremat.values.errors import CaptureError

Gradient = torch.Tensor | None
Replan = Callable[["ProgramRun", Seeds, frozenset[str], Sequence[Gradient]], Program]
"""Gives a program whose backward starts from these seeds and needs only these storages. It is
asked at every backward pass, since another rank may have started an unexpected one."""


def run_program(
    step: ProgramRun, accumulated: Collection[int] | None = None, in_order: bool = False
) -> list[torch.Tensor]:
    """Run a program's forward, and give its outputs with the backward as their history.

    `accumulated` is for a split backward, which asks for the inputs' gradients first and keeps the
    graph for the weights'. That first call then does all the work, and adds to the `grad` of the
    inputs at these positions, which autograd is not shown.

    With `in_order`, weights get their gradients one by one in plain PyTorch's order. ZeRO
    fills its buckets as they come, and ranks may have different plans.
    """
    capture, binding, program = step.match.capture, step.match.binding, step.program
    groups = [sorted(segment.gradients) for segment in program.backward]
    # A slot that the expected backward does not reach may be reached by another.
    earlier = {slot for group in groups[:-1] for slot in group}
    groups[-1] = [slot for slot in range(len(program.slot_inputs)) if slot not in earlier]
    if in_order:
        weights = capture.joint(program.seeds).arrivals
        rest = sorted({*range(len(program.slot_inputs))}.difference(weights))
        groups = [*([slot] for slot in weights), rest]
    if accumulated is not None:
        slots = dict(enumerate(program.slot_inputs))
        step.owners = {slot: binding.tensors[at] for slot, at in slots.items() if at in accumulated}
        groups = [[slot for slot in slots if slot not in step.owners]]
    token = torch.empty(0, device=capture.device)
    for group in reversed(groups):
        inputs = (binding.tensors[program.slot_inputs[slot]] for slot in group)
        token = _Link.apply(
            functools.partial(step.gradients, group, group is groups[-1]), token, *inputs
        )
    *outputs, anchor = _Head.apply(step, functools.partial(step.forward, binding.tensors), token)
    step.node = weakref.ref(anchor.grad_fn) if anchor.grad_fn else step.node
    if sum(capture.differentiable_outputs) > 1:
        outputs = [
            _Output.apply(functools.partial(step.watch, n), x) if x.requires_grad else x
            for n, x in enumerate(outputs)
        ]
    places = capture.placements.outputs
    if places:
        pairs = zip(outputs, capture.joint(program.seeds).outputs, strict=True)
        outputs = [
            dtensors.wrap_differentiably(x, places[n]) if n in places else x for x, n in pairs
        ]
    step.match = step.match.without_tensors()
    return outputs


def leads_to_saved_tensors(run: ProgramRun) -> bool:
    """Whether it has several outputs, and a history with nodes that autograd frees as it passes.

    A backward pass from one of the outputs passes all of that history, also the others' part.
    """
    seen, todo = set(), [run.node()] * (sum(run.match.capture.differentiable_outputs) > 1)
    while todo:
        if (node := todo.pop()) is not None and node not in seen and node.next_functions:
            if not is_a_program(node) and any(name.startswith("_raw_saved") for name in dir(node)):
                return True
            seen.add(node)
            todo += (following for following, _ in node.next_functions)
    return False


def is_a_program(node: Any) -> bool:
    """Whether an autograd node runs a plan, which counts its own bytes."""
    return live.function_of(node) in (_Head, _Link, _Output)


def initial_state(
    match: Match,
    program: Program,
    inputs: Sequence[torch.Tensor],
    pool: Pool | None,
    known: Collection[str],
) -> dict[str, Any]:
    """What a program's segments look up, other than its coefficients and the `known` inputs."""
    named, sizes = zip(program.inputs, inputs, strict=False), match.binding.sizes
    state: dict[str, Any] = {n: dtensors.local(x).detach() for n, x in named if n not in known}
    state |= dict(program.generators) | match.capture.symbols.arguments(sizes)
    return state | {POOL: pool, SYMBOLS: [value for _, value in sizes.values]}


class ProgramRun:
    """One forward pass of a program, and the backward passes that follow from it."""

    def __init__(
        self, match: Match, program: Program, replan: Replan, replay: Replay, pool: Pool | None
    ) -> None:
        self.match, self.program = match, program
        self._replan, self._pool = replan, pool
        self._replay: Replay | None = replay
        self._symbols, self._sizes = match.capture.symbols, match.binding.sizes
        named = zip(program.inputs, replay.piece.input_kinds, strict=False)
        self._literals = {name for name, kind in named if kind.is_literal}
        self.has_had_a_backward = False
        self.on_gradient: Callable[[torch.Tensor], None] | None = None
        self.free_up: Callable[[int], None] = lambda _: None
        """Hears what measuring an operator of an unexpected backward pass is about to take."""
        self._places = match.capture.placements.gradients
        self.owners: dict[int, torch.Tensor] | None = None
        """In a split backward, the parameter that each slot's gradient is added to."""
        self._state: dict[str, Any] = {}
        self._wrappers: dict[str, torch.Tensor] = {}
        """The DTensors among the inputs, which count the writes to their local tensors."""
        self._versions: dict[str, int] = {}
        self._base: frozenset[str] = frozenset()
        """The entries of the state that every backward pass needs."""
        self._passes = self._stages = 0
        self._segments: Iterator[Segment] = iter(())
        self._seeded: set[int] = set()
        self._freed: set[int] = set()
        """The outputs that a backward pass without `retain_graph` has passed."""
        self.node: Callable[[], Any] = lambda: None
        """The autograd node that all its outputs come from."""
        self._unreached: dict[int, list[weakref.ref[Any]]] = {}
        """For the other outputs, what lives as long as a backward pass may still start there."""
        self._is_spent = False
        """Whether it only lives on for those."""
        self._pending: set[int] = set()
        self._ready: dict[int, torch.Tensor] = {}

    @property
    def is_over(self) -> bool:
        """Whether a backward pass has freed what the forward left."""
        return self._replay is None

    def take_over(self, state: dict[str, Any], stages: int) -> None:
        """So many stages of the forward have run already, and have left `state`."""
        self._state, self._stages = dict(state), stages
        state.clear()

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        program = self.program
        given = dict(zip(program.inputs, inputs, strict=False))
        self._wrappers = {name: x for name, x in given.items() if dtensors.is_distributed(x)}
        self._state |= initial_state(self.match, program, inputs, self._pool, self._state)
        self._state |= self.match.binding.coefficients
        self._versions = {name: compat.version(self._versioned(name)) for name in given}
        with compat.no_autocast():
            for _, segment in program.stages[self._stages :]:
                segment.run(self._state)
            outputs = program.forward.run(self._state)
        for name in program.lasting | program.written:
            self._versions[name] = compat.version(self._versioned(name))
        self._base = frozenset(self._state) - program.kept | program.lasting
        # Detached, because autograd forbids changing in place a view that a function returns.
        return tuple(output.detach() for output in outputs)

    def begin_backward(
        self, gradients: Sequence[Gradient], anchor: Callable[[], torch.Tensor]
    ) -> None:
        self._seeded = {n for n, gradient in enumerate(gradients) if gradient is not None}
        self._is_spent = False
        if self._replay is None and not self._seeded:
            return None
        if self._replay is None or (self._seeded and self._seeded <= self._freed):
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Specify retain_graph=True in the earlier call."
            )
        if torch.is_grad_enabled() or self._replay.has_run:
            twice = CaptureError("is differentiated twice")
            return self._begin_replayed(self._replay, gradients, anchor, twice)
        given = [None if g is None else dtensors.local(g) for g in gradients]
        if self._symbols.specs:
            given = [_without_gaps(gradient) for gradient in given]
        seeds, kept = Seeds.of(given), None
        with beside.step(beside.Step(lambda: self.held_bytes(given), self.free_up)):
            try:
                found = self._run_functions(seeds, self._replay.piece.extras)
            except CaptureError as error:
                return self._begin_replayed(self._replay, gradients, anchor, error)
            # Planning may measure too, and so let go of what that plan starts from.
            while kept != (left := self.program.lasting if self._passes else self.program.kept):
                program, kept = self._replan(self, seeds, left, given), left
        if self._passes or program is not self.program:
            self._end_copies()
            wanted = self._base | program.kept
            self._state = {name: held for name, held in self._state.items() if name in wanted}
            self._state.update(dict(program.generators) | self._symbols.arguments(self._sizes))
        for name in program.watched.intersection(self._versions):
            if compat.version(self._versioned(name)) != self._versions[name]:
                raise modified_error(self._versioned(name), self._versions[name])
        self._passes, self.has_had_a_backward = self._passes + 1, True
        self._state |= found
        for index, name in program.tangents.items():
            self._state[name] = given[index].detach()  # type: ignore[union-attr]
        self._segments = iter(program.backward)
        self._pending = {p for segment in program.backward for p in segment.gradients}
        self._ready = {}
        return None

    def _run_functions(self, seeds: Seeds, extras: Sequence[Any]) -> dict[str, Any]:
        """Run each custom function's backward on pending tensors, and give what those read."""
        capture = self.match.capture
        capture.joint(seeds, extras)
        found: dict[str, Any] = capture.named_constants
        for script in capture.scripts(seeds):
            found |= script.check(extras[script.extra], self._sizes)
        return found

    def _begin_replayed(
        self,
        replay: Replay,
        gradients: Sequence[Gradient],
        anchor: Callable[[], torch.Tensor],
        why: CaptureError,
    ) -> None:
        if not replay.has_run:
            self.shed()
            replay.run(self.match.capture.differentiable_outputs, why)
        found = dict(enumerate(replay.differentiate(gradients, anchor)))
        totals = {slot: found.pop(at, None) for slot, at in enumerate(self.program.slot_inputs)}
        self._ready = {slot: total for slot, total in totals.items() if total is not None}
        self._segments, self._pending = iter(()), set()

    def gradients(self, group: Sequence[int], last: bool) -> list[Gradient]:
        with compat.no_autocast():
            while last or not self._pending.isdisjoint(group):
                segment = next(self._segments, None)
                if segment is None:
                    break
                self._take(segment.gradients, segment.run(self._state))
        for slot in group:
            if slot not in self._ready and self._replay is not None:
                _skip_hooks_on_none(self._replay.piece.inputs[self.program.slot_inputs[slot]])
        if last and (self.owners is not None or not compat.backward_retains_graph()):
            self._free_reached()
        return [self._ready.pop(slot, None) for slot in group]

    def watch_outputs(self, outputs: Sequence[torch.Tensor]) -> None:
        """These are the tensors that Python holds for them."""
        self.match.capture.exits.watch(outputs, self.node())
        for n in self._unreached:
            self.watch(n, outputs[n])

    def watch(self, output: int, holder: object) -> None:
        """While `holder` lives, a backward pass may start at this output, as in a GAN."""
        on_gone = functools.partial(_free_if_unwanted, weakref.ref(self))
        self._unreached.setdefault(output, []).append(weakref.ref(holder, on_gone))

    def _free_reached(self) -> None:
        """As autograd frees only the nodes that it has passed, the other outputs stay usable."""
        exits, self._is_spent = self.match.capture.exits, True
        reached = self._seeded | exits.passed_by(self._seeded)
        self._freed |= reached
        self._unreached = {n: each for n, each in self._unreached.items() if n not in reached}
        holders = (holder() for each in self._unreached.values() for holder in each)
        if self.owners is None and any(holder is not None for holder in holders):
            self._end_copies()
            self._state = {name: held for name, held in self._state.items() if name in self._base}
        else:
            self._state, self._replay = {}, None

    def _take(self, slots: Sequence[int], made: Sequence[torch.Tensor]) -> None:
        self._pending.difference_update(slots)
        for slot, gradient in zip(slots, made, strict=True):
            if self.on_gradient is not None:
                self.on_gradient(gradient)
            place = self._places.get(self.program.slot_inputs[slot])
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
        storages = {*self.storages(), *(g.untyped_storage() for g in gradients if g is not None)}
        return sum(storage.nbytes() for storage in storages)

    def storages(self) -> set[torch.UntypedStorage]:
        """Those that it has made and still holds."""
        inputs = set(self.program.inputs) - self._literals
        own = [held for name, held in self._state.items() if name not in inputs]
        return {tensor.untyped_storage() for tensor in leaves(own, torch.Tensor)}

    def reads(self, storages: Collection[torch.UntypedStorage]) -> bool:
        """Whether its backward may read one of these, and count on its being as it is now."""
        held = [held for name, held in self._state.items() if name not in self.program.written]
        return any(tensor.untyped_storage() in storages for tensor in leaves(held, torch.Tensor))

    def note_changed(self, storages: Collection[torch.UntypedStorage]) -> None:
        """These are written to with no new version, as batch norm's statistics are."""
        for name in set(self.program.inputs) - self.program.written if self._state else ():
            if name in self._versions and self._state[name].untyped_storage() in storages:
                self._versions[name] = -1

    def move_to_tape(self, why: CaptureError) -> list[torch.Tensor]:
        """From code that is on the tape: make the calls again there, while their inputs last."""
        if self._replay is None or self._replay.has_run:
            return []
        self.shed()
        return self._replay.run(self.match.capture.differentiable_outputs, why, is_on_tape=True)

    def _end_copies(self) -> None:
        """Whatever was offloaded stays so, for any backward pass to fetch."""
        for name in self.program.offloaded:
            self._state[parcel_of(name)].drop()

    def _versioned(self, name: str) -> torch.Tensor:
        return self._wrappers[name] if name in self._wrappers else self._state[name]


def _free_if_unwanted(reference: weakref.ref[ProgramRun], _: object) -> None:
    run = reference()
    if run is not None and run._is_spent and not run.is_over:
        run._free_reached()


def _skip_hooks_on_none(tensor: torch.Tensor) -> None:
    """In plain PyTorch this pass would not reach the tensor. Here its hooks would get None."""
    hooks = compat.tensor_hooks(tensor) or {}
    for key, hook in hooks.items():
        if is_users(hook) and getattr(hook, "func", None) is not _unless_none:
            hooks[key] = functools.update_wrapper(functools.partial(_unless_none, hook), hook)


def _unless_none(hook: Callable[[torch.Tensor], Any], gradient: Gradient) -> Any:
    return None if gradient is None else hook(gradient)


def _without_gaps(gradient: Gradient) -> Gradient:
    """The gaps in a slice of a larger gradient would differ at every size, so they are closed."""
    has_gaps = gradient is not None and Layout.of(Spec.of(gradient)).strides is not None
    return gradient.clone() if gradient is not None and has_gaps else gradient


class _Link(torch.autograd.Function):
    """Owns some of the inputs, and runs the backward until their gradients are ready."""

    @staticmethod
    def forward(ctx: Any, gradients: Any, token: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return token.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: torch.Tensor) -> tuple[Gradient, ...]:  # type: ignore[override]
        return None, token, *ctx.gradients()


class _Head(torch.autograd.Function):
    """Runs the forward. Its backward only takes the seeds, so that autograd lets go of them."""

    @staticmethod
    def forward(
        ctx: Any, step: ProgramRun, run: Callable[[], Any], token: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """`run` is an argument since the tape never repeats a function that is given one."""
        outputs, anchor = run(), token.new_empty(0)
        ctx.save_for_backward(anchor)
        ctx.step, ctx.device = step, token.device
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, step.match.capture.differentiable_outputs, strict=True)
        ctx.mark_non_differentiable(*(output for output, needed in pairs if not needed))
        return *outputs, anchor

    @staticmethod
    def backward(ctx: Any, *gradients: Gradient) -> tuple[Gradient, ...]:
        ctx.step.begin_backward(gradients[:-1], lambda: ctx.saved_tensors[0])
        return None, None, torch.empty(0, device=ctx.device)


class _Output(torch.autograd.Function):
    """One of several outputs. It tells how long any graph leads to it, and takes its hooks."""

    @staticmethod
    def forward(ctx: Any, watch: Callable[[object], None], output: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.holder = set()
        watch(ctx.holder)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Gradient) -> tuple[Gradient, ...]:  # type: ignore[override]
        if gradient is None and not compat.backward_retains_graph():
            ctx.holder = None  # All that leads here has been passed, and did not need it.
        return None, gradient
