"""Puts loops in the place of spans.

A span's wide calls leave the graph. Its ends are gathered into as few loops as the data flow
allows, and each makes again, a tile at a time, the wide tensors that it needs. So a span's backward
needs only the span's inputs, and never a rerun of its forward loop.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from autoremat.ir import axes, operators
from autoremat.ir.edit import Editor
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Operand, Probe, Spec
from autoremat.passes.variants.tile import steps
from autoremat.passes.variants.tile.body import Body, Builder, Maker
from autoremat.passes.variants.tile.loops import Loop
from autoremat.passes.variants.tile.rules import Made, Part, Ref, Rule
from autoremat.passes.variants.tile.spans import Finder, Span, is_blind
from autoremat.passes.variants.tile.totals import Totals
from autoremat.values.costed import Pick

aten = torch.ops.aten
NewLoop = Callable[[Span, Body, list[Operand | None], bool], tuple[Loop, str]]
"""Takes a body, its operands, and whether it makes a choice. Also gives the report's words."""


def tiled(finder: Finder, spans: Sequence[Span], probe: Probe, new_loop: NewLoop) -> JointGraph:
    """The finder's graph, with a loop or two for each of these spans."""
    joint = finder.uses.joint
    editor = Editor(joint, probe)
    totals = Totals(finder, {node for span in spans for node in span.nodes}, editor)
    tiling = _Tiling(finder, spans, editor, totals, new_loop)
    found = editor.finish((tiling.order(joint.forward), tiling.order(joint.backward)))
    totals.rename()
    return found


