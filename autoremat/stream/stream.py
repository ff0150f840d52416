"""The stream: a function mode under which torch calls are recorded, and run only at a cut."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoremat import compat
from autoremat.compat import streaming
from autoremat.devices import randomness
from autoremat.ir.spec import Probe
from autoremat.passes.capture.piece import Ref, TorchCall, mapped, replay
from autoremat.passes.capture.tracer import NeedsValues
from autoremat.stream.handler import Cut, FailedCall, Handler, Restart
from autoremat.stream.origins import Origins
from autoremat.stream.pending import OpenPiece, Reseeded, fill, note_of, storages_of
from autoremat.stream.recorder import Memory, Recorder
from autoremat.values.budgets import BudgetError
from autoremat.values.errors import CaptureError, Origin

Rule = Callable[["Stream", Any, Sequence[Any], dict[str, Any]], Any]
"""Makes a call that cannot simply be recorded."""

NO_INPUT = sys.maxsize

_thread = threading.local()


def current() -> Stream | None:
    """This thread's stream, if that is recording."""
    stream = getattr(_thread, "stream", None)
    return stream if stream is not None and stream.is_recording else None


def is_open() -> bool:
    """Whether this thread runs under a stream, even one that is paused or has gone to the tape."""
    return getattr(_thread, "stream", None) is not None


