"""Runs spans inside a tile of another: heads or tokens in samples, and tokens in heads.

A tile is traced into a graph of its own, which the pass that found its span then tiles again.
"""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.devices import Device
from autoremat.ir import operators
from autoremat.ir.graph import Computation, JointGraph, Value, add_node
from autoremat.ir.seeds import Seeds
from autoremat.ir.spec import Operand, Outcome, Probe, Result, Spec, leaves, substitute
from autoremat.ir.uses import Uses
from autoremat.passes.variants.tile import steps
from autoremat.passes.variants.tile.costs import PYTHON_SECONDS, DryRun
from autoremat.passes.variants.tile.loops import Loop, Tile, on_meta
from autoremat.passes.variants.tile.spans import Finder
from autoremat.values.errors import Origin

aten = torch.ops.aten


class _Line(NamedTuple):
    """A call, with the node that stands for its result, if that is needed."""

    node: fx.Node | None
    op: Callable[..., Any]
    args: Any
    kwargs: Any


class TileProgram:
    """What a tile runs once the spans in it are loops too."""

    def __init__(self, joint: JointGraph, writes: Sequence[_Line], device: Device) -> None:
        """`writes` add the graph's outputs to the outer loop's, each as soon as it can."""
        live, position = Finder(Uses(joint)).live, {n: at for at, n in enumerate(joint.forward)}
        due = collections.defaultdict(list)
        for write in writes:
            due[max(_sources(write), key=lambda node: position.get(node, -1))].append(write)
        self._inputs, self._lines = joint.inputs, list[_Line]()
        for node in (*joint.inputs, *filter(live.__contains__, joint.forward)):
            own = _Line(node, node.target, tuple(node.args), dict(node.kwargs))  # type: ignore[arg-type]
            self._lines += [own] * (node in position) + due[node]
        last = {n: at for at, line in enumerate(self._lines) for n in (line.node, *_sources(line))}
        self._frees: list[list[fx.Node]] = [[] for _ in self._lines]
        for done, at in last.items():
            self._frees[at] += [] if done is None else [done]
        self.peak, self.seconds = self._cost(joint, device)

    def __call__(self, inputs: Sequence[Tensor]) -> None:
        values: dict[fx.Node | None, Any] = dict(zip(self._inputs, inputs, strict=True))
        for (node, op, *arguments), frees in zip(self._lines, self._frees, strict=True):
            args, kwargs = substitute(arguments, fx.Node, values.__getitem__)
            values[node] = op(*args, **kwargs)
            del args, kwargs
            for done in frees:
                del values[done]

    def _cost(self, joint: JointGraph, device: Device) -> tuple[int, float]:
        """The peak, and the seconds of all but the writes."""
        users: collections.Counter[fx.Node] = collections.Counter()
        held, peak, seconds = 0, 0, PYTHON_SECONDS * len(self._lines)

        def roots(node: Any) -> list[fx.Node]:
            if node in joint.computations:
                return [*joint.computations[node].results]
            value = joint.values.get(node) or joint.values[node.all_input_nodes[0]]
            return [] if value.root.op == "placeholder" else [value.root]

        for line, frees in zip(self._lines, self._frees, strict=True):
            made = roots(line.node) if line.node else []
            held += sum(device.footprint(joint.values[r].nbytes) for r in made if not users[r])
            users.update(made)
            outcome = getattr(joint.computations.get(line.node), "outcome", Outcome(None))  # type: ignore[arg-type]
            peak, seconds = max(peak, held + outcome.workspace), seconds + outcome.seconds
            for root in (root for node in frees for root in roots(node)):
                users[root] -= 1
                held -= 0 if users[root] else device.footprint(joint.values[root].nbytes)
        return peak, seconds


def programs_for(
    loop: Loop,
    operands: Sequence[Operand | None],
    tile_inside: Callable[[JointGraph], JointGraph],
    probe: Probe,
    device: Device,
) -> dict[Hashable, TileProgram] | None:
    """By the kind of tile. None if nothing in them can be tiled, or if each has its own calls."""
    body = loop.body
    is_grouped = any(step.function is steps.grouped_product for step in body.steps)
    if None in operands or is_grouped or any(body.spaces):
        return None
    programs: dict[Hashable, TileProgram] = {}
    for tile in loop.tiles():
        if loop.kind(tile) in programs:
            continue
        recorder = _Recorder(probe, device, loop.place)
        traced = recorder.trace(loop, tile, [operand for operand in operands if operand])
        joint = traced and tile_inside(traced)
        if joint is None or (joint is traced and not programs):
            return None
        writes = recorder.writes_of(joint)
        program = programs[loop.kind(tile)] = TileProgram(joint, writes, device)
        program.seconds += recorder.writing_seconds
        program.peak += recorder.writing_bytes
    return programs


