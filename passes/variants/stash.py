"""Keeps a storage in a smaller form, from which the very same bits come back.

The graph gets an operator that packs the storage and one that unpacks it. The planner sees them as
any others, and so decides for each tensor between keeping it, keeping it packed and recomputing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import fx

from autoremat.ir.edit import Editor
from autoremat.ir.uses import Uses
from autoremat.passes.variants.changes import Pack, Stashing


@dataclass(frozen=True)
class Stash:
    """How to pack and unpack the storage of `root`, and where. A `StashFinder` makes it."""

    root: fx.Node
    pack: Callable[[Editor], fx.Node]
    """Adds the operators that make the small form, which owns its storage."""
    unpack: Callable[[Editor, fx.Node], fx.Node]
    """Adds those that make, from the small form, a tensor laid out as `root` is."""
    pack_before: fx.Node
    unpack_before: fx.Node
    """From this node on, the unpacked tensor is read in place of `root`."""
    kind: type[Stashing] = Pack

    @property
    def change(self) -> Stashing:
        return self.kind(self.root.name)

    @property
    def packed_name(self) -> str:
        return f"{self.root.name}_stashed"

    def apply(self, editor: Editor) -> None:
        packed: list[fx.Node] = []

        def pack() -> None:
            packed.append(self.pack(editor))
            packed[0].name = self.packed_name

        editor.before(self.pack_before, pack)
        editor.before(
            self.unpack_before, lambda: editor.redirect(self.root, self.unpack(editor, packed[0]))
        )


StashFinder = Callable[[Uses], Iterable[Stash]]


def node_after_writes(uses: Uses, root: fx.Node) -> fx.Node | None:
    """The forward's first node at which `root` is complete, if the forward goes on after that."""
    last = max(uses.position[node] for node in (root, *uses.writers[root]))
    return next((node for node in uses.joint.forward[last + 1 :] if node.op != "placeholder"), None)
