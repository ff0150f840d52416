"""The integer program over some points of the step, and the lower bound that it proves.

Points p1 < ... < pJ are first runs. S[j,v] says that storage v is resident at point j, and R[j,o]
that operator o reruns between points j and j+1. U[j,v] says that pj writes its result over v.
With A[j,v] = S[j,v] - U[j,v] + R[j,producer(v)], "v is available after point j":

    minimise  sum cost(o) R[j,o]
      sum size(v) (S[j,v] - U[j,v]) + bytes made or reserved at pj <= budget
      S[j,v] = 1            v is an input of pj
      A[j,v] >= 1           v is read between pj and pj+1
      A[j,v] >= R[j,u]      v is an input of u
      A[j,v] >= S[j+1,v]

Every schedule with these first runs satisfies the rows, so the optimum is a lower bound. It
ignores memory between the points, so a solution is only a proposal until it has been simulated.

As it stands, each new point weakens the linear relaxation: a tenth of an input, rerun in ten
intervals, adds up to a whole output. So P[j,o], "o reruns somewhere after point j", repeats the
argument for all the intervals at once:

      P[j,o] <= R[j,o] + P[j+1,o]        P[j,o] >= R[j,o]        P[j,o] >= P[j+1,o]
      S[j,v] + P[j,producer(v)] >= 1            v is read after pj
      S[j,v] + P[j,producer(v)] >= P[j,u]       v is an input of u

Storages are whole, so for any size u, with `room` left beside the inputs and results of pj:

      sum floor(size(v) / u) S[j,v] <= floor(room / u)

With a link, O[v] says that v is offloaded, and joins A[j,v] wherever a fetch may start. At the
point p where most memory is wanted, each copy out has to be over, and no copy back has begun. With
t(v) for a copy's seconds, and X and Y for the stalls before and after p:

      sum size(v) O[v] <= capacity
      sum t(v) O[v] over v made from a on     <= seconds of the first runs from a to p + X
      sum t(v) O[v] over v next read up to r  <= seconds from p to r + Y + sum cost(o) R[j,o]

X + Y joins the objective. This proves a bound only if p is the program's one point.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from ortools.linear_solver import linear_solver_pb2, pywraplp

from autoremat.planner.constraints import Link
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.timeline import Tables

_TOLERANCE = 1e-6
"""The solvers' own relative tolerance, taken off the bound."""

_NODES = 30
_MOST_PIECES = 32
_MOST_UNITS = 6
"""Rounding rows are for the largest sizes, and of those only for ones of which few fit."""

_SCIP_SETTINGS = """
misc/catchctrlc = FALSE
numerics/feastol = 1e-7
branching/pscost/priority = 100000
"""
_SCIP_SHORTCUTS = """
presolving/maxrestarts = 0
propagating/probing/maxprerounds = 0
separating/maxroundsroot = 3
"""
"""Restarts, probing and long rounds of cuts close the gap at one point. At several they take
seconds and gain little."""

Terms = list[tuple[Any, float]]


@dataclass(frozen=True)
class Proposal:
    """A program's solution, which may not fit between its points."""

    bound: float
    """Zero from a program of limited depth, whose optimum proves nothing."""
    residents: dict[int, dict[int, float]]
    """For each point, S by storage: between 0 and 1, and whole if the program was."""
    prices: dict[int, float]
    """For each point of a linear program, what more memory there would save."""
    offloaded: dict[int, float]
    """O by storage."""

    def rounded(self, threshold: float) -> dict[int, set[int]]:
        return {
            point: {storage for storage, share in shares.items() if share >= threshold}
            for point, shares in self.residents.items()
        }


