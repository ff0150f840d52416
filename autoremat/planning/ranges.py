"""Lets the plan for one size serve others, so that most new lengths need no plan at all.

A program that has been planned at two sizes is the one for the sizes between them too, if each of
its tensors lies between as well. It then needs no more than at the larger, if no workspace does.
With room to spare, the model's own graph serves larger sizes too, and nothing is measured for them.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from autoremat.ir.seeds import Seeds
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture.capture import Capture
from autoremat.passes.resize import growth
from autoremat.planning.job import Job, Setting
from autoremat.planning.plan import Plan
from autoremat.planning.programs import joint_at

Numbers = NDArray[np.int64]

_MOST_PLANS = 64
_SPARE = 4
"""A step has room to spare if its tensors could take so many times as much. The rest is for
workspaces, which no formula bounds."""


@dataclass(eq=False)
class _Planned:
    """A plan that was made for exactly its sizes."""

    plan: Plan
    sizes: Sizes
    _needs: Numbers | None = None

    @functools.cached_property
    def numbers(self) -> Numbers:
        return _numbers(self.sizes)

    @property
    def is_plain(self) -> bool:
        return not (self.plan.variant or self.plan.solution.added_cost or self.plan.solution.moves)

    def needs(self, capture: Capture, seeds: Seeds) -> Numbers:
        if self._needs is None:
            self._needs = _needs(capture, seeds, self.sizes)
        return self._needs


@dataclass
class Ranges:
    """The plans of one capture, for one set of seeds and one allowance."""

    _planned: list[_Planned] = field(default_factory=list)

    def add(self, plan: Plan, sizes: Sizes) -> None:
        """If there are too many, the earliest goes."""
        self._planned = [*self._planned[1 - _MOST_PLANS :], _Planned(plan, sizes)]

    def find(self, capture: Capture, seeds: Seeds, sizes: Sizes, job: Job) -> Plan | None:
        plan = self._with_room(capture, seeds, sizes, job) or self._between(
            capture, seeds, sizes, job
        )
        return plan and dataclasses.replace(
            plan, report=functools.partial(plan.report_at, sizes, job)
        )

    def _with_room(self, capture: Capture, seeds: Seeds, sizes: Sizes, job: Job) -> Plan | None:
        general = [each for each in self._planned if self._is_general(each)]
        if not general or not capture.symbols.allows(sizes):
            return None
        high = max(general, key=lambda each: each.plan.solution.peak)
        if (workspace := high.plan.workspace) is None:
            return None
        solution, factor = high.plan.solution, growth(capture.symbols, sizes, high.sizes)
        # As attention's scores do, a workspace may grow with the square of its operands.
        most = math.ceil(factor * solution.peak + factor**2 * workspace) + int(_besides(job).sum())
        if _SPARE * most > min(solution.budget, job.device.free_bytes()):
            return None
        return dataclasses.replace(high.plan, solution=dataclasses.replace(solution, peak=most))

    def _between(self, capture: Capture, seeds: Seeds, sizes: Sizes, job: Job) -> Plan | None:
        own = _numbers(sizes)
        larger = (each for each in self._planned if (own <= each.numbers).all())
        fitting = (each for each in larger if (_besides(job) <= _besides(each.plan.job)).all())
        pairs = ((low, high) for high in fitting if (low := self._lower_end(own, high)))
        ends = min(pairs, key=lambda pair: pair[1].plan.solution.added_cost, default=None)
        if ends is None:
            return None
        (low, high), needs = ends, _needs(capture, seeds, sizes)
        # A variant may have sizes in its arguments, where both ends happen to agree on them.
        least = low.needs(capture, seeds) if high.plan.variant else 0
        if ((needs < least) | (needs > high.needs(capture, seeds))).any():
            return None
        return high.plan

    def _lower_end(self, numbers: Numbers, high: _Planned) -> _Planned | None:
        for low in self._sharing(high):
            if ((low.numbers <= numbers) | (high.is_plain & (low.numbers < high.numbers))).all():
                return low
        return None

    def _is_general(self, planned: _Planned) -> bool:
        """Whether it is the model's own graph, and owes nothing to any one of its sizes."""
        others = self._sharing(planned) if planned.is_plain else ()
        return any((other.numbers != planned.numbers).all() for other in others)

    def _sharing(self, planned: _Planned) -> list[_Planned]:
        return [each for each in self._planned if each.plan.program() is planned.plan.program()]


def applies(capture: Capture, job: Job) -> bool:
    """Whether the budget is the same at all sizes, and nothing else is checked for each."""
    is_fixed = job.options.limit.kind in ("bytes", "total", "auto") or job.history.declared
    is_alone = type(job.setting) is Setting and not job.is_one_of_several and not job.allowance
    return bool(capture.is_symbolic and is_fixed and is_alone and not job.is_compiled)


def _numbers(sizes: Sizes) -> Numbers:
    return np.array([number for _, number in sizes.values])


def _besides(job: Job) -> Numbers:
    return np.array([job.besides, *job.loss])


def _needs(capture: Capture, seeds: Seeds, sizes: Sizes) -> Numbers:
    """The bytes of each storage and workspace, and the elements of each tensor."""
    graph = joint_at(capture, seeds, sizes)
    nodes = (*graph.inputs, *graph.forward, *graph.backward)
    values = [graph.values[node] for node in nodes if node in graph.values]
    tensors = (*(value.nbytes for value in values), *(value.spec.numel for value in values))
    kernels = (graph.computations[node] for node in nodes if node in graph.computations)
    return np.array([*tensors, *(kernel.outcome.workspace for kernel in kernels)])
