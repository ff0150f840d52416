"""Writes a schedule out as FX code.

The code comes in segments: the forward, then pieces of the backward that each end where some
gradients are ready. Segments pass tensors to each other by name in one dict, and take a tensor
out of it when they use it, so that nothing outlives its last use.
"""

from __future__ import annotations

import itertools
import operator
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from autoremat.compat import process_groups
from autoremat.devices import parked, pool, randomness
from autoremat.ir import operators
from autoremat.ir.graph import add_node
from autoremat.ir.seeds import Seeds
from autoremat.passes.capture.reads import python_reads
from autoremat.passes.emit import calls
from autoremat.passes.emit.calls import Views, result_of
from autoremat.passes.lowering import lower
from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.simulator import Run, Simulation
from autoremat.values.errors import Origin

_HANDOVERS = 32
"""About how often the backward stops to hand gradients to autograd, each stop costing a call."""
_STAGES = 1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8
"""The shares of the forward after which a stage ends. The first are short, to start the device."""
POOL = "the pool"
"""Its name in the dict."""
_LEAST_HANDOVER = 1 << 17
"""Fewer bytes of gradients than this are not worth a stop, unless other ranks wait for them."""
SYMBOLS = "the symbols"
"""Where the dict has the value of each symbolic size."""

Kernel = Callable[[list[Any]], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Fused:
    """Compiled code that stands in for `count` consecutive runs."""

    count: int
    kernel: Kernel
    """Given `takes` and then the value of each symbol."""
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    changes: tuple[str, ...] = ()
    """The step's inputs that it writes to, unknown to autograd."""
    turned: tuple[str, ...] = ()
    """Those of `gives` that are in another layout than was traced."""


@dataclass(frozen=True)
class Segment:
    """The generated code for one part of a schedule."""

    module: fx.GraphModule
    """Takes the dict. The forward returns the outputs, and the others these gradients."""
    gradients: tuple[int, ...] = ()
    origins: Mapping[str, Origin] = field(default_factory=dict)
    """By the name that each operator's result has in the code."""

    def run(self, state: dict[str, Any]) -> Any:
        try:
            return self.module.forward(state)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__, limit=2)
            if origin := self.origins.get((frames[-1].line or "").partition(" ")[0]):
                origin.blame(error)
            raise


class Stage(NamedTuple):
    """A part of the forward that can run before Python has made all of the forward's calls."""

    before: int | None
    """The position of an input that is first read after it, so that it may run once Python has
    reached that input. None if it ends where Python reads values, which it returns."""
    segment: Segment


@dataclass(frozen=True)
class Program:
    """A schedule as segments, with what the runtime has to know of the state between them."""

    forward: Segment
    backward: tuple[Segment, ...]
    inputs: tuple[str, ...]
    seeds: Seeds
    tangents: Mapping[int, str]
    slot_inputs: tuple[int, ...]
    generators: Mapping[str, torch.Generator]
    kept: frozenset[str]
    """The storages that the forward leaves for the backward."""
    lasting: frozenset[str]
    """The part of `kept` that is never let go, and from which the rest can be recomputed."""
    watched: frozenset[str]
    """The inputs and outputs that the backward reads, which the user must leave unchanged."""
    written: frozenset[str]
    """The inputs that the step writes to."""
    offloaded: frozenset[str] = frozenset()
    """The storages that the forward offloads."""
    turned: frozenset[str] = frozenset()
    """The storages whose layout no other program expects."""
    stages: tuple[Stage, ...] = ()
    """The start of the forward, before `forward`."""


def parcel_of(name: str) -> str:
    """Where the dict has the offloaded copy of a storage."""
    return f"{name}.parcel"


