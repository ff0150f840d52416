"""Tells whether two traces of one call compute alike, one of them perhaps with symbolic sizes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.devices import HOST
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Call, Outcome, Probe, Result, Spec
from autoremat.ir.symbols import Sizes, Symbols
from autoremat.passes.capture import guards
from autoremat.values.errors import CaptureError

_PAD = torch.ops.aten.constant_pad_nd.default
_EFFICIENT = torch.ops.aten._scaled_dot_product_efficient_attention.default


class Probed(NamedTuple):
    """One answer that a trace got from its probe."""

    op: OpOverload
    outcome: Outcome
    symbolic: Any
    """What the call returns in terms of symbols, if it depends on any."""


def replayed(answers: Sequence[Probed], sizes: Sizes) -> Probe:
    """A probe that runs nothing, for a trace that should ask what an earlier one asked."""
    pending = iter(answers)

    def resized(real: Any, symbolic: Any) -> Any:
        if isinstance(real, list | tuple):
            return type(real)(map(resized, real, symbolic))
        if not isinstance(real, Result):
            return sizes.of(symbolic)
        spec = sizes.of(symbolic)
        return dataclasses.replace(real, spec=spec, nbytes=spec.extent * spec.dtype.itemsize)

    def probe(call: Call) -> Outcome:
        op, outcome, symbolic = next(pending, (None, None, None))
        if op is _PAD and call.op is _EFFICIENT:
            op, outcome, symbolic = next(pending)
        if op is not call.op or outcome is None:
            raise CaptureError(f"now calls {call.op}")
        if symbolic is None:
            return outcome
        return dataclasses.replace(outcome, returns=resized(outcome.returns, symbolic))

    return probe


def outline(joint: JointGraph, symbols: Symbols, sizes: Sizes) -> list[tuple[object, str]]:
    """Each kernel, with its arguments. A tensor is its storage and its place in that, because the
    views that lead to it may differ."""
    numbers = symbols.arguments(sizes)
    nodes = [n for n in (*joint.forward, *joint.backward) if n in joint.computations]
    masks = _masks(joint)
    nodes = [n for n in nodes if n.target is not guards.KEEP and masks.get(n, n) is n]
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
        generator = joint.generators.get(node.name)
        return numbers[node.name] if generator is None else compat.generator_id(generator)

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


def compare(old: Sequence[Any], new: Sequence[Any]) -> None:
    for before, now in itertools.zip_longest(old, new):
        if before != now:
            is_call = isinstance(now, tuple)
            raise CaptureError(f"differs in {now[0] if is_call else 'the values that it returns'}")


def compare_inputs(old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> None:
    """A literal is another tensor in each trace."""
    with compat.real_tensors():
        for before, now in zip(old, new, strict=True):
            if before is not now and (
                now.requires_grad
                or (now.shape, now.dtype) != (before.shape, before.dtype)
                or not (now.is_meta or before.to(HOST).allclose(now.to(HOST), 0, 0, equal_nan=True))
            ):
                raise CaptureError("now uses another tensor")
