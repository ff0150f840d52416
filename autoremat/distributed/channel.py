"""How ranks agree: small messages on connections of their own, and errors raised on all of them.

The connections are gloo's, whatever the training uses. So a message never waits for a GPU, and
can never be paired with one of the model's collectives.
"""

from __future__ import annotations

import hashlib
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from autoremat import compat
from autoremat.compat import process_groups
from autoremat.values.budgets import BudgetError

T = TypeVar("T")
Ranks = tuple[int, ...]

_SLOT, _HEADER = 256, 8
"""Bytes for each rank in a first round, which is the only one unless a message is longer."""
_KEPT_TYPES = (NotImplementedError, TypeError, ValueError)

_channels: weakref.WeakKeyDictionary[Any, dict[Ranks, _Channel]] = weakref.WeakKeyDictionary()


def ranks_in(group: Any) -> Ranks:
    return tuple(sorted(dist.get_process_group_ranks(group)))


def key_for(ranks: Ranks) -> str:
    return f"autoremat/{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}"


class _Channel:
    """A gloo group of our own for a set of ranks, which exchanges byte strings."""

    def __init__(self, ranks: Ranks, timeout: Any) -> None:
        self._size, self._index = len(ranks), ranks.index(dist.get_rank())
        store = dist.PrefixStore(key_for(ranks), process_groups.store())
        # A store can outlive its process group, and still holds the old addresses then.
        generation = store.add(f"joined/{self._index}", 1)
        store = dist.PrefixStore(str(generation), store)
        self._group: Any = dist.ProcessGroupGloo(store, self._index, self._size, timeout)

    def share(self, message: bytes) -> list[bytes]:
        framed = len(message).to_bytes(_HEADER, "little") + message
        slots = self._gather(framed[:_SLOT], [_SLOT] * self._size)
        sizes = [int.from_bytes(slot[:_HEADER], "little") for slot in slots]
        if max(sizes) + _HEADER > _SLOT:
            return self._gather(message, sizes)
        return [slot[_HEADER : _HEADER + size] for slot, size in zip(slots, sizes, strict=True)]

    def _gather(self, own: bytes, sizes: Sequence[int]) -> list[bytes]:
        """A sum over Python's own memory, as an all-gather would allocate inside the budget."""
        starts = [sum(sizes[:index]) for index in range(self._size)]
        buffer, start = bytearray(sum(sizes)), starts[self._index]
        buffer[start : start + len(own)] = own
        with compat.real_tensors():
            self._group.allreduce([torch.frombuffer(buffer, dtype=torch.uint8)]).wait()
        return [bytes(buffer[at : at + size]) for at, size in zip(starts, sizes, strict=True)]


def sendable(error: Exception) -> Exception:
    """A copy that is sure to be pickled whole."""
    if isinstance(error, BudgetError):
        return BudgetError(str(error), error.minimum)
    if type(error) in _KEPT_TYPES:
        return type(error)(str(error))
    return RuntimeError(f"{type(error).__name__}: {error}")


def raise_failure(results: Mapping[int, Any], own: Exception | None = None) -> None:
    """Raise if any rank's result is an error. Of `BudgetError`s, the largest minimum suits all."""
    failures = {rank: result for rank, result in results.items() if isinstance(result, Exception)}
    if not failures:
        return
    minima = {rank: e.minimum for rank, e in failures.items() if isinstance(e, BudgetError)}
    rank = min(failures, key=lambda rank: (rank in minima, -minima.get(rank, 0), rank))
    if own is not None and (rank == dist.get_rank() or not isinstance(own, BudgetError)):
        raise own
    message = f"On rank {rank}: {failures[rank]}"
    raise BudgetError(message, minima[rank]) if rank in minima else type(failures[rank])(message)


class Peers:
    """The ranks that this one reaches through its groups. A value crosses one group at a time."""

    def __init__(self, groups: Iterable[Any] = (), others: Iterable[Ranks] = ()) -> None:
        """`others` are sets of ranks that have no process group."""
        timeouts = dict.fromkeys(others, dist.group.WORLD) | {ranks_in(g): g for g in groups}
        is_real = bool(timeouts) and dist.get_backend() != "fake"
        shared = (r for r in timeouts if len(r) > 1 and dist.get_rank() in r and is_real)
        # One order on all ranks, which takes the groups of a mesh one dimension at a time.
        self._groups = {r: timeouts[r] for r in sorted(shared, key=lambda r: (r[1] - r[0], r))}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def share(self, value: T) -> dict[int, T]:
        """Every rank's value, by rank. Those that are None are left out."""
        known = {} if value is None else {dist.get_rank(): value}
        channels = _channels.setdefault(dist.group.WORLD, {})
        for ranks, group in self._groups.items():
            try:
                if ranks not in channels:
                    channels[ranks] = _Channel(ranks, process_groups.timeout(group))
                messages = channels[ranks].share(pickle.dumps(known))
            except RuntimeError as error:
                raise RuntimeError(
                    f"autoremat lost contact with one of the ranks {list(ranks)}. It has died, or "
                    "has not made the same call within the process group's timeout. Every rank "
                    "must optimize the model and run the same steps."
                ) from error
            for message in messages:
                known |= pickle.loads(message)
        return dict(sorted(known.items()))

    def each(self, work: Callable[[], T]) -> dict[int, T]:
        """Run `work` on every rank and share its results. If it fails on one, all raise."""
        try:
            result = work()
        except Exception as error:
            self.fail(error)
        raise_failure(results := self.share(result))
        return results

    def together(self, work: Callable[[], T]) -> T:
        """As `each`, for a result that stays on this rank."""
        if not self:
            return work()
        box: list[T] = []
        self.each(lambda: box.append(work()))
        return box[0]

    def fail(self, error: Exception) -> NoReturn:
        """Raise here, and on the ranks that are in a call of `each` or `together`."""
        if self:
            raise_failure(self.share(sendable(error)), error)
        raise error
