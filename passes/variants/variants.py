"""The other graphs that compute what a traced one does: with fused operators and packed tensors.

A variant is named by the changes that make it, such as `("head:512", "gated", "stash:relu_3")`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from functools import cached_property

from autoremat.ir.edit import Editor
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Probe
from autoremat.ir.uses import Uses
from autoremat.passes.variants.fuse import loss_head, masks, norms, pointwise
from autoremat.passes.variants.fuse.site import Rewrite
from autoremat.passes.variants.stash import Stash, StashFinder

Variant = tuple[str, ...]

_KERNELS: dict[str, Callable[[Uses], Iterable[Rewrite]]] = {
    "gated": pointwise.gates,
    "rotary": pointwise.rotations,
    "rms_norm": functools.partial(norms.rms_norms, residual=False),
    "rms_norm:residual": functools.partial(norms.rms_norms, residual=True),
    "layer_norm": functools.partial(norms.layer_norms, residual=False),
    "layer_norm:residual": functools.partial(norms.layer_norms, residual=True),
}
_CHUNKS = (8192, 2048, 512, 128, 32)


def is_exact(variant: Variant) -> bool:
    """Whether the variant gives the traced graph's results to the bit."""
    return not any(change in _KERNELS or change.startswith("head:") for change in variant)


def with_change(variant: Variant, change: str) -> Variant:
    """`change` takes the place of any other of its kind."""
    kind = change.partition(":")[0]
    return (*(other for other in variant if other.partition(":")[0] != kind), change)


class Variants:
    def __init__(
        self, joint: JointGraph, probe: Probe, finders: Iterable[StashFinder] = ()
    ) -> None:
        """`finders` look for tensors to stash, besides masks."""
        self._joint, self._probe, self._finders = joint, probe, (masks.find, *finders)

    @cached_property
    def heads(self) -> list[loss_head.Head]:
        return list(loss_head.find(self._uses))

    @cached_property
    def stashes(self) -> dict[str, Stash]:
        found = (stash for find in self._finders for stash in find(self._uses))
        return {f"stash:{stash.root.name}": stash for stash in found}

    def chunks(self, room: int | None) -> list[str]:
        """The sizes worth trying for the loss head, largest first, in `room` bytes."""
        rows = max(head.rows for head in self.heads)
        row_bytes = max(head.row_bytes for head in self.heads)
        most = min(rows // 2, rows if room is None else room // (2 * row_bytes))
        sizes = [chunk for chunk in _CHUNKS if chunk <= most] or [max(most // 2, 1)]
        return [f"head:{chunk}" for chunk in sizes]

    def kernels(self) -> list[str]:
        return [name for name, find in _KERNELS.items() if any(find(self._uses))]

    def graph(self, variant: Variant) -> JointGraph:
        """A change whose pattern is not in this graph changes nothing."""
        editor, is_changed = Editor(self._joint, self._probe), False
        for change in variant:
            for rewrite in self._rewrites(change):
                rewrite(editor)
                is_changed = True
        return editor.finish() if is_changed else self._joint

    @cached_property
    def _uses(self) -> Uses:
        return Uses(self._joint)

    def _rewrites(self, change: str) -> Iterable[Rewrite]:
        kind, _, setting = change.partition(":")
        if kind == "head" and setting.isdecimal() and int(setting):
            return [functools.partial(head.apply, chunk=int(setting)) for head in self.heads]
        if kind == "stash" and change in self.stashes:
            return [self.stashes[change].apply]
        return _KERNELS[change](self._uses) if change in _KERNELS else ()
