"""Finds the changes that a traced graph allows, and applies a variant of them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import fx

from autoremat.devices import Device
from autoremat.ir.edit import Editor
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Probe
from autoremat.ir.uses import Uses
from autoremat.passes.variants.changes import Change, Fuse, Stashing, Tile, Variant
from autoremat.passes.variants.fuse import loss_head, masks, norms, pointwise
from autoremat.passes.variants.fuse.site import Rewrite
from autoremat.passes.variants.sample import middle_layers
from autoremat.passes.variants.stash import Stash, StashFinder
from autoremat.passes.variants.tile.costs import with_loops
from autoremat.passes.variants.tile.spans import PRODUCTS, Finder, Span
from autoremat.passes.variants.tile.tiling import tiled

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
_FEWEST_ROWS = 8
_LEAST_BYTES = 1 << 19
"""A span whose widest tensor is smaller is not worth the Python of a loop."""
_NARROW_COPIES = 32
"""With no budget, a tile is sized as if there were room for so many of its span's input."""


@dataclass(frozen=True)
class Group:
    """The spans that one `Tile` names."""

    name: str
    rows: int
    row_bytes: int
    """Of the widest tensor."""
    narrow_bytes: int
    """Of the input."""
    copies: int
    """About how many wide tensors a tile holds at once, twice over to leave room for the rest."""
    seconds: float
    """What tiling them has to run again."""

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def tiles(self, room: int | None) -> list[Tile]:
        """The sizes worth trying in `room` bytes, largest first."""
        room = _NARROW_COPIES * self.narrow_bytes if room is None else room
        most = min(self.rows // 2, room // (self.copies * self.row_bytes))
        least = min(_ROWS[-1], self.rows // 4, max(most, _FEWEST_ROWS))
        sizes = [size for size in _ROWS if size <= most] or [max(least, 1)]
        return [Tile(self.name, size) for size in sizes]


class Variants:
    def __init__(
        self,
        joint: JointGraph,
        probe: Probe,
        device: Device,
        finders: Iterable[StashFinder] = (),
        once: Collection[str] = (),
    ) -> None:
        """`finders` look for tensors to stash, besides masks. The operators named in `once` must
        not run again, and so are in no tile."""
        self._joint, self._device, self._finders = joint, device, (masks.find, *finders)
        self._probe, self._once = with_loops(probe, device), frozenset(once)

    @cached_property
    def heads(self) -> list[loss_head.Head]:
        found = loss_head.find(self._uses)
        return [head for head in found if self._may_tile((head.linear, head.loss, *head.between))]

    @cached_property
    def spans(self) -> list[Span]:
        return [span for span in self._finder.spans() if self._may_tile(span.nodes)]

    @cached_property
    def stashes(self) -> dict[str, Stash]:
        found = (stash for find in self._finders for stash in find(self._uses))
        return {stash.root.name: stash for stash in found}

    @cached_property
    def groups(self) -> list[Group]:
        """The widest first. Where the fused loss matches, it takes the span's place."""
        fused, named = {head.linear for head in self.heads}, collections.defaultdict(list)
        for span in self.spans if self._has_a_wide_product() else ():
            if fused.isdisjoint(span.wide) and span.rows * span.row_bytes >= _LEAST_BYTES:
                named[span.name].append(span)
        groups = [self._group(name, spans) for name, spans in named.items()]
        if self.heads:
            rows, row_bytes = max(h.rows for h in self.heads), max(h.row_bytes for h in self.heads)
            narrow = self._input_bytes(head.linear for head in self.heads)
            groups.append(Group(_HEAD, rows, row_bytes, narrow, 2, 0.0))
        return sorted(groups, key=lambda group: -group.nbytes)

    @cached_property
    def sample(self) -> tuple[Variants, float] | None:
        """The variants of a few layers of a deep graph, and how many times over it has them."""
        found = middle_layers(self._joint)
        if found is None:
            return None
        return Variants(found.joint, self._probe, self._device), found.repeats

    def fusions(self) -> list[Change]:
        return [change for change, find in _FUSIONS.items() if any(find(self._uses))]

    def graph(self, variant: Variant) -> JointGraph:
        """A change whose pattern is not in this graph changes nothing."""
        sizes = {c.span: c.rows for c in variant if isinstance(c, Tile) and c.span != _HEAD}
        chosen = self._sized(self.spans, sizes) if sizes else []
        editor, is_changed = Editor(self._joint, self._probe), False
        editor.reserve(node for span, _ in chosen for node in span.wide)
        for change in variant:
            for rewrite in self._rewrites(change, editor):
                rewrite(editor)
                is_changed = True
        joint = editor.finish() if is_changed else self._joint
        if not chosen:
            return joint
        # Patterns are matched in the traced graph, but a span needs nothing but the data flow.
        finder = Finder(Uses(joint)) if is_changed else self._finder
        chosen = self._sized(finder.spans(), sizes) if is_changed else chosen
        return tiled(finder, chosen, self._probe, self._device)

    @cached_property
    def _uses(self) -> Uses:
        return Uses(self._joint)

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._uses)

    def _has_a_wide_product(self) -> bool:
        """Saves the search. Half of the bytes are enough, as a span may cast them to fp32."""
        products = self._uses.calls(*PRODUCTS)
        return any(2 * self._uses.spec(node).nbytes >= _LEAST_BYTES for node in products)

    def _may_tile(self, nodes: Iterable[fx.Node]) -> bool:
        return self._once.isdisjoint(node.name for node in nodes)

    def _sized(self, spans: Iterable[Span], sizes: Mapping[str, int]) -> list[tuple[Span, int]]:
        named = ((span, sizes.get(span.name, 0)) for span in spans if self._may_tile(span.nodes))
        return [(span, size) for span, size in named if 0 < size < span.rows]

    def _group(self, name: str, spans: Sequence[Span]) -> Group:
        rows, row_bytes = max(s.rows for s in spans), max(s.row_bytes for s in spans)
        again = (node for span in spans for node in span.wide if self._uses.in_forward(node))
        seconds = sum(self._joint.computations[node].outcome.seconds for node in again)
        return Group(name, rows, row_bytes, self._input_bytes(s.first for s in spans), 8, seconds)

    def _input_bytes(self, products: Iterable[fx.Node]) -> int:
        return max(self._uses.spec(node.args[-2]).nbytes for node in products)  # type: ignore[arg-type]

    def _rewrites(self, change: Change, editor: Editor) -> Iterable[Rewrite]:
        match change:
            case Tile(span, rows) if span == _HEAD and rows:
                return [functools.partial(head.apply, chunk=rows) for head in self.heads]
            case Stashing(storage) if storage in self.stashes:
                stash = self.stashes[storage]
                return [] if editor.is_reserved(stash.root) else [stash.apply]
            case Fuse() if change in _FUSIONS:
                return _FUSIONS[change](self._uses)
        return ()
