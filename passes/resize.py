"""Sets a graph that was traced with symbolic sizes to the sizes of one step."""

from __future__ import annotations

import dataclasses

from autoremat.devices import Device, costs
from autoremat.devices.sampling import Sampler
from autoremat.ir import operators
from autoremat.ir.graph import JointGraph, Value
from autoremat.ir.spec import Call, Operand, Outcome, Spec, substitute
from autoremat.ir.symbols import Sizes, Symbols


def resize(joint: JointGraph, symbols: Symbols, sizes: Sizes, device: Device) -> JointGraph:
    """`joint` with the bytes that it takes at `sizes`. Its times are scaled, not taken again."""
    if symbols_at := symbols.arguments(sizes):
        joint = dataclasses.replace(joint, numbers=symbols_at)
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
    probe = Sampler(device.glance, device, None)
    outcomes: dict[object, Outcome] = {}
    for node, call in symbols.calls.items():
        computation = computations.get(node)
        if computation is None or computation.outcome.returns is None:
            continue
        # Every layer makes the same calls, and evaluating their sizes is what takes the time.
        given = (values.get(n) or symbols_at.get(n.name) for n in node.all_input_nodes)
        key = computation.signature, *(getattr(value, "spec", value) for value in given)
        if key not in outcomes:
            outcomes[key] = _outcome(
                computation.outcome, _at(call, symbols.traced), _at(call, sizes), probe
            )
        computations[node] = dataclasses.replace(computation, outcome=outcomes[key])
    return dataclasses.replace(joint, values=values, computations=computations, is_resized=True)


def _outcome(outcome: Outcome, traced: Call, call: Call, probe: Sampler) -> Outcome:
    """A workspace is measured, as kernels are picked by size and no formula bounds them all."""
    if call.signature == traced.signature:  # Only another call's sizes or numbers have changed.
        return outcome
    seconds = outcome.seconds * costs.work(call) / costs.work(traced)
    if operators.may_use_workspace(call.op, outcome):
        return dataclasses.replace(outcome, seconds=seconds, workspace=probe(call).workspace)
    probe.note(call)
    return dataclasses.replace(outcome, seconds=seconds)


def _at(call: Call, sizes: Sizes) -> Call:
    def operand(leaf: Operand) -> Operand:
        spec: Spec = sizes.of(leaf.spec)
        return dataclasses.replace(leaf, spec=spec)

    args, kwargs = substitute(sizes.of((call.args, call.kwargs)), Operand, operand)
    return dataclasses.replace(call, args=args, kwargs=kwargs)