def rewrite(lowered: Lowered, simulation: Simulation, fused: Mapping[int, Fused]) -> Program:
    """`fused` is keyed by the position of the first run that each entry replaces."""
    joint, flow, runs = lowered.joint, lowered.flow, simulation.runs
    boundary, *stops = cuts = handovers(lowered, runs, fused)
    stages, start = [], 0
    for stop, before in _stage_ends(lowered, runs[:boundary], fused).items():
        writer = _Writer(lowered, simulation.staying)
        writer.write(runs, start, stop - (before is None), fused)
        values = writer.read(runs[stop - 1]) if before is None else []
        stages.append(Stage(before, writer.finish(values)))
        start = stop
    writer = _Writer(lowered, simulation.staying)
    writer.write(runs, start, boundary, fused)
    writer.move(runs[boundary])
    forward = writer.finish([writer.tensor(node, flow.outputs) for node in joint.outputs])

    backward = []
    for start, stop in itertools.pairwise([boundary + 1, *stops]):
        writer = _Writer(lowered, simulation.staying)
        writer.write(runs, start, stop, fused)
        nodes = [joint.gradients[position] for position in cuts[stop]]
        gradients = [writer.tensor(node, flow.gradients) for node in nodes]
        writer.let_go([flow.gradients[joint.values[node].root] for node in nodes])
        backward.append(writer.finish(gradients, tuple(cuts[stop])))

    later = [lowered.accesses[run.op] for run in runs[boundary:]]
    read = {name for access in later for name in access.reads.values()}
    return Program(
        forward,
        tuple(backward),
        inputs=tuple(node.name for node in joint.inputs),
        seeds=joint.seeds,
        tangents={index: node.name for index, node in joint.tangents.items()},
        slot_inputs=joint.slot_inputs,
        generators=_sources(lowered),
        kept=frozenset(lowered.names[storage] for storage in simulation.kept),
        lasting=flow.irreplaceable.union(flow.outputs.values()),
        watched=frozenset(root.name for access in later for root in access.inputs).union(
            read.intersection(flow.outputs.values()),
            (weight.name for s, weight in lowered.fetched.items() if lowered.names[s] in read),
        ),
        written=frozenset(root.name for root in flow.written_inputs),
        offloaded=frozenset(lowered.names[copy.move.storage] for copy in simulation.copies),
        turned=frozenset(name for each in fused.values() for name in each.turned),
        stages=tuple(stages),
    )


def _stage_ends(
    lowered: Lowered, runs: Sequence[Run], fused: Mapping[int, Fused]
) -> dict[int, int | None]:
    """The position where each stage ends, with its `Stage.before`."""
    joint, ends, newest = lowered.joint, dict[int, int | None](), -1
    places = {node: position for position, node in enumerate(joint.inputs)}
    inside = {at + n for at, each in fused.items() for n in range(1, each.count)}
    marks = [int(share * len(runs)) for share in _STAGES if lowered.device.runs_apart]
    for position, run in enumerate(runs):
        access = lowered.accesses[run.op]
        assert access.node is not None
        read = max([-1, *map(places.__getitem__, access.inputs)])
        if marks and position >= max(marks[0], 1) and read > newest and position not in inside:
            ends.setdefault(position, read)
            marks = [mark for mark in marks if mark > position]
        if access.node.target is python_reads:
            ends[position + 1] = None
        newest = max(newest, read)
        # What it does outside the step could not be undone.
        writes = joint.computations[access.node].writes
        if operators.is_shared(access.node.target) or not places.keys().isdisjoint(writes):
            break
    return ends


