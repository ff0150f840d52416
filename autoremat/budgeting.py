"""Turns the user's budget into bytes for a given graph, and solves for it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from autoremat import resident, shortfall, solves
from autoremat.budgets import BudgetError
from autoremat.options import Options
from autoremat.passes.costed import CostedGraph
from autoremat.planner.problem import Schedule
from autoremat.planner.solver import InfeasibleError, Solution
from autoremat.progress import Progress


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

    def declare_largest(self, budget: int) -> None:
        """From now on a share means `budget`, that share of the example's peak."""
        self._declared = budget

    def situation(self, device: torch.device) -> int:
        """Plans made in different situations have different allowances."""
        counts_gradients = self._options.limit.kind in ("total", "auto")
        return resident.gradient_bytes(self._model, device) if counts_gradients else 0

    def allowance(self, graph: CostedGraph, device: torch.device) -> Allowance:
        limit, optimizer = self._options.limit, self._options.optimizer
        if limit.kind == "min":
            return Allowance(None)
        if limit.kind == "share":
            share = self._declared or int(limit.amount * graph.unplanned.peak)
            self._largest_share = max(self._largest_share, share)
            return Allowance(share)
        hardware = self._options.hardware
        if limit.kind == "auto" and hardware is None:
            return Allowance(resident.free_bytes(optimizer, device))
        if limit.kind in ("auto", "total"):
            held = resident.total_bytes(self._model, optimizer, device)
            total = (
                resident.usable_bytes(hardware) if hardware and not limit.amount else limit.amount
            )
            return Allowance(int(total) - held, held if limit.amount else 0)
        return Allowance(int(limit.amount))

    def for_resuming(self, budget: int, graph: CostedGraph) -> Allowance:
        """The allowance for an unexpected backward pass of a step that was given `budget`."""
        limit = self._options.limit
        if limit.kind == "min":
            return Allowance(None)
        if limit.kind == "share" and self._declared is None:
            return Allowance(int(limit.amount * graph.unplanned.peak))
        return Allowance(budget)

    def fallback(self, budget: int | None) -> int | None:
        """More bytes for a share that a small batch cannot meet, as its gradients do not shrink:
        the same share of the largest batch so far."""
        return self._largest_share if budget is not None and budget < self._largest_share else None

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
        """`start` is a schedule to improve on. A provisional solve is not `counted`."""
        self.solves += counted
        try:
            return solves.cached_solve(
                graph.problem,
                allowance.step,
                self._progress.stage("solving"),
                start,
                time_limit=self._options.time_limit,
                gap=gap,
                reorder=reorder,
            )
        except InfeasibleError as failure:
            step = allowance.step or 0
            raise shortfall.budget_error(graph, step, failure, allowance.resident) from None
