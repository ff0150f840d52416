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


def cheapest(tables: Tables, budget: int, clock: Clock) -> Timeline | None:
    """The cheapest schedule found, or None if none was found to fit."""
    model = _Model(tables, budget, budget)
    return model.minimise(sum(model.costs), clock)


def lowest(tables: Tables, budget: int, clock: Clock) -> Timeline | None:
    """The lowest schedule found, or None if none was found to fit."""
    model = _Model(tables, int(tables.floors.max()), budget)
    return model.minimise(model.peak, clock)


class _Model:
    """Each storage has a flag for "resident" after each slot that touches it."""

    def __init__(self, tables: Tables, least: int, most: int) -> None:
        from ortools.sat.python import cp_model  # It imports pandas, which is slower than a solve.

        self._tables, self._most, self._held = tables, most, 0
        self._model: Any = cp_model.CpModel()
        self._solver = cp_model.CpSolver()
        self._successes = cp_model.OPTIMAL, cp_model.FEASIBLE
        self.peak = self._model.new_int_var(least, most, "")
        self.costs: list[Any] = []
        self._resident: dict[int, Any] = {}
        self._bytes: Any = 0
        self._unit = _COST_STEPS / max(max(tables.cost), 1e-12)
        ops, is_open = tables.problem.ops, tables.is_open[tables.window]
        self._slots = [
            (op, self._add(op, stage))
            for stage in range(len(ops))
            for op in range(stage + 1)
            if op == stage or (ops[op].recomputable and is_open[op, stage - 1])
        ]

    def minimise(self, objective: Any, clock: Clock) -> Timeline | None:
        self._model.minimize(objective)
        solver = self._solver
        solver.parameters.num_workers = 1
        solver.parameters.linearization_level = 2
        solver.parameters.catch_sigint_signal = False
        solver.parameters.max_deterministic_time = _EFFORT
        if clock.run(lambda: solver.solve(self._model), solver.stop_search) not in self._successes:
            return None
        return Timeline(
            self._tables, [op for op, runs in self._slots if solver.value(runs)]
        ).pruned()

    def _add(self, op: int, stage: int) -> Any:
        """Add the first run `stage` or a slot in front of it. Returns whether it runs."""
        tables, model, is_first = self._tables, self._model, op == stage
        runs = model.new_constant(1) if is_first else model.new_bool_var("")
        if not is_first:
            self.costs.append((round(tables.cost[op] * self._unit) + 1) * runs)
        elif op == tables.problem.boundary:
            model.add_bool_and([~self._resident[s] for s in tables.dropped if s in self._resident])
        change = 0
        for storage in (*tables.reads[op], *tables.makes[op]):
            before = self._resident.get(storage, model.new_constant(0))
            after = self._resident[storage] = model.new_bool_var("")
            if storage in tables.makes[op]:
                model.add_bool_or([~runs, ~before])
                model.add_bool_or([~after, before, runs])
            else:
                model.add_implication(runs, before)
                model.add_implication(after, before)
            change += tables.size[storage] * (after - before)

        needs = sum(tables.size[s] for s in tables.makes[op])
        needs += int(tables.workspaces[op] + tables.held_made[op])
        needs += int(tables.reserved[op] if is_first else tables.reserved_after[stage - 1])
        during = self._bytes + self._held + needs * runs
        if tables.reuses[op]:
            reused = model.new_bool_var("")
            model.add_implication(reused, runs)
            model.add_bool_or([~reused, *(~self._resident[s] for s in tables.reuses[op])])
            during -= tables.size[tables.reuses[op][0]] * reused
        model.add(during <= self.peak)
        self._held += int(tables.held_made[op]) if is_first else 0
        total = model.new_int_var(0, max(self._most - self._held, 0), "")
        model.add(total == self._bytes + change)
        self._bytes = total
        return runs
