"""Tensors that have sizes and no data yet, and the piece whose calls will give them some."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch

from autoremat import compat
from autoremat.compat import dtensors, live, streaming
from autoremat.devices import randomness
from autoremat.passes.capture.functions import attach
from autoremat.passes.capture.piece import Kind, Piece, Ref, TorchCall, replay

_NO_INPUT = torch.empty(0, device="meta")
_UNHELD = next(map(sys.getrefcount, [object()]))
"""The reference count that shows for an object which only one container holds."""
_MOST_SPARE = 1 << 16
_LOST = (
    "This tensor was never computed, since the step that made it ended in an error. Make it again, "
    "and clear any cache or attribute that still holds it."
)


class Reseeded(Exception):
    """A generator has been set since the piece's earlier draws, which have to run first."""


class Pending(torch.Tensor):
    """The result of a call that has been recorded and has not run. It turns into a plain tensor."""

    _note: tuple[OpenPiece, Ref, Kind]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Only where the stream's mode is not on, as in another thread."""
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _DESCRIBING:
            for tensor in streaming.tensors_in((args, kwargs)):
                if type(tensor) is Pending:
                    tensor._note[0].fill_now()
                if type(tensor) is Pending:
                    raise RuntimeError(_LOST)
        with compat.no_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(f"{func} found {streaming.NO_DATA}")

    # The most frequent questions, answered without a trip through the mode.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._note[2].size

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._note[2].spec.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._note[2].spec.device

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._note[2].size)

    def dim(self) -> int:
        return len(self._note[2].size)


_DESCRIBING = frozenset({"__get__", "size", "stride", "numel", "is_floating_point", "__len__"})


Spare = collections.defaultdict[Kind, list[Pending]]
"""Pending tensors that nothing refers to. Making one costs as much as the rest of a call."""


def _no_stream() -> None:
    """For a piece that will never run."""


class Views(NamedTuple):
    """The calls that lead from some tensors of a piece to the views of them that Python holds."""

    bases: dict[Ref, torch.Tensor]
    calls: Sequence[TorchCall]
    pending: dict[Ref, torch.Tensor]
    extras: Sequence[Any]

    @property
    def kinds(self) -> list[Kind]:
        return [call.signature.operands[0] for call in self.calls if call.operands[0] in self.bases]

    def fill(self) -> None:
        """Once the `bases` are real."""
        adopt = {ref: functools.partial(fill, tensor) for ref, tensor in self.pending.items()}
        replay(self.calls, self.bases, self.extras, (), adopt=adopt)


