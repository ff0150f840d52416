"""Finds a model's layers: the modules that each hold an attention and an MLP.

Where no module does, as when one `forward` loops over several lists, the layers are cut out of the
residual stream. A model with no attention has the longest run of like modules as its layers.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
from collections.abc import Mapping

from autoremat.policies.forward import Forward, Ops, lineage, nearest
from autoremat.policies.roles import Attention, Roles

_OPERATORS_OF_A_BLOCK = 6
_MOST_ATTENTIONS = 2
"""In one layer: a decoder's has self-attention and cross-attention."""


def find(forward: Forward, roles: Roles, classes: Mapping[str, type]) -> list[Ops]:
    """The operators of each layer, in the order that they run. `classes` is by module name."""
    if not roles.attentions:
        return _repeated(forward, classes)
    projections = {a: roles.projections(a, _around(a, roles, forward)) for a in roles.attentions}
    others = roles.linears.difference(*itertools.chain(*projections.values()))
    others |= {op for op, name in enumerate(forward.names) if name == "opaque"}
    blocks = [_block(forward, roles, attention, others) for attention in roles.attentions]
    if not all(blocks):
        return _from_the_stream(forward, roles, projections, sorted(others))
    # A layer without attention, or with one that was not traced, still has its number.
    families = {(name.rpartition(".")[0], classes.get(name)) for name in blocks}
    names = [
        name
        for name in forward.inside
        if name in blocks
        or (name[-1:].isdigit() and (name.rpartition(".")[0], classes.get(name)) in families)
    ]
    return _extents(forward, names)


def _around(attention: Attention, roles: Roles, forward: Forward) -> range:
    """From the attention before to the one after, to keep each search short."""
    index = bisect.bisect_left(roles.attentions, min(attention.call), key=lambda a: min(a.call))
    before, after = roles.attentions[:index][-1:], roles.attentions[index + 1 : index + 2]
    start = max(before[0].call) + 1 if before else 0
    return range(start, min(after[0].call) if after else forward.count)


def _block(forward: Forward, roles: Roles, attention: Attention, others: Ops) -> str:
    """The smallest module with `attention` and an MLP, if that is one layer. Else ""."""
    for name in lineage(forward.modules[max(attention.call)]):
        ops = frozenset(forward.inside[name])
        if name and not others.isdisjoint(ops):
            starts = [min(a.call) for a in roles.attentions_in(ops)]
            parted = any(starts[0] < op < starts[-1] for op in others & ops)
            return "" if parted or len(starts) > _MOST_ATTENTIONS else name
    return ""


def _extents(forward: Forward, names: list[str]) -> list[Ops]:
    """Each module's operators, and those among them that belong to a module shared with others."""
    starts = {name: forward.inside[name][0] for name in names}
    names = sorted(names, key=starts.__getitem__)
    stops = [*map(starts.__getitem__, names), forward.count][1:]
    layers = []
    for name, stop in zip(names, stops, strict=True):
        last = max(op for op in forward.inside[name] if op < stop or op == starts[name])
        layers.append(frozenset(range(starts[name], last + 1)))
    return layers


def _from_the_stream(
    forward: Forward,
    roles: Roles,
    projections: Mapping[Attention, tuple[Ops, Ops]],
    others: list[int],
) -> list[Ops]:
    """A layer starts after the value that its attention's result is added to."""
    adds = frozenset(op for op, name in enumerate(forward.names) if name in ("add", "add_"))
    starts: list[int] = []
    previous = -1
    # How many other linears have run tells whether an MLP lies between two attentions.
    passed = functools.partial(bisect.bisect, others)
    has_mlps = passed(min(roles.attentions[0].call)) < passed(min(roles.attentions[-1].call))
    for attention, (columns, rows) in projections.items():
        first = min(columns or attention.core)
        is_cross = has_mlps and bool(starts) and passed(previous) == passed(first)
        previous = max(attention.call)
        if is_cross:
            continue
        ends = roles.attention_row_ln(frozenset(range(first, max(rows | attention.call) + 9)))
        sums = nearest(ends or attention.call, forward.readers, adds - ends, lambda op: True)
        stream = [s for s in forward.sources[min(sums)] if s < first] if sums else []
        starts.append(max(stream) + 1 if stream else _first_use(forward, first, sums))
    if len(starts) > 1:
        stop = _matching_end(forward, starts[-2], starts[-1])
    else:
        rest = frozenset(range(starts[0], forward.count))
        mlp = roles.mlp_row_ln(rest)
        stop = (
            min((op for op in adds - mlp if op > min(mlp, default=previous)), default=previous) + 1
        )
    return [frozenset(range(*edges)) for edges in itertools.pairwise((*starts, stop))]


def _first_use(forward: Forward, first: int, sums: Ops) -> int:
    """With no operator that makes the stream, it is the model's input, or there is none."""
    return 0 if sums and forward.graph.inputs[min(sums)] else first


def _matching_end(forward: Forward, before: int, start: int) -> int:
    """Where the layer from `start` stops doing what the one from `before` did."""
    # Casts are left out, as a shared weight is cast only for its first use.
    steps = [op for op in range(before, forward.count) if forward.names[op] != "_to_copy"]
    length = bisect.bisect_left(steps, start)
    return steps[: 2 * length][-1] + 1


def _repeated(forward: Forward, classes: Mapping[str, type]) -> list[Ops]:
    parents = {name.rpartition(".")[0] for name in forward.inside if name}
    families = collections.defaultdict(list)
    for name in parents:
        if name.rpartition(".")[2].isdigit():
            families[name.count("."), classes.get(name)].append(name)

    def size(names: list[str]) -> int:
        return sum(len(forward.inside[name]) for name in names)

    repeated = [names for names in families.values() if len(names) > 1]
    most = max(map(size, repeated), default=0)
    large = sorted(sorted(names) for names in repeated if 2 * size(names) > most)
    # A network's blocks: its stages are fewer, and the units within a block are smaller.
    blocks = [names for names in large if size(names) >= _OPERATORS_OF_A_BLOCK * len(names)]
    return _extents(forward, max(blocks, key=len) if blocks else min(large, key=len, default=[]))
