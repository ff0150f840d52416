"""A group of forward operators, and the part of the backward that belongs to it.

Only the forward is matched against a pattern. The backward is read off what autograd did, and a
group is refused if anything but its own operators' derivatives touches a gradient inside it, as a
hook, a custom function or a `detach` does.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoremat.ir.edit import Editor
from autoremat.ir.graph import Derivative
from autoremat.ir.spec import leaves
from autoremat.ir.uses import Uses, is_call, is_sum

aten = torch.ops.aten


@dataclass(frozen=True)
class Sum:
    """`total` is the group's gradient for one input, plus `others` from elsewhere."""

    total: fx.Node
    others: tuple[fx.Node, ...]


@dataclass(frozen=True)
class Site:
    """A group that can be replaced, with its gradients. `site` makes it."""

    uses: Uses
    output: fx.Node
    received: fx.Node | None
    """The output's gradient."""
    sums: tuple[Sum | None, ...]
    """By input. None where no gradient is wanted."""

    @property
    def wanted(self) -> list[bool]:
        return [part is not None for part in self.sums]

    @property
    def start(self) -> fx.Node:
        """Where the fused backward goes."""
        totals = (part.total for part in self.sums if part is not None)
        return min(totals, key=self.uses.position.__getitem__)

    def is_free(self, editor: Editor) -> bool:
        totals = (part.total for part in self.sums if part is not None)
        return not any(map(editor.is_replaced, (self.output, *totals)))

    def forward(self, editor: Editor, build: Callable[[], fx.Node]) -> None:
        editor.instead(self.output, lambda: editor.like(build(), self.uses.spec(self.output)))

    def backward(
        self,
        editor: Editor,
        build: Callable[[fx.Node], Sequence[fx.Node | None]],
        included: fx.Node | None = None,
    ) -> None:
        """`build` takes the output's gradient and gives one for each input. The first input's
        may have `included` added in already."""
        if not any(self.wanted):
            return
        assert self.received is not None
        received, gradients = self.received, list[Any]()
        editor.before(self.start, lambda: gradients.extend(build(received)))

        def add_up(index: int, part: Sum) -> fx.Node:
            gradient, spec = gradients[index], self.uses.spec(part.total)
            for other in part.others[index == 0 and included is not None :]:
                gradient = editor.call(aten.add.Tensor, gradient, other)
            if editor.spec(gradient).dtype == spec.dtype and _is_copied(self.uses, part.total):
                return gradient
            return editor.like(gradient, spec)

        for index, part in enumerate(self.sums):
            if part is not None:
                editor.instead(part.total, functools.partial(add_up, index, part))


def site(
    uses: Uses,
    ops: Sequence[fx.Node],
    output: fx.Node,
    inputs: Sequence[fx.Node | None],
    *,
    absorb: bool = False,
) -> Site | None:
    """`ops` make `output`, the last one's first result, from the differentiable `inputs`.

    With `absorb`, the first input's sum takes in the gradient that is next added to it.
    """
    ops = sorted(ops, key=uses.position.__getitem__)
    given = [node for node in inputs if node is not None]
    if len(set(given)) < len(given) or not _is_private(uses, ops, output):
        return None
    derivatives = uses.joint.derivatives
    parts: dict[fx.Node, list[fx.Node]] = collections.defaultdict(list)
    for op in ops:
        for argument, gradient in _edges(uses, op):
            parts[argument] += [] if gradient is None else [gradient]
    live = {node for node in given if parts[node]}
    if any(parts[node] for node in parts.keys() - {*ops, *given}):
        return None
    for op in ops:
        flowing = [gradient for argument, gradient in _edges(uses, op) if argument in live]
        if None in flowing:
            return None
        live.update([op] if flowing else [])
        if flowing and op is not ops[-1] and not _adds_up(derivatives[op].received, parts[op]):
            return None
    sums = [
        _sum(uses, parts[node], absorb and index == 0) if node in live else None
        for index, node in enumerate(inputs)
    ]
    if any(part is None and node in live for part, node in zip(sums, inputs, strict=True)):
        return None
    return Site(uses, output, derivatives[ops[-1]].received if live else None, tuple(sums))


def operands(node: Any, op: Any) -> list[tuple[Any, Any]]:
    """The two arguments, in both orders, if `node` is a plain call of the commutative `op`."""
    if not is_call(node, op) or len(node.args) != 2 or node.kwargs:
        return []
    return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]


def _is_private(uses: Uses, ops: Sequence[fx.Node], output: fx.Node) -> bool:
    """Whether only the output is used outside, and nothing changes under the group."""
    inside = {*ops, output}
    for op in ops:
        if op is not ops[-1] and (op in uses.returned or not inside >= {*uses.forward_users(op)}):
            return False
        arguments = filter(uses.is_tensor, op.all_input_nodes)
        if not all(uses.is_steady(argument, ops[0]) for argument in arguments):
            return False
    return uses.root(output) is output


def _edges(uses: Uses, op: fx.Node) -> list[tuple[fx.Node, fx.Node | None]]:
    arguments = filter(uses.is_tensor, leaves(op.args, fx.Node))
    given = uses.joint.derivatives.get(op, Derivative(None, ())).given
    return [(node, given[i] if i < len(given) else None) for i, node in enumerate(arguments)]


def _adds_up(total: fx.Node | None, parts: Sequence[fx.Node]) -> bool:
    todo, missing = [total], list(parts)
    while todo:
        node = todo.pop()
        if node in missing:
            missing.remove(node)
        elif node is not None and is_sum(node):
            todo += node.all_input_nodes
        else:
            return False
    return not missing


def _sum(uses: Uses, parts: Sequence[fx.Node], absorb: bool) -> Sum | None:
    """Follow autograd's running sum from the first of `parts` until it has them all."""
    total, *missing = sorted(parts, key=lambda part: uses.position.get(part, -1))
    others: list[fx.Node] = []
    while missing or (absorb and not others):
        [add, *more] = uses.users[total] or [total]
        specs = {uses.kind(node) for node in add.all_input_nodes} if is_sum(add) else set()
        if more or add is total or len(specs) != 1 or total in uses.returned:
            break
        other = next(node for node in add.all_input_nodes if node is not total)
        if other in missing:
            missing.remove(other)
        else:
            others.append(other)
        total = add
    spec = uses.spec(total)
    is_plain = spec.is_dense and not spec.offset and not uses.writers[uses.root(total)]
    return Sum(total, tuple(others)) if is_plain and not missing else None


def _is_copied(uses: Uses, node: fx.Node) -> bool:
    """Whether every use of the tensor starts by making it contiguous, so that any layout does."""
    return node not in uses.returned and all(
        _is_copied(uses, user)
        if is_call(user, aten.transpose.int, aten.permute.default)
        else is_call(user, aten.clone.default)
        and user.kwargs.get("memory_format") is torch.contiguous_format
        for user in uses.users[node]
    )
