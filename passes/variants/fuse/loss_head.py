"""A linear layer that feeds only a cross-entropy, which then need not hold all its logits."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoremat.ir.edit import Editor
from autoremat.ir.uses import FLOATS, Uses, is_call, is_cast
from autoremat.kernels import ops
from autoremat.passes.variants.fuse.site import Site, site
from autoremat.values.costed import Pick

aten = torch.ops.aten
_MEAN, _SUM = 1, 2
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.clone.default)


@dataclass(frozen=True)
class Head:
    """One match of the pattern, which `find` makes."""

    site: Site
    linear: fx.Node
    loss: fx.Node
    between: tuple[fx.Node, ...]
    """The views and copies that lead from the loss back to the linear layer."""

    @property
    def rows(self) -> int:
        return self.site.uses.spec(self.linear).shape[0]

    @property
    def row_bytes(self) -> int:
        return self.site.uses.spec(self.linear).nbytes // self.rows

    def apply(self, editor: Editor, chunk: int) -> None:
        if self.site.is_free(editor):
            _Rewrite(self, editor, min(chunk, self.rows))


def find(uses: Uses) -> Iterator[Head]:
    for loss in uses.calls(aten.nll_loss_forward.default):
        node: Any
        node, labels, class_weights, reduction, _ = loss.args
        if class_weights is not None or reduction not in (_MEAN, _SUM):
            continue
        shape, chain = uses.spec(node).shape, []
        if is_cast(uses, node):
            chain.append(node)
            node = node.args[0]
        if len(shape) != 2 or not is_call(node, aten._log_softmax.default):
            continue
        chain.append(node)
        is_by_row, node, between = node.args[1] in (1, -1), node.args[0], []
        while _keeps_rows(uses, node):
            between.append(node)
            node = node.args[0]
        if not is_by_row or not _is_linear(uses, node) or not uses.is_tensor(labels):
            continue
        *bias, x, weight = node.all_input_nodes
        value = next(user for user in uses.users[loss] if user.args[1] == 0)
        found = site(uses, [loss, *chain, *between, node], value, [x, weight, *(bias or [None])])
        if found is not None and not any(uses.forward_users(n) for n in uses.users[loss][1:2]):
            yield Head(found, node, loss, tuple(between))


def _keeps_rows(uses: Uses, node: fx.Node) -> bool:
    """Whether each row of the node is a row of its argument."""
    if is_cast(uses, node):
        return uses.spec(node).dtype is torch.float32
    if not is_call(node, *_RESHAPES, aten.slice.Tensor):
        return False
    old, new = uses.spec(node.all_input_nodes[0]).shape, uses.spec(node).shape
    return len(old) > 1 and old[-1] == new[-1] and all(new)


def _is_linear(uses: Uses, node: fx.Node) -> bool:
    if not is_call(node, aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    spec, arguments = uses.spec(node), node.all_input_nodes
    has_plain_bias = len(arguments) < 3 or uses.spec(arguments[0]).shape == spec.shape[1:]
    is_distinct = len(arguments) == len(node.args)
    return is_distinct and has_plain_bias and spec.dtype in FLOATS and spec.numel > 0


class _Rewrite:
    """The gradients are made in the forward, along with the loss, and only scaled in the backward.

    fp16 has too little range for gradients that are not yet scaled, so it makes the logits twice.
    """

    def __init__(self, head: Head, editor: Editor, chunk: int) -> None:
        self._head, self._editor, self._chunk = head, editor, chunk
        self._uses, self._wanted = head.site.uses, head.site.wanted
        dtype = self._uses.spec(head.linear).dtype
        self._at_once = any(self._wanted) and dtype is not torch.float16
        pick = Pick("fused", f"linear and cross-entropy, {chunk} rows at a time")
        self._call = functools.partial(editor.call, pick=pick)
        self._is_mean, self._ignored = head.loss.args[3] == _MEAN, head.loss.args[4]
        head.site.forward(editor, self._forward)
        head.site.backward(editor, self._backward)

    def _forward(self) -> fx.Node:
        *bias, x, weight = self._head.linear.all_input_nodes
        weight = self._editor.call(aten.t.default, weight)
        self._arguments = x, weight, next(iter(bias), None), self._labels()
        settings = self._ignored, self._chunk
        if self._at_once:
            op = ops.linear_cross_entropy_and_gradients
            made = self._call(op, *self._arguments, *settings, self._wanted)
        else:
            made = self._call(ops.linear_cross_entropy, *self._arguments, *settings)
        total, self._count, *self._saved = made
        if self._is_mean:
            return self._editor.call(aten.div.Tensor, total, self._count)
        # A copy, so that the caller's loss is not tied to the operator's other results.
        return self._editor.call(aten.clone.default, total)

    def _backward(self, scale: fx.Node) -> Sequence[fx.Node | None]:
        call = self._editor.call
        if self._editor.spec(scale).dtype is not torch.float32:
            scale = call(aten._to_copy.default, scale, dtype=torch.float32)
        if self._is_mean:
            # With every label ignored the gradients are zero, not NaN.
            scale = call(aten.div.Tensor, scale, call(aten.clamp_min.default, self._count, 1.0))
        if self._at_once:
            made = [call(aten.mul.Tensor, gradient, scale) for gradient in self._saved]
        else:
            rest = *self._saved, self._ignored, self._chunk, self._wanted
            made = self._call(ops.linear_cross_entropy_backward, scale, *self._arguments, *rest)
        x, weight, bias = (made.pop(0) if wanted else None for wanted in self._wanted)
        return x, weight and call(aten.t.default, weight), bias

    def _labels(self) -> fx.Node:
        """One for each row of the linear layer. Rows that a slice leaves out are ignored."""
        call, spec = self._editor.call, self._uses.spec
        labels = self._head.loss.all_input_nodes[1]
        for node in self._head.between:
            old, new = spec(node.all_input_nodes[0]), spec(node)
            if is_call(node, aten.slice.Tensor) and old.shape != new.shape:
                # Read off the layouts, since the slice's own bounds may be symbols.
                dim = next(d for d, size in enumerate(new.shape) if size != old.shape[d])
                start = (new.offset - old.offset) // old.stride[dim]
                step = new.stride[dim] // old.stride[dim]
                bounds = start, start + step * new.shape[dim], step
                part = call(aten.clone.default, labels, memory_format=torch.contiguous_format)
                part = call(aten.view.default, part, new.shape[:-1])
                full = old.shape[:-1], self._ignored
                ignored = call(aten.new_full.default, part, *full, dtype=torch.long)
                labels = call(aten.slice_scatter.default, ignored, part, dim, *bounds)
                labels = call(aten.view.default, labels, [-1])
        return labels
