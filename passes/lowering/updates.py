"""Makes room in a problem for the optimizer's update, at the end or as each gradient is ready."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Collection

from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.constraints import Reserve, Window
from autoremat.planner.problem import Runs
from autoremat.values.update import Update


def with_update(
    lowered: Lowered, update: Update, required: Runs, only: Collection[int] | None = None
) -> Lowered:
    """`required` has the recomputations that must happen, which an update then waits for.

    `only` has the positions of the inputs that are updated, if not all are.
    """
    joint, problem = lowered.joint, lowered.problem
    ops, storages = list(problem.ops), list(problem.storages)
    numbers = {name: number for number, name in enumerate(lowered.names)}
    # For each position, the first run that is there or comes next.
    stages = list(itertools.accumulate(required, max))
    firsts = [stage + (stage == before) for before, stage in itertools.pairwise([-1, *stages])]
    last = {name: firsts[at] for name, at in lowered.last_uses(required).items()}
    readers = collections.defaultdict(list)
    for number, access in enumerate(lowered.accesses):
        for source in access.inputs if ops[number].recomputable else ():
            readers[source].append(number)
    room: dict[int, int] = {}
    early, windows = {}, []
    for slot, node in joint.gradients.items():
        if only is not None and joint.slot_inputs[slot] not in only:
            continue
        parameter, at = joint.inputs[joint.slot_inputs[slot]], len(ops) - 1
        if update.early and slot not in joint.split:
            name = lowered.flow.gradients[joint.values[node].root]
            storage = numbers[name]
            # Not before the parameter's last reader, such as the gradient of the layer's input.
            at, early[name] = max(last[name], last.get(parameter.name, 0)), parameter
            storages[storage] = dataclasses.replace(storages[storage], held=False)
            if storage not in (*ops[at].reads, *ops[at].makes):
                ops[at] = dataclasses.replace(ops[at], reads=(*ops[at].reads, storage))
            windows += [Window((*readers[parameter],), ((0, at),), "after its weight's update")]
        needed = int(update.copies * lowered.device.footprint(joint.values[parameter].nbytes))
        room[at] = max(room.get(at, 0), needed + update.extra)
    freed = {numbers[name] for name in early}
    for number in range(problem.boundary, len(ops) if early else 0):
        reuses = tuple(storage for storage in ops[number].reuses if storage not in freed)
        ops[number] = dataclasses.replace(ops[number], reuses=reuses, ordered=True)
    # An update comes when the operator before it has let go of its workspace.
    reserves = [
        Reserve(max(size - ops[at].workspace, 0), at, at if early else None, "the update", pool)
        for at, size in room.items()
        for pool in range(len(problem.pools) or 1)
    ]
    problem = dataclasses.replace(problem, ops=tuple(ops), storages=tuple(storages))
    changed = dataclasses.replace(lowered, problem=problem, early=early)
    return changed.constrained(reserves=reserves, windows=windows)
