"""The operators of each layer that a policy counts.

They are those of the layers that `values/layers.py` finds, if each attention shares its layer with
an MLP. Otherwise, as when a block is shared or one `forward` loops over several lists, they are cut
out of the residual stream.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
from collections.abc import Mapping

from torch import nn

from autoremat.policies.forward import Ops, nearest, union
from autoremat.policies.roles import ADDS, Attention, Roles
from autoremat.values.layers import layers_of, numbered, parent

_MOST_ATTENTIONS = 2
"""In one layer: a decoder's has self-attention and cross-attention."""


def operators_by_layer(roles: Roles, modules: Mapping[str, nn.Module]) -> list[Ops]:
    """In the order that the layers run."""
    layer_of = layers_of(roles.modules)
    # Layers of one kind have the same depth and class. A stem or a lone linear is not among them.
    parents = set(map(parent, roles.inside))
    names = [n for n in dict.fromkeys(map(layer_of.get, roles.modules)) if n and numbered(n)]
    kinds = {name: (name.count("."), type(modules.get(name))) for name in names if name in parents}
    if not roles.attentions:
        sizes = collections.Counter(kinds.get(layer_of[module]) for module in roles.modules)
        largest = max(kinds.values(), key=sizes.__getitem__, default=None)
        names = [name for name in kinds if kinds[name] == largest]
        return _extents(roles, names) if len(names) > 1 else []

    # From the attention before to the one after, to keep each search short.
    starts = [0, *(max(attention.call) + 1 for attention in roles.attentions)]
    stops = [*(min(attention.call) for attention in roles.attentions[1:]), roles.count]
    around = zip(roles.attentions, map(range, starts, stops), strict=True)
    projections = {attention: roles.projections(attention, ops) for attention, ops in around}
    others = roles.linears - union(itertools.chain(*projections.values()))
    homes = {layer_of[roles.modules[max(attention.call)]] for attention in roles.attentions}
    if not all(home in kinds and _is_one_layer(roles, home, others) for home in homes):
        return _from_the_stream(roles, projections, sorted(others))
    # A layer without attention still has its number.
    wanted = {kinds[home] for home in homes}
    return _extents(roles, [name for name in kinds if kinds[name] in wanted])


def _is_one_layer(roles: Roles, module: str, others: Ops) -> bool:
    """Whether the module has linears besides its attentions', but none between two of those."""
    ops = frozenset(roles.inside[module])
    starts = [min(attention.call) for attention in roles.attentions_in(ops)]
    is_parted = any(starts[0] < op < starts[-1] for op in others & ops if starts)
    return bool(others & ops) and not is_parted and len(starts) <= _MOST_ATTENTIONS


def _extents(roles: Roles, names: list[str]) -> list[Ops]:
    """Each module's operators, and those among them that belong to a module shared with others."""
    names = sorted(names, key=roles.inside.__getitem__)
    edges = itertools.pairwise([*(roles.inside[name][0] for name in names), roles.count])
    layers = []
    for name, (start, stop) in zip(names, edges, strict=True):
        last = max(op for op in roles.inside[name] if op < stop or op == start)
        layers.append(frozenset(range(start, last + 1)))
    return layers


def _from_the_stream(
    roles: Roles, projections: Mapping[Attention, tuple[Ops, Ops]], others: list[int]
) -> list[Ops]:
    """A layer starts after the value that its attention's result is added to."""
    adds, starts, previous = roles.named(ADDS.__contains__), list[int](), -1
    # How many other linears have run tells whether an MLP lies between two attentions.
    passed = functools.partial(bisect.bisect, others)
    has_mlps = passed(min(roles.attentions[0].call)) < passed(min(roles.attentions[-1].call))
    for attention, (columns, rows) in projections.items():
        first = min(columns or attention.core)
        is_cross = has_mlps and bool(starts) and passed(previous) == passed(first)
        previous = max(attention.call)
        if is_cross:
            continue
        near = range(first, min(max(rows | attention.call) + 9, roles.count))
        ends = roles.attention_row_ln(frozenset(near))
        sums = nearest(ends or attention.call, roles.readers, adds - ends, lambda op: True)
        stream = [s for s in roles.sources[min(sums)] if s < first] if sums else []
        # With no operator that makes the stream, it is the model's input, or there is none.
        is_input = sums and roles.graph.inputs[min(sums)]
        starts.append(max(stream) + 1 if stream else 0 if is_input else first)
    if len(starts) > 1:
        # The last is as long as the one before. A shared weight is cast only for its first use.
        steps = [op for op in range(starts[-2], roles.count) if roles.names[op] != "_to_copy"]
        last = max(steps[: 2 * bisect.bisect_left(steps, starts[-1])], default=previous)
    else:
        mlp = roles.mlp_row_ln(frozenset(range(starts[0], roles.count)))
        last = min((op for op in adds - mlp if op > min(mlp, default=previous)), default=previous)
    return [frozenset(range(*edges)) for edges in itertools.pairwise((*starts, last + 1))]
