"""Counts a step's storages, drops some to stay within a bound, and brings them back.

With no guide it goes by an online rule, as in Dynamic Tensor Rematerialization (Kirisame et al.,
ICLR 2021): drop what is cheapest to get back for its size and for how long it would be gone.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence

import torch

from autoremat.compat import live
from autoremat.devices import Device
from autoremat.devices.cuda_streams import StreamOrder
from autoremat.devices.pool import Parcel, Pool
from autoremat.passes.emit.guide import Guide
from autoremat.passes.lowering.taped import MARGIN, Key
from autoremat.runtime.tape import lineage
from autoremat.runtime.tape.notes import Block, Pin, Storage, TapeNode, TapeValue, gone
from autoremat.runtime.tape.recorder import Recorder

_MOST_CANDIDATES = 64
"""The rule looks at a sample of the storages."""
_LEAN = 0.75
"""Of the root below. With all of it, a first step of a few layers peaks above checkpointing."""
_BUSY = 1 << 20
"""Added to the locks of a storage that must not be dropped at all."""


class Store:
    """The storages of one step on the tape, and which of them the tape itself holds."""

    def __init__(
        self,
        devices: Sequence[Device],
        nbytes: int,
        share: float,
        guide: Guide | None,
        host: Pool | None,
    ) -> None:
        """It stays within the larger of `nbytes` and a `share` of the peak that plain PyTorch would
        have reached so far. With neither, it holds as little as is sensible."""
        self.devices, self.guide, self._host = devices, guide, host
        self._nbytes, self._share = nbytes, share
        self.pools = {device.place: pool for pool, device in enumerate(devices)}
        self.streams = StreamOrder(self.pools)
        self._footprints = [functools.cache(device.footprint) for device in devices]
        self.blocks: dict[int, Block] = {}
        self._on_dead = functools.partial(_freed, weakref.ref(self))
        self.live = [0] * len(devices)
        """Bytes by pool."""
        self.peak = self.plain_peak = self.tick = self._moment = 0
        self.is_exact = guide is not None
        """Whether the step has had the guide's very sizes so far."""
        self.not_own: list[int] = []
        """At the start of each backward pass, the bytes that others than the tape have held."""
        self.expected_not_own: Sequence[int] = ()
        """The same of the step that the guide was made from."""
        self.has_improvised = self.has_overrun = self.in_backward = False
        self.frontier = 0
        """The number of the operator that is being run or differentiated."""
        self.working = 0
        """The most bytes that were in use and not the tape's to drop."""
        self.shed: Callable[[], Callable[[], int] | None] = gone
        """Refers to the last resort, which lets go of memory outside the tape and says how much."""
        self.recorder: Recorder | None = None
        self.nodes: dict[int, Callable[[], TapeNode | None]] = {}
        """Weakly and by tick, while there is a guide."""
        self._held: dict[TapeValue, None] = {}
        self._held_bytes = self._saved_bytes = self._saved_squares = 0
        self._spare: collections.deque[weakref.ref[TapeValue]] = collections.deque()
        """What the guide would have dropped, oldest first."""

    def track(self, storage: Storage, is_counted: bool = True) -> Block:
        block = Block(storage, self._on_dead)
        pool = self.pools.get(storage.device) if is_counted else None
        block.address, block.pool, block.root, block.value = id(storage), pool or 0, None, None
        block.nbytes = 0 if pool is None else storage.nbytes()
        block.size = 0 if pool is None else self._footprints[pool](block.nbytes)
        block.is_counted, block.tensor, self.blocks[block.address] = pool is not None, gone, block
        self.live[block.pool] += block.size
        return block

    def recount(self, block: Block, storage: Storage) -> None:
        """A write may have grown it, as `resize_` and `out=` do."""
        block.nbytes = storage.nbytes() if block.is_counted else 0
        size = self._footprints[block.pool](block.nbytes) if block.is_counted else 0
        self.live[block.pool] += size - block.size
        block.size = size

    def set_aside(self, nbytes: int, start: int, cause: str) -> None:
        """Count memory that is in no tracked storage. A plan counts it from operator `start`."""
        self.live[0] += nbytes
        if self.recorder is not None:
            self.recorder.reserve(nbytes, start, None, cause)

    def pool_of(self, place: torch.device | None) -> int:
        return self.pools.get(place, 0)  # type: ignore[arg-type]

    def hold(self, value: TapeValue, storage: Storage) -> None:
        if value.held is None:
            value.held, self._held[value] = storage, None
            self._held_bytes += value.size

    def release(self, value: TapeValue) -> None:
        if value in self._held:
            del self._held[value]
            self._held_bytes -= value.size
        if value.parcel is not None and value.held is not None:
            value.parcel.drop()
        value.held = None

    def wants(self, value: TapeValue) -> bool:
        return self.guide is not None and self.guide.wants(value.key, self._moment)

    def settle(self, value: TapeValue, storage: Storage | None) -> None:
        """Hold `value` or let go of it, as the guide and autograd's need for it say."""
        guide = self.guide
        if storage is None:
            return
        if value.locks or (guide is not None and guide.wants(value.key, self._moment)):
            self.hold(value, storage)
        elif not value.savers:
            self.release(value)
        elif guide is None or value.node is None:
            self.hold(value, storage)
        elif guide.is_strict or self.is_exact:
            self.release(value)
        else:
            self.hold(value, storage)
            self._spare.append(weakref.ref(value))

    def begin_tick(self, what: object) -> None:
        """The guide is dropped at the first call that is not the one it expects."""
        ticks = () if self.guide is None else self.guide.ticks
        if self.tick < len(ticks) and ticks[self.tick].what is what:
            follows = self.is_exact or (self.guide is not None and self.guide.is_strict)
            fetches = [*ticks[self.tick].fetches][::-1]
            for moment, maker in ticks[self.tick].reruns if follows else ():
                while fetches and fetches[-1][0] <= moment:
                    self._prefetch(fetches.pop()[1])
                self._moment = moment
                if (node := self.nodes.get(maker, gone)()) is not None:
                    self._rerun(node, set())
                    for source in node.inputs:
                        if type(source) is TapeValue and source.held is not None:
                            self.settle(source, source.link())
            while fetches:
                self._prefetch(fetches.pop()[1])
            self._moment = ticks[self.tick].moment
        elif self.guide is not None:
            self.guide, self.is_exact, self.has_improvised = None, False, True
        self.tick += 1

    def end_tick(self, what: object, made: int) -> None:
        if self.recorder is not None:
            self.recorder.tick(what, made)
        if self.guide is not None:
            tick = self.guide.ticks[self.tick - 1]
            self.is_exact &= tick.made == made
            for value in filter(None, map(self._value, tick.sends)):
                if (storage := value.link()) is not None and self._send(value, storage):
                    self.hold(value, storage)
                    self.settle(value, storage)
            for value in filter(None, map(self._value, tick.releases)):
                self.settle(value, value.link())

    def _value(self, key: Key) -> TapeValue | None:
        node = self.nodes.get(key[0], gone)()
        return node.outputs.get(key[1], gone)() if node else None

    def _send(self, value: TapeValue, storage: Storage) -> bool:
        """Whether the value has an offloaded copy now, or will have."""
        host, is_filled = self._host, not (value.is_blank or value.is_exposed)
        if value.parcel is None and host and is_filled and host.reserve(host.used + value.size):
            self.streams.enter()
            with live.no_dispatch():
                value.parcel = Parcel(host, storage)
        return value.parcel is not None

    def _prefetch(self, key: Key) -> None:
        """A copy that is under way cannot be dropped, so at other sizes it needs room to spare."""
        value = self._value(key)
        if value is not None and value.parcel is not None and value.link() is None:
            has_room = 2 * value.size + self.in_use + self.working <= self.allowed
            if self.is_exact or has_room:
                self._fetch(value, value.parcel)

    def _fetch(self, value: TapeValue, parcel: Parcel) -> None:
        if not parcel.is_coming:
            self.make_room(value.size, value.pool)
            with live.no_dispatch():
                self.track(parcel.fetch())

    def count_saved(self, value: TapeValue, sign: int) -> None:
        self._saved_bytes += sign * value.size
        self._saved_squares += max(sign, 0) * value.size**2
        if not self._saved_bytes:
            self.release_unsaved()

    def release_unsaved(self) -> None:
        for value in [value for value in list(self._held) if not value.savers and not value.locks]:
            self.release(value)

    def begin_backward(self) -> None:
        """A step with the guide's operators still differs, if Python keeps more results."""
        own = (v.size for v in list(self._held) if not (v.pool or live.is_shared(v.held)))  # type: ignore[arg-type]
        expected = self.expected_not_own[len(self.not_own) :]
        self.not_own.append(self.live[0] - sum(own))
        self.is_exact &= bool(expected) and self.not_own[-1] <= expected[0]
        self.in_backward = True

    @property
    def in_use(self) -> int:
        return self.live[0] - self._held_bytes

    def make_room(self, need: int, pool: int, *, is_guess: bool = False) -> None:
        """Drop storages until `need` more bytes fit, or there is nothing left to drop."""
        is_roomy = self.live[pool] + need + MARGIN * self.plain_peak < self._nbytes
        while (self.has_overrun or not is_roomy) and self._excess(need, pool) > 0:
            victim = self._next_spare(pool) or self._cheapest(pool)
            if victim is not None:
                sends = self._host and self._offload_seconds(victim) < lineage.seconds(victim)
                if sends and victim.held is not None:
                    self._send(victim, victim.held)
                self.release(victim)
                continue
            shed = self.shed()
            freed = 0 if shed is None else shed()
            self.live[0] -= freed
            if not freed:
                is_settled = self.in_backward or not self._share
                self.has_overrun |= is_settled and not is_guess
                break
        if not is_guess and self.live[pool] + need > self.peak:
            self.peak = self.live[pool] + need

    def note_peak(self, extra: int, pool: int) -> None:
        if self.live[pool] + extra > self.peak:
            self.peak = self.live[pool] + extra

    def before_use(self, need: int, pool: int, is_guess: bool) -> None:
        """The step itself is about to take `need` bytes, as it would in plain PyTorch."""
        extra = 0 if is_guess else need
        dropped, now = self._saved_bytes - self._held_bytes, self.live[pool] + extra
        self.plain_peak = max(self.plain_peak, now, now + dropped)
        if not (self.is_exact or self.in_backward) and 8 * extra > self.working:
            recent = itertools.islice(reversed(self._held), _MOST_CANDIDATES)
            shared = sum(value.size for value in list(recent) if not self._can_drop(value, pool))
            self.working = max(self.working, self.in_use + shared + extra)
        self.make_room(need, pool, is_guess=is_guess)

    @property
    def allowed(self) -> int:
        return max(self._nbytes, int(self._share * self.plain_peak))

    def _excess(self, need: int, pool: int) -> float:
        is_lean = not (self._nbytes or self._share)
        if not (is_lean or self.has_overrun):
            return self.live[pool] + need + MARGIN * self.plain_peak - self.allowed
        if is_lean and self.guide is not None:
            return 0
        # Of n equal storages, holding the root of n recomputes each about once. Fewer would thrash.
        over = self._held_bytes - _LEAN * math.sqrt(self._saved_squares)
        return over if is_lean else min(over, self.live[pool] + need - self.peak)

    def _next_spare(self, pool: int) -> TapeValue | None:
        while self._spare:
            value = self._spare.popleft()()
            if value is not None and self._can_drop(value, pool) and not self.wants(value):
                return value
        return None

    def _can_drop(self, value: TapeValue, pool: int) -> bool:
        held = value.held
        is_own = held is not None and value.node is not None and value.pool == pool
        return is_own and value.size > 0 and not live.is_shared(held)  # type: ignore[arg-type]

    def _cheapest(self, pool: int) -> TapeValue | None:
        held = [value for value in list(self._held) if self._can_drop(value, pool)]
        # What a recomputation is about to read goes last, unless it has made that itself.
        candidates = [v for v in held if not v.locks] or [v for v in held if 0 < v.locks < _BUSY]
        step = len(candidates) // _MOST_CANDIDATES + 1
        self.has_improvised |= bool(candidates)
        return min(candidates[self.tick % step :: step], key=self._score, default=None)

    def _score(self, value: TapeValue) -> float:
        assert value.node is not None
        distance = abs(self.frontier - value.node.number) + 1
        return min(lineage.seconds(value), self._offload_seconds(value)) / (value.size * distance)

    def _offload_seconds(self, value: TapeValue) -> float:
        """The fuller the pool, the more a place in it has to save, so that it lasts the step."""
        host = self._host
        if host is None or value.pool:
            return math.inf
        seconds, room = host.latency + value.size / host.speed, host.capacity - host.used
        if value.parcel is not None:
            return seconds
        return 2 * seconds * (host.capacity / room) ** 4 if room >= value.size else math.inf

    def bring(self, value: TapeValue) -> Storage:
        """The value's storage, recomputed if it is gone."""
        storage = value.link()
        if storage is not None:
            return storage
        if value.parcel is not None:
            self._fetch(value, value.parcel)
            storage = value.parcel.take()
            self.release(value)
            value.link = weakref.ref(storage)
            self.settle(value, storage)
            return storage
        chain = lineage.chain(value)
        waiting = [source for node in chain for source in node.inputs if type(source) is TapeValue]
        waiting = [value, *reversed(waiting)]
        for source in waiting:
            source.locks += 1
            self.settle(source, source.link())
        made: set[TapeValue] = set()
        try:
            for node in chain:
                self._rerun(node, made)
                for read in node.inputs:
                    if type(read) is TapeValue:
                        self._unlock(waiting.pop(), made)
            storage = value.link()
            assert storage is not None
            return storage
        finally:
            for source in waiting:
                self._unlock(source, made)

    def _unlock(self, value: TapeValue, made: set[TapeValue]) -> None:
        value.locks -= 1
        if value in made and value.locks == _BUSY:
            value.locks = 0
            made.remove(value)
        # With no guide, a storage that several operators read is a good place to start from again.
        is_good_start = self.guide is None and len(value.readers) > 1 and self.in_backward
        if not (value.locks or is_good_start):
            self.settle(value, value.link())

    def _rerun(self, node: TapeNode, made: set[TapeValue]) -> None:
        sources = node.inputs
        inputs = [s.checked() if type(s) is Pin else self.bring(s) for s in sources]  # type: ignore[arg-type]
        busy = [source for source in sources if type(source) is TapeValue]
        for source in busy:
            source.locks += _BUSY
        try:
            for index in node.written:
                inputs[index] = self._writable(sources[index], inputs[index])
            self.make_room(node.need, node.pool)
            results = node.run(inputs)
        finally:
            for source in busy:
                source.locks -= _BUSY
        for index, reference in node.outputs.items():
            value, storage = reference(), results[index]
            if value is None or not lineage.is_lost(value):
                continue
            if id(storage) not in self.blocks:
                self.track(storage)
            self.release(value)
            value.link = weakref.ref(storage)
            if value.locks and value not in made:
                value.locks += _BUSY
                made.add(value)
            self.settle(value, storage)

    def _writable(self, source: TapeValue | Pin, storage: Storage) -> Storage:
        """A storage with these contents that may be overwritten."""
        is_spent = type(source) is TapeValue and source.locks % _BUSY <= 1 and not source.savers
        if is_spent and not self.wants(source) and not live.is_shared(storage):  # type: ignore[arg-type]
            self.release(source)  # type: ignore[arg-type]
            source.link = gone  # type: ignore[union-attr]
            return storage
        return self.copy(storage)

    def copy(self, storage: Storage) -> Storage:
        self.make_room(storage.nbytes(), self.pool_of(storage.device))
        twin = storage.clone()
        self.track(twin)
        return twin


def _freed(owner: weakref.ref[Store], block: Block) -> None:
    """The store is held weakly, so that it goes without the garbage collector."""
    if (store := owner()) is None:
        return
    if store.blocks.get(block.address) is block:
        del store.blocks[block.address]
    store.live[block.pool] -= block.size
    if store.recorder is not None:
        store.recorder.freed(block)
