"""Runs a custom autograd function under a stream, whose calls are recorded like any others."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from autoremat import compat
from autoremat.compat import live, patches, streaming
from autoremat.ir.spec import leaves, substitute
from autoremat.passes.capture.exits import modified_error
from autoremat.passes.capture.functions import Gradient, Roles, attach
from autoremat.passes.capture.piece import Kind, Piece, Ref, Slot, plain_kind
from autoremat.stream.handler import Overwrite, Restart, unseen_access
from autoremat.stream.pending import note_of
from autoremat.stream.snapshot import Snapshot
from autoremat.stream.stream import Stream
from autoremat.values.errors import CaptureError

_SNAPSHOT_OBJECTS = 1000

Aside = Callable[[], Any]
"""Gives a context manager for a stream that only records, and raises where it would cut."""


@dataclass(frozen=True)
class Applied:
    """`function.apply`, as something to record."""

    function: Any
    __name__ = "apply"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function.apply(*args, **kwargs)


class _Context(FunctionCtx):
    """The `ctx` of a function's forward and backward."""

    to_save: Any = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Gradient, ...]


def apply(stream: Stream, aside: Aside, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """If its forward turns out to need the tape, it starts again there, to be one operator."""
    if function.__module__.startswith((*streaming.DISTRIBUTED_FUNCTIONS, "autoremat.")):
        # It reads no Python state, so it is one call whose Python need not run.
        return stream.call(Applied(function), args, kwargs)
    if live.is_torchs(function) or live.is_compiled(function):
        return stream.run_now(function.apply, args, kwargs, f"calls {function.__name__}")
    if stream.function_depth:
        return _recorded(stream, aside, function, args, kwargs)
    memory = stream.recorder.memory
    if function in memory.apart:
        stream.cut(f"calls {function.__name__}, which makes other calls at other sizes")
        if not stream.is_recording:
            return function.apply(*args, **kwargs)
    is_new = function not in memory.functions
    before = Snapshot((function, args, kwargs), _SNAPSHOT_OBJECTS) if is_new else None
    piece, start = stream.piece, len(stream.piece.calls)
    stream.restarts_in = piece if is_new else None
    try:
        returned = _recorded(stream, aside, function, args, kwargs)
        if function not in memory.unrecorded:
            memory.functions.add(function)
        return returned
    except Restart as restart:
        error = restart.args[0]
    except RuntimeError as failure:
        if not (streaming.is_unseen_access(failure) and stream.restarts_in is stream.piece):
            raise
        error = unseen_access(stream.recorder.origins.here())
    finally:
        stream.restarts_in = None
    assert before is not None
    before.restore()
    piece.truncate(start)
    stream.fall_back(error)
    return function.apply(*args, **kwargs)


def _recorded(stream: Stream, aside: Aside, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    is_apart = streaming.has_setup_context(function)
    if kwargs or is_apart:
        bound = inspect.signature(function.forward).bind(*[None] * (not is_apart), *args, **kwargs)
        bound.apply_defaults()
        args = bound.args[not is_apart :]
    recorder, context = stream.recorder, _Context()
    context.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
    has_history, branches = (
        torch.is_grad_enabled() and any(context.needs_input_grad),
        recorder.branches,
    )
    piece, first = stream.piece, len(stream.piece.made)
    stream.function_depth, start = stream.function_depth + 1, len(stream.piece.calls)
    try:
        with torch.no_grad():
            returned = function.forward(*args) if is_apart else function.forward(context, *args)
            if is_apart:
                function.setup_context(context, tuple(args), returned)
    finally:
        stream.function_depth -= 1
    if recorder.branches > branches and len(stream.piece.calls) - start > _LONG:
        recorder.memory.apart.add(function)
    outputs = [*returned] if isinstance(returned, tuple) else [returned]
    if has_history:
        use, tensors = _use(function, context, args, outputs, aside)
        attached = _attached(stream, use, tensors, first if stream.piece is piece else 0)
        supply = iter(attached)
        outputs = [next(supply) if isinstance(x, Tensor) else x for x in outputs]
    else:
        outputs = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in outputs]
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _attached(stream: Stream, use: Use, tensors: Sequence[Tensor], first: Ref) -> Sequence[Tensor]:
    """A backward that needs values, as Liger's loss does, runs as written between two pieces.

    `first` is the first result of the function's own forward.
    """
    if not stream.is_recording:
        return attach(use, *tensors)
    memory, roles = stream.recorder.memory, use.roles
    kept = [tensors[n] for n in (*roles.saved, *roles.attributes)]
    has_recipes = any(hasattr(type(tensor), "runs_at_once") for tensor in tensors)
    is_known = roles.function in memory.functions or roles.function in memory.unrecorded
    if not (is_known or has_recipes):
        given = [*kept, *(tensors[n] for n in roles.outputs)]
        kinds = [plain_kind(stream.recorder.kind(tensor).spec) for tensor in given]
        try:
            with stream.paused():
                stream.handler.before_cut(stream, None)
                use.record(kinds, is_rehearsal=True)
        except Exception:  # If the fault is the function's own, its real backward raises it again.
            memory.unrecorded.add(roles.function)
    if not (roles.function in memory.unrecorded or has_recipes):
        stream.restarts_in = stream.restarts_in if stream.function_depth else None
        return stream.call(attach, (use, *tensors))  # type: ignore[no-any-return]
    reason = f"calls {roles.function.__name__}, whose backward cannot be recorded"
    owners, notes = stream.piece.storages(), zip(kept, map(note_of, kept), strict=True)
    earlier = [t for t, note in notes if note is None or owners.get(note[1], note[1]) < first]
    if roles.dirty or stream.has_read(earlier):
        stream.fall_back(Overwrite(reason))  # That backward may write into what it has saved.
    stream.restarts_in = stream.restarts_in if stream.function_depth else None
    return stream.run_now(attach, (use, *tensors), {}, reason)  # type: ignore[no-any-return]


_LONG = 32
"""A function with so many calls probably loops over a size."""


@dataclass(eq=False)
class Use:
    """One call of a custom function, with a `ctx` that holds none of the step's own tensors."""

    roles: Roles = None  # type: ignore[assignment]
    context: _Context = None  # type: ignore[assignment]
    is_input: Sequence[bool] = ()
    """For each argument, whether it is a tensor."""
    is_output: Sequence[bool] = ()
    attributes: Sequence[str] = ()
    """Those of `ctx` that have a `Slot` for each such tensor."""
    weights: Sequence[tuple[Tensor, int]] = ()
    """Those that it has saved, and their versions."""
    aside: Aside = None  # type: ignore[assignment]

    def backward(self, given: Sequence[Gradient]) -> Sequence[Gradient]:
        for weight, version in self.weights:
            if compat.version(weight) != version:
                raise modified_error(weight, version)
        context, supply = copy.copy(self.context), iter(given)
        context.saved_tensors = tuple(
            next(supply) if type(x) is Slot else x for x in context.to_save
        )
        for name in self.attributes:
            setattr(context, name, substitute(getattr(context, name), Slot, lambda _: next(supply)))
        gradients = [next(supply) if is_tensor else None for is_tensor in self.is_output]
        returned = _backward_of(self.roles.function)(context, *gradients)
        returned = returned if isinstance(returned, tuple) else (returned,)
        count = len(self.is_input)
        if len(returned) < count or any(more is not None for more in returned[count:]):
            raise RuntimeError(
                f"function {self.roles.function.__name__}Backward returned an incorrect number of "
                f"gradients (expected {count}, got {len(returned)})"
            )
        return [gradient for gradient, is_so in zip(returned, self.is_input, strict=False) if is_so]

    @patches.confined
    def record(
        self, given: Sequence[Kind | None], is_rehearsal: bool
    ) -> tuple[Piece, Sequence[Ref | None]]:
        roots = (self.roles.function, vars(self.context)) if is_rehearsal else ()
        with Snapshot(roots, _SNAPSHOT_OBJECTS).undone(), self.aside() as stream:
            piece = stream.piece
            tensors = [None if kind is None else piece.given(kind) for kind in given]
            with torch.no_grad():
                results = self.backward(tensors)
            refs = [None if r is None else stream.recorder.operand(r)[0] for r in results]
            watched = piece.watch(tensors)
            del tensors, results
            if piece.held() or any(each() is not None for each in watched):
                raise CaptureError("stores a tensor")
            return piece.frozen(), refs


def _use(
    function: Any, context: _Context, args: Sequence[Any], outputs: Sequence[Any], aside: Aside
) -> tuple[Use, list[Tensor]]:
    """Takes the tensors out of `context`. Weights stay, for the sake of their attributes."""
    tensors: dict[int, Tensor] = {}

    def positions(items: Any) -> tuple[int, ...]:
        found = [tensors.setdefault(id(x), x) for x in items if isinstance(x, Tensor)]
        return tuple(map([*tensors].index, map(id, found)))

    def is_taken(item: Any) -> bool:
        return isinstance(item, Tensor) and not isinstance(item, torch.nn.Parameter)

    own = vars(context)
    saved, dirty, constant = (own.pop(name, ()) for name in _MARKED)
    names = [name for name, held in own.items() if any(map(note_of, leaves(held, Tensor)))]
    attributes = [x for name in names for x in leaves(own[name], Tensor) if is_taken(x)]
    marked = args, outputs, filter(is_taken, saved), attributes, dirty, constant
    roles = Roles(function, *map(positions, marked), context.materialize_grads)  # type: ignore[arg-type,call-arg]
    for name in names:
        own[name] = substitute(own[name], Tensor, lambda x: _TAKEN if is_taken(x) else x)
    context.to_save = [_TAKEN if is_taken(x) else x for x in saved]
    weights = [(x, compat.version(x)) for x in context.to_save if isinstance(x, Tensor)]
    is_input, is_output = ([isinstance(x, Tensor) for x in each] for each in (args, outputs))
    return Use(roles, context, is_input, is_output, names, weights, aside), [*tensors.values()]


_MARKED = "to_save", "dirty_tensors", "non_differentiable"
_TAKEN = Slot()


@functools.cache
def _has_vjp(function: Any) -> bool:
    return bool(function.vjp is not torch.autograd.Function.vjp)


def _backward_of(function: Any) -> Callable[..., Any]:
    return function.vjp if _has_vjp(function) else function.backward  # type: ignore[no-any-return]
