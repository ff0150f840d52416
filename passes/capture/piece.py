"""A piece: the calls that a stream has recorded between two cuts, and how to make them again.

A piece is plain data. Replayed on tensors without data it gives a graph, and replayed on real ones
it does what the user's Python would have done.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autoremat import compat
from autoremat.compat import dtensors, streaming
from autoremat.ir.spec import Layout, Spec, leaves
from autoremat.values.errors import Origin

Ref = int
"""Names a tensor in a piece. Results count up from 0, and inputs down from -1."""

_outlines: dict[object, int] = {}


def outline_number(description: object) -> int:
    """A small number that is the same for equal descriptions, and quick to compare."""
    return _outlines.setdefault(description, len(_outlines))


@dataclass(frozen=True, eq=False)
class Kind:
    """All that a call can learn of a tensor without its data. `kind_of` makes each only once."""

    spec: Spec
    requires_grad: bool
    is_leaf: bool
    place: dtensors.Placed | None
    """Given for a DTensor, whose `spec` is that of its local tensor."""
    is_weight: bool
    grad_dtype: torch.dtype | None
    """Given if a leaf's gradient has another type than the leaf."""
    is_hooked: bool
    is_literal: bool
    """Whether the stream has made it at once for its calls, so that it counts in their budget."""
    is_parked: bool

    @functools.cached_property
    def outline(self) -> int:
        """Equal for kinds that differ only in their sizes."""
        spec, layout = self.spec, Layout.of(self.spec)
        order = layout.order, layout.expanded, layout.strides is None, len(spec.shape)
        traits = [getattr(self, name) for name in self.__dataclass_fields__ if name != "spec"]
        return outline_number((order, spec._replace(shape=(), stride=()), *traits))

    @functools.cached_property
    def size(self) -> torch.Size:
        return torch.Size(self.spec.shape)

    @functools.cached_property
    def empty(self) -> Callable[[type], Any]:
        """Makes a tensor of this kind and of a given class, without data."""
        return streaming.tensor_maker(self.spec, self.requires_grad)

    def but(self, **changes: Any) -> Kind:
        return kind_of(*(changes.get(n, getattr(self, n)) for n in self.__dataclass_fields__))


_kinds: weakref.WeakValueDictionary[tuple[Any, ...], Kind] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=1 << 10)
def kind_of(*fields: Any) -> Kind:
    return _kinds.get(fields) or _kinds.setdefault(fields, Kind(*fields))


def plain_kind(spec: Spec) -> Kind:
    """Of a tensor that needs no gradient."""
    return kind_of(spec, False, True, None, False, None, False, False, False)


class Slot:
    """Stands in a call's arguments for something that each step supplies."""


TENSOR, EXTRA = Slot(), Slot()
"""An extra is a coefficient, such as the number in `x * 0.5`, or the use of a custom function."""


class Settings(NamedTuple):
    """The switches around a call that decide what it does."""

    grad: bool
    autocast: tuple[Any, ...] = ()
    attention: tuple[Any, ...] = ()

    def apply(self) -> None:
        streaming.set_grad_enabled(self.grad)
        streaming.set_autocast(self.autocast)
        if self.attention:
            streaming.set_attention(self.attention)


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A call's arguments, with `change` applied to each that holds no others."""
    kind = type(tree)
    if kind is list or kind is tuple or kind is torch.Size:
        items = [mapped(item, change) for item in tree]
        return items if kind is list else tuple(items)
    if kind is slice:
        return slice(*mapped((tree.start, tree.stop, tree.step), change))
    if kind is dict:
        return {name: mapped(item, change) for name, item in tree.items()}
    return change(tree)


