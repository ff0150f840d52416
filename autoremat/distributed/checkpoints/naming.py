"""Parameter names of the form `<prefix>.<layer number>.<rest>`, and their renumbering."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from autoremat.distributed.checkpoints.errors import CheckpointError, listed


def layer_of(name: str, prefix: str) -> int | None:
    """The layer that `name` is in, or None if it is outside the numbered layers."""
    head = _head(prefix)
    number = name.removeprefix(head).partition(".")[0]
    return int(number) if name.startswith(head) and _is_number(number) else None


def shifted(name: str, prefix: str, by: int) -> str:
    layer = layer_of(name, prefix)
    if layer is None:
        return name
    _, dot, rest = name.removeprefix(_head(prefix)).partition(".")
    return f"{_head(prefix)}{layer + by}{dot}{rest}"


def layers_in(names: Iterable[str], prefix: str) -> set[int]:
    return {layer for name in names if (layer := layer_of(name, prefix)) is not None}


def prefixes_in(names: Iterable[str]) -> set[str]:
    """The outermost containers whose children are numbered."""
    found = set()
    for name in names:
        parts = name.split(".")
        first = next((i for i, part in enumerate(parts) if _is_number(part)), None)
        if first is not None:
            found.add(".".join(parts[:first]))
    return found


def choose_prefix(candidates: Sequence[Collection[str]], option: str) -> str:
    """The one prefix that is a candidate in every chunk. `option` is how a user names it."""
    common = sorted(set(candidates[0]).intersection(*candidates))
    if len(common) != 1:
        found = (
            f"Each of {listed(common)} could be" if common else "No container is in all chunks as"
        )
        raise CheckpointError(f"{found} the list of numbered layers. Name it with {option}.")
    return common[0]


def _head(prefix: str) -> str:
    return f"{prefix}." if prefix else ""


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit()
