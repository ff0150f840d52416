"""Leaves out whole passes over a sequence that a low-rank adapter makes for nothing."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from autoremat.ir.edit import Editor, Rewrite
from autoremat.ir.uses import Uses, is_cast

aten = torch.ops.aten
_NARROWING = 4


def find(uses: Uses) -> Iterator[Rewrite]:
    returned = {*map(uses.root, uses.returned)}
    yield from _round_trips(uses, returned)
    yield from _scales(uses, returned)


def _round_trips(uses: Uses, returned: set[fx.Node]) -> Iterator[Rewrite]:
    """A cast to a wider type and straight back, which autocast makes of the adapter's own."""
    for back in (node for node in uses.nodes if is_cast(uses, node) and node not in returned):
        [wide] = back.all_input_nodes
        if not is_cast(uses, wide) or uses.writers[wide] or uses.writers[back]:
            continue
        [source] = wide.all_input_nodes
        is_lossless = uses.spec(wide).nbytes > uses.spec(source).nbytes
        if is_lossless and uses.spec(source) == uses.spec(back) and uses.is_steady(source, wide):
            yield functools.partial(_skip, back, source)


def _scales(uses: Uses, returned: set[fx.Node]) -> Iterator[Rewrite]:
    """A gradient times a number, which only narrowing products read. They are scaled instead."""
    for node in (n for n in uses.joint.backward if n.target is aten.mul.Tensor):
        (source, scale), spec, readers = node.args, uses.spec(node), uses.readers[node]
        if type(scale) is not float or spec.dtype is torch.float16 or uses.spec(source) != spec:  # type: ignore[arg-type]
            continue
        is_steady = uses.is_steady(source, node) and not (uses.writers[node] or node in returned)  # type: ignore[arg-type]
        if is_steady and readers and all(_narrows(uses, each, node) for each in readers):
            yield functools.partial(_scale_later, node, readers)


def _narrows(uses: Uses, product: fx.Node, root: fx.Node) -> bool:
    if product.target is not aten.mm.default:
        return False
    is_once = [*map(uses.root, product.args)].count(root) == 1  # type: ignore[arg-type]
    return is_once and _NARROWING * uses.spec(product).numel <= uses.spec(root).numel


def _scale_later(node: fx.Node, products: Sequence[fx.Node], editor: Editor) -> None:
    def scaled(product: fx.Node) -> fx.Node:
        made = editor.call(aten.mm.default, *product.args)
        return editor.call(aten.mul.Tensor, made, node.args[1])  # type: ignore[no-any-return]

    # A product that two scaled tensors meet in is replaced only once.
    if not any(map(editor.is_replaced, (node, *products))):
        _skip(node, node.all_input_nodes[0], editor)
        for product in products:
            editor.instead(product, functools.partial(scaled, product))


def _skip(back: fx.Node, source: fx.Node, editor: Editor) -> None:
    editor.before(back, lambda: editor.redirect(back, editor.copy_of(source)))
