"""Writes the names of modules, operators and tensors, and many names as few."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from autoremat.values.layers import INDEX, numbered, pattern

_MOST_SPANS = 4
_SHORT_TYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"))


def shown(module: str) -> str:
    """A bare index, as a `Sequential` gives its children, would not read as a name."""
    return f"layer {module}" if INDEX.fullmatch(module) else module or "(model)"


def operator(name: str) -> str:
    return name.removeprefix("_scaled_dot_product_")


def typed_shape(shape: Sequence[int] | None, dtype: str | None) -> str:
    """Such as "bf16[2, 8192, 4096]"."""
    if shape is None or dtype is None:
        return ""
    short = (new + dtype.removeprefix(old) for old, new in _SHORT_TYPES if dtype.startswith(old))
    return f"{next(short, dtype)}{list(shape)}"


def family(layer: str) -> tuple[str, bool]:
    """Equal for the layers of one list: the list's name and True, or else its own and False."""
    place = numbered(layer)
    return (place[0], True) if place else (layer, False)


def folded(layers: Iterable[str]) -> str:
    """Such as "model.layers 0-17, 20; lm_head"."""
    families: dict[tuple[str, bool], dict[int, str]] = {}
    for layer in layers:
        families.setdefault(family(layer), {})[(numbered(layer) or (layer, 0))[1]] = layer
    return "; ".join(
        f"{name or 'layers'} {_ranges(members)}" if len(members) > 1 else shown(*members.values())
        for (name, _), members in families.items()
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
