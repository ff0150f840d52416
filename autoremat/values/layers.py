"""Finds a model's repeated layers among the names of its modules.

A layer is a numbered module, such as "model.layers.3". Where numbered modules nest, it is the block
that repeats: not a stage of such blocks, nor a block's attention, MLP or expert.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Mapping

INDEX = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_PARTS_OF_A_BLOCK = 6
"""A module with fewer modules in it, such as a convolution and its norm, is part of a block."""


def layers_of(modules: Iterable[str]) -> dict[str, str]:
    """Each module's layer. A module that is in no numbered module is its own layer."""
    chains = {m: [m[: found.end()] for found in INDEX.finditer(m)] for m in set(modules)}
    parts = collections.defaultdict(list)
    for module, chain in chains.items():
        for outer in chain:
            parts[outer].append(module.removeprefix(outer))
    lengths = collections.Counter(map(parent, parts))
    uses = collections.Counter((parent(m), part) for m in parts for part in parts[m] if part)
    # A module repeats if most of its parts have namesakes in other entries of its list.
    repeated = {
        m for m in parts if 2 * sum(uses[parent(m), part] > 1 for part in parts[m]) >= len(parts[m])
    }
    alone = {m for m in parts if lengths[parent(m)] == 1}
    blocks = {m for m in repeated | alone if len(parts[m]) >= _PARTS_OF_A_BLOCK}

    innermost = {}
    for module, chain in chains.items():
        ranked = *filter(blocks.__contains__, chain[::-1]), *filter(repeated.__contains__, chain)
        innermost[module] = (*ranked, *chain, module)[0]
    # A stage has little besides its blocks. A block with experts also has its attention.
    own = collections.Counter(innermost.values())
    whole = {m for m in repeated if own[m] >= _PARTS_OF_A_BLOCK}
    return {m: next(filter(whole.__contains__, chains[m]), innermost[m]) for m in chains}


def largest_stack(sizes: Mapping[str, int]) -> tuple[str, dict[str, int]]:
    """The list of layers whose modules have the largest `sizes`, and for each module in it the
    number of its layer. With no layers there are no such modules."""
    stacks: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for module, layer in sorted(layers_of(sizes).items()):
        if place := numbered(layer):
            stacks[place[0]][module] = place[1]
    return max(stacks.items(), key=lambda s: sum(map(sizes.__getitem__, s[1])), default=("", {}))


def numbered(layer: str) -> tuple[str, int] | None:
    """`("model.layers", 3)` for `"model.layers.3"`."""
    stack, _, index = layer.rpartition(".")
    return (stack, int(index)) if INDEX.fullmatch(index) else None


def parent(module: str) -> str:
    return module.rpartition(".")[0]


def lineage(module: str) -> Iterator[str]:
    """`module`, its parent, and so on up to the model itself."""
    while module:
        yield module
        module = parent(module)
    yield ""


def pattern(module: str) -> str:
    """The name with `*` for each index, and so the same in every layer."""
    return INDEX.sub("*", module)
