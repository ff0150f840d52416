"""Tells whether two traces of one call compute alike, one of them perhaps with symbolic sizes."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Spec
from autoremat.ir.symbols import Sizes, Symbols

_PAD = torch.ops.aten.constant_pad_nd.default
_EFFICIENT = torch.ops.aten._scaled_dot_product_efficient_attention.default


def outline(joint: JointGraph, symbols: Symbols, sizes: Sizes) -> list[tuple[object, str]]:
    """Each kernel, with its arguments. A tensor is its storage and its place in that, because the
    views that lead to it may differ."""
    numbers = symbols.arguments(sizes)
    nodes = [n for n in (*joint.forward, *joint.backward) if n in joint.computations]
    masks = _masks(joint)
    nodes = [n for n in nodes if masks.get(n, n) is n]
    made = (root for node in nodes for root in joint.computations[node].results)
    roots = {root: n for n, root in enumerate((*joint.inputs, *joint.tangents.values(), *made))}

    @functools.cache
    def describe(node: fx.Node) -> Any:
        if node in joint.values:
            value = joint.values[node]
            spec = sizes.of(symbols.specs[node]) if node in symbols.specs else value.spec
            if value.root in masks:
                return roots.get(masks[value.root]), spec.shape
            return roots.get(value.root), _placed(spec)
        return numbers.get(node.name, node.name)

    calls: list[Any] = [(node.target, (node.args, node.kwargs)) for node in nodes]
    ends: list[Any] = [("its outputs", joint.outputs), ("its gradients", dict(joint.gradients))]
    return [(what, repr(fx.map_arg(given, describe))) for what, given in (*calls, *ends)]


def _masks(joint: JointGraph) -> dict[fx.Node, fx.Node]:
    """For the storage of each mask of efficient attention, the one that it is a padded copy of.

    ATen pads the rows if their length is no multiple of 8, and always if it is a symbol.
    """
    found: dict[fx.Node, fx.Node] = {}
    for node in joint.forward:
        if node.target is _EFFICIENT and isinstance(mask := node.args[3], fx.Node):
            chain = [joint.values[mask].root]
            while chain[-1].target is _PAD:
                chain.append(joint.values[chain[-1].all_input_nodes[0]].root)
            found |= dict.fromkeys(chain, chain[-1])
    return found


def _placed(spec: Spec) -> str:
    steps = [step for size, step in zip(spec.shape, spec.stride, strict=True) if size > 1]
    return f"{spec.shape}{steps}{spec.offset} {spec.dtype}{spec.conj}{spec.neg}"
