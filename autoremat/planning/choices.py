"""Picks the variant of a graph together with what to recompute.

Each candidate is a problem of its own, and is judged by the whole step that a quick solve finds for
it within the budget. Changes are tried one after another, each on top of the best so far. The full
solve then runs on the winner, so a plan's bound holds for its variant.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from autoremat import cache, devices
from autoremat.devices import Device, sampling
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Probe
from autoremat.passes.emit import inductor
from autoremat.passes.lowering import early
from autoremat.passes.lowering.lower import Lowered, lower
from autoremat.passes.variants.fuse import costs as fused_costs
from autoremat.passes.variants.variants import Variant, Variants, with_change
from autoremat.planner.problem import Schedule
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import InfeasibleError, Solution, peak_floor, solve
from autoremat.planning import resident
from autoremat.planning.budgeting import Allowance, Budgeter
from autoremat.planning.options import Options
from autoremat.values.budgets import BudgetError

_MARGIN = 0.005
"""The share of the step's time, or of the least peak, that a change has to save."""
_MARGIN_WITH_ROOM = 0.05
"""The same when the traced graph fits as it is, since that has PyTorch's own results."""
_NOTABLE_LOGITS = 0.02
"""Logits below this share of the unplanned peak are left alone."""
_TRIAL_SHARE = 1 / 8
_TRIAL_SECONDS_PER_OP = 4e-4


def tracing_probe(options: Options, device: Device, tick: Callable[[], None]) -> Probe:
    """Measures the traced operators, and never holds logits that no plan could hold."""
    probe = device.probe(tick)
    if device.is_estimate or options.exact or options.policy is not None:
        return probe
    room = resident.free_bytes(None, device)
    is_bytes = options.limit.kind in ("bytes", "total")
    return sampling.within(probe, min(room, int(options.limit.amount)) if is_bytes else room)


class Menu:
    """A traced graph and its variants, each lowered when first asked for."""

    def __init__(
        self, joint: JointGraph, options: Options, budgeter: Budgeter, tick: Callable[[], None]
    ) -> None:
        self._joint, self.options, self.budgeter, self.tick = joint, options, budgeter, tick
        self.device = devices.of(joint.device, options.hardware)
        probe = fused_costs.probe(self.device, tick)
        self.variants = Variants(joint, probe, budgeter.stash_finders())
        self._latest: dict[Variant, Lowered] = {}

    @cached_property
    def traced(self) -> Lowered:
        return self.budgeter.adapted(self._lower(self._joint))

    @cached_property
    def is_open(self) -> bool:
        """Policies and marks speak of the model's own operators, so those stay."""
        marked = any(origin.marks for origin in self._joint.origins.values())
        return self.options.policy is None and not marked

    def lowered(self, variant: Variant) -> Lowered:
        if not variant and self.options.update is None:
            return self.traced
        if variant not in self._latest:
            lowered = self._lower(self.variants.graph(variant))
            if self.options.update is not None:
                lowered = early.with_update(lowered, self.options.update, variant)
            lowered = dataclasses.replace(lowered, traced=self.traced.graph, variant=variant)
            self._latest = dict(list(self._latest.items())[-2:])
            self._latest[variant] = self.budgeter.adapted(lowered)
        return self._latest[variant]

    def _lower(self, joint: JointGraph) -> Lowered:
        lowered = lower(joint, self.device)
        return inductor.with_fused_costs(lowered) if self.options.compile else lowered

    def heads(self, room: int | None) -> list[str]:
        if self.options.exact or not self.is_open or not self.variants.heads:
            return []
        logits = sum(head.rows * head.row_bytes for head in self.variants.heads)
        is_notable = logits >= _NOTABLE_LOGITS * self.traced.graph.unplanned.peak
        return self.variants.chunks(room) if is_notable else []

    def kernels(self) -> list[str]:
        has_triton = fused_costs.has_kernels(self.device)
        is_offered = has_triton and self.is_open and not self.options.exact
        return self.variants.kernels() if is_offered else []

    def stashes(self) -> list[str]:
        return list(self.variants.stashes) if self.is_open else []

    def solve(self, allowance: Allowance, gap: float = 0.01) -> tuple[Lowered, Solution]:
        """The best variant and its plan."""
        variant = pick(self, allowance.step)

        def solved(lowered: Lowered) -> Solution:
            if gap == math.inf:
                return self.budgeter.solve(lowered.graph, allowance, gap=gap)
            return self.budgeter.solve_or_fall_back(lowered.graph, allowance)

        return self.settled(variant, solved)

    def settled(
        self, variant: Variant, solved: Callable[[Lowered], Solution]
    ) -> tuple[Lowered, Solution]:
        """Solve until no rerun reads a parameter that has been updated."""
        while True:
            lowered = self.lowered(variant)
            solution = solved(lowered)
            late = early.too_early(lowered, solution.schedule)
            if not late:
                return lowered, solution
            variant = (*variant, *late)


