"""Cuts a schedule into segments for Inductor, and writes each as a graph of its own.

A large segment is one layer's forward or backward, with its recomputations and heavy operators.
Its small segments are the light operators between heavy ones, for where the large one will not do.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoremat import compat
from autoremat.ir import operators
from autoremat.ir.graph import COEFFICIENT, JointGraph
from autoremat.ir.spec import Layout, Spec, named_arguments
from autoremat.ir.symbols import Sizes, Symbols
from autoremat.passes.emit import layouts, rewrite
from autoremat.passes.emit.calls import Views, result_of
from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.simulator import Run
from autoremat.values.layers import layers_of, numbered

aten = torch.ops.aten

_LIGHT = frozenset(
    (
        *("_log_softmax", "_safe_softmax", "_softmax", "_to_copy", "amax", "cat", "clone", "mean"),
        *("_log_softmax_backward_data", "_softmax_backward_data", "native_dropout_backward"),
        *("native_batch_norm", "native_layer_norm", "_fused_rms_norm", "sum"),
        *("native_batch_norm_backward", "native_layer_norm_backward", "_fused_rms_norm_backward"),
        *("select_backward", "slice_backward", "native_group_norm", "native_group_norm_backward"),
        *("max_pool2d_with_indices", "max_pool2d_with_indices_backward"),
    )
)
_HEAVY = re.compile(r"(add|b)?mm|convolution(_backward)?|_scaled_dot_product_\w+_attention\w*")
_RESTRIDING = aten.as_strided.default, aten._reshape_alias.default, aten.view.dtype
_MOST_RUNS = 256
"""Inductor's time grows faster than a graph does."""

Span = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Segment:
    """It holds for every size of a graph whose sizes vary."""

    graph: fx.Graph
    """Takes `takes` and then `sizes`."""
    takes: dict[str, Spec]
    gives: dict[str, Spec]
    sizes: tuple[Any, ...]
    """The SymPy expression of each size that an operator is given."""
    dying: frozenset[str]
    """The part of `takes` that nothing reads afterwards."""
    written: frozenset[str]
    """The step's inputs that it changes in place."""
    counted: tuple[str, ...]
    """Those of them whose version PyTorch's own kernel would raise."""
    channels_last: bool
    """Whether it has convolutions, and they are to run in that layout."""

    @functools.cached_property
    def key(self) -> str:
        """Equal for the same segment of two repeated layers, which then compile once."""
        specs = [*self.takes.values()], [*self.gives.values()]
        return f"{self.graph}{specs}{self.sizes}{self.channels_last}"

    @property
    def freed(self) -> tuple[bool, ...]:
        """For each of `takes`, whether it dies. That changes the peak, but not the code."""
        return tuple(name in self.dying for name in self.takes)


class Shapes:
    """The layouts of a lowered graph's tensors, in symbols where they vary."""

    def __init__(self, traced: JointGraph, symbols: Symbols, sizes: Sizes) -> None:
        self.sizes, self.symbols = sizes, symbols
        self.expressions = {node.name: size for size, node in symbols.nodes.items()}
        self._specs = {node.name: spec for node, spec in symbols.specs.items()}
        self._traced = {node.name: node for node in (*traced.forward, *traced.backward)}

    def of(self, node: fx.Node, spec: Spec) -> Spec:
        """`spec` is the one that `node` has at these sizes."""
        found = self._specs.get(node.name)
        if found is None or self.sizes.of(found).same_layout(spec):
            return found or spec
        return spec._replace(shape=found.shape, stride=Layout.of(spec).strides_for(found.shape))

    def cover(self, node: fx.Node, joint: JointGraph) -> bool:
        """Whether all is known of an operator. A variant's own nodes have sizes as numbers."""
        if not self._specs:
            return True
        todo = [node, *joint.computations[node].results]
        for part in todo:
            if part.op == "placeholder":
                continue
            is_root = part in joint.values and joint.values[part].root is part
            traced = self._traced.get(part.name)
            if traced is None or (traced.target != part.target and (part is node or not is_root)):
                return False
            if part is node or not is_root:
                todo += [source for source in part.all_input_nodes if source not in todo]
        return True