@dataclass(eq=False)
class OpenPiece(Piece):
    """A piece that is still being recorded, and the pending tensors that stand for its results."""

    fill_now: Callable[[], None] = _no_stream
    kinds: list[Kind] = field(default_factory=list)
    """Of each result, as it was made."""
    made: list[torch.Tensor] = field(default_factory=list)
    """The pending tensor of each result. Its reference count says whether Python holds it too."""
    spare: Spare = field(default_factory=lambda: collections.defaultdict(list))
    refs: dict[int, Ref] = field(default_factory=dict)
    """By the id of each input."""
    versions: list[int] = field(default_factory=list)
    """Of each input, when it was first used."""
    copied: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """By its id, each tensor in memory that NumPy shares, and the copy that calls read."""
    literals: dict[int, torch.Tensor] = field(default_factory=dict)
    """By their ids, the real tensors that only its calls will ever see."""
    states: dict[torch.Generator, bytes] = field(default_factory=dict)
    """Of each generator that its calls draw from, as it should be now."""
    first_states: dict[torch.Generator, bytes] = field(default_factory=dict)
    """Of those that calls have moved by running ahead of the cut, as they were before that."""
    local_parts: dict[Ref, torch.Tensor] = field(default_factory=dict)
    """Of the results that are DTensors."""

    aside: dict[Ref, torch.Tensor] = field(default_factory=dict)
    """The views that Python holds, and that are taken again once it has run."""
    has_pending_inputs: bool = False

    _reads: tuple[int, int] = -1, 0

    def new(self, kind: Kind) -> torch.Tensor:
        """A pending tensor for the next result."""
        tensor: Any
        if spare := self.spare.get(kind):
            tensor = spare.pop()
            tensor._note = self, len(self.made), kind
        else:
            tensor = self.pending(len(self.made), kind)
        self.kinds.append(kind)
        self.made.append(tensor)
        return tensor  # type: ignore[no-any-return]

    def pending(self, ref: Ref, kind: Kind) -> torch.Tensor:
        if kind.place is not None:
            local = self.pending(ref, kind.but(place=None, requires_grad=False, is_leaf=True))
            self.local_parts[ref] = local
            return self._wrapped(local, ref, kind)
        tensor: Pending = kind.empty(Pending)
        tensor._note = self, ref, kind
        return tensor

    def tensor(self, ref: Ref) -> torch.Tensor:
        """The input or the pending tensor that `ref` names, even if Python has let go of it."""
        return self.inputs[-1 - ref] if ref < 0 else self.made[ref]

    def given(self, kind: Kind) -> torch.Tensor:
        """A pending tensor that is an input, for a piece that will only be compared."""
        self.has_pending_inputs = True
        self.inputs.append(_NO_INPUT)
        self.input_kinds.append(kind)
        self.versions.append(0)
        return self.pending(-len(self.inputs), kind)

    def watch(self, tensors: Sequence[torch.Tensor | None]) -> list[weakref.ref[torch.Tensor]]:
        return [weakref.ref(tensor) for tensor in tensors if tensor is not None]

    def frozen(self) -> Piece:
        return Piece(self.site, self.calls, self.inputs, self.input_kinds, self.extras)

    def close(self) -> None:
        """Let go of the step's tensors, since a pending one that was never filled holds this."""
        self.fill_now, self.calls, self.inputs, self.extras = _no_stream, [], [], []
        made: Any = self.made
        self.made, self.local_parts = [], {}
        counts = [*map(sys.getrefcount, made[:_MOST_SPARE])]  # The slice holds each once more.
        spare, unused, count_weak = self.spare, _UNHELD + 1, weakref.getweakrefcount
        for tensor, count in zip(made, counts, strict=False):
            if count == unused and type(tensor) is Pending and not count_weak(tensor):
                attributes = tensor.__dict__
                if len(attributes) == 1:
                    spare[attributes["_note"][2]].append(tensor)
        self.copied, self.literals, self.aside = {}, {}, {}

    def truncate(self, count: int) -> None:
        """Keep only the first `count` calls, and what those use."""
        if count == len(self.calls):
            return
        first, self.calls = self.calls[count], self.calls[:count]
        self.site = self.calls[-1].site if count else self.site
        inputs = -min([0, *(ref for call in self.calls for ref in call.operands)])
        self.extras, self.made = self.extras[: first.first_extra], self.made[: first.first_result]
        self.inputs, self.input_kinds = self.inputs[:inputs], self.input_kinds[:inputs]
        self.versions = self.versions[:inputs]
        self.local_parts = {r: p for r, p in self.local_parts.items() if r < first.first_result}
        drawn = {generator for call in self.calls for generator in call.signature.generators}
        drawn.update(self.first_states)
        self.states = {g: state for g, state in self.states.items() if g in drawn}

    def note_draw(self, generator: torch.Generator) -> None:
        if generator not in self.states:
            self.states[generator] = randomness.fingerprint(generator)
        elif randomness.has_been_set(generator, self.states[generator]):
            raise Reseeded

    @contextlib.contextmanager
    def running_ahead(self, generators: Iterable[torch.Generator]) -> Iterator[None]:
        """Around calls that run before the cut and draw from these. `rewind` undoes the draws."""
        for generator in set(generators):
            self.note_draw(generator)
            self.first_states.setdefault(generator, self.states[generator])
        try:
            yield
        finally:
            self.states |= {g: randomness.fingerprint(g) for g in self.first_states}

    def rewind(self) -> None:
        while self.first_states:
            generator, state = self.first_states.popitem()
            if randomness.fingerprint(generator) == self.states[generator]:
                randomness.set_state(generator, state)
            self.states[generator] = state

    def reads_here(self) -> int:
        """Counts the reads of a value since the latest call."""
        count, reads = self._reads
        self._reads = len(self.calls), reads + 1 if count == len(self.calls) else 0
        return self._reads[1]

    def writes_to(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether a call will write to the memory of one of these real tensors."""
        written = self.written_storages() if tensors else set()
        return bool(written) and not written.isdisjoint(storages_of(tensors))

    def written_storages(self) -> set[torch.UntypedStorage]:
        """The real ones that its calls will write to."""
        return storages_of([self.tensor(ref) for ref in self.written() if ref < 0])

    def writes_to_an_alias(self) -> bool:
        """Whether it writes to an input whose memory another input shares."""
        written = {-1 - ref for ref in self.written() if ref < 0}
        storages = [storages_of([tensor]) for tensor in self.inputs] if written else []
        counts = collections.Counter(storage for each in storages for storage in each)
        return any(counts[storage] > 1 for at in written for storage in storages[at])

    def computes_from(self, tensor: torch.Tensor) -> bool:
        """Whether a call computes something else from the memory of `tensor`."""
        owners, note = self.storages(), note_of(tensor)
        refs = {owners.get(note[1], note[1])} if note else set()
        real = [self.tensor(ref) for ref in refs if ref < 0] if note else [tensor]
        if storages := storages_of(real):
            refs |= {-1 - n for n, x in enumerate(self.inputs) if storages & storages_of([x])}
        readers = (call for call in self.calls if call.signature.computes)
        return any(
            owners.get(ref, ref) in refs and n not in call.signature.writes
            for call in readers
            for n, ref in enumerate(call.operands)
        )

    def is_constant(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether they are computed from no input, as positions are."""
        refs = [note[1] if (note := note_of(tensor)) else -1 for tensor in tensors]
        calls = self.needed_for(refs) or ()
        return min([0, *refs, *(ref for call in calls for ref in call.operands)]) == 0

    def last_change(self, ref: Ref) -> int:
        """The position of the last call that makes this tensor or changes its memory."""
        owners = self.storages()
        owner = owners.get(ref, ref)
        return max(
            at
            for at, call in enumerate(self.calls)
            if ref in call.results or owner in (owners.get(r, r) for r in call.changed)
        )

    def first_derivative(self, ref: Ref) -> int | None:
        """The position of the first call through which a gradient would come to this leaf."""
        for at, call in enumerate(self.calls):
            signature = call.signature
            pairs = zip(call.operands, signature.operands, strict=True)
            is_read = any(r == ref and kind.requires_grad for r, kind in pairs)
            if is_read and any(not kind.is_leaf for kind in signature.results):
                return at
        return None

    def set_views_aside(self) -> Views | None:
        """Where Python holds several views of one tensor, have the piece return only that tensor.

        A program's outputs have no history in common, so a write to one would not reach the others.
        """
        held, makers = self.held(), dict[Ref, TorchCall]()
        for call in self.calls:
            signature = call.signature
            if signature.views and len(call.operands) == 1 and not signature.computes:
                is_plain = signature.func is not attach and not signature.operands[0].place
                makers |= dict.fromkeys(call.results if is_plain else (), call)
        groups: dict[Ref, list[Ref]] = {}
        for ref in (ref for ref, tensor in held.items() if not tensor._note[2].is_leaf):  # type: ignore[attr-defined]
            base = ref
            while base in makers and not self.kinds[base].is_leaf:
                base = makers[base].operands[0]
            groups.setdefault(base, []).append(ref)
        shared = {base: refs for base, refs in groups.items() if len(refs) > 1 or base < 0}
        self.aside = {r: held[r] for base, refs in shared.items() for r in refs if r != base}
        calls: dict[Ref, TorchCall] = {}
        for ref in self.aside:
            while ref not in shared:
                calls[makers[ref].first_result], ref = makers[ref], makers[ref].operands[0]
        steps = [call for _, call in sorted(calls.items())]
        used = {ref for call in steps for ref in (*call.operands, *call.results)}
        if not steps or any(not used.isdisjoint(call.reshaped) for call in self.calls):
            self.aside = {}
            return None
        return Views({base: self.tensor(base) for base in shared}, steps, self.aside, self.extras)

    def held(self) -> dict[Ref, torch.Tensor]:
        """The pending tensors that Python still holds."""
        are_held = map(_UNHELD.__lt__, map(sys.getrefcount, self.made))
        refs = set(itertools.compress(itertools.count(), are_held))
        parts = zip(self.local_parts, map(sys.getrefcount, self.local_parts.values()), strict=True)
        refs.update(ref for ref, count in parts if count > _UNHELD + 1)  # Its DTensor has it too.
        return {ref: self.made[ref] for ref in sorted(refs - self.aside.keys())}

    def _wrapped(self, local: torch.Tensor, ref: Ref, kind: Kind) -> torch.Tensor:
        with compat.no_torch_function():
            wrapper = dtensors.wrap(local, kind.place, kind.requires_grad)
        wrapper._note = self, ref, kind
        return wrapper  # type: ignore[no-any-return]


def storages_of(tensors: Sequence[torch.Tensor]) -> set[torch.UntypedStorage]:
    parts = (part for tensor in tensors for part in live.parts(dtensors.local(tensor)))
    return {part.untyped_storage() for part in parts}


def note_of(tensor: Any) -> tuple[OpenPiece, Ref, Kind] | None:
    """None unless it is pending."""
    return getattr(tensor, "_note", None)


def change_kind(tensor: Any, kind: Kind) -> None:
    """A call has changed its shape or its history in place."""
    piece, ref, old = tensor._note
    tensor._note = piece, ref, kind
    with compat.no_torch_function():
        if old.spec != kind.spec:
            compat.set_geometry(tensor, kind.spec.shape, kind.spec.stride, 0)
        tensor.requires_grad_(kind.requires_grad)


def fill(tensor: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Turn a pending tensor into `real`, which must not be used again."""
    del vars(tensor)["_note"]
    if dtensors.is_distributed(tensor):
        fill(dtensors.local(tensor), dtensors.local(real).detach())
    streaming.become(tensor, real)
    return tensor
