"""Masks that can wait for the backward at one bit an element."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from autoremat import compat
from autoremat.ir import operators
from autoremat.ir.edit import Editor
from autoremat.ir.uses import FLOATS, Uses, is_call
from autoremat.kernels import ops
from autoremat.passes.variants.stash import Stash, node_after_writes
from autoremat.values.costed import Pick

aten = torch.ops.aten
_LEAST_BYTES = 4096


def find(uses: Uses) -> Iterator[Stash]:
    for root in uses.joint.forward:
        value = uses.joint.values.get(root)
        if value is None or value.root is not root or value.nbytes < _LEAST_BYTES:
            continue
        spec, stash = value.spec, None
        if spec.device != uses.joint.device or root in uses.inputs:
            continue
        if spec.dtype is torch.bool:
            stash = _for_backward(uses, root, ops.pack_mask, "mask")
        elif spec.dtype in FLOATS and _only_gates(uses, root):
            stash = _for_backward(uses, root, ops.pack_positive, "ReLU mask")
        elif spec.dtype in FLOATS and spec.is_dense:
            stash = _dropout_noise(uses, root)
        if stash is not None:
            yield stash


def _only_gates(uses: Uses, root: fx.Node) -> bool:
    """Whether the backward only asks where the tensor is positive."""
    readers = _backward_readers(uses, root)
    return bool(readers) and all(
        is_call(node, aten.threshold_backward.default)
        and node.args[2] == 0
        and uses.root(node.all_input_nodes[0]) is not root
        for node in readers
    )


def _backward_readers(uses: Uses, root: fx.Node) -> list[fx.Node]:
    return [node for node in uses.readers[root] if not uses.in_forward(node)]


def _for_backward(uses: Uses, root: fx.Node, pack: Any, what: str) -> Stash | None:
    """Packs `root` once it is complete, and unpacks it for its first reader in the backward."""
    readers, value = _backward_readers(uses, root), uses.joint.values[root]
    is_whole = value.spec.is_dense and value.nbytes == value.spec.nbytes
    if not readers or not is_whole or root.op == "placeholder":
        return None
    following = node_after_writes(uses, root)
    coding = _coding(uses, root, pack, what)
    return Stash(root, *coding, following, readers[0]) if following else None


def _dropout_noise(uses: Uses, root: fx.Node) -> Stash | None:
    """Unfused dropout draws zeros and ones and divides them. Unpacking takes the division's place,
    so that a rerun of the dropout can start from the bits as well."""
    writers = uses.writers[root]
    if [operators.name(node.target) for node in writers] != ["bernoulli_", "div_"]:  # type: ignore[arg-type]
        return None
    draw, divide = writers
    divisor = divide.args[1]
    is_plain = draw.args[0] is divide.args[0] is root and not divide.kwargs
    if not is_plain or not isinstance(divisor, float) or not divisor > 0:
        return None
    following, spec = node_after_writes(uses, root), uses.spec(root)
    with compat.real_tensors():
        value = torch.ones(2, dtype=spec.dtype, device=spec.device).div_(divisor)[0].item()
    coding = _coding(uses, root, ops.pack_mask, "dropout mask", value)
    return Stash(root, *coding, divide, following) if following else None


def _coding(
    uses: Uses, root: fx.Node, op: Any, what: str, value: float = 1.0
) -> tuple[Callable[[Editor], fx.Node], Callable[[Editor, fx.Node], fx.Node]]:
    spec, pick = uses.spec(root), Pick("packed", f"{what} at one bit an element")
    layout = spec.shape, spec.stride, spec.dtype
    return (
        lambda editor: editor.call(op, root, pick=pick),
        lambda editor, bits: editor.call(ops.unpack_mask, bits, *layout, value),
    )