def handovers(
    lowered: Lowered, runs: Sequence[Run], fused: Mapping[int, Fused]
) -> dict[int, list[int]]:
    """The positions where segments end, the forward first, each with the gradients then ready."""
    joint, flow = lowered.joint, lowered.flow
    touched = lowered.last_uses([run.op for run in runs])
    late = {
        joint.values[node].root for slot, node in joint.gradients.items() if slot in joint.split
    }
    ends = {at + n: at + each.count for at, each in fused.items() for n in range(1, each.count)}
    ready: dict[int, list[int]] = {}
    for index, node in joint.gradients.items():
        # A hook may update the parameter as soon as it has its gradient, so wait for its readers.
        name, source = (
            flow.gradients[joint.values[node].root],
            joint.inputs[joint.slot_inputs[index]],
        )
        position = max(touched[name], touched.get(source.name, 0)) + 1
        # The parts of one sum must reach autograd in their order, so they go together.
        is_late = joint.values[node].root in late
        ready.setdefault(len(runs) if is_late else ends.get(position, position), []).append(index)
    sizes = {index: joint.values[node].nbytes for index, node in joint.gradients.items()}
    least = 0 if process_groups.is_started() else _LEAST_HANDOVER
    enough = 0 if lowered.early else max(sum(sizes.values()) / _HANDOVERS, least)

    boundary = next(p for p, run in enumerate(runs) if run.op == lowered.problem.boundary)
    cuts: dict[int, list[int]] = {boundary: []}
    waiting: list[int] = []
    for position in sorted(ready):
        waiting += ready[position]
        if position < len(runs) and sum(sizes[index] for index in waiting) >= enough:
            cuts[position], waiting = waiting, []
    return {**cuts, len(runs): waiting}


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A clone with the same strides, whatever they are."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def with_grad_mode(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.enable_grad():
        return op(*args, **kwargs)


def _sources(lowered: Lowered) -> dict[str, torch.Generator]:
    nodes = (access.node for access in lowered.accesses if access.node is not None)
    found = {f"{node.name}.source": lowered.joint.computations[node].generator for node in nodes}
    return {name: generator for name, generator in found.items() if generator is not None}


