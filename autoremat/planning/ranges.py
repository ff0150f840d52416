"""Lets the plan for one size serve smaller ones, so that most new lengths need no plan at all.

A program that has been planned at two sizes is the one for the sizes between them too. It needs no
more there than at the larger size, provided that no tensor and no workspace is larger.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from autoremat.ir.seeds import Seeds
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture.capture import Capture
from autoremat.planning.job import Job, Setting
from autoremat.planning.plan import Plan
from autoremat.planning.programs import joint_at

Numbers = NDArray[np.int64]

_MOST_PLANS = 64


@dataclass(eq=False)
class _Planned:
    """A plan that was made for exactly its sizes."""

    plan: Plan
    sizes: Sizes
    needs: Numbers | None = None

    @functools.cached_property
    def numbers(self) -> Numbers:
        return _numbers(self.sizes)


@dataclass
class Ranges:
    """The plans of one capture, for one set of seeds and one allowance."""

    _planned: list[_Planned] = field(default_factory=list)

    def add(self, plan: Plan, sizes: Sizes) -> None:
        """If there are too many, the earliest goes."""
        self._planned = [*self._planned[1 - _MOST_PLANS :], _Planned(plan, sizes)]

    def find(self, capture: Capture, seeds: Seeds, sizes: Sizes, job: Job) -> Plan | None:
        own = _numbers(sizes)
        larger = (each for each in self._planned if (own <= each.numbers).all())
        bounding = (each for each in larger if self._is_in_range(own, each.plan))
        fitting = (each for each in bounding if (_besides(job) <= _besides(each.plan.job)).all())
        nearest = min(fitting, key=lambda each: each.plan.solution.added_cost, default=None)
        if nearest is None:
            return None
        if nearest.needs is None:
            nearest.needs = _needs(capture, seeds, nearest.sizes)
        if (_needs(capture, seeds, sizes) > nearest.needs).any():
            return None
        report = functools.partial(nearest.plan.report_at, sizes, job)
        return dataclasses.replace(nearest.plan, report=report)

    def _is_in_range(self, numbers: Numbers, plan: Plan) -> bool:
        """The model's own graph with nothing recomputed is as right for the smallest sizes."""
        same = [each.numbers for each in self._planned if each.plan.program() is plan.program()]
        least, most = np.min(same, axis=0), np.max(same, axis=0)
        is_plain = not (plan.variant or plan.solution.added_cost or plan.solution.moves)
        return bool(((least <= numbers) | (is_plain & (least < most))).all())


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
    """The bytes of each tensor and of each operator's workspace."""
    graph = joint_at(capture, seeds, sizes)
    nodes = (*graph.inputs, *graph.forward, *graph.backward)
    tensors = (graph.values[node].nbytes for node in nodes if node in graph.values)
    kernels = (graph.computations[node] for node in nodes if node in graph.computations)
    return np.array([*tensors, *(kernel.outcome.workspace for kernel in kernels)])
