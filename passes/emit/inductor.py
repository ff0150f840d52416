"""Compiles segments of a schedule with Inductor, without letting them break the budget.

These segments are the light operators between heavy ones. A recomputation sits just before its
consumer, so it is fused into it. Given more at once, Inductor could reorder them and hold them all.
Each compiled segment is measured, and is used only where it is faster and its real peak fits.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoremat import compat, devices
from autoremat.devices import stand_ins
from autoremat.devices.measure import time_and_peak
from autoremat.ir import operators
from autoremat.ir.spec import Operand, Spec
from autoremat.passes.emit import rewrite
from autoremat.passes.emit.calls import Views, result_of
from autoremat.passes.emit.rewrite import Fused
from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.simulator import Run, Simulation

_WORTH_COMPILING = 0.002
"""The least share of the step's time for which a distinct segment is worth compiling."""
_FUSED_SHARE = 0.3
"""Of its own time, what an operator is taken to cost if its result is never written to memory."""
_FUSIBLE = frozenset(
    [
        "_log_softmax",
        "_log_softmax_backward_data",
        "_safe_softmax",
        "_softmax",
        "_softmax_backward_data",
        "_to_copy",
        "amax",
        "cat",
        "clone",
        "mean",
        "native_batch_norm",
        "native_batch_norm_backward",
        "native_layer_norm",
        "native_layer_norm_backward",
        "native_dropout_backward",
        "select_backward",
        "slice_backward",
        "sum",
        "_fused_rms_norm",
        "_fused_rms_norm_backward",
    ]
)


@dataclass(frozen=True)
class Fusion:
    fused: dict[int, Fused]
    peak: int
    segments: int
    """How many were tried, of which `len(fused)` are used."""


@dataclass(frozen=True)
class _Segment:
    start: int
    runs: tuple[Run, ...]
    module: fx.GraphModule
    takes: dict[str, Spec]
    gives: dict[str, Spec]
    seconds: float

    @property
    def key(self) -> str:
        """Equal for the same segment of two repeated layers, which then compile once."""
        return f"{self.module.code}{list(self.takes.values())}{list(self.gives.values())}"


@dataclass(frozen=True)
class _Kernel:
    call: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    seconds: float
    peak: int


def with_fused_costs(lowered: Lowered) -> Lowered:
    """The problem as it will run, where an operator that only feeds fusible ones is cheap."""
    ops = lowered.problem.ops
    fusible = [_is_fusible(lowered, number, again=False) for number in range(len(ops))]
    written = {s for op, fuses in zip(ops, fusible, strict=True) if not fuses for s in op.reads}
    written.update(s for s, storage in enumerate(lowered.problem.storages) if storage.held)
    ops = tuple(
        dataclasses.replace(op, cost=op.cost * _FUSED_SHARE)
        if fuses and written.isdisjoint(op.makes)
        else op
        for op, fuses in zip(ops, fusible, strict=True)
    )
    return dataclasses.replace(lowered, problem=dataclasses.replace(lowered.problem, ops=ops))


def fuse(
    lowered: Lowered,
    simulation: Simulation,
    budget: int,
    sizes: Mapping[str, int],
    common: Callable[[frozenset[int]], frozenset[int]],
    tick: Callable[[], None],
) -> Fusion:
    """`sizes` are the graph's symbolic ones. `common` may leave out some of the segments to use."""
    runs = simulation.runs
    alike = collections.defaultdict(list)
    for start, stop in _spans(lowered, runs):
        segment = _segment(lowered, start, runs[start:stop], sizes)
        alike[segment.key].append(segment)
    useful, tried = {}, 0
    for segments in alike.values():
        if sum(s.seconds for s in segments) < _WORTH_COMPILING * lowered.problem.step_cost:
            continue
        tick()
        tried += len(segments)
        kernel = _compile(segments[0])
        for segment in segments if kernel else ():
            assert kernel is not None
            peak = segment.runs[0].before + kernel.peak + max(r.reserved for r in segment.runs)
            if lowered.early:
                peak += lowered.problem.ops[segment.runs[-1].op].workspace
            if _is_faster(kernel, segment) and peak <= budget:
                takes, gives = (*segment.takes,), (*segment.gives,)
                useful[segment.start] = Fused(len(segment.runs), kernel.call, takes, gives), peak
    during = [run.during for run in runs]
    fused = {}
    for start in sorted(common(frozenset(useful))):
        fused[start], peak = useful[start]
        during[start : start + fused[start].count] = [peak] * fused[start].count
    return Fusion(fused, max(during), tried)


def _is_faster(kernel: _Kernel, segment: _Segment) -> bool:
    return kernel.seconds < segment.seconds


def _spans(lowered: Lowered, runs: Sequence[Run]) -> Iterator[tuple[int, int]]:
    cuts = rewrite.handovers(lowered, runs)
    # Inductor would move a copy or a wait, so each stays outside its segments.
    starts = (at in cuts or bool(run.moves or run.awaits) for at, run in enumerate(runs))
    parts = list(itertools.accumulate(starts))
    labels = [
        (_is_fusible(lowered, run.op, run.again), part, lowered.problem.ops[run.op].pool)
        for run, part in zip(runs, parts, strict=True)
    ]
    for (fusible, *_), group in itertools.groupby(range(len(runs)), labels.__getitem__):
        positions = list(group)
        if fusible and len(positions) > 1:
            yield positions[0], positions[-1] + 1