class _Writer:
    """Builds one segment."""

    def __init__(self, lowered: Lowered, staying: Collection[int]) -> None:
        self._lowered, self._joint = lowered, lowered.joint
        self._staying = {lowered.names[s]: lowered.fetched[s].name for s in staying}
        """For the storages that are looked up where they are used, the parked weights."""
        self._graph = fx.Graph()
        self._state = self._graph.placeholder("state")
        self._views = Views(lowered.joint, self._graph, lambda size: self._look_up(size.name))
        self._local: dict[str, fx.Node] = {}
        self._shared: dict[str, fx.Node] = {}
        self._origins: dict[str, Origin] = {}
        self._constants = torch.nn.Module()
        self._inputs = {node.name for node in lowered.joint.inputs}
        flow = lowered.flow
        self._lasting = flow.irreplaceable.union(flow.outputs.values())

    def write(self, runs: Sequence[Run], start: int, stop: int, fused: Mapping[int, Fused]) -> None:
        position = start
        while position < stop:
            group = fused.get(position)
            covered = runs[position : position + (group.count if group else 1)]
            self.move(covered[0])
            if group is None:
                self._write_run(covered[0])
                gives: dict[str, fx.Node] = {}
            else:
                # In a list that the kernel empties, so that it can free what dies in it.
                given = self._call(boxed, self._look_up(SYMBOLS), *map(self._load, group.takes))
                kernel = f"kernel_{position}"
                setattr(self._constants, kernel, group.kernel)
                call = self._call(run_fused, self._graph.get_attr(kernel), given)
                for name in group.changes:
                    self._call(torch.autograd.graph.increment_version, self._load(name))
                gives = {
                    n: self._call(operator.getitem, call, i) for i, n in enumerate(group.gives)
                }
            self.let_go([name for run in covered for name in self._lowered.freed(run)])
            self._local.update(gives)
            position += len(covered)

    def move(self, run: Run) -> None:
        """The moves that come before `run`, and its waits."""
        for kind, storage in (*run.moves, *(("take", storage) for storage in run.awaits)):
            name = self._lowered.names[storage]
            if kind == "send":
                parcel = self._call(pool.send, self._look_up(POOL), self._load(name))
                self._call(operator.setitem, self._state, parcel_of(name), parcel)
            elif kind == "drop":
                self._call(pool.drop, self._look_up(parcel_of(name)), self._load(name))
                self.let_go([name])
            elif kind == "fetch":
                self._graph.call_method("fetch", (self._look_up(parcel_of(name)),))
            elif storage in self._lowered.fetched:
                self._local[name] = self._graph.call_method("take", (self._load(name),))
            else:
                self._local[name] = self._call(pool.take, self._look_up(parcel_of(name)))

    def read(self, run: Run) -> list[fx.Node]:
        """The tensors that Python reads at `run`."""
        access = self._lowered.accesses[run.op]
        assert access.node is not None
        self.move(run)
        values = [self.tensor(node, access.reads) for node in access.node.args]  # type: ignore[arg-type]
        self.let_go(self._lowered.freed(run))
        return values

    def let_go(self, names: Sequence[str]) -> None:
        for name in names:
            self._local.pop(name, None)

    def tensor(self, node: fx.Node, versions: Mapping[fx.Node, str]) -> fx.Node:
        if node not in self._joint.values:
            return self._look_up(node.name)
        root = self._joint.values[node].root
        holder = self._load(versions[root]) if root in versions else self._look_up(root.name)
        return self._views.of(holder, node)

    def finish(self, results: Sequence[fx.Node], gradients: tuple[int, ...] = ()) -> Segment:
        for name, node in self._local.items():
            self._call(operator.setitem, self._state, name, node)
        self._graph.output(tuple(results))
        return Segment(fx.GraphModule(self._constants, self._graph), gradients, self._origins)

    def _write_run(self, run: Run) -> None:
        access, names = self._lowered.accesses[run.op], self._lowered.names
        node = access.node
        assert node is not None
        if node.name in self._staying:
            return
        computation = self._joint.computations[node]
        freed = self._lowered.freed(run)
        targets = {
            root: self._load(name) for root, name in access.reads.items() if root in access.makes
        }
        for root in targets:
            if access.reads[root] not in freed:
                targets[root] = self._call(copy_of, targets[root])

        def argument(source: fx.Node) -> fx.Node:
            value = self._joint.values.get(source)
            if value is not None and value.root in targets:
                return self._views.of(targets[value.root], source)
            return self.tensor(source, access.reads)

        op: Any = node.target
        args: tuple[Any, ...] = node.args
        kwargs = dict(node.kwargs)
        if run.again and operators.statistics(op, args, kwargs):
            (op, args), kwargs = operators.without_statistics(op, args, kwargs), {}
        elif run.reused is not None and not targets:
            target = lower.reusable_arguments(self._joint, access)[names[run.reused]]
            op, kwargs = operators.overwriting(op, args, kwargs, target) or (op, kwargs)
        args, kwargs = fx.map_arg((args, kwargs), argument)
        if computation.grad_mode:
            op, args = with_grad_mode, (op, *args)
        if computation.generator is not None and access.recomputable:
            source, key = self._look_up(f"{node.name}.source"), f"{node.name}.state"
            if run.again:
                op, args = randomness.replay, (source, self._look_up(key), op, *args)
            else:
                saved = self._call(randomness.save, source)
                self._call(operator.setitem, self._state, key, saved)
                op, args = randomness.draw, (source, saved, op, *args)
        first = node.args[0] if node.args else None
        if isinstance(first, list | tuple) or first in self._joint.values:
            call = calls.call(self._graph, op, args, kwargs, node.name)
        else:
            call = add_node(self._graph, "call_function", op, args, kwargs, node.name)
        self._origins[call.name] = self._joint.origins[node]

        for root, name in access.makes.items():
            if not (run.again and name in self._lasting):
                self._local[name] = targets.get(root) or result_of(self._graph, call, node, root)

    def _load(self, name: str) -> fx.Node:
        if name in self._staying:
            return self._call(parked.resident, self._look_up(self._staying[name]))
        if name not in self._local:
            if name in self._lasting or name in self._inputs:
                return self._look_up(name)
            self._local[name] = add_node(self._graph, "call_method", "pop", (self._state, name))
        return self._local[name]

    def _look_up(self, name: str) -> fx.Node:
        if name not in self._shared:
            self._shared[name] = self._call(operator.getitem, self._state, name)
        return self._shared[name]

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return add_node(self._graph, "call_function", function, args)


def boxed(symbols: Sequence[int], *tensors: torch.Tensor) -> list[Any]:
    return [*tensors, *symbols]


def run_fused(kernel: Kernel, given: list[Any]) -> Sequence[torch.Tensor]:
    return kernel(given)
