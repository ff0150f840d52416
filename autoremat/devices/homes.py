"""Where parked weights are kept, their way to the device, and the copies that stay there."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from autoremat import compat
from autoremat.devices.pool import Extent, Pool, Wait
from autoremat.ir.spec import Spec


class Home:
    """One weight's bytes, outside the device."""

    _on_host: Tensor | None

    def __init__(self, shelf: Pool, data: Tensor) -> None:
        self.shelf = shelf
        self._keep(data)
        self.is_lent = shelf.place != data.device
        """Whether other tensors may share its memory, and must not see a write."""
        with torch.inference_mode(False):
            self._anchor = torch.empty(0, device=shelf.place)
        """Stands for the bytes where a dispatch mode sees a fetch. Its version counts writes."""
        _homes[id(self)] = self
        shelves = residents(shelf.place).shelves
        shelves[shelf] = max(shelves.get(shelf, 0), self.extent.size)

    @property
    def on_host(self) -> Tensor:
        """For reading. It is made anew if torch has moved it to shared memory."""
        with compat.no_torch_function(), compat.real_tensors(), torch.inference_mode(False):
            if self._on_host is None or self._on_host.is_shared():
                self._on_host = self.shelf.on_host(self.extent)
                self._version = compat.version(self._on_host)
        return self._on_host

    def check(self) -> None:
        if self._on_host is not None and compat.version(self._on_host) != self._version:
            raise RuntimeError(
                "A parked weight has been changed through the result of its cpu(), which shares "
                "its memory. Load it again, and write to a clone of that result."
            )

    def values(self, spec: Spec) -> Tensor:
        """On the device, now. The tape has to see an operator that it can run again."""
        if not compat.dispatch_modes():
            return Fetch(self, spec).take()
        count = spec.extent - spec.offset
        flat = torch.ops.autoremat_parked.fetch(
            self._anchor, id(self), spec.offset, count, spec.dtype
        )
        return spec._replace(offset=0).view_of(flat)

    def write(self, spec: Spec, values: Tensor) -> None:
        with compat.real_tensors():
            if self.is_lent:
                self._keep(self.on_host.clone())
                self.is_lent = False
            spec.view_of(self.shelf.on_host(self.extent).view(spec.dtype)).copy_(values)
        torch.autograd.graph.increment_version(self._anchor)

    def _keep(self, data: Tensor) -> None:
        lease: set[None] = set()
        self.extent, self._lease = self.shelf.keep(data, lease), lease
        self._on_host = None


class Fetch:
    """A weight on its way to the device. It holds that memory for as long as the copy uses it."""

    _wait: Wait | None = None

    def __init__(self, home: Home, spec: Spec, stays: bool = False) -> None:
        home.check()
        self._home, self._spec, copies = home, spec._replace(offset=0), residents(spec.device)
        (block, start, size), itemsize = home.extent, spec.dtype.itemsize
        first, last = spec.offset * itemsize, max(spec.extent, spec.offset) * itemsize
        self._stays = stays and last - first == size
        if (found := copies.get(home)) is not None:
            self._bytes, self._stays = found[first:last], False
            return
        if self._stays:
            copies.trim(copies.limit - size)
        with torch.inference_mode(False):
            self._bytes = torch.empty(last - first, dtype=torch.uint8, device=spec.device)
        extents = [Extent(block, start + first, last - first)]
        self._wait = home.shelf.copy(self._bytes.untyped_storage(), extents, False)

    def take(self) -> Tensor:
        wait, self._wait = self._wait, None
        if wait is not None:
            wait()
        if self._stays:
            residents(self._spec.device).add(self._home, self._bytes)
        return self._spec.view_of(self._bytes.view(self._spec.dtype))

    def __del__(self) -> None:
        """A step that was abandoned may have left the copy under way."""
        if self._wait is not None:
            self._wait()


class Residents:
    """The copies that stay on one device between steps. Any can go, and is then fetched again."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[Home, Tensor] = weakref.WeakKeyDictionary()
        """The one that was used longest ago comes first."""
        self.limit = 0
        """The bytes that the running plan leaves them."""
        self.shelves: weakref.WeakKeyDictionary[Pool, int] = weakref.WeakKeyDictionary()
        """The pools that keep this device's weights, each with the bytes of its largest."""

    @property
    def largest(self) -> int:
        return max(self.shelves.values(), default=0) if self.shelves else 0

    @property
    def nbytes(self) -> int:
        return sum(home.extent.size for home in self._copies)

    def get(self, home: Home) -> Tensor | None:
        if (found := self._copies.pop(home, None)) is not None:
            self._copies[home] = found
        return found

    def add(self, home: Home, copy: Tensor) -> None:
        self._copies[home] = copy

    def allow(self, nbytes: int) -> None:
        self.limit = nbytes
        self.trim(nbytes)

    def trim(self, most: float) -> None:
        held = self.nbytes if self._copies else 0
        for home in [*self._copies] if held > most else ():
            if held > most:
                held -= len(self._copies.pop(home))


_homes: weakref.WeakValueDictionary[int, Home] = weakref.WeakValueDictionary()
_residents: dict[torch.device, Residents] = {}


def residents(place: torch.device) -> Residents:
    return _residents.get(place) or _residents.setdefault(place, Residents())


def _fetch(anchor: Tensor, home: int, offset: int, count: int, dtype: torch.dtype) -> Tensor:
    flat = Fetch(_homes[home], Spec((count,), (1,), dtype, anchor.device, offset)).take()
    return flat if residents(anchor.device).get(_homes[home]) is None else flat.clone()


_library = torch.library.Library("autoremat_parked", "DEF")
_library.define("fetch(Tensor anchor, int home, int offset, int count, ScalarType dtype) -> Tensor")
_library.impl("fetch", _fetch, "CompositeExplicitAutograd")
_library.impl("fetch", lambda x, _, __, count, dtype: x.new_empty(count, dtype=dtype), "Meta")
