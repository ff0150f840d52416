"""Adds torch calls to a piece, and hands out pending tensors for their results.

This runs for every call of every step. So a call that has been seen before costs two lookups: its
signature, which says what it returns, and its site in the trie of all streams. One that repeats the
last step's costs one comparison.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from autoremat import compat
from autoremat.compat import streaming
from autoremat.ir.spec import Probe
from autoremat.passes.capture import sources
from autoremat.passes.capture.piece import (
    EXTRA,
    TENSOR,
    Kind,
    Ref,
    Settings,
    Signature,
    Site,
    Slot,
    TorchCall,
    constant_key,
    mapped,
)
from autoremat.passes.capture.tracer import NeedsValues
from autoremat.stream import signatures
from autoremat.stream.origins import Marks, Origins
from autoremat.stream.pending import OpenPiece, Pending, Reseeded, Spare, change_kind, note_of
from autoremat.values.errors import CaptureError, Origin

_MOST_SIGNATURES = 1 << 13
"""About 2.5 KB each, and some dozens for each length."""
_MOST_KINDS = 256
_MOST_SITES = 1 << 20
_CONSTANTS = frozenset({type(None), type(...), str, torch.dtype, torch.device, torch.memory_format})
_SEQUENCES = frozenset({tuple, list, torch.Size})
_ARITHMETIC = frozenset(
    getattr(owner, spelling)
    for name in ("add", "sub", "mul", "div", "truediv")
    for spelling in (name, f"{name}_", f"__{name}__", f"__r{name}__", f"__i{name}__")
    for owner in (torch, Tensor)
    if hasattr(owner, spelling)
)
"""Their operators get a Python number just as it is given, so it can be an input of the graph."""
_ATTENTION = frozenset(
    {
        torch.nn.functional.scaled_dot_product_attention,
        torch.nn.functional.multi_head_attention_forward,
        torch.ops.aten.scaled_dot_product_attention,
        torch.ops.aten.scaled_dot_product_attention.default,
    }
)
_SPECIAL = _ARITHMETIC | _ATTENTION
_is_grad_enabled, _is_autocast_enabled = torch.is_grad_enabled, streaming.is_any_autocast_enabled


class RunsAtOnce(NeedsValues):
    """A call that is right only if it runs now, for a reason other than its operands' values."""


class OnlyReads(RunsAtOnce):
    """Such a call that writes nothing and draws nothing, and so may need no cut."""


class Memory:
    """What the streams of one model have seen."""

    def __init__(self) -> None:
        self.root, self.sites = Site(Origin()), 0
        self.signatures: dict[tuple[Any, ...], Signature | CaptureError | None] = {}
        self.functions: set[type] = set()
        """The custom functions whose forward has been recorded to its end."""
        self.unrecorded: set[type] = set()
        """Those whose backward cannot be."""
        self.apart: set[type] = set()
        """Custom functions whose calls differ from step to step, so that each starts a piece."""
        self._spare: Spare = collections.defaultdict(list)
        self.settings = compat.kernel_settings()
        self._others: dict[object, tuple[Site, dict[tuple[Any, ...], Any]]] = {}

    def new_piece(self) -> OpenPiece:
        return OpenPiece(self.root, spare=self._spare)

    def renew(self) -> None:
        """At the start of a stream. What was seen under other kernel settings is set aside."""
        if (settings := compat.kernel_settings()) != self.settings:
            self._others[self.settings] = self.root, self.signatures
            self.root, self.signatures = self._others.pop(settings, (Site(Origin()), {}))
            self.settings = settings
        if len(self._spare) > _MOST_KINDS:
            self._spare.clear()
        if len(self.signatures) > _MOST_SIGNATURES:
            self.signatures.clear()
        if self.sites > _MOST_SITES:
            self.root, self.sites = Site(Origin()), 0


