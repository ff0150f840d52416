"""Turns views and in-place writes into plain data flow between versions of storages.

A write in place reads one version of a storage and makes the next. The planner may then treat it
like any other operator: the rewrite clones the old version if something still needs it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from autoremat.ir import operators
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import named_arguments


@dataclass(frozen=True)
class Access:
    """The storages that one kernel touches, each as its root and the name of a version."""

    node: fx.Node | None
    """None for the boundary, where the outputs' gradients arrive."""
    reads: Mapping[fx.Node, str]
    makes: Mapping[fx.Node, str]
    inputs: frozenset[fx.Node] = frozenset()
    """The graph's inputs that its results depend on."""
    recomputable: bool = False
    ordered: bool = True


@dataclass(frozen=True)
class Dataflow:
    """A joint graph's kernels in order, without those whose results nothing needs."""

    accesses: tuple[Access, ...]
    boundary: int
    outputs: Mapping[fx.Node, str]
    """The versions that the forward returns."""
    gradients: Mapping[fx.Node, str]
    irreplaceable: frozenset[str]
    """Versions from the forward that no backward pass could make again."""
    written_inputs: frozenset[fx.Node]


def analyse(joint: JointGraph) -> Dataflow:
    inputs = frozenset(joint.inputs)
    kernels = [n for n in (*joint.forward, *joint.backward) if n in joint.computations]
    written = inputs & {root for node in kernels for root in joint.computations[node].writes}
    versions = _Versions(joint, inputs, written)

    forward = [versions.access(n, forward=True) for n in joint.forward if n in joint.computations]
    outputs = versions.latest(joint.outputs)
    wanted = {name for access in forward if access.recomputable for name in access.reads.values()}
    wanted.update(versions.current.values())
    pinned = {
        name for access in forward if not access.recomputable for name in access.makes.values()
    }

    boundary = Access(None, {}, versions.advance(joint.tangents.values()))
    backward = [
        versions.access(n, forward=False) for n in joint.backward if n in joint.computations
    ]
    gradients = versions.latest(joint.gradients.values())
    irreplaceable = frozenset(pinned & wanted)
    accesses = _live(
        [*forward, boundary, *backward], {*outputs.values(), *gradients.values(), *irreplaceable}
    )
    position = next(index for index, access in enumerate(accesses) if access is boundary)
    return Dataflow(accesses, position, outputs, gradients, irreplaceable, written)


class _Versions:
    """The name of each root's current version, as `analyse` walks the graph."""

    def __init__(
        self, joint: JointGraph, inputs: frozenset[fx.Node], written: frozenset[fx.Node]
    ) -> None:
        self._joint, self._inputs, self._written = joint, inputs, written
        self._counts: dict[fx.Node, int] = {}
        self.current: dict[fx.Node, str] = {}

    def advance(self, roots: Iterable[fx.Node]) -> dict[fx.Node, str]:
        made = {}
        for root in roots:
            count = self._counts[root] = self._counts.get(root, -1) + 1
            made[root] = self.current[root] = f"{root.name}.{count}" if count else root.name
        return made

    def latest(self, nodes: Iterable[fx.Node]) -> dict[fx.Node, str]:
        return {root: self.current[root] for root in self._roots(nodes) if root not in self._inputs}

    def access(self, node: fx.Node, *, forward: bool) -> Access:
        computation = self._joint.computations[node]
        op, args, kwargs = node.target, node.args, dict(node.kwargs)
        assert not isinstance(op, str)
        names = operators.statistics(op, args, kwargs)
        statistics = [named_arguments(op, args, kwargs)[name] for name in names]  # type: ignore[arg-type]
        reads = self.latest(node.all_input_nodes)
        used = self._roots(source for source in node.all_input_nodes if source not in statistics)
        overwritten = [root for root in computation.writes if root not in self._inputs]
        makes = self.advance((*overwritten, *computation.results))
        # An input that the step writes to, such as a buffer, will hold something else by the
        # time of a rerun: even another forward pass may have come between.
        stable = self._written.isdisjoint(used) and not (overwritten and statistics)
        touches_state = not self._written.isdisjoint(self._roots(node.all_input_nodes))
        stable = stable and not operators.runs_once(op)
        has_effect = computation.generator is not None or touches_state or operators.is_shared(op)
        return Access(
            node,
            reads,
            makes,
            self._inputs.intersection(used),
            recomputable=forward and stable and bool(makes),
            ordered=has_effect or not makes or isinstance(op, operators.Observed),
        )

    def _roots(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        values = self._joint.values
        return [values[node].root for node in nodes if node in values]


def _live(accesses: Sequence[Access], needed: set[str]) -> tuple[Access, ...]:
    """Without the kernels that have no effect and whose results nothing needs."""
    kept = []
    for access in reversed(accesses):
        if access.ordered or not needed.isdisjoint(access.makes.values()):
            needed.update(access.reads.values())
            kept.append(access)
    return tuple(reversed(kept))
