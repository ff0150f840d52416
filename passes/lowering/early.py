"""Makes room in a problem for the optimizer's update, at the end or as each gradient is ready."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.problem import Schedule
from autoremat.values.update import Update

_LATE = "late:"


def with_update(lowered: Lowered, update: Update, variant: Collection[str]) -> Lowered:
    """A gradient is held to the end all the same if `variant` has it as late."""
    joint, problem = lowered.joint, lowered.problem
    ops, storages = list(problem.ops), list(problem.storages)
    numbers = {name: number for number, name in enumerate(lowered.names)}
    last = lowered.last_uses(range(len(ops)))
    room: dict[int, int] = {}
    early = {}
    for slot, node in joint.gradients.items():
        name = lowered.flow.gradients[joint.values[node].root]
        parameter, storage = joint.inputs[joint.slot_inputs[slot]], numbers[name]
        at = len(ops) - 1
        if update.early and slot not in joint.split and _LATE + parameter.name not in variant:
            # Not before the parameter's last reader, such as the gradient of the layer's input.
            at, early[name] = max(last[name], last.get(parameter.name, 0)), parameter
            storages[storage] = dataclasses.replace(storages[storage], held=False)
            if storage not in (*ops[at].reads, *ops[at].makes):
                ops[at] = dataclasses.replace(ops[at], reads=(*ops[at].reads, storage))
        needed = int(update.copies * lowered.device.footprint(joint.values[parameter].nbytes))
        room[at] = max(room.get(at, 0), needed + update.extra)
    freed = {numbers[name] for name in early}
    for number in range(problem.boundary, len(ops)):
        op = ops[number]
        ops[number] = dataclasses.replace(
            op,
            workspace=max(op.workspace, room.get(number, 0)),
            reuses=tuple(storage for storage in op.reuses if storage not in freed),
            ordered=op.ordered or update.early,
        )
    problem = dataclasses.replace(problem, ops=tuple(ops), storages=tuple(storages))
    return dataclasses.replace(lowered, problem=problem, early=early)


def too_early(lowered: Lowered, schedule: Schedule) -> list[str]:
    """The changes that delay each update which comes before a rerun that reads its parameter."""
    if not lowered.early:
        return []
    last = lowered.last_uses(schedule)
    return [
        _LATE + parameter.name
        for name, parameter in lowered.early.items()
        if last.get(parameter.name, 0) > last[name]
    ]
