"""An exact CP-SAT model, for graphs small enough to afford it.

In front of each first run, every earlier operator gets a slot in which it may rerun, and the memory
is counted at every slot. The optimum holds for these slots only, so it is not reported as a bound.
"""

from __future__ import annotations

from typing import Any

from autoremat.planner.search.clock import Clock
from autoremat.planner.search.timeline import Tables, Timeline

MOST_OPS = 24
_EFFORT = 1.0
"""In CP-SAT's deterministic seconds."""
_COST_STEPS = 1 << 24
"""CP-SAT takes whole numbers, so the dearest operator costs this many."""


def best_in_slots(tables: Tables, budget: int, clock: Clock) -> Timeline | None:
    """The cheapest schedule found, or None if none was found to fit."""
    model = Model(tables, budget)
    slots = [(op, model.add(op, stage)) for op, stage in slots_of(tables)]
    solver = solved(model.finished(), clock)
    if solver is None:
        return None
    return Timeline(tables, [op for op, runs in slots if solver.value(runs)]).pruned()


def slots_of(tables: Tables) -> list[tuple[int, int]]:
    """Each operator that may run, with the first run that it is or comes in front of."""
    ops = tables.problem.ops
    return [
        (op, stage)
        for stage in range(len(ops))
        for op in range(stage + 1)
        if op == stage or (ops[op].recomputable and tables.is_open[tables.window[op], stage - 1])
    ]


def solved(model: Any, clock: Clock) -> Any:
    """The solver, if it has found a solution."""
    cp_model = _cp_model()
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.linearization_level = 2
    solver.parameters.catch_sigint_signal = False
    solver.parameters.max_deterministic_time = _EFFORT
    status = clock.run(lambda: solver.solve(model), solver.stop_search)
    return solver if status in (cp_model.OPTIMAL, cp_model.FEASIBLE) else None


def _cp_model() -> Any:
    """It imports pandas, which takes longer than most solves."""
    from ortools.sat.python import cp_model

    return cp_model


class Model:
    """Each storage has a flag for "resident" after each slot that touches it."""

    def __init__(self, tables: Tables, budget: int) -> None:
        self._tables, self._room = tables, budget
        self._model = _cp_model().CpModel()
        self._resident: dict[int, Any] = {}
        self._bytes: Any = 0
        self._never = self._model.new_constant(0)
        self._costs: list[Any] = []
        self._unit = _COST_STEPS / max(max(tables.cost), 1e-12)

    def add(self, op: int, stage: int) -> Any:
        """Add the first run `stage` or a slot in front of it. Returns whether it runs."""
        tables, model, is_first = self._tables, self._model, op == stage
        runs = model.new_constant(1) if is_first else self._flag()
        if not is_first:
            self._costs.append((round(tables.cost[op] * self._unit) + 1) * runs)
        elif op == tables.problem.boundary:
            model.add_bool_and([~self._resident[s] for s in tables.dropped if s in self._resident])
        change = 0
        for storage in (*tables.reads[op], *tables.makes[op]):
            before, after = self._resident.get(storage, self._never), self._flag()
            if storage in tables.makes[op]:
                model.add_bool_or([~runs, ~before])
                model.add_bool_or([~after, before, runs])
            else:
                model.add_implication(runs, before)
                model.add_implication(after, before)
            self._resident[storage] = after
            change += tables.size[storage] * (after - before)

        needs = sum(tables.size[s] for s in tables.makes[op])
        needs += int(tables.workspaces[op] + tables.held_made[op])
        needs += int(tables.reserved[op] if is_first else tables.reserved_after[stage - 1])
        during = self._bytes + needs * runs
        if tables.reuses[op]:
            reused = self._flag()
            model.add_implication(reused, runs)
            model.add_bool_or([~reused, *(~self._resident[s] for s in tables.reuses[op])])
            during -= tables.size[tables.reuses[op][0]] * reused
        model.add(during <= self._room)
        self._room -= int(tables.held_made[op]) if is_first else 0
        total = model.new_int_var(0, max(self._room, 0), "")
        model.add(total == self._bytes + change)
        self._bytes = total
        return runs

    def finished(self) -> Any:
        self._model.minimize(sum(self._costs))
        return self._model

    def _flag(self) -> Any:
        return self._model.new_bool_var("")
