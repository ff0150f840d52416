"""Shares one rank's budget among its chunks of a pipeline and their micro-batches in flight.

The schedule is replayed to find what else is alive whenever a chunk runs. That is linear in the
bytes that each chunk keeps, so each gets a cap on those, and the caps leave each a room of its own
to be planned in. A few sets of caps are tried, not all.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from autoremat.planner.constraints import Cap, Reserve
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.simulator import simulate

Action = tuple[int, str]
"""A stage, and "F", "B", or for a split backward "I" and "W". Where the schedule allocates its
receive buffers as it goes, also "RECV_F" and "RECV_B"."""
Caps = Mapping[int, int]
Solve = Callable[[Problem, int | None], Schedule | None]
"""Within a budget or on the least memory. None if nothing was found to fit."""

_SHRINK = 0.85
_TRIALS = 14


def actions_of_1f1b(stage: int, stages: int, micro_batches: int) -> tuple[Action, ...]:
    ahead = min(micro_batches, stages - stage)
    kinds = "F" * ahead + "BF" * (micro_batches - ahead) + "B" * ahead
    return tuple((stage, kind) for kind in kinds)


@dataclass(frozen=True)
class RankSchedule:
    """What one rank does in a step."""

    actions: tuple[Action, ...]
    stages: int
    returns_outputs: bool
    holds_sends: bool
    """Whether what is sent stays in memory to the end of the step, as it does outside 1F1B."""
    unreleased: tuple[int, int]
    """Otherwise, of how many finished passes the output and the input's gradient may remain."""

    @property
    def allocates_receives(self) -> bool:
        return any(kind.startswith("RECV") for _, kind in self.actions)

    def splits(self, stage: int) -> bool:
        """The first stage has no input gradient, so its whole backward waits for "W"."""
        return stage > 0 and (stage, "I") in self.actions


@dataclass(frozen=True)
class Footprint:
    """The bytes that one micro-batch takes under a plan."""

    kept: int
    forward: int
    """The peak of the forward pass alone."""
    peak: int

    @classmethod
    def of(cls, problem: Problem, schedule: Schedule) -> Footprint:
        run = simulate(problem, schedule)
        forward = max((r.during for r in run.runs[: schedule.index(problem.boundary)]), default=0)
        kept = sum(problem.storages[storage].size for storage in run.kept)
        return cls(kept, forward, run.peak)


@dataclass(frozen=True)
class TracedChunk:
    """One stage. Sizes are bytes, and for one micro-batch except where they are the step's."""

    problem: Problem
    """A pass that adds each gradient to an earlier one and lets it go."""
    first_peak: int
    """The unplanned peak of the pass that makes the gradients."""
    gradients: int
    outputs: int
    input_gradients: int
    loss: int
    """What the schedule's loss function keeps for its backward."""
    inputs: int = 0
    """What a pass is given, where that is more than the inputs that get a gradient."""
    standing: int = 0
    """What is held all through the step."""
    at_end: int = 0
    """What the step's end adds to that."""

    @cached_property
    def plain(self) -> Footprint:
        return Footprint.of(self.problem, tuple(range(len(self.problem.ops))))


def capped(problem: Problem, cap: int) -> Problem:
    """With at most `cap` bytes kept for the backward pass."""
    return problem.constrained(caps=[Cap(cap, problem.boundary)])


def keeping_least(problem: Problem) -> Problem:
    """With a large reserve between the passes, so that the lowest peak means keeping the least."""
    size, turn = 2 * simulate(problem, range(len(problem.ops))).peak, problem.boundary
    return problem.constrained([Reserve(size, turn, turn, "other micro-batches")])


@dataclass(frozen=True)
class _Moment:
    """What else is alive as a pass runs."""

    stage: int | None
    kind: str
    in_flight: tuple[tuple[int, int], ...]
    fixed: int

    def held(self, kept: Caps) -> int:
        return self.fixed + sum(count * kept[stage] for stage, count in self.in_flight)


