"""Turns the user's budget into bytes for a given graph, and solves for it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from autoremat.devices import Device
from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.variants.stash import StashFinder
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.simulator import ScheduleError, simulate
from autoremat.planner.solver import InfeasibleError, Solution, required
from autoremat.planning import resident, shortfall, solves
from autoremat.planning.options import Options
from autoremat.policies import pins, presets
from autoremat.policies.pins import Pins
from autoremat.progress import Progress
from autoremat.values.budgets import BudgetError
from autoremat.values.costed import CostedGraph


@dataclass(frozen=True)
class Allowance:
    step: int | None
    """Bytes for the step; None for the least possible."""
    resident: int = 0
    """What was taken off a total budget to leave `step`."""


class Budgeter:
    def __init__(self, model: nn.Module, options: Options, progress: Progress) -> None:
        self._model, self._options, self._progress = model, options, progress
        self.solves = 0
        self._declared: int | None = None
        self._largest_share = 0
        self._latest: tuple[CostedGraph, Pins | None] | None = None

    @property
    def runs_as_written(self) -> bool:
        """Whether there is a policy and no budget, so that nothing is left to solve."""
        return self._options.limit.kind == "policy"

    def adapted(self, lowered: Lowered) -> Lowered:
        """The graph with whatever else shares the budget. Its operators keep their numbers."""
        return lowered

    def stash_finders(self) -> Sequence[StashFinder]:
        """What finds tensors that can be kept in a smaller form, besides masks."""
        return ()

    def pinned(self, graph: CostedGraph) -> Problem:
        """The problem of `graph`, the whole model's, with the policy and the marked regions."""
        found = self._pins(graph)
        return graph.problem if found is None else found.problem

    def declare_largest(self, budget: int) -> None:
        """From now on a share means `budget`, that share of the example's peak."""
        self._declared = budget

    def situation(self, device: Device) -> int:
        """Plans made in different situations have different allowances."""
        counts_gradients = self._options.limit.kind in ("total", "auto")
        return resident.gradient_bytes(self._model, device) if counts_gradients else 0

    def allowance(self, graph: CostedGraph, device: Device) -> Allowance:
        limit, optimizer = self._options.limit, self._options.optimizer
        self._check_stored_plan(graph)
        if self.runs_as_written:
            return Allowance(self.as_written(graph).peak)
        if limit.kind == "min":
            return Allowance(None)
        if limit.kind == "share":
            share = self._declared or int(limit.amount * graph.unplanned.peak)
            self._largest_share = max(self._largest_share, share)
            return Allowance(share)
        if limit.kind == "auto" and not device.is_estimate:
            return Allowance(resident.free_bytes(optimizer, device))
        if limit.kind in ("auto", "total"):
            held = resident.total_bytes(self._model, optimizer, device)
            total = limit.amount or resident.free_bytes(None, device)
            return Allowance(int(total) - held, held if limit.amount else 0)
        return Allowance(int(limit.amount))

    def for_resuming(self, budget: int, graph: CostedGraph) -> Allowance:
        """The allowance for an unexpected backward pass of a step that was given `budget`."""
        limit = self._options.limit
        if self.runs_as_written:
            return Allowance(self.as_written(graph).peak)
        if limit.kind == "min":
            return Allowance(None)
        if limit.kind == "share" and self._declared is None:
            return Allowance(int(limit.amount * graph.unplanned.peak))
        return Allowance(budget)

    def fallback(self, budget: int | None) -> int | None:
        """More bytes for a share that a small batch cannot meet, as its gradients do not shrink:
        the same share of the largest batch so far."""
        is_less = budget is not None and 0 <= budget < self._largest_share
        return self._largest_share if is_less else None

    def solve_or_fall_back(
        self, graph: CostedGraph, allowance: Allowance, reorder: bool = True
    ) -> Solution:
        try:
            return self.solve(graph, allowance, reorder=reorder)
        except BudgetError:
            if self.fallback(allowance.step) is None:
                raise
        return self.solve(graph, Allowance(self.fallback(allowance.step)), reorder=reorder)

    def solve(
        self,
        graph: CostedGraph,
        allowance: Allowance,
        start: Schedule = (),
        *,
        gap: float = 0.01,
        reorder: bool = True,
        counted: bool = True,
    ) -> Solution:
        """`start` is a schedule to improve on. A provisional solve is not `counted`.

        A provisional solve of a new graph is for one part of the model, which pins do not reach.
        """
        self.solves += counted
        is_whole = counted or (self._latest is not None and self._latest[0] is graph)
        if is_whole and self.runs_as_written:
            return self.as_written(graph)
        found = self._pins(graph) if is_whole else None
        solve = functools.partial(
            solves.cached_solve,
            budget=allowance.step,
            tick=self._progress.stage("solving"),
            time_limit=self._options.time_limit,
            reorder=reorder,
        )
        try:
            if found is not None:
                return solve(found.problem, start=start, gap=gap)
            spares = functools.partial(presets.schedules, self._model, graph) if counted else tuple
            return solve(graph.problem, start=start, gap=gap, spares=spares)
        except InfeasibleError as error:
            failure = error
        blame = ""
        if found is not None and (found.kept or found.dropped):
            try:
                free = solve(graph.problem, start=(), gap=math.inf).peak
            except InfeasibleError as error:
                free = error.minimum
            blame = shortfall.blame(found, failure, free <= (allowance.step or 0))
        raise shortfall.budget_error(graph, allowance.step or 0, failure, allowance.resident, blame)

    def _pins(self, graph: CostedGraph) -> Pins | None:
        if self._latest is None or self._latest[0] is not graph:
            policy, found = self._options.policy, None
            is_resumed = any(storage.dropped for storage in graph.problem.storages)
            # An unexpected backward pass may leave out all that some pin matches.
            with contextlib.suppress(*[ValueError] * is_resumed):
                if pins.are_needed(graph, policy):
                    found = pins.resolve(self._model, graph, policy)
            self._latest = graph, found
        return self._latest[1]

    def as_written(self, graph: CostedGraph) -> Solution:
        """The plan that reruns what the pins call for and nothing else."""
        problem = self.pinned(graph)
        solution = Solution.of(problem, required(problem), None)
        return dataclasses.replace(solution, lower_bound=solution.added_cost)

    def _check_stored_plan(self, graph: CostedGraph) -> None:
        """A stored plan takes the place of a solve, and must not take the place of the pins."""
        stored = self._options.plan
        if stored is None or stored._problem.outline != graph.problem.outline:
            return
        try:
            simulate(self.pinned(graph), stored._schedule)
        except ScheduleError as error:
            raise ValueError(
                f"The stored plan contradicts the policy or the marked regions: {error}. Leave out "
                "plan= to make a new one."
            ) from None
