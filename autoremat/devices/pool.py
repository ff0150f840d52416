"""Room outside a device's memory, and the storages that are offloaded there.

A pool grows to what its plans use and no further. A storage may lie in several extents, so sizes
that change from step to step leave no gaps.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from autoremat import compat
from autoremat.devices import host
from autoremat.ir.spec import Spec
from autoremat.values.budgets import BudgetError, BudgetWarning
from autoremat.values.text import format_bytes

Wait = Callable[[], object]
"""Whatever the device does after a call of this finds the copy over."""

_LEAST_BLOCK, _LARGEST_BLOCK = 1 << 24, 1 << 30
_USABLE = 0.8


class Extent(NamedTuple):
    """A range of bytes in one of an arena's blocks."""

    block: Any
    start: int
    size: int


class Arena:
    """Hands out extents of blocks that it adds as they are needed. On its own they are offsets."""

    def __init__(self) -> None:
        self.size = 0
        self._blocks: list[Extent] = []
        self._free: list[Extent] = []
        self._taken, self._lock = 0, threading.RLock()

    def room(self) -> int:
        """The most that it may add now."""
        return _LARGEST_BLOCK

    def allocate(self, nbytes: int) -> Any:
        return self.size

    def grow(self, nbytes: int) -> int:
        """Have `nbytes` free if there is room, and say how many are."""
        with self._lock:
            while (missing := nbytes - self.size + self._taken) > 0:
                size = min(missing, _LARGEST_BLOCK, self.room())
                if size < min(missing, _LEAST_BLOCK):
                    break
                self._blocks.append(Extent(self.allocate(size), 0, size))
                self._free.append(self._blocks[-1])
                self.size += size
            return self.size - self._taken

    def take(self, nbytes: int) -> list[Extent]:
        with self._lock:
            if self.grow(nbytes) < nbytes:
                raise BudgetError(
                    f"The host has no room for another {format_bytes(nbytes)} of offloaded "
                    "tensors. Let go of the outputs of earlier steps, or give offload= less.",
                    self._taken + nbytes,
                )
            self._taken += nbytes
            extents = []
            while nbytes:
                block, start, size = self._free.pop(0)
                extents.append(Extent(block, start, min(size, nbytes)))
                if size > nbytes:
                    self._free.insert(0, Extent(block, start + nbytes, size - nbytes))
                nbytes -= extents[-1].size
            return extents

    def give_back(self, extents: list[Extent]) -> None:
        with self._lock:
            self._taken -= sum(extent.size for extent in extents)
            self._free = [*self._free, *extents] if self._taken else [*self._blocks]


class Pool:
    """One model's share of an arena. On its own, only figures: a subclass carries the copies."""

    place = torch.device("cpu")
    """Of the device."""

    def __init__(
        self, capacity: int, speed: float, latency: float, arena: Arena | None = None
    ) -> None:
        self.capacity, self.speed, self.latency = capacity, speed, latency
        self.used, self._arena = 0, arena or Arena()

    def reserve(self, nbytes: int) -> bool:
        """Whether it can hold so much in all. If the host cannot, `capacity` is lowered."""
        if nbytes <= self.capacity:
            most = self.used + self._arena.grow(nbytes - self.used)
            self.capacity = most if most < nbytes else self.capacity
        return nbytes <= self.capacity

    def take(self, nbytes: int) -> list[Extent]:
        if self.used <= self.capacity < self.used + nbytes:
            warnings.warn(
                f"Offloaded tensors exceed their limit of {format_bytes(self.capacity)}, since "
                "another step of this model still has its own. Let go of that step's outputs.",
                BudgetWarning,
                stacklevel=1,
            )
        extents = self._arena.take(nbytes)
        self.used += nbytes
        return extents

    def give_back(self, extents: list[Extent]) -> None:
        self.used -= sum(extent.size for extent in extents)
        self._arena.give_back(extents)

    def copy(self, storage: torch.UntypedStorage, extents: list[Extent], is_out: bool) -> Wait:
        """Start a copy, behind all that the device has been given so far."""
        raise RuntimeError("Nothing can be offloaded from a device that is only estimated for.")

    def expect(self, nbytes: int) -> None:
        """So many bytes of weights that are in host memory will be given to `keep`."""

    def keep(self, data: torch.Tensor, owner: object) -> Extent:
        """Take in a weight's bytes while `owner` lives, with no copy if they can stay."""
        raise NotImplementedError

    def on_host(self, extent: Extent) -> torch.Tensor:
        """The very bytes that `keep` has put there."""
        raise NotImplementedError