class Stream(TorchFunctionMode):
    """One stretch of a step's Python, such as a call of the model or a `within` block."""

    def __init__(
        self,
        memory: Memory,
        model: nn.Module,
        handler: Handler,
        rules: dict[Any, Rule],
        otherwise: Callable[[Stream, Any, Sequence[Any], dict[str, Any], NeedsValues], Any],
        place_of_meta: torch.device | None = None,
    ) -> None:
        """`rules` are by function, and `otherwise` makes the calls that turn out to need values."""
        super().__init__()
        self.handler, self._rules, self._otherwise = handler, rules, otherwise
        probe = functools.partial(_paused_probe, weakref.ref(self))
        self.recorder = Recorder(memory, Origins(model), probe, place_of_meta)
        self.is_recording, self.is_on_tape = True, False
        self.function_depth = self.own_draws = self.regions = 0
        self.restarts_in: OpenPiece | None = None
        """The piece in which a custom function has begun that would start again on the tape."""
        self.runs_updates = False
        """Whether calls like an optimizer's run at once, where nothing is pending."""
        self.watched_input = NO_INPUT
        """The handler is told when the open piece has got an input at this position."""
        self.peeks: list[tuple[int, int]] = []
        """For each, how many inputs the piece had, and the bytes that it took."""
        self.runs_on_error = True
        """Whether the recorded calls still have their effects if the user's code raises."""
        self.on_call: Rule | None = None
        """Sees each call first. It gives None, or else a list with the call's result."""
        self.on_usual_call: Rule | None = None
        """What that is, as long as the kernel settings are those that the stream began with."""
        self.as_if_cut: list[Tensor] = []
        """In an estimate, what a real step would have to keep because Python holds it at a cut."""
        self.has_cut = False
        self.uncompiled = contextlib.ExitStack()
        """Closing it lets code under `torch.compile` be compiled again."""
        self._renew()

    @property
    def piece(self) -> OpenPiece:
        return self.recorder.piece

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """On an error, pending tensors get their values where that is possible."""
        outer, _thread.stream = getattr(_thread, "stream", None), self
        try:
            with self:
                yield
        except BaseException as error:
            self.abandon(self.runs_on_error and isinstance(error, Exception) and _is_users(error))
            raise
        finally:
            _thread.stream = outer

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Meanwhile calls run as they do without a stream."""
        was_recording, self.is_recording = self.is_recording, False
        try:
            with streaming.without_mode(self):
                yield
        finally:
            self.is_recording = was_recording and not self.is_on_tape

    @contextlib.contextmanager
    def marked(self, kind: str) -> Iterator[None]:
        """The calls in it are in a region of `recompute` or `no_recompute`."""
        outer, self.regions = self.recorder.marks, self.regions + 1
        self.recorder.marks = (*outer, (kind, self.regions))
        try:
            yield
        finally:
            self.recorder.marks = outer

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not self.is_recording:
            return func(*args, **(kwargs or {}))
        if streaming.function_mode_count():
            return streaming.call_from_below(self, func, types, args, kwargs)
        rule = self._rules.get(func)
        if rule is not None:
            return rule(self, func, args, kwargs or {})
        return self.call(func, args, kwargs)

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        """Record a call, or make it in whatever other way it needs."""
        if self.on_call is not None and (done := self.on_call(self, func, args, kwargs or {})):
            return done[0]
        self.is_recording = False  # For the work of recording, which a patch must not see.
        try:
            returned = self.recorder.record(func, args, kwargs)
            if len(self.recorder.piece.inputs) > self.watched_input:
                with self.paused():
                    self.handler.run_ahead(self)
            return returned
        except Reseeded:
            failure: Exception | None = None
        except (BudgetError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failure = error.with_traceback(None)
        finally:
            self.is_recording = True
        if failure is None:
            self.cut("sets a generator")
            return (
                self.call(func, args, kwargs) if self.is_recording else func(*args, **kwargs or {})
            )
        if isinstance(failure, NeedsValues):
            return self._otherwise(self, func, args, kwargs or {}, failure)
        return self.run_on_tape(func, args, kwargs or {}, failure)

    def run_now(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
        """Cut, and make the call for real."""
        tensors = streaming.tensors_in((args, kwargs)) if torch.is_grad_enabled() else []
        with self.paused(), compat.no_torch_function():
            # Its backward makes a gradient for each, and perhaps a temporary.
            sizes = [t.numel() * t.element_size() for t in tensors if t.requires_grad]
            self.handler.expect_backward(sum(sizes) + min(sizes, default=0))
        self.cut(reason)
        returned = self.run_unplanned(func, args, kwargs)
        with self.paused(), compat.no_torch_function():
            for tensor in streaming.tensors_in(returned) if sizes and not self.is_on_tape else ():
                if tensor.grad_fn is not None:
                    self.handler.count_backward(tensor.grad_fn, sum(sizes))
        return returned

    def run_unplanned(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call on real tensors, which does not disturb those that are pending."""
        with (
            self.paused(),
            contextlib.nullcontext() if self.is_on_tape else self.handler.counting(),
        ):
            return func(*args, **kwargs)

    def run_on_tape(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], error: Exception
    ) -> Any:
        """If `error` is the user's own fault, the real call raises it again."""
        if not isinstance(error, CaptureError):
            text = f"{type(error).__name__}: {error}".partition("\n")[0]
            error = FailedCall(f"fails without real data ({text})", error)
        self.fall_back(error)
        with self.paused():
            return func(*args, **kwargs)

    def has_read(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a plan might recompute from one of these, which must then not change."""
        with self.paused(), compat.no_torch_function():
            real = storages_of([tensor for tensor in tensors if note_of(tensor) is None])
            return any(map(self.piece.computes_from, tensors)) or self.handler.reads(real)

    def as_literal(self, tensor: Tensor) -> Tensor:
        """From now on it counts in the plan of the open piece, whose calls alone will see it."""
        self.piece.literals[id(tensor)] = tensor
        with self.paused():
            self.handler.stop_counting(tensor)
        return tensor

    def peek(self, tree: Any) -> list[Any] | None:
        """In a list, `tree` with the values that its tensors have by now, if that needs no cut."""
        piece, tensors = self.piece, streaming.tensors_in(tree)
        notes = [note for note in map(note_of, tensors) if note is not None]
        if any(note[0] is not piece or note[2].requires_grad for note in notes):
            return None
        refs = {note[1] for note in notes}
        if refs and piece.has_pending_inputs:
            return None
        calls = piece.needed_for(refs, if_light=True) if refs else []
        with self.paused(), compat.no_torch_function():
            read = [piece.tensor(r) for call in calls or () for r in call.operands if r < 0]
            if calls is None or piece.writes_to([*read, *(t for t in tensors if not note_of(t))]):
                return None
            nbytes = max((call.working_bytes for call in calls), default=0)
            self.peeks.append((len(piece.inputs), nbytes))
            self.handler.make_room(nbytes)
            values = replay(calls, piece.input_values(), piece.extras, refs, make=_with_origin)
        return [mapped(tree, lambda x: values[n[1]] if (n := _note(x)) is not None else x)]

    def read(self, tree: Any) -> list[Any] | None:
        """As `peek`, for any tensors, if the handler can give their values without a cut."""
        pending = [tensor for tensor in streaming.tensors_in(tree) if note_of(tensor)]
        notes = filter(None, map(note_of, pending))
        if self.function_depth or any(n[0] is not self.piece or n[2].place for n in notes):
            return None
        with self.paused(), torch.inference_mode(False), compat.no_torch_function():
            values = self.handler.read(self, pending) if pending else None
        found = dict(zip(map(id, pending), values or (), strict=False))
        return [mapped(tree, lambda leaf: found.get(id(leaf), leaf))] if found else None

    def cut(self, reason: str, roots: Collection[Tensor] | None = None) -> None:
        """Have all recorded calls run. Without a `reason` it is the end of the stream."""
        self._split_at_new_leaves()
        if self.is_on_tape:
            return
        views = self.piece.set_views_aside() if reason and roots is None else None
        if views is not None:
            with self.paused():
                self.handler.expect_backward(2 * max(kind.spec.nbytes for kind in views.kinds))
        self._before_cut(reason)
        self.has_cut |= self.piece.has_weights
        origin = self.recorder.origins.here() if reason and self.piece.calls else Origin()
        try:
            with self.paused(), self._as_recorded():
                self.handler.run(self, Cut(reason, origin, roots))
                if views is not None:
                    views.fill()
        except CaptureError as error:
            self.piece.aside = {}
            self.fall_back(type(error)(*error.args))
        else:
            self._renew()

    def cut_after(self, tensor: Tensor, reason: str) -> None:
        """Make `tensor` real, with the calls that have used it as later parts of its history."""
        piece, ref = self.piece, note_of(tensor)[1]  # type: ignore[index]
        count = piece.last_change(ref) + 1
        if count == len(piece.calls):
            return self.cut(reason)
        rest, first, extras = piece.calls[count:], piece.calls[count].first_result, piece.extras
        values = {r: piece.tensor(r) for call in rest for r in call.operands if r < first}
        later = {r: pending for r, pending in piece.held().items() if r >= first}
        self._before_cut(None)
        piece.truncate(count)
        self.cut(reason)
        adopt = {r: functools.partial(_take_over, pending) for r, pending in later.items()}
        replay(rest, values, extras, (), make=self._call_again, adopt=adopt)
        return None

    def fall_back(self, error: CaptureError) -> None:
        """Run the recorded calls on the tape, and leave the rest of the stream to it."""
        if self.is_on_tape:
            return
        if error.origin is None:
            error.origin = self.recorder.origins.here()
            error.args = error.reason, error.fix, error.origin
        if self.restarts_in is self.piece:
            raise Restart(error)
        self._before_cut(None)
        with self.paused():
            self.handler.start_tape(self, error)
            self.is_on_tape = True
            self.uncompiled.close()
            with self._as_recorded():
                self.run_eagerly()
        self._renew()

    def run_eagerly(self) -> None:
        """Make the recorded calls one by one, as plain PyTorch would have."""
        piece = self.piece
        adopt = {ref: functools.partial(fill, tensor) for ref, tensor in piece.held().items()}
        replay(piece.calls, piece.input_values(), piece.extras, (), make=_with_origin, adopt=adopt)

    def abandon(self, runs_all: bool = False) -> None:
        """The piece gets no plan. Caches may hold its tensors, so the cheap ones are computed."""
        piece = self.piece
        piece.aside, self.as_if_cut = {}, []
        self._before_cut(None)
        with self.paused(), contextlib.suppress(Exception):
            if runs_all and not any(call.signature.is_shared for call in piece.calls):
                with self._as_recorded(), torch.autograd.graph.saved_tensors_hooks(id, _lost):
                    self.run_eagerly()
            for ref, tensor in piece.held().items():
                if note_of(tensor) and (found := self.peek(tensor)) and piece.made[ref] is tensor:
                    fill(tensor, found[0])
        self._renew()

    def _before_cut(self, reason: str | None) -> None:
        self.watched_input = NO_INPUT
        with self.paused(), compat.no_torch_function():
            self.handler.before_cut(self, reason)

    def _renew(self) -> None:
        self.piece.close()
        self.recorder.piece = self.recorder.memory.new_piece()
        self.piece.fill_now = functools.partial(_fill_from_elsewhere, weakref.ref(self))

    @contextlib.contextmanager
    def _as_recorded(self) -> Iterator[None]:
        """While the piece runs, generators and inputs are as they were when it was recorded."""
        piece = self.piece
        with contextlib.ExitStack() as stack, compat.no_torch_function():
            for tensor, kind, version in zip(
                piece.inputs, piece.input_kinds, piece.versions, strict=True
            ):
                if compat.version(tensor) != version:
                    raise RuntimeError(_CHANGED_UNSEEN)
                if kind.requires_grad > tensor.requires_grad:
                    stack.callback(tensor.requires_grad_, False)
                    tensor.requires_grad_()
            for generator, state in piece.states.items():
                if randomness.has_been_set(generator, state):
                    stack.enter_context(randomness.kept(generator))
                    randomness.set_state(generator, state)
            after = stack.pop_all()
        with after:
            yield

    def _split_at_new_leaves(self) -> None:
        """A leaf that Python still holds must get its `grad`, so it has to be an input."""
        piece = self.piece
        for ref, tensor in piece.held().items():
            kind = self.recorder.kind(tensor)
            first = piece.first_derivative(ref) if kind.requires_grad and kind.is_leaf else None
            if first is not None:
                reason = "holds a tensor that it has called requires_grad_() on"
                if first <= piece.last_change(ref):
                    return self.fall_back(CaptureError(f"{reason}, and changes it after its use"))
                self.cut_after(tensor, reason)
                return self._split_at_new_leaves()
        return None

    def _call_again(self, call: TorchCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder, func = self.recorder, call.signature.func
        if self.is_on_tape or not (call.operands or call.signature.results):
            return func(*args, **kwargs)
        marks, recorder.marks, recorder.origin = (
            recorder.marks,
            call.site.origin.marks,
            call.site.origin,
        )
        try:
            return self.call(func, args, kwargs)
        finally:
            recorder.marks, recorder.origin = marks, None


_CHANGED_UNSEEN = (
    "A tensor was changed in place by another thread or by native code, before the calls that had "
    "read it could run. Give those calls a clone."
)


def _is_users(error: BaseException) -> bool:
    is_ours = isinstance(error, BudgetError | CaptureError | MemoryError | torch.OutOfMemoryError)
    return not (is_ours or streaming.is_unseen_access(error))


def _lost(_: object) -> Tensor:
    raise RuntimeError("The step that made this tensor ended in an error, so it has no backward.")


def _note(leaf: Any) -> tuple[OpenPiece, Ref, Any] | None:
    return note_of(leaf) if isinstance(leaf, Tensor) else None


def _with_origin(call: TorchCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return call.signature.func(*args, **kwargs)
    except Exception as error:
        call.site.origin.blame(error)
        raise


def _take_over(old: Tensor, new: Tensor) -> Tensor:
    """`old` stands from now on for what `new` does, a result of a call that was recorded again."""
    note = note_of(new)
    if note is None:
        return fill(old, new)
    vars(old)["_note"], note[0].made[note[1]] = note, old
    return old


def _paused_probe(reference: weakref.ref[Stream]) -> tuple[Probe, torch.device]:
    stream = reference()
    assert stream is not None
    with stream.paused():
        return stream.handler.probe(stream)


def _fill_from_elsewhere(reference: weakref.ref[Stream]) -> None:
    """A pending tensor has been used where the mode is not on, as in another thread."""
    stream = reference()
    if stream is not None and stream.is_recording:
        stream.cut("hands a tensor to another thread")
