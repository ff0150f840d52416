"""The costed graph: all that the planner knows about a training step."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from autoremat.planner.constraints import Cap, Link, Move, Reserve, Window

if TYPE_CHECKING:
    import networkx as nx

MAX_OPS = 500_000
"""The largest graph accepted. A 126-layer, 405B-parameter Llama has about 14,000 operators."""

_MOST_BYTES = 1 << 50

Runs = tuple[int, ...]
"""Operator numbers in the order they run. A number that comes again is a recomputation."""
Schedule = tuple[int | Move, ...]
"""Runs, with moves among them if the problem has a link."""


def runs_of(schedule: Iterable[int | Move]) -> Runs:
    return tuple(entry for entry in schedule if not isinstance(entry, Move))


class GraphError(ValueError):
    """The costed graph is not one that can be planned."""


@dataclass(frozen=True)
class Storage:
    """One version of one allocation. What is resident before the step is not a storage."""

    size: int
    held: bool = False
    """Resident from its first run to the end of the step, as outputs and gradients are."""
    dropped: bool = False
    """Must not be resident at the boundary, so the backward pass has to recompute it."""
    pool: int = 0


@dataclass(frozen=True)
class Op:
    """An operator that allocates or computes. Views are free and do not appear."""

    name: str
    cost: float
    """Seconds for one run."""
    reads: tuple[int, ...] = ()
    makes: tuple[int, ...] = ()
    workspace: int = 0
    """Its own scratch memory."""
    recomputable: bool = True
    reuses: tuple[int, ...] = ()
    """Inputs the size of `makes[0]`. It takes over the memory of one that is not read again."""
    ordered: bool = False
    """Has an effect outside the graph, so it keeps its place among others that do."""
    pool: int = 0
    """Where its workspace is, and all that it touches if it is recomputable."""


@dataclass(frozen=True)
class Problem:
    """Operators in the order of their first run, and the storages they pass to each other."""

    ops: tuple[Op, ...]
    storages: tuple[Storage, ...]
    boundary: int = 0
    """The operator that starts the backward pass."""
    reserves: tuple[Reserve, ...] = ()
    caps: tuple[Cap, ...] = ()
    windows: tuple[Window, ...] = ()
    pools: tuple[str, ...] = ()
    """The names of the devices, if there are several. The budget holds on each."""
    link: Link | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.ops) <= MAX_OPS:
            raise GraphError(
                f"the graph has {len(self.ops):,} operators; the planner takes 1 to {MAX_OPS:,}"
            )
        if any(not 0 <= storage.size < _MOST_BYTES for storage in self.storages):
            raise GraphError("a storage's size is negative or absurdly large")
        for number, op in enumerate(self.ops):
            self._check_op(number, op)
        self._check_order()
        if not 0 <= self.boundary < len(self.ops):
            raise GraphError(f"the boundary, {self.boundary}, is not an operator")
        for storage, number in zip(self.storages, self.producer, strict=True):
            op = self.ops[number]
            if storage.dropped and (storage.held or not op.recomputable or number >= self.boundary):
                raise GraphError(f"an output of {op.name!r} is dropped but cannot be recomputed")
        if any(self.storages[storage].dropped for storage in self.ops[self.boundary].reads):
            raise GraphError("the boundary reads a storage that is dropped")
        self._check_constraints()
        self._check_link()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Cached properties are left out, since another release may define them differently."""
        vars(self).update({k: v for k, v in state.items() if k in self.__dataclass_fields__})

    @cached_property
    def producer(self) -> tuple[int, ...]:
        """For each storage, the operator that makes it."""
        makers: dict[int, int] = {}
        for number, op in enumerate(self.ops):
            for storage in op.makes:
                if storage in makers:
                    raise GraphError(f"storage {storage} is made twice, once by {op.name!r}")
                makers[storage] = number
        for storage in range(len(self.storages)):
            if storage not in makers:
                raise GraphError(f"no operator makes storage {storage}")
        return tuple(makers[storage] for storage in range(len(self.storages)))

    @cached_property
    def step_cost(self) -> float:
        """Seconds for the step with nothing recomputed."""
        return math.fsum(op.cost for op in self.ops)

    @cached_property
    def outline(self) -> bytes:
        """Equal for problems that differ only in sizes and costs, and so share their schedules."""
        ops = [(o.name, o.reads, o.makes, o.recomputable, o.reuses, o.ordered) for o in self.ops]
        flags = [(storage.held, storage.dropped) for storage in self.storages]
        return hashlib.sha256(repr((ops, flags, self.boundary, self.windows)).encode()).digest()

    def constrained(
        self,
        reserves: Iterable[Reserve] = (),
        caps: Iterable[Cap] = (),
        windows: Iterable[Window] = (),
    ) -> Problem:
        """The same problem with more constraints."""
        found = self.alike(
            reserves=(*self.reserves, *reserves),
            caps=(*self.caps, *caps),
            windows=(*self.windows, *windows),
        )
        found._check_constraints()
        found._check_link()
        return found

    def alike(self, **changes: Any) -> Problem:
        """With the same data flow and other numbers or constraints, which are not checked again."""
        found = object.__new__(Problem)
        found.__setstate__(vars(self) | changes)
        vars(found)["producer"] = self.producer
        return found

    def fits_within(self, other: Problem) -> bool:
        """Whether every schedule needs no more memory here than it does in `other`."""
        return self is other or (
            self.outline == other.outline
            and all(a.size <= b.size for a, b in zip(self.storages, other.storages, strict=True))
            and all(a.workspace <= b.workspace for a, b in zip(self.ops, other.ops, strict=True))
        )

    def dependencies(self) -> nx.DiGraph[int]:
        """The operators, with an edge from each producer to each of its readers."""
        import networkx as nx  # Half a second, which a solve does without.

        graph: nx.DiGraph[int] = nx.DiGraph()
        graph.add_nodes_from(range(len(self.ops)))
        graph.add_edges_from(
            (self.producer[storage], number)
            for number, op in enumerate(self.ops)
            for storage in op.reads
        )
        return graph

    def _check_op(self, number: int, op: Op) -> None:
        place = f"operator {number} ({op.name!r})"
        if not 0 <= op.cost < math.inf or not 0 <= op.workspace < _MOST_BYTES:
            raise GraphError(f"{place} needs a finite cost and a workspace of zero or more")
        for storage in (*op.reads, *op.makes):
            if not 0 <= storage < len(self.storages):
                raise GraphError(f"{place} names storage {storage}, which does not exist")
        if len(set(op.reads)) != len(op.reads):
            raise GraphError(f"{place} lists an input twice")
        for storage in op.reuses:
            fits = storage in op.reads and op.makes
            if not fits or self.storages[storage].size != self.storages[op.makes[0]].size:
                raise GraphError(f"{place} can only reuse an input as large as its first output")

    def _check_constraints(self) -> None:
        ops, pools = range(len(self.ops)), range(len(self.pools) or 1)
        named = [op for r in self.reserves for op in (r.start, r.stop)] + [c.op for c in self.caps]
        for window in self.windows:
            named += [*window.ops, *(op for span in window.spans for op in span)]
        if not all(op is None or op in ops for op in named):
            raise GraphError("a constraint names an operator that does not exist")
        for reserve in self.reserves:
            is_backwards = reserve.stop is not None and reserve.stop < reserve.start
            if is_backwards or not 0 <= reserve.size < _MOST_BYTES:
                raise GraphError(f"the reserve for {reserve.cause!r} has no valid span or size")
        if any(self.ops[cap.op].reuses for cap in self.caps):
            raise GraphError("an operator that has a cap cannot reuse an input")
        placed: tuple[Op | Storage | Reserve, ...] = (*self.ops, *self.storages, *self.reserves)
        if not all(each.pool in pools for each in placed):
            raise GraphError("the graph names a pool that does not exist")
        for op in self.ops if self.pools else ():
            own = (
                (*op.reads, *op.makes)
                if op.recomputable
                else (*op.reuses, *op.makes[: len(op.reuses)])
            )
            if any(self.storages[storage].pool != op.pool for storage in own):
                raise GraphError(f"{op.name!r} is recomputed or works in place across two pools")

    def _check_link(self) -> None:
        link = self.link
        if link is None:
            return
        if not (0 < link.speed < math.inf and 0 <= link.latency < math.inf and link.capacity >= 0):
            raise GraphError("the link needs a speed above zero, a latency and a capacity")
        if self.pools or self.caps:
            raise GraphError("a graph that has several pools or a cap cannot have a link")
        for storage in link.weights:
            op = self.ops[self.producer[storage]] if 0 <= storage < len(self.storages) else None
            if op is None or op.reads or len(op.makes) > 1 or storage in link.storages:
                raise GraphError(f"storage {storage} is not a weight that an operator fetches")
        for storage in link.storages:
            is_made = 0 <= storage < len(self.storages) and self.producer[storage] < self.boundary
            if not is_made or self.storages[storage].held:
                raise GraphError(
                    f"storage {storage} is not an activation, so it cannot be offloaded"
                )

    def _check_order(self) -> None:
        producer = self.producer
        for number, op in enumerate(self.ops):
            late = [storage for storage in op.reads if producer[storage] >= number]
            if not late:
                continue
            import networkx as nx

            try:
                cycle = nx.find_cycle(self.dependencies())
            except nx.NetworkXNoCycle:
                raise GraphError(
                    f"operator {number} ({op.name!r}) reads storage {late[0]} before it is made; "
                    "list the operators in the order they run"
                ) from None
            names = " -> ".join(repr(self.ops[edge[0]].name) for edge in (*cycle[:8], cycle[0]))
            raise GraphError(f"the graph has a cycle: {names}")
