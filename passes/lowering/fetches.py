"""Gives each parked weight an operator that fetches it, so that the planner sees its memory."""

from __future__ import annotations

import dataclasses
import functools

from torch import fx

from autoremat.devices import parked
from autoremat.ir.edit import Editor
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Call, Outcome, Result
from autoremat.ir.uses import Uses


def with_fetches(joint: JointGraph) -> JointGraph:
    """A fetch comes just before the first reader. An output that is a view stays parked."""
    if not joint.parked:
        return joint
    uses, editor, views = Uses(joint), Editor(joint, _outcome), dict[fx.Node, fx.Node]()

    def fetch(weight: fx.Node) -> None:
        views.update({n: editor.copy_of(n) for n in joint.outputs if uses.root(n) is weight})
        fetched = editor.call(parked.fetch, weight)
        fetched.name = f"{weight.name}_fetched"
        editor.redirect(weight, fetched)

    for weight in (joint.inputs[position] for position in joint.parked):
        for first in uses.readers[weight][:1]:
            editor.before(first, functools.partial(fetch, weight))
    found = editor.finish()
    outputs = tuple(map(views.get, joint.outputs, found.outputs))
    return dataclasses.replace(found, outputs=outputs)


def _outcome(call: Call) -> Outcome:
    spec = call.operands[0].spec
    return Outcome(Result(spec, spec.extent * spec.dtype.itemsize))