class StepMemory:
    """A rank's memory through one step, as a function of what each of its chunks keeps."""

    def __init__(self, schedule: RankSchedule, chunks: Mapping[int, TracedChunk]) -> None:
        self.schedule, self.chunks = schedule, chunks
        self._moments = set(self._replay())

    @cached_property
    def unplanned(self) -> int:
        plain = {stage: chunk.plain for stage, chunk in self.chunks.items()}
        return self.peak(plain, are_plain=True)

    def summary(self) -> str:
        counts = []
        for stage in sorted(self.chunks):
            others = (dict(m.in_flight).get(stage, 0) for m in self._moments if m.stage == stage)
            counts.append(f"{1 + max(others)} of stage {stage}")
        return f"micro-batches in flight (up to {' and '.join(counts)})"

    def peak(self, plans: Mapping[int, Footprint], are_plain: bool = False) -> int:
        kept = {stage: plan.kept for stage, plan in plans.items()}

        def own(moment: _Moment) -> int:
            if moment.stage is None:
                return 0
            chunk, plan = self.chunks[moment.stage], plans[moment.stage]
            if moment.kind == "first" and are_plain:
                return min(plan.peak, chunk.first_peak - chunk.gradients)
            return plan.forward if moment.kind == "F" else plan.peak

        return max(moment.held(kept) + own(moment) for moment in self._moments)

    def room(self, stage: int, caps: Caps, budget: int) -> int:
        """What `stage` may use for one pass. Negative if the step's end does not fit."""
        if any(m.held(caps) > budget for m in self._moments if m.stage is None):
            return -1
        return budget - max(m.held(caps) for m in self._moments if m.stage == stage)

    def search(self, budget: int, solve: Solve) -> tuple[float, Caps] | None:
        """The least added seconds among the caps that are tried, and those caps."""
        best: tuple[float, Caps] | None = None
        share = self._largest_share(budget)
        for _ in range(_TRIALS):
            caps = self._caps(share)
            added = self._added(caps, budget, solve)
            if best is not None and added >= best[0]:
                break
            best = (added, caps) if added < math.inf else None
            share *= _SHRINK
        return best

    def leanest(self, solve: Solve) -> tuple[int, dict[int, Schedule]]:
        """The least budget found, and the schedules that need it."""
        found = []
        for change in (keeping_least, lambda problem: problem):
            schedules = {s: solve(change(c.problem), None) or () for s, c in self.chunks.items()}
            plans = {s: Footprint.of(c.problem, schedules[s]) for s, c in self.chunks.items()}
            evened = {s: dataclasses.replace(p, forward=p.peak) for s, p in plans.items()}
            found.append((self.peak(evened), schedules))
        return min(found, key=lambda entry: entry[0])

    def _caps(self, share: float) -> Caps:
        return {
            stage: chunk.outputs + int(share * (chunk.plain.kept - chunk.outputs))
            for stage, chunk in self.chunks.items()
        }

    def _largest_share(self, budget: int) -> float:
        """The largest share to keep at which each chunk also has room for its plain backward."""
        low, high = 0.0, 1.0
        for _ in range(20):
            caps = self._caps(middle := (low + high) / 2)
            fits = all(
                self.room(stage, caps, budget) >= caps[stage] + chunk.plain.peak - chunk.plain.kept
                for stage, chunk in self.chunks.items()
            )
            low, high = (middle, high) if fits else (low, middle)
        has_others = any(moment.in_flight for moment in self._moments)
        return max(low, _SHRINK**_TRIALS) if has_others else 1.0

    def _added(self, caps: Caps, budget: int, solve: Solve) -> float:
        total = 0.0
        for stage, chunk in self.chunks.items():
            room = self.room(stage, caps, budget)
            schedule = solve(capped(chunk.problem, caps[stage]), room) if room > 0 else None
            if schedule is None:
                return math.inf
            total += simulate(chunk.problem, schedule).added_cost
        return total

    def _replay(self) -> Iterator[_Moment]:
        in_flight: collections.Counter[int] = collections.Counter()
        done: collections.Counter[int] = collections.Counter()
        received: collections.Counter[Action] = collections.Counter()

        def moment(stage: int | None, kind: str, extra: int = 0) -> _Moment:
            fixed = extra + sum(self._left(s, in_flight[s], done[s]) for s in self.chunks)
            fixed += sum(count * self._buffer(*action) for action, count in received.items())
            return _Moment(stage, kind, tuple(sorted((+in_flight).items())), fixed)

        for stage, kind in self.schedule.actions:
            if kind.startswith("RECV"):
                received[stage, kind] += 1
            elif kind == "F":
                yield moment(stage, "F")
                in_flight[stage] += 1
            elif kind in ("B", "I" if self.schedule.splits(stage) else "W"):
                in_flight[stage] -= 1
                if done[stage]:
                    yield moment(stage, "B")
                else:
                    yield moment(stage, "first", self.chunks[stage].gradients)
                done[stage] += 1
            if kind in ("B", "W"):
                received -= collections.Counter([(stage, "RECV_F"), (stage, "RECV_B")])
        last = self.schedule.stages - 1
        is_merged = last in self.chunks and self.schedule.returns_outputs
        merged = done[last] * self.chunks[last].outputs if is_merged else 0
        yield moment(None, "end", merged + sum(chunk.at_end for chunk in self.chunks.values()))

    def _buffer(self, stage: int, kind: str) -> int:
        chunk = self.chunks[stage]
        return max(chunk.inputs, chunk.input_gradients) if kind == "RECV_F" else chunk.outputs

    def _left(self, stage: int, in_flight: int, done: int) -> int:
        """What the schedule holds for a stage, besides what its passes in flight have kept."""
        chunk, rank = self.chunks[stage], self.schedule
        outputs, recent = (done if rank.holds_sends else min(done, n) for n in rank.unreleased)
        if stage == rank.stages - 1:
            outputs = done if rank.returns_outputs else min(done, 1)
        sent = outputs * chunk.outputs + recent * chunk.input_gradients
        return chunk.standing + chunk.gradients * bool(done) + in_flight * chunk.loss + sent
