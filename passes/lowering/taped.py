"""The constraints that running on the tape adds to a lowered graph.

Python owns each storage until it lets go, and operators keep their order. So the plan can only
decide what the tape holds beyond that, and what it recomputes once a backward pass has begun.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autoremat.ir.graph import JointGraph
from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.constraints import Reserve, Window

Key = tuple[int, int]
"""Names a storage in any run of one step: the tick that made it, and which result it is."""

MARGIN = 0.005
"""The share of the unplanned peak that is left free, for workspaces that are only scaled."""
UNPACK = "saved tensor"
"""The operator with which autograd takes back what it has saved."""


@dataclass(frozen=True)
class TapedStep:
    """What the tape's recorder has seen. Operators go by their numbers, storages by their names."""

    joint: JointGraph
    """Its forward is all that comes before the last backward pass."""
    turns: Sequence[int]
    """The operators at which backward passes begin."""
    released: Mapping[str, int]
    """The last operator during which Python holds a storage. The others outlive the step."""
    reserves: Sequence[Reserve]
    ticks: Sequence[tuple[int, object, int]]
    """Ticks count what the tape sees of every step: forward operators, and each unpacking. For
    each, the operator, what ran and the bytes that it made."""
    keys: Mapping[str, Key]
    nests: bool
    """Whether a backward pass made a graph of its own."""


def on_the_tape(lowered: Lowered, step: TapedStep) -> Lowered:
    """An operator may rerun once Python has let go of its results and a backward pass has begun."""
    problem, names = lowered.problem, lowered.names
    ops, opening = list(problem.ops), collections.defaultdict(list)
    for number, op in enumerate(ops):
        end = max((step.released.get(names[s], len(ops)) for s in op.makes), default=len(ops))
        if op.recomputable and end < problem.boundary:
            opening[step.turns[bisect.bisect_right(step.turns, end)]].append(number)
        else:
            ops[number] = dataclasses.replace(op, recomputable=False)
    problem = dataclasses.replace(
        problem,
        ops=tuple(ops),
        storages=tuple(
            dataclasses.replace(storage, held=name not in step.released)
            for storage, name in zip(problem.storages, names, strict=True)
        ),
        reserves=tuple(step.reserves),  # The tape has counted what lies around the step, too.
        windows=tuple(
            Window((*own,), ((turn, None),), "while Python runs") for turn, own in opening.items()
        ),
    )
    made = (
        pair for access in lowered.accesses[problem.boundary :] for pair in access.makes.items()
    )
    gradients = {root: name for root, name in made if name not in step.released}
    # If a later step departs from the plan, the tape must be able to recompute what it has sent.
    unmovable = frozenset(s for op in ops if not op.recomputable for s in op.makes)
    flow = dataclasses.replace(lowered.flow, gradients=gradients)
    return dataclasses.replace(lowered, problem=problem, flow=flow, unmovable=unmovable)


def held_by_python(lowered: Lowered, step: TapedStep) -> Lowered:
    """Each storage is read where Python lets go of it. Policies must not take that for data flow,
    so this comes after the pins."""
    ops = list(lowered.problem.ops)
    for storage, name in enumerate(lowered.names):
        at = step.released.get(name)
        if at is not None and storage not in (*ops[at].reads, *ops[at].makes):
            ops[at] = dataclasses.replace(ops[at], reads=(*ops[at].reads, storage))
    return dataclasses.replace(lowered, problem=dataclasses.replace(lowered.problem, ops=(*ops,)))
