"""Gives one running total to the sums of a loop that the graph goes on to add up.

The gradient of an attention's input is three sums over its heads, each as large as the sequence.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection, Mapping

from torch import fx

from autoremat.ir.edit import Editor
from autoremat.ir.uses import is_sum
from autoremat.passes.variants.tile.body import Maker
from autoremat.passes.variants.tile.spans import Finder


class Totals:
    """The first of such sums becomes the total, and the additions of the others are left out."""

    def __init__(self, finder: Finder, in_spans: Collection[fx.Node], editor: Editor) -> None:
        self._finder, self._uses, self._in_spans = finder, finder.uses, in_spans
        self._editor, self._returned = editor, {*map(finder.uses.root, finder.uses.returned)}
        self._changed: dict[fx.Node, str] = {}
        """The sums and additions that may have other values now, each with a new name."""

    def join(self, results: Mapping[fx.Node, Maker]) -> dict[fx.Node, fx.Node]:
        """For each of a loop's results that goes to another's total, that other."""
        groups: dict[object, list[list[fx.Node]]] = {}
        for root, (rule, index) in results.items():
            if rule.results[index].is_sum and not rule.is_ratio:
                chain = self._additions(root)
                groups.setdefault((chain[-1], self._uses.spec(root)), []).append(chain)
        joined: dict[fx.Node, fx.Node] = {}
        for first, *others in (group for group in groups.values() if len(group) > 1):
            joined |= {chain[0]: first[0] for chain in others}
            # Another backward pass finds what the forward left by name.
            names = repr([chain[0].name for chain in (first, *others)])
            mark = hashlib.sha256(names.encode()).hexdigest()[:8]
            for node in (node for chain in (first, *others) for node in chain):
                self._changed[node] = f"{self.name(node)}_{mark}"
        return joined

    def passes_on(self, node: fx.Node, gone: Collection[fx.Node]) -> bool:
        """Whether it adds a sum that has been joined. Then it becomes its other operand."""
        left = [source for source in node.all_input_nodes if source not in gone]
        if node not in self._changed or len(left) != 1:
            return False
        self._editor.instead(node, functools.partial(self._editor.copy_of, left[0]))
        return True

    def name(self, node: fx.Node) -> str:
        return self._changed.get(node, node.name)

    def rename(self) -> None:
        """Once the editor has finished."""
        for node, name in self._changed.items():
            self._editor.rename(node, name)

    def _additions(self, root: fx.Node) -> list[fx.Node]:
        """`root`, and each addition that is the only reader of the one before."""
        uses, chain = self._uses, [root]
        while chain[-1] not in self._returned and not uses.writers[chain[-1]]:
            [add, *more] = [n for n in uses.readers[chain[-1]] if n in self._finder.live] or [root]
            if more or not is_sum(add) or add in self._in_spans or uses.writers[add]:
                break
            is_alike = all(self._is_like(source, add) for source in add.all_input_nodes)
            if not is_alike or uses.in_forward(add) != uses.in_forward(root):
                break
            chain.append(add)
        return chain

    def _is_like(self, operand: fx.Node, add: fx.Node) -> bool:
        """Whether it is all of a storage that is laid out as the addition's result is."""
        value, made = self._uses.joint.values.get(operand), self._uses.joint.values[add]
        if value is None or value.nbytes != made.nbytes or self._uses.writers[value.root]:
            return False
        return value.spec.dtype == made.spec.dtype and value.spec.same_layout(made.spec)
