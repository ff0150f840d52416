"""Writes a step on the tape down as a joint graph.

The tape sees storages and not views, so each node stands for one version of a whole storage.
"""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from autoremat import compat
from autoremat.compat import dtensors, live
from autoremat.devices import Device
from autoremat.ir.graph import Computation, JointGraph, Value, add_node
from autoremat.ir.operators import Observed
from autoremat.ir.seeds import Seeds
from autoremat.ir.spec import Outcome, Result, Spec
from autoremat.passes.capture import sources
from autoremat.passes.lowering.taped import UNPACK, Key, TapedStep
from autoremat.planner.constraints import Reserve
from autoremat.runtime.tape.notes import Block, TapeValue
from autoremat.values.errors import Origin

_MOST_FRAMES = 16


class Recorder:
    """The graph so far, and when Python has let go of each of its storages."""

    def __init__(self, devices: Sequence[Device], names: Mapping[nn.Module, str]) -> None:
        """Modules that are not in `names` are named as they turn up."""
        self._places, self._modules, self._names = [d.place for d in devices], [""], dict(names)
        self._graph = fx.Graph()
        self._values: dict[fx.Node, Value] = {}
        self._computations: dict[fx.Node, Computation] = {}
        self._origins: dict[fx.Node, Origin] = {}
        self._origin_of_autograd_node: dict[int | None, Origin] = {}
        self.turns: list[int] = []
        self.reserves: list[Reserve] = []
        self._ticks: list[tuple[int, object, int]] = []
        self._keys: dict[str, Key] = {}
        self._released: dict[str, int] = {}
        self._freed: list[fx.Node] = []
        """Since the last operator."""
        self._droppable: dict[fx.Node, Block] = {}
        """The storages that can be recomputed, while Python has yet to let go of them."""
        self.unpacked: list[tuple[int | None, fx.Node | None]] = []
        """What autograd's nodes have been handed, and hold until they are done."""
        self._nests = False

    def call_module(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if module not in self._names and self._modules == [""]:
            kind = type(module).__name__
            kind += "'" * sum(name.rstrip("'") == kind for name in self._names.values())
            self._names = {m: name for name, m in module.named_modules(prefix=kind)} | self._names
        self._modules.append(self._names.get(module, self._modules[-1]))
        try:
            return call(module, *args, **kwargs)
        finally:
            self._modules.pop()

    def add(
        self,
        op: Observed,
        read: Iterable[tuple[TapeValue | None, torch.Tensor | None]] = (),
        made: Iterable[tuple[Block, torch.Tensor | None]] = (),
        seconds: float = 0.0,
        workspace: int = 0,
        overwritten: TapeValue | None = None,
    ) -> None:
        """An operator has run. `made` has its new storages, and new versions of old ones."""
        number = self.next_number()
        roots = [v.root or (t if t is None else self._input(t)) for v, t in read if v is not None]
        if self.unpacked and not op.is_repeatable:
            running = compat.running_sequence_number()
            self.unpacked = [held for held in self.unpacked if held[0] == running]
            roots += (root for _, root in self.unpacked if running is not None)
        args = tuple(root for root in dict.fromkeys(roots) if root is not None)
        node = self._node(op, args, self._origin())
        results: dict[fx.Node, Result] = {}
        made = [pair for pair in made if pair[0].size or (pair[0].value and pair[0].value.node)]
        for index, (block, tensor) in enumerate(made):
            root = node
            if len(made) > 1:
                root = self._node(operator.getitem, (node, index), self._origins[node])
            if block.root is not None:
                self._released.setdefault(block.root.name, number)
                self._droppable.pop(block.root, None)
            results[root] = self._define(root, block, tensor)
        old = overwritten.root if made and overwritten else None
        reusable = tuple(n for n, root in enumerate(args) if root is old)
        outcome = Outcome([*results.values()], seconds, workspace, reusable=reusable)
        self._computations[node] = Computation(op.name, outcome, (*results,), (), None, False)

    def tick(self, what: object, made: int) -> None:
        """The last operator is one that the tape sees in every step."""
        self._ticks.append((len(self._computations) - 1, what, made))
        self._nests |= what is not UNPACK and live.backward_number() >= 0

    def turn(self) -> int:
        """A backward pass begins, at the operator whose number this returns."""
        self.note_released()
        self.turns.append(self.next_number())
        self.add(Observed("output gradients"))
        return self.turns[-1]

    def reserve(self, size: int, start: int, stop: int | None, cause: str) -> None:
        if size > 0:
            self.reserves.append(Reserve(size, start, stop, cause))

    def freed(self, block: Block) -> None:
        if block.root is not None:
            self._freed.append(block.root)
            self._droppable.pop(block.root, None)

    def note_released(self) -> None:
        """Find the storages that only the tape still holds."""
        for block in list(self._droppable.values()):
            storage = block()
            if storage is not None and not live.is_shared(storage):
                self.freed(block)

    def next_number(self) -> int:
        """Of the operator that comes next. Before it comes one that stands for Python's letting go
        of storages, unless the last operator has touched them all."""
        freed, self._freed = self._freed, []
        last, count = next(reversed(self._computations), None), len(self._computations)
        for root in freed:
            if last is not None and root.name not in self._released:
                is_late = root not in (*last.args, *self._computations[last].results)
                if is_late and count == len(self._computations):
                    node = self._node(Observed("release"), (), self._origins[last])
                    self._computations[node] = Computation("", Outcome(None), (), (), None, False)
                self._released[root.name] = count - 1 + is_late
        return len(self._computations)

    def finish(self, trained: Iterable[torch.Tensor]) -> TapedStep:
        """Autograd puts each gradient in place by itself, so a `trained` weight stands for that."""
        self.next_number()
        weights = [self._input(part) for w in trained for part in live.parts(dtensors.local(w))]
        inputs = tuple(node for node in self._values if node.op == "placeholder")
        nodes = list(self._origins)
        turn = nodes.index(list(self._computations)[self.turns[-1]])
        held = (node for node in nodes[:turn] if node.name not in self._released)
        joint = JointGraph(
            device=self._places[0],
            inputs=inputs,
            forward=tuple(nodes[:turn]),
            outputs=tuple(node for node in held if node in self._values),
            seeds=Seeds(()),
            tangents={},
            backward=tuple(nodes[turn + 1 :]),
            gradients=dict(enumerate(weights)),
            slot_inputs=tuple(range(len(inputs) - len(weights), len(inputs))),
            split=frozenset(range(len(weights))),
            values=self._values,
            computations=self._computations,
            origins=self._origins,
        )
        return TapedStep(
            joint, self.turns, self._released, self.reserves, self._ticks, self._keys, self._nests
        )

    def _node(self, op: Any, args: tuple[Any, ...], origin: Origin) -> fx.Node:
        node = add_node(self._graph, "call_function", op, args, {}, f"n{len(self._origins)}")
        self._origins[node] = origin
        return node

    def _input(self, tensor: torch.Tensor) -> fx.Node:
        """For a tensor that the step has not made."""
        node = self._graph.placeholder(f"input_{len(self._values)}")
        spec = _spec(tensor, self._places[0])
        self._values[node] = Value(spec, node, spec.nbytes)
        return node

    def _define(self, root: fx.Node, block: Block, tensor: torch.Tensor | None) -> Result:
        place, value = self._places[block.pool], block.value
        as_bytes = Spec((block.nbytes,), (1,), torch.uint8, place)
        spec = as_bytes if tensor is None else _spec(tensor, place)
        block.root, self._values[root] = root, Value(spec, root, block.nbytes)
        if value is not None:
            value.root = root
            if value.key is not None:
                self._keys[root.name], self._droppable[root] = value.key, block
        return Result(spec, block.nbytes)

    def _origin(self) -> Origin:
        running = compat.running_sequence_number()
        if running is not None and len(self._modules) == 1:
            return self._origin_of_autograd_node.get(running, Origin())
        frame: types.FrameType | None = sys._getframe(2)
        for _ in range(_MOST_FRAMES):
            if frame is None or not sources.is_framework(frame):
                break
            frame = frame.f_back
        source = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        origin = Origin(self._modules[-1], source)
        self._origin_of_autograd_node.setdefault(compat.last_sequence_number(), origin)
        return origin


def _spec(tensor: torch.Tensor, place: torch.device) -> Spec:
    """Only a label, since nothing runs from this graph."""
    return Spec(tuple(tensor.shape), (0,) * tensor.dim(), tensor.dtype, place)