class Recorder:
    """Holds the open piece. `probe` gives what measures new operators, and the device it is for."""

    def __init__(
        self,
        memory: Memory,
        origins: Origins,
        probe: Callable[[], tuple[Probe, torch.device]],
        place_of_meta: torch.device | None = None,
    ) -> None:
        self.memory, self.origins, self.probe = memory, origins, probe
        self.place_of_meta = place_of_meta
        self.piece = memory.new_piece()
        self.marks: Marks = ()
        self.origin: Origin | None = None
        """In place of the stack's, for calls that are recorded again."""
        self.branches = 0
        """How often the stream has left all known paths, after following one."""
        self._new_weights: list[int] = []
        self._queue = streaming.current_cuda_stream()

    def record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
        """The call's result. Raises `CaptureError`, with nothing recorded, if it cannot wait."""
        piece, refs = self.piece, []  # type: ignore[var-annotated]
        inputs, extras = len(piece.inputs), len(piece.extras)
        key = [func, _is_grad_enabled(), _is_autocast_enabled() and streaming.autocast_settings()]
        try:
            if func in _SPECIAL:
                args = self._prepare(func, args, key)
            self._describe(args, key, refs)
            if kwargs:
                key += kwargs
                self._describe(kwargs.values(), key, refs)
            seen = [key, refs, self.marks, self._new_weights]
            before, latest = piece.site, piece.site.latest
            if latest is not None and latest[0] == seen:  # The last step made this very call.
                _, signature, operands, piece.site, result = latest
                call = signature, operands, len(piece.made), extras, piece.site
                piece.calls.append(_new_call(TorchCall, call))
                self._new_weights.clear()
                return piece.new(result)
            signature = self.memory.signatures.get(whole := tuple(key), whole)
            if type(signature) is not Signature:
                signature = self._unusual(whole, func, args, kwargs or {}, refs, extras)
                if signature is None:
                    self._take_back(inputs, extras)
                    with compat.no_subclass_functions():
                        return func(*args, **(kwargs or {}))
            if signature.is_simple:
                seen[3] = [*self._new_weights]
                self._append(signature, refs, extras)
                operands, result = piece.calls[-1].operands, signature.results[0]
                before.latest = seen, signature, operands, piece.site, result
                return piece.new(signature.results[0])
            return self._record_any(signature, (args, kwargs), refs, inputs, extras)
        except (CaptureError, Reseeded):
            self._take_back(inputs, extras)
            raise

    def note(self, signature: Signature, tensors: Sequence[Tensor] = ()) -> None:
        """Record a call that returns nothing, and matters only to the calls around it."""
        if self.piece.calls:
            refs = [self.operand(tensor)[0] for tensor in tensors]
            self._append(signature, refs, len(self.piece.extras))

    def kind(self, tensor: Tensor) -> Kind:
        note = note_of(tensor)
        with compat.no_torch_function():
            return note[2] if note else signatures.kind_of_real(tensor, self.place_of_meta)

    def _prepare(self, func: Any, args: Sequence[Any], key: list[Any]) -> Sequence[Any]:
        if func in _ATTENTION:
            key.append(streaming.attention_settings())
        elif len(args) == 2 and type(args[1]) is float:
            return args[0], _Coefficient(args[1])
        elif len(args) == 2 and type(args[0]) is float:
            return _Coefficient(args[0]), args[1]
        return args

    def _describe(self, items: Any, key: list[Any], refs: list[Ref]) -> None:
        """Add to `key` all that the call's behaviour depends on, and to `refs` its tensors."""
        piece = self.piece
        for item in items:
            kind = type(item)
            if kind is Pending and (note := item._note)[0] is piece:
                refs.append(note[1])
                key.append(note[2])
            elif kind is int or kind in _CONSTANTS:
                key.append(item)
            elif kind in _SEQUENCES:
                key.append((kind is list, len(item), None))
                self._describe(item, key, refs)
            elif kind is Parameter or isinstance(item, Tensor):
                ref, found = self.operand(item)
                refs.append(ref)
                key.append(found)
            elif kind is bool:
                key.append((bool, item))
            elif kind is slice:
                key.append(slice)
                self._describe((item.start, item.stop, item.step), key, refs)
            elif kind is dict:
                key.append((dict, *item))
                self._describe(item.values(), key, refs)
            elif kind is _Coefficient:
                key.append(EXTRA)
                piece.extras.append(float(item))
            elif hasattr(kind, "roles"):
                key.append(item.roles)
                piece.extras.append(item)
            else:
                key.append((kind, _constant(item)))

    def operand(self, tensor: Tensor) -> tuple[Ref, Kind]:
        piece, note = self.piece, None if type(tensor) is Parameter else note_of(tensor)
        if note is not None:
            if note[0] is not piece:
                raise RunsAtOnce("uses a tensor from another thread's step")
            return note[1], note[2]
        ref = piece.refs.get(id(tensor))
        if ref is not None:
            return ref, piece.input_kinds[-1 - ref]
        with compat.no_torch_function():
            if type(tensor) is not Parameter and hasattr(type(tensor), "runs_at_once"):
                raise RunsAtOnce("uses a wide output")
            kind = signatures.kind_of_real(tensor, self.place_of_meta)
            is_own = kind.is_weight or kind.place or not streaming.has_foreign_memory(tensor)
            if not is_own:
                return self.operand(self._copy(tensor))
            piece.versions.append(compat.version(tensor))
        if id(tensor) in piece.literals:
            kind = kind.but(is_literal=True)
        ref = piece.refs[id(tensor)] = -1 - len(piece.inputs)
        piece.inputs.append(tensor)
        piece.input_kinds.append(kind)
        if kind.is_weight:
            self._new_weights.append(id(tensor))
        return ref, kind

    def _copy(self, tensor: Tensor) -> Tensor:
        """NumPy may write to its memory before the calls that read it have run."""
        _, copy = self.piece.copied.get(id(tensor), (None, None))
        if copy is None or not torch.equal(copy, tensor):
            with torch.enable_grad():
                self.piece.copied[id(tensor)] = tensor, (copy := tensor.clone())
            self.piece.literals[id(copy)] = copy
        return copy

    def _take_back(self, inputs: int, extras: int) -> None:
        piece = self.piece
        for tensor in piece.inputs[inputs:]:
            piece.refs.pop(id(tensor), None)
        del piece.inputs[inputs:], piece.input_kinds[inputs:], piece.versions[inputs:]
        del piece.extras[extras:], self._new_weights[:]

    def _unusual(
        self,
        key: tuple[Any, ...],
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        refs: list[Ref],
        extras: int,
    ) -> Signature | None:
        known = self.memory.signatures
        if key not in known:
            try:
                known[key] = self._infer(func, args, kwargs, refs, extras)
            except CaptureError as error:
                known[key] = type(error)(*error.args)  # Without its traceback.
        found = known[key]
        if isinstance(found, CaptureError):
            raise type(found)(*found.args)
        return found

    def _infer(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], refs: list[Ref], extras: int
    ) -> Signature | None:
        _check_function(func)
        piece, supply, operands = self.piece, iter(refs), []

        def blank(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return EXTRA if type(leaf) is _Coefficient or hasattr(type(leaf), "roles") else leaf
            ref, note = next(supply), note_of(leaf)
            real = None if note else piece.inputs[-1 - ref]
            operands.append((note[2] if note else piece.input_kinds[-1 - ref], real))
            return TENSOR

        arguments = mapped((tuple(args), kwargs), blank)
        settings = Settings(
            _is_grad_enabled(),
            streaming.autocast_settings() if _is_autocast_enabled() else (),
            compat.attention_settings() if func in _ATTENTION else (),
        )
        given = [_SAMPLE if type(extra) is float else extra for extra in piece.extras[extras:]]
        found = signatures.infer(func, settings, arguments, operands, given, *self.probe())
        if found is not None:  # The copy that calls read in place of such a tensor will not do.
            if any(found.operands[n].is_literal for n in found.writes):
                raise RunsAtOnce("writes to memory that NumPy shares")
            if any(found.operands[n].is_parked for n in found.writes):
                raise RunsAtOnce("writes to a parked weight")
            if any(found.operands[n].is_literal for _, n in found.views):
                raise OnlyReads("takes a view of memory that NumPy shares")
        return found

    def _record_any(
        self, signature: Signature, given: Any, refs: list[Ref], inputs: int, extras: int
    ) -> Any:
        piece, tensors = self.piece, streaming.tensors_in(given)
        for generator in signature.generators if not compat.in_cuda_graph() else ():
            with compat.no_torch_function():
                piece.note_draw(generator)
        if signature.writes and _is_grad_enabled():
            self._check_writes(signature, refs)
        if signature.changes:
            self._change_kinds(signature, tensors, refs)
        if signature.computes or signature.changes or signature.fresh:
            self._append(signature, refs, extras)
        else:
            self._take_back(inputs, extras)
        pairs = zip(signature.results, signature.same, strict=True)
        results = iter([piece.new(kind) if at is None else tensors[at] for kind, at in pairs])
        return signatures.rebuilt(signature.returns, Slot, lambda _: next(results))

    def _check_writes(self, signature: Signature, refs: list[Ref]) -> None:
        """Only a real call can add to a real tensor's history, as in Trainer's `loss *= scale`."""
        gaining = {n for n, kind in signature.changes if kind.requires_grad}
        for n in signature.writes:
            has_history = n in gaining or not signature.operands[n].is_leaf
            is_new = refs[n] < 0 and all(refs[n] not in c.operands for c in self.piece.calls)
            if has_history and is_new:
                raise RunsAtOnce("writes in place to a tensor from before a cut")

    def _change_kinds(self, signature: Signature, tensors: list[Tensor], refs: list[Ref]) -> None:
        """A write that needs a gradient gives one to all the views of that memory."""
        piece = self.piece
        gaining = [refs[n] for n, k in signature.changes if n in signature.writes and not k.is_leaf]
        owners = piece.storages() if gaining else {}
        targets = {owners.get(ref, ref) for ref in gaining}
        if min([*targets, *(refs[n] for n, _ in signature.changes)]) < 0:
            raise CaptureError(
                "changes the shape or the history of an input in place", "Change a clone."
            )
        for ref, tensor in piece.held().items() if targets else ():
            if owners.get(ref, ref) in targets:
                change_kind(tensor, self.kind(tensor).but(requires_grad=True, is_leaf=False))
        for n, kind in signature.changes:
            change_kind(tensors[n], kind)

    def _append(self, signature: Signature, refs: list[Ref], extras: int) -> None:
        piece, operands = self.piece, tuple(refs)
        key: Any = signature.outline, operands, self.marks
        if self._new_weights:  # They tell one module's calls from those of another like it.
            key, self._new_weights = (key, *self._new_weights), []
        site = piece.site.children.get(key)
        if site is None:
            if self._queue not in (None, streaming.current_cuda_stream()):
                raise CaptureError("uses more than one CUDA stream")  # By a way that has no patch.
            self.branches += bool(piece.site.children)
            self.memory.sites += 1
            site = piece.site.children[key] = Site(self.origin or self.origins.here(self.marks))
        piece.site = site
        piece.calls.append(
            _new_call(TorchCall, (signature, operands, len(piece.made), extras, site))
        )


_new_call = tuple.__new__
_SAMPLE = 0.75
"""The coefficient that a call is tried with."""


class _Coefficient(float):
    """A number that is no part of its call's signature."""


def _constant(item: Any) -> object:
    if type(item) is float:
        return constant_key(item)
    if isinstance(item, torch.Generator):
        # Its state can be read and set at any time, with no call that a stream would see.
        raise RunsAtOnce("draws from a generator of its own")
    is_value = isinstance(item, float | complex | np.generic | enum.Enum | torch.layout)
    is_ours = sources.is_ours(type(item))
    is_fixed = sources.is_fixed(type(item)) and not callable(item) and type(item).__hash__
    if not (is_value or is_ours or (is_fixed and not isinstance(item, tuple))):
        raise RunsAtOnce(f"passes a {type(item).__name__} to a torch function")
    return constant_key(item)


def _check_function(func: Any) -> None:
    module = str(getattr(func, "__module__", None) or "torch")
    if streaming.is_higher_order(func):
        raise CaptureError(f"calls {func}, which takes a function as an argument")
    if streaming.is_collective(func):
        raise RunsAtOnce("talks to other ranks")
    is_operator = isinstance(func, compat.OPERATOR_TYPES)
    if not is_operator and module.partition(".")[0] not in ("torch", "autoremat"):
        raise RunsAtOnce(f"calls {func.__name__}, which is Python of its own")
