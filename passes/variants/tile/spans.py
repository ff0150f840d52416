"""Finds the spans of a joint graph: the wide tensors that no operator needs whole.

Only the data flow is read, so the backward is treated as the forward is, and whatever a hook or a
custom function has put in it is either row-wise too or ends the span.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import fx

from autoremat.ir import operators
from autoremat.ir.uses import Uses
from autoremat.passes.variants.tile import loops, rules
from autoremat.passes.variants.tile.loops import Maker
from autoremat.passes.variants.tile.rules import Ref, Rule
from autoremat.values.layers import pattern

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_WIDENING = 1.5
"""A span's tensors are at least this many times as wide as its ends."""


@dataclass(frozen=True)
class Span:
    name: str
    """The same in every capture of the model, and in its repeated layers."""
    first: fx.Node
    wide: dict[fx.Node, Rule]
    """The calls whose results exist only as tiles."""
    ends: dict[fx.Node, Rule]
    """The calls that read those, and whose own results are whole."""

    @property
    def rows(self) -> int:
        return max(rule.rows for rule in self.wide.values())

    @property
    def nodes(self) -> tuple[fx.Node, ...]:
        return (*self.wide, *self.ends)

    @property
    def row_bytes(self) -> int:
        """Of its widest tensor."""
        return max(rule.results[0].nbytes // rule.rows for rule in self.wide.values())


class Finder:
    def __init__(self, uses: Uses) -> None:
        self.uses, self._joint = uses, uses.joint
        self._readings: dict[fx.Node, list[Rule]] = {}
        self._returned = {uses.root(node) for node in uses.returned}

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
        for node in reversed(uses.nodes):
            computation = self._joint.computations.get(node)
            if computation is not None and node not in live:
                roots = map(uses.root, filter(uses.is_tensor, node.all_input_nodes))
                if computation.writes or self.has_effect(node) or not changed.isdisjoint(roots):
                    live.add(node)
            if node in live:
                live.update(node.all_input_nodes)
        return live

    def readings(self, node: fx.Node) -> list[Rule]:
        if node not in self._readings:
            computation, values = self._joint.computations.get(node), self._joint.values
            found: list[Rule] = []
            if computation and not self.has_effect(node) and not computation.grad_mode:
                args, kwargs = fx.map_arg((node.args, node.kwargs), self._ref)  # type: ignore[arg-type]
                results = [values[root].spec for root in computation.results]
                found = rules.readings(node.target, args, kwargs, results)
            self._readings[node] = found
        return self._readings[node]

    def can_repeat(self, node: fx.Node) -> bool:
        """Whether its results would come out the same at any later point of the step."""
        uses, results = self.uses, self._joint.computations[node].results
        sources = filter(uses.is_tensor, node.all_input_nodes)
        is_steady = all(uses.is_steady(source, node) for source in sources)
        return is_steady and not any(uses.writers[root] for root in results)

    def spans(self) -> Iterator[Span]:
        """The widest first."""
        uses, seen, taken = self.uses, set[fx.Node](), set[fx.Node]()
        widths = {
            node: (uses.spec(node).shape[1], uses.spec(node.args[-1]).shape[0])  # type: ignore[arg-type]
            for node in uses.calls(*PRODUCTS)
            if node in self.live
        }
        for node in sorted(widths, key=widths.__getitem__, reverse=True):
            width, inner = widths[node]
            if node in seen or width < _WIDENING * inner:
                continue
            wide, is_bounded = self._flood(node, max(width / 2, _WIDENING * inner))
            seen.update(wide)
            span = self._span(node, wide) if is_bounded else None
            if span is not None and taken.isdisjoint(span.nodes):
                taken.update(span.nodes)
                yield span

    def _ref(self, node: fx.Node) -> Ref:
        value = self._joint.values.get(node)
        return Ref(node, node, None) if value is None else Ref(node, value.root, value.spec)

    def _flood(self, first: fx.Node, least: float) -> tuple[dict[fx.Node, Rule], bool]:
        """The row-wise calls around `first` whose results are `least` wide. They are not bounded
        if a product leads from one to another, as in the residual stream."""
        wide: dict[fx.Node, Rule] = {}
        todo, is_bounded = [first], True
        # Its gradient may be made from narrow tensors alone, as that of `gather` is.
        derivative = self._joint.derivatives.get(first)
        if derivative and derivative.received and derivative.received in self._joint.values:
            todo.insert(0, self.uses.root(derivative.received))
        while todo:
            node = todo.pop()
            if node in wide or node not in self.live or node not in self._joint.values:
                continue
            rule = next(iter(self.readings(node)), None)
            if rule is None or rule.adds_up or rule.width < least:
                continue
            wide[node] = rule
            if node.target in PRODUCTS:
                is_bounded &= rule.pieces[-1].spec.shape[-1] < least
            else:
                sources = map(self.uses.root, filter(self.uses.is_tensor, node.all_input_nodes))
                todo += [source for source in sources if self._reads_rows(node, source)]
            todo += [reader for reader in self.uses.readers[node] if self._reads_rows(reader, node)]
        return wide, is_bounded

    def _reads_rows(self, reader: fx.Node, node: fx.Node) -> bool:
        """A weight's gradient is a product too, and may be as wide, but it has other rows."""
        own, theirs = self.readings(reader), self.readings(node)
        return bool(own and theirs) and loops.can_read(own[0], self._finder({node: theirs[0]}))

    def _span(self, first: fx.Node, wide: dict[fx.Node, Rule]) -> Span | None:
        uses = self.uses
        wide = {n: r for n, r in wide.items() if n not in self._returned and self.can_repeat(n)}
        while True:
            ends, whole = self._ends(wide)
            if not whole:
                break
            wide = {node: rule for node, rule in wide.items() if node not in whole}
        if not ends:
            return None
        module = pattern(self._joint.origins[first].module)
        return Span(f"{module}[{uses.spec(first).shape[1]}]", first, wide, ends)

    def _ends(self, wide: dict[fx.Node, Rule]) -> tuple[dict[fx.Node, Rule], set[fx.Node]]:
        """The span's ends, and those of its tensors that something turns out to need whole."""
        find, ends, whole = self._finder(wide), {}, set[fx.Node]()
        readers = dict.fromkeys(r for n in wide for r in self.uses.readers[n] if r in self.live)
        for reader in readers:
            readings = [wide[reader]] if reader in wide else self.readings(reader)
            rule = next((rule for rule in readings if loops.can_read(rule, find)), None)
            if rule is not None and reader not in wide:
                ends[reader] = rule
            if rule is None or (reader not in wide and loops.build([rule], find) is None):
                sources = filter(self.uses.is_tensor, reader.all_input_nodes)
                whole.update(root for root in map(self.uses.root, sources) if root in wide)
        return ends, whole

    @staticmethod
    def _finder(wide: dict[fx.Node, Rule]) -> loops.Find:
        def find(ref: Ref) -> Sequence[Maker] | None:
            return [(wide[ref.storage], 0)] if ref.storage in wide else None  # type: ignore[index]

        return find