def pick(menu: Menu, budget: int | None) -> Variant:
    """The variant with the fastest step in `budget`, or else the one with the least peak."""
    offers = menu.heads(budget), menu.kernels(), menu.stashes()
    if not any(offers):
        return ()
    problem = menu.lowered(()).problem
    # The least peak must not depend on measured times: once reported, it has to work again.
    operators = [op if budget else dataclasses.replace(op, cost=0.0) for op in problem.ops]
    key = repr((operators, problem.storages, budget, offers, budget and menu.options.time_limit))
    stored = cache.load("variants", key)
    if isinstance(stored, list):
        return tuple(map(str, stored))
    best = _Contest(menu, budget).run(*offers)
    variant = best.variant if best.fits or budget is None else pick(menu, None)
    cache.store("variants", key, variant)
    return variant


@dataclass(frozen=True)
class _Trial:
    variant: Variant
    peak: float
    seconds: float = math.inf
    schedule: Schedule = ()

    @property
    def fits(self) -> bool:
        return self.seconds < math.inf


class _Contest:
    def __init__(self, menu: Menu, budget: int | None) -> None:
        self._menu, self._budget = menu, budget
        self._best = self._trial(())
        problem = menu.traced.problem
        self._has_room = self._best.fits and len(self._best.schedule) == len(problem.ops)
        is_content = self._has_room and not menu.options.compile
        self._margin = problem.step_cost * (_MARGIN_WITH_ROOM if is_content else _MARGIN)

    def run(self, heads: list[str], kernels: list[str], stashes: list[str]) -> _Trial:
        start = self._best
        margin, self._margin = self._margin, min(self._margin, _MARGIN * start.seconds)
        self._try_chunks(heads)
        for change in kernels:
            self._offer(self._trial(with_change(self._best.variant, change)))
        if stashes and not (self._has_room and self._budget is not None):
            self._try_stashes(stashes)
        is_slight = self._has_room and self._best.seconds > start.seconds - margin
        return start if is_slight and self._budget is not None else self._best

    def _try_chunks(self, heads: Iterable[str]) -> None:
        """Smaller chunks are slower and need less, so stop at the first that is worse."""
        previous = None
        for change in heads:
            trial = self._trial((change,))
            self._offer(trial)
            if previous is not None and previous.fits and not self._beats(trial, previous):
                return
            previous = trial

    def _try_stashes(self, stashes: list[str]) -> None:
        """Offer them all, and then only those that the plan made use of."""
        base = self._best.variant
        trial = self._trial((*base, *stashes))
        if trial.fits:
            lowered = self._menu.lowered(trial.variant)
            kept = {lowered.names[s] for s in simulate(lowered.problem, trial.schedule).kept}
            known = self._menu.variants.stashes
            used = [change for change in stashes if known[change].packed_name in kept]
            if used and used != stashes:
                self._offer(self._trial((*base, *used)))
        self._offer(trial)

    def _offer(self, trial: _Trial) -> None:
        if self._beats(trial, self._best):
            self._best = trial

    def _beats(self, trial: _Trial, other: _Trial) -> bool:
        if not other.fits:
            return trial.fits or trial.peak < other.peak
        if self._budget is None and abs(trial.peak - other.peak) > _MARGIN * other.peak:
            return trial.peak < other.peak
        return trial.seconds < other.seconds - self._margin

    def _trial(self, variant: Variant) -> _Trial:
        problem = None
        with contextlib.suppress(BudgetError):
            problem = self._menu.lowered(variant).problem
        if problem is None:
            return _Trial(variant, math.inf)
        if self._budget is not None and (floor := peak_floor(problem)) > 1.25 * self._budget:
            # Another order of the backward can lower the floor, but not by that much.
            return _Trial(variant, floor)
        limit = self._menu.options.time_limit
        limit = min(limit, max(limit * _TRIAL_SHARE, len(problem.ops) * _TRIAL_SECONDS_PER_OP))
        try:
            found = solve(
                problem, self._budget, time_limit=limit, gap=math.inf, tick=self._menu.tick
            )
        except InfeasibleError as failure:
            return _Trial(variant, failure.minimum)
        return _Trial(variant, found.peak, problem.step_cost + found.added_cost, found.schedule)
