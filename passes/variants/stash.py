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


def for_backward(
    uses: Uses,
    root: fx.Node,
    pack: Callable[[Editor], fx.Node],
    unpack: Callable[[Editor, fx.Node], fx.Node],
) -> Stash | None:
    """Packs `root` once it is complete, and unpacks it for its first reader in the backward."""
    readers = [node for node in uses.readers[root] if not uses.in_forward(node)]
    after = uses.position[max((root, *uses.writers[root]), key=uses.position.__getitem__)] + 1
    value = uses.joint.values[root]
    is_whole = value.spec.is_dense and value.nbytes == value.spec.nbytes
    if not readers or not is_whole or root.op == "placeholder" or after >= len(uses.joint.forward):
        return None
    following = (node for node in uses.joint.forward[after:] if node.op != "placeholder")
    pack_before = next(following, None)
    return Stash(root, pack, unpack, pack_before, readers[0]) if pack_before else None
