"""The tape's notes: how each storage came about, in enough detail to make it again.

Notes point only backwards, so they go when the last saved tensor that needs them does.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import randomness
from autoremat.devices.pool import Parcel
from autoremat.ir.spec import leaves, substitute
from autoremat.passes.capture.exits import modified_error
from autoremat.passes.lowering.taped import Key

Storage = torch.UntypedStorage


def gone() -> None:
    """Stands for a dead weak reference."""


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or else itself."""
    base = compat.view_base(tensor)
    return tensor if base is None else base


def dense_parts(tree: Any) -> list[torch.Tensor]:
    """The dense tensors that hold the data of all the tensors in `tree`."""
    return [part for tensor in leaves(tree, torch.Tensor) for part in live.parts(tensor)]


class TapeValue:
    """One version of one storage. One that has no `node` cannot be made again."""

    __slots__ = (
        "__weakref__", "held", "is_blank", "is_exposed", "key", "link", "locks", "node", "parcel",
        "pin", "pool", "readers", "root", "savers", "size", "version",
    )  # fmt: skip

    def __init__(self, storage: Storage, size: int, pool: int) -> None:
        self.size, self.pool = size, pool
        self.link: Callable[[], Storage | None] = weakref.ref(storage)
        """Where it is in memory, if it is."""
        self.held: Storage | None = None
        self.parcel: Parcel | None = None
        """Its offloaded copy."""
        self.version: int | None = None
        """What its tensors' counter must say, or something has written to it unseen."""
        self.node: TapeNode | None = None
        self.key: Key | None = None
        self.root: fx.Node | None = None
        """In the recorder's graph."""
        self.pin: Callable[[], Pin | None] = gone
        self.readers: list[weakref.ref[TapeNode]] = []
        self.savers: list[weakref.ref[Any]] = []
        self.locks = 0
        """How many recomputations that are under way have yet to read it."""
        self.is_blank = False
        """Whether it is fresh from `empty`, and so may be filled by a kernel that is not seen."""
        self.is_exposed = False
        """Whether such a kernel can write to it at any time."""

    def disown_if_blank(self) -> None:
        """Something is about to read it, so it was filled unseen and cannot be made again."""
        if self.is_blank:
            self.node, self.is_blank = None, False


class Block(weakref.ref[Storage]):
    """A storage that is in memory, and the version that it holds."""

    __slots__ = "address", "is_counted", "nbytes", "pool", "root", "size", "tensor", "value"
    address: int
    is_counted: bool
    nbytes: int
    """Zero if it is not counted."""
    pool: int
    root: fx.Node | None
    """In the recorder's graph."""
    size: int
    """What the allocator charges for `nbytes`."""
    tensor: Callable[[], torch.Tensor | None]
    """The latest one to use it."""
    value: TapeValue | None


class Pin:
    """Holds an input that cannot be made again, for as long as a note reads it."""

    __slots__ = "__weakref__", "storage", "tensor", "version"

    def __init__(self, tensor: torch.Tensor, storage: Storage | None) -> None:
        self.tensor: torch.Tensor | None = tensor
        self.storage, self.version = storage, compat.version(tensor)

    def excuse(self, reshaped: torch.Tensor) -> None:
        """The version of `reshaped` is about to go up, with its data as it is."""
        if self.tensor is not None:
            self.version += base_of(self.tensor) is base_of(reshaped)

    def checked(self) -> Any:
        """The storage, or the tensor if that is not a dense one."""
        if self.tensor is not None and compat.version(self.tensor) != self.version:
            raise modified_error(self.tensor, self.version)
        return self.tensor if self.storage is None else self.storage


