"""Finds the changes that a traced graph allows, and applies a variant of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from functools import cached_property

from autoremat.ir.edit import Editor
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Probe
from autoremat.ir.uses import Uses
from autoremat.passes.variants.changes import Change, Fuse, Stashing, Tile, Variant
from autoremat.passes.variants.fuse import loss_head, masks, norms, pointwise
from autoremat.passes.variants.fuse.site import Rewrite
from autoremat.passes.variants.stash import Stash, StashFinder

_FUSIONS: dict[Fuse, Callable[[Uses], Iterable[Rewrite]]] = {
    Fuse("gated"): pointwise.gates,
    Fuse("rotary"): pointwise.rotations,
    **{
        Fuse(pattern, residual): functools.partial(find, residual=residual)
        for pattern, find in (("rms_norm", norms.rms_norms), ("layer_norm", norms.layer_norms))
        for residual in (False, True)
    },
}
_HEAD = "head"
_ROWS = (8192, 2048, 512, 128, 32)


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
        return {stash.root.name: stash for stash in found}

    def tiles(self, room: int | None) -> list[Change]:
        """The sizes worth trying for the loss head, largest first, in `room` bytes."""
        rows = max(head.rows for head in self.heads)
        row_bytes = max(head.row_bytes for head in self.heads)
        most = min(rows // 2, rows if room is None else room // (2 * row_bytes))
        sizes = [size for size in _ROWS if size <= most] or [max(most // 2, 1)]
        return [Tile(_HEAD, size) for size in sizes]

    def fusions(self) -> list[Change]:
        return [change for change, find in _FUSIONS.items() if any(find(self._uses))]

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

    def _rewrites(self, change: Change) -> Iterable[Rewrite]:
        match change:
            case Tile(span, rows) if span == _HEAD and rows:
                return [functools.partial(head.apply, chunk=rows) for head in self.heads]
            case Stashing(storage) if storage in self.stashes:
                return [self.stashes[storage].apply]
            case Fuse() if change in _FUSIONS:
                return _FUSIONS[change](self._uses)
        return ()
