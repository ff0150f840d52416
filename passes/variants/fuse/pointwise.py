"""Gated activations and rotary embeddings."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from autoremat.ir.edit import Editor, Rewrite
from autoremat.ir.uses import FLOATS, Uses, is_call
from autoremat.kernels import ops
from autoremat.passes.variants.fuse.site import Site, operands, site
from autoremat.values.costed import Pick

aten = torch.ops.aten


def gates(uses: Uses) -> Iterator[Rewrite]:
    """`activation(gate) * up`."""
    for node in uses.calls(aten.mul.Tensor):
        for active, up in operands(node, aten.mul.Tensor):
            if not is_call(active, aten.silu.default, aten.gelu.default) or not uses.is_tensor(up):
                continue
            gate, spec = active.args[0], uses.spec(node)
            alike = all(uses.kind(n) == uses.kind(node) for n in (gate, up))
            found = alike and spec.dtype in FLOATS and site(uses, [active, node], node, [gate, up])
            if found and up is not active:
                is_tanh = active.kwargs.get("approximate") == "tanh"
                name = "silu" if is_call(active, aten.silu.default) else "gelu" + "_tanh" * is_tanh
                yield functools.partial(_gate, found, gate, up, name)


def _gate(found: Site, gate: fx.Node, up: fx.Node, activation: str, editor: Editor) -> None:
    if found.is_free(editor):
        pick = Pick("fused", "SwiGLU" if activation == "silu" else "GeGLU")
        call = functools.partial(editor.call, pick=pick)
        found.forward(editor, lambda: call(ops.gated, gate, up, activation))
        found.backward(editor, lambda grad: call(ops.gated_backward, grad, gate, up, activation))


def rotations(uses: Uses) -> Iterator[Rewrite]:
    """`x * cos + cat(-second half of x, first half of x) * sin`."""
    for node in uses.calls(aten.add.Tensor):
        terms = operands(node, aten.add.Tensor)
        for straight, turned in terms:
            for joined, sin in operands(turned, aten.mul.Tensor):
                halves = _rotated_half(uses, joined)
                for x, cos in operands(straight, aten.mul.Tensor) if halves else ():
                    if x is halves[0].args[0] and _are_tables(uses, x, (cos, sin), node):
                        found = site(uses, [*halves, joined, straight, turned, node], node, [x])
                        if found is not None:
                            yield functools.partial(_rotate, found, x, cos, sin)


def _rotated_half(uses: Uses, joined: Any) -> list[Any]:
    """The two slices and the negation that `joined` puts together, if it is that."""
    if not is_call(joined, aten.cat.default) or joined.args[1:] not in ((-1,), (3,)):
        return []
    if len(joined.args[0]) != 2 or not is_call(joined.args[0][0], aten.neg.default):
        return []
    negated, first = joined.args[0]
    second = negated.args[0]
    if not all(is_call(half, aten.slice.Tensor) for half in (first, second)):
        return []
    whole = uses.spec(first.args[0])
    if second.args[0] is not first.args[0] or len(whole.shape) != 4 or whole.shape[3] % 2:
        return []
    size = whole.shape[3] // 2
    low = whole._replace(shape=(*whole.shape[:3], size))
    high = low._replace(offset=whole.offset + size * whole.stride[3])
    return [first, second, negated] if (uses.spec(first), uses.spec(second)) == (low, high) else []


def _are_tables(uses: Uses, x: fx.Node, tables: tuple[Any, Any], result: fx.Node) -> bool:
    spec = uses.spec(x)
    if not all(map(uses.is_tensor, tables)) or x in tables or uses.spec(result).shape != spec.shape:
        return False
    return spec.dtype in FLOATS and all(uses.spec(table).dtype is spec.dtype for table in tables)


def _rotate(found: Site, x: fx.Node, cos: fx.Node, sin: fx.Node, editor: Editor) -> None:
    if found.is_free(editor):
        call = functools.partial(editor.call, ops.rotary, pick=Pick("fused", "rotary embedding"))
        found.forward(editor, lambda: call(x, cos, sin, False))
        found.backward(editor, lambda grad: [call(grad, cos, sin, True)])