def _sources(line: _Line) -> list[fx.Node]:
    return list(leaves((line.args, line.kwargs), fx.Node))


class _Recorder(DryRun):
    """Makes a graph of one tile. Its writes to the loop's results stay outside."""

    def __init__(self, probe: Probe, device: Device, place: torch.device) -> None:
        super().__init__(probe, device, place)
        self._graph, self._nodes = fx.Graph(), dict[int, tuple[fx.Node, Tensor]]()
        self._values: dict[fx.Node, Value] = {}
        self._computations: dict[fx.Node, Computation] = {}
        self._is_by_position = False
        """Whether a call depends on where in an input the tile lies."""
        self._writes: list[_Line] = []
        self.writing_seconds, self.writing_bytes = 0.0, 0

    def trace(self, loop: Loop, tile: Tile, operands: Sequence[Operand]) -> JointGraph | None:
        with compat.real_tensors(), torch.no_grad():
            outputs = loop.new_outputs(on_meta)
            tensors = loop.tensors_of(tile, [*map(self.stand_in, operands)], {}, outputs)
            tensors = [tensor.as_strided(tensor.shape, tensor.stride(), 0) for tensor in tensors]
            inputs = tuple(map(self._input, tensors))
            with self:
                loop.run_on(tile, tensors)
        nodes = tuple(node for node in self._graph.nodes if node.op != "placeholder")
        returned = tuple(node for write in self._writes for node in _sources(write))
        joint = JointGraph(
            device=self.place,
            inputs=inputs,
            forward=nodes,
            outputs=returned,
            seeds=Seeds((None,) * len(returned)),
            tangents={},
            backward=(),
            gradients={},
            slot_inputs=(),
            split=frozenset(),
            values=self._values,
            computations=self._computations,
            origins=dict.fromkeys(nodes, Origin()),
        )
        return None if self._is_by_position else joint

    def writes_of(self, joint: JointGraph) -> list[_Line]:
        """For a graph that has been made from the traced one."""
        outputs = iter(joint.outputs)
        return [
            write._replace(args=substitute(write.args, fx.Node, lambda _: next(outputs)))
            for write in self._writes
        ]

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten.addmm.out:  # A sum that is written in place could be in no span.
            product = self.__torch_dispatch__(aten.mm.default, types, args[1:])
            return self.__torch_dispatch__(aten.add_.Tensor, types, (args[0], product))
        given, named = substitute((tuple(args), kwargs), Tensor | torch.device, self._argument)
        written = [self._values[n].root for n in operators.written(func, given, named)]
        if operators.is_view(func):
            base, returned = self._values[given[0]], func(*args, **kwargs)
            self._is_by_position |= (
                func is aten.as_strided.default and base.root.op == "placeholder"
            )
            node = add_node(self._graph, "call_function", func, given, named, None)
            self._note(node, returned, dataclasses.replace(base, spec=self._spec(returned)))
            return returned
        signature, outcome, returned = self.probed(func, tuple(args), kwargs)
        if any(root.op == "placeholder" for root in written):
            self._writes.append(_Line(None, func, given, named))
            self.writing_seconds += outcome.seconds
            self.writing_bytes = max(self.writing_bytes, outcome.workspace)
            return returned
        node, results = add_node(self._graph, "call_function", func, given, named, None), []
        is_single = isinstance(outcome.returns, Result)
        pairs = (
            [(outcome.returns, returned)]
            if is_single
            else zip(outcome.returns, returned, strict=True)
        )
        for at, (result, tensor) in enumerate(pairs):
            if isinstance(result, Result) and result.operand is None:
                root = (
                    node if is_single else self._graph.call_function(operator.getitem, (node, at))
                )
                self._note(root, tensor, Value(result.spec, root, result.nbytes))
                results.append(root)
        outcome = dataclasses.replace(outcome, random=False)
        self._computations[node] = Computation(
            signature, outcome, (*results,), (*written,), None, False
        )
        return returned

    def _argument(self, leaf: Tensor | torch.device) -> Any:
        return self._nodes[id(leaf)][0] if isinstance(leaf, Tensor) else self.place

    def _input(self, tensor: Tensor) -> fx.Node:
        node, spec = self._graph.placeholder("given"), self._spec(tensor)
        self._note(node, tensor, Value(spec, node, spec.extent * spec.dtype.itemsize))
        return node

    def _note(self, node: fx.Node, tensor: Tensor, value: Value) -> None:
        self._nodes[id(tensor)], self._values[node] = (node, tensor), value

    def _spec(self, tensor: Tensor) -> Spec:
        return Spec.of(tensor, int(tensor.storage_offset()))._replace(device=self.place)
