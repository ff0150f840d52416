"""Finds the layers among module names, and writes many names as few."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable

_INDEX = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_PARTS_OF_A_LAYER = 6
_MOST_SPANS = 4


def layers_of(modules: Iterable[str]) -> dict[str, str]:
    """Each module's layer: its innermost numbered ancestor among those with enough parts.

    That picks a transformer's block, and a ResNet's bottleneck over its stage or its convolution.
    A module with no numbered ancestor is its own layer.
    """
    ancestors = {m: [m[: found.end()] for found in _INDEX.finditer(m)] for m in set(modules)}
    parts = collections.Counter(block for chain in ancestors.values() for block in chain)
    layers = {}
    for module, chain in ancestors.items():
        large = [block for block in chain if parts[block] >= _PARTS_OF_A_LAYER]
        layers[module] = large[-1] if large else chain[0] if chain else module
    return layers


def numbered(layer: str) -> tuple[str, int] | None:
    """`("model.layers", 3)` for `"model.layers.3"`."""
    family, _, index = layer.rpartition(".")
    return (family, int(index)) if _INDEX.fullmatch(index) else None


def pattern(module: str) -> str:
    """The name with `*` for each index, and so the same in every layer."""
    return _INDEX.sub("*", module)


def indices(layer: str) -> str:
    """Such as "2.1" for "stages.2.layers.1"."""
    return ".".join(_INDEX.findall(layer))


def shown(module: str) -> str:
    """A bare index, as a `Sequential` gives its children, would not read as a name."""
    return f"layer {module}" if _INDEX.fullmatch(module) else module or "(model)"


def folded(layers: Iterable[str]) -> str:
    """Such as "model.layers 0-17, 20; lm_head"."""
    families: dict[tuple[str, bool], dict[int, str]] = {}
    for layer in layers:
        place = numbered(layer)
        family, index = place or (layer, 0)
        families.setdefault((family, place is not None), {})[index] = layer
    return "; ".join(
        f"{family or 'layers'} {_ranges(members)}" if len(members) > 1 else shown(*members.values())
        for (family, _), members in families.items()
    )


def common(modules: Iterable[str]) -> str:
    """One name for several modules, as nearly as one can stand for them."""
    kinds: dict[str, list[list[str]]] = {}
    for module in modules:
        kinds.setdefault(pattern(module), []).append(module.split("."))
    first = zip(*next(iter(kinds.values())), strict=True)
    name = ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in first)
    return f"{shown(name)} and {len(kinds) - 1} more" if len(kinds) > 1 else name


def _ranges(indices: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0])
    spans = [[index for _, index in run] for _, run in runs]
    if len(spans) > _MOST_SPANS:
        return f"{spans[0][0]}-{spans[-1][-1]} ({sum(map(len, spans))} of them)"
    return ", ".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans)