@dataclass(frozen=True, eq=False)
class Signature:
    """A function, its arguments without their data, and what it does with them."""

    func: Callable[..., Any]
    settings: Settings
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """With a `Slot` in place of each tensor and each extra."""
    operands: tuple[Kind, ...]
    returns: Any = None
    """With `TENSOR` in place of each tensor."""
    results: tuple[Kind, ...] = ()
    same: tuple[int | None, ...] = ()
    """For each result, the operand that it is, as after `add_`."""
    aliases: tuple[int | None, ...] = ()
    """For each result, the operand whose memory it shares."""
    changes: tuple[tuple[int, Kind], ...] = ()
    """The operands that are of another kind afterwards, as after `requires_grad_`."""
    writes: tuple[int, ...] = ()
    generators: tuple[torch.Generator, ...] = ()
    """Those that it draws from."""
    is_shared: bool = False
    """Whether other ranks take part."""
    chooses: bool = False
    """Whether it picks among values, as `topk` does. A second run might break a tie otherwise."""
    computes: bool = False
    """Whether it runs any kernel."""
    nbytes: int = 0
    """All that it allocates."""

    @functools.cached_property
    def is_simple(self) -> bool:
        """Whether it only returns one new tensor."""
        is_one = self.returns is TENSOR and self.same == (None,)
        return is_one and not (self.changes or self.generators)

    @functools.cached_property
    def numbers(self) -> tuple[int, ...]:
        """The whole numbers among its arguments."""
        found: list[int] = []
        mapped(self.arguments, lambda leaf: found.append(leaf) if type(leaf) is int else None)
        return tuple(found)

    @functools.cached_property
    def outline(self) -> int:
        """Equal for signatures that differ only in sizes and other whole numbers."""
        constants: list[object] = []

        def blank(leaf: Any) -> str:
            constants.append(int if type(leaf) is int else (type(leaf), constant_key(leaf)))
            return ""

        shape = repr(mapped(self.arguments, blank))
        kinds = tuple(kind.outline for kind in (*self.operands, *self.results))
        effects = self.same, self.aliases, self.writes
        return outline_number((self.func, self.settings, shape, (*constants,), kinds, effects))

    @functools.cached_property
    def fresh(self) -> tuple[Kind, ...]:
        """The results that are new tensor objects. Each gets the next `Ref`."""
        return tuple(k for k, same in zip(self.results, self.same, strict=True) if same is None)

    @functools.cached_property
    def views(self) -> tuple[tuple[int, int], ...]:
        """For each of the `fresh` results that is a view, its position and its operand's."""
        pairs = zip(self.aliases, self.same, strict=True)
        aliases = enumerate(alias for alias, same in pairs if same is None)
        return tuple((result, alias) for result, alias in aliases if alias is not None)

    def bind(
        self, tensors: Sequence[Any], extras: Iterator[Any], numbers: Iterator[Any] | None = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for a call. `numbers` take the place of its own."""
        supply = iter(tensors)

        def fill(leaf: Any) -> Any:
            if type(leaf) is Slot:
                return next(supply if leaf is TENSOR else extras)
            return next(numbers) if numbers is not None and type(leaf) is int else leaf

        return mapped(self.arguments, fill)  # type: ignore[no-any-return]


def constant_key(leaf: Any) -> object:
    """Tells 0.0 from -0.0, and finds NaN equal to itself."""
    return repr(leaf) if isinstance(leaf, float | complex) else leaf


class Site:
    """A node in the trie of all streams seen: one call, after one sequence of earlier calls."""

    __slots__ = "answers", "children", "latest", "origin", "outcomes"

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.children: dict[object, Site] = {}
        self.latest: tuple[Any, ...] | None = None
        """The call that last came after it, for the recorder to recognise."""
        self.outcomes: dict[object, Any] | None = None
        """What has been made of the pieces that end here."""
        self.answers: dict[object, Any] | None = None
        """What Python has last read from tensors here."""


class TorchCall(NamedTuple):
    """One use of a torch function."""

    signature: Signature
    operands: tuple[Ref, ...]
    first_result: Ref
    first_extra: int
    site: Site

    @property
    def results(self) -> range:
        return range(self.first_result, self.first_result + len(self.signature.fresh))

    @property
    def working_bytes(self) -> int:
        """What it allocates, with its operands that earlier calls have made."""
        pairs = zip(self.operands, self.signature.operands, strict=True)
        made = (kind.spec.extent * kind.spec.dtype.itemsize for ref, kind in pairs if ref >= 0)
        return self.signature.nbytes + sum(made)

    @property
    def reshaped(self) -> list[Ref]:
        """The operands whose shape or history it changes, other than by writing to them."""
        signature = self.signature
        return [self.operands[n] for n, _ in signature.changes if n not in signature.writes]

    @property
    def changed(self) -> list[Ref]:
        """The operands whose data, shape or history it changes."""
        changes = (n for n, _ in self.signature.changes)
        return [self.operands[n] for n in (*self.signature.writes, *changes)]


@dataclass(eq=False)
class Piece:
    """Calls in the order that Python made them, and the real tensors that they read."""

    site: Site
    """Of its last call."""
    calls: list[TorchCall] = field(default_factory=list)
    inputs: list[torch.Tensor] = field(default_factory=list)
    input_kinds: list[Kind] = field(default_factory=list)
    extras: list[Any] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """All that its calls allocate, which is more than they hold at any time."""
        return sum([call.signature.nbytes for call in self.calls])

    @property
    def has_weights(self) -> bool:
        return any(kind.is_weight for kind in self.input_kinds)

    @property
    def is_differentiable(self) -> bool:
        return any(kind.requires_grad for call in self.calls for kind in call.signature.results)

    @property
    def is_light(self) -> bool:
        """Whether it only works on the batch, and changes nothing outside itself."""
        is_light = all(_is_light(call.signature) for call in self.calls)
        return is_light and min(self.written(), default=0) >= 0

    def numbers(self) -> list[int]:
        """The sizes and strides of each input, and then the numbers of each call."""
        layouts = ((*kind.spec.shape, *kind.spec.stride) for kind in self.input_kinds)
        given = (call.signature.numbers for call in self.calls)
        return [*itertools.chain(*layouts, *given)]

    def position(self, ref: Ref) -> int:
        """Of the call that makes this result."""
        return bisect.bisect_right(self.calls, ref, key=lambda call: call.first_result) - 1

    def maker(self, ref: Ref) -> TorchCall:
        return self.calls[self.position(ref)]

    def input_values(self) -> dict[Ref, torch.Tensor]:
        pairs = enumerate(zip(self.inputs, self.input_kinds, strict=True))
        return {
            -1 - n: tensor.detach() if tensor.requires_grad > kind.requires_grad else tensor
            for n, (tensor, kind) in pairs
        }

    def storages(self) -> dict[Ref, Ref]:
        """For each result that is a view, the tensor that owns its memory."""
        owners: dict[Ref, Ref] = {}
        for call in self.calls:
            for result, operand in call.signature.views:
                ref = call.operands[operand]
                owners[call.first_result + result] = owners.get(ref, ref)
        return owners

    def written(self) -> set[Ref]:
        """The owners of the memory that its calls write to."""
        targets = [call.operands[n] for call in self.calls for n in call.signature.writes]
        owners = self.storages() if targets else {}
        return {owners.get(ref, ref) for ref in targets}

    def needed_for(self, refs: Collection[Ref], if_light: bool = False) -> list[TorchCall] | None:
        """The calls that give these tensors their present values.

        With `if_light` it is None unless they can be made once more at no cost to the step: they
        read no weight, draw nothing, and change nothing outside the piece.
        """
        owners = self.storages() if any(call.signature.writes for call in self.calls) else {}
        wanted, found = {*refs, *(owners.get(ref, ref) for ref in refs)}, []
        for call in reversed(self.calls):
            signature = call.signature
            targets = [owners.get(ref := call.operands[n], ref) for n in signature.writes]
            is_touched = any(call.operands[n] in wanted for n in signature.same if n is not None)
            if is_touched or not wanted.isdisjoint((*call.results, *targets)):
                if if_light and (min(targets, default=0) < 0 or not _is_light(signature)):
                    return None
                found.append(call)
                wanted.update(call.operands, [owners.get(ref, ref) for ref in call.operands])
        return found[::-1]


def _is_light(signature: Signature) -> bool:
    is_heavy = any(k.is_weight or k.requires_grad or k.place for k in signature.operands)
    return not (is_heavy or signature.generators or signature.is_shared)


def _local(tensor: Any) -> Any:
    """A call may have been given the local tensor of a DTensor, which has no `Ref` of its own."""
    return dtensors.local(tensor) if dtensors.is_distributed(tensor) else tensor


def _call(call: TorchCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return call.signature.func(*args, **kwargs)


def replay(
    calls: Sequence[TorchCall],
    values: dict[Ref, Any],
    extras: Sequence[Any],
    wanted: Collection[Ref],
    numbers: Iterator[Any] | None = None,
    make: Callable[[TorchCall, tuple[Any, ...], dict[str, Any]], Any] = _call,
    adopt: Mapping[Ref, Callable[[Any], Any]] | None = None,
) -> dict[Ref, Any]:
    """Make `calls` on `values`, letting go of each after its last use, and return the `wanted`.

    `make` makes one call. `adopt` has, for some results, what exchanges them for another tensor.
    """
    last = {ref: call for call in calls for ref in call.operands}
    settings = None
    with compat.no_torch_function(), torch.inference_mode(False), streaming.settings_kept():
        for call in calls:
            signature = call.signature
            if signature.settings != settings:
                (settings := signature.settings).apply()
            given = zip(call.operands, signature.operands, strict=True)
            tensors = [values[ref] if kind.place else _local(values[ref]) for ref, kind in given]
            supply = (extras[n] for n in itertools.count(call.first_extra))
            returned = make(call, *signature.bind(tensors, supply, numbers))
            pairs = zip(leaves(returned, torch.Tensor), signature.same, strict=True)
            for ref, result in zip(call.results, [r for r, s in pairs if s is None], strict=True):
                values[ref] = adopt[ref](result) if adopt and ref in adopt else result
            tensors = returned = result = pairs = None  # type: ignore[assignment]
            for ref in (*call.operands, *call.results):
                if last.get(ref, call) is call and ref not in wanted:
                    values.pop(ref, None)
    return {ref: values[ref] for ref in wanted}