class View:
    """A tensor as a place in some storage."""

    __slots__ = "layout", "lazy_bits", "offset"

    def __init__(self, tensor: torch.Tensor) -> None:
        self.layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        self.offset, self.lazy_bits = tensor.storage_offset(), (tensor.is_conj(), tensor.is_neg())

    def on(self, storage: Storage) -> torch.Tensor:
        shape, stride, dtype, place = self.layout
        if not storage.nbytes() and shape.numel():
            raise RuntimeError(
                "A tensor's memory was freed before autoremat could recompute from it. If FSDP "
                "has done that, use a sharded parameter only in the module that gathers it."
            )
        tensor = _empty(dtype, place).data
        tensor.set_(storage, self.offset, shape, stride)
        if True in self.lazy_bits:
            compat.set_lazy_bits(tensor, *self.lazy_bits)
        return tensor

    def counter(self, tensor: torch.Tensor) -> torch.Tensor:
        """Has the version of `tensor`, which this describes, and none of its memory."""
        return compat.version_holder(tensor, _empty(*self.layout[2:]))

    def on_meta(self) -> torch.Tensor:
        return torch.empty(self.layout[0], dtype=self.layout[2], device="meta")


@functools.cache
def _empty(dtype: torch.dtype, place: torch.device) -> torch.Tensor:
    """Its `data` is a new tensor, at a fifth of the price of `torch.empty`."""
    with live.no_dispatch(), torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=place)


class Original(View):
    """A weight, which may carry attributes that a custom function reads."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self._tensor = tensor

    def on(self, storage: Storage) -> torch.Tensor:
        tensor = super().on(storage)
        vars(tensor).update(vars(self._tensor))
        return self._tensor if self._tensor.untyped_storage() is storage else tensor


class Escaped:
    """The link to a storage that Python can reach unwatched. A write there makes it gone."""

    __slots__ = "_counter", "_storage", "_version"

    def __init__(self, storage: Storage, tensor: torch.Tensor) -> None:
        self._storage, self._version = weakref.ref(storage), compat.version(tensor)
        self._counter = compat.version_holder(tensor)

    def __call__(self) -> Storage | None:
        return self._storage() if compat.version(self._counter) == self._version else None


class Argument:
    """Stands for a tensor in a note's call."""

    __slots__ = "source", "view"

    def __init__(self, source: int, view: View | None) -> None:
        self.source, self.view = source, view


class TapeNode:
    """One call of an operator."""

    __slots__ = (
        "__weakref__", "call", "cost", "draws", "inputs", "modes", "need", "number", "op",
        "outputs", "pool", "written",
    )  # fmt: skip

    def __init__(self, op: Any, number: int, cost: float, need: int, pool: int) -> None:
        self.op, self.number, self.cost, self.need, self.pool = op, number, cost, need, pool
        self.call: Any = None
        self.modes = live.foreign_modes()
        """Someone else's mode may change what an operator gives, so it sees the rerun too."""
        self.inputs: list[TapeValue | Pin] = []
        self.written: list[int] = []
        """The inputs that it overwrites. Their new versions are its first results."""
        self.outputs: dict[int, Callable[[], TapeValue | None]] = {}
        self.draws: Sequence[tuple[torch.Generator, torch.Generator]] = ()

    def read(self, tensor: torch.Tensor, value: TapeValue | None) -> int:
        """Make the tensor's data an input, and give that input's number."""
        found = value if value is None or value.node is not None else value.pin()
        if found is None:
            found = Pin(tensor, None if value is None else tensor.untyped_storage())
            if value is not None:
                value.pin = weakref.ref(found)
        if found not in self.inputs:
            self.inputs.append(found)
            if type(found) is TapeValue:
                found.readers.append(weakref.ref(self))
        return self.inputs.index(found)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The storage of each result."""

        def tensor(argument: Argument) -> Any:
            source = inputs[argument.source]
            return source if argument.view is None else argument.view.on(source)

        args, kwargs = self.call
        args = substitute(args, Argument, tensor)
        kwargs = kwargs and substitute(kwargs, Argument, tensor)
        op = live.with_dispatch(self.modes)(self.op) if self.modes else self.op
        for generator, state in self.draws:
            op = functools.partial(randomness.replay, generator, state, op)
        results = op(*args, **kwargs)
        if type(results) is torch.Tensor and not self.written:
            return [results.untyped_storage()]
        storages = (result.untyped_storage() for result in leaves(results, torch.Tensor))
        return [*(inputs[index] for index in self.written), *storages]
