"""Sets a graph that was traced with symbolic sizes to the sizes of one step."""

from __future__ import annotations

import dataclasses

from autoremat.devices import Device
from autoremat.ir import operators
from autoremat.ir.graph import JointGraph, Value
from autoremat.ir.spec import Call, Operand, Spec, substitute
from autoremat.ir.symbols import Sizes, Symbols


def resize(joint: JointGraph, symbols: Symbols, sizes: Sizes, device: Device) -> JointGraph:
    """`joint` with the bytes that it takes at `sizes`. The times stay as traced."""
    if not symbols.specs or sizes == symbols.traced:
        return joint
    distinct = {id(spec): spec for spec in symbols.specs.values()}
    concrete = {key: sizes.of(spec) for key, spec in distinct.items()}
    values = dict(joint.values)
    for node, symbolic in symbols.specs.items():
        spec, root = concrete[id(symbolic)], values[node].root
        nbytes = spec.extent * spec.dtype.itemsize if root is node else values[root].nbytes
        values[node] = Value(spec, root, nbytes)
    computations = dict(joint.computations)
    for node, call in symbols.calls.items():
        outcome = computations[node].outcome
        if operators.may_use_workspace(call.op, outcome):
            outcome = dataclasses.replace(outcome, workspace=device.workspace(_at(call, sizes)))
            computations[node] = dataclasses.replace(computations[node], outcome=outcome)
    return dataclasses.replace(joint, values=values, computations=computations)


def _at(call: Call, sizes: Sizes) -> Call:
    def operand(leaf: Operand) -> Operand:
        spec: Spec = sizes.of(leaf.spec)
        return dataclasses.replace(leaf, spec=spec)

    args, kwargs = substitute(sizes.of((call.args, call.kwargs)), Operand, operand)
    return dataclasses.replace(call, args=args, kwargs=kwargs)