class Parcel:
    """A storage's copy in a pool. It holds the device's memory for as long as a copy uses that."""

    def __init__(self, pool: Pool, storage: torch.UntypedStorage, spec: Spec | None = None) -> None:
        self._pool, self.spec = pool, spec
        self._nbytes, self._place = storage.nbytes(), storage.device
        self._failure: OSError | None = None
        self._held: torch.UntypedStorage | None = None
        self._wait: Wait | None = None
        self._extents: list[Extent] = []  # For `__del__`, if the pool has no room.
        self._extents = pool.take(self._nbytes)
        self._start(storage, is_out=True)

    def drop(self) -> None:
        """Wait for the copy that is under way, and let go of the device's memory.

        Finalizers call this, so a failure is raised later, to whoever wants the contents.
        """
        try:
            if self._wait is not None:
                self._wait()
        except OSError as error:
            self._failure = error.with_traceback(None)
        self._wait, self._held, self.is_coming = None, None, False

    def fetch(self) -> torch.UntypedStorage:
        """Its contents are not there before `take`."""
        self._finish()
        storage = torch.empty(self._nbytes, dtype=torch.uint8, device=self._place).untyped_storage()
        self._start(storage, is_out=False)
        return storage

    def take(self) -> torch.UntypedStorage:
        storage = self._held
        assert self.is_coming and storage is not None
        self._finish()
        return storage

    def __del__(self) -> None:
        """A step that was abandoned may have left a copy under way."""
        self.drop()
        self._pool.give_back(self._extents)

    def _finish(self) -> None:
        self.drop()
        if self._failure is not None:
            raise OSError(*self._failure.args)

    def _start(self, storage: torch.UntypedStorage, is_out: bool) -> None:
        self._held = storage
        self._wait = self._pool.copy(storage, self._extents, is_out=is_out)
        self.is_coming = not is_out


def send(pool: Pool, tensor: torch.Tensor) -> Parcel:
    return Parcel(pool, tensor.untyped_storage(), Spec.of(tensor, int(tensor.storage_offset())))


def drop(parcel: Parcel, _: torch.Tensor) -> None:
    """Generated code lets go of a tensor after its last use, which this is."""
    parcel.drop()


def take(parcel: Parcel) -> torch.Tensor:
    spec = parcel.spec
    assert spec is not None
    tensor = torch.empty(0, dtype=spec.dtype, device=spec.device)
    tensor.set_(parcel.take(), spec.offset, spec.shape, spec.stride)
    compat.set_lazy_bits(tensor, spec.conj, spec.neg)
    return tensor


def capacity(asked: int | None, free: int, what: str, owned: int = 0) -> int:
    """The ranks on one host share what is `free`, and this one has `owned` bytes already.

    A size that was `asked` for is tried: a pool finds out as it grows.
    """
    share = max(free, 0) // host.ranks()
    if asked is None:
        usable = int(_USABLE * (share + owned))
        unit = 1 << max(usable.bit_length() - 4, 0)  # So that a cached plan is found again.
        return usable // unit * unit
    if asked > share + owned:
        warnings.warn(
            f"offload= allows {format_bytes(asked)}, but this process has only "
            f"{format_bytes(share)} of {what}. Plans recompute what turns out not to fit.",
            stacklevel=1,
        )
    return asked
