"""Finds the changes that a traced graph allows, and applies a variant of them."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import fx

from autoremat.devices import Device
from autoremat.ir import axes
from autoremat.ir.edit import Editor, Rewrite
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Operand, Probe
from autoremat.ir.uses import Uses
from autoremat.passes.variants.changes import INSIDE, Change, Fuse, Stashing, Tile, Variant
from autoremat.passes.variants.fuse import adapters, loss_head, masks, norms, pointwise
from autoremat.passes.variants.sample import middle_layers
from autoremat.passes.variants.stash import Stash, StashFinder
from autoremat.passes.variants.tile import routing, seeds
from autoremat.passes.variants.tile.ahead import with_backward_ahead
from autoremat.passes.variants.tile.body import Body
from autoremat.passes.variants.tile.costs import with_loops
from autoremat.passes.variants.tile.loops import Loop
from autoremat.passes.variants.tile.nesting import TileProgram, programs_for
from autoremat.passes.variants.tile.spans import Finder, Span
from autoremat.passes.variants.tile.tiling import tiled
from autoremat.values.text import format_bytes

_FUSIONS: dict[Fuse, Callable[[Uses], Iterable[Rewrite]]] = {
    Fuse("gated"): pointwise.gates,
    Fuse("rotary"): pointwise.rotations,
    **{
        Fuse(pattern, residual): functools.partial(find, residual=residual)
        for pattern, find in (("rms_norm", norms.rms_norms), ("layer_norm", norms.layer_norms))
        for residual in (False, True)
    },
    Fuse("adapters"): adapters.find,
}
_HEAD = "head"
_ROWS = (8192, 2048, 512, 128, 32)
_FEWEST_ROWS = 8
_ROUTED = 16
"""Experts share out a tile's rows, so theirs are so many times as long."""
_LEAST_BYTES = 1 << 19
"""A span whose widest tensor is smaller is not worth the Python of a loop."""
_NARROW_COPIES = 32
"""With no budget, a tile is sized as if there were room for so many of its span's input."""


