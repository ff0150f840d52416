"""Moves the backward pass into the forward, so that one loop over samples can run both.

The loss's own gradient is not known yet. The moved pass takes it to be one, and what is left of the
backward multiplies each result by the real one. That is right only where the pass is linear in it.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from autoremat.compat import OpOverload
from autoremat.ir import axes, operators
from autoremat.ir.edit import Editor
from autoremat.ir.graph import COEFFICIENT, JointGraph
from autoremat.ir.spec import Probe, Spec, leaves, named_arguments
from autoremat.passes.variants.tile.spans import Finder, is_blind

aten = torch.ops.aten
_IN_ALL = frozenset(
    (
        *("add", "cat", "index_add", "index_put", "index_put_", "scatter", "scatter_add"),
        *("select_scatter", "slice_scatter", "stack", "sub", "where"),
    )
)
"""Linear in all their floating operands together."""
_IN_ONE = frozenset({"bmm", "mm", "mul"})
_IN_THE_FIRST = frozenset(
    (
        *("_to_copy", "clone", "cumsum", "div", "flip", "gather", "index", "index_select"),
        *("mean", "neg", "roll", "rotary", "sum"),
    )
)


def with_backward_ahead(finder: Finder, probe: Probe) -> JointGraph | None:
    """None if the backward starts from more than a number, or cannot be scaled afterwards."""
    uses, joint = finder.uses, finder.uses.joint
    seeds = [*joint.tangents.values()]
    if len(seeds) != 1 or uses.spec(seed := seeds[0]).shape or len(joint.backward) < 2:
        return None
    if not _is_linear(finder, seed):
        return None
    editor, spec, real = Editor(joint, probe), uses.spec(seed), list[fx.Node]()
    moved = [node for node in joint.backward if node is not seed]

    def assume_one() -> None:
        options: Any = {"dtype": spec.dtype, "device": spec.device}
        if not real:  # Its node may be a gradient too, and then comes up in both passes.
            editor.redirect(seed, editor.call(aten.ones.default, [], **options))

    def take_the_real_one() -> None:
        editor.forget(seed)
        real.append(editor.copy_of(seed))

    def scale(gradient: fx.Node) -> None:
        if real:
            scaled = editor.call(aten.mul.Tensor, gradient, real[0])
            editor.redirect(gradient, editor.like(scaled, uses.spec(gradient).packed()))

    gradients = [node for node in dict.fromkeys(joint.gradients.values()) if node is not seed]
    editor.before(moved[0], assume_one)
    editor.before(seed, take_the_real_one)
    for gradient in gradients:
        editor.before(gradient, functools.partial(scale, gradient))
    for loss in uses.calls(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
        if loss.args[3] != axes.NO_REDUCTION:
            total = joint.computations[loss].results[1]
            editor.instead(total, functools.partial(_total_weight, editor, loss, uses.spec(total)))
    return editor.finish(((*joint.forward, *moved), (seed, *gradients)))


def _total_weight(editor: Editor, loss: fx.Node, spec: Spec) -> fx.Node:
    """From the labels alone, so that no sample's backward has to wait for every sample's loss."""
    _, labels, weight, _, ignored = loss.args
    labels = editor.like(labels, editor.spec(labels)._replace(dtype=torch.long))  # type: ignore[arg-type]
    each = editor.call(aten.ne.Scalar, labels, ignored)
    if weight is not None:
        known = editor.call(aten.mul.Tensor, labels, each)
        each = editor.call(aten.mul.Tensor, editor.call(aten.index.Tensor, weight, [known]), each)
    return editor.like(editor.call(aten.sum.default, each), spec)


def _is_linear(finder: Finder, seed: fx.Node) -> bool:
    """fp16 has too little range for gradients that are not yet scaled."""
    uses, joint, linear = finder.uses, finder.uses.joint, {seed}
    for node in (node for node in joint.backward if node in finder.live and node is not seed):
        # A custom function's backward reads these only when it runs.
        if node.op == "placeholder" or any(_comes_late(finder, n) for n in node.all_input_nodes):
            return False
        if (computation := joint.computations.get(node)) is None:
            continue
        changes_the_forward = any(map(uses.in_forward, uses.position.keys() & computation.writes))
        if (
            finder.has_effect(node)
            or changes_the_forward
            or not uses.inputs.isdisjoint(computation.writes)
        ):
            return False
        sources = map(uses.root, filter(uses.is_tensor, node.all_input_nodes))
        if is_blind(node) or node.target is aten.scalar_tensor.default:
            name = operators.name(node.target)  # type: ignore[arg-type]
            is_zero = not (axes.FILLS.get(name) if is_blind(node) else node.args[0])
            linear.update(computation.results * is_zero)
        elif not linear.isdisjoint(sources):
            if not _keeps_linear(finder, node, linear):
                return False
            linear.update(computation.results)
    types = {uses.spec(root).dtype for root in linear}
    is_wide = all(dtype.is_floating_point and dtype != torch.float16 for dtype in types)
    gradients = {*map(uses.root, joint.gradients.values())}
    return is_wide and bool(gradients) and linear >= gradients


def _comes_late(finder: Finder, node: fx.Node) -> bool:
    """An input or a coefficient that no call of the forward reads."""
    is_given = node in finder.uses.inputs or node.name.startswith(COEFFICIENT)
    return is_given and not finder.uses.forward_users(node)


def _keeps_linear(finder: Finder, node: fx.Node, linear: Collection[fx.Node]) -> bool:
    uses, op = finder.uses, node.target
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "autoremat"):
        return False
    name, given = operators.name(op), named_arguments(op, node.args, dict(node.kwargs))
    tensors = [(key, x) for key in given for x in leaves(given[key], fx.Node) if uses.is_tensor(x)]
    floats = [(key, x) for key, x in tensors if uses.spec(x).dtype.is_floating_point]
    found = [uses.root(x) in linear for _, x in floats]
    if name in _IN_ALL or name in ("add_", "copy_"):
        has_number = not all(uses.is_tensor(given[k]) for k in given.keys() & {"other", "value"})
        return all(found) and not (has_number or given.get("reduce"))
    if name in _IN_ONE:
        return sum(found) == 1
    if "_backward" in name:
        return found == [key.startswith("grad") for key, _ in floats]
    is_zero_fill = name in ("constant_pad_nd", "masked_fill") and given.get("value", 0) == 0
    is_plain = (name in _IN_THE_FIRST or is_zero_fill) and not given.get("rounding_mode")
    return is_plain and found[:1] == [True] and sum(found) == 1
