"""The integer program over a few points of the step, and the lower bound that it proves.

Points p1 < ... < pJ are first runs. S[j,v] says that storage v is resident at point j, and R[j,o]
that operator o reruns between points j and j+1. U[j,v] says that pj writes its result over v.
With A[j,v] = S[j,v] - U[j,v] + R[j,producer(v)], "v is available after point j":

    minimise  sum cost(o) R[j,o]
      sum size(v) (S[j,v] - U[j,v]) + bytes made at pj <= budget
      S[j,v] = 1            v is an input of pj
      A[j,v] >= 1           v is read between pj and pj+1
      A[j,v] >= R[j,u]      v is an input of u
      A[j,v] >= S[j+1,v]

Every schedule with these first runs satisfies the rows, so the optimum is a lower bound. It
ignores memory between the points, so a solution is only a proposal until it has been simulated.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from ortools.linear_solver import pywraplp

from autoremat.planner.clock import Clock
from autoremat.planner.timeline import Tables

_TOLERANCE = 1e-6
"""The solvers' own relative tolerance, taken off the bound."""

Terms = list[tuple[Any, float]]


@dataclass(frozen=True)
class Proposal:
    bound: float
    residents: dict[int, dict[int, float]]
    """For each point, S by storage: between 0 and 1, and whole if the program was."""

    def rounded(self, threshold: float) -> dict[int, set[int]]:
        return {
            point: {storage for storage, share in shares.items() if share >= threshold}
            for point, shares in self.residents.items()
        }


class PointProgram:
    """The program for one set of points: linear with GLOP, or integral with SCIP."""

    def __init__(
        self, tables: Tables, budget: int, points: Collection[int], *, integral: bool
    ) -> None:
        self._tables, self._integral = tables, integral
        self._solver = pywraplp.Solver.CreateSolver("SCIP" if integral else "GLOP")
        self._unit = max(max(tables.cost), 1e-12)
        self._held = np.cumsum(tables.held_made)
        self._resident: dict[int, dict[int, Any]] = {}
        ordered = sorted({*points, tables.problem.boundary} if tables.dropped else points)
        for point, end in reversed([*zip(ordered, [*ordered[1:], len(tables.cost)], strict=True)]):
            self._add_interval(point, end, budget)

    @property
    def variables(self) -> int:
        return int(self._solver.NumVariables())

    def solve(self, clock: Clock, gap: float, nodes: int) -> Proposal | None:
        """None if no solution was found in time, or none exists."""
        solver, options = self._solver, pywraplp.MPSolverParameters()
        if clock.expired():
            return None
        solver.SetTimeLimit(int(min(clock.left(), 1e6) * 1000) + 1)
        if self._integral:
            options.SetDoubleParam(options.RELATIVE_MIP_GAP, gap)
            solver.SetSolverSpecificParametersAsString(
                f"misc/catchctrlc = FALSE\nlimits/totalnodes = {nodes}\n"
                "separating/maxroundsroot = 5\npresolving/maxrestarts = 0\n"
            )
        else:
            solver.SetSolverSpecificParametersAsString("use_dual_simplex: true")
        status = clock.run(lambda: solver.Solve(options), solver.InterruptSolve)
        if status != solver.OPTIMAL and not (self._integral and status == solver.FEASIBLE):
            return None
        objective = solver.Objective()
        bound = objective.BestBound() if self._integral else objective.Value()
        residents = {
            point: {storage: variable.solution_value() for storage, variable in variables.items()}
            for point, variables in self._resident.items()
        }
        return Proposal(max(bound * (1 - _TOLERANCE) * self._unit, 0.0), residents)

    def _add_interval(self, point: int, end: int, budget: int) -> None:
        tables = self._tables
        read = {
            storage
            for op in range(point + 1, end)
            for storage in tables.reads[op]
            if tables.producer[storage] < point
        }
        later = {s: v for s, v in self._resident.get(end, {}).items() if tables.producer[s] < point}
        reruns = {op: self._flag() for op in self._ancestors([*read, *later])}
        inputs = tables.reads[point]
        storages = sorted({*inputs, *read, *later}.union(*(tables.reads[op] for op in reruns)))
        resident = self._resident[point] = {s: self._flag(s in inputs) for s in storages}
        reused = {storage: self._flag() for storage in tables.reuses[point]}
        if point == tables.problem.boundary:
            for storage in tables.dropped.intersection(resident):
                resident[storage].SetUb(0)

        def available(storage: int) -> Terms:
            terms: Terms = [(resident[storage], 1)]
            if storage in reused:
                terms.append((reused[storage], -1))
            if tables.producer[storage] in reruns:
                terms.append((reruns[tables.producer[storage]], 1))
            return terms

        self._limit_memory(point, resident, reused, budget)
        for storage in sorted(read):
            self._at_least(1, available(storage))
        for op, rerun in reruns.items():
            self._solver.Objective().SetCoefficient(rerun, tables.cost[op] / self._unit)
            for storage in tables.reads[op]:
                if storage not in read:
                    self._at_least(0, [*available(storage), (rerun, -1)])
        for storage, kept in later.items():
            if storage not in read:
                self._at_least(0, [*available(storage), (kept, -1)])

    def _limit_memory(
        self, point: int, resident: dict[int, Any], reused: dict[int, Any], budget: int
    ) -> None:
        tables = self._tables
        made = sum(tables.size[storage] for storage in tables.makes[point])
        room = budget - made - int(tables.workspaces[point] + self._held[point])
        unit = max(budget, 1) / 100
        terms = [(flag, -tables.size[storage] / unit) for storage, flag in resident.items()]
        terms += [(flag, tables.size[storage] / unit) for storage, flag in reused.items()]
        self._at_least(-room / unit, terms)
        if len(reused) > 1:
            self._at_least(-1, [(flag, -1) for flag in reused.values()])

    def _ancestors(self, storages: Iterable[int]) -> list[int]:
        """The recomputable operators that could help to make `storages` again."""
        tables = self._tables
        ops: set[int] = set()
        todo = list(storages)
        while todo:
            storage = todo.pop()
            if tables.evictable[storage] and tables.producer[storage] not in ops:
                ops.add(tables.producer[storage])
                todo.extend(tables.reads[tables.producer[storage]])
        return sorted(ops)

    def _flag(self, forced: bool = False) -> Any:
        return self._solver.Var(int(forced), 1, self._integral, "")

    def _at_least(self, least: float, terms: Terms) -> None:
        row = self._solver.Constraint(least, self._solver.infinity())
        for variable, coefficient in terms:
            row.SetCoefficient(variable, coefficient)