class _Tiling:
    """Ends wait for the last one of their loop, and so does all that depends on them."""

    def __init__(
        self,
        finder: Finder,
        spans: Sequence[Span],
        editor: Editor,
        totals: Totals,
        new_loop: NewLoop,
    ) -> None:
        self._finder, self._uses, self._editor = finder, finder.uses, editor
        self._new_loop = new_loop
        self._joint, self._totals, self._spans = finder.uses.joint, totals, spans
        self._wide = {root: maker for span in spans for root, maker in span.wide.items()}
        self._span_of = {node: n for n, span in enumerate(spans) for node in span.ends}
        self._gone = {*self._wide, *(finder.makers[root][0] for root in self._wide)}
        self._placed: set[fx.Node] = set()
        self._order: list[fx.Node] = []
        self._todo: collections.deque[fx.Node] = collections.deque()
        self._left: collections.Counter[int] = collections.Counter()
        """How many of each span's ends are still to come in this pass."""
        self._open_loop()

    def _open_loop(self) -> None:
        self._loop, self._ends = Builder(self._find), dict[fx.Node, Rule]()
        self._waiting: dict[fx.Node, None] = {}
        """The ends of the open loop, and then what depends on them."""
        self._read: set[fx.Node] = set()

    def order(self, nodes: Sequence[fx.Node]) -> list[fx.Node]:
        self._order, self._todo = [], collections.deque(nodes)
        self._left = collections.Counter(self._span_of[n] for n in nodes if n in self._span_of)
        while self._todo or self._ends:
            if not self._todo or not self._take(self._todo[0]):
                self._close()
            else:
                self._todo.popleft()
                if self._ends and not self._left[self._span_of[next(iter(self._ends))]]:
                    self._close()
        return self._order

    def _take(self, node: fx.Node) -> bool:
        """Place a node, leave it out or have it wait. False if the open loop has to run first."""
        sources = node.all_input_nodes
        if node in self._span_of:
            return self._take_end(node)
        if node in self._placed or node in self._waiting:
            return True  # One of several results, which has its place already.
        if node in self._gone:
            if self._finder.is_dropout(node):
                self._draw_apart(node)
            return True
        is_cut_off = not self._gone.isdisjoint(sources)
        if is_blind(node) and (is_cut_off or any(source in self._waiting for source in sources)):
            self._editor.instead(node, functools.partial(self._blind, node))
        elif is_cut_off and not self._totals.passes_on(node, self._gone):
            self._gone.add(node)
            return True
        elif (waits := self._waits(node)) is None:
            return False
        elif waits:
            self._wait(node)
            return True
        self._order.append(node)
        return True

    def _take_end(self, node: fx.Node) -> bool:
        number = self._span_of[node]
        if number == self._span_of[next(iter(self._ends), node)]:
            rule = self._spans[number].ends[node]
            if not self._loop.add(rule):
                assert self._ends
                return False
            self._ends[node] = rule
            self._left[number] -= 1
        self._wait(node)
        return True

    def _waits(self, node: fx.Node) -> bool | None:
        """None if it can neither wait for the open loop nor run before it."""
        computation = self._joint.computations.get(node)
        writes = computation.writes if computation else ()
        waits = any(source in self._waiting for source in node.all_input_nodes)
        others = [root for root in writes if root not in self._waiting]
        # Other ranks' events also take away the weights that a loop reads.
        is_fixed = operators.is_shared(node.target) or (waits and self._finder.has_effect(node))
        clashes = is_fixed or (waits and others) or not self._read.isdisjoint(others)
        return None if clashes and self._ends else waits

    def _wait(self, node: fx.Node) -> None:
        uses = self._uses
        self._waiting[node] = None
        if node in self._joint.computations:
            self._read.update(map(uses.root, filter(uses.is_tensor, node.all_input_nodes)))
            results = self._joint.computations[node].results
            self._waiting |= {root: None for root in results if root not in self._wide}

    def _find(self, ref: Ref, part: Part | None) -> Iterable[Maker] | None:
        root: Any = ref.storage
        if root in self._wide:
            return [self._wide[root]]
        if root not in self._waiting:
            return None
        node, index = self._finder.makers[root]
        own = [(self._ends[node], index)] if node in self._ends else []
        if self._uses.writers[root] or part is None:
            return []
        is_free = self._finder.can_repeat(node) and (own or node not in self._span_of)
        return itertools.chain(own, self._finder.ways_to_make(part) if is_free else ())

    def _close(self) -> None:
        """The loop gets its place, and what has waited for it is taken again."""
        span = self._spans[self._span_of[next(iter(self._ends))]]
        results = {
            root: (rule, index)
            for end, rule in self._ends.items()
            for index, root in enumerate(self._finder.results(end))
            if root not in self._wide
        }
        joined = self._totals.join(results)
        places = {root: at for at, root in enumerate(r for r in results if r not in joined)}
        body, inputs = self._loop.body({m: places[joined.get(r, r)] for r, m in results.items()})
        if not span.is_rows:  # Such a total may be as large as the inputs, which can go first.
            body = dataclasses.replace(body, outputs=tuple(map(_as_summed, body.outputs)))
        chooses = any(operators.chooses(end.target) for end in self._ends)
        values: Any = self._joint.values
        operands = [
            ref.spec and Operand(ref.spec, n, False, resident=values[ref.storage].resident)
            for n, ref in enumerate(inputs)
        ]
        loop, words = self._new_loop(span, body, operands, chooses)  # type: ignore[arg-type]
        pick = Pick("fused", words)

        @functools.cache
        def call() -> list[fx.Node]:
            return self._editor.call(loop, *(ref.tensor for ref in inputs), pick=pick)

        def result(root: fx.Node, at: int) -> fx.Node:
            call()[at].name = f"{self._totals.name(root)}_total"
            return self._editor.like(call()[at], self._uses.spec(root))

        for root, at in places.items():
            self._editor.instead(root, functools.partial(result, root, at))
        self._placed.update(places)
        self._gone.update(joined)
        self._order += places
        rest = [n for n in self._waiting if n not in self._ends and n not in results]
        self._todo.extendleft(reversed(rest))
        self._open_loop()

    def _blind(self, node: fx.Node) -> fx.Node:
        """The same tensor, made without a look at another."""
        spec, call = self._uses.spec(node), self._editor.call
        value = axes.FILLS.get(operators.name(node.target))  # type: ignore[arg-type]
        if value is None:
            return self._empty(spec)
        made = call(aten.full.default, spec.shape, value, dtype=spec.dtype, device=spec.device)
        return self._editor.like(made, spec)

    def _draw_apart(self, node: fx.Node) -> None:
        """The draws depend on the operand's layout alone, so an empty one gets the same mask."""
        spec = self._uses.spec(node.all_input_nodes[0])
        self._editor.first_argument(node, functools.partial(self._empty, spec))
        result, mask = self._joint.computations[node].results
        self._order += node, result, mask
        self._placed.add(mask)

    def _empty(self, spec: Spec) -> fx.Node:
        options = {"dtype": spec.dtype, "device": spec.device}
        return self._editor.call(aten.empty_strided.default, spec.shape, spec.stride, **options)  # type: ignore[arg-type, no-any-return]


def _as_summed(made: Made) -> Made:
    dtype = steps.total_type(made.spec.dtype) if made.is_sum else made.spec.dtype
    return made._replace(spec=made.spec._replace(dtype=dtype))