class PointProgram:
    """The program for one set of points: linear with GLOP, or integral with SCIP.

    With `depth`, an operator may rerun only for a reader at most that many operators after it.
    The program then grows with the graph, and not with the graph times the points.
    """

    def __init__(
        self, tables: Tables, budget: int, *, integral: bool, depth: int | None = None
    ) -> None:
        self._tables, self._budget, self._integral, self._depth = tables, budget, integral, depth
        self._solver = pywraplp.Solver.CreateSolver("GLOP")
        self._unit = max(max(tables.cost), 1e-12)
        self._held = np.cumsum(tables.held_made)
        self._resident: dict[int, dict[int, Any]] = {}
        self._limits: dict[int, Any] = {}
        self._pending: dict[int, Any] = {}
        """P at the earliest point added so far."""
        link = tables.problem.link
        self._offloaded = {storage: self._flag() for storage in (link.storages if link else ())}
        self._rerun_seconds: Terms = []

    def solve(
        self, points: Collection[int], clock: Clock, gap: float = 0.0, largest: float = math.inf
    ) -> Proposal | None:
        """Call it once. None if it would have over `largest` variables, if there is no solution, or
        if none was found in time."""
        tables, link = self._tables, self._tables.problem.link
        ordered = sorted({*points, tables.problem.boundary} if tables.dropped else points)
        if not ordered or clock.expired():
            return None
        for point, end in reversed([*itertools.pairwise([*ordered, len(tables.cost)])]):
            self._add_interval(point, end)
            if self._solver.NumVariables() > largest or clock.expired():
                return None
        if link is not None:
            self._limit_link(link, max(ordered, key=tables.unplanned.__getitem__))
        found = self._with_scip(clock, gap) if self._integral else self._with_glop(clock)
        is_feasible = self._integral and found.status == linear_solver_pb2.MPSOLVER_FEASIBLE
        if found.status != linear_solver_pb2.MPSOLVER_OPTIMAL and not is_feasible:
            return None
        bound = found.best_objective_bound if self._integral else found.objective_value
        residents = {
            point: {storage: found.variable_value[x.index()] for storage, x in variables.items()}
            for point, variables in self._resident.items()
        }
        proved = max(bound * (1 - _TOLERANCE) * self._unit, 0.0)
        rows = {} if self._integral else self._limits
        prices = {point: found.dual_value[row.index()] for point, row in rows.items()}
        offloaded = {s: found.variable_value[x.index()] for s, x in self._offloaded.items()}
        proves = self._depth is None and (link is None or len(ordered) == 1)
        return Proposal(proved if proves else 0.0, residents, prices, offloaded)

    def _with_glop(self, clock: Clock) -> Any:
        solver, found = self._solver, linear_solver_pb2.MPSolutionResponse()
        solver.SetTimeLimit(int(min(clock.left(), 1e6) * 1000) + 1)
        solver.SetSolverSpecificParametersAsString("use_dual_simplex: true")
        if clock.run(solver.Solve, solver.InterruptSolve) == solver.OPTIMAL:
            solver.FillSolutionResponseProto(found)
        return found

    def _with_scip(self, clock: Clock, gap: float) -> Any:
        """By way of a message, whose terms are sorted. The builder has them in the order of their
        addresses, and SCIP takes another path for each order. Such a solve cannot be interrupted,
        which the limits on its size and nodes make up for."""
        settings = _SCIP_SETTINGS + (_SCIP_SHORTCUTS if len(self._limits) > 1 else "")
        settings += f"limits/totalnodes = {_NODES}\nlimits/gap = {min(gap, 1e6)}"
        request = linear_solver_pb2.MPModelRequest(
            solver_type="SCIP_MIXED_INTEGER_PROGRAMMING",
            solver_time_limit_seconds=min(clock.left(), 1e6) + 1e-3,
            solver_specific_parameters=settings,
        )
        self._solver.ExportModelToProto(request.model)
        found = linear_solver_pb2.MPSolutionResponse()
        pywraplp.Solver.SolveWithProto(request, found)
        clock.expired()  # So that a solve which the limit has cut short is known to be.
        return found

    def _add_interval(self, point: int, end: int) -> None:
        tables = self._tables
        producer = tables.producer
        read = {s for op in range(point + 1, end) for s in tables.reads[op] if producer[s] < point}
        later = {s: v for s, v in self._resident.get(end, {}).items() if producer[s] < point}
        soon = (
            later
            if self._depth is None
            else later.keys() & set().union(*tables.reads[end : end + 1])
        )
        reruns = {op: self._share() for op in self._ancestors([*read, *soon])}
        inputs = tables.reads[point]
        used = {*inputs, *read}.union(*(tables.reads[op] for op in reruns))
        touched = used.union(*(tables.makes[op] for op in reruns))
        # What nothing touches between two points is resident at both or at neither.
        resident = self._resident[point] = {
            storage: self._flag(storage in inputs) if storage in touched else later[storage]
            for storage in sorted({*used, *later})
        }
        reused = {storage: self._flag() for storage in tables.reuses[point]}
        if point == tables.problem.boundary:
            for storage in tables.dropped.intersection(resident):
                resident[storage].SetUb(0)

        def available(storage: int, reruns: dict[int, Any]) -> Terms:
            terms: Terms = [(resident[storage], 1)]
            terms += [(reused[storage], -1)] if storage in reused else []
            may_fetch = end > tables.problem.boundary or reruns is self._pending
            if may_fetch and storage in self._offloaded:
                terms.append((self._offloaded[storage], 1))
            return terms + ([(reruns[producer[storage]], 1)] if producer[storage] in reruns else [])

        self._limit_memory(point, resident, reused)
        for storage in sorted(read):
            self._at_least(1, available(storage, reruns))
        for op, rerun in reruns.items():
            self._solver.Objective().SetCoefficient(rerun, tables.cost[op] / self._unit)
            self._rerun_seconds.append((rerun, tables.cost[op] / self._unit))
            for storage in tables.reads[op]:
                if storage not in read:
                    self._at_least(0, [*available(storage, reruns), (rerun, -1)])
        for storage, kept in later.items():
            if storage in touched and storage not in read:
                self._at_least(0, [*available(storage, reruns), (kept, -1)])

        repeated = [op for op in reruns if op in self._pending]
        self._extend_pending(reruns)
        for op in repeated:
            for storage in tables.reads[op]:
                if storage not in read:
                    self._at_least(0, [*available(storage, self._pending), (self._pending[op], -1)])
            for storage in tables.makes[op]:
                if storage in later and storage not in read and tables.readers[storage][-1] > point:
                    self._at_least(1, available(storage, self._pending))

    def _limit_link(self, link: Link, point: int) -> None:
        tables, flags = self._tables, self._offloaded
        unit = max(link.capacity, 1) / 100
        self._at_least(
            -link.capacity / unit, [(x, -tables.size[s] / unit) for s, x in flags.items()]
        )
        elapsed = (np.cumsum(tables.cost) / self._unit).tolist()
        copy = {s: (x, -link.seconds(tables.size[s]) / self._unit) for s, x in flags.items()}
        earlier = sorted(
            (s for s in flags if tables.producer[s] < point), key=tables.producer.__getitem__
        )
        before, after, added = self._seconds(), self._seconds(), self._seconds()
        for variable in (before, after):
            self._solver.Objective().SetCoefficient(variable, 1)

        # What is left of the queue once each storage has joined it.
        queue, then = self._seconds(), 0.0
        for storage in earlier:
            last, queue, now = queue, self._seconds(), elapsed[tables.producer[storage]]
            self._at_least(0, [(queue, 1), copy[storage]])
            self._at_least(then - now, [(queue, 1), (last, -1), copy[storage]])
            then = now
        self._at_least(then - elapsed[max(point - 1, 0)], [(before, 1), (queue, -1)])

        self._at_least(0, [(added, -1), (after, 1), *self._rerun_seconds])
        end = len(tables.cost)
        due = {s: next((r for r in tables.readers[s] if r > point), end) for s in earlier}
        total = self._seconds()
        for storage in sorted(due, key=due.__getitem__):
            last, total = total, self._seconds()
            self._at_least(0, [(total, 1), (last, -1), copy[storage]])
            self._at_least(elapsed[point] - elapsed[due[storage] - 1], [(added, 1), (total, -1)])

    def _seconds(self) -> Any:
        return self._solver.NumVar(0, self._solver.infinity(), "")

    def _extend_pending(self, reruns: dict[int, Any]) -> None:
        for op, rerun in reruns.items():
            after = self._pending.get(op)
            pending = self._pending[op] = rerun if after is None else self._share()
            if after is not None:
                self._at_least(0, [(rerun, 1), (after, 1), (pending, -1)])
                self._at_least(0, [(pending, 1), (rerun, -1)])
                self._at_least(0, [(pending, 1), (after, -1)])

    def _limit_memory(self, point: int, resident: dict[int, Any], reused: dict[int, Any]) -> None:
        tables = self._tables
        made = sum(tables.size[storage] for storage in tables.makes[point])
        room = self._budget - made - int(tables.workspaces[point] + tables.reserved[point])
        room -= int(self._held[point])
        unit = max(self._budget, 1) / 100
        terms = [(flag, -tables.size[storage] / unit) for storage, flag in resident.items()]
        terms += [(flag, tables.size[storage] / unit) for storage, flag in reused.items()]
        self._limits[point] = self._at_least(-room / unit, terms)
        if len(reused) > 1:
            self._at_least(-1, [(flag, -1) for flag in reused.values()])
        inputs = tables.reads[point]
        room -= sum(tables.size[storage] for storage in inputs)
        room += max((tables.size[storage] for storage in reused), default=0)
        self._count_whole({s: flag for s, flag in resident.items() if s not in inputs}, room)

    def _count_whole(self, flags: dict[int, Any], room: int) -> None:
        """Only whole storages fit, which the linear program has to be told for the large ones."""
        size = self._tables.size
        units = {size[s] for s in flags if size[s] * _MOST_PIECES > room >= 0 and size[s]}
        units = set(sorted(units)[-_MOST_UNITS:])
        # Activations are multiples of one size, and what room is left over stays unused.
        largest = max((size[s] for s in flags), default=0)
        common = math.gcd(*(size[s] for s in flags if size[s] * _MOST_PIECES >= largest))
        if room >= 0 and 0 < largest <= common * _MOST_PIECES**2:
            units.add(common)
        for unit in sorted(units, reverse=True):
            terms: Terms = [(x, -(size[s] // unit)) for s, x in flags.items() if size[s] >= unit]
            self._at_least(-(room // unit), terms)
        for storage, flag in flags.items():
            if size[storage] > room >= 0:
                flag.SetUb(0)

    def _ancestors(self, storages: Iterable[int]) -> list[int]:
        """The operators that may rerun in order to make `storages` again."""
        tables = self._tables
        depth = len(tables.cost) if self._depth is None else self._depth
        makers = (tables.producer[storage] for storage in storages if tables.evictable[storage])
        earliest = {op: op - depth for op in makers}
        todo = sorted(-op for op in earliest)
        while todo:
            op = -heapq.heappop(todo)
            for storage in tables.reads[op]:
                source = tables.producer[storage]
                if tables.evictable[storage] and source >= earliest[op]:
                    if source not in earliest:
                        heapq.heappush(todo, -source)
                    earliest[source] = min(earliest.get(source, source), earliest[op])
        return sorted(earliest)

    def _flag(self, forced: bool = False) -> Any:
        return self._solver.Var(int(forced), 1, self._integral, "")

    def _share(self) -> Any:
        """A variable that comes out whole once the flags are."""
        return self._solver.NumVar(0, 1, "")

    def _at_least(self, least: float, terms: Terms) -> Any:
        row = self._solver.Constraint(least, self._solver.infinity())
        for variable, coefficient in terms:
            row.SetCoefficient(variable, coefficient)
        return row