@dataclass(frozen=True)
class Group:
    """The spans that one `Tile` names."""

    name: str
    kind: str
    """Its name in a tile of another span."""
    is_rows: bool
    count: int
    index_bytes: int
    """Of the widest tensor."""
    narrow_bytes: int
    """Of the input."""
    copies: int
    """About how many wide tensors a tile holds at once, twice over to leave room for the rest."""
    seconds: float
    """What tiling them has to run again."""

    @property
    def nbytes(self) -> int:
        return self.count * self.index_bytes

    def tiles(self, room: int | None) -> list[Tile]:
        """The sizes worth trying in `room` bytes, largest first."""
        room = _NARROW_COPIES * self.narrow_bytes if room is None else room
        most = min(self.count // 2, room // (self.copies * self.index_bytes))
        if not self.is_rows:
            return [Tile(self.name, size) for size in sorted({max(most, 1), 1}, reverse=True)]
        least = min(_ROWS[-1], self.count // 4, max(most, _FEWEST_ROWS))
        least = axes.QUERY_BLOCK if self.kind == seeds.MASKS else least
        longer = [_ROUTED * rows for rows in _ROWS[:2] if self.name.endswith(seeds.EXPERTS)]
        sizes = [size for size in (*longer, *_ROWS) if size <= most] or [max(least, 1)]
        return [Tile(self.name, size) for size in sizes]

    def inside(self, outer: str, parts: int) -> Group:
        """As it is in one of so many tiles of samples."""
        name, narrow = outer + INSIDE + self.kind, self.narrow_bytes // parts
        part = dataclasses.replace(self, name=name, narrow_bytes=narrow)
        if self.is_rows:
            return dataclasses.replace(part, count=max(self.count // parts, 1))
        return dataclasses.replace(part, index_bytes=max(self.index_bytes // parts, 1))


class Variants:
    def __init__(
        self,
        joint: JointGraph,
        probe: Probe,
        device: Device,
        finders: Iterable[StashFinder] = (),
        once: Collection[str] = (),
        is_resumed: bool = False,
    ) -> None:
        """`finders` look for tensors to stash, besides masks. The operators named in `once` must
        not run again, and so are in no tile. `is_resumed` if the forward has run already."""
        self._is_resumed = is_resumed
        self._joint, self._device, self._finders = joint, device, (masks.find, *finders)
        self._probe, self._once = with_loops(probe, device), frozenset(once)
        self._nested: dict[str, Mapping[Hashable, TileProgram] | None] = {}

    @cached_property
    def heads(self) -> list[loss_head.Head]:
        found = loss_head.find(self._uses)
        return [head for head in found if self._may_tile((head.linear, head.loss, *head.between))]

    @cached_property
    def spans(self) -> list[Span]:
        """Those of MLPs and heads."""
        return self._allowed(seeds.after_products(self._finder, set()))

    @cached_property
    def stashes(self) -> dict[str, Stash]:
        found = (stash for find in self._finders for stash in find(self._uses))
        return {stash.root.name: stash for stash in found}

    @cached_property
    def groups(self) -> list[Group]:
        """Of `spans`, the widest first. Where the fused loss matches, it takes the span's place."""
        fused, spans = {head.linear for head in self.heads}, self.spans if self.is_large else ()
        groups = _groups(self._finder, (span for span in spans if fused.isdisjoint(span.wide)))
        groups += self._experts + _groups(self._finder, self._masks)
        if self.heads:
            rows, row_bytes = max(h.rows for h in self.heads), max(h.row_bytes for h in self.heads)
            narrow = max(self._uses.spec(head.linear.args[-2]).nbytes for head in self.heads)  # type: ignore[arg-type]
            kind = f"[{max(self._uses.spec(head.linear).shape[1] for head in self.heads)}]"
            groups.append(Group(_HEAD, kind, True, rows, row_bytes, narrow, 2, 0.0))
        return sorted(groups, key=lambda group: -group.nbytes)

    @cached_property
    def narrow_groups(self) -> list[Group]:
        """Of casts, sums and attention, whose tensors are about as wide as the residual stream."""
        if not self.is_large:
            return []
        finder, taken = self._finder, {node for span in self.spans for node in span.nodes}
        found = [
            *seeds.around_casts(finder, {*taken}),
            *seeds.along_heads(finder, heads := set[fx.Node]()),
        ]
        found += seeds.around_sums(finder, taken | heads)
        return _groups(self._finder, self._allowed(found))

    @cached_property
    def batch_size(self) -> int:
        """How many samples the step can be split into."""
        spans = self._allowed(seeds.along_samples(self._finder, set())) if self.is_large else ()
        return max((span.count for span in spans), default=1)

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
        sizes = {c.span: c.size for c in variant if isinstance(c, Tile) and c.span != _HEAD}
        editor, is_changed = Editor(self._joint, self._probe), False
        # The fused operators of an MLP would keep its wide tensors whole for their backward.
        if any(seeds.is_after_a_product(name) and INSIDE not in name for name in sizes):
            editor.reserve(root for span in _sized(self.spans, sizes) for root in span.wide)
        routed = routing.find(self._uses) if any(n.endswith(seeds.EXPERTS) for n in sizes) else ()
        for rewrite in itertools.chain(routed, *(self._rewrites(c, editor) for c in variant)):
            rewrite(editor)
            is_changed = True
        joint = editor.finish() if is_changed else self._joint
        if not sizes:
            return joint
        # Patterns are matched in the traced graph, but a span needs nothing but the data flow.
        finder = Finder(Uses(joint)) if is_changed else self._finder
        if seeds.SAMPLES in sizes:
            ahead = with_backward_ahead(finder, self._probe)
            finder = finder if ahead is None else Finder(Uses(ahead))
        return self._tiled(finder, sizes) or joint

    def _tiled(self, finder: Finder, sizes: Mapping[str, int]) -> JointGraph | None:
        """None if it has none of these spans."""
        names = [name for name in sizes if INSIDE not in name]
        spans = _sized(self._allowed(seeds.named(finder, names)), sizes)
        new_loop = functools.partial(self._new_loop, sizes)
        return tiled(finder, spans, self._probe, new_loop) if spans else None

    @cached_property
    def _masks(self) -> list[Span]:
        return self._allowed(seeds.along_queries(self._finder, set()))

    @cached_property
    def _experts(self) -> list[Group]:
        """Their spans reach the sum over each token's rows only once that is a scatter."""
        if not any(self._uses.calls(torch.ops.aten._grouped_mm.default)):
            return []
        editor = Editor(self._joint, self._probe)
        for rewrite in routing.find(self._uses):
            rewrite(editor)
        finder = Finder(Uses(editor.finish()))
        return _groups(finder, self._allowed(seeds.along_experts(finder, set())))

    @cached_property
    def _uses(self) -> Uses:
        return Uses(self._joint)

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._uses)

    @cached_property
    def is_large(self) -> bool:
        """Saves the search. Half of the bytes are enough, as a span may cast them to fp32."""
        products = self._uses.calls(*seeds.HEAVY)
        return any(2 * self._uses.spec(node).nbytes >= _LEAST_BYTES for node in products)

    def _new_loop(
        self,
        sizes: Mapping[str, int],
        span: Span,
        body: Body,
        operands: list[Operand | None],
        chooses: bool,
    ) -> tuple[Loop, str]:
        """A backward pass that the forward did not expect may need more of that loop's results."""
        size, path = sizes[span.name], span.name + INSIDE
        loop = Loop(body, size, self._device.is_host, chooses and not self._is_resumed)
        how = f"tiles of {size} rows" if span.is_rows else f"{-(-span.count // size)} tiles"
        how += f" ({format_bytes(span.count * span.index_bytes)} whole)"
        inner = {n.removeprefix(path): size for n, size in sizes.items() if n.startswith(path)}
        if not inner:
            return loop, f"{span.name} in {how}"

        def tile_inside(joint: JointGraph) -> JointGraph:
            return self._tiled(Finder(Uses(joint)), inner) or joint

        if (key := repr((loop, inner, [o and o.spec for o in operands]))) not in self._nested:
            self._nested[key] = programs_for(loop, operands, tile_inside, self._probe, self._device)
        if programs := self._nested[key]:
            loop.nest(programs, repr(inner))
            how += f", with {' and '.join(inner)} in tiles inside"
        return loop, f"{span.name} in {how}"

    def _may_tile(self, nodes: Iterable[fx.Node]) -> bool:
        return self._once.isdisjoint(node.name for node in nodes)

    def _allowed(self, spans: Iterable[Span]) -> list[Span]:
        return [span for span in spans if self._may_tile(span.nodes)]

    def _rewrites(self, change: Change, editor: Editor) -> Iterable[Rewrite]:
        match change:
            case Tile(span, size) if span == _HEAD and size:
                return [functools.partial(head.apply, chunk=size) for head in self.heads]
            case Stashing(storage) if storage in self.stashes:
                stash = self.stashes[storage]
                return [] if editor.is_reserved(stash.root) else [stash.apply]
            case Fuse() if change in _FUSIONS:
                return _FUSIONS[change](self._uses)
        return ()


def _sized(spans: Iterable[Span], sizes: Mapping[str, int]) -> list[Span]:
    return [span for span in spans if 0 < sizes.get(span.name, 0) < span.count]


def _groups(finder: Finder, spans: Iterable[Span]) -> list[Group]:
    named = collections.defaultdict(list)
    for span in spans:
        if span.count * span.index_bytes >= _LEAST_BYTES:
            named[span.name].append(span)
    return [_group(finder, name, each) for name, each in named.items()]


def _group(finder: Finder, name: str, spans: Sequence[Span]) -> Group:
    uses, makers = finder.uses, finder.makers
    again = {makers[root][0] for span in spans for root in span.wide if uses.in_forward(root)}
    seconds = sum(uses.joint.computations[node].outcome.seconds for node in again)
    count, widest = max(s.count for s in spans), max(s.index_bytes for s in spans)
    read = (uses.spec(node.args[-2]).nbytes for node in again if node.target in seeds.PRODUCTS)  # type: ignore[arg-type]
    is_experts, is_rows = name.endswith(seeds.EXPERTS), spans[0].is_rows
    narrow = max(read, default=count * widest // (_ROUTED if is_experts else 2))
    kind = name[max(name.rfind("["), 0) :]
    return Group(name, kind, is_rows, count, widest, narrow, 8 if is_rows else 32, seconds)
