"""When to search for a large graph's fastest plan: once the steps so far could have paid for it.

Until then they run a quick plan. That costs a short run little, and a long one at most about as
much again as the search. Steps are counted, not timed, and the count is a power of two. So
replicas with like plans stop for their searches at the same step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from autoremat.planner.problem import Problem

_LARGE = 2000
"""A graph with fewer operators is searched at once, in a few seconds."""
_SECONDS_PER_OP, _WITH_ROOM = 5e-3, 1e-3
"""What the search took for Llama-3-8B with LoRA, and where nothing had to be recomputed."""
_BY_VARIANTS = 0.05
"""The share of a step that another variant is taken to save."""
_FEWEST_STEPS = 4


@dataclass
class Pace:
    """Counts one model's steps."""

    steps: int = 0
    due: float = math.inf
    """The step after which a search that has been put off takes place."""
    searched: set[bytes] = field(default_factory=set)
    """The outlines of the large graphs that have had their search since that step."""

    @property
    def is_over(self) -> bool:
        return self.steps >= self.due

    def end_step(self) -> None:
        self.steps += 1

    def may_wait(self, problem: Problem) -> bool:
        return is_large(problem) and not self.is_over and _steps_to_pay(problem, 0.0, False) > 0

    def put_off(self, problem: Problem, added: float) -> bool:
        """Whether a plan that adds so many seconds to `problem` will do for now."""
        steps = _steps_to_pay(problem, added, not added)
        if steps > self.steps:
            self.due = min(self.due, steps)
        return steps > self.steps

    def takes_over(self, problem: Problem) -> bool:
        """True once for each large graph, after the wait."""
        if not (self.is_over and is_large(problem)) or problem.outline in self.searched:
            return False
        self.searched.add(problem.outline)
        return True


def is_large(problem: Problem) -> bool:
    return len(problem.ops) >= _LARGE


def _steps_to_pay(problem: Problem, added: float, has_room: bool) -> int:
    """0 if it takes only a few."""
    cost = len(problem.ops) * (_WITH_ROOM if has_room else _SECONDS_PER_OP)
    steps = cost / max(added + _BY_VARIANTS * problem.step_cost, 1e-6)
    return 1 << math.ceil(math.log2(steps)) if steps >= _FEWEST_STEPS else 0