def spans(lowered: Lowered, runs: Sequence[Run], shapes: Shapes) -> dict[Span, list[Span]]:
    """The positions of each large segment, with those of its small ones."""
    cuts = rewrite.handovers(lowered, runs, {}) if lowered.early else {}
    # Inductor would move a copy or a wait, so each stays outside its segments.
    starts = (at in cuts or bool(run.moves or run.awaits) for at, run in enumerate(runs))
    kinds = [
        kind(lowered, run.op, run.again) if node and shapes.cover(node, lowered.joint) else None
        for run in runs
        for node in [lowered.accesses[run.op].node]
    ]
    pools = (lowered.problem.ops[run.op].pool for run in runs)
    places = zip(itertools.accumulate(starts), pools, _layers_of(lowered, runs), strict=True)
    labels = [each and place for each, place in zip(kinds, places, strict=True)]
    found, light = {}, [each == "light" for each in kinds]
    for first, last in _groups(labels, 0, len(runs)):
        for start in range(first, last, _MOST_RUNS):
            stop = min(start + _MOST_RUNS, last)
            if sum(light[start:stop]) > 1:
                found[start, stop] = [(a, b) for a, b in _groups(light, start, stop) if b > a + 1]
    return found


def _groups(labels: Sequence[object], start: int, stop: int) -> Iterator[Span]:
    for label, group in itertools.groupby(range(start, stop), labels.__getitem__):
        positions = list(group)
        if label:
            yield positions[0], positions[-1] + 1


def layers(lowered: Lowered) -> list[str]:
    """For each operator, the layer that it is in, or else ""."""
    origins = lowered.joint.origins
    modules = [origins[access.node].module if access.node else "" for access in lowered.accesses]
    found = {module: layer for module, layer in layers_of(modules).items() if numbered(layer)}
    return [found.get(module, "") for module in modules]


def _layers_of(lowered: Lowered, runs: Sequence[Run]) -> list[str]:
    """A recomputation goes with the first run that follows it."""
    own, found, layer = layers(lowered), [], ""
    for run in reversed(runs):
        layer = layer if run.again else own[run.op]
        found.append(layer)
    return found[::-1]


def kind(lowered: Lowered, number: int, again: bool) -> str | None:
    """ "light" if Inductor can fuse the operator, "heavy" if it calls it, and else None."""
    access, joint = lowered.accesses[number], lowered.joint
    node = access.node
    if node is None or not isinstance(node.target, compat.OpOverload):
        return None
    op, computation = node.target, joint.computations[node]
    # Random operators stay in ATen, so that they draw what they draw in plain PyTorch.
    if computation.generator is not None or op.namespace != "aten":
        return None
    if again and any(lowered.problem.storages[s].held for s in lowered.problem.ops[number].makes):
        return None
    nodes = (*node.all_input_nodes, *access.makes)
    tensors = [joint.values[n].spec for n in nodes if n in joint.values]
    if len({spec.device for spec in tensors}) > 1 or any(s.dtype.is_complex for s in tensors):
        return None
    if any(spec.device.type != joint.device.type for spec in tensors):
        return None
    if any(source.name.startswith(COEFFICIENT) for source in node.all_input_nodes):
        return None
    if any(_depends_on_layout(source, joint) for source in node.all_input_nodes):
        return None
    statistics = _statistics(node)
    if statistics:
        is_whole = all(source.op == "placeholder" for source in statistics)
        return "light" if is_whole and operators.name(op) in _LIGHT else None
    if computation.writes:
        twin = operators.out_of_place(op)
        is_whole = computation.writes == node.args[:1]
        return "light" if is_whole and twin is not None and _is_pointwise(twin) else None
    if access.ordered:
        return None
    if _is_pointwise(op) or operators.name(op) in _LIGHT:
        return "light"
    return "heavy" if _is_heavy(node) else None


def _depends_on_layout(view: fx.Node, joint: JointGraph) -> bool:
    """Inside a segment, layouts are Inductor's to choose."""
    if view.op == "placeholder" or (view in joint.values and joint.values[view].root is view):
        return False
    sources = view.all_input_nodes[:1]
    return view.target in _RESTRIDING or any(_depends_on_layout(n, joint) for n in sources)


def _is_heavy(node: fx.Node) -> bool:
    return callable(node.target) and bool(_HEAVY.fullmatch(operators.name(node.target)))


def _is_pointwise(op: compat.OpOverload) -> bool:
    return operators.has_tag(op, torch.Tag.pointwise)


def _statistics(node: Any) -> list[fx.Node]:
    names = operators.statistics(node.target, node.args, dict(node.kwargs))
    return [named_arguments(node.target, node.args, dict(node.kwargs))[name] for name in names]