def _is_fusible(lowered: Lowered, number: int, again: bool) -> bool:
    access, joint = lowered.accesses[number], lowered.joint
    node = access.node
    if node is None or not isinstance(node.target, compat.OpOverload):
        return False
    computation = joint.computations[node]
    # Random operators stay in ATen, so that they draw what they draw in plain PyTorch.
    if computation.generator is not None:
        return False
    # Batch norm's backward is given the running statistics, but has no use for them.
    ignores_state = operators.statistics(node.target, node.args, dict(node.kwargs))
    if access.ordered and not again and (computation.writes or not ignores_state):
        return False
    if again and any(lowered.problem.storages[s].held for s in lowered.problem.ops[number].makes):
        return False
    nodes = (*node.all_input_nodes, *access.makes)
    tensors = [joint.values[n].spec for n in nodes if n in joint.values]
    if len({spec.device for spec in tensors}) > 1 or any(s.dtype.is_complex for s in tensors):
        return False
    if any(spec.device.type != joint.device.type for spec in tensors):
        return False
    op = node.target
    if any(root in access.reads for root in access.makes):
        twin = operators.out_of_place(op)
        return twin is not None and node.args[0] in access.makes and _is_pointwise(twin)
    return _is_pointwise(op) or (op.namespace == "aten" and operators.name(op) in _FUSIBLE)


def _is_pointwise(op: compat.OpOverload) -> bool:
    return op.namespace == "aten" and operators.has_tag(op, torch.Tag.pointwise)


def _segment(
    lowered: Lowered, start: int, runs: Sequence[Run], sizes: Mapping[str, int]
) -> _Segment:
    joint = lowered.joint
    graph = fx.Graph()
    views = Views(joint, graph, lambda size: sizes[size.name])
    holders: dict[str, fx.Node] = {}
    takes: dict[str, Spec] = {}
    gives: dict[str, Spec] = {}
    first = graph.output(None)
    graph.inserting_before(first).__enter__()

    def tensor(node: fx.Node, versions: dict[fx.Node, str]) -> Any:
        if node not in joint.values:
            return sizes[node.name]
        root = joint.values[node].root
        name = versions.get(root, root.name)
        if name not in holders:
            takes[name] = joint.values[root].spec
            later = next(n for n in graph.nodes if n.op != "placeholder")
            with graph.inserting_before(later):
                holders[name] = graph.placeholder(f"x{len(takes)}")
        return views.of(holders[name], node)

    for run in runs:
        access = lowered.accesses[run.op]
        node = access.node
        assert node is not None and isinstance(node.target, compat.OpOverload)
        op, args, kwargs = node.target, node.args, dict(node.kwargs)
        if operators.statistics(op, args, kwargs):
            (op, args), kwargs = operators.without_statistics(op, args, kwargs), {}
        in_place = any(root in access.reads for root in access.makes)
        args, kwargs = fx.map_arg((args, kwargs), lambda n: tensor(n, dict(access.reads)))  # noqa: B023
        call = graph.call_function(
            operators.out_of_place(op) or op if in_place else op, args, kwargs
        )
        for root, name in access.makes.items():
            spec = gives[name] = joint.values[root].spec
            if in_place:
                holders[name] = graph.call_function(torch.ops.aten.to.dtype, (call, spec.dtype))
            else:
                holders[name] = result_of(graph, call, node, root)
        for name in lowered.freed(run):
            gives.pop(name, None)
    first.args = (tuple(holders[name] for name in gives),)
    graph.eliminate_dead_code()
    nodes = (lowered.accesses[run.op].node for run in runs)
    seconds = sum(joint.computations[node].outcome.seconds for node in nodes if node)
    return _Segment(start, tuple(runs), fx.GraphModule({}, graph), takes, gives, seconds)


def _compile(segment: _Segment) -> _Kernel | None:
    """None if the compiled code does not give fresh tensors in the layouts that were traced."""
    device = next(iter((segment.takes | segment.gives).values())).device
    operands = [Operand(spec, index, False) for index, spec in enumerate(segment.takes.values())]
    with compat.real_tensors(), torch.no_grad():
        tensors = stand_ins.of(operands, integers=1)
        call = compat.compile_with_inductor(segment.module, tensors)
        results = call(list(tensors))
        owners = {id(tensor.untyped_storage()) for tensor in (*tensors, *results)}
        as_traced = len(owners) == len(tensors) + len(results) and all(
            spec.same_layout(Spec.of(result))
            and result.dtype == spec.dtype
            and result.untyped_storage().nbytes() <= spec.extent * spec.dtype.itemsize
            for result, spec in zip(results, segment.gives.values(), strict=True)
        )
        del results
        if not as_traced:
            return None
        return _Kernel(call, *time_and_peak(lambda: call(list(tensors)), devices.of(device)))
