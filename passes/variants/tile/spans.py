"""Grows a span along an axis: the tensors around a seed that no operator needs whole.

Only the data flow is read, so the backward is treated as the forward is, and whatever a hook or a
custom function has put in it either keeps the axis too or ends the span.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import fx

from autoremat.compat import OpOverload
from autoremat.ir import axes, operators
from autoremat.ir.spec import Result, Spec
from autoremat.ir.uses import Uses
from autoremat.passes.variants.tile import body, layout
from autoremat.passes.variants.tile.body import Builder, Maker
from autoremat.passes.variants.tile.layout import Axis
from autoremat.passes.variants.tile.rules import Made, Operator, Part, Ref, Rule

aten = torch.ops.aten
IsWide = Callable[[Spec, Axis], bool]


@dataclass(frozen=True)
class Span:
    """Calls of both passes that can run in tiles along one axis."""

    name: str
    """The same in every capture of the model, and in its repeated layers."""
    is_rows: bool
    wide: dict[fx.Node, Maker]
    """The storages that exist only as tiles."""
    ends: dict[fx.Node, Rule]
    """The calls that read those or make them, and that have a result which is whole."""
    nodes: frozenset[fx.Node]
    """All its calls."""

    @property
    def count(self) -> int:
        return max(rule.count for rule, _ in self.wide.values())

    @property
    def index_bytes(self) -> int:
        """Of its widest tensor."""
        return max(rule.results[at].spec.nbytes // rule.count for rule, at in self.wide.values())


class Finder:
    """What the search for spans has to know of one graph."""

    def __init__(self, uses: Uses) -> None:
        self.uses, self._joint = uses, uses.joint
        self._operators: dict[fx.Node, Operator | None] = {}
        self._returned = {uses.root(node) for node in uses.returned}
        computations = self._joint.computations.items()
        self.makers = {r: (n, at) for n, c in computations for at, r in enumerate(c.results)}
        """For each root, the call that allocates it, and its place among that one's results."""

    def has_effect(self, node: fx.Node) -> bool:
        """Whether it has to run in its turn, whoever reads its results."""
        computation = self._joint.computations.get(node)
        if computation is None:
            return False
        is_bound = computation.generator is not None or operators.is_shared(node.target)
        return is_bound or not (computation.results or computation.writes)

    @cached_property
    def live(self) -> set[fx.Node]:
        uses, live = self.uses, set(self.uses.returned)
        changed = {root for root in uses.inputs if uses.writers[root]}
        read = {*changed, *self._returned}
        for node in reversed(uses.nodes):
            computation = self._joint.computations.get(node)
            roots = {*map(uses.root, filter(uses.is_tensor, node.all_input_nodes))}
            if computation is not None and node not in live:
                is_seen = not (read.isdisjoint(computation.writes) and changed.isdisjoint(roots))
                if is_seen or self.has_effect(node):
                    live.add(node)
            if node in live:
                live.update(node.all_input_nodes)
                read.update(roots if computation and not is_blind(node) else ())
        return live

    def readers(self, root: fx.Node) -> list[fx.Node]:
        """The live calls that need its values."""
        return [n for n in self.uses.readers[root] if n in self.live and not is_blind(n)]

    def can_repeat(self, node: fx.Node) -> bool:
        """Whether its results would come out the same at any later point of the step."""
        uses, results = self.uses, self._joint.computations[node].results
        sources = filter(uses.is_tensor, node.all_input_nodes)
        is_steady = is_blind(node) or all(uses.is_steady(source, node) for source in sources)
        is_written = any(uses.writers[root] for root in results)
        return is_steady and not (is_written or operators.chooses(node.target))

    def making(self, root: fx.Node, axis: Axis) -> Rule | None:
        node, index = self.makers.get(root, (None, 0))
        operator = None if node is None else self._operator(node)
        if operator is None or (index and self.is_dropout(node)):
            return None
        return operator.making(index, axis)

    def ways_to_make(self, part: Part, widens: bool = True) -> Iterator[Maker]:
        """The rules under which the storage of `part` may have its axis."""
        root: Any = part.ref.storage
        whole = layout.enclosing(part.spec, part.run, self.uses.spec(root).numel)
        for axis in dict.fromkeys([whole] * widens + [layout.axis_of(part.spec, part.run)]):
            found = layout.cut(part.spec, axis) if axis.stride else None
            if found and found.run == part.run and (rule := self.making(root, axis)):
                yield rule, self.makers[root][1]

    def is_dropout(self, node: Any) -> bool:
        """Whether its mask can be drawn by itself, and applied a tile at a time."""
        if node.target is not aten.native_dropout.default or len(node.args) != 3:
            return False
        spec, (chance, is_training) = self.uses.spec(node.args[0]), node.args[1:]
        is_plain = is_training is not False and type(chance) is float and chance < 1
        return is_plain and spec.is_dense and not spec.offset

    def flood(
        self,
        seeds: Iterable[tuple[fx.Node, Axis]],
        is_wide: IsWide,
        taken: Collection[fx.Node],
        widens: bool = True,
    ) -> dict[fx.Node, Rule]:
        """The calls around the `seeds` that keep their axis and have a wide result.

        Sources come before readers, since a reader may see less of the axis than there is.
        """
        rules: dict[fx.Node, Rule] = {}
        sources = [(root, self.making(root, axis)) for root, axis in seeds]
        todo: list[tuple[fx.Node, Rule | None]] = [(self.makers[r][0], x) for r, x in sources if x]
        readers: list[tuple[fx.Node, fx.Node, Axis]] = []
        while todo or readers:
            if todo:
                node, rule = todo.pop()
            else:
                node, root, axis = readers.pop()
                rule = None if node in rules else self._reading(node, root, axis, widens)
            if rule is None or node in rules or node in taken or node not in self.live:
                continue
            if not any(made.axis and is_wide(made.spec, made.axis) for made in rule.results):
                continue
            rules[node] = rule
            for root, made in zip(self.results(node), rule.results, strict=True):
                if made.axis is not None:
                    readers += ((reader, root, made.axis) for reader in self.readers(root))
            for part in rule.parts:
                source = self.makers.get(part.ref.storage, (node,))[0]  # type: ignore[call-overload]
                if source not in rules:
                    todo.append((source, next(self.ways_to_make(part, widens), (None,))[0]))
        return rules

    def results(self, node: fx.Node) -> tuple[fx.Node, ...]:
        """The roots that a rule for the node makes."""
        return self._joint.computations[node].results[: 1 if self.is_dropout(node) else None]

    def span(
        self,
        name: str,
        is_rows: bool,
        rules: Mapping[fx.Node, Rule],
        widens: bool = True,
        kept: Collection[fx.Node] = (),
    ) -> Span | None:
        """Of a flood, without the tensors that are `kept` whole or that something needs so."""
        wide = {
            root: (rule, index)
            for node, rule in rules.items()
            for index, root in enumerate(self.results(node) if self.can_repeat(node) else ())
            if rule.results[index].run and root not in self._returned and root not in kept
        }
        while True:
            ends, whole = self._ends(wide, widens)
            if not whole:
                break
            wide = {root: maker for root, maker in wide.items() if root not in whole}
        nodes = frozenset((*(self.makers[root][0] for root in wide), *ends))
        return Span(name, is_rows, wide, ends, nodes) if ends else None

    def _ends(
        self, wide: dict[fx.Node, Maker], widens: bool
    ) -> tuple[dict[fx.Node, Rule], set[fx.Node]]:
        """The span's ends, and those of its tensors that an operator cannot read in tiles."""

        def find(ref: Ref, _: Part | None) -> list[Maker] | None:
            return [wide[ref.storage]] if ref.storage in wide else None  # type: ignore[index]

        own = {self.makers[root][0]: rule for root, (rule, _) in wide.items()}
        ends, whole, loop = {}, set[fx.Node](), Builder(find)
        for node in dict.fromkeys([*own, *(n for root in wide for n in self.readers(root))]):
            sources = map(self.uses.root, filter(self.uses.is_tensor, node.all_input_nodes))
            read = [root for root in sources if root in wide]
            rule = own.get(node)
            if rule is None and not self.is_dropout(node):
                maker, index = wide[read[0]]
                rule = self._reading(node, read[0], maker.results[index].axis, widens)
            if rule is None or body.sources(rule, find) is None:
                whole.update(read)
            elif not all(root in wide for root in self.results(node)):
                ends[node] = rule
        for rule in ends.values() if not whole else ():
            if not (loop.add(rule) or Builder(find).add(rule)):
                whole.update(part.ref.storage for part in rule.parts if part.ref.storage in wide)  # type: ignore[misc]
        return ends, whole

    def _reading(self, node: fx.Node, root: fx.Node, axis: Any, widens: bool) -> Rule | None:
        operator, values = self._operator(node), self._joint.values
        source = next(n for n in node.all_input_nodes if n in values and values[n].root is root)
        return None if operator is None else operator.reading(self._ref(source), axis, widens)

    def _operator(self, node: fx.Node) -> Operator | None:
        if node not in self._operators:
            self._operators[node] = self._described(node)
        return self._operators[node]

    def _described(self, node: fx.Node) -> Operator | None:
        computation, op = self._joint.computations[node], node.target
        if not isinstance(op, OpOverload) or computation.grad_mode or computation.writes:
            return None
        specs = [self.uses.spec(root) for root in computation.results]
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._ref)  # type: ignore[arg-type]
        if self.is_dropout(node):
            args = args[0], self._ref(computation.results[1]), 1 / (1 - args[1])
            return Operator(aten.native_dropout_backward.default, args, {}, [Made(0, specs[0])])
        if self._adds_up_rows(node):
            args = args[2], args[1][0], specs[0].shape[0], -1, False
            return Operator(aten.embedding_dense_backward.default, args, {}, [Made(0, specs[0])])
        returns = computation.outcome.returns
        returns = returns if isinstance(returns, list | tuple) else [returns]
        positions = [n for n, each in enumerate(returns) if isinstance(each, Result)]
        if self.has_effect(node) or len(positions) != len(specs):
            return None
        return Operator(op, args, dict(kwargs), [*map(Made, positions, specs)])

    def _adds_up_rows(self, node: Any) -> bool:
        """Whether it adds rows to zeros by position, as the backward of an embedding does."""
        if node.target is not aten.index_put.default or not is_zeros(self.uses, node.args[0]):
            return False
        (_, [places, *more], rows, *adds), spec = node.args, self.uses.spec
        if more or adds != [True] or spec(places).dtype is not torch.long:
            return False
        shape = spec(node).shape
        return len(shape) == 2 and spec(rows).shape == (*spec(places).shape, shape[1])

    def _ref(self, node: fx.Node) -> Any:
        if node.name in self._joint.numbers:  # A loop serves one size only.
            return self._joint.numbers[node.name]
        value = self._joint.values.get(node)
        return Ref(node, node, None) if value is None else Ref(node, value.root, value.spec)


def is_blind(node: fx.Node) -> bool:
    """Whether it takes nothing from its operand but a shape, a type or a device."""
    op = node.target
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
    return is_aten and operators.name(op) in (*axes.FILLS, *axes.UNFILLED)  # type: ignore[arg-type]


def is_zeros(uses: Uses, node: Any) -> bool:
    is_full = node.target is aten.full.default and node.args[1] == 0
    is_filled = is_blind(node) and axes.FILLS.get(operators.name(node.target)) == 0
    return (is_full or is_filled) and not uses.writers[node]
