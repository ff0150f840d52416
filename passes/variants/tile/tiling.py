"""Puts loops in the place of spans.

A span's wide calls leave the graph. Its ends are gathered into as few loops as the data flow
allows, and each makes again, a tile at a time, the wide tensors that it needs. So a span's backward
needs only the span's inputs, and never a rerun of its forward loop.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import fx

from autoremat.devices import Device
from autoremat.ir import operators
from autoremat.ir.edit import Editor
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Probe
from autoremat.passes.variants.tile import loops
from autoremat.passes.variants.tile.loops import Loop, Maker
from autoremat.passes.variants.tile.rules import Ref, Rule
from autoremat.passes.variants.tile.spans import Finder, Span
from autoremat.values.costed import Pick


def tiled(
    finder: Finder, sizes: Sequence[tuple[Span, int]], probe: Probe, device: Device
) -> JointGraph:
    """The finder's graph, with each of these spans run on so many rows at a time."""
    joint = finder.uses.joint
    editor = Editor(joint, probe)
    tiling = _Tiling(finder, sizes, editor, device)
    return editor.finish((tiling.order(joint.forward), tiling.order(joint.backward)))


class _Tiling:
    """Ends wait for the last one of their loop, and so does all that depends on them."""

    def __init__(
        self, finder: Finder, sizes: Sequence[tuple[Span, int]], editor: Editor, device: Device
    ) -> None:
        self._finder, self._uses, self._editor, self._device = finder, finder.uses, editor, device
        self._joint = finder.uses.joint
        self._wide = {node: rule for span, _ in sizes for node, rule in span.wide.items()}
        self._spans = {node: (span, size) for span, size in sizes for node in span.ends}
        self._gone: set[fx.Node] = set(self._wide)
        self._placed: set[fx.Node] = set()
        self._order: list[fx.Node] = []
        self._ends: dict[fx.Node, Rule] = {}
        self._waiting: dict[fx.Node, None] = {}
        """The ends of the open loop, and then what depends on them."""
        self._makers: dict[fx.Node, list[Maker]] = {}
        """For each waiting storage, the ways to make it inside the loop, which may be none."""
        self._read: set[fx.Node] = set()

    def order(self, nodes: Sequence[fx.Node]) -> list[fx.Node]:
        self._order = []
        lasts = {id(self._spans[node][0]): node for node in nodes if node in self._spans}
        for node in nodes:
            if node in self._spans:
                self._add_end(node)
                if lasts[id(self._spans[node][0])] is node:
                    self._close()
            elif node in self._placed or node in self._waiting:
                continue  # One of several results, which has its place already.
            elif node in self._gone or not self._gone.isdisjoint(node.all_input_nodes):
                self._gone.add(node)
            else:
                self._add(node)
        return self._order

    def _find(self, ref: Ref) -> Sequence[Maker] | None:
        root: fx.Node = ref.storage  # type: ignore[assignment]
        return [(self._wide[root], 0)] if root in self._wide else self._makers.get(root)

    def _add_end(self, node: fx.Node) -> None:
        span = self._spans[node][0]
        rule = span.ends[node]
        is_same = all(self._spans[end][0] is span for end in self._ends)
        if not is_same or loops.build([*self._ends.values(), rule], self._find) is None:
            self._close()
        self._ends[node] = rule
        self._wait(node, [rule])

    def _add(self, node: fx.Node) -> None:
        computation = self._joint.computations.get(node)
        writes = computation.writes if computation else ()
        clobbers = any(root in self._read and root not in self._makers for root in writes)
        waits = any(source in self._waiting for source in node.all_input_nodes)
        spills = waits and any(root not in self._makers for root in writes)
        # Other ranks' events also take away the weights that a loop reads.
        is_fixed = operators.is_shared(node.target) or (waits and self._finder.has_effect(node))
        if clobbers or spills or is_fixed:
            self._close()
        elif waits:
            self._wait(node, self._finder.readings(node))
            return
        self._order.append(node)

    def _wait(self, node: fx.Node, readings: Sequence[Rule]) -> None:
        uses = self._uses
        self._waiting[node] = None
        if node not in self._joint.computations:
            return
        self._read.update(map(uses.root, filter(uses.is_tensor, node.all_input_nodes)))
        readings = readings if self._finder.can_repeat(node) else ()
        for index, root in enumerate(self._joint.computations[node].results):
            self._waiting[root] = None
            self._makers[root] = [(rule, index) for rule in readings]

    def _close(self) -> None:
        if not self._ends:
            return
        built = loops.build(list(self._ends.values()), self._find)
        assert built is not None
        body, inputs = built
        span, size = self._spans[next(iter(self._ends))]
        loop = Loop(body, size, self._device.is_host)
        pick = Pick("fused", f"{span.name} in tiles of {size} rows")
        results = [r for end in self._ends for r in self._joint.computations[end].results]

        @functools.cache
        def call() -> list[fx.Node]:
            return self._editor.call(loop, *(ref.tensor for ref in inputs), pick=pick)

        for index, root in enumerate(results):
            self._editor.instead(root, functools.partial(lambda at: call()[at], index))
        self._placed.update(results)
        self._order += results
        self._order += (n for n in self._waiting if n not in self._ends and n not in results)
        self._ends, self._waiting, self._makers, self._read = {}, {}, {}, set()