def segment(
    lowered: Lowered, runs: Sequence[Run], shapes: Shapes, turned: frozenset[str] | None
) -> Segment:
    """With `turned`, convolutions run in channels-last, and those storages are passed in it."""
    writer = _Writer(lowered, shapes, turned)
    for run in runs:
        writer.write(run)
    return writer.finish()


class _Writer:
    """Nothing is written in place, except for the step's own inputs, at the very end."""

    def __init__(self, lowered: Lowered, shapes: Shapes, turned: frozenset[str] | None) -> None:
        self._lowered, self._joint, self._shapes = lowered, lowered.joint, shapes
        self._turned, self._convolves = turned, False
        self._graph = fx.Graph()
        self._views = Views(self._joint, self._graph, self._size, may_copy=True)
        self._holders: dict[str, fx.Node] = {}
        self._taken: dict[str, fx.Node] = {}
        self._sizes: dict[str, fx.Node] = {}
        self._takes: dict[str, Spec] = {}
        self._gives: dict[str, Spec] = {}
        self._dying: set[str] = set()
        self._counted: list[str] = []

    def write(self, run: Run) -> None:
        access, graph = self._lowered.accesses[run.op], self._graph
        node: Any = access.node
        op, args, kwargs = node.target, node.args, dict(node.kwargs)
        self._convolves |= layouts.is_convolution(node, self._joint)
        writes, statistics = self._joint.computations[node].writes, _statistics(node)
        if statistics and (run.again or not writes):
            (op, args), kwargs, writes = operators.without_statistics(op, args, kwargs), {}, ()
        elif writes:
            op = (
                aten._native_batch_norm_legit_functional.default
                if statistics
                else operators.out_of_place(op)
            )
        call = graph.call_function(
            op, *fx.map_arg((args, kwargs), lambda source: self._tensor(source, access.reads))
        )
        made = {r: result_of(graph, call, node, r) for r in access.makes if r not in writes}
        for index, root in enumerate(statistics if statistics and writes else writes):
            new = graph.call_method("__getitem__", (call, 3 + index)) if statistics else call
            made[root] = graph.call_function(
                aten.to.dtype, (new, self._joint.values[root].spec.dtype)
            )
        self._counted += [
            root.name for root in writes if not statistics and root not in access.makes
        ]
        for root, holder in made.items():
            self._holders[access.makes.get(root, root.name)] = holder
        self._gives.update({name: self._spec(root, name) for root, name in access.makes.items()})
        for name in self._lowered.freed(run):
            if self._gives.pop(name, None) is None:
                self._dying.add(name)

    def finish(self) -> Segment:
        graph, inputs = self._graph, {node.name for node in self._joint.inputs}
        written = [
            n for n, old in self._taken.items() if self._holders[n] is not old and n in inputs
        ]
        for name in written:
            graph.call_function(aten.copy_.default, (self._taken[name], self._holders[name]))
        graph.output(tuple(self._holders[name] for name in self._gives))
        for holder in reversed([*self._taken.values(), *self._sizes.values()]):
            if (first := next(iter(graph.nodes))) is not holder:
                first.prepend(holder)
        sizes = tuple(self._shapes.expressions[name] for name in self._sizes)
        dying = frozenset(self._dying.intersection(self._takes))
        changes = frozenset(written), (*self._counted,)
        channels_last = self._convolves and self._turned is not None
        return Segment(graph, self._takes, self._gives, sizes, dying, *changes, channels_last)

    def _tensor(self, node: fx.Node, versions: Mapping[fx.Node, str]) -> fx.Node:
        if node not in self._joint.values:
            return self._size(node)
        root = self._joint.values[node].root
        name = versions.get(root, root.name)
        if name not in self._holders:
            self._takes[name] = self._spec(root, name)
            self._holders[name] = self._taken[name] = self._graph.placeholder(
                f"x{len(self._takes)}"
            )
        return self._views.of(self._holders[name], node)

    def _size(self, node: fx.Node) -> fx.Node:
        if node.name not in self._sizes:
            self._sizes[node.name] = self._graph.placeholder(f"n{len(self._sizes)}")
        return self._sizes[node.name]

    def _spec(self, root: fx.Node, name: str) -> Spec:
        spec = self._shapes.of(root, self._joint.values[root].spec)
        return layouts.turned(spec) if name in (self._turned or ()) else spec
