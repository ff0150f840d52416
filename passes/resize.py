"""Sets a graph that was traced with symbolic sizes to the sizes of one step."""

from __future__ import annotations

import dataclasses

from autoremat.devices import Device, costs
from autoremat.devices.sampling import Sampler
from autoremat.ir import operators
from autoremat.ir.graph import Computation, JointGraph, Value
from autoremat.ir.spec import Call, Operand, Outcome, Spec, substitute
from autoremat.ir.symbols import Sizes, Symbols


def resize(joint: JointGraph, symbols: Symbols, sizes: Sizes, device: Device) -> JointGraph:
    """`joint` with the bytes that it takes at `sizes`. Its times are scaled, not taken again."""
    numbers = symbols.arguments(sizes)
    if not symbols.specs or sizes == symbols.traced:
        return dataclasses.replace(joint, numbers=numbers) if numbers else joint
    distinct = {id(spec): spec for spec in symbols.specs.values()}
    specs = {key: sizes.of(spec) for key, spec in distinct.items()}
    extents = {key: spec.extent * spec.dtype.itemsize for key, spec in specs.items()}
    values = dict(joint.values)
    for node, symbolic in symbols.specs.items():
        root = values[node].root
        nbytes = extents[id(symbolic)] if root is node else values[root].nbytes
        values[node] = Value(specs[id(symbolic)], root, nbytes)
    computations = dict(joint.computations)
    probe = Sampler(device.glance, device, None)
    outcomes: dict[int, Outcome] = {}
    for node, call in symbols.calls.items():
        old = computations.get(node)
        if old is None or old.outcome.returns is None:
            continue
        # Repeated layers share their calls, and evaluating a call's sizes is what takes the time.
        if (outcome := outcomes.get(id(call))) is None:
            traced = _at(call, symbols.traced)
            outcome = outcomes[id(call)] = _outcome(old.outcome, traced, _at(call, sizes), probe)
        computations[node] = Computation(
            old.signature, outcome, old.results, old.writes, old.generator, old.grad_mode
        )
    return dataclasses.replace(
        joint, numbers=numbers, values=values, computations=computations, resized_from=joint
    )


def growth(symbols: Symbols, sizes: Sizes, over: Sizes) -> float:
    """The largest factor by which a tensor is larger at `sizes` than at `over`."""
    distinct = {id(spec): spec for spec in symbols.specs.values()}.values()
    pairs = ((sizes.of(spec), over.of(spec)) for spec in distinct)
    factors = (max(a.numel / (b.numel or 1), a.extent / (b.extent or 1)) for a, b in pairs)
    return max([1.0, *factors])


def _outcome(outcome: Outcome, traced: Call, call: Call, probe: Sampler) -> Outcome:
    """A workspace is measured, as kernels are picked by size and no formula bounds them all."""
    if call.signature == traced.signature:  # Only another call's sizes or numbers have changed.
        return outcome
    seconds = outcome.seconds * costs.work(call) / costs.work(traced)
    if operators.may_use_workspace(call, outcome):
        return dataclasses.replace(outcome, seconds=seconds, workspace=probe(call).workspace)
    probe.note(call)
    return dataclasses.replace(outcome, seconds=seconds)


def _at(call: Call, sizes: Sizes) -> Call:
    def operand(leaf: Operand) -> Operand:
        spec: Spec = sizes.of(leaf.spec)
        return dataclasses.replace(leaf, spec=spec)

    args, kwargs = substitute(sizes.of((call.args, call.kwargs)), Operand, operand)
    return dataclasses.replace(call, args=args, kwargs=kwargs)
